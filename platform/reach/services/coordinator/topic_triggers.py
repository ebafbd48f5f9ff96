"""Consumes the topics that triggers name, and copies the events that they accept to `reach.events`."""

import asyncio
import time
from functools import partial

from reach.domain.automation.triggers import StoredTrigger, build_event
from reach.domain.catalog.automations import is_plain_read
from reach.kafka.consumer import ConsumeLoop
from reach.kafka.external_topics import initialize_group
from reach.kafka.offsets import ConsumedRecord
from reach.kafka.publisher import Publisher
from reach.protocol.errors import InvalidInput, ReachError, Unavailable
from reach.protocol.messages import MessageSigner
from reach.runtime.retry import retry_until_success
from reach.runtime.tasks import BackgroundTasks
from reach.settings import Settings
from reach.storage.automation.events import record_source_error, sign_event_record
from reach.storage.catalog.follower import CatalogFollower
from reach.storage.database import Database

INITIALIZE_TIMEOUT_S = 30


class TopicTriggers:
    """Each trigger has its own consumer group, so a missing or forbidden topic delays no other."""

    def __init__(
        self,
        settings: Settings,
        signer: MessageSigner,
        publisher: Publisher,
        follower: CatalogFollower,
        database: Database,
    ) -> None:
        self._settings = settings
        self._signer = signer
        self._publisher = publisher
        self._follower = follower
        self._database = database
        self._tasks = BackgroundTasks()
        self._consumers: dict[str, asyncio.Task[None]] = {}  # By group id.

    def _get_group_id(self, trigger: StoredTrigger) -> str:
        # With the time, a trigger that is added again does not resume from the offsets of the removed one.
        return self._settings.topics.get_group_id(f"trigger.{trigger.name}.{int(trigger.since * 1000)}")

    async def sync_consumers(self) -> None:
        """Start and stop consumers to match the catalog."""
        triggers = self._follower.catalog.get_policy_items(StoredTrigger).values()
        expected = {self._get_group_id(trigger): trigger for trigger in triggers if trigger.source.topic}
        for group, task in list(self._consumers.items()):
            if group not in expected or task.done():
                self._consumers.pop(group).cancel()
        for group in expected.keys() - self._consumers.keys():
            self._consumers[group] = self._tasks.spawn(self._consume_topic(group, expected[group]))

    async def stop(self) -> None:
        await self._tasks.cancel()

    async def _initialize_group(self, group: str, trigger: StoredTrigger) -> None:
        try:
            async with asyncio.timeout(INITIALIZE_TIMEOUT_S):
                await initialize_group(self._settings, group, str(trigger.source.topic), trigger.since)
        except ReachError as error:
            await record_source_error(self._database, trigger.name, error.message)
            raise
        await record_source_error(self._database, trigger.name, None)

    async def _consume_topic(self, group: str, trigger: StoredTrigger) -> None:
        topic, initialize = str(trigger.source.topic), partial(self._initialize_group, group, trigger)
        await retry_until_success(f"read {topic} for {trigger.cause}", initialize, ReachError, TimeoutError)
        loop: ConsumeLoop = ConsumeLoop(
            self._settings,
            self._publisher,
            group,
            lambda records: self._handle_batch(loop, trigger.name, records),
            topics=[topic],
            max_records=100,
        )
        loop.start()
        try:
            # Returning makes `sync_consumers` start again, which reports a deleted topic or a withdrawn ACL.
            while loop.is_making_progress:
                await asyncio.sleep(5)
        finally:
            await loop.stop(drain_s=1)

    async def _handle_batch(self, loop: ConsumeLoop, name: str, records: list[ConsumedRecord]) -> None:
        await retry_until_success("read the catalog", self._follower.catch_up, Unavailable)
        catalog = self._follower.catalog
        trigger = catalog.get_policy_items(StoredTrigger).get(name)
        if trigger is None or self._get_group_id(trigger) != loop.group:
            return  # This consumer is about to stop.
        is_read = is_plain_read(catalog, trigger)
        for record in records:
            # The timestamp tells apart the records of a topic that was deleted and created again.
            default_id = f"{record.partition}-{record.offset}-{round(record.appended_at * 1000)}"
            headers = {header: value.decode("latin-1") for header, value in record.headers.items() if value}
            # By the record's time, so that a backlog is not taken for a loop.
            received_at = min(record.appended_at, time.time()) if record.appended_at > 0 else time.time()
            try:
                event = record.value and build_event(
                    trigger, record.value, default_id, headers, received_at, is_read=is_read
                )
            except InvalidInput as error:
                loop.publish_dead_letter(record, "bad_event", f"Trigger {name}: {error.message}")
            else:
                loop.publish_and_acknowledge(record, [sign_event_record(self._signer, event)] if event else [])
