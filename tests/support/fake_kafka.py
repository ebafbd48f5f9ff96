"""An in-memory consumer for driving Reach's poll loops through failures that a real broker cannot be made to time.

It follows aiokafka's behaviour where the loops depend on it; tests/integration/kafka runs them against a real broker.
"""

import asyncio
from collections import deque
from types import SimpleNamespace

from aiokafka import TopicPartition
from aiokafka.errors import CorruptRecordException

TOPIC = "orders"
PARTITIONS = [TopicPartition(TOPIC, number) for number in range(2)]
UNDECODABLE = object()


async def wait_until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0)


class FakeCluster:
    """The state that outlives a consumer: each partition's values, and the group's committed offsets."""

    def __init__(self, *logs):
        self.logs = {partition: list(values) for partition, values in zip(PARTITIONS, logs, strict=False)}
        self.committed = {}
        self.poll_errors = deque()
        self.commit_errors = deque()
        self.consumers = []

    def create_consumer(self, *_, **__):
        self.consumers.append(FakeConsumer(self))
        return self.consumers[-1]

    def get_end_offsets(self):
        return {partition: len(values) for partition, values in self.logs.items() if values}


class FakeConsumer:
    def __init__(self, cluster):
        self.cluster = cluster
        self.positions = {}
        self.paused = set()
        self.poll_count = 0

    async def start(self):
        pass

    async def stop(self):
        self.positions = {}

    def partitions_for_topic(self, topic):
        return {partition.partition for partition in self.cluster.logs}

    def assign(self, partitions):
        self.positions = {partition: self.cluster.committed.get(partition, 0) for partition in partitions}

    def assignment(self):
        return set(self.positions)

    def pause(self, *partitions):
        self.paused.update(partitions)

    def resume(self, *partitions):
        self.paused.difference_update(partitions)

    def seek(self, partition, offset):
        self.positions[partition] = offset

    async def seek_to_beginning(self, *partitions):
        self.positions |= dict.fromkeys(partitions, 0)

    async def seek_to_end(self, *partitions):
        self.positions |= await self.end_offsets(partitions)

    async def position(self, partition):
        return self.positions[partition]

    async def beginning_offsets(self, partitions):
        return dict.fromkeys(partitions, 0)

    async def end_offsets(self, partitions):
        return {partition: self.highwater(partition) for partition in partitions}

    def highwater(self, partition):
        return len(self.cluster.logs[partition])

    def last_poll_timestamp(self, partition):
        return None

    async def committed(self, partition):
        return self.cluster.committed.get(partition)

    async def commit(self, offsets):
        if self.cluster.commit_errors:
            raise self.cluster.commit_errors.popleft()
        self.cluster.committed |= offsets

    async def getmany(self, *partitions, timeout_ms=0, max_records=None):
        """As in aiokafka, a decoding error discards the records drawn so far, and leaves their positions advanced."""
        await asyncio.sleep(0)
        self.poll_count += 1
        if self.cluster.poll_errors:
            raise self.cluster.poll_errors.popleft()
        fetched, record_count = {}, 0
        for partition in sorted(set(partitions or self.positions) - self.paused):
            for value in self.cluster.logs[partition][self.positions[partition] :]:
                if record_count == max_records:
                    break
                if value is UNDECODABLE:
                    raise CorruptRecordException("bad checksum")
                fields = {"offset": self.positions[partition], "value": value, "headers": (), "timestamp": 0}
                fetched.setdefault(partition, []).append(SimpleNamespace(**partition._asdict(), **fields))
                self.positions[partition] += 1
                record_count += 1
        return fetched
