"""Enforces the rate limits of policy rules with per-agent sliding-window counters in Redis.

While far below a limit, a process reserves a few extra permits, so that the next calls need no round trip. It uses them
only within the window slice that counts them, and releases the unused ones.
"""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import structlog
from pydantic_core import to_json
from redis.exceptions import RedisError

from reach.domain.policy.rule import Rule
from reach.protocol.result import Outcome, build_rejected_outcome
from reach.protocol.units import parse_rate
from reach.runtime.tasks import BackgroundTasks, close_quietly
from reach.storage.redis_client import build_redis_client, is_cluster_client

log = structlog.get_logger()
RESERVATION_TTL_S = 0.25
RESERVATION_FRACTION = 0.002

# A window has 20 slices, each counted until all of it has left the window, so a limit is never exceeded. Each request
# is {count, reserve, {{index in KEYS, limit, window in ms}, ...}}. Each reply is {granted, wait in ms, limiting rule
# number, reserved, ms left in the shortest slice, each rule's slice}.
ACQUIRE_SCRIPT = """
local clock = redis.call('TIME')
local now = clock[1] * 1000 + clock[2] / 1000
local replies = {}
for _, request in ipairs(cjson.decode(ARGV[1])) do
  local granted, reserve, wait, limiting, left, current = request[1], request[2], 0, 1, math.huge, {}
  for number, rule in ipairs(request[3]) do
    local width, used, oldest = rule[3] / 20, 0, math.floor(now * 20 / rule[3])
    current[number], left = string.format('%d', oldest), math.min(left, (oldest + 1) * width - now)
    local slices = redis.call('HGETALL', KEYS[rule[1]])
    for i = 1, #slices, 2 do
      local slice = tonumber(slices[i])
      if (slice + 21) * width <= now then redis.call('HDEL', KEYS[rule[1]], slices[i])
      elseif tonumber(slices[i + 1]) > 0 then used, oldest = used + slices[i + 1], math.min(oldest, slice) end
    end
    if used + request[1] > rule[2] / 2 then reserve = 0 end
    if rule[2] - used < granted then
      granted, wait, limiting = math.max(rule[2] - used, 0), (oldest + 21) * width - now, number
    end
  end
  if granted > 0 then
    for number, rule in ipairs(request[3]) do
      redis.call('HINCRBY', KEYS[rule[1]], current[number], granted + reserve)
      redis.call('PEXPIRE', KEYS[rule[1]], math.ceil(rule[3] * 1.1))
    end
  end
  table.insert(replies, {granted, math.ceil(wait), limiting, reserve, math.floor(left), current})
end
return replies
"""
RELEASE_SCRIPT = """
for number, key in ipairs(KEYS) do
  if redis.call('HEXISTS', key, ARGV[number + 1]) == 1 then redis.call('HINCRBY', key, ARGV[number + 1], -ARGV[1]) end
end
"""

Counters = list[tuple[str, int, float]]


@dataclass(slots=True)
class _Reservation:
    permit_count: int
    expires_at: float


