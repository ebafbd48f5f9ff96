"""Queries the history for the calls from which lessons and the A/B report are derived."""

import asyncio
import time
from collections.abc import Sequence

from reach.domain.history.aggregate import CallAggregate
from reach.domain.learning.choices import ToolChoice, build_tool_choice, get_confirmed_reach_id
from reach.protocol.errors import NotFound
from reach.protocol.intent import compute_reach_id
from reach.storage.database import Database
from reach.storage.history.lookup import load_aggregates

CONFIRMATION_WINDOW_S = 3600.0
RECORDING_TIMEOUT_S = 5.0
NOT_RECORDED_MESSAGE = "No call {!r} is on record. A call takes a moment to appear there."
# Event bodies are searched only for agents that recently received a `confirm` result.
SELECT_RECENT_CHOICES = """
    with asked as materialized (select distinct agent from calls where status = 'confirm' and at > %(asked_since)s)
    select reach_id, at from (select * from calls where at > %(since)s order by at desc limit 200000) as calls
    where status = any(%(statuses)s) and case
        when kind = 'text' then true
        when kind = 'id' and agent in (select agent from asked) then exists (
            select from events
            where reach_id = calls.reach_id and at > %(asked_since)s and kind in ('invocation', 'command')
                and position('"confirms":' in body) > 0
            offset 0
        ) end
    order by kind = 'text' and %(confirmations_first)s, at desc limit %(limit)s
"""


async def list_recent_choices(
    database: Database, since: float, statuses: Sequence[str], limit: int, *, confirmations_first: bool = False
) -> dict[str, float]:
    """Return the time of each matching call since `since` by reach_id, newest first."""
    values = {"since": since, "asked_since": since - CONFIRMATION_WINDOW_S, "statuses": list(statuses), "limit": limit}
    values["confirmations_first"] = confirmations_first
    async with database.connection() as connection:
        return dict(await (await connection.execute(SELECT_RECENT_CHOICES, values, prepare=False)).fetchall())


async def load_choices(database: Database, reach_ids: Sequence[str]) -> list[ToolChoice]:
    """Return the calls among `reach_ids` whose tool was chosen from text."""
    calls = (await _load_recorded_calls(database, reach_ids)).values()
    confirmed_calls = await _load_recorded_calls(database, list(filter(None, map(get_confirmed_reach_id, calls))))
    choices = (build_tool_choice(call, confirmed_calls.get(get_confirmed_reach_id(call) or "")) for call in calls)
    return [choice for choice in choices if choice]


async def load_call_chain(
    database: Database, agent: str, call_id: str, identity_key: str | None = None
) -> list[CallAggregate]:
    """Return the call `call_id`, followed by the call that it confirms, if any.

    With `identity_key`, only that user's calls count.
    Wait up to RECORDING_TIMEOUT_S for the recorder, then raise NotFound.
    """
    reach_id, deadline = compute_reach_id(agent, call_id), time.monotonic() + RECORDING_TIMEOUT_S
    while not (calls := await _load_recorded_calls(database, [reach_id], identity_key)):
        if time.monotonic() > deadline:
            raise NotFound(NOT_RECORDED_MESSAGE.format(call_id))
        await asyncio.sleep(0.1)
    confirmed_id = get_confirmed_reach_id(calls[reach_id])
    confirmed_calls = await _load_recorded_calls(database, [confirmed_id], identity_key) if confirmed_id else {}
    return [calls[reach_id], *confirmed_calls.values()]


async def _load_recorded_calls(
    database: Database, reach_ids: Sequence[str], identity_key: str | None = None
) -> dict[str, CallAggregate]:
    """Return the calls among `reach_ids` whose intent is recorded and whose events are not masked."""
    async with database.connection() as connection:
        aggregates = await load_aggregates(connection, reach_ids)
    return {
        reach_id: aggregate
        for reach_id, whole_aggregate in aggregates.items()
        if (aggregate := whole_aggregate.select_user(identity_key))
        and aggregate.call
        and not any(event.masked for event in aggregate.events)
    }
