"""Reads the offset ranges of topics and the committed offsets of consumer groups."""

from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any

from aiokafka import TopicPartition

from reach.kafka.admin import open_admin
from reach.kafka.compat import load_topic_metadata
from reach.kafka.offset_ranges import fetch_offset_ranges
from reach.kafka.topic_reader import build_consumer
from reach.runtime.settings import ConnectionSettings
from reach.runtime.tasks import close_quietly


class OffsetInspector:
    def __init__(self, admin: Any, consumer: Any) -> None:
        self.admin = admin
        self.consumer = consumer

    async def fetch_offset_ranges(self, topics: Iterable[str], since: float | None = None) -> dict[Any, range]:
        """Return the offset range of each non-empty partition of `topics`, from the time `since` if given."""
        names = list(topics)
        described = await self.admin.describe_topics(names) if names else []
        partitions = [
            TopicPartition(topic["topic"], partition["partition"])
            for topic in described
            for partition in topic["partitions"]
        ]
        if not partitions:
            return {}
        # Otherwise aiokafka loads one topic's metadata per retry, and times out after about 100 topics.
        await load_topic_metadata(self.consumer, *names)
        offset_ranges = await fetch_offset_ranges(self.consumer, partitions, since)
        return {partition: offsets for partition, offsets in offset_ranges.items() if offsets}

    async def fetch_committed_offsets(self, group: str) -> dict[Any, int]:
        return {
            partition: committed.offset
            for partition, committed in (await self.admin.list_consumer_group_offsets(group)).items()
        }


def has_reached(committed: Mapping[Any, int], offset_ranges: Mapping[Any, range]) -> bool:
    return all(committed.get(partition, 0) >= offset_range.stop for partition, offset_range in offset_ranges.items())


@asynccontextmanager
async def open_offset_inspector(settings: ConnectionSettings) -> AsyncIterator[OffsetInspector]:
    """Yield an inspector whose consumer has no group. A Kafka error in the block is raised as Unavailable."""
    async with open_admin(settings) as admin:
        consumer = build_consumer(settings, fetch_max_wait_ms=10)  # A long poll would delay the next request.
        try:
            await consumer.start()
            yield OffsetInspector(admin, consumer)
        finally:
            await close_quietly(consumer.stop())
