"""With reserved permits, a rate limit still admits exactly its count."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from reach.domain.policy.rule import parse_rule
from reach.storage.rate_limiter import RateLimiter
from support.platform import create_unique_name

RULE = parse_rule("role:*;resource:*;rate:5000/h")


@pytest.fixture
async def limiters(services):
    prefix = create_unique_name("rates")
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(RateLimiter(services.env["REACH_REDIS"], prefix)) for _ in range(2)]


async def count_admitted(limiter, calls, rules=(RULE,)):
    return (await limiter.acquire_permits([("clerk", rules)] * calls)).count(None)


async def read_counter(limiter, rule=RULE):
    [(key, _, _)] = limiter._build_counters("clerk", [rule])
    return sum(map(int, await limiter.redis.hvals(key)))


async def test_unused_reserved_permits_are_released(limiters):
    first, second = limiters
    looser = parse_rule("role:*;resource:*;rate:9000/d")
    assert await count_admitted(first, 3, (RULE, looser)) + await count_admitted(first, 2, (RULE, looser)) == 5
    await first._release_tasks.wait(60)
    assert (await read_counter(first), await read_counter(first, looser)) == (5, 5)
    assert await count_admitted(second, 6000) == 4995


async def test_reserved_permits_need_no_round_trip(limiters, monkeypatch):
    limiter = limiters[0]
    monkeypatch.setattr("reach.storage.rate_limiter.RESERVATION_TTL_S", 60)
    assert await count_admitted(limiter, 1) == 1
    [reservation] = limiter._reservations.values()
    reservation.expires_at = float("inf")  # Independent of the time left in the slice.
    assert await read_counter(limiter) == 11
    assert await count_admitted(limiter, 10) == 10
    assert await read_counter(limiter) == 11
    await limiter._release_tasks.cancel()


async def test_processes_together_admit_exactly_the_limit(limiters):
    async def acquire_repeatedly(limiter):
        return sum([await count_admitted(limiter, 7) for _ in range(400)])

    early = sum(await asyncio.gather(*map(acquire_repeatedly, limiters)))
    for limiter in limiters:
        await limiter._release_tasks.wait(60)
    assert early + await count_admitted(limiters[0], 5000) == 5000
