"""Aggregates call counts by minute, hour and day, so that statistics queries do not scan `calls`."""

from bisect import bisect_left
from collections import defaultdict

from pydantic_core import to_json

from reach.domain.history.aggregate import CallSummary
from reach.storage.database import Connection

SPANS_S = (60, 3600, 86_400)
# Upper bounds of the histogram buckets. One more bucket counts slower calls.
LATENCY_BOUNDS_MS = (2, 3, 5, 7, 10, 15, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 60_000, 600_000)
BUCKET_COUNT = len(LATENCY_BOUNDS_MS) + 1
# The tool or agent name of the rows that sum over all of them. No real name contains this character.
ALL_NAMES = "\n"

UPSERT_STATISTICS = """
    insert into call_statistics as old
    select * from json_populate_recordset(null::call_statistics, %s::json)
    on conflict (span_s, agent, at, tool) do update set
        calls = old.calls + excluded.calls,
        successes = old.successes + excluded.successes,
        latency = array(select a + b from unnest(old.latency, excluded.latency) as counts (a, b))
"""
COLUMNS = ("span_s", "at", "tool", "agent", "calls", "successes", "latency")


class StatisticsRollup:
    """Pending increments to `call_statistics`."""

    def __init__(self) -> None:
        self._counts_by_minute: dict[tuple[float, str, str], list[int]] = defaultdict(lambda: [0] * (2 + BUCKET_COUNT))

    def count_call(self, call: CallSummary, weight: int) -> None:
        """Add `call` with `weight`: 1 for a new summary, and -1 for the summary that it replaces."""
        if call.kind is None:
            return
        counts = self._counts_by_minute[call.at // 60 * 60, call.tool or "", call.agent]
        counts[0] += weight
        if call.status == "ok":
            counts[1] += weight
        if call.duration_ms is not None:
            counts[2 + bisect_left(LATENCY_BOUNDS_MS, call.duration_ms)] += weight

    async def save(self, connection: Connection) -> None:
        rows: dict[tuple[int, float, str, str], list[int]] = {}
        for (minute, tool, agent), counts in self._counts_by_minute.items():
            for span_s in SPANS_S if any(counts) else ():
                at = minute // span_s * span_s
                for key in ((span_s, at, tool, agent), (span_s, at, ALL_NAMES, agent), (span_s, at, tool, ALL_NAMES)):
                    rows[key] = list(map(int.__add__, rows[key], counts, strict=True)) if key in rows else counts
        if rows:
            # In the order of their keys, so that concurrent writers cannot deadlock.
            records = [dict(zip(COLUMNS, (*key, *row[:2], row[2:]), strict=True)) for key, row in sorted(rows.items())]
            await connection.execute(UPSERT_STATISTICS, (to_json(records).decode(),))
