import asyncio
import time
from contextlib import closing

import pytest
from confluent_kafka import Consumer, TopicPartition

from reach.protocol.errors import Conflict, Forbidden, NotFound
from reach_connector.runtime.startup import skip_earlier_calls
from support.platform import create_unique_name
from support.teams import create_connector_team
from support.waiting import wait_until

SKU = [{"name": "sku", "type": "string"}]
SESSIONS = [f"chat-{number}" for number in range(60)]


def test_a_draft_runs_only_in_debug_mode_and_then_versions_run_side_by_side(team):
    parameters = {"1.0.0": SKU, "1.1.0": [*SKU, {"name": "site"}], "2.0.0": [{"name": "item", "type": "integer"}]}
    paths = [team.register(v, team.build_tool("get", parameters=item), publish=False) for v, item in parameters.items()]
    team.run_workers(*paths)
    intent = {"tool": f"{team.name}.get", "draft": True, "version": "1.0.0"}
    assert team.call().status == "no_match" and team.client.begin().find() == []
    assert team.platform.call_api("POST", "/v1/intents", intent, key=team.agent_key)["status"] == "denied"
    assert team.backend.requests == []
    assert team.platform.call_api("POST", "/v1/intents", {**intent, "agent": team.agent})["payload"]["by"] == "1.0.0"

    def get_consistent_version(version_range=None):
        """Return the version that search, describe and invoke all resolve to."""
        pinned = {"version": version_range} if version_range else {}
        cards = [
            team.platform.call_api("POST", "/v1/intents", {"find": find, **pinned}, key=team.agent_key)["payload"][
                "tools"
            ]
            for find in ({"tool": f"{team.name}.get"}, {}, {"text": "The get of a test."})
        ]
        result = team.call(**pinned)
        assert [[card["version"] for card in tool_cards] for tool_cards in cards] == [[result.version]] * 3
        assert list(cards[0][0]["parameters"]["properties"]) == [item["name"] for item in parameters[result.version]]
        assert result.payload["by"] == result.version
        return result.version

    for version in parameters:
        team.change_release("publish", version)
    ranges = {None: "1.1.0", "1.0.0": "1.0.0", "~1.0": "1.0.0", "^1": "1.1.0", ">=1.0 <3": "2.0.0"}
    assert {version_range: get_consistent_version(version_range) for version_range in ranges} == ranges
    assert team.call(params={"item": 1}).status == "invalid"
    assert team.call(params={"item": 1}, version="^2").ok
    assert team.call(version="^3").error.code == "no_such_version"
    team.change_release("publish", "2.0.0", default=True)
    assert (get_consistent_version(), get_consistent_version("^1")) == ("2.0.0", "1.1.0")
    team.change_release("rollback", "2.0.0")
    assert get_consistent_version() == "1.1.0"
    team.change_release("rollback", "1.1.0")
    assert get_consistent_version() == "1.0.0"
    with pytest.raises(Conflict, match="no other published version"):
        team.change_release("rollback", "1.0.0")


def test_a_canary_gets_its_share_of_sessions_and_is_rolled_back_when_it_fails_or_dies(team):
    paths = [team.register(version, publish=version == "1.0.0") for version in ("1.0.0", "1.1.0", "2.0.0")]
    *_, killed_worker = team.run_workers(*paths)
    team.change_release("publish", "2.0.0", canary=50)
    killed_worker.kill()  # The hub needs seconds to detect this; the checks below run meanwhile.

    def get_versions_by_session():
        return [team.call(session=session).payload["by"] for session in SESSIONS]

    team.change_release("publish", "1.1.0", canary=30)
    first = get_versions_by_session()
    assert 5 <= first.count("1.1.0") <= 33 and set(first) == {"1.0.0", "1.1.0"}
    team.change_release("publish", "1.1.0", canary=60)
    wider = get_versions_by_session()
    assert get_versions_by_session() == wider and wider.count("1.1.0") > first.count("1.1.0")
    assert all(now == "1.1.0" for before, now in zip(first, wider, strict=True) if before == "1.1.0")
    assert team.get_release("1.1.0")["state"] == "published"

    team.backend.respond = lambda request: (400, {"error": "broken"}) if request.worker_name == "1.1.0" else None
    wait_until(lambda: team.call(version="1.1.0").status == "no_match", interval_s=0.01)
    assert "calls failed" in team.get_release("1.1.0")["note"]
    assert "died" in wait_until(lambda: team.get_release("2.0.0")["note"])
    assert set(get_versions_by_session()) == {"1.0.0"}
    wait_until(lambda: len(team.get_alerts("canary.rolled_back")) == 2)


