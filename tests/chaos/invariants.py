"""Pure functions that compare the clients' history with the ERP's log of effects, and return violations."""

from collections import Counter

from chaos import workload
from support.consistency_checker import STEP_EFFECTS, find_violations, get_allowed_effect_counts, get_latest_results


def get_outcome(result):
    return result["saga"]["state"] if "saga" in result else result["status"]


def get_outcomes_by_call(history):
    """Return the set of reported outcomes by call id. Only a read can have more than one."""
    last = {call_id: {get_outcome(result)} for call_id, result in get_latest_results(history.results).items()}
    return last | {call_id: {status for status, _ in answers} for call_id, answers in history.reads.items()}


def find_unexercised_kinds(history):
    """Return the kinds of which no call had its expected outcome, counting results that a settlement later replaced."""
    seen = {(history.sent[result["id"]][0], get_outcome(result)) for result in history.results}
    seen |= {(history.sent[call_id][0], status) for call_id, answers in history.reads.items() for status, _ in answers}
    return [name for name, kind in workload.KINDS.items() if (name, kind.expected_outcome) not in seen]


def check_invariants(history, effects, before, after, limit):
    """Return all violations. `effects` is the ERP's log of the run, and `before` and `after` are its totals."""
    writes = {
        call_id: workload.PLAN_WRITES if "steps" in fields else None
        for call_id, (kind, fields) in history.sent.items()
        if "read" not in kind
    }
    amounts = {payment.amount for payment in history.payments}
    retried = [effect for effect in effects if effect["params"].get("amount") in amounts]
    revoked = [effect for effect in effects if effect["key"] in history.revoked_writes]
    separately_checked = {effect["seq"] for effect in (*retried, *revoked)}
    other_effects = [effect for effect in effects if effect["seq"] not in separately_checked]
    violations = [
        *find_violations(history.agent, writes, history.results, other_effects),
        *_check_retried_payments(history.payments, retried),
        *_check_revocations(history.revoked_writes, revoked),
        *_check_outcomes(history, writes),
        *_check_permissions(history, effects),
        *_check_totals(history, writes, before, after),
        *_check_dead_letters(history),
    ]
    if history.unacknowledged:
        violations.append(f"Kafka never acknowledged {history.unacknowledged} intents")
    if after["peak_concurrency"] > limit:
        violations.append(f"the ERP had {after['peak_concurrency']} calls at once, and its limit is {limit}")
    return violations


def _check_outcomes(history, writes):
    outcomes = get_outcomes_by_call(history)
    for call_id, (kind, fields) in history.sent.items():
        if call_id not in outcomes and call_id not in writes:
            yield f"{call_id}: no outcome"
        allowed = {workload.KINDS[kind].expected_outcome, *workload.KINDS[kind].tolerated_outcomes}
        for outcome in outcomes.get(call_id, set()) - allowed:
            yield f"{call_id}: a call of the kind '{kind}' cannot end as {outcome}"
        if any(status == "ok" and sku != fields["params"]["sku"] for status, sku in history.reads.get(call_id, ())):
            yield f"{call_id}: it got another call's answer"


def _check_retried_payments(payments, effects):
    for payment in payments:
        results = [effect["result"] for effect in effects if effect["params"]["amount"] == payment.amount]
        name = f"{payment.protocol}-{payment.amount}"
        if payment.result is None:
            yield f"{name}: no outcome"
        elif len(results) not in get_allowed_effect_counts(status := payment.result["status"]):
            yield f"{name}: it was sent again, is {status}, and took effect {len(results)} times"
        elif status == "ok" and payment.result["payload"]["payment_id"] != results[0]["payment_id"]:
            yield f"{name}: its payload is not the ERP's"


def _check_dead_letters(history):
    # A reset redelivers old intents, which no longer verify if their key has since been revoked.
    expected = tuple(f"No valid key of {name} " for name in history.revoked_agents)
    for letter in history.dead_letters:
        if not letter["message"].startswith(expected):
            yield f"a dead letter from {letter['source']}: {letter['message']}"


def _check_revocations(revoked, effects):
    keys = {effect["key"] for effect in effects}
    for reach_id, (method, status) in revoked.items():
        if reach_id in keys:
            yield f"{reach_id}: it took effect after '{method}'"
        elif status not in ("denied", "unavailable"):
            yield f"{reach_id}: it ended as {status} after '{method}'"


def _check_permissions(history, effects):
    for effect in effects:
        customer = effect["params"]["customer_id"] if effect["operation"] == "charge_payment" else workload.UNRESTRICTED
        if customer != workload.UNRESTRICTED and effect["key"] not in history.approved:
            reason = "denied" if customer == workload.DENIED else "not approved"
            yield f"{effect['key']}: it took effect, though it was {reason}"


def _iterate_net_effect_counts(history, writes):
    """Yield each write and step with the net effect counts that its result permits: {0}, {1} or both."""
    for call_id, result in get_latest_results(history.results).items():
        fields = history.sent[call_id][1]
        if "saga" in result:
            for step in (candidate for candidate in fields["steps"] if candidate["id"] in workload.PLAN_WRITES):
                counts = STEP_EFFECTS.get(result["saga"]["steps"][step["id"]], [(0, 0)])
                yield step, {applied - compensated for applied, compensated in counts}
        elif call_id in writes and "tool" in fields:
            yield fields, get_allowed_effect_counts(result["status"])
    for payment in history.payments:
        status = payment.result["status"] if payment.result else "unknown"
        yield {"params": {"amount": payment.amount}}, get_allowed_effect_counts(status)


def _check_totals(history, writes, before, after):
    """Compare the ERP's totals with the results, independently of its log of effects and of the idempotency keys."""
    minimum, maximum = Counter(), Counter()
    for write, net_counts in _iterate_net_effect_counts(history, writes):
        params = write["params"]
        account = (
            "money charged" if "amount" in params else "units ordered" if "customer_id" in params else "units held"
        )
        size = params.get("amount") or params["quantity"]
        minimum[account] += size * min(net_counts)
        maximum[account] += size * max(net_counts)
    for account, change in compute_total_changes(before, after).items():
        if not minimum[account] <= change <= maximum[account]:
            yield f"{account}: the ERP has {change:.0f}, and results imply {minimum[account]} to {maximum[account]}"


def compute_total_changes(before, after):
    return {
        "money charged": (after["charged"] - after["voided"]) - (before["charged"] - before["voided"]),
        "units held": after["stock_held"] - before["stock_held"],
        "units ordered": before["stock_on_hand"] - after["stock_on_hand"],
    }
