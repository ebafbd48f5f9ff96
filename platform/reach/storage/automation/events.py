"""Admits the events of triggers, and releases or discards those that are held."""

from collections import Counter
from collections.abc import Sequence

from reach.domain.automation.firings import Firing
from reach.domain.automation.loop_guard import GuardedFiring, admit_firings
from reach.protocol.messages import Message, MessageSigner
from reach.protocol.structs import encode
from reach.storage.automation.firings import insert_firings
from reach.storage.database import Connection, Database

# Serializes the counters, and keeps an admission from holding an event just after its trigger was resumed.
LOCK_EVENTS = "select pg_advisory_xact_lock(1, 21)"
SELECT_KNOWN = """
    select 'firing', id, 0 from firings where id = any(%s)
    union all select 'counter', key, count from event_counters where key = any(%s)
    union all select 'pause', key, 0 from catalog where key = any(%s) and item is not null
"""
UPSERT_COUNTERS = """
    insert into event_counters (key, count, expires_at) select * from unnest(%s::text[], %s::int8[], %s::float8[])
    on conflict (key) do update set count = excluded.count
"""
HELD = "where cause = %(cause)s and state = 'held' and (%(reason)s::text is null or reason = %(reason)s)"
# A released event starts a new chain, or it would be held again at its next step.
RELEASE_HELD = f"""
    update firings set state = case when is_call then 'pending' else 'waiting' end, reason = null,
        tracestate = 'reach=1' {HELD}
"""
DISCARD_HELD = f"update firings set state = 'discarded', content = null {HELD}"


def sign_event_record(signer: MessageSigner, event: GuardedFiring) -> Message:
    return signer.sign_event(b"reach.event", signer.topics.events, event.firing.id, encode(event))


async def admit_events(database: Database, events: Sequence[GuardedFiring]) -> list[Firing]:
    """Store and return the firing of each event whose id is new. The first of several with one id wins."""
    first_by_id: dict[str, GuardedFiring] = {}
    for event in events:
        first_by_id.setdefault(event.firing.id, event)
    expiries = {counter.key: counter.expires_at for event in events for counter in event.counters}
    causes = {f"paused/{event.firing.cause.replace(':', '/')}": event.firing.cause for event in events}
    async with database.transaction() as connection:
        await connection.execute(LOCK_EVENTS)
        parameters = [list(first_by_id), list(expiries), list(causes)]
        counts, paused = Counter[str](), set()
        for kind, key, count in await (await connection.execute(SELECT_KNOWN, parameters, prepare=False)).fetchall():
            if kind == "firing":
                del first_by_id[key]
            elif kind == "counter":
                counts[key] = count
            else:
                paused.add(causes[key])
        firings = admit_firings(list(first_by_id.values()), counts, paused)
        await insert_firings(connection, firings)
        if firings and counts:
            expiry_times = [float(expiries[key]) for key in counts]
            await connection.execute(UPSERT_COUNTERS, [list(counts), list(counts.values()), expiry_times])
    return firings


async def resolve_held_events(connection: Connection, cause: str, reason: str | None, *, discard: bool) -> int:
    """Release or discard the events of `cause` that are held for `reason`, or for any if None. Return their count."""
    await connection.execute(LOCK_EVENTS)
    cursor = await connection.execute(DISCARD_HELD if discard else RELEASE_HELD, {"cause": cause, "reason": reason})
    return cursor.rowcount


async def record_source_error(database: Database, trigger_name: str, message: str | None) -> None:
    """Store why the topic of a trigger cannot be read, or None if it can."""
    await database.execute(
        "insert into trigger_states values (%s, %s) on conflict (name) do update set error = excluded.error",
        [trigger_name, message],
    )
