"""Times out the calls that no connector has answered.

A call also appears unanswered while its result is in Kafka but not yet recorded. So once a call is overdue, the monitor
reads the end offsets of the topics for the agent's results, and acts only after the recorder group has committed them.
"""

import asyncio
import time
from typing import Any, NamedTuple

import structlog

from reach.kafka.offset_inspector import OffsetInspector, has_reached, open_offset_inspector
from reach.kafka.publisher import Publisher, Undeliverable
from reach.protocol.call import Command, Invocation
from reach.protocol.messages import Message
from reach.protocol.result import build_expired_outcome
from reach.settings import Settings
from reach.storage.database import Database
from reach.storage.history.lookup import load_aggregates

log = structlog.get_logger()

POLL_INTERVAL_S = 0.25
IDLE_POLL_INTERVAL_S = 1.0
PUBLISH_TIMEOUT_S = 8.0
BATCH_SIZE = 200
SELECT_OVERDUE_AGENTS = "select distinct agent from calls where overdue_at <= %s"
TRY_LOCK = "select pg_try_advisory_xact_lock(2, 2)"
# Without `offset 0`, the planner may scan all of the agent's calls instead of the few open ones.
SELECT_OVERDUE_CALLS = """
    select reach_id, expired from (select * from calls where overdue_at <= %s offset 0) as late
    where agent = %s limit %s
"""
# The published timeout is recorded as an event, which sets `overdue_at` again if this id has other open invocations.
MARK_EXPIRED = """
    update calls set expired = expired || %(deadlines)s::float8[], revision = revision + 1,
        overdue_at = case when overdue_at > %(cutoff)s then overdue_at end
    where reach_id = %(reach_id)s
"""


class OffsetBarrier(NamedTuple):
    """The calls that were overdue at `cutoff` can expire once the recorder group has committed these offsets."""

    cutoff: float
    offset_ranges: dict[Any, range]


class TimeoutMonitor:
    def __init__(self, settings: Settings, database: Database, publisher: Publisher) -> None:
        self._settings = settings
        self._database = database
        self._publisher = publisher
        self._signer = settings.build_signer()

    async def monitor_timeouts(self) -> None:
        """Poll for overdue calls and expire them. Runs until Kafka or PostgreSQL raises Unavailable."""
        barriers: dict[str, OffsetBarrier] = {}
        async with open_offset_inspector(self._settings) as inspector:
            while True:
                await self._check_overdue_calls(inspector, barriers)
                await asyncio.sleep(POLL_INTERVAL_S if barriers else IDLE_POLL_INTERVAL_S)

    async def _check_overdue_calls(self, inspector: OffsetInspector, barriers: dict[str, OffsetBarrier]) -> None:
        topics, cutoff = self._settings.topics, time.time()
        overdue_agents = {row["agent"] for row in await self._database.fetch_rows(SELECT_OVERDUE_AGENTS, (cutoff,))}
        for agent in barriers.keys() - overdue_agents:
            del barriers[agent]
        if not overdue_agents:
            return
        if new_agents := overdue_agents - barriers.keys():
            barriers |= await self._create_barriers(inspector, new_agents, cutoff)
        committed = await inspector.fetch_committed_offsets(topics.get_group_id("recorder"))
        for agent, barrier in list(barriers.items()):
            if has_reached(committed, barrier.offset_ranges):
                while await self._expire_calls(agent, barrier.cutoff) == BATCH_SIZE:
                    pass
                del barriers[agent]

    async def _create_barriers(
        self, inspector: OffsetInspector, agents: set[str], cutoff: float
    ) -> dict[str, OffsetBarrier]:
        topics, names = self._settings.topics, await inspector.admin.list_topics()
        names_by_agent = {agent: {name for name in names if topics.carries_results_of(name, agent)} for agent in agents}
        offset_ranges = await inspector.fetch_offset_ranges(set().union(*names_by_agent.values()))
        return {
            agent: OffsetBarrier(cutoff, {key: offsets for key, offsets in offset_ranges.items() if key.topic in names})
            for agent, names in names_by_agent.items()
        }

    async def _expire_calls(self, agent: str, cutoff: float) -> int:
        """Expire one batch of the calls of `agent` that were overdue at `cutoff`, and return its size.

        Return 0 if another recorder holds the lock.
        """
        async with self._database.transaction() as connection:
            [(has_lock,)] = await (await connection.execute(TRY_LOCK)).fetchall()
            if not has_lock:
                return 0
            cursor = await connection.execute(SELECT_OVERDUE_CALLS, (cutoff, agent, BATCH_SIZE))
            overdue = dict(await cursor.fetchall())
            aggregates = await load_aggregates(connection, list(overdue))
            messages: list[Message] = []
            updates = []
            for reach_id, expired_deadlines in sorted(overdue.items()):  # The order in which writers lock calls.
                aggregate = aggregates.get(reach_id)
                unanswered = aggregate.list_unanswered(expired_deadlines or ()) if aggregate else []
                due = [invocation for overdue_at, invocation in unanswered if overdue_at <= cutoff]
                messages += map(self._build_timeout_message, due)
                deadlines = [invocation.call.deadline for invocation in due]
                updates.append({"reach_id": reach_id, "cutoff": cutoff, "deadlines": deadlines})
            try:
                # Before the commit, so that a crash repeats a timeout and never loses one.
                await asyncio.wait_for(self._publisher.publish_messages(messages), PUBLISH_TIMEOUT_S)
            except Undeliverable as error:
                log.error("cannot deliver a timeout", agent=agent, error=error.message)
            await connection.cursor().executemany(MARK_EXPIRED, updates)
        return len(overdue)

    def _build_timeout_message(self, invocation: Invocation) -> Message:
        call, outcome = invocation.call, build_expired_outcome()
        if invocation.claim:  # Only the ledger may end a claimed call.
            return self._signer.sign_command(Command(kind="refuse", call=call, outcome=outcome))
        return self._signer.sign_result(call, call.build_result(outcome, timings=call.compute_timings(time.time())))
