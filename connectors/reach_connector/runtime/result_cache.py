"""The cache of read outcomes. It is used only where a tool or a purpose sets `cache_ttl_s`."""

import hashlib
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cachetools import TLRUCache

from reach.protocol import json_codec
from reach.protocol.call import Call, Target
from reach.protocol.result import Outcome
from reach.protocol.structs import encode
from reach.protocol.tool import ToolSpec
from reach_connector.context import CallContext

_format_key = json_codec.build_formatter(sort_keys=True)


@dataclass(slots=True)
class RecordingContext(CallContext):
    """Records which attributes a tool reads. The tool's reply cannot depend on the others."""

    accessed_names: set[str] = field(default_factory=set, repr=False)

    def __getattribute__(self, name: str) -> Any:
        object.__getattribute__(self, "accessed_names").add(name)
        return object.__getattribute__(self, name)


def get_cache_ttl_s(spec: ToolSpec, call: Call, target: Target) -> float:
    """Return the TTL for `call`, or 0 to bypass the cache. A recheck bypasses it, since it must detect drift."""
    if spec.effect != "read" or target.recheck:
        return 0
    purpose = spec.purposes.get(call.purpose) if call.purpose else None
    return (purpose.cache_ttl_s if purpose and purpose.cache_ttl_s is not None else spec.cache_ttl_s) or 0


def _build_key(call: Call, target: Target, *, per_session: bool) -> bytes:
    identity = call.identity.to_dict() if call.identity else None  # A reply may depend on the user's groups too.
    parts = [call.agent, call.user, identity, call.purpose, target.tool, target.version, target.params, target.as_of]
    return hashlib.sha256(_format_key([*parts, call.session] if per_session else parts).encode()).digest()


class CacheEntry(NamedTuple):
    encoded_outcome: bytes
    ttl_s: float


class ResultCache:
    """An LRU cache of whole outcomes, before pagination, bounded by `max_entries` and `max_bytes`."""

    def __init__(
        self, max_entries: int = 10_000, max_bytes: int = 64 * 1024 * 1024, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._max_entry_bytes = max_bytes // 8
        # The cache has one bound. Counting each entry as at least this size also bounds their number.
        min_entry_bytes = max_bytes // max_entries
        self._entries = TLRUCache[bytes, CacheEntry](
            max_bytes,
            ttu=lambda _, entry, now: now + entry.ttl_s,
            timer=clock,
            getsizeof=lambda entry: max(len(entry.encoded_outcome), min_entry_bytes),
        )

    def get(self, call: Call, target: Target) -> Outcome | None:
        for per_session in (False, True):
            if entry := self._entries.get(_build_key(call, target, per_session=per_session)):
                return json_codec.decode_model(Outcome, entry.encoded_outcome)
        return None

    def put(self, call: Call, target: Target, outcome: Outcome, ttl_s: float, accessed_names: Collection[str]) -> None:
        """Store `outcome` if it is reusable. `accessed_names` are the CallContext attributes that the tool read."""
        if outcome.status != "ok" or outcome.cursor or "id" in accessed_names:
            return
        try:
            encoded = encode(outcome.model_copy(update={"cached": True, "timings": None}))
        except ValueError:
            return  # The worker reports this when it sends the outcome.
        key = _build_key(call, target, per_session="session" in accessed_names)
        self._entries.pop(key, None)
        if len(encoded) <= self._max_entry_bytes:
            self._entries[key] = CacheEntry(encoded, ttl_s)
