"""The hub's handling of claims and reports. The tests act as the worker."""

import json

import pytest

from support.manual_worker import claim_ticket, fetch_job_tickets, read_ticket, sync_raw_text, sync_worker
from support.platform import create_unique_name
from support.service_fixtures import publish_job_service

pytestmark = pytest.mark.exclusive

REFUSED = {"status": "failed", "error": {"code": "tool_error", "message": "409"}}
NOT_SENT = {**REFUSED, "started": False}


@pytest.fixture(scope="module")
def service(platform):
    with publish_job_service(platform) as copy:
        yield copy


def send_write(service, key, **options):
    """Return the id of a write that waits in its topic, and its ticket."""
    with service.platform.create_client(key) as client:
        pending = client.begin().invoke(service("note"), {"name": create_unique_name("note")}, wait=0, **options)
    return pending.id, read_ticket(service, pending.reach_id)


def queue_job(service, tool):
    return service.client.begin().submit(service(tool), {"name": create_unique_name("job")}).last


def start_job(service, tool, nonce="first"):
    job = queue_job(service, tool)
    assert claim_ticket(service, fetch_job_tickets(service)[job.reach_id], nonce) == "run"
    return job


@pytest.mark.parametrize(
    ("change", "code"),
    [("disable", "tool_disabled"), ("withdraw", "not_allowed"), ("deny", "denied_by_rule"), ("revoke", "key_revoked")],
)
def test_a_change_of_policy_stops_a_write_that_waits_in_its_topic(platform, service, change, code):
    agent, key = platform.create_agent(service.rule)
    call_id, ticket = send_write(service, key)
    new_key = platform.call_api("POST", f"/v1/principals/{agent}/rotate", {})["key"]
    path, body = {
        "disable": (f"/v1/tools/{service('note')}/disable", None),
        "withdraw": ("/v1/policy/remove", {"rule": f"agent:{agent};{service.rule}"}),
        "deny": ("/v1/policy", {"rule": f"agent:{agent};tool:{service('note')};effect:deny"}),
        "revoke": (f"/v1/principals/{agent}/revoke", {"key_id": key.split(".")[3]}),
    }[change]
    platform.call_api("POST", path, body)
    order = claim_ticket(service, ticket, "first")
    if change == "disable":
        platform.call_api("POST", path, undo=True)
    assert order == "drop"
    with platform.create_client(new_key) as client:
        result = client.result(call_id)
    assert (result.error.code, result.started) == (code, False)
    assert claim_ticket(service, ticket, "redelivered") == "drop"


def test_key_rotation_does_not_stop_a_waiting_write(platform, service):
    agent, key = platform.create_agent(service.rule)
    _, ticket = send_write(service, key)
    platform.call_api("POST", f"/v1/principals/{agent}/rotate", {"grace_s": 0})
    assert claim_ticket(service, ticket, "first") == "run"


def test_a_newly_required_approval_holds_a_waiting_write_and_covers_one_claim(platform, service):
    agent, key = platform.create_agent(service.rule)
    call_id, ticket = send_write(service, key)
    platform.call_api("POST", "/v1/policy", {"rule": f"agent:{agent};tool:{service('note')};approval:required"})
    assert claim_ticket(service, ticket, "early") == "drop"
    assert platform.call_api("GET", "/v1/ledger/entry", id=call_id)["status"] == "awaiting_approval"
    platform.call_api("POST", "/v1/approvals", {"id": call_id, "approved": True})
    assert [claim_ticket(service, ticket, nonce) for nonce in ("first", "second")] == ["run", "drop"]


@pytest.mark.parametrize("outcome", [REFUSED, NOT_SENT])
def test_a_refusal_after_an_interrupted_attempt_is_unknown(service, outcome):
    job = start_job(service, "count")
    sync_worker(service, reports=[{"reach_id": job.reach_id, "nonce": "first"}])
    assert claim_ticket(service, fetch_job_tickets(service)[job.reach_id], "second") == "run"
    for _ in range(2):
        sync_worker(service, reports=[{"reach_id": job.reach_id, "nonce": "second", "outcome": outcome}])
        assert service.client.result(job.id).status == "unknown"


