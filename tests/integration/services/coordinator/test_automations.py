"""Schedules and triggers on a running platform. The official Standard Webhooks library is the sender."""

import asyncio
import json
import re
import shutil
import time
from datetime import UTC, datetime
from types import SimpleNamespace

import httpx2
import psycopg
import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic
from standardwebhooks import Webhook

from reach.domain.automation.triggers import Trigger, build_event
from reach.protocol import limits
from reach.protocol.errors import NotFound
from reach.protocol.intent import compute_reach_id
from reach_agent import AsyncReachClient, ExactDecimal, InvalidInput
from support import automation_connector
from support.automations import apply_sections, preserve_automations
from support.platform import HOOK_SECRET, create_unique_name
from support.processes import pause_process
from support.waiting import wait_until

WEBHOOK = {"webhook": {"secret_env": "TEST_HOOK_SECRET"}}
NOTE = {"note": "${event.note}"}


@pytest.fixture(scope="module")
def service(platform, tmp_path_factory):
    name = create_unique_name("automation")
    path = shutil.copy(automation_connector.__file__, tmp_path_factory.mktemp("connector") / f"{name}.py")
    key = json.loads(platform.run_cli("register", path, "--publish", "--json").stdout)["key"]
    with (
        platform.create_process("connector", "run", path, key=key),
        httpx2.Client(base_url=platform.url) as http,
        preserve_automations(platform),
    ):
        yield SimpleNamespace(name=name, directory=path.parent, http=http)


class AutomationScenario:
    """An agent with no key, and one schedule or trigger of the same name."""

    def __init__(self, platform, service):
        self.platform, self.service, self.name = platform, service, create_unique_name("auto")
        self.write_tool, self.read_tool = f"{service.name}.write", f"{service.name}.read"
        self.apply(agents=[{"name": self.name}], rules=[f"agent:{self.name};resource:{service.name};approval:none"])

    def apply(self, **sections):
        return apply_sections(self.platform, sections)

    def add_trigger(self, **fields):
        self.apply(triggers=[{"name": self.name, "agent": self.name, "source": WEBHOOK, **fields}])

    def issue_key(self):
        return self.platform.call_api("POST", f"/v1/principals/{self.name}/rotate", {})["key"]

    def post_event(self, message_id, event, secret=HOOK_SECRET, **headers):
        body, now = event if isinstance(event, str) else json.dumps(event), datetime.now(UTC)
        headers |= {"webhook-id": message_id, "webhook-timestamp": str(int(now.timestamp()))}
        headers["webhook-signature"] = Webhook(secret).sign(message_id, now, body)
        return self.service.http.post(f"/hooks/{self.name}", content=body, headers=headers, timeout=30)

    def describe(self, section):
        return next(row for row in self.platform.call_api("GET", f"/v1/{section}") if row["name"] == self.name)

    def wait_for_statuses(self, *expected):
        def list_statuses():
            return [row["status"] for row in self.platform.call_api("GET", f"/v1/triggers/{self.name}/events")][::-1]

        wait_until(lambda: list_statuses() == list(expected), describe=list_statuses)

    def list_calls(self):
        path = self.service.directory / f"{self.name}.calls"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def list_notes(self):
        return sorted(call["note"] for call in self.list_calls())


@pytest.fixture
def scenario(platform, service):
    return AutomationScenario(platform, service)


def test_a_schedule_runs_each_tick_once_until_it_is_paused(platform, scenario):
    name, applied_at = scenario.name, time.time()
    schedule = {"name": name, "agent": name, "cron": "* * * * * *", "missed": "all", "overlap": "wait"}
    scenario.apply(schedules=[schedule | {"tool": scenario.write_tool, "params": {"note": "at ${tick.timestamp}"}}])
    wait_until(lambda: len(scenario.list_calls()) >= 2)
    assert platform.call_api("POST", f"/v1/schedules/{name}/pause", {"reason": "test"})["changed"]
    assert scenario.apply(schedules=[schedule | {"tool": scenario.write_tool, "params": {"note": "x"}}])["applied"]
    row = wait_until(lambda: (row := scenario.describe("schedules"))["last_run"]["status"] == "ok" and row)
    ticks = [int(note.removeprefix("at ")) for note in scenario.list_notes()]
    assert ticks == list(range(ticks[0], row["last_run"]["at"] + 1)) and ticks[0] > applied_at
    assert (row["paused_by"], row["next_tick"], row["error"]) == ("admin", None, None)
    assert re.search(rf"{name} .* ok +Paused by admin", platform.run_cli("schedules").stdout)
    platform.wait_for_recorder()
    [trace] = platform.call_api("GET", "/v1/traces", id=row["last_run"]["reach_id"])
    assert trace["sent_by"] == f"schedule:{name}"


