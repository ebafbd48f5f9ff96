import pytest
from aiokafka.errors import KafkaConnectionError
from hypothesis import example, given, settings
from hypothesis import strategies as st

from reach.kafka import fetching, topic_reader
from reach.kafka.offset_ranges import read_last_records
from reach.kafka.topic_reader import TopicReader
from reach.runtime.settings import ConnectionSettings
from support.fake_kafka import PARTITIONS, TOPIC, UNDECODABLE, FakeCluster

SETTINGS = ConnectionSettings.model_construct()
LOGS = st.lists(st.lists(st.sampled_from([b"a", UNDECODABLE]), max_size=5), min_size=1, max_size=2)


@pytest.fixture(scope="module")
def create_cluster():
    async def skip_metadata(*_):
        pass

    def create_cluster(*logs):
        cluster = FakeCluster(*logs)
        patch.setattr(topic_reader, "AIOKafkaConsumer", cluster.create_consumer)
        return cluster

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(topic_reader, "load_topic_metadata", skip_metadata)
        patch.setattr(topic_reader, "RECONNECT_DELAY_S", 0)
        patch.setattr(fetching, "ISOLATION_POLL_INTERVAL_S", 0)
        yield create_cluster


def list_locations(records):
    return sorted((record.partition, record.offset) for record in records)


def list_decodable_locations(logs):
    return [(number, offset) for number, log in enumerate(logs) for offset, value in enumerate(log) if value == b"a"]


@settings(max_examples=25)
@given(LOGS)
@example([[b"a", UNDECODABLE]])
async def test_catch_up_delivers_each_decodable_record_once(create_cluster, logs):
    create_cluster(*logs)
    records = []
    reader = TopicReader(SETTINGS, TOPIC, records.append, from_start=True)
    await reader.start()
    await reader.catch_up(10)
    await reader.stop()
    assert list_locations(records) == list_decodable_locations(logs)


async def test_a_reader_starts_at_the_end_and_misses_nothing_while_it_reconnects(create_cluster):
    cluster, records = create_cluster([b"old"]), []
    reader = TopicReader(SETTINGS, TOPIC, records.append)
    await reader.start()
    cluster.poll_errors.append(KafkaConnectionError())
    cluster.logs[PARTITIONS[0]].append(b"new")
    await reader.catch_up(10)
    await reader.stop()
    assert ([record.value for record in records], len(cluster.poll_errors)) == ([b"new"], 0)


@settings(max_examples=25)
@given(LOGS)
async def test_the_last_records_of_each_partition_are_read_past_undecodable_ones(create_cluster, logs):
    create_cluster(*logs)
    expected = [
        (number, offset) for number, offset in list_decodable_locations(logs) if offset >= len(logs[number]) - 3
    ]
    assert list_locations(await read_last_records(SETTINGS, TOPIC, 3)) == expected
