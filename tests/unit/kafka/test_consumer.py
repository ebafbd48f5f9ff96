"""The consume loop's delivery guarantees, against an in-memory consumer and publisher."""

import asyncio
import base64
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from aiokafka.errors import CommitFailedError, KafkaConnectionError
from hypothesis import given, settings
from hypothesis import strategies as st

from reach.kafka import consumer as consumer_module
from reach.kafka import fetching
from reach.kafka.consumer import ConsumeLoop
from reach.kafka.publisher import Undeliverable
from reach.protocol.call import DeadLetter
from reach.protocol.messages import Message
from reach.runtime.settings import ConnectionSettings
from support.fake_kafka import PARTITIONS, TOPIC, UNDECODABLE, FakeCluster, wait_until

SETTINGS = ConnectionSettings.model_construct()
FIRST, SECOND = PARTITIONS
REJECTION = Undeliverable("Kafka rejects it.")


class FakeBroker:
    """FastStream's part: it creates the consumer, and reports the assignment to the listener."""

    def __init__(self, cluster):
        self.consumer = cluster.create_consumer()

    def subscriber(self, *_, listener, **__):
        self.listener = listener
        return self

    async def start(self):
        self.consumer.assign(self.consumer.cluster.logs)
        await self.listener.on_partitions_assigned(self.consumer.assignment())

    async def stop(self):
        await self.consumer.stop()


class Harness:
    """Collects what the loop delivers and publishes. Nothing is finished or acknowledged until the test says so."""

    def __init__(self, cluster, handle_batch, **options):
        self.cluster, self.records, self.published = cluster, [], []
        publisher = SimpleNamespace(enqueue_message=lambda message, ack: self.published.append((message, ack)))

        async def collect_records(records):
            self.records += records
            handle_batch(records)

        self.loop = ConsumeLoop(SETTINGS, publisher, "group", collect_records, topics=[TOPIC], **options)

    def list_dead_letters(self):
        messages = [message for message, _ in self.published if message.topic == SETTINGS.topics.dead_letters]
        return [DeadLetter.model_validate_json(message.value) for message in messages]

    async def wait_for_records(self, record_count):
        await wait_until(lambda: len(self.records) >= record_count)

    async def wait_for_commit(self):
        """Return the committed offsets, after enough turns of the event loop for a poll and a commit."""
        for _ in range(6):
            await asyncio.sleep(0)
        return self.cluster.committed

    async def rebalance(self, partitions):
        consumer = self.cluster.consumers[-1]
        await self.loop.on_partitions_revoked(consumer.assignment())
        consumer.assign(partitions)
        await self.loop.on_partitions_assigned(set(partitions))


