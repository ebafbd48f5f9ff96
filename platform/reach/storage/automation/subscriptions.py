"""Delivers events to subscribed agents: each to one process at a time, under a lease, until it is acknowledged."""

import asyncio
import time

from reach.protocol import json_codec
from reach.protocol.events import Event, EventLease
from reach.runtime.tasks import Batcher
from reach.storage.database import Database

POLL_INTERVAL_S = 0.1
# From its third delivery an event waits longer each time, so that one which crashes the agent lets later ones pass.
BACKOFF_S = "case when delivery_count < 3 then 0 else least(power(2, least(delivery_count, 12)), 3600) end"
ACKNOWLEDGE = """
    update firings set state = 'acknowledged', content = null, lease = null
    where id = %(id)s and agent = %(agent)s and state = 'waiting'
"""
# A request whose response was lost finds its event by `lease`.
CLAIM_NEXT = f"""
    update firings set lease = %(lease)s, available_at = %(expires_at)s + {BACKOFF_S},
        delivery_count = delivery_count + (lease is distinct from %(lease)s)::int
    where id = (
        select id from firings
        where state = 'waiting' and agent = %(agent)s and (available_at <= %(now)s or lease = %(lease)s)
        order by sequence limit 1 for update skip locked)
    returning id, cause, at, delivery_count, content
"""
SET_LEASE_EXPIRY = f"""
    update firings set available_at = %(expires_at)s + {BACKOFF_S}, lease = %(next_lease)s
    where id = %(id)s and agent = %(agent)s and state = 'waiting' and lease = %(lease)s
"""
SELECT_READY_AGENTS = """
    select name from unnest(%s::text[]) as name
    where exists (select from firings where state = 'waiting' and agent = name and available_at <= %s offset 0)
"""


class EventQueue:
    def __init__(self, database: Database, lease_s: float) -> None:
        self.lease_s = lease_s
        self._database = database
        self._polls: Batcher[str, set[str]] = Batcher(self._find_ready_agents, max_batch_size=100_000)

    async def claim_event(self, agent: str, lease: str) -> Event | None:
        """Lease and return the oldest available event of `agent`."""
        now = time.time()
        parameters = {"agent": agent, "lease": lease, "now": now, "expires_at": now + self.lease_s}
        for row in await self._database.fetch_rows(CLAIM_NEXT, parameters):
            trigger, data = row["cause"].partition(":")[2], json_codec.decode(row["content"])
            return Event(id=row["id"], trigger=trigger, time=row["at"], attempt=row["delivery_count"], data=data)
        return None

    async def wait_for_event(self, agent: str, deadline: float) -> bool:
        """Return True once `agent` has an available event, or False at `deadline`, on the monotonic clock."""
        while (now := time.monotonic()) < deadline:
            # All waiting requests wake together, and so share one query.
            await asyncio.sleep(POLL_INTERVAL_S - now % POLL_INTERVAL_S)
            if agent in await self._polls.submit(agent):
                return True
        return False

    async def _find_ready_agents(self, agents: list[str]) -> set[str]:
        return {row["name"] for row in await self._database.fetch_rows(SELECT_READY_AGENTS, [agents, time.time()])}

    async def acknowledge_event(self, agent: str, event_id: str) -> None:
        """End the delivery of `event_id`, also if its lease has expired. A repeat changes nothing."""
        await self._database.execute(ACKNOWLEDGE, {"agent": agent, "id": event_id})

    async def update_lease(self, agent: str, held: EventLease, *, release: bool) -> bool:
        """Renew the lease `held`, or end it with `release`. Return False if it is no longer the event's lease."""
        expiry = {"expires_at": time.time() + (0 if release else self.lease_s)}
        parameters = {"agent": agent, "next_lease": None if release else held.lease, **dict(held), **expiry}
        return bool(await self._database.execute(SET_LEASE_EXPIRY, parameters))
