"""Comparison of two payloads of the same read."""

from typing import Any


def _get_field(payload: Any, path: str) -> Any:
    if isinstance(payload, list):
        return [_get_field(item, path) for item in payload]
    name, _, rest = path.partition(".")
    value = payload.get(name) if isinstance(payload, dict) else None
    return _get_field(value, rest) if rest else value


def find_drifted_fields(fields: list[str], first: Any, second: Any) -> list[str]:
    """Return the dotted paths in `fields` whose values differ between `first` and `second`."""
    return [path for path in fields if _get_field(first, path) != _get_field(second, path)]
