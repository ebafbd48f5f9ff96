"""The adapter for request and reply over a backend's Kafka topics."""

import asyncio
import secrets
from typing import Any

import structlog
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.errors import KafkaError, MessageSizeTooLargeError, TopicAuthorizationFailedError

from reach.kafka.compat import abort_producer, load_topic_metadata
from reach.manifest.entry import EntryError
from reach.manifest.tool_types import KafkaEntry
from reach.protocol import json_codec
from reach.protocol.expressions import format_text
from reach.runtime.tasks import close_quietly
from reach_connector.auth import Credentials, Request
from reach_connector.auth.oauth2 import OAuthClient
from reach_connector.auth.static import ApiKey, Basic, Bearer
from reach_connector.context import CallContext
from reach_connector.errors import BackendTimeout, NotSent
from reach_connector.manifest.adapters.base import Adapter
from reach_connector.service.classification import Evidence, Observation
from reach_connector.service.reply import Reply, UnreadableReplyError, get_at_path
from reach_connector.transport.decoding import parse_json

log = structlog.get_logger()
STOP_TIMEOUT_S = 2.0


class RequestReplyChannel:
    """A producer and a consumer of one reply topic. Each replica reads the whole topic and keeps its own replies."""

    def __init__(self, tool: KafkaEntry, settings: dict[str, Any]) -> None:
        self._tool = tool
        self._settings = settings
        self._connect_lock = asyncio.Lock()
        self._consumer: Any = None
        self._reader_task: asyncio.Task[None] | None = None
        self._producer: Any = None
        self.pending_replies: dict[str, asyncio.Future[bytes]] = {}

    async def connect(self) -> Any:
        """Start the reader and the producer, unless they are running. Return the producer."""
        async with self._connect_lock:
            if self._reader_task is None or self._reader_task.done():
                await self._start_reader()
            if self._producer is None:
                # Without idempotence, the producer's retries could append a write twice.
                producer = AIOKafkaProducer(**self._settings, enable_idempotence=True)
                try:
                    await producer.start()
                except BaseException:
                    await close_quietly(producer.stop(), STOP_TIMEOUT_S)
                    raise
                self._producer = producer
            return self._producer

    async def discard_producer(self, producer: Any) -> None:
        """Close `producer` and drop its unacknowledged records, which it would otherwise send at any later time."""
        if producer is not None and self._producer is producer:
            self._producer = None
            await abort_producer(producer)

    async def _start_reader(self) -> None:
        await self._stop_reader()
        self._consumer = consumer = AIOKafkaConsumer(
            **self._settings,
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            isolation_level="read_committed",
            metadata_max_age_ms=5000,
            fetch_max_wait_ms=200,
        )
        await consumer.start()
        topics = await consumer.topics()
        for topic in (self._tool.request_topic, self._tool.reply_topic):
            if topic not in topics:
                raise NotSent(f"The topic {topic} does not exist, or this connector may not see it.")
        await load_topic_metadata(consumer, self._tool.reply_topic)
        await self._seek_to_end(consumer, consumer.partitions_for_topic(self._tool.reply_topic))
        self._reader_task = asyncio.create_task(self._read_replies(consumer))

    async def _seek_to_end(self, consumer: Any, partition_numbers: set[int]) -> None:
        """Assign `partition_numbers` and seek to their ends. Call this before a send, or a fast reply is missed."""
        partitions = [TopicPartition(self._tool.reply_topic, number) for number in partition_numbers]
        consumer.assign(partitions)
        for partition, offset in (await consumer.end_offsets(partitions)).items():
            consumer.seek(partition, offset)

    async def _read_replies(self, consumer: Any) -> None:
        try:
            while True:
                for records in (await consumer.getmany(timeout_ms=1000)).values():
                    for record in records:
                        reply_future = self.pending_replies.get(self._get_correlation_id(record))
                        if reply_future and not reply_future.done():
                            reply_future.set_result(record.value or b"null")
                await self._assign_new_partitions(consumer)
        # The next call starts a new consumer at the end offsets, past the unreadable record.
        except Exception as error:
            log.warning("reply topic unreadable", topic=self._tool.reply_topic, error=type(error).__name__)

    async def _assign_new_partitions(self, consumer: Any) -> None:
        topic, assigned = self._tool.reply_topic, consumer.assignment()
        partitions = {TopicPartition(topic, number) for number in consumer.partitions_for_topic(topic) or ()}
        if partitions - assigned:
            positions = {partition: await consumer.position(partition) for partition in assigned}
            consumer.assign(partitions | assigned)
            for partition, offset in positions.items():
                consumer.seek(partition, offset)

    def _get_correlation_id(self, record: Any) -> str:
        if not self._tool.correlation_field:
            return (dict(record.headers).get(self._tool.correlation_header) or b"").decode(errors="replace")
        try:
            data = parse_json(record.value or b"null", self._tool.reply_encoding)
            return str(get_at_path(data, self._tool.correlation_field))
        except UnreadableReplyError:
            return ""

    async def _stop_reader(self) -> None:
        if self._reader_task:
            self._reader_task.cancel()
        consumer, self._consumer, self._reader_task = self._consumer, None, None
        if consumer:
            await close_quietly(consumer.stop(), STOP_TIMEOUT_S)

    async def close(self) -> None:
        await self.discard_producer(self._producer)
        await self._stop_reader()


