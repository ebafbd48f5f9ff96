"""Send a call's inline files by reference when they would not fit in an intent."""

import base64
from collections.abc import Awaitable, Callable
from typing import Any

from reach.protocol import limits
from reach.protocol.errors import InvalidInput

# Leaves room for the other parameters.
MAX_INLINE_CHARS = limits.INTENT_BYTES - 64 * 1024


def _list_inline_files(value: Any) -> list[dict[str, Any]]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, dict) and isinstance(item.get("base64"), str)]


def has_oversized_files(params: Any) -> bool:
    if not isinstance(params, dict):
        return False
    values = [value for value in params.values() if isinstance(value, dict | list)]
    return sum(len(file["base64"]) for value in values for file in _list_inline_files(value)) > MAX_INLINE_CHARS


def decode_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError as error:
        raise InvalidInput(f"A file's base64 is not valid: {error}.") from None


def _accepts_file_id(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    alternatives = [schema.get("items"), *schema.get("anyOf", ())]
    return "file_id" in schema.get("properties", {}) or any(map(_accepts_file_id, alternatives))


async def upload_inline_files(
    upload: Callable[[bytes], Awaitable[dict[str, str]]], params: dict[str, Any], schema: dict[str, Any]
) -> None:
    """In `params`, replace the `base64` of each file by a `file_id`, where the tool's `schema` declares one."""
    for name, value in params.items():
        if _accepts_file_id(schema.get("properties", {}).get(name)):
            for file in _list_inline_files(value):
                file |= await upload(decode_base64(file.pop("base64")))
