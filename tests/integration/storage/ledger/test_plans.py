"""Plans on the running platform, checked against the ERP's record of effects."""

import json
import threading

import pytest

from reach.protocol.errors import Conflict
from reach.protocol.intent import compute_reach_id
from reach_agent import Plan
from support.concurrent_scenarios import run_concurrently
from support.platform import create_unique_name
from support.service_fixtures import publish_job_service
from support.waiting import wait_until

pytestmark = pytest.mark.exclusive

ITEM = {"sku": "P-1013", "quantity": 1}
COMPENSATED_OPERATIONS = ["reserve_stock", "charge_payment", "void_payment", "release_stock"]


def build_checkout(shop, country="US"):
    plan = Plan()
    hold = plan.step("hold", shop("stock.reserve"), ITEM)
    pay = plan.step("pay", shop("payment.charge"), {"customer_id": "C-1", "amount": 9.9, "hold_id": hold.hold_id})
    plan.step("ship", shop("shipping.create"), {"hold_id": hold.hold_id, "country": country}, after=pay)
    return plan


def list_operations(shop, key):
    return [effect["operation"] for effect in shop.erp.get_effects(key)]


def is_compensated(result):
    return result.saga and result.saga.state == "compensated"


def decide_step_approval(platform, step_id, approved=True):
    wait_until(
        lambda: step_id in [entry["reach_id"] for entry in platform.call_api("GET", "/v1/approvals")], interval_s=0.2
    )
    platform.call_api("POST", "/v1/approvals", {"id": step_id, "approved": approved})


@run_concurrently
def test_a_plan_completes_once_with_each_steps_payload(shop):
    call_id, key = shop.create_call_id()
    result, repeated = (shop.client.begin().run(build_checkout(shop), id=call_id) for _ in range(2))
    assert (result.status, result.saga.state, list(result.payload)) == ("ok", "completed", ["hold", "pay", "ship"])
    assert repeated.payload == result.payload
    assert list_operations(shop, key) == ["reserve_stock", "charge_payment", "create_shipment"]
    assert shop.erp.get_effects(key)[1]["params"]["hold_id"] == result.payload["hold"]["hold_id"]


@run_concurrently
def test_failed_plan_is_compensated_in_reverse_without_an_allow_rule(platform, shop):
    tools = ",".join(map(shop, ("stock.reserve", "payment.charge", "shipping.create")))
    with platform.create_client(platform.create_agent(f"tool:{tools};approval:none")[1]) as client:
        result = client.begin().run(build_checkout(shop, "AQ"))
    assert (result.status, result.error.step, result.saga.state) == ("failed", "ship", "compensated")
    assert "No carrier" in result.error.message
    assert list_operations(shop, result.reach_id) == COMPENSATED_OPERATIONS


@run_concurrently
def test_independent_steps_run_together_unless_the_plan_is_sequential(shop):
    for sequential in (False, True):
        (call_id, key), plan = shop.create_call_id(), Plan(sequential=sequential)
        plan.step("a", shop("stock.reserve"), ITEM)
        plan.step("b", shop("stock.reserve"), ITEM)
        shop.erp.faults[f"{key}.a"] = gate = threading.Event()
        job = shop.client.begin().submit(plan, id=call_id)
        wait_until(lambda key=key, last="a" if sequential else "b": f"{key}.{last}" in shop.erp.received_keys)
        assert job.result(1).status == "running"
        gate.set()
        assert job.result(60).ok
        assert [effect["key"][-1] for effect in shop.erp.get_effects(key)] == (["a", "b"] if sequential else ["b", "a"])


@run_concurrently
def test_a_named_plan_is_a_tool_whose_steps_can_be_skipped(shop):
    def request_offer(customer):
        return shop.client.begin().invoke(shop("customer.offer"), {"customer_id": customer, "sku": "P-1001"})

    gold, standard = request_offer("C-1"), request_offer("C-3")
    assert (gold.payload, standard.payload) == (
        {"tier": "gold", "available": 120},
        {"tier": "standard", "available": 0},
    )
    assert standard.saga.steps == {"customer": "done", "stock": "skipped"}


