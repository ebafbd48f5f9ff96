"""The ledger rows that one transaction has read, and its pending writes. Nothing is written before `save`.

A lock covers a call or a whole plan, whether or not its row exists yet. A pessimistic transaction takes its locks as it
reads. An optimistic one takes them in `save`, in the statement that verifies the versions of its rows and writes. It
may therefore use cached rows, and assume that a new call has none.
"""

import secrets
import zlib
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple

from pydantic_core import to_json

from reach.domain.access.actor import Actor
from reach.domain.ledger.entry import Entry
from reach.protocol import json_codec
from reach.protocol.intent import get_root_id
from reach.protocol.messages import Message
from reach.storage.audit import write_audit_record
from reach.storage.blobs import insert_blob
from reach.storage.database import Connection
from reach.storage.ledger import saga_parts
from reach.storage.ledger.entry_cache import EntryCache, StoredEntry

STILL_OPEN = 1e18
RECOVER_AFTER_S = 3.0
# For a larger batch, one read costs less than the risk of running it again because one call is a repeat.
MAX_ASSUMED_NEW = 8

# The catalog's revision comes with the rows, so that checking it costs no round trip.
LOCK_AND_READ = """
    select (select max(revision) from catalog), null
    union all select version, body from read_ledger_rows(%s::json, %s::json, %s::json, %s)
"""
READ_PARTS = """
    select name, version, case when version is distinct from (%s::jsonb ->> name)::int8 then body end
    from saga_parts where reach_id = %s
"""
# Without versions to verify, the function returns null.
SAVE = """
    with verified as materialized (
        select where verify_ledger_rows(
            %(locks)s::json, %(versions)s::json, %(join_keys)s::json, %(closed_after)s, %(max_revision)s::int8
        ) is not false),
    ledger_rows as (
        insert into ledger (
            reach_id, agent, kind, status, release, holds, join_key, created_at, closed_at, due_at, offer_at,
            required_roles, job_tool, control_tool, identity_key, session, effect_at, version, body)
        select reach_id, agent, kind, status, release, holds, join_key, created_at, closed_at, due_at, offer_at,
            required_roles, job_tool, control_tool, identity_key, session, effect_at, %(version)s::int8, unnest
        from rows from (
            json_populate_recordset(null::ledger, %(rows)s::json), unnest(string_to_array(%(bodies)s, chr(10))))
        where exists (select from verified)
        on conflict (reach_id) do update set
            kind = excluded.kind, status = excluded.status, release = excluded.release, holds = excluded.holds,
            join_key = excluded.join_key, created_at = excluded.created_at, closed_at = excluded.closed_at,
            due_at = excluded.due_at, offer_at = excluded.offer_at, required_roles = excluded.required_roles,
            job_tool = excluded.job_tool, control_tool = excluded.control_tool, identity_key = excluded.identity_key,
            session = excluded.session, effect_at = excluded.effect_at, version = excluded.version,
            body = excluded.body)
"""
AND_OUTBOX_ROW = """,
    outbox_row as (
        insert into outbox (id, due_at, messages)
        select %(outbox_id)s, %(outbox_due_at)s, %(messages)b::bytea from verified)
"""
AND_PART_ROWS = """,
    part_rows as (
        insert into saga_parts (reach_id, name, version, body)
        select value ->> 0, value ->> 1, %(version)s::int8, unnest
        from rows from (
            json_array_elements(%(part_keys)s::json), unnest(string_to_array(%(part_bodies)s, chr(10)))
        ) as part (value, unnest)
        where exists (select from verified)
        on conflict (reach_id, name) do update set version = excluded.version, body = excluded.body)
"""
ADD_WEBHOOK = "insert into webhooks (id, body) values (%s, %s)"


class LocksRequiredError(Exception):
    """An optimistic transaction cannot commit. It has written nothing, and must run again as a pessimistic one."""


class AuditRecord(NamedTuple):
    actor: Actor
    action: str
    detail: dict[str, Any]


async def add_webhook(connection: Connection, event: dict[str, Any]) -> None:
    await connection.execute(ADD_WEBHOOK, (secrets.token_hex(16), json_codec.encode(event).decode()))


def _format_list(values: Iterable[Any]) -> str:
    return to_json(list(values)).decode()


def _format_locks(lock_names: Iterable[str]) -> str:
    # A fixed order prevents deadlocks.
    return _format_list(sorted({zlib.crc32(name.encode()) - 2**31 for name in lock_names}))


