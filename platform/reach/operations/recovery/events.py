"""Restores the events that triggers received since the backup, from `reach.events`."""

from reach.domain.automation.loop_guard import GuardedFiring
from reach.kafka.offset_ranges import fetch_offset_ranges, read_offset_ranges
from reach.kafka.topic_reader import open_topic_consumer
from reach.protocol.messages import SIGNATURE
from reach.settings import Settings
from reach.storage.automation.events import admit_events
from reach.storage.database import Database


async def restore_events(settings: Settings, database: Database) -> None:
    """Admit each event that PostgreSQL lacks. Its intent is sent again, and the rebuilt ledger recognizes it."""
    keyring, topic = settings.build_signer().keyring, settings.topics.events
    async with open_topic_consumer(settings, topic) as consumer:
        async for records in read_offset_ranges(consumer, await fetch_offset_ranges(consumer, consumer.assignment())):
            events = [
                GuardedFiring.from_json(record.value)
                for record in records
                if keyring.is_signed_by_platform(topic, record.value or b"", dict(record.headers).get(SIGNATURE))
            ]
            await admit_events(database, events)
