"""`reach calls`, `trace`, `dead-letters` and `audit`."""

from collections.abc import Callable, Iterator
from typing import Any

import click

from reach.cli.output import format_cell, json_option, print_json, print_rows
from reach.operations.hub_requests import open_hub_response, request_hub

EXPORT_CHUNK_BYTES = 65_536
FILTER_HELP = {
    "since": "From this time: a duration ago (15m, 2h, 7d), or ISO 8601.",
    "until": "Before this time.",
    "agent": "Only calls by this agent.",
    "session": "Only calls in this session.",
    "tool": "Only calls to this tool.",
    "status": "Only calls with this status.",
    "subject": "Only calls for the verified user with this subject.",
    "email": "Only calls for the verified user with this e-mail address.",
}
limit_option = click.option(
    "--limit", type=click.IntRange(1, 1000), default=50, show_default=True, help="Maximum rows."
)


def add_filter_options[F: Callable[..., Any]](*names: str) -> Callable[[F], F]:
    def add_options(command: F) -> F:
        for name in reversed(names or tuple(FILTER_HELP)):
            command = click.option(f"--{name}", help=FILTER_HELP[name])(command)
        return command

    return add_options


def build_filter_query(filters: dict[str, str | None]) -> dict[str, str]:
    """Return `filters` as query parameters. Times are resolved here, in the user's time zone."""
    from reach.domain.history.filters import Filters

    return Filters.parse("local", **filters).to_query_parameters()


def _fetch_rows(path: str, query: dict[str, Any]) -> list[Any]:
    rows: list[Any] = request_hub("GET", path, query=query)
    if len(rows) >= query["limit"]:
        click.echo(f"The limit of {query['limit']} is reached, so there may be more; see --help.", err=True)
    return rows


@click.command("calls")
@add_filter_options()
@limit_option
@click.option("--before", metavar="REACH_ID", help="The page that follows this call.")
@json_option
def list_calls(limit: int, before: str | None, as_json: bool, **filters: str | None) -> None:
    """List calls, newest first."""
    rows = _fetch_rows("/v1/calls", build_filter_query(filters) | {"limit": limit, "before": before})
    print_rows(rows, ["at", "reach_id", "agent", "tool", "status", "code", "duration_ms"], as_json=as_json)


@click.command("dead-letters")
@add_filter_options("since", "until")
@limit_option
@json_option
def list_dead_letters(limit: int, as_json: bool, **filters: str | None) -> None:
    """List the records that could not be verified, decoded or delivered."""
    rows = _fetch_rows("/v1/dead-letters", build_filter_query(filters) | {"limit": limit})
    print_rows(rows, ["at", "id", "topic", "reason", "message"], as_json=as_json)


def _iter_audit_chunks(query: dict[str, Any]) -> Iterator[bytes]:
    with open_hub_response("GET", "/v1/audit/export", query=query) as response:
        while chunk := response.read(EXPORT_CHUNK_BYTES):
            yield chunk


@click.command("audit")
@add_filter_options("since", "until")
@click.option("--actor", help="Only records of this actor, such as admin:admin.")
@click.option("--action", help="Only records with this action, such as policy.add.")
@click.option("--outcome", type=click.Choice(["done", "refused"]), help="Only changes, or only refused requests.")
@click.option("--service", help="Only records about this service.")
@click.option("--call", "reach_id", metavar="REACH_ID", help="Only actions on this call.")
@limit_option
@click.option("--before", type=int, metavar="ID", help="The page that follows this entry.")
@click.option("--export", is_flag=True, help="Print every matching record as JSON Lines, oldest first.")
@json_option
def list_audit_records(
    as_json: bool, export: bool, limit: int, before: int | None, since: str | None, until: str | None, **filters: Any
) -> None:
    """List administrative changes and refused requests, newest first."""
    query = build_filter_query({"since": since, "until": until}) | filters
    if export:
        for chunk in _iter_audit_chunks(query):
            click.echo(chunk, nl=False)
        return
    rows = _fetch_rows("/v1/audit", query | {"limit": limit, "before": before})
    print_rows(rows, ["id", "at", "actor", "action", "subject", "outcome", "detail"], as_json=as_json)


@click.command("trace")
@click.argument("key", metavar="ID")
@add_filter_options("agent")
@limit_option
@json_option
def show_trace(key: str, agent: str | None, limit: int, as_json: bool) -> None:
    """Show a call from end to end. ID is a reach_id, an intent's id, or a session."""
    traces = _fetch_rows("/v1/traces", {"id": key, "agent": agent, "limit": limit})
    if as_json:
        print_json(traces)
        return
    for index, call in enumerate(traces):
        if index:
            click.echo()
        _print_call(call, "", f"{call['reach_id']}  {call['agent']}/{call['id']}")
        for step in call["steps"]:
            _print_call(step, "    ", f"step {step['step']}")


def _print_call(call: dict[str, Any], indent: str, name: str) -> None:
    duration = "" if call["duration_ms"] is None else f" in {call['duration_ms']:g} ms"
    click.secho(indent + format_cell(f"{name}  {call['status']}{duration}"), bold=True)
    for label, lines in _describe_call(call).items():
        for index, line in enumerate(lines if isinstance(lines, list) else [lines]):
            if line not in (None, "", {}):
                click.echo(f"{indent}  {'' if index else label:<11}{format_cell(line)}")


def _describe_call(call: dict[str, Any]) -> dict[str, Any]:
    """Return the line or lines to print for `call`, by label."""
    intent, decision, result = (call[part] or {} for part in ("intent", "decision", "result"))
    timings, error, approval, requirement = (
        call["timings"],
        result.get("error"),
        call["approval"],
        call["approval_needed"],
    )
    confidence = decision.get("confidence")
    return {
        "session": None if call["kind"] == "step" else call["session"],
        "identity": call.get("identity"),
        "user": intent.get("user"),
        "purpose": intent.get("purpose"),
        "sent by": call["sent_by"],
        "undoes": call.get("undoes"),
        "undone by": call.get("undone_by"),
        "text": call["text"],
        "routing": None if confidence is None else f"{decision.get('reason')} (confidence {confidence:.2f})",
        "candidates": [
            "{score:.3f}  {tool_id}  (semantic {semantic:.3f}, keyword {keyword:.3f})".format(**candidate)
            for candidate in decision.get("candidates", ())
        ],
        "tool": " ".join(filter(None, (call["tool"], call["version"]))),
        "rule": decision.get("rule"),
        "params": call["params"],
        "approval": (
            f"{'approved' if approval['approved'] else 'rejected'} by {approval['by']}  {approval.get('reason', '')}"
            if approval
            else requirement and f"needed from {' and '.join(requirement['roles']) or 'any approver'}"
        ),
        "attempts": [
            f"{attempt['attempt']}  {attempt['at']}  {attempt['status']}  {attempt['code'] or ''}".strip()
            for attempt in call["attempts"]
        ],
        "error": error and f"{error['code']}: {error['message']}",
        "payload": [result.get("payload", result.get("payload_url"))],
        "warnings": result.get("warnings"),
        "saga": result.get("saga"),
        "timings": timings
        and "to router {to_router_ms:g} ms, platform {platform_ms:g} ms, tool {tool_ms:g} ms".format(**timings),
        "timeline": [
            f"+{event['after_ms']} ms  {event['event']}  {event['detail'] or ''}".strip() for event in call["timeline"]
        ],
    }
