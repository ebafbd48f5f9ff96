from collections import Counter
from dataclasses import replace

import pytest

from chaos import feature_invariants as checks
from chaos.automations import AutomationHistory
from chaos.budget_pools import PoolCall, PoolHistory

OVER_BUDGET = {"error": {"code": "budget_exceeded"}}
TICK, WEBHOOK, TOPIC, SUBSCRIPTION = CALL_IDS = (
    "schedule:ticks:2027-01-08T03:00:02Z",
    "trigger:webhook:0",
    "trigger:topic:1",
    "trigger:subscription:2",
)


def build_call(reach_id, status, *steps, is_in_undone_session=True, **fields):
    saga = {"saga": {"steps": dict.fromkeys(steps)}} if steps else {}
    return {
        reach_id: PoolCall("pool", is_in_undone_session, {"reach_id": reach_id, "status": status, **saga, **fields})
    }


def build_hold(key, quantity):
    return {"operation": "reserve_stock", "key": key, "result": {"hold_id": f"H-{key}", "quantity": quantity}}


def build_release(key, quantity):
    return {**build_hold(key, quantity), "operation": "release_stock", "params": {"hold_id": f"H-{key}"}}


# A write of 12 and a step of 8 fill the budget. Both are undone, and then a write of 15 fits.
POOL_EFFECTS = [
    *(build_hold("write", 12), build_hold("plan.a", 8)),
    *(build_release("plan.a", 8), build_release("write", 12)),
    build_hold("kept", 15),
]
POOL_HISTORY = PoolHistory(
    calls=build_call("write", "ok")
    | build_call("plan", "ok", "a")
    | build_call("denied", "denied", **OVER_BUDGET)
    | build_call("denied plan", "failed", "a", **OVER_BUDGET)
    | build_call("kept", "ok", is_in_undone_session=False),
    undo_states={"write": "undone", "plan.a": "undone"},
    confirmations=Counter(repeated=1),
    saw_failed_compensation=True,
    used={"pool": 15},
)
AUTOMATION_HISTORY = AutomationHistory(
    ticks=[TICK],
    acknowledged_events=Counter(CALL_IDS[1:] * 2),
    statuses=dict.fromkeys(CALL_IDS, "ok"),
    resumed_events={SUBSCRIPTION},
)


def check_pools(effects=POOL_EFFECTS, **changes):
    history = replace(POOL_HISTORY, **changes)
    return [*checks.check_budgets(history, effects), *checks.check_undos(history, effects)]


def check_automations(reasons=CALL_IDS, **changes):
    effects = [{"params": {"reason": reason.replace("Z", "+00:00")}} for reason in reasons]
    return list(checks.check_automations(replace(AUTOMATION_HISTORY, **changes), effects))


def test_a_valid_run_passes_and_exercises_every_case():
    assert check_pools() == check_pools(used={"pool": 19}, unsettled_pools={"pool"}) == check_automations() == []
    assert checks.find_unexercised_pool_cases(POOL_HISTORY, POOL_EFFECTS) == []
    assert checks.find_unexercised_automation_cases(AUTOMATION_HISTORY) == []


def test_an_empty_run_exercises_no_case():
    assert len(checks.find_unexercised_pool_cases(PoolHistory(), [])) == 7
    assert len(checks.find_unexercised_automation_cases(AutomationHistory())) == 5


@pytest.mark.parametrize(
    ("changes", "violation"),
    [
        ({"effects": [*POOL_EFFECTS[:3], POOL_EFFECTS[4], POOL_EFFECTS[3]]}, "exceeded; the ERP held 27"),
        ({"used": {"pool": 16}}, "the budget's use is 16"),
        ({"used": {"pool": 14}, "unsettled_pools": {"pool"}}, "the budget's use is 14"),
        ({"effects": [*POOL_EFFECTS, build_hold("other", 1)]}, "no one sent it"),
        ({"effects": [*POOL_EFFECTS, build_hold("denied", 1)], "used": {"pool": 16}}, "it is denied, and took effect"),
        ({"effects": [*POOL_EFFECTS, build_hold("kept", 1)], "used": {"pool": 16}}, "kept: it took effect 2 times"),
        ({"effects": [*POOL_EFFECTS, build_release("kept", 15)], "used": {}}, "its session was not"),
        ({"undo_states": {"write": "undone"}}, "plan.a: its session was undone, and it is not listed"),
        ({"undo_states": {**POOL_HISTORY.undo_states, "kept": "undone"}}, "the ERP still holds it"),
        ({"calls": {**POOL_HISTORY.calls, "open": PoolCall("pool", True)}}, "open: no outcome"),
    ],
)
def test_an_invalid_pool_reports_a_violation(changes, violation):
    [message] = check_pools(**changes)
    assert violation in message


def test_a_second_request_to_compensate_a_write_is_a_violation():
    requests = [("release_stock", "H-1"), ("release_stock", "H-2"), ("release_stock", "H-1")]
    [message] = checks.check_compensation_requests(requests)
    assert "H-1: it was undone twice" in message


@pytest.mark.parametrize("call_id", CALL_IDS)
def test_a_lost_or_repeated_tick_or_event_is_a_violation(call_id):
    others = [other for other in CALL_IDS if other != call_id]
    assert check_automations(others, statuses=dict.fromkeys(others, "ok")) == [f"{call_id}: it was lost"]
    assert check_automations(others) == [f"{call_id}: it is ok, and took effect 0 times"]
    assert check_automations([*CALL_IDS, call_id]) == [f"{call_id}: it was acted on 2 times"]
    statuses = {**AUTOMATION_HISTORY.statuses, call_id: "denied"}
    assert check_automations(others, statuses=statuses) == [f"{call_id}: it cannot end as denied"]


def test_a_delivery_after_the_acknowledgment_is_a_violation():
    [message] = check_automations(repeated_events={SUBSCRIPTION})
    assert "after its acknowledgment" in message
