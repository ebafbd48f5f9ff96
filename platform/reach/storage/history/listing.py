"""Lists calls, newest first."""

from collections.abc import Sequence
from typing import Any

from reach.domain.access.scope import ServiceScope
from reach.domain.history.aggregate import CallSummary
from reach.domain.history.filters import Filters
from reach.protocol.intent import compute_reach_id
from reach.storage.database import BULK_TIMEOUT_S, Database

# A loose index scan over the agents. A reach_id follows from agent and id, so `calls.id` needs no index.
SELECT_AGENTS = """
    with recursive seen (agent) as (
        select min(agent) from calls
        union all
        select (select min(agent) from calls where calls.agent > seen.agent) from seen where agent is not null
    )
    select agent from seen where agent is not null
"""
SELECT_CALLS_BY_ID = "select * from calls where reach_id = any(%s) and agent = coalesce(%s, agent) order by at desc"


async def find_calls_by_id(database: Database, ids: Sequence[str], agent: str | None = None) -> list[CallSummary]:
    """Return the calls whose reach_id or intent id is in `ids`. Several agents may have used the same intent id."""
    agents = [agent] if agent else [row["agent"] for row in await database.fetch_rows(SELECT_AGENTS)]
    reach_ids = [*ids, *(compute_reach_id(name, call_id) for name in agents for call_id in ids)]
    return [CallSummary(**row) for row in await database.fetch_rows(SELECT_CALLS_BY_ID, (reach_ids, agent))]


async def find_calls(
    database: Database,
    filters: Filters,
    limit: int,
    before: str | None = None,
    statuses: Sequence[str] = (),
    *,
    scope: ServiceScope | None = None,
) -> list[CallSummary]:
    conditions = ["kind is not null", "at >= %s", "at < %s", *(f"{column} = %s" for column in filters.exact_matches)]
    values: list[Any] = [*filters.period, *filters.exact_matches.values()]
    if scope:
        conditions.append("tool = any(%s)")
        values.append(list(scope.tool_ids))
    if statuses:
        conditions.append("status = any(%s)")
        values.append(list(statuses))
    if before:
        conditions.append("at <= (select at from calls where reach_id = %s)")
        conditions.append("(at, reach_id) < (select at, reach_id from calls where reach_id = %s)")
        values += [before, before]
    query = f"select * from calls where {' and '.join(conditions)} order by at desc, reach_id desc limit %s"
    async with database.connection(BULK_TIMEOUT_S) as connection:
        # Unprepared, because the best index depends on the values.
        cursor = await connection.execute(query, [*values, limit], prepare=False)
        return [CallSummary(*row) for row in await cursor.fetchall()]


async def list_calls(
    database: Database,
    filters: Filters,
    limit: int = 50,
    before: str | None = None,
    *,
    scope: ServiceScope | None = None,
) -> list[dict[str, Any]]:
    """Return one page of calls, plan steps included. `before` is the last reach_id of the previous page."""
    return [call.to_row() for call in await find_calls(database, filters, limit, before, scope=scope)]
