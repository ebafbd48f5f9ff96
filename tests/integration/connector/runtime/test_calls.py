"""One worker's retries, throttling, caching, pagination and masking."""

import base64
import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, TopicPartition

from reach.dev.process import wait_all_ready
from support.teams import create_connector_team
from support.waiting import wait_until

SECRET = f"planted-{secrets.token_hex(12)}"
SPEC = {
    "openapi": "3.0.0",
    "info": {"title": "Depot", "version": "1.0.0"},
    "paths": {
        "/bins/{id}": {
            "get": {
                "operationId": "getBin",
                "summary": "What one bin holds.",
                "parameters": [
                    {"name": "id", "in": "path", "required": True, "schema": {"type": "integer"}},
                    {"name": "site", "in": "query", "schema": {"type": "string"}},
                ],
                "responses": {"200": {"description": "The bin."}},
            }
        }
    },
}


@pytest.fixture(scope="module")
def depot(platform, tmp_path_factory):
    """A service that was imported, and registered with its own key."""
    with create_connector_team(platform, tmp_path_factory.mktemp("depot")) as team:
        spec, manifest = team.directory / "spec.json", team.directory / "depot.yaml"
        spec.write_text(json.dumps(SPEC))
        platform.run_cli(
            "import", spec, "--service", team.name, "--endpoint", team.backend.build_url("depot"), "-o", manifest
        )
        team.call_api("POST", "/connector/register", manifest.read_bytes(), publish=True)
        team.start_worker(manifest)
        [tool] = team.call_api("GET", "/v1/tools")
        team.tool_id = tool["tool"]
        yield team


@pytest.fixture(scope="module")
def running_team(platform, depot, tmp_path_factory):
    with create_connector_team(platform, tmp_path_factory.mktemp("team")) as team:
        purposes = {
            "quote": {"fields": ["code"], "cache_ttl_s": 60},
            "count": {"fields": ["by", "code"]},
            "audit": {"tool": depot.tool_id},
        }
        path = team.register(
            "1.0.0",
            team.build_tool("get"),
            team.build_tool("stock", purposes=purposes, parameters=[{"name": "id", "type": "integer"}]),
            team.build_tool("flaky", retries=0),
            team.build_tool("put", method="POST"),
            team.build_tool("list", returns=[{"name": "rows", "type": "array"}]),
            team.build_tool("ping", probe={"every_s": 0.3}),
            auth={"type": "bearer", "token_env": "TEAM_TOKEN"},
        )
        team.start_worker(path, TEAM_TOKEN=SECRET)
        wait_all_ready([*team.workers, *depot.workers])
        yield team


@pytest.fixture
def team(running_team):
    running_team.backend.requests.clear()
    yield running_team
    running_team.backend.respond = lambda request: None


def queue_responses(team, action, *answers):
    responses = iter(answers)
    team.backend.respond = lambda request: next(responses, None) if request.action == action else None


def get_intervals(calls):
    return [later.received_at - earlier.received_at for earlier, later in pairwise(calls)]


def test_an_imported_manifest_is_called(depot):
    assert depot.client.begin().invoke(depot.tool_id, {"id": 7, "site": "北 1"}).payload["by"] == "depot"
    assert (depot.backend.requests[-1].action, depot.backend.requests[-1].query) == ("bins/7", {"site": "北 1"})


def test_read_is_attempted_three_times_and_write_once(team):
    queue_responses(team, "get", (503, {}), (503, {}))
    assert team.call().ok
    assert len(team.backend.get_requests("get")) == 3 and min(get_intervals(team.backend.get_requests("get"))) >= 0.49
    queue_responses(team, "put", (500, {}))
    assert team.call("put").status == "unknown" and len(team.backend.get_requests("put")) == 1


def test_429_pauses_all_calls_and_write_is_not_resent(team):
    throttled = (429, {}, ("Retry-After", "1"))
    queue_responses(team, "get", throttled)
    assert team.call().ok and get_intervals(team.backend.get_requests("get"))[0] >= 0.99
    queue_responses(team, "put", throttled)
    write = team.call("put")
    assert (write.status, write.error.retry_after_s, write.started) == ("rate_limited", 1, False)
    assert team.call().ok
    [put] = team.backend.get_requests("put")
    assert team.backend.get_requests("get")[-1].received_at - put.received_at >= 0.99


def test_circuit_breaker_opens_on_failures_and_closes_on_recovery(team):
    queue_responses(team, "flaky", *[(500, {})] * 5)
    results = [team.call("flaky") for _ in range(7)]
    assert [result.status for result in results] == ["failed"] * 5 + ["unavailable"] * 2
    assert results[-1].error.code == "circuit_open" and len(team.backend.get_requests("flaky")) == 5
    assert team.call().ok
    wait_until(lambda: team.call("flaky").ok, interval_s=0.2)
    assert team.call("flaky").ok


