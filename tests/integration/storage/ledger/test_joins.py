"""Identical writes run once, and each caller gets a result for its own call."""

import itertools
from datetime import UTC, datetime, timedelta

import httpx2

from support.concurrent_scenarios import run_concurrently
from support.platform import create_unique_name

AMOUNTS = itertools.count(100)
TOMORROW = datetime.now(UTC) + timedelta(days=1)


def call_mcp(service, key, name, arguments):
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "arguments": arguments}}
    headers = {"Authorization": f"Bearer {key}", "Accept": "application/json, text/event-stream"}
    reply = httpx2.post(f"{service.platform.url}/mcp", json=request, headers=headers, timeout=60, trust_env=False)
    return reply.json()["result"]["structuredContent"]


def build_charge(shop):
    """Return a charge that is identical to no other test's."""
    return {"tool": shop("payment.charge"), "params": {"customer_id": "C-1", "amount": next(AMOUNTS)}}


def count_charges(shop, charge):
    return sum(effect["params"].get("amount") == charge["params"]["amount"] for effect in shop.erp.get_effects())


@run_concurrently
def test_a_reissued_mcp_write_runs_once_and_an_id_repeats_it(shop):
    charge = build_charge(shop)
    first, reissued = [call_mcp(shop, shop.agent_key, "call_tool", charge) for _ in range(2)]
    assert count_charges(shop, charge) == 1
    assert (reissued["status"], reissued["payload"], reissued["joined"]) == ("ok", first["payload"], first["id"])
    assert "Nothing ran again" in reissued["warnings"][0] and "`id`" in reissued["warnings"][0]
    assert "joined" not in call_mcp(shop, shop.agent_key, "call_tool", {**charge, "id": create_unique_name("again")})
    assert "joined" not in shop.platform.call_api("POST", "/v1/intents", charge, shop.agent_key)
    assert count_charges(shop, charge) == 3


@run_concurrently
def test_an_unknown_write_is_recognized_in_another_spelling(shop):
    for session in ({"session": create_unique_name("session")}, {}):
        charge, (call_id, key) = {**build_charge(shop), **session}, shop.create_call_id()
        shop.erp.faults[key] = "drop_reply"
        shop.erp.hidden_keys.add(key)
        assert (
            shop.platform.call_api("POST", "/v1/intents", {**charge, "id": call_id}, shop.agent_key)["status"]
            == "unknown"
        )
        params = {"amount": float(charge["params"]["amount"]), "customer_id": "C-1"}
        retry = shop.platform.call_api("POST", "/v1/intents", {**charge, "params": params}, shop.agent_key)
        assert (retry["status"], retry.get("joined"), count_charges(shop, charge)) == ("unknown", call_id, 1)
        assert (
            shop.platform.call_api("POST", "/v1/intents", {**charge, "user": "ann"}, shop.agent_key)["status"] == "ok"
        )


def check_one_of_three_callers_cancels(shop, canceling_index):
    agent, key = shop.platform.create_agent(f"resource:{shop.name}")
    charge = build_charge(shop)
    ids = [call_mcp(shop, key, "call_tool", charge)["id"] for _ in range(3)]
    assert call_mcp(shop, key, "cancel_call", {"id": ids[canceling_index]})["status"] == "canceled"
    remaining_ids = [call_id for call_id in ids if call_id != ids[canceling_index]]
    waiting = [entry for entry in shop.platform.call_api("GET", "/v1/approvals") if entry["agent"] == agent]
    assert [entry["id"] for entry in waiting] == remaining_ids[:1]
    shop.platform.call_api("POST", "/v1/approvals", {"id": waiting[0]["reach_id"], "approved": True})
    with shop.platform.create_client(key) as client:
        own, joined = [client.result(call_id, 60) for call_id in remaining_ids]
        assert client.result(ids[canceling_index]).status == "canceled"
    assert (own.status, own.joined, own.warnings, joined.status, joined.joined) == ("ok", None, None, "ok", own.id)
    assert (len(shop.erp.get_effects(own.reach_id)), count_charges(shop, charge)) == (1, 1)


@run_concurrently
def test_the_first_of_three_callers_cancels_only_its_own_call(shop):
    check_one_of_three_callers_cancels(shop, 0)


@run_concurrently
def test_a_joined_caller_cancels_only_its_own_call(shop):
    check_one_of_three_callers_cancels(shop, 1)


@run_concurrently
def test_a_running_job_stops_only_when_every_caller_has_canceled(job_service):
    session, name = job_service.client.begin(), create_unique_name("job")
    first, joined = [session.submit(job_service("once"), {"name": name}) for _ in range(2)]
    job_service.wait_for_result(first.id, "running")
    answer = first.cancel()
    assert answer.status == "running" and "not canceled" in "".join(answer.warnings or ())
    assert joined.cancel().status == "canceled"
    job_service.wait_for_result(first.id, "canceled")


@run_concurrently
def test_an_administrator_cancels_a_write_with_the_calls_that_joined_it(job_service):
    session, params = job_service.client.begin(), {"name": create_unique_name("job")}
    first, joined = [session.submit(job_service("note"), params, not_before=TOMORROW) for _ in range(2)]
    later = session.submit(job_service("note"), params, not_before=TOMORROW + timedelta(days=1))
    job_service.platform.call_api("POST", "/v1/ledger/cancel", {"id": first.id})
    assert [job_service.client.result(job.id).status for job in (joined, later)] == ["canceled", "queued"]


@run_concurrently
def test_a_reach_id_cancels_its_scheduled_write(job_service):
    job = job_service.client.begin().submit(
        job_service("note"), {"name": create_unique_name("job")}, not_before=TOMORROW
    )
    assert job_service.client.cancel(job.last.reach_id).status == "canceled"
    assert job_service.client.result(job.id).status == "canceled"


@run_concurrently
def test_a_cancel_of_another_agents_reach_id_has_no_effect(platform, job_service):
    with (
        platform.create_client(platform.create_agent(f"resource:{job_service.name}")[1]) as owner,
        platform.create_client(platform.create_agent()[1]) as other,
    ):
        held = owner.begin().invoke(job_service("note"), {"name": create_unique_name("note")})
        for _ in range(2):
            assert other.cancel(held.reach_id).error.code == "not_found"
        assert other.cancel(held.id).status == "canceled"
        assert platform.call_api("GET", "/v1/ledger/entry", id=held.id)["status"] == "awaiting_approval"
        platform.call_api("POST", "/v1/approvals", {"id": held.reach_id, "approved": True})
        assert owner.result(held.id, 60).status == "ok"
