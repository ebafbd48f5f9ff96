"""The servers and processes that a benchmark runs on."""

import json
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path

from identity_provider import AUDIENCE, CLIENT_ID, run_identity_provider

from reach.dev.ports import LOOPBACK
from reach.dev.process import Process, is_http_ready
from reach.dev.signals import interrupt_on_signals
from reach.dev.stack import REACH_COMMAND, Stack

BENCH_DIRECTORY = Path(__file__).parent
UV = Path(sys.executable).with_name("uv")
# The rate limit puts Redis on the path of every call.
RULE = "role:bench;resource:bench;approval:none;rate:1000000/s"


def install_peer(name, *requirements):
    """Install `requirements` into the virtual environment of the peer `name`, and return its interpreter."""
    venv = BENCH_DIRECTORY.parents[1] / ".venv/peers" / name
    subprocess.run([UV, "venv", "-q", "--allow-existing", "--python", sys.executable, venv], check=True)
    subprocess.run([UV, "pip", "install", "-q", "--python", venv / "bin/python", *requirements], check=True)
    return venv / "bin/python"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


class BenchmarkEnvironment:
    """A running platform. `env` holds the administrator's settings and the key of the agent `bench`."""

    def __init__(self, stack, provider, cleanup):
        self.stack, self.provider, self.cleanup, self.env = stack, provider, cleanup, stack.platform_environment
        self.get_port = cache(lambda name: stack.services.ports.allocate_port(f"bench-{name}"))
        agent = self.run_cli("agent", "add", "bench", "--role", "bench", "--oauth-client", CLIENT_ID)
        self.env |= {"REACH_KEY": agent["key"]}
        self.run_cli("policy", "add", RULE, "--allow-unmatched", "--json")
        self.tools_connector = self.start_connector(BENCH_DIRECTORY / "tools.py")
        # The model loads in the background; wait for it before anything is timed.
        self.run_cli("explain", "anything", "--agent", "bench", "--json")

    def run_command(self, *command, **env):
        completed = subprocess.run(
            command, env=self.env | env, cwd=BENCH_DIRECTORY, check=True, stdout=subprocess.PIPE, timeout=900
        )
        return completed.stdout.decode()

    def run_cli(self, *arguments):
        return json.loads(self.run_command(*REACH_COMMAND, *arguments, REACH_KEY=self.env["REACH_ADMIN_KEY"]))

    def start_process(self, name, *command, ready_text=None, ready=None, cwd=BENCH_DIRECTORY, **env):
        """Start `command`. It is ready when it logs `ready_text`, or else when it listens on `get_port(name)`."""
        ready = ready or (
            lambda: ready_text in process.log.read_text() if ready_text else is_listening(self.get_port(name))
        )
        process = Process(name, command, self.stack.directory, env=self.env | env, cwd=cwd, ready=ready)
        return self.cleanup.enter_context(process)

    def start_connector(self, path, *options):
        key, port = self.run_cli("register", path, "--publish", *options)["key"], self.get_port(path.stem)
        command = [*REACH_COMMAND, "connector", "run", path, *options]
        health = {"REACH_HEALTH_LISTEN": f"{LOOPBACK}:{port}", "ready": partial(is_http_ready, port)}
        return self.start_process(path.stem, *command, REACH_KEY=key, **health)


@contextmanager
def open_environment():
    with interrupt_on_signals(), ExitStack() as cleanup:
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="reach-bench-")))
        provider = cleanup.enter_context(run_identity_provider())
        env = {
            "REACH_OIDC__ISSUER": provider.issuer,
            "REACH_OIDC__AUDIENCE": AUDIENCE,
            "BENCH_HOOK_SECRET": secrets.token_hex(16),
        }
        stack = cleanup.enter_context(Stack(directory, examples=False, usual_ports=False, env=env))
        yield BenchmarkEnvironment(stack, provider, cleanup)