@pytest.mark.parametrize("kind", ["write", "read", "plan"])
def test_a_redelivered_event_acts_once_and_its_data_is_never_evaluated(platform, scenario, kind):
    steps = [
        {"id": "first", "tool": scenario.read_tool, "params": {"note": "${params.note}"}},
        {"id": "second", "tool": scenario.write_tool, "params": {"note": "${steps.first.note}"}},
    ]
    call = {"steps": steps} if kind == "plan" else {"tool": f"{scenario.service.name}.{kind}"}
    scenario.add_trigger(**call, params=NOTE, event_id="event.id", when='event.type == "paid"')
    event = {"id": 7, "type": "paid", "note": "${1 + 1}"}
    for message_id, body in (("a", event), ("a", event), ("b", event | {"note": "changed"})):
        response = scenario.post_event(message_id, body)
        assert (response.status_code, response.json()["id"]) == (202, f"trigger:{scenario.name}:7")
    assert scenario.post_event("c", {"type": "ping"}).status_code == 200
    scenario.wait_for_statuses("ok")
    # As after a crash between publishing the intent and marking it sent.
    with psycopg.connect(platform.env["REACH_POSTGRES"], autocommit=True) as connection:
        [trigger] = [
            row for row in platform.call_api("GET", "/v1/configuration")["triggers"] if row["name"] == scenario.name
        ]
        content = build_event(
            Trigger(**trigger), json.dumps(event).encode(), "", {}, 0, is_read=kind == "read"
        ).firing.content
        reopen = "update firings set state = 'pending', available_at = 0, content = %s where cause = %s"
        connection.execute(reopen, [content, f"trigger:{scenario.name}"])
    scenario.post_event("d", event | {"id": 8, "note": "next"})
    scenario.wait_for_statuses("ok", "ok")
    assert scenario.list_notes() == sorted(["${1 + 1}", "next"] * (2 if kind == "plan" else 1))


def test_a_bad_request_gets_a_clear_status_and_is_not_stored(platform, scenario):
    assert scenario.post_event("a", {}).status_code == 404
    scenario.add_trigger(tool=scenario.write_tool, params=NOTE)
    answer = scenario.service.http.post(f"/hooks/{scenario.name}", headers={"webhook-challenge": "c1"})
    Webhook(HOOK_SECRET).verify_endpoint_verification_response("c1", answer.headers["webhook-challenge-response"])
    responses = [
        scenario.post_event("a", {"note": "x"}, secret=HOOK_SECRET.replace("Y", "Z")),
        scenario.service.http.post(f"/hooks/{scenario.name}", json={"note": "x"}),
        scenario.post_event("a", "note=x"),
        scenario.post_event("a", {"text": "x"}),
        scenario.post_event("a", {"note": "x" * limits.EVENT_BYTES}),
    ]
    scenario.add_trigger(tool=scenario.write_tool, source={"webhook": {"secret_env": "UNSET_HOOK_SECRET"}})
    responses.append(scenario.post_event("a", {}))
    assert [(response.status_code, response.json()["error"]["code"]) for response in responses] == [
        *((401, "bad_signature"), (401, "unsigned"), (400, "bad_event"), (400, "bad_expression")),
        *((413, "too_large"), (503, "missing_secret")),
    ]
    row = scenario.describe("triggers")
    assert row["last_event"] is None and "Set UNSET_HOOK_SECRET" in row["error"]
    with pytest.raises(NotFound):
        platform.call_api("POST", "/v1/triggers/absent/release")


def test_revoking_an_agents_keys_stops_its_triggers(platform, scenario):
    scenario.add_trigger(tool=scenario.write_tool, params=NOTE)
    scenario.issue_key()
    platform.call_api("POST", f"/v1/principals/{scenario.name}/revoke", {})
    assert "is revoked" in scenario.describe("triggers")["error"]
    scenario.post_event("a", {"note": "x"})
    scenario.wait_for_statuses("denied")
    assert scenario.list_calls() == []


def test_a_call_of_an_agent_without_a_key_can_be_redriven(platform, scenario):
    scenario.add_trigger(tool=scenario.write_tool, params=NOTE)
    platform.call_api("POST", f"/v1/tools/{scenario.write_tool}/disable")
    try:
        call_id = scenario.post_event("a", {"note": "x"}).json()["id"]
        scenario.wait_for_statuses("unavailable")
    finally:
        platform.call_api("POST", f"/v1/tools/{scenario.write_tool}/disable", undo=True)
    platform.wait_for_recorder()
    platform.run_cli("replay", "redrive", compute_reach_id(scenario.name, call_id), "--yes")
    scenario.wait_for_statuses("ok")
    assert scenario.list_notes() == ["x"]


