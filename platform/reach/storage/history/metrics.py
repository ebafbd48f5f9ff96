"""Prometheus metrics of calls. The recorder updates them, so that they add no latency to a call."""

from functools import cache

from prometheus_client import Counter, Histogram

from reach.domain.history.aggregate import CallSummary
from reach.storage.history.rollup import LATENCY_BOUNDS_MS

EVENT_COUNTER = Counter("reach_recorded_events", "Records that this recorder has added to the history.")
CALL_COUNTER = Counter("reach_calls", "Calls that have ended.", ["tool", "status"])
DURATION_HISTOGRAM = Histogram(
    "reach_call_seconds", "From intent to final result.", ["tool"], buckets=[ms / 1000 for ms in LATENCY_BOUNDS_MS]
)


@cache
def _get_series(tool: str | None, status: str) -> tuple[Counter, Histogram]:
    return CALL_COUNTER.labels(tool, status), DURATION_HISTOGRAM.labels(tool)


def _has_ended(call: CallSummary | None) -> bool:
    return call is not None and call.kind is not None and call.duration_ms is not None


def observe_call(old: CallSummary | None, new: CallSummary) -> None:
    """Count a call when its summary changes from `old` to `new` and it has thereby ended."""
    if _has_ended(new) and not _has_ended(old):
        tool = new.tool if new.version else ""  # Unknown tool ids would make the label's cardinality unbounded.
        calls, seconds = _get_series(tool, new.status)
        calls.inc()
        seconds.observe((new.duration_ms or 0) / 1000)
