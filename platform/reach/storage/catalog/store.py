"""Commits catalog changes to PostgreSQL and publishes them to Kafka. An advisory lock serializes all changes."""

import asyncio
from collections.abc import Callable
from typing import Any

from reach.domain.access.actor import Actor
from reach.domain.catalog.items import HEAD_KEY, CatalogChanges, CatalogItem
from reach.domain.catalog.state import Catalog
from reach.kafka.publisher import Publisher
from reach.protocol import json_codec, limits
from reach.protocol.errors import TooLarge, Unavailable
from reach.protocol.messages import MessageSigner
from reach.protocol.structs import encode
from reach.storage.audit import write_audit_record
from reach.storage.catalog.follower import CatalogFollower, CatalogRecord
from reach.storage.database import Connection, Database

PUBLISH_TIMEOUT_S = 8.0
LOCK_CATALOG = "select pg_advisory_xact_lock(1, 1)"
UPSERT_ITEMS = """
    insert into catalog (key, revision, item)
    select key, %s, item from unnest(%s::text[], %s::text[]) as changed (key, item)
    on conflict (key) do update set revision = excluded.revision, item = excluded.item
"""
SELECT_REVISION = "select coalesce(max(revision), 0) as revision from catalog"
SELECT_ITEMS_SINCE = "select key, revision, item from catalog where revision > %s order by revision, key = 'head', key"


class CatalogStore:
    def __init__(
        self, database: Database, follower: CatalogFollower, publisher: Publisher, signer: MessageSigner
    ) -> None:
        self._database = database
        self._follower = follower
        self._publisher = publisher
        self._signer = signer
        # Taken before the advisory lock, so that waiters hold no database connection.
        self._lock = asyncio.Lock()

    async def commit_changes(
        self,
        actor: Actor | str,
        action: str | None,
        subject: str,
        propose: Callable[[Catalog], CatalogChanges],
        *,
        reason: str | None = None,
    ) -> CatalogChanges:
        """Commit the changes that `propose` returns for the current catalog, and return them once Kafka has them.

        Write an audit record with `action` and `reason`, unless `action` is None. Raise TooLarge for an oversized item,
        and Unavailable if PostgreSQL or Kafka fails; the message says whether the change was committed.
        """
        async with self._lock:
            async with self._database.transaction() as connection:
                await connection.execute(LOCK_CATALOG)
                await self._publish_items(connection)
                if isinstance(actor, str) or not actor.is_platform_admin:
                    self._follower.check_readable()  # Only an administrator may overwrite an unreadable record.
                changes = propose(self._follower.catalog)
                if not changes:
                    return changes
                items = [item and _encode_item(item) for item in changes.values()]
                # A committed item that Kafka rejects would block every later change.
                if any(item and len(item.encode()) > limits.CATALOG_ITEM_BYTES for item in items):
                    raise TooLarge(f"The change is over the limit of {limits.CATALOG_ITEM_BYTES} bytes for one item.")
                revision = self._follower.catalog.revision + 1
                await connection.execute(UPSERT_ITEMS, (revision, [*changes, HEAD_KEY], [*items, None]))
                if action:
                    catalog = self._follower.catalog
                    detail = _summarize_changes(catalog, changes) | ({"reason": reason} if reason else {})
                    services = _list_changed_services(catalog, changes)
                    await write_audit_record(connection, actor, action, subject, detail, services=services)
            try:
                await self._publish_in_transaction()
            except Unavailable as error:
                raise Unavailable(f"The change is stored, and takes effect once Kafka is back. {error}") from error
        return changes

    async def publish_pending(self, *, republish_all: bool = False) -> None:
        """Publish the committed changes that Kafka lacks. With `republish_all`, re-sign and publish every item."""
        [stored] = await self._database.fetch_rows(SELECT_REVISION)
        if republish_all or stored["revision"] != self._follower.catalog.revision:
            async with self._lock:
                await self._publish_in_transaction(republish_all)

    async def _publish_in_transaction(self, republish_all: bool = False) -> None:
        async with self._database.transaction() as connection:
            await connection.execute(LOCK_CATALOG)
            await self._publish_items(connection, republish_all)

    async def _publish_items(self, connection: Connection, republish_all: bool = False) -> None:
        """Publish the rows that Kafka lacks, and wait until the follower has applied them."""
        catalog = self._follower.catalog
        [(stored_revision,)] = await (await connection.execute(SELECT_REVISION)).fetchall()
        if stored_revision == catalog.revision and not republish_all:
            return
        await self._follower.synchronize()
        if stored_revision < catalog.revision:
            raise Unavailable(
                f"Kafka holds catalog revision {catalog.revision}, and PostgreSQL only {stored_revision}. "
                "After restoring PostgreSQL, stop the platform and run `reach recover`."
            )
        cursor = await connection.execute(SELECT_ITEMS_SINCE, (0 if republish_all else catalog.revision,))
        records = (
            CatalogRecord(key=key, revision=revision, item=item and json_codec.decode(item))
            for key, revision, item in await cursor.fetchall()
        )
        topic = self._signer.topics.catalog
        messages = (self._signer.sign_event(b"reach.catalog", topic, record.key, encode(record)) for record in records)
        try:
            await asyncio.wait_for(self._publisher.publish_messages(messages), PUBLISH_TIMEOUT_S)
        except TimeoutError:
            raise Unavailable(f"Kafka did not acknowledge the catalog change within {PUBLISH_TIMEOUT_S:g} s.") from None
        await self._follower.synchronize()


def _encode_item(item: CatalogItem) -> str:
    """Omit unused fields, so that during an upgrade older processes can parse items that need no new feature."""
    fields = type(item).model_fields.items()
    unused = {name for name, field in fields if not field.default and getattr(item, name) == field.default}
    return json_codec.encode(item, exclude=unused, exclude_none=True).decode()


def _summarize_changes(catalog: Catalog, changes: CatalogChanges) -> dict[str, Any]:
    """Return the audit detail for `changes`: each item in full, except tools, which are only counted."""
    summary: dict[str, Any] = {key: item for key, item in changes.items() if not key.startswith(("tool/", "retired/"))}
    tool_count = sum(key.startswith("tool/") for key in changes)
    for key, item in summary.items():
        if rule := (key.startswith("rule/") and (item or catalog.rules.get(key.removeprefix("rule/")))):
            summary[key] = f"{'added' if item else 'removed'} {rule.text}"
    return summary | ({"tools": tool_count} if tool_count else {})


def _list_changed_services(catalog: Catalog, changes: CatalogChanges) -> set[str]:
    """Return the services that `changes` belong to, or none if any of the changes belongs to the whole platform."""
    services = set()
    for key in changes:
        match key.split("/"):
            case ["release" | "tool", release_name, *_]:
                services.add(release_name.partition("@")[0])
            case ["principal" | "removed", "connector", service]:
                services.add(service)
            case ["retired", _]:
                pass  # It accompanies a change to its release.
            case ["disabled", tool_id] if tool_id in catalog.tool_versions:
                services.add(catalog.tool_versions[tool_id][0].service)
            case _:
                return set()
    return services
