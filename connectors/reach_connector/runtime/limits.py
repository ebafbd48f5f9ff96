"""The concurrency limit, rate limit and error rate of a worker's backend."""

import asyncio
import time
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

MAX_THROTTLE_S = 3600.0
# Timers fire up to this late. Without compensation, a rate of 1000/s would be halved.
TIMER_LAG_S = 0.002


class FairSemaphore:
    """A resizable semaphore that is round-robin between callers and FIFO for each. Shrinking interrupts no holder."""

    def __init__(self) -> None:
        self.limit = 0
        self.in_use = 0
        self._waiters: OrderedDict[str, deque[asyncio.Future[int]]] = OrderedDict()
        self._generation = 0
        self._holder_generations: dict[object, int] = {}

    @property
    def is_uncontended(self) -> bool:
        return self.in_use <= self.limit and not self._waiters

    def resize(self, limit: int) -> None:
        self.limit = limit
        self._admit_waiters()

    def revoke_all(self) -> None:
        """Set the limit to 0 and revoke the held slots. Their holders must call `reacquire_if_revoked`."""
        self.limit = 0
        self._generation += 1

    async def reacquire_if_revoked(self) -> bool:
        """Wait for a new slot if the current task's slot was revoked. Return whether it was."""
        if self._holder_generations.get(asyncio.current_task(), self._generation) == self._generation:
            return False
        await self.reacquire()
        return True

    async def reacquire(self) -> None:
        """Release the current task's slot and wait for another."""
        await self.__aexit__()
        try:
            await self.__aenter__()
        except asyncio.CancelledError:
            self.in_use += 1  # The holder's `async with` block will still release one slot.
            raise

    def reserve_slot(self, duration_s: float) -> None:
        """Count one more slot as in use for `duration_s`, even above the limit."""
        self.in_use += 1
        asyncio.get_running_loop().call_later(duration_s, self._release_slot)

    def acquire_for(self, caller: str) -> _CallerSlot:
        """Return an async context manager that holds a slot, acquired in the queue of `caller`."""
        return _CallerSlot(self, caller)

    async def __aenter__(self, caller: str = "") -> None:
        if self.in_use < self.limit and not self._waiters:
            self.in_use += 1
            self._holder_generations[asyncio.current_task()] = self._generation
            return
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.setdefault(caller, deque()).append(waiter)
        self._admit_waiters()
        try:
            self._holder_generations[asyncio.current_task()] = await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():
                await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        self._holder_generations.pop(asyncio.current_task(), None)
        self._release_slot()

    def _release_slot(self) -> None:
        self.in_use -= 1
        self._admit_waiters()

    def _admit_waiters(self) -> None:
        while self._waiters and self.in_use < self.limit:
            caller, queue = self._waiters.popitem(last=False)
            if not (waiter := queue.popleft()).done():
                self.in_use += 1
                waiter.set_result(self._generation)
            if queue:
                self._waiters[caller] = queue


@dataclass(slots=True)
class _CallerSlot:
    semaphore: FairSemaphore
    caller: str

    def __aenter__(self) -> Awaitable[None]:
        return self.semaphore.__aenter__(self.caller)

    def __aexit__(self, *_: object) -> Awaitable[None]:
        return self.semaphore.__aexit__()


class RateLimiter:
    """Spaces requests evenly at `rate_per_s`, and blocks all of them during a pause that the backend requested."""

    def __init__(self) -> None:
        self.rate_per_s: float | None = None
        # Awaited just before each request. If it returns True, it has blocked, and the request is rate-limited again.
        self.before_request: Callable[[], Awaitable[bool]] | None = None
        self._last_request_at = float("-inf")
        self._paused_until = 0.0
        self._lock = asyncio.Lock()

    @property
    def paused_s(self) -> float:
        return max(self._paused_until - time.monotonic(), 0)

    def pause(self, duration_s: float) -> None:
        self._paused_until = max(self._paused_until, time.monotonic() + min(duration_s, MAX_THROTTLE_S))

    async def acquire(self) -> None:
        """Block until a request may be sent. Callers are admitted in FIFO order."""
        while True:
            if self.rate_per_s or self._paused_until > time.monotonic():
                await self._wait_until_due()
            if not (self.before_request and await self.before_request()):
                return

    async def _wait_until_due(self) -> None:
        async with self._lock:
            while (delay_s := self._get_due_time() - time.monotonic()) > 0:
                await asyncio.sleep(min(delay_s, 1))  # The rate may rise meanwhile.
            self._last_request_at = max(self._get_due_time(), time.monotonic() - TIMER_LAG_S)

    def _get_due_time(self) -> float:
        return max(self._last_request_at + (1 / self.rate_per_s if self.rate_per_s else 0), self._paused_until)


class ErrorRateWindow:
    """The call and error counts of the last minute, from which the hub evaluates a canary."""

    def __init__(self) -> None:
        self._buckets: deque[list[int]] = deque(maxlen=60)

    def record_call(self, *, ok: bool) -> None:
        second = int(time.monotonic())
        if not self._buckets or self._buckets[-1][0] != second:
            self._buckets.append([second, 0, 0])
        self._buckets[-1][1] += 1
        self._buckets[-1][2] += not ok

    def get_totals(self) -> tuple[int, int]:
        """Return the number of calls and the number of errors."""
        recent_buckets = [bucket for bucket in self._buckets if bucket[0] > time.monotonic() - 60]
        return sum(bucket[1] for bucket in recent_buckets), sum(bucket[2] for bucket in recent_buckets)
