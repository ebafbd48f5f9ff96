"""Field types for names, durations and rates."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

# No dots: these become part of topic names and keys.
Name = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,63}$")]
ToolId = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_.-]{0,127}$")]
# `parent/name` is a subgroup, which the rules for `parent` also cover.
Group = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_.-]{0,127}(/[^\s,;/*?\[\]]{1,64})?$")]

UNIT_SECONDS = {
    "ms": 0.001,
    **dict.fromkeys(["", "s", "sec", "second"], 1.0),
    **dict.fromkeys(["m", "min", "minute"], 60.0),
    **dict.fromkeys(["h", "hour"], 3600.0),
    **dict.fromkeys(["d", "day"], 86_400.0),
}
# With a longer duration, dates overflow and Redis rejects the expiry.
MAX_DURATION_YEARS = 1000


def _check_max_duration(seconds: float) -> float:
    if seconds > MAX_DURATION_YEARS * 366 * UNIT_SECONDS["d"]:
        raise ValueError(f"a duration is limited to {MAX_DURATION_YEARS} years")
    return seconds


def parse_seconds(value: Any) -> Any:
    """Return a duration such as `5m` in seconds. A `value` that is not a string is returned unchanged."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]*)", value.strip().lower())
    if not match or match[2] not in UNIT_SECONDS:
        raise ValueError(f"{value!r} is not a duration; write it like 500ms, 10s, 5m, 2h or 30d")
    return float(match[1]) * UNIT_SECONDS[match[2]]


def parse_rate(text: str) -> tuple[int, float]:
    """Return a rate such as `100/m` as (call count, period in seconds). Raises ValueError if `text` is not a rate."""
    match = re.fullmatch(r"([1-9]\d{0,17})\s*/\s*([1-9]\d{0,17})?([a-z]+)", text.strip().lower())
    if not match or match[3] not in UNIT_SECONDS:
        raise ValueError(f"{text!r} is not a rate; write it like 20/s, 100/m, 5000/h or 10/5s")
    return int(match[1]), _check_max_duration(int(match[2] or 1) * UNIT_SECONDS[match[3]])


def _normalize_rate(text: str) -> str:
    parse_rate(text)
    return "".join(text.split()).lower()


Seconds = Annotated[
    float, BeforeValidator(parse_seconds), Field(gt=0, allow_inf_nan=False), AfterValidator(_check_max_duration)
]
Rate = Annotated[str, AfterValidator(_normalize_rate)]
