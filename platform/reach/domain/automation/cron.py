"""Cron expressions in a time zone. Times are seconds since the epoch.

Daylight saving follows Debian's cron. With a fixed minute and hour, a skipped local time fires when the clock has
jumped, and a repeated one fires the first time only. If either field begins with `*`, ticks follow elapsed time.
"""

from datetime import datetime
from functools import lru_cache
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

MAX_CRON_CHARS = 200
ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}
# Any time before the schedules' own would do.
REFERENCE_TIME = 1_700_000_000


def check_cron(cron: str) -> str:
    """Return `cron` with single spaces. Raise ValueError if it is malformed or has no tick."""
    cron = " ".join(cron.split())
    try:
        if len(cron) > MAX_CRON_CHARS:
            raise CronSimError(f"Over {MAX_CRON_CHARS} characters")
        if find_next_tick(cron, "UTC", REFERENCE_TIME) is None:
            raise CronSimError("No date matches")
    except CronSimError as error:
        raise ValueError(
            f"{cron[:64]!r} is not a cron expression ({str(error).lower()}); "
            'write minute, hour, day, month and weekday, like "0 2 * * *"'
        ) from None
    return cron


@lru_cache(maxsize=16_384)
def find_next_tick(cron: str, time_zone: str, after: int) -> int | None:
    """Return the first tick later than `after`, or None if there is none in 50 years."""
    expression, start = ALIASES.get(cron, cron), datetime.fromtimestamp(after - 60, ZoneInfo(time_zone))
    seconds = sorted(CronSim(expression, start).seconds)
    # CronSim applies its daylight-saving rules only to five fields, so the seconds are added here. Started in a
    # repeated hour, it returns that hour's first occurrence, which is in the past.
    for minute in CronSim(" ".join(expression.split()[-5:]), start):
        minute_start = int(minute.timestamp())
        for second in seconds:
            if minute_start + second > after:
                return minute_start + second
    return None


@lru_cache(maxsize=16_384)
def find_last_tick(cron: str, time_zone: str, first_tick: int, until: int) -> int:
    """Return the last tick that is not later than `until`, given that `first_tick` is such a tick."""
    last_tick = first_tick
    while (tick := find_next_tick(cron, time_zone, last_tick)) is not None and tick <= until:
        # A binary search, because a long outage can span millions of ticks.
        middle = (tick + until) // 2
        later_tick = find_next_tick(cron, time_zone, middle)
        last_tick, until = (later_tick, until) if later_tick is not None and later_tick <= until else (tick, middle)
    return last_tick
