"""A running platform for tests: real worker processes on the test session's shared servers."""

import asyncio
import base64
import json
import re
import secrets
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from urllib.parse import urlencode, urlsplit

import psycopg

from reach.dev.ports import CANDIDATE_PORTS, is_port_free
from reach.dev.process import Process, is_http_ready
from reach.dev.stack import PLATFORM_ONLY_VARIABLES, Stack
from reach.kafka.offset_inspector import has_reached, open_offset_inspector
from reach.protocol.errors import parse_error_reply
from reach.protocol.topics import Topics
from reach.runtime.settings import ConnectionSettings
from reach_agent import AsyncReachClient, ReachClient

LEASE_S = 2
HOOK_SECRET = "whsec_" + base64.b64encode(b"a secret for the tests' webhooks").decode()


def create_unique_name(prefix):
    return f"{prefix}_{secrets.token_hex(3)}"


def find_free_port():
    return next(filter(is_port_free, secrets.SystemRandom().sample(CANDIDATE_PORTS, 100)))


def send_http_request(method, url, key=None, body=None, timeout_s=90, **query):
    """Send a request with `key` as the bearer token and `body` as JSON, and return (status, response bytes)."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {key}"} if key else {})}
    request = urllib.request.Request(
        url + (f"?{urlencode(query, doseq=True)}" if query else ""), data, headers, method=method
    )
    try:
        with urllib.request.urlopen(request, timeout=timeout_s) as reply:
            return reply.status, reply.read()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read()


class PlatformHarness:
    def __init__(self, stack):
        self.stack = stack
        self.env = stack.env
        self.url = stack.env["REACH_URL"]
        self.topics = Topics(stack.env["REACH_ENVIRONMENT"])

    def call_api(self, method, path, body=None, key=None, **query):
        """Return the hub's JSON response, or raise its error. `key` defaults to the admin key."""
        status, content = send_http_request(method, self.url + path, key or self.env["REACH_ADMIN_KEY"], body, **query)
        if status >= 300:
            raise parse_error_reply(status, content, path)
        return json.loads(content)

    def call_erp(self, method, path, body=None):
        return json.loads(send_http_request(method, self.env["SHOP_URL"] + path, self.env["SHOP_TOKEN"], body)[1])

    def wait_for_recorder(self):
        """Block until the recorder has committed every record now in Kafka.

        Waiting for a call's result is not enough: it can be recorded before the call's invocation.
        """

        async def wait_for_offsets():
            settings = ConnectionSettings(kafka=self.env["REACH_KAFKA"])
            async with asyncio.timeout(60), open_offset_inspector(settings) as positions:
                names = await positions.admin.list_topics()
                offset_ranges = await positions.fetch_offset_ranges(
                    name for name in names if re.fullmatch(self.topics.recorded_pattern, name)
                )
                while not has_reached(
                    await positions.fetch_committed_offsets(self.topics.get_group_id("recorder")), offset_ranges
                ):
                    await asyncio.sleep(0.1)

        with ThreadPoolExecutor(1) as pool:  # The test may be running its own event loop.
            pool.submit(asyncio.run, wait_for_offsets()).result()

    def build_environment(self, key=None, **extra):
        """Return the administrator's environment or, given `key`, that of a client that has only that key."""
        env = self.stack.platform_environment
        if key:
            env = {name: value for name, value in env.items() if name not in PLATFORM_ONLY_VARIABLES} | {
                "REACH_KEY": key
            }
        return {**env, "XDG_STATE_HOME": str(self.stack.directory / "state"), **extra}

    def run_cli(self, *arguments, key=None, check=True, cwd=None, timeout_s=120):
        command = [sys.executable, "-m", "reach", *map(str, arguments)]
        completed = subprocess.run(
            command, env=self.build_environment(key), cwd=cwd, capture_output=True, text=True, timeout=timeout_s
        )
        assert not check or completed.returncode == 0, completed.stdout + completed.stderr
        return completed

    def create_agent(self, *rules, roles=()):
        """Create an agent and return (name, key). Each of `rules` omits the agent: 'resource:stock;action:read'."""
        name = create_unique_name("agent")
        key = self.call_api("POST", "/v1/principals", {"kind": "agent", "name": name, "roles": list(roles)})["key"]
        for rule in rules:
            self.call_api("POST", "/v1/policy", {"rule": f"agent:{name};{rule}"})
        return name, key

    def create_client(self, key=None, transport="http", client_class=ReachClient):
        """Return a client for `key`, which defaults to the shop agent's. `transport` is "http" or "kafka"."""
        address = self.url if transport == "http" else f"kafka://{self.env['REACH_KAFKA']}"
        return client_class(address, key=key or self.env["SHOP_AGENT_KEY"], environment=self.env["REACH_ENVIRONMENT"])

    def create_async_client(self, key=None, transport="http"):
        return self.create_client(key, transport, AsyncReachClient)

    def create_process(self, *arguments, key=None, command=(sys.executable, "-m", "reach"), **env):
        """Return a worker, not yet started: `with platform.create_process("connector", "run", path, key=key):`."""
        port = find_free_port()
        environment = self.build_environment(key, REACH_HEALTH_LISTEN=f"127.0.0.1:{port}", **env)
        ready = partial(is_http_ready, port)
        return Process(
            create_unique_name(str(arguments[0])),
            [*command, *arguments],
            self.stack.directory,
            env=environment,
            ready=ready,
        )


def create_installation_env(services):
    """Create a database on the shared `services`, and return settings that use it and a new topic prefix."""
    name, server = create_unique_name("test"), services.env["REACH_POSTGRES"]
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"create database {name}")
    return {
        **services.env,
        "REACH_POSTGRES": urlsplit(server)._replace(path=f"/{name}").geturl(),
        "REACH_ENVIRONMENT": name,
    }


@contextmanager
def start_platform(services, directory, *, examples=True, sso=False, **settings):
    """Start a platform with its own topic prefix, database and secret on the shared `services`."""
    env = {**create_installation_env(services), "REACH_RUNTIME__LEASE": str(LEASE_S), **settings}
    env["TEST_HOOK_SECRET"] = HOOK_SECRET
    with Stack(directory, examples=examples, env=env, usual_ports=False, sso=sso) as stack:
        yield PlatformHarness(stack)
