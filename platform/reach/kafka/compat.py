"""Every use of aiokafka outside its documented API.

pyproject.toml bounds aiokafka's version for this module's sake. test_aiokafka_contract.py checks each
function against a real broker; run it before raising the bound.
"""

from typing import Any, NamedTuple

from aiokafka import conn as aiokafka_conn
from aiokafka import errors as kafka_errors
from aiokafka.client import ConnectionGroup
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.protocol import admin as admin_protocol
from aiokafka.protocol import types as wire_types
from aiokafka.protocol.api import RequestStruct, Response

from reach.runtime.tasks import close_quietly

__all__ = [
    "abort_producer",
    "admin_protocol",
    "close_fetch_connections",
    "define_request",
    "get_bootstrap_brokers",
    "load_topic_metadata",
    "parse_addresses",
    "probe_login",
    "send_admin_request",
    "set_fetch_wait",
    "wire_types",
]


async def abort_producer(producer: Any) -> None:
    """Close a started producer and discard its unacknowledged records, for which stop() would wait for ever."""
    accumulator, sender = producer._message_accumulator, producer._sender
    unsent = [*accumulator._pending_batches, *(batch for queue in accumulator._batches.values() for batch in queue)]
    sender.sender_task.remove_done_callback(sender._fail_all)
    accumulator.fail_all(kafka_errors.ProducerClosed())
    accumulator.reenqueue = lambda _: None  # A request in flight would retry its failed batch, and raise KeyError.
    for batch in unsent:
        for future in (batch.future, batch._drain_waiter):
            future.add_done_callback(lambda completed: completed.cancelled() or completed.exception())
    await close_quietly(sender.close(), 0.5)
    await close_quietly(producer.client.close(), 0.5)
    producer._closed = True


def set_fetch_wait(consumer: Any, wait_ms: int) -> None:
    """Change `fetch_max_wait_ms` of a started consumer, from its next fetch request on."""
    consumer._fetcher._fetch_max_wait_ms = wait_ms


def close_fetch_connections(consumer: Any) -> None:
    """Abandon the long polls in progress. The coordinator's connection stays open, and the others reopen on use."""
    for (_, group), connection in list(consumer._client._conns.items()):
        if group == ConnectionGroup.DEFAULT:
            connection.close()


async def load_topic_metadata(consumer: Any, *topics: str) -> None:
    """Make the consumer know the partitions of `topics`, in one request.

    Raises TopicAuthorizationFailedError, or KafkaConnectionError if no broker answers. The public `topics()` does not
    update the consumer, and cannot tell either case from a missing topic.
    """
    for update in [consumer._client.add_topic(topic) for topic in topics]:
        if not await update:
            raise kafka_errors.KafkaConnectionError("No broker answered the request for metadata.")
    if forbidden := consumer._client.cluster.unauthorized_topics.intersection(topics):
        raise kafka_errors.TopicAuthorizationFailedError(*forbidden)


def get_bootstrap_brokers(admin: Any) -> list[Any]:
    """Return the brokers in the first metadata reply of the started client `admin`, without a further request."""
    return sorted(admin._client.cluster.brokers())


def parse_addresses(bootstrap_servers: str | list[str]) -> list[tuple[str, int]]:
    """Return each (host, port) in `bootstrap_servers`, as aiokafka's clients parse them."""
    return [(host, port) for host, port, _ in collect_hosts(bootstrap_servers, randomize=False)]


async def probe_login(host: str, port: int, options: dict[str, Any]) -> None:
    """Connect and log in once. Raises the TLS or SASL error that the clients replace with KafkaConnectionError."""
    (await create_conn(host, port, **options)).close()


class _CheckedOAuthAuthenticator(aiokafka_conn.OAuthAuthenticator):  # type: ignore[misc]
    """Fails the login when the broker answers the token with an error (RFC 7628, section 3.2.2).

    aiokafka ignores that answer. Its clients then get empty metadata, and report every topic as missing.
    """

    async def step(self, payload: bytes | None) -> Any:
        if payload:
            raise kafka_errors.SaslAuthenticationFailed(payload.decode(errors="replace"))
        return await super().step(payload)


aiokafka_conn.OAuthAuthenticator = _CheckedOAuthAuthenticator


def define_request(name: str, api_key: int, request_schema: Any, response_schema: Any) -> Any:
    """Return the class for version 0 of a request that aiokafka lacks."""
    version = {"API_KEY": api_key, "API_VERSION": 0}
    response = type(f"{name}Response", (Response,), {**version, "SCHEMA": response_schema})
    return type(name, (RequestStruct,), {**version, "SCHEMA": request_schema, "RESPONSE_TYPE": response})


class _FixedVersionRequest(NamedTuple):
    request: Any

    def prepare(self, _broker_versions: object) -> Any:
        return self.request


async def send_admin_request(admin: Any, request: Any) -> Any:
    """Send a request of one fixed version to any broker, and return its response."""
    return await admin._send_request(_FixedVersionRequest(request))
