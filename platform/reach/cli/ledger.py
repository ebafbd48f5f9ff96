"""`reach approvals`, `jobs`, `plans`, `unknown` and `settle`. An ID is a reach_id or an intent's id."""

import sys
import time
from typing import Any

import click

from reach.cli.output import add_action_options, format_cell, json_option, print_json, print_rows
from reach.operations.hub_requests import request_hub
from reach.protocol import json_codec

id_argument = click.argument("call_id", metavar="ID")
OPEN_STATUSES = ("queued", "awaiting_approval", "running")
PAGE_SIZE = 200


def _fetch_entries(path: str, query: dict[str, Any], limit: int | None = None, **options: Any) -> list[dict[str, Any]]:
    """Return the entries of every page, or the first `limit` with a notice on stderr if there are more."""
    entries: list[dict[str, Any]] = []
    while limit is None or len(entries) <= limit:
        page_size = PAGE_SIZE if limit is None else min(PAGE_SIZE, limit + 1 - len(entries))
        after = entries[-1]["reach_id"] if entries else None
        page = request_hub("GET", path, query={**query, "limit": page_size, "after": after}, **options)
        entries += page
        if len(page) < page_size:
            return entries
    click.echo(f"Showing the newest {limit}; raise --limit for more.", err=True)
    return entries[:limit]


def _format_excess(budget: dict[str, Any]) -> str:
    return f"budget {budget['name']} ({budget['remaining']} of {budget['limit']} left)"


