"""Pure functions that check budgets, undo, schedules and triggers against the ERP's records, and yield violations."""

from collections import Counter

from chaos import workload
from chaos.automations import TRIGGER_NAMES
from chaos.budget_pools import BUDGET_LIMIT, SKU
from reach.protocol.intent import get_root_id
from support.consistency_checker import get_allowed_effect_counts


def is_pool_effect(effect):
    return effect["operation"] in ("reserve_stock", "release_stock") and effect["result"]["sku"] == SKU


def is_automation_effect(effect):
    return effect["operation"] == "create_return"


def is_feature_effect(effect):
    return is_pool_effect(effect) or is_automation_effect(effect)


def exclude_pool_holds(totals):
    return totals | {"stock_held": totals["stock_held"] - totals["stock"][SKU]["held"]}


def check_compensation_requests(requests):
    """`requests` has (operation, id of the record) for each compensation that the ERP executed or found redundant.

    The ERP refuses to release a hold twice, so its log of effects cannot show a second compensation.
    """
    for (operation, record_id), request_count in Counter(requests).items():
        if request_count > 1:
            yield f"{record_id}: it was undone twice; the ERP got {operation} {request_count} times"


def check_budgets(history, effects):
    """Replay the ERP's holds and releases in its own order, and compare each pool's total with the limit."""
    held, pools_by_hold, exceeded_pools = Counter(), {}, set()
    for effect in effects:
        hold = effect["result"]
        if effect["operation"] == "release_stock":
            held[pools_by_hold.get(hold["hold_id"])] -= hold["quantity"]
        elif (call := history.calls.get(get_root_id(effect["key"]))) is None:
            yield f"{effect['key']}: took effect, and no one sent it"
        else:
            pools_by_hold[hold["hold_id"]] = call.pool
            held[call.pool] += hold["quantity"]
            if held[call.pool] > BUDGET_LIMIT and call.pool not in exceeded_pools:
                exceeded_pools.add(call.pool)
                yield f"{call.pool}: the budget of {BUDGET_LIMIT} was exceeded; the ERP held {held[call.pool]}"
    for pool in {call.pool for call in history.calls.values() if history.used is not None}:
        used = history.used.get(pool, 0)
        # An unknown write holds budget, and so does one whose compensation is unknown.
        if used < held[pool] or (used > held[pool] and pool not in history.unsettled_pools):
            yield f"{pool}: the budget's use is {used}, and the ERP holds {held[pool]}"


def _list_write_statuses(reach_id, result):
    """Return the status of the write `reach_id` or, for a plan, `ok` for each step if it completed."""
    if result.get("saga") is None:
        return {reach_id: result["status"]}
    return {f"{reach_id}.{step}": "ok" for step in result["saga"]["steps"] if result["status"] == "ok"}


def check_undos(history, effects):
    holds = [effect for effect in effects if effect["operation"] == "reserve_stock"]
    effect_counts = Counter(effect["key"] for effect in holds)
    keys_by_hold = {effect["result"]["hold_id"]: effect["key"] for effect in holds}
    releases = {
        keys_by_hold.get(effect["params"]["hold_id"]): effect
        for effect in effects
        if effect["operation"] == "release_stock"
    }
    yield from (f"{key}: it took effect {count} times" for key, count in effect_counts.items() if count > 1)
    for reach_id, call in history.calls.items():
        if call.result is None:
            yield f"{reach_id}: no outcome"
            continue
        for write_id, status in _list_write_statuses(reach_id, call.result).items():
            state = history.undo_states.get(write_id)
            if min(effect_counts[write_id], 1) not in get_allowed_effect_counts(status):
                yield f"{write_id}: it is {status}, and took effect {effect_counts[write_id]} times"
            elif not call.is_in_undone_session and write_id in releases:
                yield f"{write_id}: it was undone, and its session was not"
            elif call.is_in_undone_session and status == "ok" and state not in ("undone", "undo_unknown"):
                yield f"{write_id}: its session was undone, and it is {state or 'not listed'}"
    for write_id, state in history.undo_states.items():
        if state == "undone" and write_id not in releases:
            yield f"{write_id}: it is undone, and the ERP still holds it"


def check_automations(history, effects):
    effect_counts = Counter(effect["params"]["reason"].replace("+00:00", "Z") for effect in effects)
    for call_id in (*history.ticks, *history.acknowledged_events):
        status, effect_count = history.statuses.get(call_id), effect_counts[call_id]
        if status is None:
            yield f"{call_id}: it was lost"
        elif status not in ("ok", *workload.FAULT_STATUSES):
            yield f"{call_id}: it cannot end as {status}"
        elif min(effect_count, 1) not in get_allowed_effect_counts(status):
            yield f"{call_id}: it is {status}, and took effect {effect_count} times"
    # Also the ticks that came after the last required one.
    yield from (f"{call_id}: it was acted on {count} times" for call_id, count in effect_counts.items() if count > 1)
    for call_id in history.repeated_events:
        yield f"{call_id}: it was delivered again after its acknowledgment"


def _is_over_budget(result):
    return (result.get("error") or {}).get("code") == "budget_exceeded"


def find_unexercised_pool_cases(history, effects):
    """Return what the run had to include for the checks of budgets and undo to mean anything, and did not."""
    results = [call.result for call in history.calls.values() if call.result]
    undone_ids = [write_id for write_id, state in history.undo_states.items() if state == "undone"]
    completed_ids = {result["reach_id"] for result in results if result["status"] == "ok"}
    reserved = Counter()
    for effect in effects:
        if effect["operation"] == "reserve_stock" and (call := history.calls.get(get_root_id(effect["key"]))):
            reserved[call.pool] += effect["result"]["quantity"]
    cases = {
        "a write over its budget": any(_is_over_budget(result) and not result.get("saga") for result in results),
        "a plan's step over its budget": any(_is_over_budget(result) and result.get("saga") for result in results),
        "a write within released budget": any(quantity > BUDGET_LIMIT for quantity in reserved.values()),
        "an undone write": any("." not in write_id for write_id in undone_ids),
        "an undone step": any("." in write_id and get_root_id(write_id) in completed_ids for write_id in undone_ids),
        "a repeated undo": history.confirmations["repeated"],
        "an undo after a failed compensation": history.saw_failed_compensation,
    }
    return [name for name, is_exercised in cases.items() if not is_exercised]


def find_unexercised_automation_cases(history):
    ok_ids = {call_id for call_id, status in history.statuses.items() if status == "ok"}
    redelivered_ids = [call_id for call_id in ok_ids if history.acknowledged_events[call_id] > 1]
    cases = {
        "a tick": ok_ids.intersection(history.ticks),
        **{
            f"a redelivered {name} event": any(call_id.startswith(f"trigger:{name}:") for call_id in redelivered_ids)
            for name in TRIGGER_NAMES
        },
        "a resumed subscription": ok_ids & history.resumed_events,
    }
    return [name for name, is_exercised in cases.items() if not is_exercised]
