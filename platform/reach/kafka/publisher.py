"""Publishes with `acks=all`, batching whatever messages are queued.

Each topic has its own queue, so a topic that is missing or rejects a record delays no other. Nothing in Reach depends
on order across a topic's partitions (the ledger resolves races), and results topics have only one.
"""

import asyncio
import random
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from aiokafka import AIOKafkaProducer
from aiokafka import errors as kafka_errors

from reach.kafka.compat import abort_producer
from reach.protocol import limits
from reach.protocol.errors import ReachError, Unavailable
from reach.protocol.messages import Message
from reach.runtime.retry import retry_until_success
from reach.runtime.settings import ConnectionSettings
from reach.runtime.tasks import BackgroundTasks, close_quietly

# Records sent to one partition before the next is used. Each further partition costs a batch, but a burst of
# invocations must be spread over the replicas, each of which has only its share of the slots.
MIN_RECORDS_PER_PARTITION = 128
MIN_INVOCATIONS_PER_PARTITION = 16
MAX_SEND_BYTES = 4 * 1024 * 1024
ACK_TIMEOUT_S = 25.0
PERMANENT_ERRORS = (
    kafka_errors.UnknownTopicOrPartitionError,
    kafka_errors.TopicAuthorizationFailedError,
    kafka_errors.InvalidTopicError,
    kafka_errors.MessageSizeTooLargeError,
    kafka_errors.RecordListTooLargeError,
)


class Undeliverable(ReachError):
    """Kafka has permanently rejected the record."""

    code = "undeliverable"


AckCallback = Callable[[ReachError | None], None]


@dataclass(slots=True)
class PendingMessage:
    message: Message
    ack: AckCallback
    expires_at: float


