"""The first line of an imported manifest: the import's options, and a digest that detects manual edits."""

import hashlib
import json
from typing import Any

HEADER_PREFIX = b"# reach import: "


def _compute_digest(body: bytes) -> str:
    return hashlib.sha256(b"\n".join(body.splitlines())).hexdigest()[:16]  # git may convert line endings.


def add_header(body: bytes, options: dict[str, Any]) -> bytes:
    return HEADER_PREFIX + json.dumps({**options, "digest": _compute_digest(body)}).encode() + b"\n" + body


def read_header(content: bytes) -> tuple[dict[str, Any], bool] | None:
    """Return the import's options and whether the manifest was edited since. None if it has no valid header."""
    before, prefix, rest = content.partition(HEADER_PREFIX)
    line, _, body = rest.partition(b"\n")
    try:
        options = json.loads(line) if prefix else None
    except ValueError:
        return None
    if not isinstance(options, dict):
        return None
    is_edited = options.pop("digest", None) != _compute_digest(body) or bool(before.removeprefix(b"\xef\xbb\xbf"))
    return options, is_edited
