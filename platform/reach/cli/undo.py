"""`reach undo`."""

import shlex
import sys
import time
from collections import Counter
from typing import Any

import click

from reach.cli.output import add_action_options, format_cell, json_option, print_json, print_rows
from reach.domain.state_tokens import check_state_token, compute_token
from reach.operations.hub_requests import request_hub
from reach.protocol.errors import Conflict
from reach.protocol.result import FINAL_STATUSES

POLL_INTERVAL_S = 0.1
REVERSED_STATES = ("undone", "resolved")
Page = dict[str, Any]


def _fetch_pages(agent: str, session: str) -> list[Page]:
    pages: list[Page] = []
    while not pages or pages[-1]["next_after"]:
        query = {"agent": agent, "session": session, "after": pages[-1]["next_after"] if pages else None}
        pages.append(request_hub("GET", "/v1/undo", query=query) | {"after": query["after"]})
    return pages


def _merge_pages(pages: list[Page]) -> dict[str, Any]:
    """Return the whole session. Its `refusal` is None if `--yes` would run a compensation."""
    actionable_pages = [page for page in pages if _count_compensations(page)]
    tokens = [page["state_token"] for page in pages]
    return {name: pages[0][name] for name in ("agent", "session", "open", "retention_s")} | {
        "writes": [write for page in pages for write in page["writes"]],
        "hidden_count": sum(page["hidden_count"] for page in pages),
        "refusal": next(filter(None, (page["refusal"] for page in actionable_pages or pages)), None),
        "state_token": compute_token(tokens) if len(tokens) > 1 else tokens[0],
    }


def _count_compensations(view: dict[str, Any]) -> int:
    return sum(write["compensation"] is not None for write in view["writes"])


def _print_session(view: dict[str, Any]) -> None:
    rows = []
    for write in view["writes"]:
        compensation = write["compensation"]
        call = compensation and f"{compensation['tool']} {format_cell(compensation['params'])}"
        rows.append(write | {"compensation": " ".join(filter(None, [call, write["reason"]]))})
    print_rows(rows, ["reach_id", "tool", "params", "state", "compensation"])
    counts = Counter(write["state"] for write in view["writes"])
    if view["hidden_count"]:
        counts["of other services"] = view["hidden_count"]
    summary = ", ".join(f"{count} {state}" for state, count in counts.items()) or "none"
    click.echo(f"Writes: {summary}. The ledger keeps a write for {view['retention_s'] / 86_400:g} days.")
    for entry in view["open"]:
        click.echo(format_cell(f"Open: {entry['reach_id']} ({entry['tool'] or 'plan'}) is {entry['status']}."))


def _run_page(page: Page, reason: str | None) -> list[str]:
    """Confirm `page`, and return the reach_ids of its plans once they have ended."""
    confirmation = {name: page[name] for name in ("agent", "session", "after")}
    reply = request_hub("POST", "/v1/undo", confirmation | {"expected_state": page["state_token"], "reason": reason})
    plan_ids: list[str] = reply["plans"]
    for plan_id in plan_ids:
        click.echo(f"Waiting for the plan {plan_id}. It continues if you stop this command.", err=True)
        while request_hub("GET", "/v1/ledger/entry", query={"id": plan_id})["status"] not in FINAL_STATUSES:
            time.sleep(POLL_INTERVAL_S)
    return plan_ids


@click.command("undo")
@click.option("--agent", required=True, help="The agent that made the writes.")
@click.option("--session", required=True, help="Its session, which must have no open write.")
@click.option("--yes", "is_confirmed", is_flag=True, help="Run the compensations, and wait for them.")
@add_action_options
@json_option
def undo_session(
    agent: str, session: str, is_confirmed: bool, reason: str | None, expected_state: str | None, as_json: bool
) -> None:
    """List a session's writes and their compensations, newest first. With --yes, run the compensations.

    With --yes, it exits with 1 if any write may still be in effect.
    """
    pages = _fetch_pages(agent, session)
    view = _merge_pages(pages)
    check_state_token(expected_state, view["state_token"], "The session")
    if is_confirmed:
        if view["refusal"] and (view["open"] or _count_compensations(view)):
            raise Conflict(view["refusal"])
        plan_ids = [plan_id for page in pages if _count_compensations(page) for plan_id in _run_page(page, reason)]
        view = _merge_pages(_fetch_pages(agent, session) if plan_ids else pages) | {"plans": plan_ids}
    if as_json:
        print_json(view)
    else:
        _print_session(view)
        if not is_confirmed:
            arguments = ["--agent", agent, "--session", session, "--expected-state", view["state_token"], "--yes"]
            command = f"To run {_count_compensations(view)} compensation(s): reach undo {shlex.join(arguments)}"
            click.echo(format_cell(view["refusal"] or command))
    if is_confirmed and (
        view["hidden_count"] or any(write["state"] not in REVERSED_STATES for write in view["writes"])
    ):
        sys.exit("Some writes may still be in effect.")
