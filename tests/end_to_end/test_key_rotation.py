from support.teams import create_connector_team
from support.waiting import wait_until


def test_a_call_signed_only_for_a_rotated_key_never_starts_and_can_be_sent_again(platform, tmp_path):
    with create_connector_team(platform, tmp_path) as team:
        path = team.register("1.0.0", team.build_tool("get"), team.build_tool("pay", method="POST", effect="write"))
        for action in ("get", "pay"):
            team.call(action, id=action, ttl_s=3, wait=0)
        wait_until(lambda: len(platform.call_api("GET", "/v1/calls", agent=team.agent)) == 2)
        team.key = platform.call_api("POST", f"/v1/principals/{team.name}/rotate", {})["key"]
        team.run_workers(path)
        results = [team.client.result(action, wait=30) for action in ("get", "pay")]
        assert [(result.status, result.started) for result in results] == [("timeout", False)] * 2
        assert team.backend.requests == []
        assert team.call("pay", id="pay").status == "ok"
        assert len(team.backend.get_requests("pay")) == 1