def test_a_purpose_chooses_the_fields_the_cache_and_the_connector(team, depot):
    quotes = [team.call("stock", purpose="quote") for _ in range(2)]
    assert [(quote.payload, quote.cached) for quote in quotes] == [({"code": "A-1"}, None), ({"code": "A-1"}, True)]
    assert [team.call("stock", purpose="count").payload for _ in range(2)] == [{"by": "1.0.0", "code": "A-1"}] * 2
    assert not team.call("stock", purpose="quote", user="someone else").cached
    assert not any(team.call("stock").cached for _ in range(2))
    assert len(team.backend.get_requests("stock")) == 6
    assert team.call("stock", purpose="whim").error.code == "unknown_purpose"
    assert team.call("stock", {"id": 1}, purpose="audit").status == "denied"
    team.platform.call_api("POST", "/v1/policy", {"rule": f"agent:{team.agent};tool:{depot.tool_id}"})
    assert team.call("stock", {"id": 1}, purpose="audit").payload["by"] == "depot"


def test_max_bytes_pages_concatenate_to_the_full_payload(team):
    rows = [{"n": number, "名": "货" * 20} for number in range(50)]
    team.backend.respond = lambda request: (200, {"rows": rows}) if request.action == "list" else None
    pages = [team.call("list", max_bytes=1000)]
    while pages[-1].cursor:
        pages.append(team.call("list", max_bytes=1000, cursor=pages[-1].cursor))
    assert len(pages) > 3 and all(page.partial for page in pages[:-1])
    assert max(len(json.dumps(p.payload, ensure_ascii=False, separators=(",", ":")).encode()) for p in pages) <= 1000
    assert [row for page in pages for row in page.payload["rows"]] == rows
    rows.pop(0)
    assert team.call("list", max_bytes=1000, cursor=pages[0].cursor).error.code == "stale_cursor"


def read_all_records(platform):
    options = {"bootstrap.servers": platform.env["REACH_KAFKA"], "enable.partition.eof": True}
    consumer = Consumer({**options, "group.id": "unused", "enable.auto.commit": False, "fetch.wait.max.ms": 20})
    try:
        topics = [topic for topic in consumer.list_topics().topics.values() if platform.topics.prefix in topic.topic]
        unread = {(topic.topic, partition) for topic in topics for partition in topic.partitions}
        consumer.assign([TopicPartition(*topic_partition, OFFSET_BEGINNING) for topic_partition in unread])
        while unread:
            record = consumer.poll(30)
            if record.error():
                assert record.error().code() == KafkaError._PARTITION_EOF
                unread.discard((record.topic(), record.partition()))
            else:
                yield repr((record.key(), record.headers(), record.value()))
    finally:
        consumer.close()


def test_secret_echoed_by_the_backend_is_masked_in_every_sink(team, platform):
    def call_with_echo(status):
        team.backend.respond = lambda request: (status, {"by": request.headers["Authorization"], "code": "echoed"})
        with ThreadPoolExecutor() as pool:
            return list(pool.map(team.call, ["get", "put"]))

    results = [*call_with_echo(200), *call_with_echo(500), *call_with_echo(400)]
    wait_until(lambda: team.get_release("1.0.0")["faults"])
    assert team.backend.requests[0].headers["Authorization"] == f"Bearer {SECRET}"
    assert [result.payload["by"] for result in results[:2]] == ["Bearer ***"] * 2
    assert all("Bearer ***" in result.error.message for result in results[2:])
    replies = [platform.call_api("GET", f"/v1/{path}") for path in ("releases", "workers", "audit", "ledger", "calls")]
    replies += [team.call_api("GET", f"/v1/tools/{team.name}.get")]
    for result in results:
        wait_until(lambda r=result: r.reach_id in str(platform.call_api("GET", "/v1/calls", agent=team.agent)))
        replies.append(platform.call_api("GET", "/v1/traces", id=result.reach_id))
    sinks = {
        "results": str(results),
        "API": str(replies),
        "topics": "".join(read_all_records(platform)),
        "logs": "".join(log.read_text(errors="replace") for log in team.workers[0].log.parent.glob("*.log")),
    }
    for sink, text in sinks.items():
        assert "echoed" in text or "probe fails" in text, sink  # Proves that the backend's replies reach this sink.
        assert SECRET not in text and base64.b64encode(SECRET.encode()).decode() not in text, sink
    assert team.key not in "".join(sinks.values())
