"""The recorder's consumer and start-up."""

import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial

from reach.domain.history.events import REQUEST_KINDS, HistoryEvent, InvalidRecordError, parse_event
from reach.kafka.consumer import ConsumeLoop
from reach.kafka.offsets import ConsumedRecord
from reach.kafka.publisher import Publisher
from reach.protocol.errors import Unavailable
from reach.runtime.process import HealthChecks
from reach.runtime.retry import retry_until_success
from reach.runtime.tasks import BackgroundTasks, run_periodically
from reach.services.recorder.timeout_monitor import TimeoutMonitor
from reach.settings import Settings
from reach.storage.database import Database
from reach.storage.history.metrics import EVENT_COUNTER
from reach.storage.history.retention import purge_history
from reach.storage.history.store import store_events

BATCH_SIZE = 5000
LINGER_S = 0.1
# A batch has a fixed cost, so a busy recorder fetches less often. Twice this delay must stay well under the second
# for which a lookup waits for the history.
BUSY_LINGER_S = 0.3
BUSY_RECORD_COUNT = 20
PURGE_INTERVAL_S = 600.0


class Recorder:
    def __init__(self, settings: Settings, database: Database, publisher: Publisher) -> None:
        self._database = database
        self._signer = settings.build_signer()
        self._deferred_events: dict[ConsumedRecord, HistoryEvent] = {}
        self.loop = ConsumeLoop(
            settings,
            publisher,
            settings.topics.get_group_id("recorder"),
            self._handle_batch,
            pattern=settings.topics.recorded_pattern,
            max_records=BATCH_SIZE,
            get_linger_s=lambda record_count: BUSY_LINGER_S if record_count >= BUSY_RECORD_COUNT else LINGER_S,
        )

    async def _handle_batch(self, records: list[ConsumedRecord]) -> None:
        earlier_events, self._deferred_events = self._deferred_events, {}
        events: dict[ConsumedRecord, HistoryEvent] = {}
        for record in records:
            try:
                events[record] = earlier_events.get(record) or parse_event(record, self._signer)
            except InvalidRecordError as error:
                self.loop.publish_dead_letter(record, error.code, error.message)
        # A request waits one batch for its result, so that most calls are written once, not twice.
        unanswered = _find_unanswered_requests(events) if len(records) >= BUSY_RECORD_COUNT else []
        deferred_events = {record: events.pop(record) for record in unanswered if record not in earlier_events}
        if events:
            store = partial(store_events, self._database, events.values())
            EVENT_COUNTER.inc(await retry_until_success("record events", store, Unavailable))
        for record in events:
            record.mark_done()
        self._deferred_events = deferred_events
        for record in deferred_events:
            self.loop.defer_record(record)


def _find_unanswered_requests(events: Mapping[ConsumedRecord, HistoryEvent]) -> list[ConsumedRecord]:
    answered_ids = {event.reach_id for event in events.values() if event.kind not in REQUEST_KINDS}
    return [record for record, event in events.items() if event.reach_id not in answered_ids]


@asynccontextmanager
async def run_recorder(settings: Settings) -> AsyncIterator[HealthChecks]:
    """Run the recorder's consumer, timeout monitor and purge until the context exits."""
    async with Database(settings.get_required("postgres"), pool_size=3) as database:
        publisher, tasks = Publisher(settings), BackgroundTasks()
        loop = Recorder(settings, database, publisher).loop
        monitor = TimeoutMonitor(settings, database, publisher)

        async def purge_expired() -> None:
            await purge_history(database, time.time() - settings.retention.history)

        loop.start()
        tasks.spawn(run_periodically(0.5, "time out calls", monitor.monitor_timeouts))
        purge_interval_s = min(PURGE_INTERVAL_S, settings.retention.history)
        tasks.spawn(run_periodically(purge_interval_s, "purge the history", purge_expired))
        try:
            yield HealthChecks(
                lambda: loop.joined.is_set() and not database.is_stalled, lambda: loop.is_making_progress
            )
        finally:
            await tasks.cancel()
            await loop.stop(drain_s=0.5)
            await publisher.close()
