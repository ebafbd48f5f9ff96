"""A worker's start-up checks: validate its key and contract, and resolve its backend's address."""

import asyncio
import hashlib
from contextlib import suppress
from pathlib import Path

import structlog
from aiokafka import AIOKafkaConsumer
from aiokafka.errors import KafkaError

from reach.kafka.login_errors import find_login_error
from reach.kafka.offset_ranges import fetch_offset_ranges
from reach.kafka.topic_reader import open_topic_consumer
from reach.protocol import keys
from reach.protocol.errors import Forbidden, NotFound, ReachError, Unavailable
from reach.runtime.hub_client import HubClient
from reach.runtime.settings import ConnectionSettings, get_state_directory
from reach_connector.loader import load_service
from reach_connector.runtime.hub_api import send_hello
from reach_connector.service.service import Service

log = structlog.get_logger()


async def skip_earlier_calls(settings: ConnectionSettings, service: str, version: str, since: float) -> None:
    """Commit a new version's consumer group at the timestamp `since`, so that it skips older versions' calls.

    Existing offsets are not changed.
    """
    topic = settings.topics.get_invocations_topic(service)
    group = settings.topics.get_connector_group_id(service, version)
    # After any failure, such as a commit to a group that has members, reading from the beginning is still correct.
    with suppress(KafkaError, ReachError, TimeoutError):
        async with asyncio.timeout(10), open_topic_consumer(settings, topic) as reader:
            offset_ranges = await fetch_offset_ranges(reader, reader.assignment(), since)
            if not any(offsets.stop for offsets in offset_ranges.values()):
                return
            async with AIOKafkaConsumer(
                **settings.build_kafka_options(), group_id=group, enable_auto_commit=False
            ) as consumer:
                if uncommitted := {
                    partition: offsets.start
                    for partition, offsets in offset_ranges.items()
                    if await consumer.committed(partition) is None
                }:
                    consumer.assign(list(uncommitted))
                    await consumer.commit(uncommitted)


async def _check_kafka_access(settings: ConnectionSettings, service: str) -> None:
    """Raise if Kafka rejects the login or lacks an ACL. The worker would otherwise retry for ever, as in an outage."""
    if (login_error := await find_login_error(settings)) and not isinstance(login_error, Unavailable):
        raise login_error
    topic = settings.topics.get_invocations_topic(service)
    with suppress(Unavailable, NotFound, TimeoutError):
        async with asyncio.timeout(5), open_topic_consumer(settings, topic):
            pass


async def prepare_service(
    settings: ConnectionSettings, key: str, path: Path, endpoint: str | None, name: str | None
) -> Service:
    """Load the service at `path`, and check `key` and the contract. Raises Forbidden or Conflict on a mismatch.

    The backend's address is `endpoint`, else the one given at registration, else the file's own.
    """
    service = load_service(path, endpoint=endpoint, name=name)
    spec, identity = service.spec, keys.parse_identity(key)
    if (identity.kind, identity.name) != ("connector", spec.service_name):
        raise Forbidden(
            f"REACH_KEY is the key of the {identity.kind} {identity.name}, not of the connector {spec.service_name}."
        )
    if settings.is_kafka_secured:
        await _check_kafka_access(settings, spec.service_name)
    # Cached on disk, so that a start while the hub is down never falls back to an address that was overridden.
    cache_key = hashlib.sha256(f"{settings.url} {spec.service_name} {spec.version}".encode()).hexdigest()[:24]
    endpoint_file = get_state_directory() / "endpoints" / cache_key
    hub = HubClient(settings, key)
    try:
        hello_reply = await send_hello(hub, spec)
        registered_endpoint = hello_reply.endpoint
        await skip_earlier_calls(settings, spec.service_name, spec.version, hello_reply.calls_since)
        with suppress(OSError):  # A read-only container must be given --endpoint.
            if registered_endpoint:
                endpoint_file.parent.mkdir(parents=True, exist_ok=True)
                endpoint_file.write_text(registered_endpoint)
            else:
                endpoint_file.unlink(missing_ok=True)
    except Unavailable as error:
        log.warning("starting without the hub", error=error.message)
        registered_endpoint = endpoint_file.read_text() if endpoint_file.exists() else None
    finally:
        await hub.close()
    if registered_endpoint and not endpoint:
        return load_service(path, endpoint=registered_endpoint, name=name)
    return service
