"""Retries with exponential backoff and jitter, for named failures only."""

import random
import time
from collections.abc import Awaitable, Callable
from typing import Any

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type

MAX_BACKOFF_S = 2.0
FAILURES_PER_WARNING = 15

type ErrorTypes = tuple[type[Exception], ...]


def compute_backoff_s(failure_count: int) -> float:
    """Return a delay that doubles with `failure_count`, from 0.1 s up to MAX_BACKOFF_S, less up to 30% of jitter."""
    return min(0.05 * 2.0 ** min(failure_count, 20), MAX_BACKOFF_S) * random.uniform(0.7, 1)


async def retry_until_success[T](
    description: str, operation: Callable[[], Awaitable[T]], *error_types: type[Exception]
) -> T:
    """Return the result of `operation`, retrying without limit while it raises one of `error_types`.

    For steps that must not be skipped; the caller's offsets stay uncommitted meanwhile. Failures are logged as
    "cannot `description`".
    """
    try:
        return await operation()
    except error_types as error:
        first_error = error

    def log_failure(state: RetryCallState) -> None:
        if state.outcome and state.attempt_number % FAILURES_PER_WARNING == 1:
            import structlog  # It loads rich, which an agent that only uses retry_until_deadline does not need.

            structlog.get_logger().warning(f"cannot {description}; still trying", error=repr(state.outcome.exception()))

    return await _retry(operation, first_error, error_types, before_sleep=log_failure)


async def retry_until_deadline[T](
    operation: Callable[[], Awaitable[T]], *error_types: type[Exception], deadline: float, max_retry_s: float
) -> T:
    """Return the result of `operation`, retrying while it raises one of `error_types`. It logs nothing.

    Raises the last error if the next attempt would start after `deadline`, on the monotonic clock, or more than
    `max_retry_s` after the first failure.
    """
    try:
        return await operation()
    except error_types as error:
        first_error, deadline = error, min(deadline, time.monotonic() + max_retry_s)
    return await _retry(
        operation, first_error, error_types, stop=lambda state: time.monotonic() + state.upcoming_sleep >= deadline
    )


async def _retry[T](
    operation: Callable[[], Awaitable[T]], first_error: Exception, error_types: ErrorTypes, **options: Any
) -> T:
    """Continue after `first_error`. Callers make the first attempt, to keep tenacity's overhead off the call path."""
    async for attempt in AsyncRetrying(
        retry=retry_if_exception_type(error_types),
        wait=lambda state: compute_backoff_s(state.attempt_number),
        reraise=True,
        **options,
    ):
        with attempt:
            if attempt.retry_state.attempt_number == 1:
                raise first_error
            result = await operation()
    return result
