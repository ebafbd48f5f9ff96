"""Endpoints that list schedules and triggers, pause them, and release or discard held events."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query

from reach.domain.access.actor import Actor
from reach.domain.automation.definitions import Automation, Pause
from reach.domain.automation.firings import FiringState
from reach.domain.automation.loop_guard import PAUSED
from reach.domain.automation.schedules import Schedule
from reach.domain.automation.triggers import StoredTrigger
from reach.domain.catalog.automations import build_pause_key
from reach.domain.catalog.items import CatalogChanges
from reach.domain.catalog.state import Catalog
from reach.domain.state_tokens import check_state_token, compute_token
from reach.protocol.units import Name
from reach.services.hub import automation_views as views
from reach.services.hub.api.actions import Action
from reach.services.hub.auth import PlatformOperator, PlatformViewer
from reach.services.hub.request_bodies import BoundedRoute
from reach.services.hub.state import Hub, HubState
from reach.storage.audit import write_audit_record
from reach.storage.automation.events import resolve_held_events
from reach.storage.automation.listing import list_firings

router = APIRouter(prefix="/v1", tags=["automations"], route_class=BoundedRoute)
RowLimit = Annotated[int, Query(ge=1, le=10_000)]
ScheduleAction = Literal["pause", "resume"]
TriggerAction = Literal["pause", "resume", "release", "discard"]


@router.get("/schedules")
async def list_schedules(hub: Hub, _: PlatformViewer) -> list[dict[str, Any]]:
    """List the schedules, each with its next tick and its last run."""
    return await views.describe_schedules(hub, await views.list_automations(hub, Schedule))


@router.get("/triggers")
async def list_triggers(hub: Hub, _: PlatformViewer) -> list[dict[str, Any]]:
    """List the triggers, each with its last event and the number of events that are held or waiting."""
    return await views.describe_triggers(hub, await views.list_automations(hub, StoredTrigger))


async def _list_firings(
    hub: HubState, model: type[Automation], name: str, state: str | None, limit: int
) -> list[dict[str, Any]]:
    if not (rows := await list_firings(hub.database, f"{model.kind}:{name}", state, limit)):
        await hub.follower.synchronize()
        views.get_automation(hub.catalog, model, name)  # One that was removed still has its rows.
    return rows


@router.get("/schedules/{name}/runs")
async def list_runs(
    hub: Hub, _: PlatformViewer, name: Name, state: FiringState | None = None, limit: RowLimit = 50
) -> list[dict[str, Any]]:
    """List the latest ticks of a schedule, newest first."""
    return await _list_firings(hub, Schedule, name, state, limit)


@router.get("/triggers/{name}/events")
async def list_events(
    hub: Hub, _: PlatformViewer, name: Name, state: FiringState | None = None, limit: RowLimit = 50
) -> list[dict[str, Any]]:
    """List the latest events of a trigger, newest first, without their data."""
    return await _list_firings(hub, StoredTrigger, name, state, limit)


def compute_state_token(catalog: Catalog, model: type[Automation], name: str) -> str:
    """Return a token of the definition and the pause of the schedule or trigger `name`."""
    return compute_token(catalog.get_policy_items(model).get(name), catalog.pauses.get(f"{model.kind}/{name}"))


async def _set_paused(
    hub: HubState, operator: Actor, model: type[Automation], name: str, action: str, request: Action
) -> bool:
    def propose_changes(catalog: Catalog) -> CatalogChanges:
        views.get_automation(catalog, model, name)
        if (f"{model.kind}/{name}" in catalog.pauses) == (action == "pause"):
            return {}
        check_state_token(request.expected_state, compute_state_token(catalog, model, name), f"The {model.kind} {name}")
        return {build_pause_key(model.kind, name): Pause(by=operator.name) if action == "pause" else None}

    audit_action = f"{model.kind}.{action}"
    return bool(await hub.store.commit_changes(operator, audit_action, name, propose_changes, reason=request.reason))


@router.post("/schedules/{name}/{action}")
async def change_schedule(
    hub: Hub, operator: PlatformOperator, name: Name, action: ScheduleAction, request: Action | None = None
) -> dict[str, Any]:
    """Pause or resume a schedule. The ticks in between never run."""
    return {"name": name, "changed": await _set_paused(hub, operator, Schedule, name, action, request or Action())}


@router.post("/triggers/{name}/{action}")
async def change_trigger(
    hub: Hub, operator: PlatformOperator, name: Name, action: TriggerAction, request: Action | None = None
) -> dict[str, Any]:
    """Pause a trigger, which holds its events; resume it, which releases those; or release or discard all held ones."""
    request, is_changed, event_count = request or Action(), False, 0
    if action in ("pause", "resume"):
        is_changed = await _set_paused(hub, operator, StoredTrigger, name, action, request)
    else:
        await _list_firings(hub, StoredTrigger, name, None, 1)  # Raises NotFound.
        state_token = compute_state_token(hub.catalog, StoredTrigger, name)
        check_state_token(request.expected_state, state_token, f"The trigger {name}")
    if action != "pause":
        async with hub.database.transaction() as connection:
            reason, discard = PAUSED if action == "resume" else None, action == "discard"
            if event_count := await resolve_held_events(connection, f"trigger:{name}", reason, discard=discard):
                audit_action = "trigger.discard" if discard else "trigger.release"
                detail = {"event_count": event_count, "reason": request.reason}
                await write_audit_record(connection, operator, audit_action, name, detail)
    return {"name": name, "changed": is_changed or bool(event_count), "event_count": event_count}
