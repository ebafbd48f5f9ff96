"""Fixtures for an empty, migrated database. A conftest.py imports those that its directory needs."""

import secrets

import psycopg
import pytest

from reach.settings import Settings
from reach.storage.database import Database
from reach.storage.migrations.migrate import migrate_tables


@pytest.fixture
def settings(services):
    """Settings with a new database and topic prefix, which no process uses."""
    name, server = f"history_{secrets.token_hex(4)}", services.env["REACH_POSTGRES"]
    url = psycopg.conninfo.make_conninfo(server, dbname=name)
    with psycopg.connect(server, autocommit=True) as admin:
        admin.execute(f"create database {name}")
        migrate_tables(url)
        yield Settings(kafka=services.env["REACH_KAFKA"], postgres=url, secret="s" * 32, environment=name)
        admin.execute(f"drop database {name} with (force)")


@pytest.fixture
async def database(settings):
    async with Database(settings.get_required("postgres")) as database:
        yield database
