"""Restores the catalog changes made since the backup, so that revoked keys and removed rules do not return."""

from reach.domain.catalog.items import HEAD_KEY
from reach.protocol import json_codec
from reach.settings import Settings
from reach.storage.catalog.follower import CatalogFollower, CatalogRecord
from reach.storage.catalog.store import LOCK_CATALOG
from reach.storage.database import Database

UPSERT_IF_NEWER = """
    insert into catalog (key, revision, item) values (%s, %s, %s)
    on conflict (key) do update set revision = excluded.revision, item = excluded.item
    where catalog.revision < excluded.revision
"""


async def read_published_catalog(settings: Settings) -> tuple[dict[str, CatalogRecord], int]:
    """Return the latest record of each key on the catalog topic, and the number of records with invalid signatures."""
    follower, latest = CatalogFollower(settings, settings.build_signer()), dict[str, CatalogRecord]()
    follower.on_record = lambda record: latest.update({record.key: record})
    await follower.read_once()
    return latest, follower.unverified_record_count


async def roll_catalog_forward(records: dict[str, CatalogRecord], database: Database) -> int:
    """Store each of `records` that is newer than its row, and return how many were."""
    if not records:
        return 0
    rows = [
        (record.key, record.revision, record.item and json_codec.encode(record.item).decode())
        for record in records.values()
        if record.key != HEAD_KEY
    ]
    async with database.transaction() as connection, connection.cursor() as cursor:
        await cursor.execute(LOCK_CATALOG)
        await cursor.executemany(UPSERT_IF_NEWER, rows)
        restored_count = cursor.rowcount
        await cursor.execute(UPSERT_IF_NEWER, (HEAD_KEY, max(record.revision for record in records.values()), None))
    return restored_count