def _build_row(entry: Entry, now: float) -> dict[str, Any]:
    target, outcome, release = entry.target, entry.outcome, entry.release
    status: str = entry.state
    if outcome and entry.state == "ended":
        status = "needs_attention" if outcome.saga and outcome.saga.attention else outcome.status
    row: dict[str, Any] = {
        "reach_id": entry.call.reach_id,
        "agent": entry.call.agent,
        "kind": entry.kind,
        "status": status,
        "release": release,
        "holds": entry.releases,
        "join_key": entry.join_key,
        "created_at": entry.created_at,
        "closed_at": entry.closed_at or STILL_OPEN,
        "due_at": entry.timer_at,
        "offer_at": None,
    }
    if entry.call.identity:
        row["identity_key"] = entry.call.identity.key
    if entry.call.session and entry.is_write and not entry.is_compensation:
        row["session"] = entry.call.session
        if entry.may_be_in_effect:
            row["effect_at"] = entry.started_at or entry.created_at
    if status == "awaiting_approval" and entry.approval_requirement:
        row["required_roles"] = entry.approval_requirement.roles
    elif status == "queued" and target and target.job:
        row["offer_at"], row["job_tool"] = entry.not_before or entry.created_at, target.tool
    elif status == "unknown" and target and target.reconcile and entry.closed_at is None:
        row["offer_at"] = now + 0.5
    elif status == "ok" and target and target.max_processing_s:
        row["control_tool"] = target.tool
    return row