@asynccontextmanager
async def run_loop(cluster, handle_batch=lambda _: None, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(consumer_module, "build_faststream_broker", lambda *_: FakeBroker(cluster))
        for name in ("set_fetch_wait", "close_fetch_connections"):
            patch.setattr(consumer_module, name, lambda *_: None)
        for name in ("COMMIT_INTERVAL_S", "RECONNECT_DELAY_S", "DEAD_LETTER_RETRY_S"):
            patch.setattr(consumer_module, name, 0)
        patch.setattr(fetching, "ISOLATION_POLL_INTERVAL_S", 0)
        harness = Harness(cluster, handle_batch, **options)
        harness.loop.start()
        try:
            yield harness
        finally:
            await harness.loop.stop(drain_s=0)


def mark_all_done(records):
    for record in records:
        record.mark_done()


def list_locations(records):
    return sorted((record.partition, record.offset) for record in records)


@settings(max_examples=25)
@given(st.permutations(range(8)), st.integers(1, 8))
async def test_a_commit_stops_at_the_first_unfinished_record_of_each_partition(finish_order, max_records):
    async with run_loop(FakeCluster([b"a"] * 5, [b"b"] * 3), max_records=max_records) as harness:
        await harness.wait_for_records(8)
        unfinished = set(list_locations(harness.records))
        for record in (harness.records[index] for index in finish_order):
            record.mark_done()
            unfinished.remove((record.partition, record.offset))
            assert await harness.wait_for_commit() == {
                partition: min((offset for number, offset in unfinished if number == partition.partition), default=end)
                for partition, end in harness.cluster.get_end_offsets().items()
            }


ACTIONS = st.integers(0, 30) | st.sampled_from(["poll error", "commit error", (FIRST,), (SECOND,), (FIRST, SECOND)])


@settings(max_examples=40)
@given(st.lists(ACTIONS, max_size=15))
async def test_no_sequence_of_failures_commits_past_an_unfinished_record(actions):
    cluster, finished = FakeCluster([b"a"] * 4, [b"b"] * 4), set()

    def finish_record(record):
        record.mark_done()
        finished.add((record.partition, record.offset))

    async with run_loop(cluster, max_records=3) as harness:
        await harness.wait_for_records(1)
        for action in actions:
            if isinstance(action, int):
                finish_record(harness.records[action % len(harness.records)])
            elif action == "poll error":
                consumer_count = len(cluster.consumers)
                cluster.poll_errors.append(KafkaConnectionError())
                await wait_until(lambda: len(cluster.consumers) > consumer_count)  # noqa: B023
            elif action == "commit error":
                cluster.commit_errors.append(CommitFailedError())
            else:
                await harness.rebalance(action)
            for partition, committed in (await harness.wait_for_commit()).items():
                assert {(partition.partition, offset) for offset in range(committed)} <= finished

        await harness.rebalance(PARTITIONS)
        await wait_until(lambda: mark_all_done(harness.records) or cluster.committed == cluster.get_end_offsets())
        assert set(list_locations(harness.records)) == {(number, offset) for number in (0, 1) for offset in range(4)}


async def test_a_rebalance_commits_finished_records_and_redelivers_the_others():
    async with run_loop(FakeCluster([b"a", b"b", b"c"])) as harness:
        await harness.wait_for_records(3)
        first, *others = harness.records
        first.mark_done()
        await harness.rebalance([FIRST])
        await harness.wait_for_records(5)
        assert [record.value for record in harness.records[3:]] == [b"b", b"c"]

        mark_all_done(others)
        assert all(record.revoked for record in others)
        assert await harness.wait_for_commit() == {FIRST: 1}


async def test_a_poll_error_starts_a_new_consumer_at_the_committed_offset():
    cluster = FakeCluster([b"a", b"b"])
    async with run_loop(cluster) as harness:
        await harness.wait_for_records(2)
        harness.records[0].mark_done()
        await harness.wait_for_commit()
        cluster.poll_errors.append(KafkaConnectionError())
        await harness.wait_for_records(3)
    assert [record.value for record in harness.records] == [b"a", b"b", b"b"]
    assert (len(cluster.consumers), harness.published) == (2, [])


async def test_stop_waits_for_unfinished_records_and_commits_them():
    async with run_loop(FakeCluster([b"a"])) as harness:
        await harness.wait_for_records(1)
        asyncio.get_running_loop().call_later(0.01, harness.records[0].mark_done)
        await harness.loop.stop()
        assert harness.cluster.committed == {FIRST: 1}


async def test_a_record_that_fails_its_handler_is_committed_only_after_its_dead_letter():
    def handle_batch(records):
        if any(record.value == b"poison" for record in records):
            raise KeyError("card-4111")
        mark_all_done(records)

    async with run_loop(FakeCluster([b"a", b"poison", b"c"]), handle_batch) as harness:
        await wait_until(lambda: harness.published)
        [letter] = harness.list_dead_letters()
        assert (letter.reason, letter.offset, base64.b64decode(letter.value)) == ("unhandled", 1, b"poison")
        assert "card-4111" not in letter.message
        assert await harness.wait_for_commit() == {FIRST: 1}

        harness.published[0][1](REJECTION)
        await wait_until(lambda: len(harness.published) == 2)
        assert await harness.wait_for_commit() == {FIRST: 1}

        harness.published[1][1](None)
        assert await harness.wait_for_commit() == {FIRST: 3}


@pytest.mark.parametrize(
    ("message_count", "acks", "expected_offset", "expected_reasons"),
    [
        (0, [], 1, []),
        (2, [None], 0, []),
        (2, [None, None], 1, []),
        (2, [None, REJECTION], 0, ["undeliverable"]),
        (2, [REJECTION, None], 0, ["undeliverable"]),
        (2, [REJECTION, REJECTION], 0, ["undeliverable"]),
    ],
)
async def test_a_record_is_done_once_all_its_messages_are_acknowledged(
    message_count, acks, expected_offset, expected_reasons
):
    async with run_loop(FakeCluster([b"a"])) as harness:
        await harness.wait_for_records(1)
        harness.loop.publish_and_acknowledge(harness.records[0], [Message("results", b"", b"", [])] * message_count)
        for index, error in enumerate(acks):
            harness.published[index][1](error)
        assert await harness.wait_for_commit() == {FIRST: expected_offset}
        assert [letter.reason for letter in harness.list_dead_letters()] == expected_reasons


@settings(max_examples=30)
@given(st.lists(st.lists(st.sampled_from([b"a", UNDECODABLE]), min_size=1, max_size=5), min_size=2, max_size=2))
async def test_each_record_is_delivered_once_or_is_an_undecodable_dead_letter(logs):
    values = {(number, offset): value for number, log in enumerate(logs) for offset, value in enumerate(log)}
    undecodable = [location for location, value in values.items() if value is UNDECODABLE]
    async with run_loop(FakeCluster(*logs), mark_all_done) as harness:
        await wait_until(lambda: len(harness.records) + len(harness.published) >= len(values))
        for _, ack in harness.published:
            ack(None)
        assert await harness.wait_for_commit() == harness.cluster.get_end_offsets()
    assert list_locations(harness.records) == sorted(values.keys() - undecodable)
    assert list_locations(harness.list_dead_letters()) == undecodable


@pytest.mark.parametrize("limit", ["max_unfinished", "MAX_UNFINISHED_BYTES", "MAX_UNLOADED_RECORDS"])
async def test_polling_pauses_at_a_limit_and_resumes_when_records_finish(monkeypatch, limit):
    options = {"max_unfinished": 4} if limit == "max_unfinished" else {}
    if not options:
        monkeypatch.setattr(consumer_module, limit, 3)

    def handle_batch(records):
        for record in records if limit == "MAX_UNLOADED_RECORDS" else ():
            record.unload()

    async with run_loop(FakeCluster([b"a"] * 8), handle_batch, max_records=2, **options) as harness:
        await harness.wait_for_records(4)
        await asyncio.sleep(0.02)
        assert len(harness.records) == 4
        mark_all_done(harness.records)
        await harness.wait_for_records(8)


async def test_unloaded_records_block_the_commit_but_not_polling():
    def unload_records(records):
        for record in records:
            record.unload()

    async with run_loop(FakeCluster([b"a"] * 8), unload_records, max_records=2, max_unfinished=2) as harness:
        await harness.wait_for_records(8)
        assert (await harness.wait_for_commit(), harness.loop.lag) == ({FIRST: 0}, 8)
