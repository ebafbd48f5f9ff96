import os
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pytest

from reach.protocol.structs import encode
from reach_connector.loader import load_service
from support.platform import create_unique_name

CONNECTOR_PATH = Path(__file__).with_name("fixture_connector.py")


class FixtureService(NamedTuple):
    name: str
    agent: str
    agent_key: str
    directory: Path

    def count_writes(self, vessel):
        return (self.directory / "writes").read_text().splitlines().count(vessel)


@pytest.fixture(scope="session")
def service(platform, tmp_path_factory):
    """Run fixture_connector.py. Its agent needs an approval only for `scuttle`."""
    name, directory = create_unique_name("port"), tmp_path_factory.mktemp("mcp")
    (directory / "writes").touch()
    env = {"FIXTURE_NAME": name, "FIXTURE_DIRECTORY": str(directory)}
    with patch.dict(os.environ, env):
        key = platform.call_api("PUT", "/v1/services", encode(load_service(CONNECTOR_PATH).spec), publish=True)["key"]
    rules = (f"resource:{name};action:read", f"tool:{name}.moor;approval:none", f"tool:{name}.scuttle")
    with platform.create_process("connector", "run", CONNECTOR_PATH, key=key, **env):
        yield FixtureService(name, *platform.create_agent(*rules), directory)
        platform.call_api("POST", f"/v1/releases/{name}/retire")
