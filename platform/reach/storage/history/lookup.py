"""Loads recorded calls without masking, for the platform itself and for the agent that owns the call."""

from collections.abc import Sequence

from reach.domain.history.aggregate import CallAggregate, aggregate_events
from reach.domain.history.events import parse_stored_event
from reach.protocol.call import Call
from reach.protocol.result import Result
from reach.storage.database import Connection, Database

# The join hides a purged call, whose events remain until their daily partition is dropped.
SELECT_EVENTS = """
    select events.* from calls, lateral (select * from events where reach_id = calls.reach_id offset 0) as events
    where calls.reach_id = any(%s)
"""


async def load_aggregates(connection: Connection, reach_ids: Sequence[str]) -> dict[str, CallAggregate]:
    rows = await (await connection.execute(SELECT_EVENTS, (list(reach_ids),), binary=True, prepare=False)).fetchall()
    return aggregate_events(parse_stored_event(*row) for row in rows)


async def _load_unmasked_aggregate(database: Database, reach_id: str, identity_key: str | None) -> CallAggregate | None:
    async with database.connection() as connection:
        aggregate = (await load_aggregates(connection, [reach_id])).get(reach_id)
    aggregate = aggregate and aggregate.select_user(identity_key)
    # Events restored from an export hold masked values, which must not be returned as real ones.
    return None if aggregate is None or any(event.masked for event in aggregate.events) else aggregate


async def find_recorded_result(database: Database, reach_id: str, identity_key: str | None = None) -> Result | None:
    """Return the first final result of the highest (attempt, revision), or else the latest progress report.

    With `identity_key`, only that user's records count.
    """
    aggregate = await _load_unmasked_aggregate(database, reach_id, identity_key)
    return aggregate.result if aggregate else None


async def find_recorded_call(database: Database, reach_id: str, identity_key: str | None = None) -> Call | None:
    aggregate = await _load_unmasked_aggregate(database, reach_id, identity_key)
    return aggregate.call if aggregate else None
