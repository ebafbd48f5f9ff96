"""The per-agent buffers, with a list in place of a Kafka partition."""

import asyncio
from collections import defaultdict, deque
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reach.kafka.offsets import ConsumedRecord, PartitionProgress
from reach_connector.runtime import backpressure
from reach_connector.runtime.backpressure import (
    BYTES_PER_CALL,
    MAX_BUFFERED_CALLS,
    MAX_BUFFERED_CALLS_WHEN_FULL,
    AgentBuffers,
)
from reach_connector.runtime.limits import FairSemaphore


class SimulatedWorker:
    """Admits or defers each record as the worker does, and tracks each agent's calls by offset."""

    def __init__(self, slot_count=1):
        slots = FairSemaphore()
        slots.resize(slot_count)
        self.buffers = AgentBuffers(slots, self.reload_records, self.start_calls)
        self.partition, self.progress = [], PartitionProgress()
        self.received, self.started, self.running = defaultdict(list), defaultdict(list), defaultdict(deque)
        self.reload_sizes, self.reload_errors = [], []

    def receive_records(self, agent, count, size=1):
        for _ in range(count):
            offset = len(self.partition)
            fields = {"topic": "invocations", "partition": 0, "timestamp": 0, "headers": [("agent", agent)]}
            self.partition.append(SimpleNamespace(offset=offset, value=bytes(size), **fields))
            self.received[agent].append(offset)
            record = ConsumedRecord(self.partition[offset], self.progress)
            if self.buffers.has_capacity(agent):
                self.start_calls([record])
            else:
                self.buffers.defer_record(agent, record)

    async def reload_records(self, records):
        self.reload_sizes.append(len(records))
        await asyncio.sleep(0)
        if self.reload_errors:
            raise self.reload_errors.pop()
        return [record.reload(self.partition[record.offset]) for record in records if not record.revoked]

    def start_calls(self, records):
        for record in records:
            agent = record.headers["agent"]
            self.started[agent].append(record.offset)
            self.running[agent].append((record, self.buffers.admit_record(agent, record)))

    async def finish_calls(self, agent, count, loop_iterations=10):
        """Finish up to `count` calls of `agent`, and run the event loop for `loop_iterations`."""
        for _ in range(min(count, len(self.running[agent]))):
            record, release_weight = self.running[agent].popleft()
            record.mark_done()
            release_weight()
        for _ in range(loop_iterations):
            await asyncio.sleep(0)


@pytest.mark.parametrize(
    ("slot_count", "record_size", "expected_count"),
    [
        (1, 1, MAX_BUFFERED_CALLS),
        (1, BYTES_PER_CALL - 1, MAX_BUFFERED_CALLS),
        (1, BYTES_PER_CALL, MAX_BUFFERED_CALLS // 2),
        (300, 1, 600),
    ],
)
def test_capacity_depends_on_the_slot_count_and_the_record_size(slot_count, record_size, expected_count):
    worker = SimulatedWorker(slot_count)
    worker.receive_records("flood", 700, record_size)
    assert len(worker.started["flood"]) == expected_count
    assert worker.progress.unfinished_bytes == expected_count * record_size  # Deferred records hold no memory.
    assert len(worker.progress.unfinished) == 700  # They cannot be committed either.


def test_every_agent_gets_some_capacity_however_many_others_flood():
    worker = SimulatedWorker()
    for agent in "abcd":
        worker.receive_records(agent, MAX_BUFFERED_CALLS + 1)
    counts = [len(worker.started[agent]) for agent in "abcd"]
    assert counts == [MAX_BUFFERED_CALLS] * 2 + [MAX_BUFFERED_CALLS_WHEN_FULL] * 2


async def test_buffer_is_refilled_in_one_read_when_it_is_half_empty():
    worker, half = SimulatedWorker(), MAX_BUFFERED_CALLS // 2
    worker.receive_records("flood", 2 * MAX_BUFFERED_CALLS)
    await worker.finish_calls("flood", half - 1)
    worker.receive_records("flood", 1)
    assert (worker.reload_sizes, len(worker.started["flood"])) == ([], MAX_BUFFERED_CALLS)
    await worker.finish_calls("flood", 1)
    assert (worker.reload_sizes, worker.started["flood"]) == ([half], list(range(MAX_BUFFERED_CALLS + half)))


async def test_records_of_a_revoked_partition_are_dropped_in_one_read():
    worker = SimulatedWorker()
    worker.receive_records("flood", 4 * MAX_BUFFERED_CALLS)
    worker.progress.revoked = True
    await worker.finish_calls("flood", MAX_BUFFERED_CALLS)
    assert (worker.reload_sizes, len(worker.running["flood"])) == ([3 * MAX_BUFFERED_CALLS], 0)
    assert worker.buffers.has_capacity("flood")


async def test_failed_reload_is_retried():
    worker = SimulatedWorker()
    worker.reload_errors.append(ConnectionError())
    worker.receive_records("flood", MAX_BUFFERED_CALLS + 3)
    await worker.finish_calls("flood", MAX_BUFFERED_CALLS)
    async with asyncio.timeout(10):
        while not worker.running["flood"]:
            await asyncio.sleep(0.01)
    assert (worker.reload_sizes, worker.started) == ([3, 3], worker.received)


async def test_closed_buffers_start_no_deferred_record():
    worker = SimulatedWorker()
    worker.receive_records("flood", MAX_BUFFERED_CALLS + 3)
    await worker.buffers.close()
    await worker.finish_calls("flood", MAX_BUFFERED_CALLS)
    assert (worker.reload_sizes, worker.progress.safe_offset) == ([], MAX_BUFFERED_CALLS)


# An agent, the count and weight of its new records, its finished call count, and the loop iterations that follow.
STEPS = st.tuples(st.sampled_from("abc"), st.integers(0, 12), st.integers(1, 3), st.integers(0, 8), st.integers(0, 3))


@settings(max_examples=60)
@given(st.lists(STEPS, min_size=3, max_size=15))
def test_every_record_starts_once_and_in_order_within_the_capacity(steps):
    worker, capacity = SimulatedWorker(), 6

    async def run_steps():
        for agent, received_count, weight, finished_count, loop_iterations in steps:
            worker.receive_records(agent, received_count, (weight - 1) * BYTES_PER_CALL + 1)
            await worker.finish_calls(agent, finished_count, loop_iterations)
            for calls in worker.running.values():
                # Only the last admitted record may exceed the capacity.
                assert sum(backpressure.get_record_weight(record) for record, _ in list(calls)[:-1]) < capacity
        for _ in worker.partition:
            for agent in "abc" if worker.progress.unfinished else "":
                await worker.finish_calls(agent, capacity)

    with patch.multiple(backpressure, MAX_BUFFERED_CALLS=capacity, MAX_BUFFERED_CALLS_WHEN_FULL=2):
        asyncio.run(run_steps())
    assert [worker.started[agent] for agent in "abc"] == [worker.received[agent] for agent in "abc"]
    assert not worker.progress.unfinished and all(map(worker.buffers.has_capacity, "abc"))
