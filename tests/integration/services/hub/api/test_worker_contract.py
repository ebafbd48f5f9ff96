import pytest

from reach.protocol.errors import Conflict
from reach.protocol.structs import encode
from reach_connector import load_service
from support.teams import create_connector_team


def test_a_rejected_worker_start_names_each_difference(platform, tmp_path):
    with create_connector_team(platform, tmp_path) as team:
        team.register("1.0.0", team.build_tool("pay", method="POST", idempotent=True))
        path = team.write_manifest("1.0.0", team.build_tool("pay", method="POST", sensitive=["card"]))
        with pytest.raises(Conflict, match="idempotent: True -> False; sensitive: added card"):
            team.call_api("POST", "/connector/hello", encode(load_service(path).spec))
