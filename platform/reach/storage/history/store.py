"""Writes history events to PostgreSQL. Storing an event is idempotent, and any number of writers can run at once.

The events of one call arrive on several topics, and so through several recorders. A writer reads a call and computes
its summary without a lock, and then writes it only if its `revision` is unchanged. A call's new events and its share of
the statistics are written in the same transaction, and only with its summary. The writer that loses starts again.

Writers cannot deadlock, because each locks `events`, then its calls in the order of their ids, and then its statistics
in the order of their keys.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import batched
from typing import Any, LiteralString, NamedTuple

import msgspec
from psycopg.errors import UniqueViolation

from reach.domain.history.aggregate import CallAggregate, CallSummary
from reach.domain.history.events import HistoryEvent, get_position, parse_stored_event
from reach.storage.database import Connection, Database
from reach.storage.history import metrics
from reach.storage.history.rollup import StatisticsRollup

EventsById = Mapping[str, Sequence[HistoryEvent]]

DAY_S = 86_400
MAX_CLOCK_SKEW_S = 3600
# The statement timeout releases the locks of a writer that freezes during a COPY.
BEGIN_WRITE = "select set_config('statement_timeout', '30s', true), prepare_event_partitions(%s::int4[])"
LOCK_DEAD_LETTERS = "select pg_advisory_xact_lock(2, 3)"
# Summarizing calls blocks the event loop, which also sends the consumer's heartbeats. A consumer that loses its group
# during each batch never commits.
MAX_CALLS_PER_TRANSACTION = 1000
SELECT_STORED_CALLS = "select * from calls where reach_id = any(array(select json_array_elements_text(%s::json)))"
# A job can have any number of progress reports, so only those that can change its summary are read.
SELECT_STORED_EVENTS = """
    select events.* from json_each_text(%s::json) as requested (reach_id, since), lateral (
        select * from events
        where reach_id = requested.reach_id and at >= %s and (kind <> 'progress' or at >= requested.since::float8)
        offset 0
    ) as events
"""
UPSERT_CALLS = f"""
    insert into calls select * from json_populate_recordset(null::calls, %s::json)
    on conflict (reach_id) do update set {", ".join(f"{name} = excluded.{name}" for name in CallSummary._fields[1:])}
    where calls.revision = excluded.revision - 1
    returning reach_id
