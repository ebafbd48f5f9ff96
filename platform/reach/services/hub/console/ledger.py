"""Pages for ledger entries: approvals, jobs, plans and unknown writes."""

from collections.abc import Sequence
from typing import Any, Literal

from fastapi import Request
from fastapi.responses import Response

from reach.domain.access.actor import Actor
from reach.domain.access.scope import resolve_scope
from reach.domain.ledger.action_rules import check_cancelable
from reach.domain.ledger.entry import Entry
from reach.domain.saga.state_machine import is_resolvable
from reach.protocol.errors import NotFound
from reach.services.hub.api import ledger
from reach.services.hub.console import plan_graph
from reach.services.hub.console.dependencies import SignedIn, SignedInViewer
from reach.services.hub.console.rendering import (
    PageNumber,
    RowPage,
    compute_row_limit,
    create_page_router,
    render_page,
    select_page,
)
from reach.services.hub.state import Hub, HubState
from reach.storage.ledger import queries
from reach.storage.ledger.operator_actions import check_approver
from reach.storage.ledger.views import describe_entries

router = create_page_router()


async def _describe_entries(hub: HubState, viewer: Actor, entries: Sequence[Entry]) -> list[dict[str, Any]]:
    """Return the view of each of `entries`, with the actions that `viewer` is offered."""
    views = await describe_entries(entries, hub.database, hub.catalog)
    for entry, view in zip(entries, views, strict=True):
        view["can_operate"] = viewer.has_role("operator", *entry.services)
        view["can_cancel"] = view["can_operate"] and check_cancelable(entry) is None
        view["is_stopping"] = entry.cancel_requested and entry.state == "running"
        view["approver_denial"] = check_approver(viewer, entry)
    return views


async def _list_page(hub: HubState, viewer: Actor, page: int, kind: str | None, status: str | None) -> RowPage:
    entries = await queries.list_entries(
        hub.database, compute_row_limit(page), kind=kind, status=status, scope=resolve_scope(viewer, hub.catalog)
    )
    row_page = select_page(entries, page)
    return row_page._replace(rows=await _describe_entries(hub, viewer, row_page.rows))


@router.get("/approvals")
async def show_approvals(request: Request, hub: Hub, session: SignedIn, page: PageNumber = 1) -> Response:
    entries = await ledger.find_approvals(hub, session.identity, compute_row_limit(page))
    row_page = select_page(entries, page)
    views = await _describe_entries(hub, session.identity, row_page.rows)
    views = await ledger.add_earlier_decisions(hub, row_page.rows, views)
    return render_page(request, "approvals", page=row_page._replace(rows=views))


@router.get("/jobs")
async def show_jobs(
    request: Request,
    hub: Hub,
    viewer: SignedInViewer,
    status: Literal["running", "queued"] | None = None,
    page: PageNumber = 1,
) -> Response:
    return render_page(request, "jobs", page=await _list_page(hub, viewer, page, "job", status), status=status)


@router.get("/plans")
async def show_plans(
    request: Request,
    hub: Hub,
    viewer: SignedInViewer,
    status: Literal["running", "awaiting_approval", "needs_attention"] | None = None,
    page: PageNumber = 1,
) -> Response:
    return render_page(request, "plans", page=await _list_page(hub, viewer, page, "plan", status), status=status)


@router.get("/plan")
async def show_plan(request: Request, hub: Hub, admin: SignedInViewer, id: str) -> Response:
    entry = await ledger.find_visible_entry(hub, admin, id)
    if (saga := entry.saga) is None:
        raise NotFound(f"{id} is not a plan.")
    is_stopped = saga.phase == "compensating" or entry.state == "ended"
    step_names = {f"{entry.call.reach_id}.{state.key}": name for name, state in saga.steps.items() if state.key}
    # A started step keeps the compensation that was authorized with it, even if the catalog has changed.
    compensation_tools = {
        step.id: compensation.tool
        for step in saga.plan.steps
        if (tool_version := hub.catalog.select_tool_version(step.tool, step.version))
        and (compensation := tool_version.spec.compensate)
    }
    for step_entry in await queries.fetch_entries(hub.database, list(step_names)):
        if step_entry.compensation:
            compensation_tools[step_names[step_entry.call.reach_id]] = step_entry.compensation.target.tool
    return render_page(
        request,
        "plan",
        plan=(await _describe_entries(hub, admin, [entry]))[0],
        labels={name: plan_graph.label_step(state, is_stopped) for name, state in saga.steps.items()},
        statuses={name: state.status for name, state in saga.steps.items()},
        pending_keys={name: state.pending_key for name, state in saga.steps.items()},
        compensation_tools=compensation_tools,
        resolvable=[step.id for step in saga.plan.steps if is_resolvable(step, saga.steps[step.id])],
        graph=plan_graph.lay_out_plan(saga.plan),
        sizes=plan_graph,
    )


@router.get("/unknown")
async def show_unknown_writes(request: Request, hub: Hub, viewer: SignedInViewer, page: PageNumber = 1) -> Response:
    return render_page(request, "unknown", page=await _list_page(hub, viewer, page, None, "unknown"))