class RateLimiter:
    def __init__(self, url: str, prefix: str) -> None:
        self.redis = build_redis_client(url)
        self._acquire_script = self.redis.register_script(ACQUIRE_SCRIPT)
        # No retry: releasing twice would let a limit be exceeded.
        self._redis_without_retry = build_redis_client(url, retry_count=0)
        self._release_script = self._redis_without_retry.register_script(RELEASE_SCRIPT)
        # In a cluster, the hash tag puts all counters in one slot, so that one script can check a whole batch.
        self._key_prefix = prefix + ("{rate}" if is_cluster_client(self.redis) else "rate")
        self._unavailable_until = 0.0
        self._reservations: dict[tuple[str, ...], _Reservation] = {}
        self._release_tasks = BackgroundTasks()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._release_tasks.wait(2 * RESERVATION_TTL_S)
        await self._release_tasks.cancel()
        await close_quietly(asyncio.gather(self.redis.aclose(), self._redis_without_retry.aclose()))

    def acquire_reserved_permit(self, agent: str, rules: Sequence[Rule]) -> bool:
        """Use one permit that is reserved for `agent` and `rules`. Return False if none is left."""
        reservation = self._reservations.get((agent, *[rule.id for rule in rules]))
        if not (reservation and reservation.permit_count and time.monotonic() < reservation.expires_at):
            return False
        reservation.permit_count -= 1
        return True

    async def acquire_permits(self, calls: Sequence[tuple[str, Sequence[Rule]]]) -> list[Outcome | None]:
        """Acquire a permit for each (agent, rate rules) pair, in at most one round trip.

        Return None for each call that is admitted, and a rejection for each that is over a limit or cannot be checked.
        """
        rejections: list[Outcome | None] = [None] * len(calls)
        indexes_by_key: dict[tuple[str, ...], list[int]] = {}
        now = time.monotonic()
        for index, (agent, rules) in enumerate(calls):
            if rules and not self.acquire_reserved_permit(agent, rules):
                indexes_by_key.setdefault((agent, *[rule.id for rule in rules]), []).append(index)
        if not indexes_by_key:
            return rejections
        requests = [(len(indexes), self._build_counters(*calls[indexes[0]])) for indexes in indexes_by_key.values()]
        replies = await self._request_permits(requests)
        for number, (reservation_key, indexes) in enumerate(indexes_by_key.items()):
            if replies is None:
                granted = 0
                outcome = build_rejected_outcome(
                    "unavailable", "rates_unavailable", "This call's rate limit cannot be checked now."
                )
            else:
                granted, wait_ms, limiting_rule_number, reserved_count, left_ms, slices = replies[number]
                if reserved_count:
                    reservation = self._reservations[reservation_key] = _Reservation(
                        reserved_count, now + min(left_ms / 1000, RESERVATION_TTL_S)
                    )
                    self._release_tasks.spawn(
                        self._release_reservation(reservation_key, reservation, requests[number][1], slices)
                    )
                if granted == len(indexes):
                    continue
                rate, wait_s = calls[indexes[0]][1][limiting_rule_number - 1].rate, wait_ms / 1000
                message = f"The limit of {rate} is reached. Try again in {wait_s:.1f} s."
                outcome = build_rejected_outcome("rate_limited", "rate_limited", message, retry_after_s=wait_s)
            for index in indexes[granted:]:
                rejections[index] = outcome.model_copy(deep=True)
        return rejections

    async def _request_permits(self, requests: list[tuple[int, Counters]]) -> list[list[Any]] | None:
        if time.monotonic() < self._unavailable_until:
            return None  # Fail fast: calls without a rate limit share these batches and must not wait for each timeout.
        key_indexes: dict[str, int] = {}
        encoded = [
            (
                requested_count,
                int(min(limit for _, limit, _ in counters) * RESERVATION_FRACTION),
                [(key_indexes.setdefault(key, len(key_indexes) + 1), *rate) for key, *rate in counters],
            )
            for requested_count, counters in requests
        ]
        try:
            replies: list[list[Any]] = await self._acquire_script(keys=list(key_indexes), args=[to_json(encoded)])
        except (RedisError, OSError) as error:
            log.warning("cannot reach Redis; rejecting calls that have a rate limit", error=repr(error))
            self._unavailable_until = time.monotonic() + 2
            return None
        return replies

    async def _release_reservation(
        self, reservation_key: tuple[str, ...], reservation: _Reservation, counters: Counters, slices: list[bytes]
    ) -> None:
        await asyncio.sleep(reservation.expires_at - time.monotonic())
        if self._reservations.get(reservation_key) is reservation:
            del self._reservations[reservation_key]
        if reservation.permit_count:
            with suppress(RedisError, OSError):
                await self._release_script(
                    keys=[key for key, _, _ in counters], args=[reservation.permit_count, *slices]
                )

    def _build_counters(self, agent: str, rules: Sequence[Rule]) -> Counters:
        rates = [(rule.id, *parse_rate(rule.rate or "")) for rule in rules]
        return [(f"{self._key_prefix}:{rule_id}:{agent}", limit, window_s * 1000) for rule_id, limit, window_s in rates]
