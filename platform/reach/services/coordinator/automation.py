"""Runs schedules and triggers in the coordinator. Both store firings, whose intents one task publishes."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import structlog

from reach.domain.automation.loop_guard import PAUSED, GuardedFiring
from reach.domain.catalog.automations import is_plain_read
from reach.kafka.consumer import ConsumeLoop
from reach.kafka.offsets import ConsumedRecord
from reach.kafka.publisher import Publisher
from reach.protocol.errors import Unavailable
from reach.protocol.messages import SIGNATURE, MessageSigner
from reach.runtime.retry import retry_until_success
from reach.runtime.tasks import BackgroundTasks, run_periodically, wait_for_event
from reach.services.coordinator.topic_triggers import TopicTriggers
from reach.settings import Settings
from reach.storage.automation.events import admit_events
from reach.storage.automation.firings import publish_pending_intents, purge_firings
from reach.storage.automation.schedules import Scheduler
from reach.storage.catalog.follower import CatalogFollower
from reach.storage.database import Database

log = structlog.get_logger()
POLL_INTERVAL_S = 1.0
PURGE_INTERVAL_S = 600.0


class AutomationRunner:
    def __init__(
        self,
        settings: Settings,
        signer: MessageSigner,
        publisher: Publisher,
        follower: CatalogFollower,
        database: Database,
    ) -> None:
        self._signer = signer
        self._publisher = publisher
        self._follower = follower
        self._database = database
        self._scheduler = Scheduler(database, partial(is_plain_read, follower.catalog))
        self._has_pending = asyncio.Event()
        topics = settings.topics
        self.loop = ConsumeLoop(
            settings, publisher, topics.get_group_id("events"), self._handle_events, topics=[topics.events]
        )

    async def fire_schedules(self) -> None:
        """Decide ticks as they become due. Runs until an error occurs."""
        while True:
            self._follower.check_readable()  # It may be a schedule that this version would misread.
            work_at = await self._scheduler.run_pass()
            if work_at == 0:
                self._has_pending.set()
            else:
                await asyncio.sleep(min(work_at - time.time(), POLL_INTERVAL_S) if work_at else POLL_INTERVAL_S)

    async def publish_intents(self) -> None:
        """Publish the intents that this process stores, and poll for those that others left. Runs until an error."""
        while True:
            self._has_pending.clear()
            await publish_pending_intents(self._database, self._signer, self._publisher)
            await wait_for_event(self._has_pending, POLL_INTERVAL_S)

    async def _handle_events(self, records: list[ConsumedRecord]) -> None:
        authentic_records = []
        for record in records:
            if self._signer.keyring.is_signed_by_platform(record.topic, record.value, record.headers.get(SIGNATURE)):
                authentic_records.append(record)
            else:
                self.loop.publish_dead_letter(record, "bad_signature", "The record is not signed by the platform.")
        events = [GuardedFiring.from_json(record.value) for record in authentic_records]
        firings = await retry_until_success("store events", partial(admit_events, self._database, events), Unavailable)
        for record in authentic_records:
            record.mark_done()  # After the commit, so a crash causes a redelivery and never a loss.
        self._has_pending.set()
        held = Counter((firing.cause, firing.reason) for firing in firings if firing.reason not in (None, PAUSED))
        for (cause, reason), count in held.items():
            log.warning("holding events as a possible loop", cause=cause, limit=reason, event_count=count)


@asynccontextmanager
async def run_automations(
    settings: Settings, signer: MessageSigner, publisher: Publisher, follower: CatalogFollower, database: Database
) -> AsyncIterator[ConsumeLoop]:
    """Run schedules and triggers until the context exits. Yields the consumer of `reach.events`, for health checks."""
    runner, tasks = AutomationRunner(settings, signer, publisher, follower, database), BackgroundTasks()
    topic_triggers = TopicTriggers(settings, signer, publisher, follower, database)
    purge = partial(purge_firings, database, settings.retention.ledger)
    runner.loop.start()
    tasks.spawn(run_periodically(POLL_INTERVAL_S, "fire schedules", runner.fire_schedules))
    tasks.spawn(run_periodically(POLL_INTERVAL_S, "publish the intents of firings", runner.publish_intents))
    tasks.spawn(run_periodically(0.5, "consume the topics of triggers", topic_triggers.sync_consumers))
    tasks.spawn(run_periodically(PURGE_INTERVAL_S, "purge firings", purge))
    try:
        yield runner.loop
    finally:
        await tasks.cancel()
        await asyncio.gather(topic_triggers.stop(), runner.loop.stop(drain_s=1))
