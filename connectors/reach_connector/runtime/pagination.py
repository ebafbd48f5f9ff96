"""Split a payload into pages of at most `max_bytes`.

A page has the payload's own shape. Lists are split between items and objects between fields; an item is split
internally only if it alone exceeds the page size. A cursor holds a position and the payload's digest, so any replica
can continue from it.
"""

import base64
import bisect
import hashlib
from typing import Any

from reach.protocol import json_codec
from reach.protocol.result import Outcome
from reach_connector.errors import ToolError

Position = list[int]
NOTHING_FITS: Any = object()
_format_canonical = json_codec.build_formatter(sort_keys=True)


def paginate_outcome(outcome: Outcome, max_bytes: int | None, cursor: str | None) -> Outcome:
    """Return the page of `outcome` that starts at `cursor`, marked partial if another page follows.

    Raises ToolError if `cursor` is malformed or stale, or if no value fits in `max_bytes`.
    """
    if outcome.status != "ok" or not (max_bytes or cursor):
        return outcome
    if not cursor and max_bytes and _get_encoded_size(outcome.payload) <= max_bytes:
        return outcome
    canonical = _format_canonical(outcome.payload).encode()
    digest = hashlib.sha256(canonical).hexdigest()[:16]
    start, cursor_budget = _parse_cursor(cursor, digest) if cursor else ([], 0)
    budget = max_bytes or cursor_budget
    try:
        page, next_position = _take_page(outcome.payload, start, budget, True)
    except IndexError:
        raise _build_bad_cursor_error() from None
    if page is NOTHING_FITS:
        raise ToolError(f"No value fits in {budget} bytes; raise max_bytes.", code="budget_too_small")
    if next_position is None:
        return outcome.model_copy(update={"payload": page})
    next_cursor = base64.urlsafe_b64encode(json_codec.encode([digest, budget, *next_position])).decode()
    return outcome.model_copy(update={"payload": page, "partial": True, "cursor": next_cursor})


def _build_bad_cursor_error() -> ToolError:
    return ToolError("The cursor is not valid for this tool; pass it exactly as it was returned.", code="bad_cursor")


def _parse_cursor(cursor: str, digest: str) -> tuple[Position, int]:
    """Return the position and the page size in `cursor`. Raises ToolError unless it was issued for `digest`."""
    try:
        cursor_digest, budget, *position = json_codec.decode(base64.urlsafe_b64decode(cursor))
    except ValueError, TypeError, RecursionError:
        raise _build_bad_cursor_error() from None
    if not all(type(number) is int and number >= 0 for number in (budget, *position)):
        raise _build_bad_cursor_error()
    if cursor_digest != digest:
        raise ToolError(
            "The data has changed since the cursor was issued; start again without it.", code="stale_cursor"
        )
    return position, budget


def _get_encoded_size(value: Any) -> int:
    return len(json_codec.encode(value))


def _take_page(value: Any, start: Position, available_bytes: int, can_split: bool) -> tuple[Any, Position | None]:
    """Return the part of `value` from `start` that fits in `available_bytes`, and the position of the remainder.

    `can_split` allows splitting a string or a list item. Raises IndexError if `start` is out of range.
    """
    if not start and _get_encoded_size(value) <= available_bytes:
        return value, None
    first_index = start[0] if start else 0
    if not isinstance(value, dict | list | str) or not value:
        return NOTHING_FITS, []
    if first_index >= len(value):
        raise IndexError(first_index)
    if isinstance(value, str):
        end_indexes = range(first_index + 1, min(len(value), first_index + available_bytes) + 1)
        end = (
            first_index
            + bisect.bisect_right(
                end_indexes, available_bytes, key=lambda end: _get_encoded_size(value[first_index:end])
            )
            if can_split
            else first_index
        )
        return value[first_index:end] or NOTHING_FITS, [end] if end < len(value) else None
    # Small fields come first, so that the first page has the metadata that accompanies a long list.
    keys: Any = (
        sorted(value, key=lambda key: (_get_encoded_size(value[key]), key))
        if isinstance(value, dict)
        else range(len(value))
    )
    page_items: dict[Any, Any] = {}
    available_bytes -= 1  # Two brackets, less the comma that the first item does not need.
    next_position: Position | None = None
    for index in range(first_index, len(keys)):
        item, inner_start = value[keys[index]], start[1:] if index == first_index else []
        available_bytes -= 1 + (_get_encoded_size(keys[index]) + 1 if isinstance(value, dict) else 0)
        can_split_item = can_split and not page_items
        if can_split_item or inner_start or isinstance(value, dict) or _get_encoded_size(item) <= available_bytes:
            part, inner_next_position = _take_page(item, inner_start, available_bytes, can_split_item)
        else:
            part, inner_next_position = NOTHING_FITS, []
        if part is NOTHING_FITS:
            next_position = [index, *inner_start]
            break
        page_items[keys[index]] = part
        available_bytes -= _get_encoded_size(part)
        if inner_next_position is not None:
            next_position = [index, *inner_next_position]
            break
    if not page_items:
        return NOTHING_FITS, next_position
    return page_items if isinstance(value, dict) else list(page_items.values()), next_position
