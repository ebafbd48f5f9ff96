"""Template filters for numbers, times and JSON. Each returns plain text, which the template escapes."""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from reach.protocol import json_codec

PLACEHOLDER = "–"
STATES_BY_TONE = {
    "good": "ok allowed published healthy passing done completed approved acknowledged",
    "bad": "failed timeout unavailable degraded failing undo_failed disabled offline rejected",
    "warn": "denied invalid no_match rate_limited refused unknown undo_unknown unproven interrupted needs_attention "
    "awaiting_approval in_flagged_plan no_compensation held paused",
    "busy": "running queued confirm canary undoing compensating retiring stopping",
    "undo": "undone compensated resolved",
}
TONE_BY_STATE = {state: tone for tone, states in STATES_BY_TONE.items() for state in states.split()}


def format_duration(ms: float | None) -> str:
    if not isinstance(ms, int | float):
        return PLACEHOLDER
    units = ((3_600_000, "h"), (60_000, "min"), (1000, "s"))
    size, unit = next(((size, unit) for size, unit in units if ms >= size), (1, "ms"))
    return f"{ms / size:.{1 if ms / size < 100 else 0}f}".removesuffix(".0") + f" {unit}"


def format_percent(share: float | None) -> str:
    """Format `share` as a percentage, rounded down so that 100% means no failures."""
    return PLACEHOLDER if share is None else f"{int(share * 1000 + 1e-9) / 10:g}%"


def format_count(number: float) -> str:
    return f"{number:,.0f}"


def format_amount(number: float) -> str:
    """Format `number` without an exponent, and with its fraction if it has one."""
    return f"{number:,.3f}".rstrip("0").removesuffix(".")


def parse_time(at: float | str) -> datetime:
    return datetime.fromisoformat(at) if isinstance(at, str) else datetime.fromtimestamp(at, UTC)


def format_time(at: float | str) -> str:
    return f"{parse_time(at):%b %d, %H:%M:%S}"


def format_date_time(at: float | str) -> str:
    return f"{parse_time(at):%Y-%m-%d %H:%M:%S} UTC"


def format_age(at: float | str) -> str:
    seconds = max(time.time() - parse_time(at).timestamp(), 0)
    units = ((86_400, "d"), (3600, "h"), (60, "min"))
    size, unit = next(((size, unit) for size, unit in units if seconds >= size), (1, "s"))
    return f"{seconds // size:.0f} {unit} ago"


def format_json(value: Any, max_chars: int | None = 20_000) -> str:
    text = json_codec.build_formatter(json_codec.to_json_value, ensure_ascii=False, indent=2)(value)
    if max_chars and len(text) > max_chars:
        return f"{text[:max_chars]}\n… and {len(text) - max_chars:,} more characters"
    return text


FILTERS: dict[str, Callable[..., Any]] = {
    "age": format_age,
    "amount": format_amount,
    "date_time": format_date_time,
    "duration": format_duration,
    "json": format_json,
    "percent": format_percent,
    "timestamp": format_time,
    "number": format_count,
    "tone": lambda state: TONE_BY_STATE.get(state, "plain"),
    "humanize": lambda state: str(state).replace("_", " "),
}
