"""Moves a busy process's results to a topic that the agent's other processes do not read.

Every process reads its agent's shared results topic, so a result that is published there always reaches its waiter. A
process names a shard in an intent only while it is reading that shard. Processes do not coordinate: one that finds
others' results in its shard selects another at random.
"""

import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from reach.kafka.admin import open_admin
from reach.kafka.topic_reader import TopicReader, open_topic_consumer
from reach.protocol.errors import ReachError
from reach.protocol.messages import CREATE_SHARD, RESULT_SHARD
from reach.protocol.topics import MAX_RESULT_SHARDS, build_shard_name
from reach.runtime.settings import ConnectionSettings
from reach.runtime.tasks import BackgroundTasks

# A shard costs a topic, so a process moves only after reading this many avoidable records within WINDOW_S.
MOVE_THRESHOLD = 500
WINDOW_S = 5.0
OPEN_TIMEOUT_S = 10.0
POLL_INTERVAL_S = 0.25
# The delay after a move doubles, so that a process that finds no free shard, or may read none, rarely tries.
MIN_MOVE_DELAY_S = 0.25
MAX_MOVE_DELAY_S = 600.0


@dataclass(slots=True)
class ResultShard:
    """Where a process receives results. With no `name`, that is only the shared topic."""

    name: str | None = None
    reader: TopicReader | None = None
    headers: list[tuple[str, bytes]] = field(default_factory=list)  # For each intent that is to be answered here.
    waiter_count: int = 0  # `reader` stays open until this is 0.


async def _check_readable(settings: ConnectionSettings, topic: str) -> None:
    """Return after one successful fetch. A Kafka user that may describe `topic` may still be forbidden to read it."""
    async with open_topic_consumer(settings, topic) as consumer:
        await consumer.seek_to_end()
        while any(consumer.highwater(partition) is None for partition in consumer.assignment()):
            await consumer.getmany(timeout_ms=50, max_records=1)


class ShardReader:
    def __init__(self, settings: ConnectionSettings, owner: str, on_record: Callable[[Any], bool]) -> None:
        """`owner` is an agent's name or HUB_SHARD_OWNER. `on_record` returns False for another process's record."""
        self.current = ResultShard()
        self._settings = settings
        self._owner = owner
        self._on_record = on_record
        self._readers: set[TopicReader] = set()
        self._tasks = BackgroundTasks()
        self._avoidable_count = 0
        self._window_started_at = 0.0
        self._can_move = True
        self._move_delay_s = MIN_MOVE_DELAY_S
        self._candidate_count = 1  # Grows with each move, so that few processes create few topics.

    async def close(self) -> None:
        self._can_move = False
        await self._tasks.cancel()
        await asyncio.gather(*(reader.stop() for reader in self._readers))

    def count_shared_record(self) -> None:
        """Count a record of the shared topic. The process's own count too, since the other processes read them."""
        if self.current.name is None:
            self._count_avoidable_record()

    def _count_avoidable_record(self) -> None:
        now = time.monotonic()
        if now - self._window_started_at > WINDOW_S:
            self._window_started_at, self._avoidable_count = now, 0
        self._avoidable_count += 1
        if self._avoidable_count >= MOVE_THRESHOLD and self._can_move:
            self._can_move = False
            self._tasks.spawn(self._move_to_new_shard())

    def _select_shard_name(self) -> str:
        names = [build_shard_name(self._owner, index) for index in range(self._candidate_count)]
        return random.choice([name for name in names if name != self.current.name])

    async def _move_to_new_shard(self) -> None:
        previous, name = self.current, self._select_shard_name()
        previous.headers.append((CREATE_SHARD, name.encode()))
        try:
            self.current = await self._open_shard(name)
        except ReachError, TimeoutError:
            pass  # Results still arrive where they did. ACLs that the platform does not manage may forbid shards.
        else:
            self._candidate_count = min(max(self._candidate_count * 2, 4), MAX_RESULT_SHARDS)
            self._tasks.spawn(self._close_when_unused(previous))
        finally:
            previous.headers.pop()
        await asyncio.sleep(self._move_delay_s)
        self._move_delay_s = min(self._move_delay_s * 2, MAX_MOVE_DELAY_S)
        self._avoidable_count, self._can_move = 0, True

    async def _open_shard(self, name: str) -> ResultShard:
        """Wait until a router has created the shard `name`, and start reading it. Raises ReachError or TimeoutError."""
        topic = self._settings.topics.get_results_topic(name)

        def handle_record(record: Any) -> None:
            if not self._on_record(record) and self.current.reader is reader:
                self._count_avoidable_record()

        reader = TopicReader(self._settings, topic, handle_record)
        async with asyncio.timeout(OPEN_TIMEOUT_S):
            # A request for this one topic could make the broker create it, with the wrong configuration.
            async with open_admin(self._settings) as admin:
                while topic not in await admin.list_topics():
                    await asyncio.sleep(POLL_INTERVAL_S)
                await _check_readable(self._settings, topic)
            await reader.start()
        self._readers.add(reader)
        return ResultShard(name, reader, [(RESULT_SHARD, name.encode())])

    async def _close_when_unused(self, shard: ResultShard) -> None:
        if shard.reader:
            while shard.waiter_count:
                await asyncio.sleep(POLL_INTERVAL_S)
            await shard.reader.stop()
            self._readers.remove(shard.reader)
