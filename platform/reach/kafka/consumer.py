"""The one consume loop, which every worker shares.

- A handler gets whatever batch is waiting, and marks each record done when its effects are safe, in any order.
- Commits happen off the latency path, and never pass an unfinished record of a partition that we still own.
- A record that cannot be handled is done only once Kafka has its dead letter.

FastStream sets the subscriber up, but its own dispatch can lose records under every ack policy, so this loop
polls the subscriber's consumer itself.
"""

import asyncio
import base64
import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence
from types import SimpleNamespace
from typing import Any

import structlog
from aiokafka import ConsumerRebalanceListener
from aiokafka.errors import KafkaError
from faststream import AckPolicy
from faststream.kafka import KafkaBroker, Topic
from faststream.security import BaseSecurity, SASLOAuthBearer, SASLPlaintext, SASLScram256, SASLScram512
from prometheus_client import Counter, Gauge

from reach.kafka.compat import close_fetch_connections, set_fetch_wait
from reach.kafka.fetching import RecordFetcher
from reach.kafka.offsets import ConsumedRecord, PartitionProgress
from reach.kafka.publisher import Publisher
from reach.protocol import keys, limits
from reach.protocol.call import DeadLetter
from reach.protocol.errors import ReachError
from reach.protocol.identity import remove_assertions
from reach.protocol.messages import SIGNATURE, Message, build_event_message
from reach.protocol.structs import encode
from reach.runtime.retry import retry_until_success
from reach.runtime.settings import ConnectionSettings
from reach.runtime.tasks import BackgroundTasks, close_quietly, run_periodically

log = structlog.get_logger()
BatchHandler = Callable[[list[ConsumedRecord]], Awaitable[None]]

COMMIT_INTERVAL_S = 0.5
RECONNECT_DELAY_S = 0.5
DEAD_LETTER_RETRY_S = 5.0
STALL_TIMEOUT_S = 60.0
OTHER_BROKERS_WAIT_S = 0.01
FOLLOW_UP_FETCH_MS = 30
# A batch of this size may have been cut short by the limit of a fetch, so that more is waiting.
FULL_BATCH_BYTES = 3 * 1024 * 1024
# A busy partition can be omitted from a fetch, and then waits for that fetch to end. While all are idle, none is.
FETCH_WAIT_MS = 100
IDLE_AFTER_MS = 500
IDLE_FETCH_WAIT_MS = 2400
MAX_UNFINISHED_BYTES = 64 * 1024 * 1024
MAX_UNLOADED_RECORDS = 100_000
SECURITY_BY_MECHANISM = {"PLAIN": SASLPlaintext, "SCRAM-SHA-256": SASLScram256, "SCRAM-SHA-512": SASLScram512}

LAG = Gauge("reach_consumer_lag", "Records not yet finished, by consumer group.", ["group"])
DEAD_LETTERS = Counter("reach_dead_letters", "Dead letters published, by reason.", ["reason"])


def build_faststream_broker(settings: ConnectionSettings, client_id: str, metadata_age_s: int) -> KafkaBroker:
    options = settings.build_kafka_options()
    tls: dict[str, Any] = {"ssl_context": options.get("ssl_context"), "use_ssl": settings.kafka_tls}
    security = BaseSecurity(**tls)
    if settings.kafka_oauth:
        security = SASLOAuthBearer(**tls)
    elif mechanism := settings.sasl_mechanism:
        login = options["sasl_plain_username"], options["sasl_plain_password"]
        security = SECURITY_BY_MECHANISM[mechanism](*login, **tls)
    return KafkaBroker(
        options["bootstrap_servers"],
        security=security,
        sasl_oauth_token_provider=options.get("sasl_oauth_token_provider"),
        client_id=client_id,
        request_timeout_ms=15_000,
        metadata_max_age_ms=metadata_age_s * 1000,
        consumer_only=True,
        logger=None,
    )


