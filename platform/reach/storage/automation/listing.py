"""Lists the state of schedules and triggers. No row has an event's data or a call's parameters."""

from typing import Any

from reach.storage.database import Database

# A call that is sent has its ledger row's status, or `pending` until it has a row.
FIRING_COLUMNS = """
    id, at, state, reason, case when state = 'sent' then reach_id end as reach_id,
    case when state <> 'sent' then state
        else coalesce((select status from ledger where ledger.reach_id = firings.reach_id), 'pending') end as status
"""
SELECT_SCHEDULES = f"""
    select name, next_tick, (select to_json(run) from (
        select {FIRING_COLUMNS} from firings where id = last_run_id) as run) as last_run
    from schedule_states where name = any(%s)
"""
SELECT_TRIGGERS = f"""
    select name, error,
        (select count(*) from firings where cause = 'trigger:' || name and state = 'held') as held_count,
        (select count(*) from firings where cause = 'trigger:' || name and state = 'waiting') as waiting_count,
        (select to_json(event) from (
            select {FIRING_COLUMNS} from firings where cause = 'trigger:' || name
            order by sequence desc limit 1) as event) as last_event
    from unnest(%s::text[]) as name left join trigger_states using (name)
"""
SELECT_FIRINGS = f"""
    select {FIRING_COLUMNS} from firings where cause = %(cause)s and (%(state)s::text is null or state = %(state)s)
    order by sequence desc limit %(limit)s
"""


async def fetch_schedule_states(database: Database, names: list[str]) -> dict[str, dict[str, Any]]:
    """Return a row for each of `names` that a coordinator has seen."""
    return {row["name"]: row for row in await database.fetch_rows(SELECT_SCHEDULES, [names])}


async def fetch_trigger_states(database: Database, names: list[str]) -> dict[str, dict[str, Any]]:
    return {row["name"]: row for row in await database.fetch_rows(SELECT_TRIGGERS, [names])}


async def list_firings(database: Database, cause: str, state: str | None, limit: int) -> list[dict[str, Any]]:
    """Return the latest `limit` firings of `cause`, newest first."""
    return await database.fetch_rows(SELECT_FIRINGS, {"cause": cause, "state": state, "limit": limit})
