from reach.protocol import kafka_users
from reach.protocol.keys import Keyring
from reach.protocol.topics import Topics

KEYRING = Keyring("s" * 32)
KEY = KEYRING.get_key("agent", "bot", KEYRING.root_ids[0][:6] + "0123abcd")


def test_only_users_of_this_environments_keys_are_managed():
    managed_user = kafka_users.derive_user_name(Topics(), KEY)
    others = [
        f"eu.{managed_user}",
        f"reach.{managed_user}",
        f"{managed_user}.x",
        "reach.agent.bot",
        "reach.agent.bot.by-hand",
        "admin",
    ]
    assert [name for name in [managed_user, *others] if kafka_users.is_managed_user(Topics(), name)] == [managed_user]
