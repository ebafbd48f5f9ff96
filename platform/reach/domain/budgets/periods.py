"""Calendar periods, such as `1d` or `1mo`, in a time zone. They cover all time and never overlap."""

import math
import re
from datetime import date, datetime, time
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

DAY_S = 86_400
# Each unit as a multiple of seconds, days or months.
UNITS = {
    "s": (1, "s"),
    "m": (60, "s"),
    "h": (3600, "s"),
    "d": (1, "d"),
    "w": (7, "d"),
    "mo": (1, "mo"),
    "y": (12, "mo"),
}
MAX_COUNTS = {"s": DAY_S, "d": 3660, "mo": 120}


class Period(NamedTuple):
    start: float
    end: float


@lru_cache(maxsize=1024)
def parse_period_length(text: str) -> tuple[int, str]:
    """Return a length such as `2w` as a count and one of the units s, d and mo. Raise ValueError."""
    match = re.fullmatch(r"([1-9][0-9]{0,5}) ?([a-z]+)", text)
    if not match or match[2] not in UNITS:
        raise ValueError(f"{text!r} is not a period; write it like 15m, 1h, 1d, 1w, 1mo or 1y")
    factor, unit = UNITS[match[2]]
    count = int(match[1]) * factor
    if unit == "s" and DAY_S % count:
        raise ValueError(f"{text!r} does not divide a day evenly; use a period that does, or whole days such as 2d")
    if count > MAX_COUNTS[unit]:
        raise ValueError("a period is limited to 10 years")
    return (1, "d") if (count, unit) == (DAY_S, "s") else (count, unit)


def find_period(length: str, time_zone: str, now: float) -> Period:
    """Return the period that contains `now`.

    Weeks start on Monday, and months are counted from January. Shorter periods are counted from midnight, and the last
    one of a day ends at the next midnight, also when the clocks change.
    """
    count, unit = parse_period_length(length)
    zone = ZoneInfo(time_zone)

    def get_midnight(day: date) -> float:
        return datetime.combine(day, time(), zone).timestamp()

    today = datetime.fromtimestamp(now, zone).date()
    if unit == "mo":
        first_month = (today.year * 12 + today.month - 1) // count * count
        bounds = [date(month // 12, month % 12 + 1, 1) for month in (first_month, first_month + count)]
    else:
        day_count = count if unit == "d" else 1
        first_day = (today.toordinal() - 1) // day_count * day_count + 1  # Day 1 is a Monday.
        bounds = [date.fromordinal(first_day), date.fromordinal(first_day + day_count)]
    start, end = map(get_midnight, bounds)
    if unit == "s":
        last_index = min(DAY_S // count, math.ceil((end - start) / count)) - 1
        index = min((now - start) // count, last_index)
        start += index * count
        end = end if index == last_index else start + count
    return Period(start, end)
