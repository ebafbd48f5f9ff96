"""Follows a whole topic without a consumer group: an agent's results, or the catalog."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError, TopicAuthorizationFailedError

from reach.kafka.compat import load_topic_metadata
from reach.kafka.fetching import RecordFetcher
from reach.kafka.login_errors import diagnose_connection_error
from reach.protocol.errors import Forbidden, NotFound, Unavailable
from reach.runtime.settings import ConnectionSettings
from reach.runtime.tasks import BackgroundTasks, close_quietly, run_periodically

RECONNECT_DELAY_S = 1.0


def build_consumer(settings: ConnectionSettings, **options: Any) -> Any:
    """Return an unstarted consumer that is in no group and commits nothing. `options` are aiokafka's."""
    return AIOKafkaConsumer(
        **settings.build_kafka_options(), enable_auto_commit=False, auto_offset_reset="earliest", **options
    )


@asynccontextmanager
async def open_topic_consumer(
    settings: ConnectionSettings, topic: str, *, fetch_wait_ms: int = 10
) -> AsyncIterator[Any]:
    """Yield a consumer that is assigned every partition of `topic`, positioned at the beginning.

    A long poll of `fetch_wait_ms` delays every other request of the consumer. Raises Forbidden, NotFound or
    Unavailable, or the login error.
    """
    consumer = build_consumer(
        settings,
        isolation_level="read_committed",
        fetch_max_wait_ms=fetch_wait_ms,
        consumer_timeout_ms=max(fetch_wait_ms, 200),
    )
    try:
        try:
            await consumer.start()
            # Asking for this topic alone is all that an agent's ACLs allow, and is quick when it is missing.
            await load_topic_metadata(consumer, topic)
        except TopicAuthorizationFailedError:
            raise Forbidden(f"This Kafka user may not read {topic}.") from None
        except (KafkaError, OSError) as error:
            raise await diagnose_connection_error(settings, error) from error
        partitions = consumer.partitions_for_topic(topic)
        if not partitions:
            raise NotFound(
                f"Kafka at {settings.kafka} has no topic {topic}. Check REACH_ENVIRONMENT, and run `reach migrate`."
            )
        consumer.assign([TopicPartition(topic, partition) for partition in sorted(partitions)])
        yield consumer
    finally:
        await close_quietly(consumer.stop())


class TopicReader:
    """Passes each new record of `topic` to `on_record`. It reconnects after errors and skips undecodable records."""

    def __init__(
        self,
        settings: ConnectionSettings,
        topic: str,
        on_record: Callable[[Any], None],
        *,
        from_start: bool = False,
        max_poll_records: int = 128,
    ) -> None:
        """It yields to the event loop after at most `max_poll_records` calls of `on_record`."""
        self._settings = settings
        self._topic = topic
        self._on_record = on_record
        self._from_start = from_start
        self._max_poll_records = max_poll_records
        self._tasks = BackgroundTasks()
        self._positions: dict[Any, int] = {}
        self._advanced = asyncio.Event()
        self._offsets_consumer: Any = None

    async def start(self) -> None:
        """Start reading, and return once the positions are known, so that no later record can be missed.

        Raises Forbidden, NotFound or Unavailable, after which it may be called again.
        """
        started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        read = partial(self._connect_and_read, started)
        task = self._tasks.spawn(run_periodically(RECONNECT_DELAY_S, f"read {self._topic}", read))
        try:
            await started
        except BaseException:
            task.cancel()
            raise

    async def stop(self) -> None:
        await self._tasks.cancel()
        await self._close_offsets_consumer()

    async def catch_up(self, timeout_s: float) -> None:
        """Wait until every record that Kafka had before this call has been passed to `on_record`.

        Raises TimeoutError after `timeout_s` without progress, and Unavailable. Calls must not overlap.
        """
        async with asyncio.timeout(timeout_s) as timeout:
            end_offsets = await self._fetch_end_offsets()
            while any(self._positions[partition] < end for partition, end in end_offsets.items()):
                self._advanced.clear()
                await self._advanced.wait()
                timeout.reschedule(asyncio.get_running_loop().time() + timeout_s)

    async def _fetch_end_offsets(self) -> dict[Any, int]:
        # On a second connection, since on the first the request would wait behind a long poll.
        try:
            if self._offsets_consumer is None:
                self._offsets_consumer = build_consumer(self._settings)
                await self._offsets_consumer.start()
            return dict(await self._offsets_consumer.end_offsets(list(self._positions)))
        except asyncio.CancelledError:
            # aiokafka replaces a silent connection only on its own timeout, which a caller's shorter one prevents.
            await self._close_offsets_consumer()
            raise
        except (KafkaError, OSError) as error:
            await self._close_offsets_consumer()
            raise Unavailable(f"Kafka at {self._settings.kafka} did not answer: {error!r}") from error

    async def _close_offsets_consumer(self) -> None:
        consumer, self._offsets_consumer = self._offsets_consumer, None
        if consumer:
            await close_quietly(consumer.stop())

    async def _connect_and_read(self, started: asyncio.Future[None]) -> None:
        """Read until an error occurs. An error before the positions are known goes to `started`."""
        try:
            async with open_topic_consumer(self._settings, self._topic, fetch_wait_ms=5000) as consumer:
                await self._seek_to_positions(consumer)
                if not started.done():
                    started.set_result(None)
                await self._read_records(consumer)
        except Exception as error:
            if started.done():
                raise
            if isinstance(error, TopicAuthorizationFailedError):
                error = Forbidden(f"This Kafka user may not read {self._topic}.")
            elif isinstance(error, KafkaError):
                error = Unavailable(f"Cannot read {self._topic} at {self._settings.kafka}: {error!r}")
            started.set_exception(error)

    async def _seek_to_positions(self, consumer: Any) -> None:
        for partition in consumer.assignment() & self._positions.keys():
            consumer.seek(partition, self._positions[partition])
        # In one request, since each further one would wait behind a long poll on the partitions before it.
        if new_partitions := consumer.assignment() - self._positions.keys():
            await (consumer.seek_to_beginning if self._from_start else consumer.seek_to_end)(*new_partitions)
            self._positions.update({partition: await consumer.position(partition) for partition in new_partitions})

    async def _read_records(self, consumer: Any) -> None:
        def advance_position(partition: Any, offset: int, _: Exception) -> None:
            self._positions[partition] = offset + 1

        fetcher = RecordFetcher(consumer, lambda: self._positions, advance_position)
        while True:
            record_count = 0
            for partition, records in (await fetcher.fetch_records(60_000, self._max_poll_records)).items():
                record_count += len(records)
                for record in records:
                    self._positions[partition] = record.offset + 1
                    self._on_record(record)
            self._advanced.set()
            if record_count == self._max_poll_records:
                await asyncio.sleep(0)  # A poll that finds fetched records does not yield to the event loop.