def _print_entry(entry: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(entry)
        return
    if entry.get("changed") is False:
        click.echo("You had already done this, so nothing changed.")
    click.echo(
        format_cell(
            f"{entry['reach_id']} ({entry['tool'] or entry['kind']}) is {entry['status']}. {entry['error'] or ''}"
        )
    )
    if saga := entry["saga"]:
        click.echo(f"The plan is {saga['state']}.")
        flagged = saga["attention"] or {}
        print_rows(
            [{"step": step, "state": state, "note": flagged.get(step)} for step, state in saga["steps"].items()],
            ["step", "state", "note"],
        )


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def approvals(context: click.Context, as_json: bool) -> None:
    """List, approve or reject calls that await approval, with an approver's key in REACH_KEY."""
    if context.invoked_subcommand is None:
        context.invoke(list_approvals, as_json=as_json)


@approvals.command("list")
@json_option
def list_approvals(as_json: bool) -> None:
    """List the calls that you may decide."""
    entries = _fetch_entries("/v1/approvals", {}, prefer=("approver",))
    if not as_json:
        for entry in entries:
            identity = entry["identity"] or {}
            entry["identity"] = identity.get("email") or identity.get("subject")
            entry["exceeds"] = "; ".join(map(_format_excess, entry["budgets"]))
    columns = ["reach_id", "agent", "identity", "user", "tool", "params", "approvers"]
    print_rows(entries, columns + ["exceeds"] * any(entry["budgets"] for entry in entries), as_json=as_json)


def _add_decision_command(name: str, summary: str) -> None:
    @approvals.command(name, help=summary)
    @id_argument
    @add_action_options
    @json_option
    def decide_approval(call_id: str, as_json: bool, **action: Any) -> None:
        decision = {"id": call_id, "approved": name == "approve", **action}
        _print_entry(request_hub("POST", "/v1/approvals", decision, prefer=("approver",)), as_json)


_add_decision_command("approve", "Approve a call. It runs once, if the rules still allow it.")
_add_decision_command("reject", "Reject a call. Its status becomes `denied`.")


def _build_entry_group(kind: str, summary: str, columns: list[str]) -> click.Group:
    @click.group(f"{kind}s", help=summary, invoke_without_command=True)
    @json_option
    @click.pass_context
    def group(context: click.Context, as_json: bool) -> None:
        if context.invoked_subcommand is None:
            context.invoke(list_entries, as_json=as_json)

    @group.command("list", help=f"List the newest {kind}s.")
    @click.option("--status", help="Such as queued, running, ok, failed or needs_attention.")
    @click.option("--agent")
    @click.option("--limit", type=click.IntRange(min=1), default=50, show_default=True)
    @json_option
    def list_entries(as_json: bool, limit: int, **filters: Any) -> None:
        rows = _fetch_entries("/v1/ledger", {"kind": kind, **filters}, limit)
        if not as_json:
            rows = [{**row, "state": row["saga"] and row["saga"]["state"]} for row in rows]
        print_rows(rows, columns, as_json=as_json)

    @group.command("show", help=f"Show the status of a {kind}.")
    @id_argument
    @json_option
    def show_entry(call_id: str, as_json: bool) -> None:
        _print_entry(request_hub("GET", "/v1/ledger/entry", query={"id": call_id}), as_json)

    @group.command("cancel", help=f"Cancel a {kind}, queued or running.")
    @id_argument
    @add_action_options
    @json_option
    def cancel_entry(call_id: str, as_json: bool, **action: Any) -> None:
        _print_entry(request_hub("POST", "/v1/ledger/cancel", {"id": call_id, **action}), as_json)

    group.add_command(watch_entry)
    return group


@click.command("watch")
@id_argument
@json_option
def watch_entry(call_id: str, as_json: bool) -> None:
    """Show a progress bar until ID ends. Exits with 1 unless its status is `ok`."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = (BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task("", total=None)
        while True:
            entry = request_hub("GET", "/v1/ledger/entry", query={"id": call_id})
            if progress := entry["progress"]:
                bar.update(task, completed=progress["done"], total=progress["total"])
            bar.update(task, description=format_cell((progress and progress["message"]) or entry["status"]))
            if entry["status"] not in OPEN_STATUSES:
                break
            time.sleep(0.25)
        if entry["status"] == "ok":
            bar.update(task, completed=1, total=1)
    _print_entry(entry, as_json)
    sys.exit(entry["status"] != "ok")


jobs = _build_entry_group(
    "job", "List, watch and cancel long-running jobs.", ["reach_id", "id", "agent", "tool", "status", "progress"]
)
plans = _build_entry_group(
    "plan", "List, watch, cancel and repair plans.", ["reach_id", "id", "agent", "tool", "status", "state"]
)


def _add_repair_command(action: str, summary: str) -> None:
    @plans.command(action, help=summary)
    @id_argument
    @click.option("--step", help="Only this step. Default: every eligible step.")
    @add_action_options
    @json_option
    def repair_plan(call_id: str, step: str | None, as_json: bool, **fields: Any) -> None:
        _print_entry(request_hub("POST", f"/v1/plans/{action}", {"id": call_id, "step": step, **fields}), as_json)


_add_repair_command("retry", "Retry a plan's failed compensations.")
_add_repair_command("resolve", "Record that a flagged step was resolved manually.")


@click.command("unknown")
@json_option
def list_unknown_writes(as_json: bool) -> None:
    """List the writes whose outcome is unknown. A reach_id is the idempotency key that the backend received."""
    rows = _fetch_entries("/v1/ledger", {"status": "unknown"})
    print_rows(rows, ["reach_id", "agent", "tool", "params", "error"], as_json=as_json)


@click.command("settle")
@id_argument
@click.option("--happened/--did-not-happen", default=None, help="What the backend's own record shows.")
@click.option(
    "--payload", type=json_codec.decode, metavar="JSON", help="What the write returned; a compensation may need it."
)
@add_action_options
@json_option
def settle_write(call_id: str, happened: bool | None, payload: Any, as_json: bool, **action: Any) -> None:
    """Record the outcome of an `unknown` write. Use --did-not-happen only after its worker has stopped."""
    if happened is None:
        raise click.UsageError("Say --happened or --did-not-happen.")
    settlement = {"id": call_id, "happened": happened, "payload": payload, **action}
    _print_entry(request_hub("POST", "/v1/ledger/settle", settlement), as_json)
