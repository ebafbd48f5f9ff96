import asyncio
import time
from types import SimpleNamespace

import pytest
from aiokafka import errors

from reach.kafka import publisher as publisher_module
from reach.kafka.publisher import Publisher, Undeliverable
from reach.protocol.errors import Unavailable
from reach.protocol.messages import Message
from reach.runtime import retry
from reach.runtime.settings import ConnectionSettings

MESSAGE = Message("orders", b"key", b"value", [])


class FakeBatch(list):
    def append(self, *, value, **_):
        super().append(value)
        return value


class FakeProducer:
    """Raises each of `send_errors` in turn, and then stores what is sent."""

    create_batch = FakeBatch

    def __init__(self):
        self.send_errors, self.values, self.abort_count, self.is_broker_up = [], [], 0, True
        self.client = SimpleNamespace(force_metadata_update=lambda: asyncio.sleep(0, self.is_broker_up))

    async def start(self):
        pass

    async def abort(self):
        self.abort_count += 1

    async def partitions_for(self, topic):
        return {0}

    async def send_batch(self, batch, topic, partition):
        if self.send_errors:
            raise self.send_errors.pop(0)
        self.values += batch
        return asyncio.create_task(asyncio.sleep(0))


@pytest.fixture
def producer(monkeypatch):
    producer = FakeProducer()
    monkeypatch.setattr(publisher_module, "AIOKafkaProducer", lambda **_: producer)
    monkeypatch.setattr(publisher_module, "abort_producer", FakeProducer.abort)
    monkeypatch.setattr(retry, "MAX_BACKOFF_S", 0)
    return producer


@pytest.fixture
async def publisher(producer):
    publisher = Publisher(ConnectionSettings.model_construct())
    yield publisher
    await publisher.close()


@pytest.mark.parametrize(
    ("error_type", "abort_count"), [(errors.OutOfOrderSequenceNumber, 2), (errors.UnknownTopicOrPartitionError, 0)]
)
async def test_a_message_is_retried_during_an_outage(publisher, producer, error_type, abort_count):
    producer.send_errors, producer.is_broker_up = [error_type(), error_type()], False
    await publisher.publish_messages([MESSAGE])
    assert (producer.values, producer.abort_count) == ([b"value"], abort_count)


async def test_a_missing_topic_rejects_its_next_messages_without_a_request(publisher, producer):
    producer.send_errors = [errors.UnknownTopicOrPartitionError()]
    for _ in range(2):
        with pytest.raises(Undeliverable, match="orders"):
            await publisher.publish_messages([MESSAGE])
    await publisher.publish_messages([MESSAGE._replace(topic="refunds", value=b"other")])
    assert producer.values == [b"other"]


async def test_an_expired_message_fails_once_and_is_never_sent(publisher, producer):
    producer.send_errors, acks = [errors.KafkaConnectionError()], []
    publisher.enqueue_message(MESSAGE._replace(value=b"expired"), acks.append, time.monotonic())
    await publisher.publish_messages([MESSAGE])
    assert ([type(error) for error in acks], producer.values) == ([Unavailable], [b"value"])