class LedgerTransaction:
    def __init__(self, connection: Connection, cache: EntryCache, max_catalog_revision: int | None = None) -> None:
        """With `max_catalog_revision` it is optimistic, and commits only if the catalog has no later revision.

        Otherwise `connection` must be in a database transaction.
        """
        self.is_optimistic = max_catalog_revision is not None
        self.now = 0.0
        self.catalog_revision = 0
        self.messages: list[Message] = []
        self.outbox_id = secrets.token_hex(12)
        self.blobs: list[tuple[str, str, str | None, bytes]] = []
        self.webhooks: list[dict[str, Any]] = []
        self.audit_records: dict[str, AuditRecord] = {}  # By reach_id.
        self.releases_with_jobs: set[str] = set()
        self.changed: dict[str, Entry] = {}
        self.stored: dict[str, StoredEntry] = {}  # As read, and after `save` as written.
        self._connection = connection
        self._cache = cache
        self._max_catalog_revision = max_catalog_revision
        self._entries: dict[str, Entry | None] = {}
        self._versions: dict[str, int] = {}  # As read. 0 if there is no row.
        self._locked: set[str] = set()
        self._writes_by_join_key: dict[str, dict[str, None]] = {}
        self._loaded_join_keys: set[str] = set()
        self._earliest_join_cutoff = STILL_OPEN
        self._reads: list[tuple[set[str], set[str], float, list[tuple[int, str]]]] = []

    @property
    def connection(self) -> Connection:
        """For an operation's own queries, which `save` cannot verify. Raises LocksRequiredError if optimistic."""
        if self.is_optimistic:
            raise LocksRequiredError
        return self._connection

    async def _lock_and_read(
        self, lock_names: set[str], reach_ids: set[str], join_keys: set[str], closed_after: float
    ) -> list[tuple[int, str]]:
        arguments = (_format_locks(lock_names), _format_list(reach_ids), _format_list(join_keys), closed_after)
        rows = await (await self._connection.execute(LOCK_AND_READ, arguments)).fetchall()
        self.catalog_revision = next((revision for revision, body in rows if body is None), None) or 0
        return list(dict.fromkeys(row for row in rows if row[1]))  # A row can match both an id and a join key.

    async def _read_parts(self, reach_id: str) -> saga_parts.SagaParts:
        cached = self._cache.get_parts(reach_id)
        cached_versions = to_json({name: part.version for name, part in cached.items()}).decode()
        rows = await (await self._connection.execute(READ_PARTS, (cached_versions, reach_id))).fetchall()
        return {
            name: saga_parts.parse_part(name, version, body) if body else cached[name] for name, version, body in rows
        }

    async def load(
        self,
        reach_ids: Iterable[str],
        join_keys: Iterable[str] = (),
        closed_after: float = 0,
        new_reach_ids: Collection[str] = (),
    ) -> None:
        """Read `reach_ids`, and find the writes with `join_keys` that are open or closed later.

        `new_reach_ids` are those that probably have no row.
        """
        reach_ids = set(reach_ids) - self._entries.keys()
        join_keys = set(join_keys) - self._loaded_join_keys
        if not (reach_ids or join_keys):
            return
        lock_names = ({get_root_id(reach_id) for reach_id in reach_ids} | join_keys) - self._locked
        self._locked |= lock_names
        self._loaded_join_keys |= join_keys
        if join_keys:
            self._earliest_join_cutoff = min(self._earliest_join_cutoff, closed_after)
        self._entries.update(dict.fromkeys(reach_ids))
        self._versions.update(dict.fromkeys(reach_ids, 0))
        cached = self._cache.pop_entries(reach_ids)
        if self.is_optimistic:
            for stored in cached.values():
                self._add_stored(stored)
            reach_ids, lock_names = reach_ids - cached.keys(), set()
            if len(reach_ids) <= MAX_ASSUMED_NEW and reach_ids.issubset(new_reach_ids):
                return
        rows = await self._lock_and_read(lock_names, reach_ids, join_keys, closed_after)
        self._reads.append((reach_ids, join_keys, closed_after, rows))
        for version, body in rows:
            entry = Entry.from_json(body)
            if self.is_optimistic and entry.join_key in join_keys:
                raise LocksRequiredError  # `save` can verify only that there is no identical write.
            if (reach_id := entry.call.reach_id) not in reach_ids:
                self._index_write(entry)
                continue
            parts: saga_parts.SagaParts = {}
            if saga_parts.has_parts(entry):
                saga_parts.attach_parts(entry, parts := await self._read_parts(reach_id))
            self._add_stored(StoredEntry(entry, version, len(body), parts))

    def _add_stored(self, stored: StoredEntry) -> None:
        reach_id = stored.entry.call.reach_id
        self.stored[reach_id], self._entries[reach_id], self._versions[reach_id] = stored, stored.entry, stored.version
        self._index_write(stored.entry)

    async def relock(self, connection: Connection) -> bool:
        """Continue on `connection`, with the same locks. Return False if a row that was read has changed."""
        self._connection, lock_names = connection, self._locked
        for reach_ids, join_keys, closed_after, rows in () if self.is_optimistic else self._reads:
            if set(await self._lock_and_read(lock_names, reach_ids, join_keys, closed_after)) != set(rows):
                return False
            lock_names = set()
        return True

    async def get(self, reach_id: str) -> Entry | None:
        if reach_id not in self._entries:
            await self.load([reach_id])
        return self._entries[reach_id]

    def get_loaded(self, reach_id: str) -> Entry:
        entry = self._entries[reach_id]
        assert entry
        return entry

    async def find_writes(self, join_key: str, closed_after: float) -> list[str]:
        """Return the reach_ids of writes that have `join_key`. Their rows are not locked yet."""
        if join_key not in self._loaded_join_keys:
            await self.load((), [join_key], closed_after)
        return list(self._writes_by_join_key.get(join_key, ()))

    def _index_write(self, entry: Entry) -> None:
        if entry.join_key:
            self._writes_by_join_key.setdefault(entry.join_key, {})[entry.call.reach_id] = None

    def put(self, entry: Entry) -> None:
        self._entries[entry.call.reach_id] = self.changed[entry.call.reach_id] = entry
        self._index_write(entry)

    async def save(self, save_counters: Callable[[Connection], Awaitable[None]] | None = None) -> None:
        """Write the changes, and call `save_counters` in the same database transaction.

        If the transaction is optimistic, this also commits, or raises LocksRequiredError.
        """
        connection = self._connection
        has_other_rows = save_counters or self.blobs or self.webhooks or self.audit_records
        async with connection.transaction() if self.is_optimistic and has_other_rows else nullcontext():
            if self.changed or self.is_optimistic:
                await self._save_entries()
            if save_counters:
                await save_counters(connection)
            for blob_id, agent, identity_key, content in self.blobs:
                await insert_blob(connection, blob_id, agent, identity_key, deque([content]))
            for event in self.webhooks:
                await add_webhook(connection, event)
            for reach_id, (actor, action, detail) in self.audit_records.items():
                services = self.get_loaded(reach_id).services
                await write_audit_record(
                    connection, actor, action, reach_id, detail, services=services, reach_id=reach_id
                )

    async def _save_entries(self) -> None:
        # Random, so that a version is not used again after a failover has lost commits.
        version = secrets.randbits(62) + 2
        rows, bodies, part_bodies = [], [], {}
        for reach_id, entry in self.changed.items():
            stored = self.stored.get(reach_id)
            body, parts, changed_part_bodies = saga_parts.encode_entry(entry, stored.parts if stored else {}, version)
            self.stored[reach_id] = StoredEntry(entry, version, len(body), parts)
            rows.append(_build_row(entry, self.now))
            bodies.append(body)
            for name, part_body in changed_part_bodies.items():
                part_bodies[reach_id, name] = part_body
        self.releases_with_jobs = {row["release"] for row in rows if (row["offer_at"] or STILL_OPEN) <= self.now}
        arguments = {
            "locks": _format_locks(self._locked),
            "versions": to_json(self._versions).decode(),
            "join_keys": _format_list(self._loaded_join_keys),
            "closed_after": self._earliest_join_cutoff,
            "max_revision": self._max_catalog_revision,
            "outbox_id": self.outbox_id,
            "outbox_due_at": self.now + RECOVER_AFTER_S,
            "messages": self.uses_outbox and to_json(self.messages),
            "version": version,
            "rows": _format_list(rows),
            "part_keys": _format_list(part_bodies),
            # One line for each body: escaping them inside the JSON rows would dominate the cost on client and server.
            "bodies": b"\n".join(bodies).decode(),
            "part_bodies": b"\n".join(part_bodies.values()).decode(),
        }
        # A clause that is switched off by a parameter would make PostgreSQL plan the statement for each execution.
        query = SAVE + (AND_OUTBOX_ROW if self.uses_outbox else "") + (AND_PART_ROWS if part_bodies else "")
        if not (await self._connection.execute(query + "select from verified", arguments)).rowcount:
            raise LocksRequiredError

    @property
    def uses_outbox(self) -> bool:
        """A repeated result needs no outbox: its request is acknowledged only after the result is published."""
        return bool(self.changed and self.messages)
