"""Topic creation, and queries about offsets and consumer groups."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any

from aiokafka import errors as kafka_errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from reach.kafka.login_errors import find_login_error
from reach.protocol import limits
from reach.protocol.errors import Unavailable
from reach.runtime.settings import ConnectionSettings
from reach.runtime.tasks import close_quietly

MAX_REPLICAS = 3


@asynccontextmanager
async def open_admin(settings: ConnectionSettings) -> AsyncIterator[Any]:
    """Yield a started admin client. Raises Unavailable on any Kafka or network error, also within the block."""
    admin = AIOKafkaAdminClient(**settings.build_kafka_options())
    try:
        await admin.start()
        yield admin
    except (kafka_errors.KafkaError, OSError) as error:
        cause = await find_login_error(settings)
        raise Unavailable(str(cause or f"Kafka at {settings.kafka} did not answer: {error!r}")) from error
    finally:
        await close_quietly(admin.close())


async def create_topics(
    settings: ConnectionSettings, names: Iterable[str], *, partitions: int, retention_s: float
) -> None:
    """Create the topics in `names` that are missing, and wait until the brokers list them. Raises Unavailable.

    Each gets three replicas, or one on each broker of a smaller cluster. Brokers that are down are counted.
    """
    names = list(names)
    async with open_admin(settings) as admin:
        existing = {topic["topic"]: topic["partitions"] for topic in await admin.describe_topics()}
        missing = [name for name in names if name not in existing]
        if not missing:
            return
        # Metadata lists only live brokers, but a KRaft controller refuses only more replicas than registered brokers.
        # A ZooKeeper cluster counts live ones, so the catalog topic's replica count is the minimum.
        catalog_replicas = max((len(part["replicas"]) for part in existing.get(settings.topics.catalog, ())), default=1)
        for replicas in range(MAX_REPLICAS, min(catalog_replicas, MAX_REPLICAS) - 1, -1):
            new_topics = [_describe_new_topic(settings, name, partitions, replicas, retention_s) for name in missing]
            # create_topics reports errors without raising them.
            errors = [
                (name, kafka_errors.for_code(code), reason)
                for name, code, *reason in (await admin.create_topics(new_topics)).topic_errors
                if code not in (0, kafka_errors.TopicAlreadyExistsError.errno)
            ]
            if not any(error is kafka_errors.InvalidReplicationFactorError for _, error, _ in errors):
                break
        for name, error, reason in errors:
            raise Unavailable(f"Kafka will not create {name}: {error.__name__} {reason}")
        for _ in range(200):
            described = await admin.describe_topics(names)
            if all(topic["partitions"] and not topic["error_code"] for topic in described):
                return
            await asyncio.sleep(0.02)
        raise Unavailable(f"Kafka accepted {', '.join(names)}, but its brokers do not list them yet.")


def _describe_new_topic(
    settings: ConnectionSettings, name: str, partitions: int, replicas: int, retention_s: float
) -> Any:
    topics = settings.topics
    configs = {
        # Deadlines count from the broker's clock, which a sender cannot set.
        "message.timestamp.type": "LogAppendTime",
        "max.message.bytes": str(limits.RECORD_BYTES + 1024 * 1024),
        "min.insync.replicas": str(max(1, replicas - 1)),
    }
    if name == topics.catalog:
        configs.update({"cleanup.policy": "compact", "segment.ms": "86400000"})
    else:
        configs["retention.ms"] = str(int(retention_s * 1000))
    is_reply_topic = name.startswith((topics.get_results_topic(""), topics.get_verify_topic("")))
    is_ordered = is_reply_topic or name in (topics.catalog, topics.dead_letters, topics.events)
    return NewTopic(name, 1 if is_ordered else partitions, replicas, topic_configs=configs)


async def list_group_members(settings: ConnectionSettings, prefix: str) -> list[str]:
    """Return the client id of every member of the consumer groups whose ids begin with `prefix`."""
    async with open_admin(settings) as admin:
        groups = [group for group, *_ in await admin.list_consumer_groups() if group.startswith(prefix)]
        replies = [reply for group in groups for reply in await admin.describe_consumer_groups([group])]
    return [member[1] for reply in replies for group in reply.groups for member in group[5]]
