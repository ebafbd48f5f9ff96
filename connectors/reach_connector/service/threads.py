"""Run a connector's sync or async function so that the awaiting task ends only after the function has."""

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

from reach_connector.context import CallContext

# A thread is created only when none is idle, so the worker's slots are the effective bound.
MAX_THREADS = 20_000


@cache
def _get_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="reach-tool")


def _call_and_capture(function: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    try:
        return function(), None
    except BaseException as error:  # A future cannot carry StopIteration, and SystemExit would stop the loop.
        return None, error


async def run_in_thread(function: Callable[[], Any], ctx: CallContext | None = None) -> Any:
    """Run `function` in a thread and return its result.

    A thread cannot be cancelled. With `ctx`, cancellation sets `ctx.canceled` and still waits for the result; without
    it, CancelledError is raised at once.
    """
    future = asyncio.get_running_loop().run_in_executor(
        _get_pool(), contextvars.copy_context().run, _call_and_capture, function
    )
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError:
            if ctx is None:
                raise
            ctx.canceled = True
    value, error = future.result()
    if error:
        raise error
    if not inspect.isawaitable(value):
        return value
    # An async function behind a plain decorator, which has not started yet.
    if ctx and ctx.canceled and inspect.iscoroutine(value):
        value.close()
        raise asyncio.CancelledError
    return await value


def run_function(function: Callable[..., Any], ctx: CallContext | None, /, *args: Any, **kwargs: Any) -> Awaitable[Any]:
    """Return an awaitable for `function(*args, **kwargs)`. A sync `function` runs in a thread."""
    if inspect.iscoroutinefunction(function):
        coroutine: Awaitable[Any] = function(*args, **kwargs)
        return coroutine
    return run_in_thread(partial(function, *args, **kwargs), ctx)
