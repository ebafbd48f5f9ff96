"""`reach invoke`, `ask`, `result`, `explain` and `policy check`."""

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any

import click

from reach.cli.budgets import fetch_budget
from reach.cli.output import format_cell, json_option, print_json, print_rows
from reach.operations.hub_requests import request_hub
from reach.protocol import json_codec
from reach.protocol.errors import Forbidden, InvalidInput, NotFound, Unavailable
from reach.protocol.tool import MASK


def _parse_json_option(_: click.Context, option: click.Parameter, text: str | None) -> Any:
    if text is None or (option.name == "user" and not text.startswith("{")):
        return text
    try:
        return json_codec.decode(text)
    except ValueError as error:
        raise click.BadParameter(f"""{error}. Write JSON, such as '{{"sku": "P-1000"}}'.""") from None


def add_intent_options[Function: Callable[..., Any]](function: Function) -> Function:
    for option in (
        json_option,
        click.option("--draft", is_flag=True, help="With the admin key: debug mode, in which drafts can be called."),
        click.option("--agent", help="With the admin key: the agent to act as."),
        click.option("--version", help="A version range, such as ^1.2."),
        click.option("--user", callback=_parse_json_option, help="The user for whom the agent acts: a name or JSON."),
        click.option("--purpose", help="The purpose of the call."),
        click.option("--session", help="The session of the call."),
        click.option("--params", callback=_parse_json_option, help="The parameters, as a JSON object."),
    ):
        function = option(function)
    return function


def send_intent(fields: dict[str, Any], wait_s: float = 60) -> dict[str, Any]:
    intent = {name: value for name, value in fields.items() if value not in (None, False)}
    prefer = () if fields.get("agent") or fields.get("draft") else ("agent",)
    result: dict[str, Any] = request_hub(
        "POST", "/v1/intents", intent, {"wait": wait_s}, prefer=prefer, timeout_s=wait_s + 10
    )
    return result


def print_result(result: dict[str, Any], as_json: bool) -> None:
    """Print `result`, and exit with 1 if it is final and not `ok`."""
    if as_json:
        print_json(result)
    else:
        tool = f"  {result['tool']} {result.get('version', '')}" if "tool" in result else ""
        click.echo(format_cell(f"{result['status']}{tool}  (id {result['id']})"))
        for line in (result.get("error", {}).get("message"), *result.get("warnings", ()), result.get("saga")):
            if line:
                click.echo(format_cell(line))
        if result.get("cursor"):
            click.echo(f"cursor: {result['cursor']}")
        if "payload" in result or "payload_url" in result:
            print_json(result.get("payload", result.get("payload_url")))
        if "candidates" in result:
            print_rows(result["candidates"], ["tool", "effect", "score", "description"])
    if result["final"] and result["status"] != "ok":
        sys.exit(1)


wait_option = click.option(
    "--wait", type=click.FloatRange(0, 300), default=30.0, show_default=True, help="Seconds to wait for the result."
)


@click.command("invoke")
@click.argument("tool")
@add_intent_options
@click.option("--id", help="An idempotency key: the same id never writes twice.")
@click.option("--attempt", type=int, help="A higher attempt number retries an id whose call never started.")
@click.option("--cursor", help="A partial result's cursor, to fetch the next page.")
@click.option("--background", is_flag=True, help="Queue the call as a job, and return immediately.")
@wait_option
def invoke_tool(wait: float, as_json: bool, **fields: Any) -> None:
    """Call TOOL by its id. Exits with 1 if the final status is not `ok`."""
    print_result(send_intent({**fields, "ttl_s": None if fields["background"] else wait or None}, wait), as_json)


@click.command("ask")
@click.argument("text")
@add_intent_options
@wait_option
def ask_by_text(wait: float, as_json: bool, **fields: Any) -> None:
    """Call the tool that matches TEXT. For a write or an ambiguous match, list the candidates instead."""
    print_result(send_intent({**fields, "ttl_s": wait or None}, wait), as_json)


@click.command("result")
@click.argument("call_id", metavar="ID")
@click.option("--agent", help="With the admin key: the agent that made the call.")
@click.option("--wait", type=click.FloatRange(0, 300), default=0.0, help="Seconds to wait for a final result.")
@json_option
def fetch_result(call_id: str, agent: str | None, wait: float, as_json: bool) -> None:
    """Fetch the result of an earlier call."""
    query = {"id": call_id, "agent": agent, "wait": wait}
    print_result(
        request_hub("GET", "/v1/intents", query=query, prefer=() if agent else ("agent",), timeout_s=wait + 10), as_json
    )