@pytest.mark.parametrize("tool_version", [{}, {"version": "1.0.1"}])
def test_a_changed_schema_under_a_published_version_is_refused_with_the_difference(team, tool_version):
    changed = team.build_tool("get", parameters=[{"name": "sku", "type": "integer"}], **tool_version)
    team.register("1.0.0", changed, publish=False)
    team.register("1.0.0", team.build_tool("get", parameters=SKU))  # A draft is replaced freely.
    team.register("1.0.0", team.build_tool("get", parameters=SKU, description="Better words are welcome."))
    with pytest.raises(Conflict, match=r"parameters.properties.sku.type: 'string' -> 'integer'"):
        team.register("1.0.0", changed)
    with pytest.raises(Conflict, match="cannot gain or lose tools"):
        team.register("1.0.0", team.build_tool("get", parameters=SKU), team.build_tool("more"))
    team.register("1.1.0", changed)


def test_a_worker_whose_file_is_not_what_was_registered_does_not_start(team):
    team.register("1.0.0")
    path = team.write_manifest("1.0.0", team.build_tool("get", method="POST"))
    refused = team.platform.run_cli("connector", "run", path, key=team.key, check=False)
    assert refused.returncode and "effect: 'read' -> 'write'" in refused.stderr


def test_a_new_version_skips_its_topics_history_but_not_a_call_that_waits_for_it(team):
    team.register("1.0.0")
    for _ in range(8):
        team.call(wait=0)
    topic, group = (
        team.platform.topics.get_invocations_topic(team.name),
        team.platform.topics.get_connector_group_id(team.name, "1.1.0"),
    )
    partitions = [TopicPartition(topic, number) for number in range(4)]
    with closing(Consumer({"bootstrap.servers": team.platform.env["REACH_KAFKA"], "group.id": group})) as kafka:

        def wait_for_records(count):
            wait_until(lambda: sum(kafka.get_watermark_offsets(item)[1] for item in partitions) == count)

        wait_for_records(8)
        path, since = team.register("1.1.0"), time.time()
        team.call(wait=0, id="waiting")
        wait_for_records(9)
        for timestamp in (since, since + 3600):  # Offsets that exist are never moved.
            asyncio.run(skip_earlier_calls(team.settings, team.name, "1.1.0", timestamp))
            assert sum(item.offset for item in kafka.committed(partitions)) == 8
    team.start_worker(path)
    assert team.client.result("waiting", 60).payload["by"] == "1.1.0"


def test_registering_a_new_version_warns_of_a_missing_worker_and_endpoint(team):
    endpoint = team.backend.build_url("live")
    published = team.call_api(
        "POST", "/connector/register", team.write_manifest("1.0.0").read_bytes(), endpoint=endpoint, publish=True
    )
    assert "No worker runs" in published["notes"][-1]
    assert (
        endpoint in team.call_api("POST", "/connector/register", team.write_manifest("1.1.0").read_bytes())["notes"][-1]
    )


def test_connector_key_is_limited_to_its_own_service(team, platform, tmp_path):
    team.register("1.0.0", team.build_tool("get"), team.build_tool("put", method="POST"))
    with create_connector_team(platform, tmp_path) as other:
        with pytest.raises(Forbidden):
            other.register("9.0.0", service_name=team.name)
        with pytest.raises(Conflict, match=f"belongs to the service {team.name}"):
            other.register("9.0.0", team.build_tool("get"))
        with pytest.raises(Forbidden, match="ask an admin"):
            other.register("9.0.0", other.build_tool("get", group=team.name))
        for action in ("publish", "rollback", "retire"):
            with pytest.raises(Forbidden):
                other.call_api("POST", f"/v1/releases/{team.name}@1.0.0/{action}", {})
        with pytest.raises(NotFound):
            other.call_api("POST", "/connector/heartbeat", {"worker": "w", "version": "1.0.0", "holding": 0})

        job = team.client.begin().submit(f"{team.name}.put")
        [ticket] = wait_until(lambda: team.call_api("GET", "/connector/work", version="1.0.0", jobs=1)["jobs"])
        claim = {"worker": "w", "claims": [{"ticket": ticket, "nonce": "n"}]}
        assert other.call_api("POST", "/connector/sync", claim)["leases"]["n"]["order"] == "drop"
        assert team.call_api("POST", "/connector/sync", claim)["leases"]["n"]["order"] == "run"
        for reporter in (other, team):
            report = {
                "reach_id": job.last.reach_id,
                "nonce": "n",
                "outcome": {"status": "ok", "payload": reporter.name},
            }
            reporter.call_api("POST", "/connector/sync", {"worker": "w", "reports": [report]})
        assert wait_until(lambda: job.result().payload) == team.name

    with pytest.raises(Forbidden, match="new to"):
        team.register("1.1.0", team.build_tool("get", group=create_unique_name("group")))
    with pytest.raises(Forbidden, match="changes its effect"):
        team.register("1.1.0", team.build_tool("put", method="POST", effect="read"))
    with pytest.raises(Forbidden, match="add rules"):
        team.call_api(
            "POST",
            "/connector/register",
            team.write_manifest("1.1.0").read_bytes(),
            policy=f"role:x;resource:{team.name}",
        )
    platform.call_api(
        "POST", "/connector/register", team.write_manifest("1.1.0", team.build_tool("put", effect="read")).read_bytes()
    )
