"""Extract the reason and the faulty fields from a backend's error reply."""

from collections.abc import Iterator
from typing import Any

from reach.protocol.expressions import format_text

MESSAGE_KEYS = (
    *("message", "error_description", "detail", "defaultMessage", "description", "msg", "error", "errors"),
    *("title", "reason", "issue"),
)
# The members by which one error names its field: RFC 9457, JSON:API, FastAPI, Spring, Stripe, Google and others.
FIELD_KEYS = ("loc", "pointer", "field", "param", "parameter", "propertyPath", "property", "instancePath")
# At the top of a reply, these are the URL's path and the error's name.
LIST_ITEM_FIELD_KEYS = (*FIELD_KEYS, "path", "name")
CONTAINER_KEYS = (
    *("error", "errors", "detail", "details", "invalid-params", "invalid_params", "invalidParams", "violations"),
    *("fieldViolations", "field_violations", "fieldErrors", "causes", "issues"),
)
REQUEST_PARTS = ("body", "query", "path", "header", "cookie")
MAX_FIELDS = 20


def describe_error(data: Any, reason: str | None = None) -> tuple[str, dict[str, str]]:
    """Return a one-line message for the error reply `data`, and a message for each invalid field.

    `reason`, if given, replaces the reply's own general message.
    """
    fields: dict[str, str] = {}
    for name, fault in _find_field_faults(data):
        if name in fields:
            fields[name] += f" {fault}"
        elif len(fields) < MAX_FIELDS:
            fields[name] = fault
    if not fields:
        return reason or _extract_message(data), fields
    parts = [reason] if reason else [text for text in _find_general_messages(data) if text not in fields.values()]
    return "; ".join([*parts, *(f"{name}: {fault}" for name, fault in fields.items())]), fields


def _extract_message(data: Any) -> str:
    """Return the human-readable part of `data`, or all of `data` as text if it has none."""
    if isinstance(data, dict):
        for key in MESSAGE_KEYS:
            if data.get(key) and data[key] is not True:
                details = [format_text(data[name]) for name in ("detail", "details") if name != key and data.get(name)]
                return " ".join([_extract_message(data[key]), *details])
    if isinstance(data, list):
        return "; ".join(map(_extract_message, data))
    return "" if data is None else " ".join(format_text(data).split())


def _find_general_messages(data: Any) -> Iterator[str]:
    """Yield the messages in `data` that refer to no single field."""
    if isinstance(data, list):
        yield from (_extract_message(item) for item in data if not any(_find_field_faults(item, is_item=True)))
    elif isinstance(data, dict):
        if key := next((key for key in MESSAGE_KEYS if data.get(key) and isinstance(data[key], str)), None):
            yield _extract_message(data[key])
        else:
            for key in ("error", "errors", "detail"):
                if not _is_message_list(data.get(key)):
                    yield from _find_general_messages(data.get(key))


def _find_field_faults(data: Any, *, is_item: bool = False) -> Iterator[tuple[str, str]]:
    if isinstance(data, list):
        for item in data:
            yield from _find_field_faults(item, is_item=True)
    if not isinstance(data, dict):
        return
    locator = data["source"] if isinstance(data.get("source"), dict) else data
    locations = (locator.get(key) for key in (LIST_ITEM_FIELD_KEYS if is_item else FIELD_KEYS))
    name = next(filter(None, map(_format_location, locations)), None)
    fault = next((data[key] for key in (*MESSAGE_KEYS, "code") if data.get(key) and isinstance(data[key], str)), None)
    if name and fault:
        yield name, fault
        return
    container_faults = [pair for key in CONTAINER_KEYS for pair in _find_field_faults(data.get(key))]
    yield from container_faults
    if not container_faults and not fault:
        yield from _walk_message_map(data, "")


def _format_location(location: Any) -> str | None:
    """Return a dotted name for a JSON Pointer, a list of keys, or a name."""
    if isinstance(location, list):
        keys = location[1:] if len(location) > 1 and location[0] in REQUEST_PARTS else location
        return ".".join(map(str, keys))
    if not isinstance(location, str):
        return None
    if not location.startswith(("/", "#/")):
        return location
    keys = location.removeprefix("#").removeprefix("/data/attributes").split("/")[1:]
    return ".".join(key.replace("~1", "/").replace("~0", "~") for key in keys)


def _is_message_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)


def _walk_message_map(value: Any, path: str) -> Iterator[tuple[str, str]]:
    """Yield from `{field: [messages]}` at any depth, as Django REST Framework, Rails and ASP.NET write it."""
    if _is_message_list(value):
        if path not in (*CONTAINER_KEYS, *MESSAGE_KEYS):
            yield path, " ".join(value)
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk_message_map(item, f"{path}.{key}" if path else str(key))