@run_concurrently
def test_the_whole_plan_is_checked_before_any_step_runs(platform, shop):
    release = {"id": "b", "tool": shop("stock.release"), "params": {"hold_id": "${steps.a.hold_id}"}}
    cases = [
        ({"after": ["b"]}, "invalid", "cycle"),
        ({"id": "a"}, "invalid", "share an id"),
        ({"after": ["c"]}, "invalid", "not a step"),
        ({"params": {"hold_id": "${steps.a.hold}"}}, "invalid", "returns no field 'hold'"),
        ({"params": {"hold_id": "${steps.a.}"}}, "invalid", "Step b"),
        ({"params": {"hold": "${steps.a.hold_id}"}}, "invalid", "is not a parameter"),
        ({"when": "stepz.a.hold_id != ''"}, "invalid", "stepz"),
        ({"params": {"hold_id": "${steps.a.hold_id + suffix}"}}, "invalid", "suffix"),
        ({"tool": "no.such.tool"}, "no_match", "no published tool"),
        ({"tool": "stock.release"}, "denied", "No rule"),
        ({"tool": shop("customer.offer"), "params": {"customer_id": "C-1", "sku": "P-1"}}, "invalid", "do not nest"),
    ]
    for change, status, expected_text in cases:
        result = shop.client.begin().run([{"id": "a", "tool": shop("stock.reserve"), "params": ITEM}, release | change])
        assert (result.status, result.started) == (status, False) and expected_text in result.error.message, change
        assert not shop.erp.get_effects(result.reach_id)


@run_concurrently
def test_canceled_plan_waits_for_its_running_write_and_compensates_it(shop):
    call_id, key = shop.create_call_id()
    shop.erp.faults[f"{key}.pay"] = gate = threading.Event()
    job = shop.client.begin().submit(build_checkout(shop), id=call_id)
    wait_until(lambda: f"{key}.pay" in shop.erp.received_keys)
    assert job.cancel().saga.state == "compensating"
    gate.set()
    assert (job.result(60).status, job.last.saga.state) == ("canceled", "compensated")
    assert list_operations(shop, key) == COMPENSATED_OPERATIONS


def run_flagged_checkout(shop):
    call_id, key = shop.create_call_id()
    shop.erp.faults[f"{key}.pay~undo*"] = "refuse"
    result = shop.client.begin().run(build_checkout(shop, "AQ"), id=call_id, wait=60)
    assert (result.saga.state, list(result.saga.attention)) == ("needs_attention", ["pay"])
    assert f"{key}.pay~undo4" in shop.erp.received_keys
    assert list_operations(shop, key) == ["reserve_stock", "charge_payment", "release_stock"]
    return call_id, key


@run_concurrently
def test_a_failing_compensation_flags_the_plan_until_it_is_retried(platform, shop):
    call_id, key = run_flagged_checkout(shop)
    flagged = json.loads(platform.run_cli("plans", "list", "--status", "needs_attention", "--json").stdout)
    assert [entry["status"] for entry in flagged if entry["reach_id"] == key] == ["unknown"]
    for query, is_listed in (
        ({"kind": "plan", "status": "unknown"}, True),
        ({"status": "unknown"}, False),
        ({"status": "failed"}, False),
    ):
        assert (key in [entry["reach_id"] for entry in platform.call_api("GET", "/v1/ledger", **query)]) == is_listed
    with pytest.raises(Conflict, match="flagged plan"):
        platform.call_api("POST", "/v1/ledger/settle", {"id": call_id, "happened": False})
    del shop.erp.faults[f"{key}.pay~undo*"]
    assert "undoing" in platform.run_cli("plans", "retry", call_id).stdout
    assert shop.wait_for_result(call_id, is_compensated).revision == 1
    assert list_operations(shop, key)[3:] == ["void_payment"]


