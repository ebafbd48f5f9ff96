import asyncio
import time

import pytest
from structlog.testing import capture_logs

from reach.runtime import retry
from reach.runtime.retry import compute_backoff_s, retry_until_deadline, retry_until_success


def build_operation(errors):
    """Return an operation that removes and raises each of `errors`, and then returns "done"."""

    async def run_attempt():
        if errors:
            raise errors.pop(0)
        return "done"

    return run_attempt


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr(retry, "MAX_BACKOFF_S", 0)


@pytest.mark.parametrize(("failure_count", "max_delay_s"), [(1, 0.1), (3, 0.4), (6, 2), (10**6, 2)])
def test_the_backoff_doubles_up_to_a_maximum_with_jitter(failure_count, max_delay_s):
    delays = {compute_backoff_s(failure_count) for _ in range(20)}
    assert 0.7 * max_delay_s <= min(delays) < max(delays) <= max_delay_s


@pytest.mark.parametrize(("failure_count", "warning_count"), [(0, 0), (1, 1), (15, 1), (16, 2)])
async def test_named_errors_are_retried_and_logged_sparingly(no_backoff, failure_count, warning_count):
    with capture_logs() as logs:
        assert await retry_until_success("connect", build_operation([OSError()] * failure_count), OSError) == "done"
    assert [entry["event"] for entry in logs] == ["cannot connect; still trying"] * warning_count


@pytest.mark.parametrize("failure_count", [0, 2])
@pytest.mark.parametrize("error_type", [KeyError, asyncio.CancelledError])
async def test_any_other_error_is_raised(no_backoff, failure_count, error_type):
    with pytest.raises(error_type):
        await retry_until_success("connect", build_operation([*[OSError()] * failure_count, error_type()]), OSError)


@pytest.mark.parametrize(("remaining_s", "max_retry_s"), [(0.05, 60), (60, 0.05)])
async def test_no_retry_starts_after_either_time_limit(remaining_s, max_retry_s):
    operation, deadline = build_operation([OSError("first")]), time.monotonic() + remaining_s
    with pytest.raises(OSError, match="first"):
        await retry_until_deadline(operation, OSError, deadline=deadline, max_retry_s=max_retry_s)


async def test_a_retry_within_the_time_limits_returns_its_result(no_backoff):
    operation = build_operation([OSError(), OSError()])
    assert await retry_until_deadline(operation, OSError, deadline=time.monotonic() + 60, max_retry_s=60) == "done"
