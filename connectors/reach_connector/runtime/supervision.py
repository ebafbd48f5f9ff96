"""Restart a worker's background loops when they fail."""

import asyncio
import time
from collections.abc import Awaitable, Callable

import structlog

from reach.runtime.retry import compute_backoff_s

log = structlog.get_logger()
# Above the longest delay between restarts, so that a loop which keeps failing never counts as recovered.
RECOVERY_S = 5.0


class Supervisor:
    def __init__(self) -> None:
        self._failed_at = float("-inf")

    @property
    def is_healthy(self) -> bool:
        return time.monotonic() - self._failed_at > RECOVERY_S

    async def supervise_loop(self, name: str, run_loop: Callable[[], Awaitable[None]]) -> None:
        """Run `run_loop` until this task is cancelled, and restart it whenever it raises."""
        task, failure_count = asyncio.current_task(), 0
        assert task
        while True:
            try:
                await run_loop()
                return
            except Exception, asyncio.CancelledError:
                if task.cancelling():
                    raise asyncio.CancelledError from None
                failure_count = 1 if self.is_healthy else failure_count + 1
                self._failed_at = time.monotonic()
                log.exception("background task failed; restarting it", task=name)
            await asyncio.sleep(compute_backoff_s(failure_count))
