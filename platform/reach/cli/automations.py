"""`reach schedules` and `reach triggers`."""

from datetime import datetime
from typing import Any, get_args
from urllib.parse import quote

import click

from reach.cli.output import json_option, print_json_or_text, print_rows
from reach.domain.automation.firings import FiringState
from reach.operations.hub_requests import request_hub


def _format_time(at: float | None) -> str | None:
    return datetime.fromtimestamp(at).astimezone().isoformat(" ", "seconds") if at else None


def _summarize_row(row: dict[str, Any], last_firing: dict[str, Any] | None) -> dict[str, Any]:
    """Return the columns that schedules and triggers share."""
    return row | {
        "calls": ", ".join(row["tools"]) or "events()",
        "last": last_firing and _format_time(last_firing["at"]),
        "status": last_firing and last_firing["status"],
        "note": row["error"] or (row["paused_by"] and f"Paused by {row['paused_by']}."),
    }


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def schedules(context: click.Context, as_json: bool) -> None:
    """List the schedules, with the next tick and the last run of each."""
    if context.invoked_subcommand is None:
        rows = request_hub("GET", "/v1/schedules")
        if not as_json:
            rows = [_summarize_row(row, row["last_run"]) | {"next": _format_time(row["next_tick"])} for row in rows]
        columns = ["name", "cron", "time_zone", "agent", "calls", "next", "last", "status", "note"]
        print_rows(rows, columns, as_json=as_json)


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def triggers(context: click.Context, as_json: bool) -> None:
    """List the triggers, with the last event of each, and how many are waiting for their agent or are held."""
    if context.invoked_subcommand is None:
        rows = request_hub("GET", "/v1/triggers")
        if not as_json:
            rows = [
                _summarize_row(row, row["last_event"]) | {"waiting": row["waiting_count"], "held": row["held_count"]}
                for row in rows
            ]
        columns = ["name", "source", "agent", "calls", "last", "status", "waiting", "held", "note"]
        print_rows(rows, columns, as_json=as_json)


def _add_listing(group: click.Group, command_name: str, help_text: str) -> None:
    @group.command(command_name, help=help_text)
    @click.argument("name")
    @click.option("--state", type=click.Choice(get_args(FiringState)), help="Only those in this state.")
    @click.option("--limit", default=50, show_default=True)
    @json_option
    def list_firings(name: str, as_json: bool, **query: Any) -> None:
        rows = request_hub("GET", f"/v1/{group.name}/{quote(name, safe='')}/{command_name}", query=query)
        if not as_json:
            rows = [row | {"at": _format_time(row["at"])} for row in rows]
        print_rows(rows, ["at", "id", "status", "reason", "reach_id"], as_json=as_json)


def _add_action(group: click.Group, action: str, help_text: str, report: str) -> None:
    @group.command(action, help=help_text)
    @click.argument("name")
    @click.option("--reason", help="Recorded in the audit log, with your name and the time.")
    @json_option
    def change_automation(name: str, reason: str | None, as_json: bool) -> None:
        reply = request_hub("POST", f"/v1/{group.name}/{quote(name, safe='')}/{action}", {"reason": reason})
        print_json_or_text(reply, as_json, report.format_map(reply))


_add_listing(schedules, "runs", "List the latest ticks of a schedule, and the status of each run.")
_add_action(schedules, "pause", "Run no tick until the schedule is resumed.", "{name} is paused.")
_add_action(schedules, "resume", "Run a paused schedule from its next tick.", "{name} is running.")
_add_listing(triggers, "events", "List the latest events of a trigger, and the status of each call.")
_add_action(triggers, "pause", "Hold the trigger's events until it is resumed.", "{name} is paused.")
_add_action(triggers, "resume", "End a pause, and release its events.", "{name} is running; released: {event_count}.")
_add_action(triggers, "release", "Let every held event of a trigger act.", "Events of {name} released: {event_count}.")
_add_action(triggers, "discard", "Drop every held event of a trigger.", "Events of {name} discarded: {event_count}.")
