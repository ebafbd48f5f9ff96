"""`reach recover`: restores the catalog, the ledger and the history in one pass over Kafka. It is idempotent."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from itertools import batched

from reach.domain.history.events import HistoryEvent
from reach.domain.history.filters import Filters
from reach.domain.ledger.events import EntryEvent
from reach.kafka.admin import list_group_members
from reach.operations.recovery import catalog
from reach.operations.recovery.budgets import restore_charges
from reach.operations.recovery.events import restore_events
from reach.operations.recovery.ledger import EntryHistory, LedgerRebuilder, build_histories, list_write_events
from reach.operations.replay.rebuild import rebuild_history
from reach.operations.replay.sources import ProgressCallback, iter_past_calls
from reach.protocol.errors import Conflict
from reach.settings import Settings
from reach.storage.audit import write_audit_record
from reach.storage.data_loss import watermark
from reach.storage.database import BULK_TIMEOUT_S, Database
from reach.storage.ledger.ledger import Ledger
from reach.storage.ledger.unit_of_work import LedgerUnitOfWork
from reach.storage.process_context import open_process_context

BATCH_SIZE = 100
HUB_HEARTBEAT_TIMEOUT_S = 3.0
SELECT_HEARTBEAT_AGE = "select extract(epoch from now() - seen_at)::float8 as age_s from hub_pulse"


@dataclass
class RecoverySummary:
    catalog_items: int
    outcomes: int
    unknown: int
    admitted: int
    events: int
    backup_age_s: float


async def recover_database(settings: Settings, report_progress: ProgressCallback) -> RecoverySummary:
    """Roll PostgreSQL forward. Raise Conflict if a hub or coordinator is running, or the secret is wrong."""
    async with Database(settings.get_required("postgres"), pool_size=2, timeout_s=BULK_TIMEOUT_S) as database:
        coordinators = await list_group_members(settings, settings.topics.get_group_id("coordinator"))
        if coordinators or (heartbeat_age_s := await _measure_heartbeat_age_s(database)) < HUB_HEARTBEAT_TIMEOUT_S:
            raise Conflict("A hub or a coordinator is running. Stop them all, wait ten seconds, and try again.")
        purged_before = time.time() - heartbeat_age_s - settings.retention.ledger
        records, unverified_count = await catalog.read_published_catalog(settings)
        if unverified_count and not records:
            raise Conflict("REACH_SECRET is not the secret that signed the catalog records in Kafka.")
        items = await catalog.roll_catalog_forward(records, database)
        counts = Counter[str]()
        async with (
            open_process_context(settings) as context,
            aclosing(iter_past_calls(settings, None, Filters(), report_progress)) as calls,
        ):
            ledger = Ledger(
                settings, database, context.signer, context.follower, context.publisher, context.rate_limiter
            )
            history = await rebuild_history(_rebuild_ledger(calls, ledger, counts, purged_before), database)
        await restore_events(settings, database)
        summary = RecoverySummary(
            items, counts["outcomes"], counts["unknown"], counts["admitted"], history["restored"], heartbeat_age_s
        )
        published_watermark = await watermark.read_from_kafka(settings)
        async with database.transaction() as connection:
            # Last, because it unblocks hubs and coordinators.
            await connection.execute(watermark.CATCH_UP, [published_watermark])
            await write_audit_record(connection, "admin:admin", "recover", "ledger", summary)
        return summary


async def _measure_heartbeat_age_s(database: Database) -> float:
    """Return the age of the last hub heartbeat, after waiting long enough for a running hub to send another.

    In a restored database, that is the age of the backup.
    """

    async def read_age_s() -> float:
        return float((await database.fetch_rows(SELECT_HEARTBEAT_AGE))[0]["age_s"])

    await asyncio.sleep(min(max(HUB_HEARTBEAT_TIMEOUT_S + 0.1 - await read_age_s(), 0), HUB_HEARTBEAT_TIMEOUT_S))
    return await read_age_s()


async def rebuild_calls(ledger: Ledger, calls: list[dict[str, EntryHistory]], purged_before: float) -> Counter[str]:
    """Rebuild the entries and budget charges of `calls` in one transaction, and return the counts of the changes."""

    async def rebuild_batch(unit: LedgerUnitOfWork) -> Counter[str]:
        counts = Counter[str]()
        for histories in calls:
            stored = {reach_id: await unit.transaction.get(reach_id) for reach_id in histories}
            await LedgerRebuilder(unit, counts).rebuild_call(histories)
            for reach_id, history in histories.items():
                if entry := unit.transaction.changed.get(reach_id):
                    await restore_charges(unit, stored[reach_id], entry, history.finals, purged_before)
        return counts

    return await ledger.run_transaction(rebuild_batch, [reach_id for histories in calls for reach_id in histories])


async def _rebuild_ledger(
    calls: AsyncIterator[list[HistoryEvent]], ledger: Ledger, counts: Counter[str], purged_before: float
) -> AsyncIterator[list[HistoryEvent]]:
    """Yield each of `calls` unchanged, and rebuild their ledger entries in batches."""
    batch: list[dict[str, EntryHistory]] = []
    write_events: list[tuple[str, EntryEvent]] = []

    async def flush_batch() -> None:
        counts.update(await rebuild_calls(ledger, batch, purged_before))
        batch.clear()

    async for events in calls:
        if histories := build_histories(events):
            batch.append(histories)
            write_events += list_write_events(histories)
        if len(batch) >= BATCH_SIZE:
            await flush_batch()
        yield events
    await flush_batch()
    for marks in batched(write_events, BATCH_SIZE, strict=False):
        await ledger.run_transaction(partial(_mark_writes, marks), [reach_id for reach_id, _ in marks])


async def _mark_writes(marks: Sequence[tuple[str, EntryEvent]], unit: LedgerUnitOfWork) -> None:
    for reach_id, event in marks:
        if entry := await unit.transaction.get(reach_id):
            await unit.apply_event(entry, event)