class Publisher:
    def __init__(self, settings: ConnectionSettings) -> None:
        self._settings = settings
        self._producer: Any = None
        self._connect_lock = asyncio.Lock()
        self._queues: dict[str, deque[PendingMessage]] = {}
        self._rejections: dict[str, tuple[float, Undeliverable]] = {}
        self._partition_counters: defaultdict[str, int] = defaultdict(lambda: random.randrange(1024))
        self._tasks = BackgroundTasks()

    def enqueue_message(self, message: Message, ack: AckCallback, expires_at: float = float("inf")) -> None:
        """Queue `message`, and call `ack` once: with None when Kafka has it, or with the error.

        During an outage it is retried until `expires_at`, on the monotonic clock.
        """
        if len(message.value) > limits.RECORD_BYTES - 4096:
            ack(Undeliverable(f"The record is over the limit of {limits.RECORD_BYTES} bytes."))
            return
        queue = self._queues.get(message.topic)
        if queue is None:
            queue = self._queues[message.topic] = deque()
            self._tasks.spawn(self._drain_queue(message.topic, queue))
        queue.append(PendingMessage(message, ack, expires_at))

    def publish_messages(self, messages: Iterable[Message]) -> asyncio.Future[None]:
        """Return a future that resolves when all `messages` are acknowledged or rejected. It raises the first
        rejection.
        """
        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        unacknowledged_count = 1
        rejection: ReachError | None = None

        def handle_ack(error: ReachError | None) -> None:
            nonlocal unacknowledged_count, rejection
            unacknowledged_count -= 1
            rejection = rejection or error
            if not unacknowledged_count and not future.done():
                if rejection:
                    future.set_exception(rejection)
                else:
                    future.set_result(None)

        for message in messages:
            unacknowledged_count += 1
            self.enqueue_message(message, handle_ack)
        handle_ack(None)
        return future

    async def connect(self) -> Any:
        async with self._connect_lock:
            if self._producer is None:
                producer = AIOKafkaProducer(
                    **self._settings.build_kafka_options(),
                    acks="all",
                    enable_idempotence=True,
                    max_batch_size=512 * 1024,
                    max_request_size=limits.RECORD_BYTES,
                    metadata_max_age_ms=30_000,
                )
                try:
                    await producer.start()
                except BaseException:
                    await close_quietly(producer.stop())
                    raise
                self._producer = producer
            return self._producer

    async def close(self, timeout_s: float = 3.0) -> None:
        await self._tasks.wait(timeout_s)
        await self._tasks.cancel()
        await self._discard_producer(self._producer)

    async def _discard_producer(self, producer: Any) -> None:
        if producer is not None and producer is self._producer:
            self._producer = None
            await asyncio.shield(abort_producer(producer))

    async def _drain_queue(self, topic: str, queue: deque[PendingMessage]) -> None:
        try:
            while queue:
                pending_messages, size = [], 0
                while queue and size < MAX_SEND_BYTES:
                    pending_messages.append(queue.popleft())
                    size += len(pending_messages[-1].message.value)
                # Any error is retried, since nothing else would call these messages' `ack`.
                deliver = partial(self._attempt_delivery, topic, pending_messages)
                rejection = await retry_until_success(f"publish to {topic}", deliver, Exception)
                for pending in pending_messages:
                    pending.ack(rejection)
        finally:
            del self._queues[topic]

    async def _attempt_delivery(self, topic: str, pending_messages: list[PendingMessage]) -> Undeliverable | None:
        """Remove the expired `pending_messages` and send the others. Return Kafka's rejection of them, if any."""
        pending_messages[:] = self._drop_expired(pending_messages)
        rejected_until, rejection = self._rejections.get(topic, (0.0, None))
        if not pending_messages or rejected_until >= time.monotonic():
            return rejection
        producer: Any = None
        try:
            # The timeout also discards the producer, so an expired intent is not sent when Kafka returns.
            remaining_s = max(pending.expires_at for pending in pending_messages) - time.monotonic()
            async with asyncio.timeout(min(remaining_s, ACK_TIMEOUT_S)):
                producer = self._producer or await self.connect()
                await self._produce_batches(producer, topic, pending_messages)
        except PERMANENT_ERRORS as error:
            rejection = Undeliverable(f"Kafka refuses records for {topic}: {type(error).__name__}.")
            if isinstance(error, kafka_errors.UnknownTopicOrPartitionError):
                if not await producer.client.force_metadata_update():
                    raise  # A broker that is down also makes a topic appear to be missing.
                # Detecting a missing topic takes seconds, which the next records need not spend again.
                self._rejections[topic] = (time.monotonic() + 2, rejection)
            return rejection
        except Exception:
            await self._discard_producer(producer)  # It never recovers from a sequence error.
            raise
        return None

    def _drop_expired(self, pending_messages: list[PendingMessage]) -> list[PendingMessage]:
        now = time.monotonic()
        unexpired = []
        for pending in pending_messages:
            if pending.expires_at > now:
                unexpired.append(pending)
            else:
                pending.ack(Unavailable(f"Kafka at {self._settings.kafka} did not acknowledge the record in time."))
        return unexpired

    async def _produce_batches(self, producer: Any, topic: str, pending_messages: list[PendingMessage]) -> None:
        partitions = sorted(await producer.partitions_for(topic))
        if not partitions:
            raise kafka_errors.LeaderNotAvailableError(topic)
        min_chunk_size = (
            MIN_INVOCATIONS_PER_PARTITION
            if topic.startswith(self._settings.topics.get_invocations_topic(""))
            else MIN_RECORDS_PER_PARTITION
        )
        chunk_size = max(min_chunk_size, -(-len(pending_messages) // len(partitions)))
        acks = []
        for start in range(0, len(pending_messages), chunk_size):
            self._partition_counters[topic] += 1
            partition = partitions[self._partition_counters[topic] % len(partitions)]
            batch = producer.create_batch()
            for pending in pending_messages[start : start + chunk_size]:
                _, key, value, headers = pending.message
                while batch.append(key=key, value=value, timestamp=None, headers=headers) is None:
                    acks.append(await producer.send_batch(batch, topic, partition=partition))
                    batch = producer.create_batch()
            acks.append(await producer.send_batch(batch, topic, partition=partition))
        await (acks[0] if len(acks) == 1 else asyncio.gather(*acks))
