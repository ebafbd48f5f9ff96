"""Looks up the offsets that partitions hold, and reads bounded ranges of them."""

import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import Any

from aiokafka import TopicPartition

from reach.kafka.fetching import RecordFetcher
from reach.kafka.offsets import ConsumedRecord
from reach.kafka.topic_reader import open_topic_consumer
from reach.protocol.errors import Unavailable
from reach.runtime.settings import ConnectionSettings

FETCH_TIMEOUT_S = 20
MAX_RECORDS_PER_FETCH = 2000


async def fetch_offset_ranges(consumer: Any, partitions: Iterable[Any], since: float | None = None) -> dict[Any, range]:
    """Return the offsets that each of `partitions` holds; with `since`, from that time in seconds since the epoch."""
    # The ends first, so that a record appended between the two requests is never before an empty range's start.
    ends = await consumer.end_offsets(list(partitions))
    if since is None:
        starts = await consumer.beginning_offsets(list(ends))
    else:
        matches = await consumer.offsets_for_times(dict.fromkeys(ends, int(since * 1000)))
        starts = {partition: match.offset for partition, match in matches.items() if match}
    return {partition: range(starts.get(partition, end), end) for partition, end in ends.items()}


async def read_offset_ranges(consumer: Any, offset_ranges: Mapping[Any, range]) -> AsyncIterator[list[Any]]:
    """Yield batches of the records in `offset_ranges`, one partition after another, without the undecodable ones.

    The partitions must be assigned to `consumer`. Raises Unavailable after FETCH_TIMEOUT_S without progress.
    """
    consumer.pause(*consumer.assignment())
    positions: dict[Any, int] = {}
    fetcher = RecordFetcher(consumer, lambda: positions)
    for partition, offset_range in offset_ranges.items():
        positions, progressed_at = {partition: offset_range.start}, time.monotonic()
        consumer.resume(partition)
        consumer.seek(partition, offset_range.start)
        while positions[partition] < offset_range.stop:
            fetched = await fetcher.fetch_records(FETCH_TIMEOUT_S * 1000, MAX_RECORDS_PER_FETCH)
            yield [record for record in fetched.get(partition, ()) if record.offset < offset_range.stop]
            if (position := await consumer.position(partition)) != positions[partition]:
                positions[partition], progressed_at = position, time.monotonic()
            elif time.monotonic() - progressed_at >= FETCH_TIMEOUT_S:
                raise Unavailable(f"Kafka delivered no record of {partition.topic} for {FETCH_TIMEOUT_S} s.")
        consumer.pause(partition)


async def read_last_records(settings: ConnectionSettings, topic: str, record_count: int) -> list[Any]:
    """Return the records at the last `record_count` offsets of each partition of `topic`."""
    async with open_topic_consumer(settings, topic) as consumer:
        offset_ranges = await fetch_offset_ranges(consumer, consumer.assignment())
        last_ranges = {partition: offsets[-record_count:] for partition, offsets in offset_ranges.items()}
        return [record async for batch in read_offset_ranges(consumer, last_ranges) for record in batch]


async def reload_records(settings: ConnectionSettings, records: Sequence[ConsumedRecord]) -> list[ConsumedRecord]:
    """Read the content of unloaded `records`, all of one topic, and return them in order of append time.

    A record that retention has deleted is marked done and omitted.
    """
    missing: defaultdict[Any, dict[int, ConsumedRecord]] = defaultdict(dict)
    for record in records:
        if not record.revoked:
            missing[TopicPartition(record.topic, record.partition)][record.offset] = record
    if not missing:
        return []
    offset_ranges = {partition: range(min(offsets), max(offsets) + 1) for partition, offsets in missing.items()}
    reloaded = []
    async with open_topic_consumer(settings, records[0].topic) as consumer:
        async for batch in read_offset_ranges(consumer, offset_ranges):
            for raw in batch:
                if unloaded := missing[TopicPartition(raw.topic, raw.partition)].pop(raw.offset, None):
                    reloaded.append(unloaded.reload(raw))
    for deleted_records in missing.values():
        for record in deleted_records.values():
            record.mark_done()
    return sorted(reloaded, key=lambda record: record.appended_at)