class KafkaAdapter(Adapter[KafkaEntry]):
    def prepare(self) -> None:
        if self.credentials.find_by_type((Bearer, ApiKey, OAuthClient)):
            raise EntryError("a token would stay in the topic for all to read; use basic (SASL), mtls or hmac", "auth")
        self._signers = Credentials([plugin for plugin in self.credentials.plugins if not isinstance(plugin, Basic)])

    async def open(self) -> None:
        await super().open()
        tool = self.tool
        topics = (tool.request_topic, tool.reply_topic, tool.correlation_header, tool.correlation_field)
        key = ("kafka", self.address, self.credentials.key, tool.reply_encoding, *topics)
        self._channel = self.resources.get_or_create(key, self._create_channel)

    def _create_channel(self) -> RequestReplyChannel:
        scheme, _, servers = self.address.partition("://")
        protocol = "SSL" if scheme == "kafkas" else "PLAINTEXT"
        settings: dict[str, Any] = {"bootstrap_servers": servers.rstrip("/").split(","), "security_protocol": protocol}
        if scheme == "kafkas":
            settings["ssl_context"] = self.credentials.get_tls_context(self.resources, self.tool.ca_file)
        if basic := self.credentials.find_by_type(Basic):
            settings["sasl_plain_username"], settings["sasl_plain_password"] = basic.login
            settings |= {"security_protocol": f"SASL_{protocol}", "sasl_mechanism": self.tool.sasl_mechanism}
        channel = RequestReplyChannel(self.tool, settings)
        self.resources.stack.push_async_callback(channel.close)
        return channel

    async def call(self, values: dict[str, Any], params: dict[str, Any], ctx: CallContext) -> Reply:
        tool, channel, correlation_id = self.tool, self._channel, secrets.token_hex(16)
        body, headers = self.split_values(values)
        request = self.build_base_request("POST", f"{self.address.rstrip('/')}/{tool.request_topic}", headers, ctx)
        request.headers |= {tool.correlation_header: correlation_id, tool.reply_topic_header: tool.reply_topic}
        if tool.correlation_field:
            body[tool.correlation_field] = correlation_id
        request.body = json_codec.encode(body)
        request = await self._signers.sign_request(request)
        try:
            async with asyncio.timeout(self.get_connect_timeout_s(ctx)):
                producer = await channel.connect()
        except (KafkaError, OSError) as error:
            raise NotSent(f"Cannot connect to {self.address}: {str(error) or 'no answer in time'}") from error
        channel.pending_replies[correlation_id] = reply_future = asyncio.get_running_loop().create_future()
        timeout_s = self.get_read_timeout_s(ctx)
        try:
            async with asyncio.timeout(timeout_s):
                await self._publish_request(producer, request, values.get(tool.key or ""))
                observation = Observation(Evidence.SUCCESS, Reply(parse_json(await reply_future, tool.reply_encoding)))
        except UnreadableReplyError as error:  # There is no status, so only the content could have proved success.
            summary = f"The backend answered, but {error}"
            observation = Observation(Evidence.UNEXPECTED_REPLY, Reply(None), summary, decode_error=str(error))
        except (MessageSizeTooLargeError, TopicAuthorizationFailedError) as error:
            observation = Observation(Evidence.REJECTION, Reply(None), f"Kafka refused the request: {error}")
        except KafkaError as error:
            await channel.discard_producer(producer)  # It does not recover from a sequence error.
            observation = Observation(
                Evidence.GATEWAY_ERROR, Reply(None), f"Kafka did not confirm the request: {error}"
            )
        except TimeoutError:
            raise BackendTimeout(f"No reply on {tool.reply_topic} within {timeout_s:g} s.") from None
        finally:
            del channel.pending_replies[correlation_id]
        return self.classify_observation(observation)

    async def _publish_request(self, producer: Any, request: Request, key: Any) -> None:
        try:
            await producer.send_and_wait(
                self.tool.request_topic,
                request.body,
                key=None if key is None else format_text(key).encode(),
                headers=[(name, value.encode()) for name, value in request.headers.items()],
            )
        except asyncio.CancelledError:
            if self.is_write:
                await self._channel.discard_producer(producer)
            raise
