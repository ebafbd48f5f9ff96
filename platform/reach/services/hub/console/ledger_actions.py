"""Confirmation pages that decide an approval, cancel work, settle a write, or retry or resolve a plan's step."""

import time
from typing import Any, Literal

from fastapi import Request
from fastapi.responses import Response

from reach.domain.access.actor import Actor
from reach.domain.access.authority import require_entry_access
from reach.domain.access.scope import resolve_scope
from reach.domain.ledger import action_rules
from reach.domain.ledger.entry import Entry
from reach.domain.ledger.views import describe_steps
from reach.domain.saga.state_machine import is_resolvable
from reach.protocol.errors import InvalidInput, NotFound
from reach.protocol.intent import CallId, get_root_id
from reach.services.hub.api import ledger
from reach.services.hub.console.actions import ActionReport, render_confirmation, submit_action
from reach.services.hub.console.dependencies import Form, SignedIn, SignedInOperator
from reach.services.hub.console.rendering import build_url, create_page_router, parse_json_field
from reach.services.hub.state import Hub, HubState
from reach.storage.ledger import queries
from reach.storage.ledger.operator_actions import check_approver
from reach.storage.ledger.views import describe_entries

router = create_page_router()
RepairAction = Literal["retry", "resolve"]


async def _describe_entry(hub: HubState, entry: Entry) -> dict[str, Any]:
    return (await describe_entries([entry], hub.database, hub.catalog))[0]


async def _find_operable_entry(hub: HubState, operator: Actor, name: str) -> Entry:
    entry = await ledger.find_visible_entry(hub, operator, name)
    require_entry_access(operator, "operator", entry)
    return entry


def _format_subject(view: dict[str, Any]) -> str:
    return f"{view['tool'] or 'the plan'} ({view['id']})"


@router.get("/approvals/review")
async def show_approval(request: Request, hub: Hub, session: SignedIn, id: CallId) -> Response:
    actor, scope = session.identity, resolve_scope(session.identity, hub.catalog)
    entries = {entry.call.reach_id: entry for entry in await queries.fetch_entries(hub.database, [id, get_root_id(id)])}
    entry, plan = entries.get(id), entries.get(get_root_id(id))
    denial = check_approver(actor, entry) if entry else None
    if not (entry and entry.approval_requirement) or (denial and not queries.is_in_scope(entry, scope)):
        raise NotFound(f"There is no call {id} that you may decide.")
    [view] = await ledger.add_earlier_decisions(hub, [entry], [await _describe_entry(hub, entry)])
    is_plan_visible = plan and plan.saga and (not denial or queries.is_in_scope(plan, scope))
    return render_confirmation(
        request,
        "confirm_approval",
        "/console/approvals",
        entry=view,
        steps=describe_steps(plan, hub.catalog) if plan and is_plan_visible else [],
        refusal=action_rules.check_decidable(entry, time.time()) or denial,
    )


@router.post("/approvals/review")
async def decide_approval(request: Request, hub: Hub, session: SignedIn, form: Form, id: CallId) -> Response:
    async def perform_action() -> ActionReport:
        decision = ledger.ApprovalDecision.model_validate({**form, "id": id})
        view = await ledger.decide_approval(hub, session.identity, decision)
        if not decision.approved:
            return ActionReport(f"Rejected {_format_subject(view)}.", view["changed"])
        warnings: tuple[str, ...] = ()
        if view["status"] == "awaiting_approval" and view["approval"] is None:
            warnings = ("A newer rule requires another approval.",)
        elif view["error"]:
            warnings = (f"Its status is {view['status']}: {view['error']}",)
        return ActionReport(f"Approved {_format_subject(view)}.", view["changed"], warnings)

    return await submit_action(
        request, form, "/console/approvals", perform_action, lambda: show_approval(request, hub, session, id)
    )


@router.get("/cancel")
async def show_cancellation(request: Request, hub: Hub, operator: SignedInOperator, id: CallId) -> Response:
    entry = await _find_operable_entry(hub, operator, id)
    return render_confirmation(
        request,
        "confirm_cancel",
        "/console/jobs",
        entry=await _describe_entry(hub, entry),
        steps=describe_steps(entry, hub.catalog) if entry.saga else [],
        follower_count=len(entry.follower_reach_ids),
        refusal=action_rules.check_cancelable(entry),
    )


