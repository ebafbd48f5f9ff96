"""Replicates the catalog topic into an in-memory Catalog, without the hub or PostgreSQL.

An authentic record that cannot be parsed may be a deny rule or a revocation. Until a later record replaces or removes
it, `catch_up` and `check_readable` raise, so that the process authorizes nothing.
"""

import time
from collections.abc import Callable
from typing import Any, Self

import structlog
from pydantic import BaseModel, ValidationError

from reach.domain.catalog.items import HEAD_KEY, ITEM_TYPES, CatalogItem
from reach.domain.catalog.state import Catalog
from reach.kafka.topic_reader import TopicReader
from reach.protocol import json_codec
from reach.protocol.errors import NotFound, Unavailable, describe_validation_error
from reach.protocol.messages import SIGNATURE, MessageSigner
from reach.runtime.retry import retry_until_success
from reach.runtime.settings import ConnectionSettings
from reach.runtime.tasks import Batcher

log = structlog.get_logger()
CATCH_UP_TIMEOUT_S = 5.0
MAX_POLL_RECORDS = 32  # Validating a tool compiles its schemas.


class CatalogRecord(BaseModel):
    key: str
    revision: int
    # None deletes the key. Kafka tombstones are not used, because they cannot be signed.
    item: dict[str, Any] | None = None


class CatalogFollower:
    def __init__(self, settings: ConnectionSettings, signer: MessageSigner) -> None:
        self.catalog = Catalog()
        self.on_change: Callable[[], None] = lambda: None
        # Called for each record that is newer than the last one with its key.
        self.on_record: Callable[[CatalogRecord], None] = lambda _: None
        self.unverified_record_count = 0
        self.confirmed_at = float("-inf")  # Monotonic time at which the catalog was last known to be current.
        self.unreadable_records: dict[str, str] = {}  # Catalog key -> why its latest record cannot be parsed.
        # Keys whose latest record failed verification and is not yet logged.
        self._unverified_keys: set[bytes | None] = set()
        self._signer = signer
        self._reader = TopicReader(
            settings, settings.topics.catalog, self._handle_record, from_start=True, max_poll_records=MAX_POLL_RECORDS
        )
        self._sync_batcher: Batcher[None, None] = Batcher(self._read_to_end, max_batch_size=1_000_000)
        self._revisions: dict[str, int] = {}
        self._staged_items: dict[str, tuple[int, CatalogItem | None]] = {}

    async def __aenter__(self) -> Self:
        await retry_until_success("read the catalog topic", self._reader.start, Unavailable, NotFound)
        await retry_until_success("read the catalog topic", self.synchronize, Unavailable)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._sync_batcher.close()
        await self._reader.stop()

    async def read_once(self) -> Catalog:
        """Read the topic to its end, close the follower and return the catalog.

        Raise Unavailable or NotFound without retrying, as CLI commands require.
        """
        try:
            await self._reader.start()
            await self.synchronize()
        finally:
            await self.__aexit__()
        return self.catalog

    async def catch_up(self) -> None:
        """Apply every change that was in Kafka before this call.

        Raise Unavailable if Kafka does not respond or a record is unreadable.
        """
        await self.synchronize()
        self.check_readable()

    async def synchronize(self) -> None:
        """Like `catch_up`, but tolerate unreadable records, so that a process can start and can replace them."""
        await self._sync_batcher.submit(None)

    def check_readable(self) -> None:
        """Raise Unavailable if the latest record of any key could not be parsed. Performs no I/O."""
        if self.unreadable_records:
            key, reason = next(iter(self.unreadable_records.items()))
            remedy = f", or run `reach policy remove {key.removeprefix('rule/')}`" if key.startswith("rule/") else ""
            raise Unavailable(
                f"This process cannot parse the catalog record {key} ({reason}), so it authorizes no call. "
                f"Upgrade the process and its time zone data{remedy}.",
                code="catalog_unreadable",
            )

    async def _read_to_end(self, _: list[None]) -> None:
        started_at = time.monotonic()
        try:
            await self._reader.catch_up(CATCH_UP_TIMEOUT_S)
        except TimeoutError:
            raise Unavailable("Kafka did not deliver the catalog in time.") from None
        self.confirmed_at = started_at
        if self._unverified_keys:
            log.warning(
                "ignoring catalog records that this platform secret did not sign", keys=len(self._unverified_keys)
            )
            self._unverified_keys.clear()

    def _handle_record(self, message: Any) -> None:
        if not self._signer.keyring.is_signed_by_platform(
            message.topic, message.value or b"", dict(message.headers).get(SIGNATURE)
        ):
            self.unverified_record_count += 1
            self._unverified_keys.add(message.key)
            return
        self._unverified_keys.discard(message.key)  # After a secret rotation, the hub signs every key again.
        try:
            record = json_codec.decode_model(CatalogRecord, message.value)
        except ValidationError as error:
            self._mark_unreadable((message.key or b"").decode(errors="replace"), describe_validation_error(error))
            return
        if record.revision <= self._revisions.get(record.key, 0):
            return  # A duplicate, or a replay of an old record.
        self._revisions[record.key] = record.revision
        self.on_record(record)
        if record.key == HEAD_KEY:
            self.unreadable_records.pop(HEAD_KEY, None)
            self._apply_staged_items(record.revision)
        else:
            self._stage_item(record)

    def _stage_item(self, record: CatalogRecord) -> None:
        kind, item = record.key.partition("/")[0], None
        self._staged_items.pop(record.key, None)
        if record.item is not None:
            try:
                if kind not in ITEM_TYPES:
                    self._mark_unreadable(record.key, f"the item type {kind!r} is unknown to this version")
                    return
                item = ITEM_TYPES[kind].model_validate(record.item)
            except ValidationError as error:
                if kind == "lesson":  # Lessons affect ranking, not authorization.
                    log.warning(
                        "ignoring an unreadable lesson", key=record.key, reason=describe_validation_error(error)
                    )
                    return
                self._mark_unreadable(record.key, describe_validation_error(error))
                if kind == "principal":  # The record may revoke a key, so the earlier one must not authenticate.
                    self.catalog.apply_changes({record.key: None}, self.catalog.revision)
                return
        self._staged_items[record.key] = (record.revision, item)

    def _mark_unreadable(self, key: str, reason: str) -> None:
        log.error("cannot parse a catalog record; authorizing no call until it is replaced", key=key, reason=reason)
        self.unreadable_records[key] = reason

    def _apply_staged_items(self, head_revision: int) -> None:
        ready_keys = [key for key, (revision, _) in self._staged_items.items() if revision <= head_revision]
        # Apply in revision order, so that all readers compute the same revision numbers despite topic compaction.
        by_revision: dict[int, dict[str, CatalogItem | None]] = {head_revision: {}}
        for key in ready_keys:
            revision, item = self._staged_items.pop(key)
            self.unreadable_records.pop(key, None)
            if key.partition("/")[0] in ITEM_TYPES:
                by_revision.setdefault(revision, {})[key] = item
        for revision in sorted(by_revision):
            self.catalog.apply_changes(by_revision[revision], revision)
        self.on_change()
