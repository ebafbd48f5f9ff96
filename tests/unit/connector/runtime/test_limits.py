"""The concurrency limit, the rate limiter and the error rate window, on a virtual clock."""

import asyncio
import selectors
from contextlib import suppress
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reach_connector.runtime import limits
from reach_connector.runtime.limits import MAX_THROTTLE_S, TIMER_LAG_S, ErrorRateWindow, FairSemaphore, RateLimiter


class VirtualClockSelector(selectors.SelectSelector):
    """Advances `now` by each timeout instead of waiting for it."""

    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "deadlock: every task is blocked, and no timer is pending"
        self.now += max(timeout, 1e-9)
        return []


def run_on_virtual_clock(coroutine):
    selector = VirtualClockSelector()
    loop = asyncio.SelectorEventLoop(selector)
    loop.time = lambda: selector.now
    with patch.object(limits, "time", SimpleNamespace(monotonic=loop.time)):
        return asyncio.run(coroutine, loop_factory=lambda: loop)


def get_time():
    return round(asyncio.get_running_loop().time(), 4)


def create_semaphore(limit):
    semaphore = FairSemaphore()
    semaphore.resize(limit)
    return semaphore


async def hold_slot(semaphore, duration_s, caller=""):
    """Hold a slot for `duration_s`, and return the time at which it was acquired."""
    async with semaphore.acquire_for(caller):
        acquired_at = get_time()
        await asyncio.sleep(duration_s)
    return acquired_at


@pytest.mark.parametrize(
    ("limit", "callers", "expected_times"),
    [
        (1, "aaaa", [0, 1, 2, 3]),
        (2, "aaaaa", [0, 0, 1, 1, 2]),
        (1, "aaaabcb", [0, 1, 4, 6, 2, 3, 5]),
        (2, "aaaaaab", [0, 0, 1, 2, 2, 3, 1]),
    ],
)
def test_semaphore_is_round_robin_between_callers_and_fifo_for_each(limit, callers, expected_times):
    async def run_calls():
        semaphore = create_semaphore(limit)
        return await asyncio.gather(*(hold_slot(semaphore, 1, caller) for caller in callers))

    assert run_on_virtual_clock(run_calls()) == expected_times


@pytest.mark.parametrize(
    ("change_semaphore", "expected_times"),
    [
        pytest.param(lambda semaphore: semaphore.resize(4), [0, 0, 0.5, 0.5], id="grow"),
        pytest.param(lambda semaphore: semaphore.resize(1), [0, 0, 1, 2], id="shrink"),
        pytest.param(lambda semaphore: semaphore.reserve_slot(1.25), [0, 0, 1, 1.75], id="reserve"),
    ],
)
def test_changed_capacity_affects_waiters_and_interrupts_no_holder(change_semaphore, expected_times):
    async def run_calls():
        semaphore = create_semaphore(2)
        asyncio.get_running_loop().call_later(0.5, change_semaphore, semaphore)
        return await asyncio.gather(*(hold_slot(semaphore, 1) for _ in range(4)))

    assert run_on_virtual_clock(run_calls()) == expected_times


def test_holder_of_a_revoked_slot_waits_for_a_new_one():
    async def hold_through_revocation():
        semaphore = create_semaphore(1)
        async with semaphore:
            assert not await semaphore.reacquire_if_revoked()
            semaphore.revoke_all()
            asyncio.get_running_loop().call_later(5, semaphore.resize, 1)
            assert await semaphore.reacquire_if_revoked()
            assert not await semaphore.reacquire_if_revoked()
        return get_time(), semaphore.in_use

    assert run_on_virtual_clock(hold_through_revocation()) == (5, 0)


def test_slot_granted_to_a_waiter_that_is_then_cancelled_passes_to_the_next():
    async def cancel_admitted_waiter():
        semaphore = FairSemaphore()
        first, second = (asyncio.create_task(hold_slot(semaphore, 1)) for _ in range(2))
        await asyncio.sleep(1)
        semaphore.resize(1)
        first.cancel()
        return await second, semaphore.in_use

    assert run_on_virtual_clock(cancel_admitted_waiter()) == (1, 0)


CALLS = st.tuples(st.sampled_from("abc"), st.integers(0, 3), st.booleans(), st.none() | st.integers(0, 6))


