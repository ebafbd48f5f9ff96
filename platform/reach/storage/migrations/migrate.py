"""Upgrades the PostgreSQL schema and creates the Kafka topics. Both are idempotent and safe to run concurrently."""

from collections.abc import Iterable
from pathlib import Path

import psycopg
import sqlalchemy
from alembic import command
from alembic.config import Config

from reach.kafka.admin import create_topics
from reach.kafka.user_provisioning import provision_users
from reach.protocol.errors import Unavailable
from reach.protocol.kafka_users import KafkaUser
from reach.settings import Settings


def build_alembic_config() -> Config:
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    return config


def migrate_tables(url: str) -> None:
    """Upgrade the database at `url` to the latest revision. Raise Unavailable if it cannot be reached."""
    # Behind a connection pooler, a prepared statement would stay in the server session and collide with a later one.
    engine = sqlalchemy.create_engine(
        "postgresql+psycopg://", creator=lambda: psycopg.connect(url, connect_timeout=5, prepare_threshold=None)
    )
    try:
        with engine.begin() as connection:
            connection.exec_driver_sql("select pg_advisory_xact_lock(1, 0)")
            config = build_alembic_config()
            config.attributes["connection"] = connection
            command.upgrade(config, "head")
    except sqlalchemy.exc.OperationalError as error:
        raise Unavailable(f"PostgreSQL cannot be reached: {str(error.orig).splitlines()[0]}") from error
    finally:
        engine.dispose()


async def ensure_topics(settings: Settings, names: Iterable[str]) -> None:
    """Create the missing topics among `names`, after provisioning the Kafka user that creates them."""

    async def list_platform_users() -> list[KafkaUser]:
        return settings.build_platform_kafka_users()

    if settings.kafka_admin:
        await provision_users(settings.as_kafka_admin(), list_platform_users, remove_others=False)
    await create_topics(settings, names, partitions=settings.log.partitions, retention_s=settings.retention.topics)


def list_principal_topics(settings: Settings, kind: str, name: str) -> list[str]:
    topics = settings.topics
    if kind == "connector":
        # Under ACLs, `connector verify` may not create a topic for its replies.
        return topics.list_service_topics(name) if settings.has_kafka_login else [topics.get_invocations_topic(name)]
    return [topics.get_results_topic(name)] if kind == "agent" else []


def list_expected_topics(settings: Settings) -> list[str]:
    """Return the platform's own topics, and those of each agent and connector in PostgreSQL."""
    topics = settings.topics
    names = [topics.intents, topics.commands, topics.steps, topics.catalog, topics.dead_letters, topics.marks]
    names.append(topics.events)
    with psycopg.connect(settings.get_required("postgres"), connect_timeout=5) as connection:
        for (key,) in connection.execute("select key from catalog where key like 'principal/%' and item is not null"):
            _, kind, name = key.split("/")
            names += list_principal_topics(settings, kind, name)
    return names
