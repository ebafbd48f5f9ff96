"""Call counts, success rates and latency percentiles, read from the rollup table."""

import math
import time
from typing import Any

from psycopg.rows import dict_row

from reach.domain.access.scope import ServiceScope
from reach.domain.history.filters import format_time
from reach.storage.database import BULK_TIMEOUT_S, Database
from reach.storage.history.rollup import ALL_NAMES, BUCKET_COUNT, LATENCY_BOUNDS_MS, SPANS_S

MAX_POINTS = 200
DIMENSIONS = ("tool", "agent")
SUMS = f"""
    sum(calls)::int8 as calls, sum(successes)::int8 as successes,
    array[{", ".join(f"sum(latency[{bucket + 1}])" for bucket in range(BUCKET_COUNT))}]::int8[] as latency
"""
# The period is covered by minutes up to the next whole hour, hours up to the next whole day, and then days.
PERIOD_ROWS = " union all ".join(
    f"select * from call_statistics where span_s = {span_s} and at >= %(edge{index})s and at < %(edge{index + 1})s"
    for index, span_s in enumerate(SPANS_S)
)
SELECT_TIMELINE = """
    select at, {sums} from call_statistics where span_s = %(span_s)s and at >= %(edge0)s and {conditions}
    group by at having sum(calls) > 0 order by at
"""
# Summing histograms is expensive, so the busiest names are selected first.
SELECT_BUSIEST = """
    select {dimension} as name from ({period_rows}) as period_rows where {conditions}
    group by {dimension} having sum(calls) > 0 order by sum(calls) desc, {dimension} limit %(limit)s
"""
SELECT_TOTALS = """
    select {dimension}, {sums} from ({period_rows}) as period_rows where {conditions} and {dimension} = any(%(names)s)
    group by {dimension} order by calls desc, {dimension}
"""


def estimate_percentile_ms(histogram: list[int], quantile: float) -> float | None:
    """Return `quantile` of `histogram`, interpolated within its bucket, or None if `histogram` is empty.

    The result is capped at the last bucket bound.
    """
    rank = sum(histogram) * quantile
    for bucket, count in enumerate(histogram):
        if count and rank <= count:
            low, high = (0, *LATENCY_BOUNDS_MS)[bucket], LATENCY_BOUNDS_MS[min(bucket, len(LATENCY_BOUNDS_MS) - 1)]
            return round(low + (high - low) * rank / count, 1)
        rank -= count
    return None


def _summarize_counts(calls: int, successes: int, latency: list[int], **names: Any) -> dict[str, Any]:
    ended_count = sum(latency)
    return {
        **names,
        "calls": calls,
        "ended": ended_count,
        "successes": successes,
        "success_rate": round(successes / ended_count, 4) if ended_count else None,
        **{f"p{percent}_ms": estimate_percentile_ms(latency, percent / 100) for percent in (50, 95, 99)},
    }


async def compute_statistics(
    database: Database,
    since: float,
    *,
    agent: str | None = None,
    tool: str | None = None,
    limit: int = 20,
    scope: ServiceScope | None = None,
) -> dict[str, Any]:
    """Return the totals from `since` until now, their timeline, and the `limit` busiest tools and agents.

    `since` is rounded down to the timeline's step, and empty points are omitted. Unnamed plans and unrouted text have
    the tool "".
    """
    span_s = next((span_s for span_s in SPANS_S if time.time() - since <= span_s * MAX_POINTS), SPANS_S[-1])
    since = since // span_s * span_s
    edges = [since, *(math.ceil(since / coarser) * coarser for coarser in SPANS_S[1:]), math.inf]
    values: dict[str, Any] = {f"edge{index}": float(edge) for index, edge in enumerate(edges)}
    values |= {"span_s": span_s, "agent": agent or ALL_NAMES, "tool": tool or ALL_NAMES, "limit": limit}
    values["tool_ids"] = scope and [tool_id for tool_id in scope.tool_ids if tool in (None, tool_id)]

    async with database.transaction(BULK_TIMEOUT_S) as connection, connection.cursor(row_factory=dict_row) as cursor:
        await cursor.execute("set local jit = off")  # Compiling these queries takes longer than running them.

        async def fetch_rows(query: str, dimension: str, **extra_values: Any) -> list[dict[str, Any]]:
            """Run `query` on the rows that are broken down by `dimension`, "tool" or "agent"."""
            conditions = (
                "tool = any(%(tool_ids)s)"
                if scope and name == "tool"
                else f"{name} {'<>' if name == dimension and values[name] == ALL_NAMES else '='} %({name})s"
                for name in DIMENSIONS
            )
            query = query.format(
                dimension=dimension, period_rows=PERIOD_ROWS, sums=SUMS, conditions=" and ".join(conditions)
            )
            return await (await cursor.execute(query, values | extra_values, prepare=False)).fetchall()

        points, busiest = await fetch_rows(SELECT_TIMELINE, "agent"), {}
        for dimension in DIMENSIONS:
            names = [row["name"] for row in await fetch_rows(SELECT_BUSIEST, dimension)]
            busiest[f"{dimension}s"] = [
                _summarize_counts(**row) for row in await fetch_rows(SELECT_TOTALS, dimension, names=names)
            ]
    latency = [sum(point["latency"][bucket] for point in points) for bucket in range(BUCKET_COUNT)]
    return {
        "since": format_time(since),
        "step_s": span_s,
        "total": _summarize_counts(
            sum(point["calls"] for point in points), sum(point["successes"] for point in points), latency
        ),
        "timeline": [_summarize_counts(**point) | {"at": format_time(point["at"])} for point in points],
        **busiest,
    }
