import os
import subprocess

from reach.protocol.keys import Keyring
from reach.settings import Settings

KEYRING = Keyring("s" * 32)
KEY = KEYRING.get_key("agent", "bot", KEYRING.root_ids[0][:6] + "0123abcd")


def test_printed_commands_quote_their_arguments(tmp_path):
    for program in ("kafka-configs.sh", "kafka-acls.sh"):
        (tmp_path / program).write_text('#!/bin/sh\nprintf "%s|" "$@"; echo\n')
        (tmp_path / program).chmod(0o755)
    (tmp_path / "SCRAM-SHA-512=p").touch()  # An unquoted [password=…] would match it.
    # An explicit URL prevents loading the settings of a running `reach dev`.
    instructions = Settings.load(url="http://127.0.0.1:1").build_kafka_user(KEY).describe_creation()
    env = {"PATH": f"{tmp_path}:{os.defpath}", "REACH_KAFKA": "b:1", "KAFKA_ADMIN_PROPERTIES": "my file"}
    printed = subprocess.check_output(
        ["sh", "-ec", "\n".join(instructions["commands"])], env=env, cwd=tmp_path, text=True
    )
    alter = f"--alter|--entity-type|users|--entity-name|{instructions['user']}|--add-config"
    allow = f"--add|--allow-principal|User:{instructions['user']}|--operation"
    assert printed.replace("--bootstrap-server|b:1|--command-config|my file|", "").splitlines() == [
        f"{alter}|SCRAM-SHA-512=[password={instructions['password']}]|",
        f"{alter}|producer_byte_rate=4194304,consumer_byte_rate=67108864|",
        f"{allow}|Write|--topic|reach.intents|--resource-pattern-type|literal|",
        f"{allow}|Read|--topic|reach.results.bot|--resource-pattern-type|literal|",
        f"{allow}|Read|--topic|reach.results.bot.|--resource-pattern-type|prefixed|",
    ]