"""
EVENT_TYPES = "text float8 text int4 int8 bool bytea"
CALL_TYPES = (
    "text float8 text text text text text text text text int4 float8 float8 bool text float8 float8[] text text int4"
)
# Encodes a summary as a JSON object without its null fields.
_CallRow = msgspec.defstruct("_CallRow", [(name, object, None) for name in CallSummary._fields], omit_defaults=True)


class _CallChange(NamedTuple):
    old: CallSummary | None
    new: CallSummary
    new_events: Sequence[HistoryEvent]
    # It is new, and has its request and its result, so that only a redelivery can make another writer store it too.
    is_uncontended: bool


_Changes = dict[str, _CallChange]


async def store_events(database: Database, events: Iterable[HistoryEvent], *, live: bool = True) -> int:
    """Store `events`, and return how many were new. After Unavailable, some of them may be stored.

    Unless `live` is set, they neither update metrics nor make a call eligible for a timeout.
    """
    pending: dict[str, list[HistoryEvent]] = defaultdict(list)
    letters: dict[str, list[HistoryEvent]] = defaultdict(list)
    for event in events:
        (letters if event.kind == "dead_letter" else pending)[event.reach_id].append(event)
    stored_count = await _store_dead_letters(database, letters) if letters else 0
    for calls in batched(pending.items(), MAX_CALLS_PER_TRANSACTION, strict=False):
        stored_count += await _store_calls(database, dict(calls), live)
    return stored_count


async def _store_calls(database: Database, pending: dict[str, list[HistoryEvent]], live: bool) -> int:
    stored_count = 0
    while pending:
        changes = await _compute_changes(database, pending, live)
        uncontended = {reach_id: change for reach_id, change in changes.items() if change.is_uncontended}
        others = {reach_id: change for reach_id, change in changes.items() if not change.is_uncontended}
        saved = await _save_changes(database, others, _upsert_calls)
        with suppress(UniqueViolation):
            saved |= await _save_changes(database, uncontended, _insert_calls)
        for change in saved.values():
            stored_count += len(change.new_events)
            if live:
                metrics.observe_call(change.old, change.new)
        pending = {reach_id: pending[reach_id] for reach_id in changes.keys() - saved.keys()}
    return stored_count


def _select_new_events(incoming: Iterable[HistoryEvent], stored: Iterable[HistoryEvent]) -> list[HistoryEvent]:
    new_events = {get_position(event): event for event in incoming}
    for event in stored:
        new_events.pop(get_position(event), None)
    return list(new_events.values())


async def _compute_changes(database: Database, incoming: EventsById, live: bool) -> _Changes:
    """Return the change of each call that `incoming` changes, in the order of their ids."""
    summaries, stored_events = await _load_stored_calls(database, incoming)
    changes = {}
    for reach_id in sorted(incoming):
        old, stored = summaries.get(reach_id), stored_events.get(reach_id, ())
        new_events = _select_new_events(incoming[reach_id], stored)
        aggregate = CallAggregate((*stored, *new_events))
        new = aggregate.build_summary(old.expired, old.revision + 1) if old else aggregate.build_summary()
        if new.reach_id != reach_id:  # In an edited export. The row must be the one whose revision was read.
            new = new._replace(reach_id=reach_id)
        if not live and not (old and old.overdue_at):
            new = new._replace(overdue_at=None)
        if new_events or old is None or new != old._replace(revision=new.revision):
            changes[reach_id] = _CallChange(
                old, new, new_events, bool(not old and aggregate.request and aggregate.result)
            )
    return changes


async def _load_stored_calls(database: Database, incoming: EventsById) -> tuple[dict[str, CallSummary], EventsById]:
    # The summaries first, so that an event that is stored between the two queries makes the revision stale.
    async with database.connection() as connection:
        cursor = await connection.execute(
            SELECT_STORED_CALLS, (_encode_json(list(incoming)),), binary=True, prepare=False
        )
        summaries = {row[0]: CallSummary._make(row) for row in await cursor.fetchall()}
        if not summaries:
            return {}, {}
        first_times = {reach_id: min([event.at for event in incoming[reach_id]]) for reach_id in summaries}
        earliest = min(*first_times.values(), *[call.at for call in summaries.values()])
        since = {reach_id: min(at, summaries[reach_id].result_at or 0) for reach_id, at in first_times.items()}
        return summaries, await _load_stored_events(connection, since, earliest)


async def _load_stored_events(connection: Connection, since: Mapping[str, float], earliest: float) -> EventsById:
    """Return the events of the ids in `since`, but only the progress reports from each id's time on.

    Partitions from before `earliest` are not searched.
    """
    arguments = (_encode_json(since), earliest - MAX_CLOCK_SKEW_S)
    cursor = await connection.execute(SELECT_STORED_EVENTS, arguments, binary=True, prepare=False)
    stored_events: dict[str, list[HistoryEvent]] = defaultdict(list)
    for row in await cursor.fetchall():
        stored_events[row[0]].append(parse_stored_event(*row))
    return stored_events


async def _save_changes(
    database: Database, changes: _Changes, write_calls: Callable[[Connection, _Changes], Awaitable[_Changes]]
) -> _Changes:
    """Commit and return those of `changes` whose summaries `write_calls` has written."""
    if not changes:
        return {}
    async with database.transaction() as connection:
        await _begin_write(connection, [event for change in changes.values() for event in change.new_events])
        changes = await write_calls(connection, changes)
        await _copy_events(connection, [event for change in changes.values() for event in change.new_events])
        rollup = StatisticsRollup()
        for old, new, _, _ in changes.values():
            rollup.count_call(new, 1)
            if old:
                rollup.count_call(old, -1)
        await rollup.save(connection)  # Last, because every writer needs some of the same rows.
    return changes


async def _upsert_calls(connection: Connection, changes: _Changes) -> _Changes:
    """Write the summaries of the calls that no other writer has changed, and return their changes."""
    rows = _encode_json([_CallRow(*change.new) for change in changes.values()])
    cursor = await connection.execute(UPSERT_CALLS, (rows,))
    return {reach_id: changes[reach_id] for (reach_id,) in await cursor.fetchall()}


async def _insert_calls(connection: Connection, changes: _Changes) -> _Changes:
    """Write all summaries, at two thirds of the cost of an upsert. Raises UniqueViolation if one exists."""
    rows = [change.new for change in changes.values()]
    await _copy_rows(connection, "copy calls from stdin (format binary)", CALL_TYPES, rows)
    return changes


async def _store_dead_letters(database: Database, letters: EventsById) -> int:
    """A dead letter has no summary whose revision could reveal a concurrent copy, so its writers take turns."""
    events = [event for group in letters.values() for event in group]
    async with database.transaction() as connection:
        await _begin_write(connection, events)
        await connection.execute(LOCK_DEAD_LETTERS)
        stored = await _load_stored_events(connection, dict.fromkeys(letters, 0), min(event.at for event in events))
        new_events = [
            event for name, group in letters.items() for event in _select_new_events(group, stored.get(name, ()))
        ]
        await _copy_events(connection, new_events)
    return len(new_events)


async def _begin_write(connection: Connection, events: Iterable[HistoryEvent]) -> None:
    await connection.execute(BEGIN_WRITE, (sorted(map(int, {event.at // DAY_S for event in events})),))


async def _copy_events(connection: Connection, events: Iterable[HistoryEvent]) -> None:
    await _copy_rows(
        connection, "copy events from stdin (format binary)", EVENT_TYPES, [event[:-1] for event in events]
    )


async def _copy_rows(
    connection: Connection, statement: LiteralString, types: str, rows: Sequence[Sequence[Any]]
) -> None:
    if rows:
        async with connection.cursor() as cursor, cursor.copy(statement) as copy:
            copy.set_types(types.split())
            for row in rows:
                await copy.write_row(row)


def _encode_json(value: object) -> str:
    return msgspec.json.encode(value).decode()
