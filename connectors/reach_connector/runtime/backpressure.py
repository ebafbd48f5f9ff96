"""Per-agent backpressure, which prevents head-of-line blocking in a partition.

Each agent has one buffer for reads and one for calls that need a claim, so neither one agent's flood nor writes that
wait for the hub block the calls behind them. A buffer holds a bounded number of calls in memory. Further records are
deferred: they stay unacknowledged, only their offsets are kept, and they are reread from Kafka in order as the buffer
drains.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Hashable
from functools import partial

from reach.kafka.offsets import ConsumedRecord
from reach.runtime.retry import retry_until_success
from reach.runtime.tasks import BackgroundTasks
from reach_connector.runtime.limits import FairSemaphore

# Capacities are in weight units: one per call, and one more for each BYTES_PER_CALL of its record.
MAX_BUFFERED_CALLS = 500
MAX_BUFFERED_CALLS_WHEN_FULL = 16
BYTES_PER_CALL = 64 * 1024
READ_TIMEOUT_S = 300


def get_record_weight(record: ConsumedRecord) -> int:
    return 1 + len(record.value) // BYTES_PER_CALL


class AgentBuffers:
    def __init__(
        self,
        slots: FairSemaphore,
        reload_records: Callable[[list[ConsumedRecord]], Awaitable[list[ConsumedRecord]]],
        resume_records: Callable[[list[ConsumedRecord]], None],
    ) -> None:
        """`reload_records` rereads deferred records. `resume_records` must start them regardless of capacity."""
        self._slots = slots
        self._reload_records = reload_records
        self._resume_records = resume_records
        self._weights: Counter[Hashable] = Counter()
        self._total_weight = 0
        self._deferred: dict[Hashable, deque[tuple[ConsumedRecord, int]]] = {}
        self._refilling: set[Hashable] = set()
        self._read_lock = asyncio.Lock()
        self._tasks = BackgroundTasks()
        self._is_closed = False

    def _get_capacity(self) -> int:
        capacity = max(MAX_BUFFERED_CALLS, 2 * self._slots.limit)
        return capacity if self._total_weight < 2 * capacity else MAX_BUFFERED_CALLS_WHEN_FULL

    def has_capacity(self, buffer_key: Hashable) -> bool:
        """Return True if a new record may start now. It may not overtake the deferred records of `buffer_key`."""
        return buffer_key not in self._deferred and self._weights[buffer_key] < self._get_capacity()

    def defer_record(self, buffer_key: Hashable, record: ConsumedRecord) -> None:
        """Release the content of `record`, and queue it to be reread when its buffer has drained."""
        self._deferred.setdefault(buffer_key, deque()).append((record, get_record_weight(record)))
        record.unload()

    def admit_record(self, buffer_key: Hashable, record: ConsumedRecord) -> Callable[[], None]:
        """Add the weight of `record` to its buffer. Return the callback to run when its call ends."""
        weight = get_record_weight(record)
        self._weights[buffer_key] += weight
        self._total_weight += weight
        return partial(self._release_weight, buffer_key, weight)

    async def close(self) -> None:
        self._is_closed = True
        await self._tasks.cancel()

    def _release_weight(self, buffer_key: Hashable, weight: int) -> None:
        self._weights[buffer_key] -= weight
        self._total_weight -= weight
        if buffer_key in self._deferred and buffer_key not in self._refilling and self._needs_refill(buffer_key):
            self._refilling.add(buffer_key)
            self._tasks.spawn(self._refill_buffer(buffer_key))

    def _needs_refill(self, buffer_key: Hashable) -> bool:
        return self._weights[buffer_key] <= self._get_capacity() // 2 and not self._is_closed

    async def _read_records(self, records: list[ConsumedRecord]) -> list[ConsumedRecord]:
        async with asyncio.timeout(READ_TIMEOUT_S):
            return await self._reload_records(records)

    async def _refill_buffer(self, buffer_key: Hashable) -> None:
        deferred = self._deferred[buffer_key]
        while deferred and self._needs_refill(buffer_key):
            records, free_weight = [], self._get_capacity() - self._weights[buffer_key]
            while deferred and free_weight > 0:
                record, weight = deferred.popleft()
                records.append(record)
                free_weight -= 0 if record.revoked else weight
            async with self._read_lock:
                read_records = partial(self._read_records, records)
                self._resume_records(await retry_until_success("reload deferred calls", read_records, Exception))
        self._refilling.remove(buffer_key)
        if not deferred:
            del self._deferred[buffer_key]