@run_concurrently
def test_operator_resolves_a_flagged_plan(platform, shop):
    call_id, key = run_flagged_checkout(shop)
    with pytest.raises(Conflict, match="no step to resolve"):
        platform.call_api("POST", "/v1/plans/resolve", {"id": call_id, "step": "hold"})
    assert (
        "compensated" in platform.run_cli("plans", "resolve", call_id, "--step", "pay", "--reason", "By phone").stdout
    )
    assert shop.wait_for_result(call_id, is_compensated).saga.steps["pay"] == "resolved"
    assert "void_payment" not in list_operations(shop, key)


@run_concurrently
def test_unknown_step_flags_its_plan_and_is_compensated_once_settled(shop):
    call_id, key = shop.create_call_id()
    shop.erp.faults[f"{key}.pay"] = "drop_reply"
    shop.erp.hidden_keys.add(f"{key}.pay")
    result = shop.client.begin().run(build_checkout(shop), id=call_id)
    assert (result.saga.state, result.saga.steps["pay"], list_operations(shop, key)) == (
        "needs_attention",
        "unknown",
        COMPENSATED_OPERATIONS[:2],
    )
    assert result.status == "unknown"
    shop.erp.hidden_keys.remove(f"{key}.pay")
    settled = shop.wait_for_result(call_id, is_compensated)
    assert settled.status == "failed" and settled.error.message.endswith("settled as ok.")
    assert list_operations(shop, key) == COMPENSATED_OPERATIONS


@run_concurrently
def test_a_step_awaits_approval_and_its_compensation_does_not(platform, shop):
    approval_rule = f"tool:{shop('payment.charge')},{shop('payment.void')},{shop('stock.release')};approval:required"
    with platform.create_client(platform.create_agent(shop.rule, approval_rule)[1]) as client:
        for approved, expected in ((True, COMPENSATED_OPERATIONS), (False, ["reserve_stock", "release_stock"])):
            waiting = client.begin().run(build_checkout(shop, "AQ"))
            assert (waiting.status, list_operations(shop, waiting.reach_id)) == ("awaiting_approval", ["reserve_stock"])
            decide_step_approval(platform, f"{waiting.reach_id}.pay", approved)
            assert is_compensated(client.result(waiting.id, 60))
            assert list_operations(shop, waiting.reach_id) == expected


@run_concurrently
def test_a_job_is_a_step_and_is_stopped_with_its_plan(platform, shop, job_service):
    with platform.create_client(platform.create_agent(shop.rule, job_service.rule)[1]) as client:
        for is_canceled in (False, True):
            name, plan = create_unique_name("job"), Plan()
            count = plan.step(
                "count", job_service("count"), {"name": name}, after=plan.step("a", shop("stock.reserve"), ITEM)
            )
            plan.step("b", shop("stock.reserve"), {**ITEM, "quantity": count.counted})
            job = client.begin().submit(plan)
            wait_until(lambda name=name: job_service.get_job_starts(name))
            job.cancel() if is_canceled else job_service.release_job(name)
            result = job.result(60)
            last = shop.erp.get_effects(result.reach_id)[-1]
            if is_canceled:
                assert (result.saga.steps["count"], list(result.saga.attention)) == ("interrupted", ["count"])
                assert last["operation"] == "release_stock"
            else:
                assert result.ok and last["params"]["quantity"] == 5


@run_concurrently
def test_a_steps_large_result_goes_by_reference(platform, job_service):
    plan = Plan()
    plan.step("big", job_service("export"), {"size": 1_000_000})
    result = job_service.client.begin().run(plan)
    assert result.ok
    assert (
        len(
            platform.call_api(
                "GET", result.payload["big"]["payload_url"].removeprefix(platform.url), key=job_service.agent_key
            )["text"]
        )
        == 500_000
    )


