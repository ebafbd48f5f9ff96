"""`reach dev --services-only`, run as a subprocess that receives signals."""

import os
import signal
import stat
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest
import redis
from dotenv import dotenv_values

from reach.dev import orphans
from reach.dev.files import JsonStore
from reach.dev.services import ADDRESS_VARIABLES
from support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("fetched_servers")

# With --services-only nothing connects to an external address, and omitting a server saves its start-up time.
NO_KAFKA = {"REACH_KAFKA": "kafka.invalid:9092"}
ONLY_REDIS = {**NO_KAFKA, "REACH_POSTGRES": "postgresql://postgres.invalid/reach"}


class DevCommand:
    def __init__(self, root):
        self.directory, self.pointer = root / "stack", root / "state" / "reach" / "dev"
        self.env_file = self.directory / "env"
        self.root, self.cleanup = root, ExitStack()

    def launch(self, addresses):
        env = {name: value for name, value in os.environ.items() if name not in ADDRESS_VARIABLES}
        child = subprocess.Popen(
            [sys.executable, "-m", "reach", "dev", "--services-only", "--dir", "stack"],
            cwd=self.root,
            env={**env, **addresses, "XDG_STATE_HOME": str(self.root / "state")},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.cleanup.enter_context(child)
        self.cleanup.callback(child.terminate)
        return child

    def start(self, addresses):
        child = self.launch(addresses)
        assert "ready" in child.stdout.readline(), child.stderr.read()
        return child

    def read_env_file(self):
        return dotenv_values(self.env_file)

    def find_processes(self):
        """Return the processes whose working directory is in the stack's, without reading the PID files."""
        return [
            process
            for process in psutil.process_iter(["cwd"])
            if (process.info["cwd"] or "").startswith(str(self.directory)) and orphans.is_alive(process)
        ]


@pytest.fixture
def dev(tmp_path):
    dev = DevCommand(tmp_path.resolve())
    with dev.cleanup:
        yield dev
    orphans.kill_recorded_processes(dev.directory / "run")


def test_after_sigkill_the_next_start_cleans_up_and_sigterm_leaves_nothing(dev):
    first = dev.start({})
    before, orphaned = dev.read_env_file(), dev.find_processes()
    first.kill()
    first.wait()
    assert {"java", "postgres", "redis-server"} <= {process.name() for process in dev.find_processes()}

    second = dev.start({})
    assert not any(map(orphans.is_alive, orphaned))
    assert dev.read_env_file() == before
    assert dev.pointer.read_text() == str(dev.env_file)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (dev.directory, dev.env_file)] == [0o700, 0o600]

    second.terminate()
    output = "".join(second.communicate())
    assert (second.returncode, dev.find_processes(), dev.env_file.exists(), dev.pointer.exists()) == (
        0,
        [],
        False,
        False,
    )
    assert not any(secret in output for secret in JsonStore(dev.directory / "secrets.json").values.values())


def test_ctrl_c_during_the_first_start_leaves_nothing_and_the_next_start_works(dev):
    child = dev.launch(NO_KAFKA)
    wait_until(dev.find_processes)
    child.send_signal(signal.SIGINT)
    assert child.communicate()[0] == ""
    assert dev.find_processes() == []
    dev.start(NO_KAFKA)


def test_a_server_that_dies_is_restarted(dev):
    child = dev.start(ONLY_REDIS)
    [server] = dev.find_processes()
    server.kill()
    assert "redis exited with status -9" in child.stderr.readline() + child.stderr.readline()
    wait_until(lambda: any(process.net_connections() for process in dev.find_processes()))
    with redis.Redis.from_url(dev.read_env_file()["REACH_REDIS"]) as client:
        assert client.info()["process_id"] != server.pid


def test_second_command_in_the_directory_is_refused_without_side_effects(dev):
    dev.start(ONLY_REDIS)
    before = dev.find_processes()
    second = dev.launch(ONLY_REDIS)
    assert "already running" in second.communicate()[1]
    assert (second.returncode, dev.find_processes(), dev.env_file.exists(), dev.pointer.exists()) == (
        1,
        before,
        True,
        True,
    )


def test_pointer_overwritten_by_another_stack_is_not_removed(dev):
    child = dev.start(ONLY_REDIS)
    dev.pointer.write_text("/elsewhere/env")
    child.terminate()
    child.wait()
    assert dev.pointer.read_text() == "/elsewhere/env"


def test_a_failed_start_shows_the_log_and_leaves_nothing(dev):
    first = dev.start(ONLY_REDIS)
    first.terminate()
    first.wait()
    (dev.directory / "redis" / "dump.rdb").write_text("damaged beyond repair")
    second = dev.launch(ONLY_REDIS)
    errors = second.communicate()[1]
    assert (second.returncode, dev.find_processes()) == (1, [])
    assert "redis exited" in errors
    assert "Wrong signature" in errors
