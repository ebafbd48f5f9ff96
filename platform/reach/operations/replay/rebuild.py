"""Restores traces and statistics. It only adds missing events, so it is safe while recorders run."""

from collections.abc import AsyncIterable

from reach.domain.history.events import HistoryEvent
from reach.storage.database import Database
from reach.storage.history.store import store_events

BATCH_EVENTS = 2000
BATCH_BYTES = 16 * 1024 * 1024


async def rebuild_history(calls: AsyncIterable[list[HistoryEvent]], database: Database) -> dict[str, int]:
    counts = {"events": 0, "restored": 0}

    async def store_batch(batch: list[HistoryEvent]) -> None:
        counts["restored"] += await store_events(database, batch, live=False)
        counts["events"] += len(batch)

    batch: list[HistoryEvent] = []
    batch_bytes = 0
    async for events in calls:
        batch += events
        batch_bytes += sum(len(event.body) for event in events)
        if len(batch) >= BATCH_EVENTS or batch_bytes >= BATCH_BYTES:
            await store_batch(batch)
            batch, batch_bytes = [], 0
    await store_batch(batch)
    return counts
