"""Reads recorded dead letters."""

from typing import Any

from reach.domain.access.scope import ServiceScope
from reach.domain.catalog.state import Catalog
from reach.domain.history.dead_letters import decode_letter_value, mask_dead_letter
from reach.domain.history.events import HistoryEvent, parse_stored_event
from reach.domain.history.filters import Filters, format_time
from reach.protocol import json_codec
from reach.protocol.call import DeadLetter
from reach.storage.database import Database

# A redelivered record is dead-lettered again under the same id; this selects the first copy.
SELECT_LATEST = """
    select reach_id, at, kind, log_partition, log_offset, masked, body from events as letter
    where kind = 'dead_letter' and at >= %s and at < %s and (%s::text[] is null or reach_id = any(%s))
        and (%s::text is null or encode(body, 'escape') ~ %s)
        and not exists (
            select from events
            where reach_id = letter.reach_id and (at, log_offset) < (letter.at, letter.log_offset) offset 0
        )
    order by at desc limit %s
"""


async def fetch_dead_letter_events(
    database: Database, filters: Filters, limit: int, ids: list[str] | None = None, *, scope: ServiceScope | None = None
) -> list[HistoryEvent]:
    """Return the latest `limit` dead letters. Those in `scope` are the records of its services' invocation topics."""
    # A body is matched as text, because PostgreSQL's JSON types reject some of the strings that it may hold.
    topic_pattern = scope and rf'"topic":"[\w.-]*reach\.invocations\.({"|".join(scope.services)})"'
    rows = await database.fetch_rows(SELECT_LATEST, (*filters.period, ids, ids, topic_pattern, topic_pattern, limit))
    return [parse_stored_event(*row.values()) for row in rows]


async def list_dead_letters(
    database: Database, catalog: Catalog, filters: Filters, limit: int = 50, *, scope: ServiceScope | None = None
) -> list[dict[str, Any]]:
    """Return up to `limit` masked dead letters, newest first. Only the period of `filters` applies."""
    rows = []
    for event in await fetch_dead_letter_events(database, filters, limit, scope=scope):
        letter = mask_dead_letter(event, catalog).content
        assert isinstance(letter, DeadLetter)
        value = decode_letter_value(letter)
        fields = letter.model_dump(exclude={"signature"}) | {"value": value and json_codec.decode(value)}
        rows.append({"id": event.reach_id, "at": format_time(event.at), **fields})
    return rows