@run_concurrently
def test_drift_during_an_approval_restarts_the_plan_and_asks_again(platform, shop):
    plan = Plan()
    stock = plan.step("stock", shop("inventory.stock.query"), {"sku": "P-1019"})
    plan.step("hold", shop("stock.reserve"), {"sku": "P-1019", "quantity": stock.available})
    with platform.create_client(platform.create_agent(f"resource:{shop.name}")[1]) as client:
        waiting = client.begin().run(plan)
        shop.erp.set_stock("P-1019", 3)
        decide_step_approval(platform, f"{waiting.reach_id}.hold")
        decide_step_approval(platform, f"{waiting.reach_id}.hold~1")
        assert client.result(waiting.id, 60).saga.restarts == 1
    assert [effect["params"]["quantity"] for effect in shop.erp.get_effects(waiting.reach_id)] == [3]


@run_concurrently
def test_unconsumed_step_times_out_and_the_plan_is_compensated(platform, shop):
    with (
        publish_job_service(platform) as absent,
        platform.create_client(platform.create_agent(shop.rule, absent.rule)[1]) as client,
    ):
        for tool, params in (("ping", {}), ("note", {"name": "never"})):
            plan = Plan(sequential=True)
            plan.step("a", shop("stock.reserve"), ITEM)
            plan.step("b", absent(tool), params)
            result = client.begin().run(plan, ttl_s=4, wait=60)
            assert (result.error.step, result.error.code, result.saga.state) == ("b", "deadline_passed", "compensated")
            assert list_operations(shop, result.reach_id) == ["reserve_stock", "release_stock"]


@run_concurrently
def test_each_step_is_authorized_when_it_starts(platform, shop):
    name, agent_key = platform.create_agent(shop.rule)
    key = compute_reach_id(name, "checkout")
    shop.erp.faults[f"{key}.pay"] = gate = threading.Event()
    with platform.create_client(agent_key) as client:
        job = client.begin().submit(build_checkout(shop), id="checkout")
        wait_until(lambda: f"{key}.pay" in shop.erp.received_keys)
        platform.call_api("POST", "/v1/policy/remove", {"rule": f"agent:{name};{shop.rule}"})
        gate.set()
        assert (job.result(60).error.code, job.last.saga.state) == ("not_allowed", "compensated")
    assert list_operations(shop, key) == COMPENSATED_OPERATIONS


@run_concurrently
def test_a_plan_that_is_sent_again_under_a_new_id_joins_the_first(shop):
    call_id, key = shop.create_call_id()
    shop.erp.faults[f"{key}.hold"] = gate = threading.Event()
    first = shop.client.begin(call_id).submit(build_checkout(shop), id=call_id)
    second = shop.client.begin(call_id).submit(build_checkout(shop))
    gate.set()
    assert second.result(60).payload == first.result(60).payload
    assert (second.last.joined, shop.erp.get_effects(second.last.reach_id)) == (call_id, [])


@run_concurrently
def test_any_text_passes_through_a_plan_unchanged(shop):
    reason, plan = "\0 ${steps.x} '; -- \\u0000 退货 🙂\r\n", Plan()
    plan.step("a", shop("return.create"), {"order_id": "SO-1001", "reason": reason})
    result = shop.client.begin(user={"name": reason}).run(plan)
    assert [effect["params"]["reason"] for effect in shop.erp.get_effects(result.reach_id)] == [reason]


@run_concurrently
def test_plan_with_the_maximum_step_count_is_fully_compensated(shop):
    plan = Plan()
    holds = [plan.step(f"hold{number}", shop("stock.reserve"), ITEM) for number in range(199)]
    plan.step("last", shop("stock.reserve"), {"sku": "P-1007", "quantity": 1}, after=holds)
    result = shop.client.begin().run(plan, wait=120)
    assert is_compensated(result)
    assert list_operations(shop, result.reach_id) == ["reserve_stock"] * 199 + ["release_stock"] * 199


@run_concurrently
def test_results_that_are_too_large_only_together_reach_the_caller(job_service):
    plan = Plan()
    for number in range(5):
        plan.step(f"part{number}", job_service("export"), {"size": 600_000 + 2 * number})
    result = job_service.client.begin().run(plan, wait=120)
    assert [len(part["text"]) for part in result.payload.values()] == list(range(300_000, 300_005))