@settings(max_examples=60)
@given(st.integers(1, 4), st.lists(CALLS, min_size=4, max_size=15))
def test_semaphore_never_exceeds_its_limit_or_leaks_a_slot(limit, calls):
    semaphore, holders = create_semaphore(limit), set()

    async def use_slot(duration_s):
        holders.add(task := asyncio.current_task())
        assert len(holders) <= limit
        try:
            await asyncio.sleep(duration_s)
        finally:
            holders.remove(task)

    async def run_call(caller, duration_s, should_reacquire, timeout_s):
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s), semaphore.acquire_for(caller):
                await use_slot(duration_s)
                if should_reacquire:
                    await semaphore.reacquire()
                    await use_slot(duration_s)

    async def run_calls():
        await asyncio.gather(*(run_call(*call) for call in calls))

    run_on_virtual_clock(run_calls())
    assert (semaphore.in_use, semaphore.is_uncontended) == (0, True)


async def get_admission_times(limiter, arrival_times):
    async def send_request(arrival_time):
        await asyncio.sleep(arrival_time)
        await limiter.acquire()
        return get_time()

    return await asyncio.gather(*map(send_request, arrival_times))


@pytest.mark.parametrize(
    ("rate_per_s", "pauses_s", "arrival_times", "expected_times"),
    [
        pytest.param(None, [], [0, 0, 0], [0, 0, 0], id="unlimited"),
        pytest.param(2, [], [0, 0, 0], [0, 0.5, 1], id="even spacing"),
        pytest.param(2, [], [0, 10, 10], [0, 10, 10.5], id="no burst after idle time"),
        pytest.param(None, [3], [0, 1, 4], [3, 3, 4], id="pause"),
        pytest.param(2, [3], [0, 0], [3, 3.5], id="no burst after a pause"),
        pytest.param(None, [3, 1], [0], [3], id="longest pause wins"),
        pytest.param(None, [1e9], [0], [MAX_THROTTLE_S], id="pause is capped"),
    ],
)
def test_rate_limiter_admission_times(rate_per_s, pauses_s, arrival_times, expected_times):
    async def send_requests():
        limiter = RateLimiter()
        limiter.rate_per_s = rate_per_s
        for pause_s in pauses_s:
            limiter.pause(pause_s)
        return await get_admission_times(limiter, arrival_times)

    assert run_on_virtual_clock(send_requests()) == pytest.approx(expected_times, abs=1.5 * TIMER_LAG_S)


@settings(max_examples=50)
@given(st.sampled_from([0.5, 3, 100]), st.sets(st.integers(0, 3000), min_size=2, max_size=15))
def test_rate_limiter_is_fifo_and_neither_exceeds_nor_wastes_its_rate(rate_per_s, arrival_times_ms):
    limiter, interval_s, tolerance_s = RateLimiter(), 1 / rate_per_s, 1.5 * TIMER_LAG_S
    limiter.rate_per_s = rate_per_s
    arrival_times = [time_ms / 1000 for time_ms in sorted(arrival_times_ms)]
    admission_times = run_on_virtual_clock(get_admission_times(limiter, arrival_times))
    for (previous_time, time), arrival_time in zip(pairwise(admission_times), arrival_times[1:], strict=True):
        assert time == pytest.approx(max(previous_time + interval_s, arrival_time), abs=tolerance_s)


def test_request_that_blocked_in_before_request_is_rate_limited_again():
    limiter, has_blocked = RateLimiter(), iter([True, False])

    async def check_share():
        return next(has_blocked)

    limiter.rate_per_s, limiter.before_request = 1, check_share
    assert run_on_virtual_clock(get_admission_times(limiter, [0])) == pytest.approx([1], abs=1.5 * TIMER_LAG_S)


@pytest.mark.parametrize(("now", "expected_totals"), [(30, (3, 2)), (59, (3, 2)), (61, (1, 1)), (91, (0, 0))])
def test_error_rate_window_counts_the_last_minute(now, expected_totals):
    async def record_calls():
        window = ErrorRateWindow()
        window.record_call(ok=True)
        window.record_call(ok=False)
        await asyncio.sleep(30)
        window.record_call(ok=False)
        await asyncio.sleep(now - 30)
        return window.get_totals()

    assert run_on_virtual_clock(record_calls()) == expected_totals