class ConsumeLoop(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(
        self,
        settings: ConnectionSettings,
        publisher: Publisher,
        group: str,
        handle_batch: BatchHandler,
        *,
        topics: Sequence[str] = (),
        pattern: str | None = None,
        client_id: str = "reach",
        max_records: int = 500,
        max_unfinished: int = 5000,
        get_linger_s: Callable[[int], float] | None = None,
        heartbeat_ms: int = 2000,
    ) -> None:
        """`get_linger_s` returns the delay after a batch of that many records, during which nothing is fetched.

        That enlarges batches, for a consumer that is off the call path.
        """
        self._settings = settings
        self._publisher = publisher
        self.group = group
        self._handle_batch = handle_batch
        self._topics = topics
        self._pattern = pattern
        self._client_id = client_id
        self._max_records = max_records
        self._max_unfinished = max_unfinished
        self._get_linger_s = get_linger_s
        self._heartbeat_ms = heartbeat_ms
        self._partitions: dict[Any, PartitionProgress] = {}
        self._broker: KafkaBroker | None = None
        self._subscriber: Any = None
        self._poll_tasks = BackgroundTasks()
        self._commit_tasks = BackgroundTasks()
        self._progressed_at = time.monotonic()
        self._is_idle = False
        self._deferred: list[ConsumedRecord] = []
        self.joined = asyncio.Event()

    def start(self) -> None:
        self._poll_tasks.spawn(run_periodically(RECONNECT_DELAY_S, f"consume as {self.group}", self._connect_and_poll))
        self._commit_tasks.spawn(run_periodically(COMMIT_INTERVAL_S, "commit offsets", self._commit_offsets))

    async def stop(self, drain_s: float = 5.0) -> None:
        """Stop polling, wait up to `drain_s` for unfinished records, commit, and leave the group."""
        await self._poll_tasks.cancel()
        deadline = time.monotonic() + drain_s
        while self.unfinished_count and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        await self._commit_tasks.cancel()
        await close_quietly(self._commit_offsets())
        await self._disconnect()

    @property
    def _consumer(self) -> Any:
        return self._subscriber.consumer

    @property
    def unfinished_count(self) -> int:
        """The number of unfinished records in memory."""
        return sum(len(progress.unfinished) - len(progress.unloaded) for progress in self._partitions.values())

    @property
    def lag(self) -> int:
        return sum(
            max((self._consumer.highwater(partition) or 0) - progress.safe_offset, 0)
            for partition, progress in self._partitions.items()
            if progress.safe_offset is not None
        )

    @property
    def is_making_progress(self) -> bool:
        """False if records are waiting and no offset has advanced for STALL_TIMEOUT_S, or Kafka is unreachable."""
        return time.monotonic() - self._progressed_at < STALL_TIMEOUT_S

    def defer_record(self, record: ConsumedRecord) -> None:
        """Pass the unfinished `record` to the handler again with the next batch, even if nothing else arrives."""
        self._deferred.append(record)

    def publish_and_acknowledge(self, record: ConsumedRecord, messages: Sequence[Message]) -> None:
        """Publish `messages`, and mark `record` done once all are acknowledged. A rejection makes it a dead letter."""
        unacknowledged_count = len(messages)

        def handle_ack(error: ReachError | None) -> None:
            nonlocal unacknowledged_count
            unacknowledged_count -= 1
            if error and unacknowledged_count >= 0:
                unacknowledged_count = -1
                self.publish_dead_letter(record, error.code, error.message)
            elif not unacknowledged_count:
                record.mark_done()

        for message in messages:
            self._publisher.enqueue_message(message, handle_ack)
        if not messages:
            record.mark_done()

    def publish_dead_letter(self, record: ConsumedRecord, reason: str, explanation: str) -> None:
        """Publish a dead letter for `record`, and mark `record` done once that is acknowledged."""
        signature = record.headers.get(SIGNATURE)
        content = remove_assertions(record.value) if len(record.value) <= limits.INTENT_BYTES else None
        dead_letter = DeadLetter(
            reason=reason,
            message=explanation[:1000],
            source=self.group,
            topic=record.topic,
            partition=record.partition,
            offset=record.offset,
            size=len(record.value),
            value=None if content is None else base64.b64encode(content).decode(),
            signature=signature[:1024].decode(errors="replace") if signature else None,
        )
        log.warning("dead letter", reason=reason, why=dead_letter.message, topic=record.topic, offset=record.offset)
        DEAD_LETTERS.labels(reason).inc()
        topic, value = self._settings.topics.dead_letters, encode(dead_letter)
        # Any worker may write one, so this is a checksum, and a dead letter's content is never trusted.
        message = build_event_message(b"reach.dead-letter", topic, reason, value, keys.sign("", topic, value), None)

        def handle_ack(error: ReachError | None) -> None:
            if error is None:
                record.mark_done()
            elif not record.revoked:
                log.error("cannot publish a dead letter; its offset stays uncommitted", error=error.message)
                asyncio.get_running_loop().call_later(
                    DEAD_LETTER_RETRY_S, self._publisher.enqueue_message, message, handle_ack
                )

        self._publisher.enqueue_message(message, handle_ack)

    async def on_partitions_revoked(self, revoked: Any) -> None:
        with contextlib.suppress(KafkaError, TimeoutError):
            async with asyncio.timeout(2):
                await self._commit_offsets()
        self._release_partitions()
        if revoked:
            # A broker serves no other request on a connection until its long poll ends, and that poll is now useless.
            close_fetch_connections(self._consumer)

    async def on_partitions_assigned(self, assigned: Any) -> None:
        self._release_partitions()
        self._partitions = {partition: PartitionProgress() for partition in assigned}
        self._progressed_at = time.monotonic()
        self.joined.set()

    def _release_partitions(self) -> None:
        for progress in self._partitions.values():
            progress.revoked = True
        self._partitions = {}

    async def _connect(self) -> None:
        await self._disconnect()
        # A pattern subscription discovers a new agent's or service's topic only when metadata is refreshed.
        self._broker = build_faststream_broker(self._settings, self._client_id, 2 if self._pattern else 10)
        subscriber = self._broker.subscriber(
            *(Topic(name, declare=False) for name in self._topics),
            pattern=self._pattern,
            group_id=self.group,
            listener=self,
            ack_policy=AckPolicy.MANUAL,
            no_reply=True,
            auto_offset_reset="earliest",
            isolation_level="read_committed",
            session_timeout_ms=6000,
            heartbeat_interval_ms=self._heartbeat_ms,
            rebalance_timeout_ms=10_000,
            max_poll_interval_ms=3_600_000,  # Polling stops under backpressure, which must not evict the consumer.
            fetch_max_wait_ms=FETCH_WAIT_MS,
            consumer_timeout_ms=IDLE_FETCH_WAIT_MS,
            fetch_max_bytes=16 * 1024 * 1024,
            # An agent's results have one partition, and must not fall behind its invocations, which have several.
            max_partition_fetch_bytes=(4 if self._pattern else 1) * 1024 * 1024,
        )
        self._subscriber = subscriber
        await self._broker.start()

    async def _disconnect(self) -> None:
        broker, self._broker = self._broker, None
        if broker:
            await close_quietly(broker.stop(), 3.0)
        self._release_partitions()
        self.joined.clear()

    async def _connect_and_poll(self) -> None:
        """Poll until an error occurs. The next consumer resumes from the committed offsets, so nothing is skipped."""
        await retry_until_success(f"join {self.group} at {self._settings.kafka}", self._connect, KafkaError, OSError)
        fetcher = RecordFetcher(self._consumer, self._get_positions, self._handle_skipped_record)
        while True:
            await self._poll_once(fetcher)

    async def _poll_once(self, fetcher: RecordFetcher) -> None:
        while (
            self.unfinished_count - len(self._deferred) >= self._max_unfinished
            or sum(progress.unfinished_bytes for progress in self._partitions.values()) > MAX_UNFINISHED_BYTES
            or sum(len(progress.unloaded) for progress in self._partitions.values()) > MAX_UNLOADED_RECORDS
        ):
            await asyncio.sleep(0.005)
        timeout_ms = FOLLOW_UP_FETCH_MS if self._deferred else IDLE_FETCH_WAIT_MS if self._is_idle else IDLE_AFTER_MS
        records = await self._fetch_records(fetcher, timeout_ms)
        self._is_idle = not records and not fetcher.is_isolating
        set_fetch_wait(self._consumer, IDLE_FETCH_WAIT_MS if self._is_idle else FETCH_WAIT_MS)
        if self._deferred:
            records, self._deferred = self._deferred + records, []
        if records and self._get_linger_s:
            await self._deliver_and_linger(fetcher, records, self._get_linger_s)
        elif records:
            await self._deliver_records(records)

    async def _deliver_and_linger(
        self, fetcher: RecordFetcher, records: list[ConsumedRecord], get_linger_s: Callable[[int], float]
    ) -> None:
        # `records` came from one broker. Adding the others' puts most calls' events in one batch.
        await asyncio.sleep(OTHER_BROKERS_WAIT_S)
        records += await self._fetch_records(fetcher, FOLLOW_UP_FETCH_MS)
        if len(records) >= self._max_records or sum(len(record.value) for record in records) >= FULL_BATCH_BYTES:
            await self._deliver_records(records)
            return
        # Without the pause, aiokafka would prefetch each partition at a different time, and keep polling idle ones.
        self._consumer.pause(*self._consumer.assignment())
        await self._deliver_records(records)
        await asyncio.sleep(get_linger_s(len(records)))
        self._consumer.resume(*self._consumer.paused())

    async def _fetch_records(self, fetcher: RecordFetcher, timeout_ms: int) -> list[ConsumedRecord]:
        records = []
        for partition, raw_records in (await fetcher.fetch_records(timeout_ms, self._max_records)).items():
            progress = self._partitions[partition]
            records += [ConsumedRecord(raw, progress) for raw in raw_records]
        return records

    async def _deliver_records(self, records: list[ConsumedRecord]) -> None:
        try:
            await self._handle_batch(records)
        except Exception as error:
            if len(records) == 1:
                log.exception("cannot handle a record", topic=records[0].topic, offset=records[0].offset)
                self.publish_dead_letter(records[0], "unhandled", f"Handling it raised {type(error).__name__}.")
                return
            # Handling a record twice is always safe; losing its neighbours is not.
            for record in records:
                await self._deliver_records([record])

    def _get_positions(self) -> dict[Any, int | None]:
        return {partition: progress.next_offset for partition, progress in self._partitions.items()}

    def _handle_skipped_record(self, partition: Any, offset: int, error: Exception) -> None:
        placeholder = SimpleNamespace(**partition._asdict(), offset=offset, value=None, headers=(), timestamp=0)
        record = ConsumedRecord(placeholder, self._partitions[partition])
        self.publish_dead_letter(record, "undecodable", f"Its batch cannot be decoded: {error!r}")

    async def _commit_offsets(self) -> None:
        # A change of subscription removes the assignment shortly before the listener is called.
        owned = self._consumer.assignment() if self._partitions else ()
        partitions = {partition: progress for partition, progress in self._partitions.items() if partition in owned}
        advanced_offsets = {
            partition: progress.safe_offset
            for partition, progress in partitions.items()
            if progress.safe_offset != progress.committed
        }
        if advanced_offsets:
            await self._consumer.commit(advanced_offsets)
            for partition, offset in advanced_offsets.items():
                partitions[partition].committed = offset
        if partitions != self._partitions or (partitions and self._consumer.assignment() != partitions.keys()):
            return
        lag = self.lag
        LAG.labels(self.group).set(lag)
        if advanced_offsets or (self.joined.is_set() and not lag and self._is_fetching()):
            self._progressed_at = time.monotonic()

    def _is_fetching(self) -> bool:
        # A lag of zero means nothing unless the broker still answers; this is the time of its last fetch reply.
        polled_ms = [self._consumer.last_poll_timestamp(partition) or 0 for partition in self._partitions]
        return not polled_ms or time.time() - min(polled_ms) / 1000 < 10
