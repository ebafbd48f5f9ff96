"""The layout of a trace as a waterfall chart."""

from typing import Any, NamedTuple

from reach.protocol.result import FINAL_STATUSES

PHASES = {"to_router_ms": "To the router", "platform_ms": "In the platform", "tool_ms": "In the tool"}


class WaterfallSpan(NamedTuple):
    phase: str
    label: str
    start_ms: float
    length_ms: float
    failure: str | None = None  # The call's status, on the span in which it failed.


class WaterfallRow(NamedTuple):
    label: str
    call: dict[str, Any] | None
    spans: list[WaterfallSpan]
    length_ms: float


class Waterfall(NamedTuple):
    rows: list[WaterfallRow]
    total_ms: float


def _get_failure(call: dict[str, Any]) -> tuple[str | None, str]:
    """Return the status of `call` if it ended without success, and the phase that ended it."""
    result = call["result"] or {}
    has_failed = call["status"] in FINAL_STATUSES and call["status"] not in ("ok", "confirm")
    has_reached_tool = result.get("started") is not False and (call["timings"] or {}).get("tool_ms")
    return call["status"] if has_failed else None, "tool_ms" if has_reached_tool else "platform_ms"


def _build_row(label: str, call: dict[str, Any], *, whole: bool = False) -> WaterfallRow:
    events = call["timeline"]
    # The timings belong to the last attempt, so the row starts when that one was received.
    end_ms = events[-1]["after_ms"] if events else 0
    first_ms = events[0]["after_ms"] if events else 0
    is_retry = call["attempt"] > 1
    start = max((event["after_ms"] for event in events if is_retry and event["event"] == "received"), default=first_ms)
    length = end_ms - start if call["duration_ms"] is None else call["duration_ms"]
    failure, failed_phase = _get_failure(call)
    if whole or not call["timings"]:
        return WaterfallRow(label, call, [WaterfallSpan("whole", "From start to end", start, length, failure)], length)
    spans, at = [], start
    for phase, name in PHASES.items():
        spans.append(WaterfallSpan(phase, name, at, call["timings"][phase], failure if phase == failed_phase else None))
        at += call["timings"][phase]
    spans.append(WaterfallSpan("reply", "Reply", at, max(start + length - at, 0)))
    return WaterfallRow(label, call, spans, max(length, at - start))


def build_waterfall(trace: dict[str, Any]) -> Waterfall:
    """Return one row for each step and compensation of a plan, or for each phase of any other call."""
    if trace["steps"]:
        rows = [_build_row("Plan", trace, whole=True), *(_build_row(step["step"], step) for step in trace["steps"])]
    else:
        rows = [WaterfallRow(span.label, None, [span], span.length_ms) for span in _build_row("", trace).spans]
    return Waterfall(rows, max(1.0, *(span.start_ms + span.length_ms for row in rows for span in row.spans)))
