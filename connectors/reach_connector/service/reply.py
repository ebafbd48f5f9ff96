"""A backend's reply, before it is projected onto the tool's `returns`."""

import base64
import math
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from msgspec import Raw

from reach.protocol import json_codec
from reach_connector.service.sliced_payload import MIN_DOCUMENT_BYTES, decode_items, split_document

MISSING: Any = object()


@dataclass(slots=True)
class Reply:
    data: Any
    is_untyped: bool = False
    """Every value is text, as in XML, and takes its type from `returns`."""
    incomplete_reason: str | None = None
    """Why `data` is only a part of the backend's result."""
    next_position: str | None = None
    """The position of the remainder. It returns as `CallContext.position` when the agent sends the result's cursor."""
    is_accepted_only: bool = False
    """The backend accepted the request, but has not confirmed its completion."""
    is_partly_failed: bool = False
    is_file: bool = False
    """`data` is {content_type, base64}, which is not projected onto `returns`."""
    warning: str | None = None
    has_encoded_items: bool = False
    """A list in `data` may hold items that are still JSON (see sliced_payload.py)."""


class UnreadableReplyError(Exception):
    """The backend applied the request, but its reply cannot be interpreted. A read fails; a write is still `ok`."""

    def __init__(self, message: str, reply: Reply | None = None) -> None:
        """`reply`, if given, tells whether the request was only accepted, or partly failed."""
        super().__init__(message)
        self.reply = reply


def split_large_reply(content: bytes) -> Reply | None:
    """Return the reply of the JSON `content` with encoded items, or None if it must be decoded whole."""
    if len(content) >= MIN_DOCUMENT_BYTES:
        with suppress(ValueError, RecursionError):  # Decoding it whole names the fault.
            if (data := split_document(content)) is not None:
                return Reply(data, has_encoded_items=True)
    return None


def get_at_path(data: Any, path: str | None) -> Any:
    """Return the value of `data` at the dotted `path`, such as `lines.0.sku`, or MISSING."""
    if not path:
        return data
    if isinstance(data, dict) and path in data:
        return data[path]
    for part in path.split("."):
        if isinstance(data, dict) and part in data:
            data = data[part]
        elif isinstance(data, list) and part.isdecimal() and int(part) < len(data):
            data = data[int(part)]
            data = decode_items(data) if type(data) is Raw else data
        else:
            return None if data is None else MISSING
    return data


def to_json_data(value: Any) -> Any:
    """Convert a driver's values to JSON data. JSON has no NaN or infinity, so those become text."""
    if isinstance(value, dict):
        return {str(key): to_json_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_data(item) for item in value]
    if isinstance(value, Decimal) and value.is_finite():
        return json_codec.parse_number(format(value, ".0f" if value == value.to_integral_value() else "f"))
    if isinstance(value, Decimal | float) and not math.isfinite(value):
        return str(Decimal(value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return json_codec.to_json_value(value, fallback=str)
