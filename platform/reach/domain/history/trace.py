"""Builds the trace of a call from its events."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from reach.domain.history.aggregate import CallAggregate, aggregate_events, get_intent_fields, is_id_reused
from reach.domain.history.events import HistoryEvent
from reach.domain.history.filters import format_time
from reach.protocol import json_codec
from reach.protocol.call import Command, Invocation
from reach.protocol.result import Result
from reach.protocol.structs import Struct, to_json_data

MAX_PROGRESS_REPORTS = 20
COMMAND_LABELS = {
    "admit": "handed to the coordinator",
    "refuse": "refusal handed to the ledger",
    "answered": "answered by the router",
}


def build_trace(events: Sequence[HistoryEvent]) -> dict[str, Any]:
    """Return the trace of `events`, the already masked events of one call and its steps."""
    first, *steps = sorted(aggregate_events(events).items(), key=_get_start_order)
    started_at = first[1].build_summary().at
    described = [
        {"step": reach_id.partition(".")[2], **_describe_call(aggregate, started_at)} for reach_id, aggregate in steps
    ]
    return _describe_call(first[1], started_at) | {"steps": described}


def _get_start_order(item: tuple[str, CallAggregate]) -> tuple[bool, float, str]:
    reach_id, aggregate = item
    return "." in reach_id, aggregate.call.received_at if aggregate.call else aggregate.events[0].at, reach_id


def _select_fields(value: Struct | BaseModel | None, *names: str) -> dict[str, Any] | None:
    """Return the fields `names` of `value` as JSON data; without `names`, all of its fields."""
    return {name: item for name, item in to_json_data(value).items() if not names or name in names} if value else None


def _describe_call(aggregate: CallAggregate, started_at: float) -> dict[str, Any]:
    request, call, result = aggregate.request, aggregate.call, aggregate.result
    intent = get_intent_fields(request) if request else None
    commands = (record for _, record in aggregate.requests if isinstance(record, Command))
    admitted = next((command for command in commands if command.kind == "admit" or command.plan), None)
    approval = next((reported.approval for _, reported in reversed(aggregate.results) if reported.approval), None)
    target = aggregate.target
    return {
        **aggregate.build_summary().to_row(),
        "trace_id": call and call.traceparent.split("-")[1],
        "sent_by": call and call.sent_by,
        "undoes": call and call.undoes,
        "identity": call.identity.to_dict() if call and call.identity else None,
        "intent": intent,
        "text": intent and intent.get("text"),
        "params": target.params if target else intent and intent.get("params"),
        "service": target and target.service,
        "effect": target and target.effect,
        "decision": _select_fields(call.decision if call else None),
        "plan": _select_fields(admitted.plan if admitted else None, "steps", "sequential", "snapshot"),
        "approval_needed": _select_fields(admitted.approval if admitted else None),
        "approval": _select_fields(approval),
        "attempts": _list_attempts(aggregate),
        "timings": _select_fields(result.timings if result else None),
        "result": _describe_result(result) if result else None,
        "timeline": _build_timeline(aggregate, started_at),
    }


def _describe_result(result: Result) -> dict[str, Any]:
    fields: dict[str, Any] = json_codec.to_json_value(
        result, exclude_none=True, exclude={"digest", "identity_key", "timings", "approval"}
    )
    if result.payload_url:
        fields["payload_url"] = result.payload_url.partition("?")[0]
    return fields


def _list_attempts(aggregate: CallAggregate) -> list[dict[str, Any]]:
    attempts = []
    for _, request in aggregate.list_submissions():
        call = request.call
        answers = aggregate.list_answers(call)
        answer = next((result for result in answers if result.final), answers[-1] if answers else None)
        attempts.append(
            {
                "attempt": call.attempt,
                "at": format_time(call.received_at),
                "sent_by": call.sent_by,
                "subject": call.identity.subject if call.identity else None,
                "rule": call.decision and call.decision.rule,
                "status": answer.status if answer else "pending",
                "code": answer and answer.error and answer.error.code,
            }
        )
    return attempts


def _build_timeline(aggregate: CallAggregate, started_at: float) -> list[dict[str, Any]]:
    reports = [event.position for event, result in aggregate.results if result.status == "running"]
    omitted, seen = set(reports[1:-MAX_PROGRESS_REPORTS]), set()
    entries: list[tuple[float, str, str | None]] = [
        (record.call.received_at, "received", None) for _, record in aggregate.list_submissions()
    ]
    for event in aggregate.events:
        content = event.content
        if event.body in seen or event.position in omitted:
            continue
        seen.add(event.body)
        if isinstance(content, Invocation):
            entries.append((event.at, "invoked", f"{content.target.service}@{content.target.service_version}"))
        elif isinstance(content, Command) and content.plan and content.plan.is_undo:
            entries.append((event.at, "undo confirmed", content.call.sent_by))
        elif isinstance(content, Command) and not content.call.is_step:
            entries.append((event.at, COMMAND_LABELS.get(content.kind, content.kind), None))
        elif isinstance(content, Result):
            label = "turned away" if is_id_reused(content) else content.status
            entries.append((event.at, label, _summarize_result(content)))
    return [
        {"at": format_time(at), "after_ms": round((at - started_at) * 1000), "event": name, "detail": detail}
        for at, name, detail in sorted(entries, key=lambda entry: entry[0])
    ]


def _summarize_result(result: Result) -> str | None:
    if progress := result.progress:
        amount = f"{progress.done:,.15g}" + (f" of {progress.total:,.15g}" if progress.total else "")
        return f"{amount} {progress.message or ''}".strip()
    return result.error.code if result.error else None