def test_a_late_outcome_that_contradicts_a_settlement_is_audited(service):
    job = queue_job(service, "once")
    assert claim_ticket(service, fetch_job_tickets(service)[job.reach_id], job.id) == "run"
    report = {"reach_id": job.reach_id, "nonce": job.id}
    sync_worker(service, reports=[report | {"outcome": {"status": "unknown"}}])
    service.platform.call_api("POST", "/v1/ledger/settle", {"id": job.reach_id, "happened": False})
    sync_worker(service, reports=[report | {"outcome": {"status": "ok"}}])
    records = service.platform.call_api("GET", "/v1/audit", action="settlement.contradicted")
    assert [record["detail"]["reported"] for record in records if record["subject"] == job.reach_id] == ["ok"]
    assert service.client.result(job.id).error.code == "did_not_happen"


def test_an_expired_lease_is_settled_only_by_proof_from_its_worker(service):
    refused, lost, delayed = jobs = [queue_job(service, "once") for _ in range(3)]
    tickets = fetch_job_tickets(service)
    for job in jobs:
        assert claim_ticket(service, tickets[job.reach_id], job.id, retry=1) == "run"
    for job in jobs:
        service.wait_for_result(job.id, "unknown")
    sync_worker(service, reports=[{"reach_id": refused.reach_id, "nonce": refused.id, "outcome": REFUSED}])
    assert claim_ticket(service, tickets[lost.reach_id], lost.id, retry=2) == "drop"
    assert claim_ticket(service, tickets[delayed.reach_id], delayed.id, retry=0) == "drop"
    results = [service.client.result(job.id) for job in jobs]
    assert [(result.status, result.revision) for result in results] == [("failed", 1), ("timeout", 1), ("unknown", 0)]


@pytest.mark.parametrize(
    ("outcome", "status", "has_payload"),
    [
        *(
            pytest.param(
                f'{{"status": "ok", "payload": {"[" * depth}{"]" * depth}}}', "ok", depth == 160, id=str(depth)
            )
            for depth in (160, 161, 197, 200, 900)
        ),
        ('{"status": "ok", "payload": "\\ud800"}', "ok", False),
        ('{"status": "ok", "payload": 1, "timings": {"to_router_ms": NaN, "platform_ms": 0}}', "ok", True),
        ('{"status": "done"}', "unknown", False),
    ],
)
def test_malformed_report_gets_an_outcome_without_failing_its_batch(service, outcome, status, has_payload):
    bad, good = start_job(service, "once"), start_job(service, "once")
    reports = [
        f'{{"reach_id": "{bad.reach_id}", "nonce": "first", "outcome": {outcome}}}',
        json.dumps({"reach_id": good.reach_id, "nonce": "first", "outcome": {"status": "ok", "payload": 7}}),
    ]
    assert sync_raw_text(service, f'"reports": [{", ".join(reports)}]')[0] == 200
    result = service.client.result(bad.id)
    assert (result.status, result.payload is not None) == (status, has_payload)
    assert has_payload or status == "unknown" or "payload is omitted" in result.warnings[0]
    assert service.client.result(good.id).payload == 7


def test_malformed_renewal_still_renews_and_malformed_batch_is_rejected(service):
    job = start_job(service, "count")
    renewal = f'{{"reach_id": "{job.reach_id}", "nonce": "first", "progress": {{"done": null}}}}'
    status, reply = sync_raw_text(service, f'"renewals": [7, {renewal}]')
    assert status == 200
    assert (reply["leases"]["first"]["order"], len(reply["errors"])) == ("run", 2)
    assert sync_raw_text(service, '"renewals": 7')[0] == 400


def test_a_worker_can_skip_the_jobs_of_a_tool(service):
    skipped, other = [queue_job(service, tool) for tool in ("once", "count")]
    tickets = fetch_job_tickets(service, skip=f"{service('once')},{service('poison')}")
    assert (skipped.reach_id in tickets, other.reach_id in tickets) == (False, True)
