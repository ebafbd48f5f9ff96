"""Process a large JSON reply one slice of its longest array at a time.

Decoded JSON takes about ten times its size in memory, and decoding it blocks the event loop. So the array's items stay
encoded, as `Raw` views of the reply's bytes, and each slice is decoded within a copy of the rest of the document.
"""

import secrets
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from msgspec import Raw

from reach.protocol import json_codec, limits
from reach.protocol.result import Outcome

MIN_DOCUMENT_BYTES = 2 * limits.INLINE_PAYLOAD_BYTES
SLICE_BYTES = 64 * 1024
MAX_ARRAY_DEPTH = 8

type Path = tuple[str, ...]


def split_document(content: bytes | Raw, depth: int = 0) -> Any:
    """Decode the JSON `content`, but leave the items of an array that is over half of it encoded, except the first.

    Return None if `content` has no such array. Raises ValueError if it is not JSON.
    """
    start = bytes(memoryview(content)[:256]).lstrip()
    # A Raw takes more memory than a number.
    if start.startswith(b"[") and start[1:].lstrip()[:1] in (b"{", b"[", b'"'):
        items: list[Any] = msgspec.json.decode(content, type=list[Raw])
        items[0] = decode_items(items[0])
        return items
    if start.startswith(b"{") and depth < MAX_ARRAY_DEPTH:
        fields = msgspec.json.decode(content, type=dict[str, Raw])
        name = next((name for name, value in fields.items() if 2 * len(value) > len(content)), None)
        if name is not None and (largest := split_document(fields[name], depth + 1)) is not None:
            return {key: largest if key == name else decode_items(value) for key, value in fields.items()}
    return None


def decode_items(data: Any) -> Any:
    """Return a copy of `data` with each Raw decoded. Raises ValueError."""
    return json_codec.map_scalars(data, lambda value: json_codec.decode(bytes(value)) if type(value) is Raw else value)


def iter_lists(data: Any, path: Path = ()) -> Iterator[tuple[Path, list[Any]]]:
    """Yield each list of `data` that is not inside another list, with its path."""
    if isinstance(data, list):
        yield path, data
    elif isinstance(data, dict) and len(path) < MAX_ARRAY_DEPTH:
        for key, value in data.items():
            if isinstance(value, dict | list):
                yield from iter_lists(value, (*path, key))


def _replace_at_path(data: Any, path: Path, value: Any) -> Any:
    return {**data, path[0]: _replace_at_path(data[path[0]], path[1:], value)} if path else value


class SlicedPayload:
    """The payload of an outcome whose JSON is produced on demand. `convert` turns a document into its outcome."""

    def __init__(
        self, document: Any, path: Path, items: list[Any], convert: Callable[[Any], Outcome], payload_path: Path
    ) -> None:
        self.warnings: list[str] = []
        """The first warnings of a slice. They are known once the iteration has ended."""
        self._document, self._path, self._items = document, path, items
        self._convert, self._payload_path = convert, payload_path

    @classmethod
    def create(cls, data: Any, convert: Callable[[Any], Outcome]) -> SlicedPayload | None:
        """Return the payload of `data`, or None unless `convert` maps its encoded array to exactly one list."""
        encoded_lists = ((path, items) for path, items in iter_lists(data) if Raw in map(type, items))
        if (found := next(encoded_lists, None)) is None:
            return None
        path, items = found
        empty, single = (convert(_replace_at_path(data, path, items[:count])).payload for count in (0, 1))
        empty_paths = {path for path, values in iter_lists(empty) if not values}
        grown_paths = [path for path, values in iter_lists(single) if len(values) == 1 and path in empty_paths]
        if len(grown_paths) == 1:
            return cls(_replace_at_path(data, path, []), path, items, convert, grown_paths[0])
        # If the array is not returned at all, no item can change the payload.
        return cls(_replace_at_path(data, path, []), path, [], convert, ()) if empty == single else None

    def _iter_slices(self, slice_bytes: int) -> Iterator[list[Raw | bytes]]:
        encoded_items: list[Raw | bytes] = []
        size = 0
        for item in self._items:
            encoded_items.append(item if type(item) is Raw else json_codec.encode(item))
            if (size := size + len(encoded_items[-1])) >= slice_bytes:
                yield encoded_items
                encoded_items, size = [], 0
        if encoded_items:
            yield encoded_items

    def _convert_slice(self, encoded_items: list[Raw | bytes]) -> Any:
        items = Raw(b"[%s]" % b",".join(encoded_items))
        outcome = self._convert(_replace_at_path(self._document, self._path, items))
        self.warnings = self.warnings or outcome.warnings or []
        return outcome.payload

    def __iter__(self) -> Iterator[bytes]:
        """Yield the payload's JSON in pieces. Raises what `convert` raises, and ValueError for an unusable slice."""
        envelope, marker = self._convert_slice([]), secrets.token_hex(16)
        if not self._items:
            yield json_codec.encode(envelope)
            return
        content = json_codec.encode(_replace_at_path(envelope, self._payload_path, [marker]))
        prefix, _, suffix = content.partition(f'"{marker}"'.encode())
        # Each slice repeats the work on the rest of the document, so it must be at least as large.
        for items in self._iter_slices(max(SLICE_BYTES, len(json_codec.encode(self._document, fallback=bytes)))):
            converted = dict(iter_lists(payload := self._convert_slice(items))).get(self._payload_path)
            if converted is None or len(converted) != len(items):
                raise ValueError("an item of its array is not JSON data")
            content = json_codec.encode(converted)
            if limits.is_nested_too_deep(payload, content + suffix):
                raise ValueError(f"it nests deeper than the limit of {limits.PAYLOAD_NESTING} levels")
            yield prefix + content[1:-1]
            prefix = b","
        yield suffix
