"""Fixtures for tests of routing by text on the shared platform. tests/integration/conftest.py registers them."""

import json
import os
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pytest
from click.testing import CliRunner

from reach.cli.main import reach
from reach.protocol.structs import encode
from reach_connector.loader import load_service
from support.platform import create_unique_name

CONNECTOR_PATH = Path(__file__).with_name("routing_connector.py")


class RoutingService:
    """routing_connector.py, published under a unique service name."""

    def __init__(self, platform, directory):
        self.platform, self.name = platform, create_unique_name("harbour")
        self.fault_flag, self.tug_log = directory / "fault", directory / "tugs"
        self.env = {"HARBOUR_NAME": self.name, "HARBOUR_FAULT": str(self.fault_flag), "HARBOUR_TUGS": str(self.tug_log)}
        with patch.dict(os.environ, self.env):
            self.spec = load_service(CONNECTOR_PATH).spec
        self.key = platform.call_api("PUT", "/v1/services", encode(self.spec), publish=True)["key"]

    def __call__(self, tool):
        """Return the full id of `tool`."""
        return f"{self.name}.{tool}"

    def list_lessons(self, **query):
        lessons = self.platform.call_api("GET", "/v1/feedback", **query)
        return [lesson for lesson in lessons if self.name in str(lesson["tool_id"])]


@pytest.fixture(scope="session")
def routing_service(platform, tmp_path_factory):
    service = RoutingService(platform, tmp_path_factory.mktemp("routing"))
    with platform.create_process("connector", "run", CONNECTOR_PATH, key=service.key, **service.env):
        yield service


@pytest.fixture
def create_routing_client(platform, routing_service):
    """A factory for clients of new agents that may use the routing connector. Their lessons are removed afterwards."""
    with ExitStack() as cleanup:

        def create_client(rule=None, via="http"):
            name, key = platform.create_agent(rule or f"resource:{routing_service.name};approval:none")
            cleanup.callback(platform.call_api, "POST", "/v1/feedback/remove", {"agent": name})
            client = cleanup.enter_context(platform.create_client(key, via))
            client.key = key
            return client

        yield create_client
    correction_ids = [lesson["id"] for lesson in routing_service.list_lessons(source="correction")]
    platform.call_api("POST", "/v1/feedback/remove", {"ids": correction_ids})


@pytest.fixture
def routing_client(create_routing_client):
    return create_routing_client()


@pytest.fixture
def run_admin_command(platform):
    """A function that runs a CLI command in-process as the admin, and returns its output, parsed if it is JSON."""

    def run_command(*arguments):
        env = platform.build_environment()
        result = CliRunner().invoke(reach, list(map(str, arguments)), env=env, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return run_command
