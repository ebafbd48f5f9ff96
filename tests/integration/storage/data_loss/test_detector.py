"""Processes refuse a database that has lost commits, and accept any other. test_compose.py restores a real dump."""

import asyncio
import secrets

import psycopg
import pytest

from reach.protocol.errors import Unavailable
from reach.settings import Settings
from reach.storage.data_loss import detector, watermark
from reach.storage.migrations.migrate import ensure_topics, migrate_tables
from reach.storage.process_context import open_process_context
from support.platform import create_installation_env


def execute_sql(settings, statement):
    with psycopg.connect(settings.get_required("postgres"), autocommit=True) as connection:
        connection.execute(statement)


@pytest.fixture
async def settings(services):
    env = create_installation_env(services)
    values = {name: env[f"REACH_{name.upper()}"] for name in ("kafka", "redis", "postgres", "environment")}
    settings = Settings(**values, secret=secrets.token_hex(32))
    migrate_tables(env["REACH_POSTGRES"])
    await ensure_topics(settings, [settings.topics.catalog, settings.topics.marks])
    return settings


@pytest.fixture
async def context(settings):
    async with open_process_context(settings) as context:
        yield context


def create_detector(settings, context):
    return detector.DataLossDetector(settings, context.signer, context.publisher, pool_size=2)


async def publish_marks(context, *marks):
    await context.publisher.publish_messages(watermark.build_message(context.signer, value) for value in marks)


async def is_refused(database):
    async with asyncio.timeout(60):
        while True:
            try:
                await database.execute("select from ledger")
            except Unavailable as error:
                if error.message == detector.DATA_LOSS_MESSAGE:
                    return True
                await asyncio.sleep(0.05)  # Retry after a broken or slow connection.
            else:
                return False


async def test_a_new_process_refuses_only_a_database_that_is_behind_kafka(settings, context):
    await publish_marks(context, *range(1, 1000), 1001, 1000)
    forged = watermark.build_message(context.signer, 1)._replace(value=b"5000")
    await context.publisher.publish_messages([forged])
    execute_sql(settings, "update ledger_mark set mark = 1000")
    watching = create_detector(settings, context)
    async with watching.database as database:
        assert await is_refused(database)
        with pytest.raises(Unavailable, match="reach recover"):
            await watching.advance_watermark()
        assert await is_refused(database)  # The check did not advance the mark.
    for stored in (1001, 1002):  # A crash can come between the commit and the record.
        execute_sql(settings, f"update ledger_mark set mark = {stored}")
        async with create_detector(settings, context).database as database:
            assert not await is_refused(database)


async def test_running_process_detects_mark_regression_but_tolerates_reconnection(settings, context, monkeypatch):
    def reconnect():
        others = "datname = current_database() and pid <> pg_backend_pid()"
        execute_sql(settings, f"select pg_terminate_backend(pid, 30000) from pg_stat_activity where {others}")

    watching = create_detector(settings, context)
    async with watching.database as database:
        assert not await is_refused(database)
        await watching.advance_watermark()
        async with asyncio.timeout(60):
            while await watermark.read_from_kafka(settings) != 1:
                await asyncio.sleep(0.05)
        reconnect()
        assert not await is_refused(database)

        execute_sql(settings, "update ledger_mark set mark = 0")  # While connections are open.
        with pytest.raises(Unavailable, match="reach recover"):
            await watching.advance_watermark()
        assert await is_refused(database)
        execute_sql(settings, "update ledger_mark set mark = 1")
        assert not await is_refused(database)

        # While this process was disconnected, others advanced the mark; then the database reverted to the old one.
        await publish_marks(context, 50)
        monkeypatch.setattr(detector, "STALE_AFTER_S", 0)
        reconnect()
        assert await is_refused(database)
