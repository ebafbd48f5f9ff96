"""The recorder on real Kafka and PostgreSQL. The tests publish the router's and the connector's records."""

import asyncio
import time
from functools import partial

import psycopg
import pytest
from aiokafka import AIOKafkaConsumer, TopicPartition

from reach.kafka.admin import create_topics
from reach.kafka.publisher import Publisher
from reach.protocol.call import Command, DeadLetter
from reach.protocol.messages import Message
from reach.protocol.result import Outcome, Result
from reach.services.recorder.recorder import BUSY_RECORD_COUNT, run_recorder
from reach.storage.database import Database
from reach.storage.history.lookup import find_recorded_call, find_recorded_result
from support.history_events import OK, build_call, build_target

HUB_SHARD = "_hub.shard-0"


class RecordPublisher:
    def __init__(self, settings):
        self.settings, self.topics, self.signer = settings, settings.topics, settings.build_signer()
        self.publisher = Publisher(settings)
        self.build_call = partial(build_call, key_id=self.signer.keyring.generate_key_id())

    async def publish_invocation(self, call, claim=False, **target):
        await self.publisher.publish_messages(
            [self.signer.sign_invocation(call, build_target(**target), {}, claim=claim)]
        )

    async def publish_result(self, call, outcome=OK):
        await self.publisher.publish_messages([self.signer.sign_result(call, call.build_result(outcome))])

    async def read_topic(self, topic, parse):
        consumer = AIOKafkaConsumer(
            **self.settings.build_kafka_options(), auto_offset_reset="earliest", fetch_max_wait_ms=10
        )
        async with consumer:
            consumer.assign([partition := TopicPartition(topic, 0)])
            end = (await consumer.end_offsets([partition]))[partition]
            return [parse((await consumer.getone()).value) for _ in range(end)]

    async def read_results(self, call):
        topic = self.topics.get_results_topic(call.result_shard or "clerk")
        return [result for result in await self.read_topic(topic, Result.model_validate_json) if result.id == call.id]


@pytest.fixture
async def kafka_log(settings):
    topics = settings.topics
    names = [
        topics.commands,
        topics.steps,
        topics.dead_letters,
        topics.get_invocations_topic("shop"),
        topics.get_results_topic("clerk"),
        topics.get_results_topic(HUB_SHARD),
    ]
    await create_topics(settings, names, partitions=1, retention_s=3600)
    publisher = RecordPublisher(settings)
    yield publisher
    await publisher.publisher.close()


async def poll_until_truthy(query, *arguments):
    async with asyncio.timeout(20):
        while not (answer := await query(*arguments)):
            await asyncio.sleep(0.05)
    return answer


async def test_authentic_records_are_kept_and_the_others_become_dead_letters(settings, database, kafka_log):
    forged, authentic = kafka_log.build_call("forged"), kafka_log.build_call("honest")
    result = kafka_log.signer.sign_result(forged, forged.build_result(OK))
    invocation = kafka_log.signer.sign_invocation(forged, build_target(), {}, claim=False)
    await kafka_log.publisher.publish_messages(
        [
            result._replace(value=result.value.replace(b"42", b"43")),
            invocation._replace(value=invocation.value.replace(b"P-1", b"P-2")),
            Message(kafka_log.topics.steps, b"", b"\xff", []),
        ]
    )
    await kafka_log.publish_invocation(authentic, params={"note": "a\0b"})
    await kafka_log.publish_result(authentic, Outcome(status="ok", payload="a\0b"))
    async with run_recorder(settings):
        assert (await poll_until_truthy(find_recorded_result, database, authentic.reach_id)).payload == "a\0b"
        assert await poll_until_truthy(find_recorded_call, database, authentic.reach_id) == authentic
        await poll_until_truthy(
            database.fetch_rows, "select 1 from events where kind = 'dead_letter' having count(*) = 3"
        )
    letters = await kafka_log.read_topic(kafka_log.topics.dead_letters, DeadLetter.model_validate_json)
    assert sorted(letter.reason for letter in letters) == ["bad_signature", "bad_signature", "malformed"]
    assert await find_recorded_result(database, forged.reach_id) is None
    assert await find_recorded_call(database, forged.reach_id) is None


async def test_a_burst_of_unanswered_calls_is_recorded_when_nothing_follows(settings, database, kafka_log):
    calls = [kafka_log.build_call(str(index)) for index in range(2 * BUSY_RECORD_COUNT)]
    await asyncio.gather(*map(kafka_log.publish_invocation, calls))
    async with run_recorder(settings):
        query = "select 1 from calls where status = 'pending' having count(*) = %s"
        await poll_until_truthy(database.fetch_rows, query, [len(calls)])
        await asyncio.gather(*map(kafka_log.publish_result, calls))
        await poll_until_truthy(database.fetch_rows, query.replace("pending", "ok"), [len(calls)])


