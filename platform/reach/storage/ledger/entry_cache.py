"""Entries that this process has just written, so that their next transaction need not read and parse them.

Correctness never depends on it: a transaction verifies the version of everything that it takes from here.
"""

from collections.abc import Iterable
from typing import NamedTuple

from cachetools import TTLCache

from reach.domain.ledger.entry import Entry
from reach.protocol.intent import get_root_id
from reach.storage.ledger.saga_parts import SagaParts

# Of each of the two caches, measured as JSON.
MAX_BYTES = 64 * 1024 * 1024
TTL_S = 10.0


class StoredEntry(NamedTuple):
    entry: Entry
    version: int
    size: int  # Of its row.
    parts: SagaParts


def _measure_parts(parts: SagaParts) -> int:
    return sum(part.size for part in parts.values())


def _measure_entry(stored: StoredEntry) -> int:
    return stored.size + _measure_parts(stored.parts) if stored.parts else stored.size


class EntryCache:
    def __init__(self) -> None:
        self._entries: TTLCache[str, StoredEntry] = TTLCache(MAX_BYTES, TTL_S, getsizeof=_measure_entry)
        # Also of plans that other processes advance, of which only the changed parts are then read.
        self._parts: TTLCache[str, SagaParts] = TTLCache(MAX_BYTES, TTL_S, getsizeof=_measure_parts)

    def pop_entries(self, reach_ids: Iterable[str]) -> dict[str, StoredEntry]:
        """Remove and return the cached entries of `reach_ids`. They are not shared, since a saga changes in place."""
        return {reach_id: stored for reach_id in reach_ids if (stored := self._entries.pop(reach_id, None))}

    def get_parts(self, reach_id: str) -> SagaParts:
        return self._parts.get(reach_id, {})

    def add_entries(self, committed: dict[str, StoredEntry], *, has_leases: bool) -> None:
        """Cache the parts of the open plans in `committed`.

        With `has_leases`, also cache its leased entries and their plans, whose worker will probably report here.
        """
        for reach_id, stored in committed.items():
            if stored.parts:
                self._parts.pop(reach_id, None)
                if stored.entry.closed_at is None and _measure_parts(stored.parts) <= MAX_BYTES:
                    self._parts[reach_id] = stored.parts
            if has_leases and stored.entry.timer == "lease_expiry":
                for name in {reach_id, get_root_id(reach_id)}:
                    if name in committed and _measure_entry(committed[name]) <= MAX_BYTES:
                        self._entries[name] = committed[name]
