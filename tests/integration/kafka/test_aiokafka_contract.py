"""What reach.kafka.compat assumes of aiokafka's private API. The secured stack's tests cover logins and ACLs."""

import asyncio
import gc
from importlib.metadata import requires, version

import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.conn import AIOKafkaConnection
from aiokafka.errors import KafkaConnectionError, ProducerClosed
from packaging.requirements import Requirement
from packaging.version import Version

from reach.kafka import admin_requests, compat
from reach.kafka.admin import create_topics, open_admin
from reach.kafka.offset_inspector import open_offset_inspector
from reach.runtime.settings import ConnectionSettings
from support.platform import create_unique_name, find_free_port
from support.processes import pause_process


@pytest.fixture
def settings(services):
    return ConnectionSettings(kafka=services.env["REACH_KAFKA"])


@pytest.fixture
async def topic(settings):
    await create_topics(settings, [name := create_unique_name("contract")], partitions=1, retention_s=600)
    return name


def test_the_next_minor_release_is_excluded():
    [requirement] = [
        requirement for requirement in map(Requirement, requires("reach-bus")) if requirement.name == "aiokafka"
    ]
    installed = Version(version("aiokafka"))
    assert f"{installed.major}.{installed.minor + 1}" not in requirement.specifier


async def test_an_aborted_producer_sends_nothing_more(settings, topic):
    producer = AIOKafkaProducer(bootstrap_servers=settings.kafka, enable_idempotence=True)
    await producer.start()
    await producer.send_and_wait(topic, b"sent")
    unsent = await producer.send(topic, b"discarded")  # The sender task has not run yet.
    await compat.abort_producer(producer)
    with pytest.raises(ProducerClosed):
        await unsent
    await producer.stop()
    async with AIOKafkaConsumer(bootstrap_servers=settings.kafka) as consumer:
        await compat.load_topic_metadata(consumer, topic)
        assert await consumer.end_offsets([TopicPartition(topic, 0)]) == {TopicPartition(topic, 0): 1}


async def test_aborting_a_request_in_flight_logs_no_error(services, settings, topic, caplog):
    [broker] = services.kafka
    producer = AIOKafkaProducer(bootstrap_servers=settings.kafka, enable_idempotence=True)
    await producer.start()
    await producer.send_and_wait(topic, b"sent")
    with pause_process(broker):
        in_flight = await producer.send(topic, b"in flight")
        await asyncio.sleep(0.2)
        await compat.abort_producer(producer)
    assert isinstance(in_flight.exception(), ProducerClosed)
    await asyncio.sleep(0.5)
    del producer, in_flight
    gc.collect()  # A task's exception is logged when the task is collected.
    assert "KeyError" not in caplog.text


async def test_metadata_is_loaded_for_one_topic(settings):
    async with AIOKafkaConsumer(bootstrap_servers=settings.kafka) as consumer:
        await create_topics(settings, [name := create_unique_name("contract")], partitions=2, retention_s=600)
        assert not consumer.partitions_for_topic(name)
        await compat.load_topic_metadata(consumer, name)
        assert consumer.partitions_for_topic(name) == {0, 1}


async def test_unanswered_metadata_is_not_a_missing_topic(settings, topic, monkeypatch):
    async def time_out(*_):
        raise TimeoutError

    async with AIOKafkaConsumer(bootstrap_servers=settings.kafka) as consumer:
        with monkeypatch.context() as patch, pytest.raises(KafkaConnectionError):
            patch.setattr(AIOKafkaConnection, "send", time_out)
            await compat.load_topic_metadata(consumer, topic)


async def test_offsets_are_found_for_many_topics_at_once(settings):
    names = [create_unique_name("contract") for _ in range(120)]
    await create_topics(settings, names, partitions=1, retention_s=600)
    async with AIOKafkaProducer(bootstrap_servers=settings.kafka) as producer:
        await producer.send_and_wait(names[-1], b"record")
    async with open_offset_inspector(settings) as positions:
        assert await positions.fetch_offset_ranges(names) == {TopicPartition(names[-1], 0): range(1)}
        await positions.admin.delete_topics(names)


async def test_a_long_poll_can_be_started_and_abandoned(settings, topic):
    partition = TopicPartition(topic, 0)
    async with AIOKafkaConsumer(topic, bootstrap_servers=settings.kafka, fetch_max_wait_ms=10) as consumer:
        compat.set_fetch_wait(consumer, 30_000)
        await consumer.getmany(timeout_ms=1000)
        with pytest.raises(TimeoutError):  # The broker answers this only after the fetch before it.
            await asyncio.wait_for(consumer.end_offsets([partition]), 1)
        compat.set_fetch_wait(consumer, 10)
        compat.close_fetch_connections(consumer)
        assert await asyncio.wait_for(consumer.end_offsets([partition]), 15) == {partition: 0}
        async with AIOKafkaProducer(bootstrap_servers=settings.kafka) as producer:
            await producer.send_and_wait(topic, b"next")
        assert (await asyncio.wait_for(consumer.getone(), 15)).value == b"next"


async def test_requests_that_aiokafka_lacks_round_trip(settings):
    user = create_unique_name("user")
    async with open_admin(settings) as admin:
        [broker] = compat.get_bootstrap_brokers(admin)
        assert compat.parse_addresses(settings.kafka) == [(broker.host, broker.port)]
        await admin_requests.send_request(admin, admin_requests.AlterUsers([], [(user, 2, 4096, b"salt", bytes(64))]))
        async with asyncio.timeout(30):
            while (
                response := await admin_requests.send_request(admin, admin_requests.DescribeUsers([(user,)]))
            ).results[0][1]:
                await asyncio.sleep(0.05)
    assert response.results == [(user, 0, "", [(2, 4096)])]


async def test_a_login_probe_reports_the_connection_error(settings):
    await compat.probe_login(*compat.parse_addresses(settings.kafka)[0], {})
    with pytest.raises((OSError, KafkaConnectionError)):
        await compat.probe_login("127.0.0.1", find_free_port(), {})