async def test_two_recorders_end_each_unanswered_call_once(settings, database, kafka_log):
    read, write, served, held = (kafka_log.build_call(name, ttl_s=0.1) for name in ("read", "write", "served", "held"))
    step = kafka_log.build_call(f"{held.reach_id}.pay", reach_id=f"{held.reach_id}.pay", ttl_s=0.1)
    for call in (read, served, step):
        await kafka_log.publish_invocation(call)
    await kafka_log.publish_invocation(write, claim=True, effect="write")
    await kafka_log.publish_result(served)
    await kafka_log.publisher.publish_messages(
        [kafka_log.signer.sign_command(Command(kind="admit", call=held, target=build_target(job=True)))]
    )
    async with run_recorder(settings), run_recorder(settings):
        assert (await poll_until_truthy(find_recorded_result, database, read.reach_id)).status == "timeout"
        slow = kafka_log.build_call("slow", ttl_s=0.1)
        await kafka_log.publish_result(slow, Outcome(status="running"))
        await kafka_log.publish_invocation(slow, timeout_s=1.5)
        await poll_until_truthy(database.fetch_rows, "select 1 from calls where id = 'slow' and status = 'timeout'")
        assert time.time() > slow.deadline + 2.5
    assert [(result.status, result.started) for result in await kafka_log.read_results(read)] == [("timeout", False)]
    assert [result.status for result in await kafka_log.read_results(served)] == ["ok"]
    assert (
        await kafka_log.read_results(write)
        == await kafka_log.read_results(held)
        == await kafka_log.read_topic(kafka_log.topics.steps, Result.model_validate_json)
        == []
    )
    refusals = [
        command
        for command in await kafka_log.read_topic(kafka_log.topics.commands, Command.from_json)
        if command.kind == "refuse"
    ]
    assert [(command.call, command.outcome.status) for command in refusals] == [(write, "timeout")]


@pytest.mark.parametrize("shard", [None, HUB_SHARD])
async def test_timeout_waits_until_the_results_topic_is_consumed(settings, database, kafka_log, shard):
    served = kafka_log.build_call("served", ttl_s=0.1, result_shard=shard)
    ignored = kafka_log.build_call("ignored", ttl_s=0.1)
    await kafka_log.publish_invocation(served)
    await kafka_log.publish_invocation(ignored)
    await kafka_log.publish_result(served)
    # A member of the recorder group that is assigned the results topic, and never consumes it.
    idle_member = AIOKafkaConsumer(
        kafka_log.topics.get_results_topic(shard or "clerk"),
        **settings.build_kafka_options(),
        client_id="a",  # The first member by name gets the only partition.
        group_id=kafka_log.topics.get_group_id("recorder"),
        enable_auto_commit=False,
        heartbeat_interval_ms=100,
    )
    await idle_member.start()
    try:
        async with run_recorder(settings):
            await poll_until_truthy(find_recorded_call, database, ignored.reach_id)
            await asyncio.sleep(max(ignored.deadline + 0.5 - time.time(), 0) + 1)
            assert await find_recorded_result(database, served.reach_id) is None
            assert await kafka_log.read_results(ignored) == []
            await idle_member.stop()
            assert (await poll_until_truthy(find_recorded_result, database, ignored.reach_id)).status == "timeout"
    finally:
        await idle_member.stop()
    assert [result.status for result in await kafka_log.read_results(served)] == ["ok"]


async def test_no_event_is_lost_during_a_postgres_outage(settings, services, database, kafka_log):
    first, second, name = kafka_log.build_call("first"), kafka_log.build_call("second"), settings.environment
    async with run_recorder(settings):
        await kafka_log.publish_invocation(first)
        await poll_until_truthy(find_recorded_call, database, first.reach_id)
        with psycopg.connect(services.env["REACH_POSTGRES"], autocommit=True) as admin:
            admin.execute(f"alter database {name} allow_connections false")
            admin.execute("select pg_terminate_backend(pid) from pg_stat_activity where datname = %s", (name,))
            await kafka_log.publish_invocation(second)
            await kafka_log.publish_result(second)
            await asyncio.sleep(1)
            admin.execute(f"alter database {name} allow_connections true")
        async with Database(settings.get_required("postgres")) as new_database:
            assert (await poll_until_truthy(find_recorded_result, new_database, second.reach_id)).status == "ok"
    assert await kafka_log.read_topic(kafka_log.topics.dead_letters, DeadLetter.model_validate_json) == []
