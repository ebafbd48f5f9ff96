"""Fires schedules. One transaction stores a tick's firing and advances its schedule, so each tick is decided once.

Definitions are read from the catalog's table in that transaction, so a coordinator whose copy of the catalog is behind
cannot fire an outdated one.
"""

import time
from collections.abc import Callable
from typing import Any

from psycopg.rows import dict_row

from reach.domain.automation.definitions import Automation
from reach.domain.automation.schedules import Schedule, decide_tick, is_run_open, reschedule_tick
from reach.protocol import json_codec
from reach.storage.automation.firings import insert_firings
from reach.storage.database import Connection, Database

BATCH_SIZE = 250
LOCK_SCHEDULES = "select pg_advisory_xact_lock(1, 20)"
SELECT_WORK = """
    select (select coalesce(max(revision), 0) from catalog) as revision,
        (select min(check_at) from schedule_states) as check_at
"""
SELECT_CHANGED = """
    select name, defined.item as definition, pause.item is not null as is_paused,
        greatest(defined.revision, pause.revision) as revision, state.definition as previous, next_tick
    from (
        select distinct substring(key from '[^/]+$') as name from catalog
        where revision > %s and (starts_with(key, 'schedule/') or starts_with(key, 'paused/schedule/'))) as changed
    join catalog as defined on defined.key = 'schedule/' || name
    left join catalog as pause on pause.key = 'paused/schedule/' || name
    left join schedule_states as state using (name)
    where state.revision is distinct from greatest(defined.revision, pause.revision)
        and (defined.item is not null or state.name is not null)
    limit %s
"""
UPSERT_STATES = """
    insert into schedule_states (name, revision, definition, next_tick, check_at)
    select name, revision, definition, next_tick, next_tick
    from json_populate_recordset(null::schedule_states, %s::text::json)
    on conflict (name) do update set revision = excluded.revision, definition = excluded.definition,
        next_tick = excluded.next_tick, check_at = excluded.check_at
"""
SELECT_DUE = """
    select name, definition, next_tick, run.id is not null as has_run, run.sent_at,
        (select status from ledger where reach_id = run.reach_id) as status
    from (select * from schedule_states where check_at <= %s order by check_at limit %s) as state
    left join lateral (select * from firings where id = state.last_run_id offset 0) as run on true
"""
ADVANCE_STATES = """
    update schedule_states as state set next_tick = decided.next_tick, check_at = decided.check_at,
        last_run_id = coalesce(decided.last_run_id, state.last_run_id)
    from json_populate_recordset(null::schedule_states, %s::text::json) as decided where state.name = decided.name
"""


def _parse_schedule(definition: str) -> Schedule:
    return json_codec.decode_model(Schedule, definition)


async def _fetch_rows(connection: Connection, query: Any, *parameters: Any) -> list[dict[str, Any]]:
    # A prepared statement would keep the plan that it made while the tables were small.
    async with connection.cursor(row_factory=dict_row) as cursor:
        return await (await cursor.execute(query, parameters, prepare=False)).fetchall()


class Scheduler:
    def __init__(self, database: Database, is_read: Callable[[Automation], bool]) -> None:
        self._database = database
        self._is_read = is_read
        self._synced_revision = 0

    async def run_pass(self) -> float | None:
        """Apply one batch of changed definitions, or decide one of due ticks. Raise Unavailable.

        Return the time of the next work, which is 0 after a pass that did any.
        """
        [work] = await self._database.fetch_rows(SELECT_WORK)
        check_at: float | None = work["check_at"]
        if work["revision"] == self._synced_revision and (check_at is None or check_at > time.time()):
            return check_at
        async with self._database.transaction() as connection:
            await connection.execute(LOCK_SCHEDULES)
            is_synced = await self._sync_definitions(connection) < BATCH_SIZE
            if is_synced:
                await self._decide_due_ticks(connection, time.time())
        if is_synced:
            self._synced_revision = work["revision"]
        return 0

    async def _sync_definitions(self, connection: Connection) -> int:
        """Update the states of one batch of changed schedules, and return how many there were."""
        rows, now = await _fetch_rows(connection, SELECT_CHANGED, self._synced_revision, BATCH_SIZE), time.time()
        if removed_names := [row["name"] for row in rows if not row["definition"]]:
            await connection.execute("delete from schedule_states where name = any(%s)", [removed_names])
        if states := [row for row in rows if row["definition"]]:
            for state in states:
                previous = _parse_schedule(state["previous"]) if state["previous"] else None
                next_tick = reschedule_tick(previous, _parse_schedule(state["definition"]), state["next_tick"], now)
                state["next_tick"] = None if state["is_paused"] else next_tick
            await connection.execute(UPSERT_STATES, [json_codec.encode(states).decode()])
        return len(rows)

    async def _decide_due_ticks(self, connection: Connection, now: float) -> None:
        firings, states = [], []
        for row in await _fetch_rows(connection, SELECT_DUE, now, BATCH_SIZE):
            schedule = _parse_schedule(row["definition"])
            start_deadline = row["sent_at"] and row["sent_at"] + schedule.ttl_s
            has_open_run = row["has_run"] and is_run_open(row["status"], start_deadline, now)
            decided, next_tick, check_at = decide_tick(
                schedule, row["next_tick"], now, has_open_run=has_open_run, is_read=self._is_read(schedule)
            )
            firings += decided
            run_id = next((firing.id for firing in decided if firing.state == "pending"), None)
            states.append({"name": row["name"], "next_tick": next_tick, "check_at": check_at, "last_run_id": run_id})
        if states:
            await insert_firings(connection, firings)
            await connection.execute(ADVANCE_STATES, [json_codec.encode(states).decode()], prepare=False)
