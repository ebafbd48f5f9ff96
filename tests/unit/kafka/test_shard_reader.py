"""When a process moves to another result shard. tests/integration/kafka opens real ones."""

import asyncio

import pytest

from reach.kafka import shard_reader
from reach.kafka.shard_reader import MOVE_THRESHOLD, ResultShard, ShardReader
from reach.protocol.errors import Unavailable
from reach.protocol.messages import CREATE_SHARD
from support.fake_kafka import wait_until


class FakeReader:
    is_stopped = False

    async def stop(self):
        self.is_stopped = True


@pytest.fixture
async def shards(monkeypatch):
    """A reader whose attempts to open a shard end with the items that a test puts into its `outcomes`."""
    monkeypatch.setattr(shard_reader, "POLL_INTERVAL_S", 0)
    monkeypatch.setattr(shard_reader, "MIN_MOVE_DELAY_S", 0)
    monkeypatch.setattr(shard_reader, "WINDOW_S", 600)
    shards = ShardReader(None, "bot", None)
    shards.outcomes = asyncio.Queue()

    async def open_shard(name):
        if error := await shards.outcomes.get():
            raise error
        shards._readers.add(reader := FakeReader())
        return ResultShard(name, reader)

    shards._open_shard = open_shard
    yield shards
    await shards.close()


async def repeat_and_yield(function, count):
    for _ in range(count):
        function()
    await asyncio.sleep(0)


@pytest.mark.parametrize("error", [Unavailable("Forbidden."), TimeoutError()])
async def test_a_process_that_cannot_open_a_shard_names_none(shards, error):
    await repeat_and_yield(shards.count_shared_record, MOVE_THRESHOLD - 1)
    assert shards.current.headers == []
    await repeat_and_yield(shards.count_shared_record, 1)
    assert shards.current.headers == [(CREATE_SHARD, b"bot.shard-0")]
    shards.outcomes.put_nowait(error)
    await wait_until(lambda: shards._can_move)
    assert shards.current == ResultShard()


async def test_a_shard_that_was_left_is_read_until_its_last_waiter_ends(shards):
    for _ in range(2):
        shards.outcomes.put_nowait(None)
    await repeat_and_yield(shards.count_shared_record, MOVE_THRESHOLD)
    await wait_until(lambda: shards._can_move)
    first = shards.current
    first.waiter_count = 1
    await repeat_and_yield(shards._count_avoidable_record, MOVE_THRESHOLD)
    await wait_until(lambda: shards._can_move)
    assert shards.current.name not in (None, first.name)
    assert not first.reader.is_stopped
    first.waiter_count = 0
    await wait_until(lambda: first.reader.is_stopped)
