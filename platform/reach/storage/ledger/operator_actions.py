"""Operator actions on the ledger: decide an approval, settle an unknown write, retry or resolve a flagged plan."""

from typing import Any

from reach.domain.access.actor import Actor
from reach.domain.ledger import action_rules, events
from reach.domain.ledger.entry import Entry
from reach.domain.ledger.views import describe_entry, mask_payload, mask_text
from reach.domain.saga.model import ManuallyResolved, RetryRequested
from reach.domain.saga.state_machine import is_resolvable
from reach.protocol import json_codec
from reach.protocol.errors import Conflict, Forbidden, InvalidInput
from reach.protocol.result import Approval
from reach.storage.ledger.decisions import compute_request_key
from reach.storage.ledger.unit_of_work import LedgerUnitOfWork

MAX_AUDITED_VALUE_BYTES = 8192


def check_approver(approver: Actor, entry: Entry) -> str | None:
    """Return the reason why `approver` may not decide `entry`, or None."""
    if not approver.is_approver:
        return f"{approver.name} has no approver role."
    call = entry.call
    users = call.user.values() if isinstance(call.user, dict) else [call.user]
    verified_names = (call.identity.subject, call.identity.email) if call.identity else ()
    own_names = {name.lower() for name in (approver.name, approver.email, approver.subject) if name}
    if own_names.intersection(
        str(name).lower() for name in (call.agent, call.sent_by, *users, *verified_names) if name
    ):
        return f"{approver.name} made this call, or it was made for them; someone else must decide it."
    missing = set(entry.approval_requirement.roles if entry.approval_requirement else ()) - approver.approver_roles
    if missing and not approver.is_platform_admin:
        return f"Deciding this call takes the role {' and '.join(sorted(missing))}."
    return None


async def decide_approval(
    unit: LedgerUnitOfWork, entry: Entry, approver: Actor, approved: bool, reason: str | None
) -> None:
    """Raise Forbidden if `approver` may not decide `entry`, and Conflict if it no longer awaits approval."""
    if denial_reason := check_approver(approver, entry):
        raise Forbidden(denial_reason)
    if refusal := action_rules.check_decidable(entry, unit.now):
        raise Conflict(refusal)
    approval = Approval(approved=approved, by=approver.name, at=unit.now, reason=reason)
    roles = ["*"] if approver.is_platform_admin else sorted(approver.approver_roles)
    await unit.apply_event(entry, events.ApprovalDecided(approval, roles, unit.authorize_entry(entry)))


async def settle_write(unit: LedgerUnitOfWork, entry: Entry, happened: bool, payload: Any, actor_name: str) -> None:
    """Record whether the unknown write `entry`, or its leader, `happened`.

    Raise Conflict if it is not unknown, and InvalidInput if `payload` cannot be its result.
    """
    if entry.is_unknown and entry.leader_reach_id:
        entry = await unit.transaction.get(entry.leader_reach_id) or entry
    if refusal := action_rules.check_settleable(entry):
        raise Conflict(refusal)
    if happened and (errors := action_rules.find_settlement_errors(entry, payload, unit.catalog)):
        raise InvalidInput(f"Nothing was settled: {'; '.join(errors)}.", code="bad_settlement")
    await unit.apply_event(entry, events.Settled(happened, payload, actor_name))


async def build_audit_detail(unit: LedgerUnitOfWork, entry: Entry, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the masked `arguments` of an action, with the fields that identify `entry` after it is purged."""
    plan, detail = await unit.get_plan(entry), dict(arguments)
    view = describe_entry(entry, plan, unit.catalog)
    if detail.get("reason"):
        detail["reason"] = mask_text(detail["reason"], entry, plan, unit.catalog)
    if detail.get("payload") is not None:
        detail["payload"] = mask_payload(entry, detail["payload"], plan, unit.catalog)
    detail |= {name: view[name] for name in ("id", "agent", "tool", "params")}
    if "approved" in detail and entry.approval_requirement and entry.approval_requirement.budgets:
        detail["budgets"] = [budget.model_dump() for budget in entry.approval_requirement.budgets]
    for name in ("params", "payload"):
        if (size := len(json_codec.encode(detail.get(name)))) > MAX_AUDITED_VALUE_BYTES:
            detail[name] = f"({size} bytes, omitted)"
    if "approved" in detail:  # `decisions.py` reads it as the first field.
        return {"request_key": compute_request_key(entry, unit.signer.keyring.platform_key), **detail}
    return detail


async def repair_plan(
    unit: LedgerUnitOfWork, entry: Entry, step_id: str | None, actor_name: str, *, retry: bool
) -> None:
    """Retry failed compensations, or without `retry` record that an operator has resolved the steps.

    `step_id` restricts this to one step. Raise Conflict if no step is eligible.
    """
    saga = entry.saga
    if saga is None or saga.phase != "compensating":
        raise Conflict("That is not a plan that needs attention.")
    states = [(step, saga.steps[step.id]) for step in saga.plan.steps if step_id in (None, step.id)]
    if not any(state.status == "undo_failed" if retry else is_resolvable(step, state) for step, state in states):
        unknown = [state.pending_key for _, state in states if state.status in ("unknown", "undo_unknown")]
        hint = f" Settle {entry.call.reach_id}.{unknown[0]} with `reach settle`." if unknown else ""
        raise Conflict(f"There is no step to {'retry' if retry else 'resolve'}.{hint}")
    for _, state in states:
        if not retry and state.status == "undo_unknown":
            compensation = await unit.transaction.get(f"{entry.call.reach_id}.{state.pending_key}")
            assert compensation
            await unit.apply_event(compensation, events.CompensationResolved(actor_name))
    unit.saga_events.append((entry.call.reach_id, RetryRequested(step_id) if retry else ManuallyResolved(step_id)))
