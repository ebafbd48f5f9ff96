"""Pages for schedules and triggers."""

from typing import Any

from fastapi import Request
from fastapi.responses import Response

from reach.domain.access.actor import Actor
from reach.domain.automation.definitions import Automation
from reach.domain.automation.schedules import Schedule
from reach.domain.automation.triggers import StoredTrigger
from reach.protocol.units import Name
from reach.services.hub import automation_views as views
from reach.services.hub.api import automations as api
from reach.services.hub.api.actions import Action
from reach.services.hub.console.actions import ActionReport, render_confirmation, submit_action
from reach.services.hub.console.dependencies import Form, SignedInPlatformOperator, SignedInPlatformViewer
from reach.services.hub.console.rendering import (
    PageNumber,
    compute_row_limit,
    create_page_router,
    render_page,
    select_page,
)
from reach.services.hub.state import Hub, HubState

router = create_page_router()
REPORTS = {
    "pause": "Paused {name}.",
    "resume": "Resumed {name}.",
    "release": "Released {event_count} events of {name}.",
    "discard": "Discarded {event_count} events of {name}.",
}


def _can_operate(viewer: Actor) -> bool:
    return viewer.get_services("operator") is None


@router.get("/schedules")
async def show_schedules(request: Request, hub: Hub, viewer: SignedInPlatformViewer, page: PageNumber = 1) -> Response:
    selected = select_page(await views.list_automations(hub, Schedule), page)
    described = selected._replace(rows=await views.describe_schedules(hub, selected.rows))
    return render_page(request, "schedules", page=described, can_operate=_can_operate(viewer))


@router.get("/triggers")
async def show_triggers(request: Request, hub: Hub, viewer: SignedInPlatformViewer, page: PageNumber = 1) -> Response:
    selected = select_page(await views.list_automations(hub, StoredTrigger), page)
    described = selected._replace(rows=await views.describe_triggers(hub, selected.rows))
    return render_page(request, "triggers", page=described, can_operate=_can_operate(viewer))


@router.get("/schedules/{name}")
async def show_runs(
    request: Request, hub: Hub, viewer: SignedInPlatformViewer, name: Name, page: PageNumber = 1
) -> Response:
    rows = await api.list_runs(hub, viewer, name, None, compute_row_limit(page))
    return render_page(request, "firings", title=name, section="Schedules", page=select_page(rows, page))


@router.get("/triggers/{name}")
async def show_events(
    request: Request, hub: Hub, viewer: SignedInPlatformViewer, name: Name, page: PageNumber = 1
) -> Response:
    rows = await api.list_events(hub, viewer, name, None, compute_row_limit(page))
    return render_page(request, "firings", title=name, section="Triggers", page=select_page(rows, page))


async def _render_change(request: Request, hub: HubState, model: type[Automation], name: str, action: str) -> Response:
    await hub.follower.catch_up()
    automation: Any = views.get_automation(hub.catalog, model, name)
    [row] = await (views.describe_schedules if model is Schedule else views.describe_triggers)(hub, [automation])
    values = {"kind": model.kind, "row": row, "action": action, "refusal": None}
    state_token = api.compute_state_token(hub.catalog, model, name)
    return render_confirmation(
        request, "confirm_automation", f"/console/{model.kind}s", state_token=state_token, **values
    )


async def _submit_change(
    request: Request, hub: HubState, operator: Actor, form: Form, model: type[Automation], name: str, action: Any
) -> Response:
    async def perform_action() -> ActionReport:
        change = api.change_schedule if model is Schedule else api.change_trigger
        reply = await change(hub, operator, name, action, Action.model_validate(form))
        return ActionReport(REPORTS[action].format_map(reply), reply["changed"])

    return await submit_action(
        request,
        form,
        f"/console/{model.kind}s",
        perform_action,
        lambda: _render_change(request, hub, model, name, action),
    )


@router.get("/schedules/{name}/{action}")
async def show_schedule_change(
    request: Request, hub: Hub, _: SignedInPlatformOperator, name: Name, action: api.ScheduleAction
) -> Response:
    return await _render_change(request, hub, Schedule, name, action)


@router.post("/schedules/{name}/{action}")
async def change_schedule(
    request: Request, hub: Hub, operator: SignedInPlatformOperator, form: Form, name: Name, action: api.ScheduleAction
) -> Response:
    return await _submit_change(request, hub, operator, form, Schedule, name, action)


@router.get("/triggers/{name}/{action}")
async def show_trigger_change(
    request: Request, hub: Hub, _: SignedInPlatformOperator, name: Name, action: api.TriggerAction
) -> Response:
    return await _render_change(request, hub, StoredTrigger, name, action)


@router.post("/triggers/{name}/{action}")
async def change_trigger(
    request: Request, hub: Hub, operator: SignedInPlatformOperator, form: Form, name: Name, action: api.TriggerAction
) -> Response:
    return await _submit_change(request, hub, operator, form, StoredTrigger, name, action)
