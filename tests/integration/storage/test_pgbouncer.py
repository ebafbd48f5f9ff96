"""The connection pool behind PgBouncer in transaction mode, and on a direct connection."""

import asyncio
from urllib.parse import urlsplit

import psycopg
import pytest

from reach.protocol.errors import Unavailable
from reach.storage.database import Database
from reach.storage.migrations.migrate import migrate_tables
from support.pgbouncer import run_pgbouncer
from support.platform import create_installation_env

READ_TIMEOUT = "show idle_in_transaction_session_timeout"


@pytest.fixture
def urls(services, tmp_path):
    direct_url = create_installation_env(services)["REACH_POSTGRES"]
    with run_pgbouncer(tmp_path, direct_url, pool_size=2) as pooled_url:
        yield {"direct": direct_url, "pooled": pooled_url}


async def fetch_value(connection, query):
    return (await (await connection.execute(query)).fetchone())[0]


@pytest.mark.parametrize(("route", "is_prepared"), [("direct", True), ("pooled", False)])
async def test_statements_are_prepared_only_on_a_direct_connection(urls, route, is_prepared):
    async with Database(urls[route], pool_size=4) as database:
        rows = await asyncio.gather(*(database.fetch_rows("select %s::int as n", [n]) for n in range(100)))
        assert rows == [[{"n": n}] for n in range(100)]
        counts = [await database.fetch_rows("select count(*) from pg_prepared_statements") for _ in range(4)]
        assert any(row["count"] for [row] in counts) is is_prepared
        async with database.transaction() as connection:
            assert await fetch_value(connection, READ_TIMEOUT) == "15s"


async def test_no_session_state_reaches_the_poolers_other_clients(urls):
    await asyncio.to_thread(migrate_tables, urls["pooled"])
    async with Database(urls["pooled"]) as database, database.transaction():
        pass
    async with await psycopg.AsyncConnection.connect(urls["pooled"], autocommit=True) as other:
        for _ in range(2):
            assert await fetch_value(other, READ_TIMEOUT) == "0"
            assert await fetch_value(other, "select count(*) from pg_prepared_statements") == 0


async def test_a_database_replaced_behind_an_open_connection_is_validated_again(services, urls):
    async def require_marker(connection):
        if not await fetch_value(connection, "select to_regclass('marker')"):
            raise Unavailable("The marker is lost.")

    with psycopg.connect(urls["direct"]) as direct:
        direct.execute("create table marker ()")
    async with Database(urls["pooled"], pool_size=1, validate=require_marker) as database:
        async with database.transaction() as original_connection:
            pass
        name = urlsplit(urls["direct"]).path[1:]
        with psycopg.connect(services.env["REACH_POSTGRES"], autocommit=True) as server:
            server.execute(f"drop database {name} with (force)")
            server.execute(f"create database {name}")
        with pytest.raises(Unavailable, match="marker is lost"):
            async with database.transaction():
                pass
        assert not original_connection.closed