def test_a_loop_is_held_until_an_operator_decides(platform, scenario):
    scenario.add_trigger(tool=scenario.write_tool, params=NOTE, max_repeats="1/36500d")
    traceparent = f"00-{'1' * 32}-{'2' * 16}-01"
    scenario.post_event("a", {"note": "same"}, traceparent=traceparent, tracestate="reach=7")
    scenario.wait_for_statuses("ok")
    scenario.post_event(
        "b", {"note": "deep"}, traceparent=traceparent, tracestate=scenario.list_calls()[0]["tracestate"]
    )
    scenario.wait_for_statuses("ok", "held")
    assert platform.call_api("POST", f"/v1/triggers/{scenario.name}/discard")["event_count"] == 1
    scenario.post_event("c", {"note": "same"})
    platform.call_api("POST", f"/v1/triggers/{scenario.name}/pause")
    scenario.post_event("d", {"note": "paused"})
    scenario.wait_for_statuses("ok", "discarded", "held", "held")
    assert platform.call_api("POST", f"/v1/triggers/{scenario.name}/resume")["event_count"] == 1

    with httpx2.Client(base_url=platform.url, follow_redirects=True) as browser:
        browser.post("/console/sign-in", data={"key": platform.env["REACH_ADMIN_KEY"]})
        path = f"/console/triggers/{scenario.name}"
        assert f"{path}/release" in browser.get("/console/triggers").text
        assert "max_repeats" in browser.get(path).text
        assert browser.get("/console/schedules").status_code == 200
        form = dict(
            re.findall(r'name="(form_token|expected_state)" value="([^"]+)"', browser.get(f"{path}/release").text)
        )
        assert f"Released 1 events of {scenario.name}" in browser.post(f"{path}/release", data=form).text
    scenario.wait_for_statuses("ok", "discarded", "ok", "ok")
    assert scenario.list_notes() == ["paused", "same", "same"]


def test_a_topic_is_read_from_the_time_of_its_trigger_and_a_bad_record_is_a_dead_letter(platform, scenario):
    topic, config = f"{scenario.name}.orders", {"bootstrap.servers": platform.env["REACH_KAFKA"]}
    admin, producer = AdminClient(config), Producer(config)
    scenario.add_trigger(source={"topic": topic}, tool=scenario.write_tool, params=NOTE, event_id="event.note")
    wait_until(lambda: scenario.describe("triggers")["error"] == f"Kafka has no topic {topic}.")
    # If the coordinator found the topic empty, the old record would arrive after its start, and count as new.
    with pause_process(platform.stack.workers["coordinator"]):
        admin.create_topics([NewTopic(topic, 2, 1)])[topic].result(20)
        producer.produce(topic, b'{"note": "old"}', partition=0, timestamp=int(time.time() - 3600) * 1000)
        assert producer.flush(20) == 0
    for value in (b'{"note": "one"}', b"\xff", None, b'{"note": "one", "n": 2}', b'{"note": "two"}'):
        producer.produce(topic, value, partition=0)
    assert producer.flush(20) == 0
    scenario.wait_for_statuses("ok", "ok")
    assert scenario.list_notes() == ["one", "two"] and scenario.describe("triggers")["error"] is None

    def list_letters():
        return [row for row in platform.call_api("GET", "/v1/dead-letters") if row["topic"] == topic]

    assert [(letter["reason"], letter["offset"]) for letter in wait_until(list_letters)] == [("bad_event", 2)]


def test_a_blocking_subscriber_resumes_where_it_stopped(platform, scenario):
    scenario.add_trigger()
    key = scenario.issue_key()
    for message_id in "abab":
        scenario.post_event(message_id, '{"amount": 0.12345678901234567891}')
    scenario.post_event("c", {})
    scenario.wait_for_statuses("waiting", "waiting", "waiting")
    with platform.create_client(platform.create_agent()[1]) as other_agent:
        assert list(other_agent.events(wait=0)) == []
    with platform.create_client(key) as client:
        for event in client.events():
            assert (event.trigger, event.data) == (scenario.name, {"amount": ExactDecimal("0.12345678901234567891")})
            if event.id.endswith(":b"):
                break
    with platform.create_client(key) as client:
        for event in client.events(wait=20):
            assert (event.id, event.attempt) == (f"trigger:{scenario.name}:b", 2)
            event.acknowledge()
            break
        assert [event.id[-1] for event in client.events(wait=0)] == ["c"]
    scenario.wait_for_statuses(*["acknowledged"] * 3)


async def test_the_processes_of_an_agent_share_its_events(platform, scenario):
    scenario.add_trigger(params={"n": "${event.n}"})
    key, received, is_complete = scenario.issue_key(), [], asyncio.Event()
    async with platform.create_async_client(key, "kafka") as client:
        with pytest.raises(InvalidInput, match="set REACH_URL"):
            client.events()

    async def consume_events(address):
        settings = {"environment": platform.env["REACH_ENVIRONMENT"], "url": platform.url}
        async with AsyncReachClient(address, key=key, **settings) as client:
            async for event in client.events():
                received.append(event.data)
                if len(received) == 10:
                    is_complete.set()

    consumers = [
        asyncio.create_task(consume_events(url)) for url in (platform.url, f"kafka://{platform.env['REACH_KAFKA']}")
    ]
    for number in range(10):
        await asyncio.to_thread(scenario.post_event, f"m{number}", {"n": number, "card": "4111"})
    await asyncio.wait_for(is_complete.wait(), 30)
    await asyncio.to_thread(scenario.wait_for_statuses, *["acknowledged"] * 10)
    for consumer in consumers:
        consumer.cancel()
    await asyncio.wait(consumers)
    assert sorted(received, key=str) == [{"n": number} for number in range(10)]
