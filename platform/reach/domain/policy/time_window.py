"""Weekly time windows, such as `mon-fri 09:00-18:00 Asia/Shanghai`."""

import re
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

DAYS = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
MAX_WINDOW_LENGTH = 500
WINDOW_PATTERN = re.compile(
    r"(?:(?P<days>[a-z, -]+?)\s+)?(?:(\d\d?):([0-5]\d)\s*-\s*(\d\d?):([0-5]\d)\s+)?(?P<zone>\S+)", re.I
)


class TimeWindow(NamedTuple):
    days: frozenset[int]
    start_minute: int  # minutes after midnight
    end_minute: int
    zone: ZoneInfo

    def contains(self, now: float) -> bool:
        local = datetime.fromtimestamp(now, self.zone)
        day, minute = local.weekday(), local.hour * 60 + local.minute
        if self.start_minute < self.end_minute:
            return day in self.days and self.start_minute <= minute < self.end_minute
        # An overnight window belongs to the day on which it starts.
        return (day in self.days and minute >= self.start_minute) or (
            (day - 1) % 7 in self.days and minute < self.end_minute
        )


@lru_cache(maxsize=8192)
def parse_window(text: str) -> TimeWindow:
    """Parse `[days] [HH:MM-HH:MM] zone`. Raise ValueError if `text` is malformed."""
    match = WINDOW_PATTERN.fullmatch(" ".join(text.split())) if len(text) <= MAX_WINDOW_LENGTH else None
    try:
        if not match:
            raise ValueError
        days: set[int] = set()
        for span in (match["days"] or "mon-sun").lower().split(","):
            first, *rest = (DAYS.index(day.strip()) for day in span.split("-"))
            days.update((first + step) % 7 for step in range(((rest or [first])[-1] - first) % 7 + 1))
        start_minute, end_minute = (
            int(match[n] or default) * 60 + int(match[n + 1] or 0) for n, default in ((2, 0), (4, 24))
        )
        if start_minute == end_minute or start_minute >= 24 * 60 or end_minute > 24 * 60:
            raise ValueError
        return TimeWindow(frozenset(days), start_minute, end_minute, ZoneInfo(match["zone"]))
    except ValueError, ZoneInfoNotFoundError, OSError:
        raise ValueError(
            f"{text!r} is not a window; write days, hours and a time zone, like mon-fri 09:00-18:00 Asia/Shanghai"
        ) from None
