"""Loads the traces of calls, with sensitive values masked."""

import asyncio
from collections import defaultdict
from typing import Any

from reach.domain.access.scope import ServiceScope, restrict_trace
from reach.domain.catalog.state import Catalog
from reach.domain.history.events import HistoryEvent
from reach.domain.history.masking import mask_events
from reach.domain.history.trace import build_trace
from reach.protocol.errors import NotFound
from reach.protocol.intent import get_root_id
from reach.storage.database import Database
from reach.storage.history.listing import find_calls_by_id
from reach.storage.history.lookup import load_aggregates
from reach.storage.ledger.undo import add_undo_links

# A plan is in a scope if one of its steps is.
IN_SCOPE = """(%(tool_ids)s::text[] is null or exists (
    select from calls as member
    where member.reach_id >= calls.reach_id and member.reach_id < calls.reach_id || '/'
        and member.tool = any(%(tool_ids)s::text[]) offset 0))"""
SELECT_BY_ID = f"select reach_id from calls where reach_id = any(%(reach_ids)s) and {IN_SCOPE} order by at desc"
SELECT_BY_SESSION = f"""
    select reach_id from calls
    where session = %(session)s and agent = coalesce(%(agent)s, agent) and kind <> 'step' and {IN_SCOPE}
    order by at desc, reach_id desc limit %(limit)s
"""
SELECT_WITH_STEPS = """
    select calls.reach_id from unnest(%s::text[]) as plans (reach_id), lateral (
        select reach_id from calls where reach_id >= plans.reach_id and reach_id < plans.reach_id || '/' offset 0
    ) as calls
"""


async def find_traces(
    database: Database,
    catalog: Catalog,
    key: str,
    agent: str | None = None,
    limit: int = 50,
    *,
    scope: ServiceScope | None = None,
) -> list[dict[str, Any]]:
    """Return the traces of the reach_id or intent id `key`, or else of the latest calls of the session `key`.

    They are ordered oldest first, and a step's reach_id selects its whole plan. `agent` restricts the search to that
    agent, and `scope` to the calls and steps of its tools. Raise NotFound if nothing matches.
    """
    reach_ids = [call.reach_id for call in await find_calls_by_id(database, [key], agent)]
    values = {"tool_ids": scope and list(scope.tool_ids), "session": key, "agent": agent, "limit": limit}
    if scope and reach_ids:
        rows = await database.fetch_rows(SELECT_BY_ID, values | {"reach_ids": reach_ids})
        reach_ids = [row["reach_id"] for row in rows]
    reach_ids = reach_ids[:limit] or [row["reach_id"] for row in await database.fetch_rows(SELECT_BY_SESSION, values)]
    if not reach_ids:
        raise NotFound(f"No call or session {key!r} is on record. A call takes a moment to appear there.")
    root_ids = list(dict.fromkeys(map(get_root_id, reversed(reach_ids))))
    members = [row["reach_id"] for row in await database.fetch_rows(SELECT_WITH_STEPS, (root_ids,))]
    async with database.connection() as connection:
        aggregates = await load_aggregates(connection, members)
    events: dict[str, list[HistoryEvent]] = defaultdict(list)
    for reach_id, aggregate in aggregates.items():
        events[get_root_id(reach_id)] += aggregate.events
    # Masking large payloads is slow, and must not delay the hub's claims and leases.
    catalog_snapshot = catalog.copy()
    groups = filter(None, map(events.get, root_ids))
    traces = await asyncio.to_thread(lambda: [build_trace(mask_events(group, catalog_snapshot)) for group in groups])
    await add_undo_links(database, traces)
    return [visible for trace in traces if (visible := restrict_trace(trace, scope))] if scope else traces
