"""Supervision, scheduling and batching of long-lived asyncio work."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import structlog

log = structlog.get_logger()
WARNING_INTERVAL_S = 60.0


class BackgroundTasks:
    """A set of background tasks. It keeps references to them, logs their failures, and cancels them together."""

    def __init__(self) -> None:
        self._running: dict[asyncio.Task[Any], Callable[[], None] | None] = {}

    def __len__(self) -> int:
        return len(self._running)

    def spawn[T](self, coroutine: Coroutine[Any, Any, T], on_done: Callable[[], None] | None = None) -> asyncio.Task[T]:
        task = asyncio.create_task(coroutine)
        self._running[task] = on_done
        task.add_done_callback(self._handle_task_done)
        return task

    def _handle_task_done(self, task: asyncio.Task[Any]) -> None:
        if on_done := self._running.pop(task):
            on_done()
        if not task.cancelled() and task.exception():
            log.error("background task failed", exc_info=task.exception())

    async def wait(self, timeout_s: float) -> None:
        if self._running:
            await asyncio.wait(self._running, timeout=timeout_s)

    async def cancel(self) -> None:
        for task in self._running:
            task.cancel()
        await self.wait(3)


async def run_periodically(interval_s: float, description: str, operation: Callable[[], Awaitable[Any]]) -> None:
    """Run `operation` until cancelled, `interval_s` after each run ends. This also restarts a loop that has failed.

    Consecutive failures are logged as "cannot `description`", at most once in each WARNING_INTERVAL_S.
    """
    next_warning_at = 0.0
    while True:
        try:
            await operation()
            next_warning_at = 0.0
        except Exception as error:
            if time.monotonic() >= next_warning_at:
                log.warning(f"cannot {description}", error=repr(error))
                next_warning_at = time.monotonic() + WARNING_INTERVAL_S
        await asyncio.sleep(interval_s)


async def close_quietly(closing: Awaitable[Any], timeout_s: float = 2.0) -> None:
    """Await `closing` for at most `timeout_s`, and ignore its errors.

    With the broker down, aiokafka's stop() can hang even after a cancellation, so this does not wait for it to end.
    """
    task = asyncio.ensure_future(closing)
    await asyncio.wait([task], timeout=timeout_s)
    task.cancel()
    task.add_done_callback(lambda completed: completed.cancelled() or completed.exception())


async def wait_for_event(event: asyncio.Event, timeout_s: float) -> None:
    """Wait until `event` is set, or for at most `timeout_s`."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()


class Batcher[T, R]:
    """Sends all pending items in one call of `send_batch`, and never waits to fill a batch.

    A batch is sent only after its items were submitted, so a response is never older than its request.
    """

    def __init__(self, send_batch: Callable[[list[T]], Awaitable[R]], max_batch_size: int = 256) -> None:
        self._send_batch = send_batch
        self._max_batch_size = max_batch_size
        self._pending: list[tuple[T, asyncio.Future[R]]] = []
        self._sender: asyncio.Task[None] | None = None

    def submit(self, item: T) -> asyncio.Future[R]:
        """Return a future for the response, or the error, of the batch that contains `item`."""
        future: asyncio.Future[R] = asyncio.get_running_loop().create_future()
        self._pending.append((item, future))
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send_pending())
        return future

    async def _send_pending(self) -> None:
        while self._pending:
            batch, self._pending = self._pending[: self._max_batch_size], self._pending[self._max_batch_size :]
            batch = [(item, future) for item, future in batch if not future.done()]
            if not batch:
                continue
            try:
                response = await self._send_batch([item for item, _ in batch])
            except Exception as error:
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)
            else:
                for _, future in batch:
                    if not future.done():
                        future.set_result(response)

    def close(self) -> None:
        if self._sender:
            self._sender.cancel()