@router.post("/cancel")
async def cancel_entry(request: Request, hub: Hub, operator: SignedInOperator, form: Form, id: CallId) -> Response:
    async def perform_action() -> ActionReport:
        view = await ledger.cancel_entry(hub, operator, ledger.EntryAction.model_validate({**form, "id": id}))
        subject = _format_subject(view)
        text = f"Canceled {subject}." if view["status"] == "canceled" else f"Asked {subject} to stop."
        return ActionReport(text, view["changed"])

    return await submit_action(
        request, form, "/console/jobs", perform_action, lambda: show_cancellation(request, hub, operator, id)
    )


@router.get("/settle")
async def show_settlement(request: Request, hub: Hub, operator: SignedInOperator, id: CallId) -> Response:
    entry = await _find_operable_entry(hub, operator, id)
    leaders = await queries.fetch_entries(hub.database, [entry.leader_reach_id]) if entry.leader_reach_id else []
    tool_version = action_rules.find_tool_version(hub.catalog, (leaders or [entry])[0].target)
    return render_confirmation(
        request,
        "confirm_settle",
        "/console/unknown",
        entry=await _describe_entry(hub, entry),
        returns=tool_version and tool_version.spec.returns,
        compensation_tool=entry.compensation and entry.compensation.target.tool,
        references=action_rules.list_result_references(entry),
        refusal=action_rules.check_settleable(entry),
    )


@router.post("/settle")
async def settle_write(request: Request, hub: Hub, operator: SignedInOperator, form: Form, id: CallId) -> Response:
    async def perform_action() -> ActionReport:
        settlement = ledger.Settlement.model_validate({**form, "id": id, "payload": parse_json_field(form, "payload")})
        if settlement.payload is not None and not settlement.happened:
            raise InvalidInput("A write that did not happen has no payload. Clear the payload, or change the outcome.")
        view = await ledger.settle_write(hub, operator, settlement)
        outcome = "it happened" if settlement.happened else "it did not happen"
        return ActionReport(f"Settled {_format_subject(view)}: {outcome}.", view["changed"])

    return await submit_action(
        request, form, "/console/unknown", perform_action, lambda: show_settlement(request, hub, operator, id)
    )


@router.get("/repair")
async def show_repair(
    request: Request, hub: Hub, operator: SignedInOperator, id: CallId, step: str, action: RepairAction
) -> Response:
    entry = await _find_operable_entry(hub, operator, id)
    if entry.saga is None or step not in entry.saga.steps:
        raise NotFound(f"{id} is not a plan with a step {step}.")
    planned_step, state = (
        next(planned for planned in entry.saga.plan.steps if planned.id == step),
        entry.saga.steps[step],
    )
    is_eligible = state.status == "undo_failed" if action == "retry" else is_resolvable(planned_step, state)
    is_eligible &= entry.saga.phase == "compensating"
    return render_confirmation(
        request,
        "confirm_repair",
        build_url("/console/plan", id=id),
        entry=await _describe_entry(hub, entry),
        step=next(described for described in describe_steps(entry, hub.catalog) if described["id"] == step),
        action=action,
        refusal=None if is_eligible else f"There is nothing to {action}: step {step} is {state.status}.",
    )


@router.post("/repair")
async def repair_plan(
    request: Request, hub: Hub, operator: SignedInOperator, form: Form, id: CallId, step: str, action: RepairAction
) -> Response:
    async def perform_action() -> ActionReport:
        repair = ledger.PlanRepair.model_validate({**form, "id": id, "step": step})
        view = await ledger.repair_plan(hub, operator, action, repair)
        text = f"Started a retry of the compensation of {step}." if action == "retry" else f"Resolved step {step}."
        return ActionReport(text, view["changed"])

    return await submit_action(
        request,
        form,
        build_url("/console/plan", id=id),
        perform_action,
        lambda: show_repair(request, hub, operator, id, step, action),
    )
