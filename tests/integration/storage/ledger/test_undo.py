"""Undo through the API and the command line, checked against the ERP's record of effects."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from reach.protocol import limits
from reach.protocol.errors import Conflict, Forbidden, InvalidInput, NotFound
from reach_agent import Plan
from support.concurrent_scenarios import run_concurrently
from support.platform import create_unique_name
from support.waiting import wait_until

ITEM = {"sku": "P-1013", "quantity": 1}
CHARGE = {"customer_id": "C-1", "amount": 9.9}


def list_undo_operations(shop, plan_ids):
    return [effect["operation"] for effect in shop.erp.get_effects(tuple(plan_ids))]


@run_concurrently
def test_the_command_previews_a_session_and_undoes_it_once(platform, shop):
    session, plan = create_unique_name("会话 1"), Plan()
    ctx, arguments = shop.client.begin(session), ["undo", "--agent", shop.agent, "--session", session]
    order = ctx.invoke(shop("order.create"), {**ITEM, "customer_id": "C-1"})
    hold = plan.step("hold", shop("stock.reserve"), ITEM)
    plan.step("pay", shop("payment.charge"), {**CHARGE, "hold_id": hold.hold_id})
    ctx.run(plan)
    ctx.submit(shop("payment.charge"), CHARGE).result(wait=30)
    assert ctx.invoke(shop("stock.reserve"), {"sku": "P-1007", "quantity": 1}).status == "failed"
    ctx.invoke(shop("refund.create"), {"order_id": order.payload["order_id"], "amount": 1})

    preview = platform.run_cli(*arguments).stdout
    assert "1 no_compensation, 4 pending" in preview
    assert f'order.cancel {{"order_id": "{order.payload["order_id"]}"}}' in preview
    completed = platform.run_cli(*arguments, *preview.split()[-3:], "--reason", "A mistake.", "--json", check=False)
    view = json.loads(completed.stdout)
    assert (completed.returncode, "may still be in effect" in completed.stderr) == (1, True)
    assert [write["state"] for write in view["writes"]] == ["no_compensation", *["undone"] * 4]
    assert list_undo_operations(shop, view["plans"]) == [
        "void_payment",
        "void_payment",
        "release_stock",
        "cancel_order",
    ]

    [record] = platform.call_api("GET", "/v1/audit", reach_id=view["plans"][0])
    assert (record["action"], record["reason"], len(record["detail"]["writes"])) == ("undo", "A mistake.", 4)
    platform.wait_for_recorder()
    first, *_, undo = platform.call_api("GET", "/v1/traces", id=session)
    assert (first["undone_by"], undo["kind"], undo["status"]) == (undo["reach_id"], "plan", "ok")
    assert (undo["sent_by"], undo["steps"][-1]["undoes"]) == ("admin:admin", order.reach_id)


@run_concurrently
def test_concurrent_confirmations_start_one_undo(platform, shop):
    session = {"agent": shop.agent, "session": create_unique_name("session")}
    ctx = shop.client.begin(session["session"])
    with pytest.raises(NotFound, match="keeps a write for"):
        platform.call_api("GET", "/v1/undo", **session)
    ctx.invoke(shop("payment.charge"), CHARGE)
    outdated = platform.call_api("GET", "/v1/undo", **session)
    job = ctx.submit(shop("stock.reserve"), ITEM, not_before=datetime.now(UTC) + timedelta(days=1))
    confirmation = {**session, "expected_state": outdated["state_token"]}
    with pytest.raises(Conflict, match="not finished"):
        platform.call_api("POST", "/v1/undo", confirmation)
    assert [entry["id"] for entry in platform.call_api("GET", "/v1/undo", **session)["open"]] == [job.id]
    job.cancel()
    ctx.invoke(shop("stock.reserve"), ITEM)
    with pytest.raises(Conflict, match="has changed"):
        platform.call_api("POST", "/v1/undo", confirmation)
    with pytest.raises(Forbidden):
        platform.call_api("GET", "/v1/undo", key=shop.agent_key, **session)
    with pytest.raises(InvalidInput, match="after must be"):
        platform.call_api("GET", "/v1/undo", after="missing", **session)

    confirmation["expected_state"] = platform.call_api("GET", "/v1/undo", **session)["state_token"]
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda _: platform.call_api("POST", "/v1/undo", confirmation), range(6)))
    assert sorted(reply["changed"] for reply in replies) == [False] * 5 + [True]
    [plan_id] = {plan_id for reply in replies for plan_id in reply["plans"]}
    wait_until(lambda: platform.call_api("GET", "/v1/ledger/entry", id=plan_id)["status"] == "ok")
    assert list_undo_operations(shop, [plan_id]) == ["release_stock", "void_payment"]


@run_concurrently
def test_a_session_larger_than_a_page_is_undone_page_by_page(platform, shop):
    session = create_unique_name("session")
    ctx = shop.client.begin(session, user={"note": "x" * (limits.RECORD_BYTES // 5)})
    holds = [ctx.invoke(shop("stock.reserve"), ITEM).payload["hold_id"] for _ in range(3)]
    completed = platform.run_cli("undo", "--agent", shop.agent, "--session", session, "--yes", "--json")
    plan_ids = json.loads(completed.stdout)["plans"]
    assert len(plan_ids) == 2
    assert [effect["params"]["hold_id"] for effect in shop.erp.get_effects(tuple(plan_ids))] == holds[::-1]
