"""Describes schedules and triggers, for the API and the console."""

import os
import time
from collections.abc import Sequence
from typing import Any

from reach.domain.automation.definitions import Automation
from reach.domain.automation.schedules import TOLERANCE_S, Schedule
from reach.domain.automation.signatures import read_secrets
from reach.domain.automation.triggers import StoredTrigger
from reach.domain.catalog.automations import find_catalog_error
from reach.domain.catalog.state import Catalog
from reach.protocol.errors import NotFound, Unavailable
from reach.services.hub.state import HubState
from reach.storage.automation import listing


def get_automation[T: Automation](catalog: Catalog, model: type[T], name: str) -> T:
    """Return the schedule or trigger `name`. Raise NotFound."""
    if automation := catalog.get_policy_items(model).get(name):
        return automation
    raise NotFound(f"There is no {model.kind} {name}; see `reach {model.kind}s`.")


async def list_automations[T: Automation](hub: HubState, model: type[T]) -> list[T]:
    """Return the current schedules or triggers, in order of name."""
    await hub.follower.synchronize()
    return sorted(hub.catalog.get_policy_items(model).values(), key=lambda automation: automation.name)


def _describe_automation(catalog: Catalog, automation: Automation) -> dict[str, Any]:
    pause = catalog.pauses.get(f"{automation.kind}/{automation.name}")
    return {
        "name": automation.name,
        "agent": automation.agent,
        "tools": automation.tool_ids,
        "paused_by": pause and pause.by,
        "error": find_catalog_error(catalog, automation, time.time()),
    }


async def describe_schedules(hub: HubState, schedules: Sequence[Schedule]) -> list[dict[str, Any]]:
    states = await listing.fetch_schedule_states(hub.database, [schedule.name for schedule in schedules])
    rows, now = [], time.time()
    for schedule in schedules:
        row, state = _describe_automation(hub.catalog, schedule), states.get(schedule.name, {})
        next_tick = None if row["paused_by"] else state.get("next_tick") or schedule.find_next_tick(now)
        if next_tick and next_tick < now - TOLERANCE_S and schedule.overlap != "wait":
            row["error"] = row["error"] or "A tick is overdue; check that a coordinator is running."
        timing = {"cron": schedule.cron, "time_zone": schedule.time_zone, "next_tick": next_tick}
        rows.append(row | timing | {"last_run": state.get("last_run")})
    return rows


async def describe_triggers(hub: HubState, triggers: Sequence[StoredTrigger]) -> list[dict[str, Any]]:
    states = await listing.fetch_trigger_states(hub.database, [trigger.name for trigger in triggers])
    rows = []
    for trigger in triggers:
        row, state = _describe_automation(hub.catalog, trigger), states[trigger.name]
        source, source_error = trigger.source.topic, state["error"]
        if trigger.source.webhook:
            source, source_error = f"{hub.settings.url.rstrip('/')}/hooks/{trigger.name}", None
            try:
                read_secrets(trigger.source.webhook, os.environ)
            except Unavailable as error:
                source_error = error.message
        rows.append(row | state | {"source": source, "error": source_error or row["error"]})
    return rows