def explain_intent(fields: dict[str, Any]) -> dict[str, Any]:
    result = send_intent({**fields, "explain": True})
    if result["status"] != "ok":
        raise InvalidInput(result["error"]["message"]) if "error" in result else Unavailable("No router answered.")
    explanation: dict[str, Any] = result["payload"]
    for cost in explanation.get("budgets") or ():
        _add_remaining_amount(explanation, cost)
    return explanation


def _add_remaining_amount(explanation: dict[str, Any], cost: dict[str, Any]) -> None:
    """Add what a router cannot know to `cost` and the verdict, if the credential may see the budget's use."""
    from reach.protocol.expressions import format_text

    if MASK in (cost.get("per"), cost["amount"]):
        return
    with suppress(Forbidden, InvalidInput, NotFound, Unavailable):
        budget = fetch_budget(cost["name"], None if cost.get("per") is None else format_text(cost["per"]))
        cost["remaining"] = budget["counters"][0]["remaining"] if budget["counters"] else budget["limit"]
        if Decimal(cost["amount"]) > Decimal(cost["remaining"]) and explanation["verdict"] != "denied":
            explanation["verdict"] = "denied" if cost["on_exceed"] == "deny" else "awaiting_approval"
            message = f"It would exceed the budget {cost['name']} until {budget['resets_at']}."
            explanation["error"] = {"code": "budget_exceeded", "message": message}


def print_explanation(explanation: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(explanation)
        return
    decision = explanation["decision"]
    fields = {
        "call": explanation.get("at") and f"{explanation['agent']}/{explanation['id']} at {explanation['at']}",
        "text": explanation.get("text"),
        "verdict": explanation["verdict"],
        "tool": explanation.get("tool") and f"{explanation['tool']} {explanation.get('version') or ''}",
        "params": explanation.get("params"),
        "why": (explanation.get("error") or {}).get("message"),
        "routing": decision.get("reason"),
        "confidence": decision.get("confidence"),
        "rule": decision.get("rule"),
        "approvers": (explanation.get("approval") or {}).get("roles"),
        "rates": explanation.get("rates"),
        "revisions": {
            name: decision[name] for name in ("catalog", "model", "feedback") if decision.get(name) is not None
        },
    }
    for name, value in fields.items():
        if value:
            click.echo(f"{name:<10} {format_cell(value)}")
    if candidates := decision.get("candidates"):
        rows = [
            {name: round(value, 3) if isinstance(value, float) else value for name, value in candidate.items()}
            for candidate in candidates
        ]
        click.echo()
        print_rows(rows, ["key", "score", "semantic", "keyword", "feedback", "named", "equivalent"])
    if budgets := explanation.get("budgets"):
        click.echo()
        rows = [{"budget": cost["name"], **cost} for cost in budgets]
        print_rows(rows, ["budget", "per", "amount", "remaining", "limit", "period", "on_exceed"])
    for title in ("left_out", "passed_over"):
        if reasons := explanation.get(title):
            click.echo()
            print_rows([{title: name, "why": reason} for name, reason in reasons.items()], [title, "why"])


def explain_recorded_call(call_id: str, agent: str | None) -> dict[str, Any]:
    """Return the recorded decision for `call_id`, in the form of an explanation."""
    traces = request_hub("GET", "/v1/traces", query={"id": call_id, "agent": agent})
    matches = [trace for trace in traces if call_id in (trace["id"], trace["reach_id"])]
    if len(matches) != 1:
        raise InvalidInput(f"{call_id!r} names {len(traces)} call(s); give one's reach_id, from `reach trace`.")
    [trace] = matches
    fields = {name: trace[name] for name in ("reach_id", "id", "agent", "at", "text", "tool", "version", "params")}
    error = (trace["result"] or {}).get("error")
    return {**fields, "verdict": trace["status"], "error": error, "decision": trace["decision"] or {}}


identity_option = click.option(
    "--identity",
    callback=_parse_json_option,
    help="""With --agent: a verified user to assume, such as '{"subject": "u1", "groups": ["support"]}'.""",
)


@click.command("explain")
@click.argument("text")
@click.option("--call", "is_call", is_flag=True, help="TEXT is a past call's id. Not needed for a generated id.")
@identity_option
@add_intent_options
def explain_routing(as_json: bool, is_call: bool, **fields: Any) -> None:
    """Show how TEXT would be routed and why other tools are excluded, or how a past call was routed.

    No tool is called.
    """
    is_call = is_call or bool(re.fullmatch("[0-9a-f]{24}|[0-9a-f]{32}", fields["text"]))
    print_explanation(
        explain_recorded_call(fields["text"], fields["agent"]) if is_call else explain_intent(fields), as_json
    )


@click.command("check")
@click.argument("tool")
@identity_option
@add_intent_options
def check_policy(as_json: bool, **fields: Any) -> None:
    """Explain the policy decision for a call to TOOL. No tool is called."""
    print_explanation(explain_intent(fields), as_json)
