import json

import psycopg
import pytest
import sqlalchemy
from alembic import command

from reach.domain.ledger.entry import Entry
from reach.protocol.errors import Unavailable
from reach.storage.database import Database
from reach.storage.ledger.entry_cache import EntryCache
from reach.storage.ledger.transaction import LedgerTransaction
from reach.storage.migrations import migrate
from support.ledger_simulation import RELEASED_ROW
from support.platform import create_unique_name


async def test_after_the_migration_an_older_unknown_write_is_found_and_older_processes_stop(services):
    name, server = create_unique_name("migrated"), services.env["REACH_POSTGRES"]
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"create database {name}")
    url = psycopg.conninfo.make_conninfo(server, dbname=name)
    body = json.dumps({**json.loads(RELEASED_ROW), "outcome": {"status": "unknown"}})
    entry, config = Entry.from_json(body), migrate.build_alembic_config()
    engine = sqlalchemy.create_engine("postgresql+psycopg://", creator=lambda: psycopg.connect(url))
    with engine.begin() as config.attributes["connection"]:
        command.upgrade(config, "0005")
        config.attributes["connection"].exec_driver_sql(
            "insert into ledger values (%s, 'a', 'call', 'unknown', null, '{}', 'a:d', 0, 1e18, null, null, %s)",
            (entry.call.reach_id, body),
        )
        config.attributes["connection"].exec_driver_sql("insert into catalog values ('head', 7, null)")
    engine.dispose()
    migrate.migrate_tables(url)
    async with Database(url) as database, database.transaction() as connection:
        transaction = LedgerTransaction(connection, EntryCache())
        assert await transaction.find_writes(entry.join_key, 0) == [entry.call.reach_id]
        assert transaction.catalog_revision == 7
    async with Database(url) as database:
        for function in ("open_ledger", "lock_ledger_rows"):
            with pytest.raises(Unavailable, match="upgrade this process"):
                await database.execute(f"select from {function}('[]', '[]', '[]', 0)")
