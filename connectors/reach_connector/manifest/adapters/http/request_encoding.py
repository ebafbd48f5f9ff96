"""Encode parameter values as paths, queries, headers and bodies, following OpenAPI's style table.

Every value is escaped or rejected, so that it cannot change the structure of the request.
"""

import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, quote_plus, unquote, unquote_plus

import xmltodict

from reach.manifest.fields import FILE_STYLES, Placement
from reach.manifest.http import PLACEHOLDER, HttpEntry
from reach.protocol import json_codec
from reach.protocol.expressions import format_text
from reach_connector.files import decode_inline_file
from reach_connector.manifest.adapters.base import DEFAULT_PLACEMENT, build_parameter_error
from reach_connector.transport.query import NO_VALUE, PreEncodedText, QueryPairs, encode_query, percent_encode

SEPARATORS = {"comma": ",", "space": " ", "pipe": "|", "tab": "\t"}
MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+(;[ -~]*)?", re.ASCII)
PATH_SAFE = "/:@!$&'()*+,;=%"
# The reserved characters that are not delimiters inside a query value.
QUERY_RESERVED = "/?:@!$'()*,"
PERCENT_TRIPLET = re.compile(r"(%[0-9A-Fa-f]{2})")
# Also matches the path as a server sees it after decoding %2F or %5C, or dropping a ;suffix.
DOT_SEGMENT = re.compile(r"(^|[/\\])\.\.?($|[/\\;])")
# RFC 7578 leaves a part's name in UTF-8. These are the escapes of HTML forms, and that of a quoted string.
PART_NAME_ESCAPES = {ord('"'): "%22", ord("\\"): "\\\\"} | {code: f"%{code:02X}" for code in (*range(32), 127)}
XML_NAME = re.compile(r"[^\W\d][\w.-]*")
ILLEGAL_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_format_ascii_json = json_codec.build_formatter(separators=(",", ":"))


@dataclass(frozen=True)
class LoadedFile:
    """A file parameter whose `file_id` has been read from the hub."""

    content: bytes
    attributes: dict[str, Any]


def _percent_encode_keeping_reserved(text: str) -> str:
    parts = PERCENT_TRIPLET.split(text)
    parts[::2] = [quote(part, safe=QUERY_RESERVED) for part in parts[::2]]
    return "".join(parts)


def _check_items(name: str, items: list[Any]) -> None:
    if any(item is None for item in items):
        raise build_parameter_error(name, "has a null item, which only a JSON body can carry")


def _join_items(name: str, value: Any, separator: str, escape: Callable[[str], str], *, explode: bool = False) -> str:
    """Join a list's items, or an object's keys and values: as `key=value` if `explode` is set."""
    if isinstance(value, dict):
        groups = [[key, item] for key, item in value.items() if item is not None]
    else:
        groups = [[item] for item in value] if isinstance(value, list) else [[value]]
    _check_items(name, [item for group in groups for item in group])
    texts = [[escape(format_text(item)) for item in group] for group in groups]
    if isinstance(value, list | dict) and any(separator in text for group in texts for text in group):
        raise build_parameter_error(name, f"has an item that contains its separator {separator!r}")
    return separator.join(("=" if explode else separator).join(group) for group in texts)


def format_header(name: str, value: Any, placement: Placement) -> str:
    if placement.style == "json":
        return _format_ascii_json(value)
    return _join_items(name, value, SEPARATORS.get(placement.style or "", ","), str, explode=placement.explode)


def format_cookie(name: str, value: Any, placement: Placement) -> str:
    style = placement.style or ("repeat" if placement.explode else "comma")
    return "; ".join(encode_query([pair]) for pair in list_pairs(name, value, style))


def _format_path_value(name: str, value: Any, placement: Placement) -> str:
    if placement.style == "json":
        return percent_encode(json_codec.encode(value).decode())
    explode = placement.explode and isinstance(value, list | dict)
    if placement.style == "label":
        return "." + _join_items(name, value, "." if explode else ",", percent_encode, explode=explode)
    if placement.style == "matrix" and explode and isinstance(value, dict):
        return ";" + _join_items(name, value, ";", percent_encode, explode=True)
    if placement.style == "matrix":
        prefix = f";{percent_encode(name)}="
        return prefix + _join_items(name, value, prefix if explode else ",", percent_encode)
    separator = percent_encode(SEPARATORS[placement.style]) if placement.style in ("space", "pipe", "tab") else ","
    return _join_items(name, value, separator, percent_encode, explode=explode)


def expand_endpoint(
    template: str, values: Mapping[str, Any], placements: Mapping[str, Placement] = {}
) -> tuple[str, QueryPairs]:
    """Substitute `values` into `template`, and return the encoded path and the query pairs.

    `values` and `placements` are keyed by placeholder. Raise ToolError for an empty path value or a dot segment.
    """
    path, _, query = template.partition("?")
    segments = []
    for segment in path.removeprefix("/").split("/"):
        parts = PLACEHOLDER.split(segment)
        names = parts[1::2]
        parts[::2] = [quote(part, safe=PATH_SAFE) for part in parts[::2]]
        for index, name in enumerate(names):
            value = values.get(name)
            text = "" if value is None else _format_path_value(name, value, placements.get(name, DEFAULT_PLACEMENT))
            if not text or value in ("", [], {}):
                raise build_parameter_error(name, "is part of the path, so it cannot be empty")
            parts[2 * index + 1] = text
        segments.append("".join(parts))
        if names and DOT_SEGMENT.search(unquote(unquote(segments[-1]))):
            raise build_parameter_error(names[0], "is part of the path, so it cannot hold . or .. as a segment")
    pairs: QueryPairs = []
    for pair in filter(None, query.split("&")):
        name, separator, text = map(unquote_plus, pair.partition("="))
        if all(values.get(placeholder) is not None for placeholder in PLACEHOLDER.findall(text)):
            text = PLACEHOLDER.sub(lambda match: _join_items(match[1], values[match[1]], ",", str), text)
            pairs.append((name, text if separator else NO_VALUE))
    return "/" * bool(path) + "/".join(segments), pairs


def list_pairs(name: str, value: Any, style: str | None, *, allow_reserved: bool = False) -> Iterator[tuple[str, str]]:
    """Yield the query or form pairs for `value`. An object's keys nest under `name`, unless `style` is `repeat`."""
    if value is None:
        return
    if style == "json":
        yield name, json_codec.encode(value).decode()
    elif style == "comma" and isinstance(value, list | dict):
        encoded = _join_items(name, value, ",", percent_encode)
        yield name, PreEncodedText(unquote(encoded), encoded)
    elif style in SEPARATORS and isinstance(value, list | dict):
        yield name, _join_items(name, value, SEPARATORS[style], str)
    elif isinstance(value, dict):
        for key, item in value.items():
            item_name, item_style = (key, None) if style == "repeat" else (f"{name}[{key}]", "deep")
            yield from list_pairs(item_name, item, item_style, allow_reserved=allow_reserved)
    elif isinstance(value, list):
        _check_items(name, value)
        for index, item in enumerate(value):
            is_indexed = style == "deep" or isinstance(item, dict | list)
            yield from list_pairs(
                f"{name}[{index}]" if is_indexed else name, item, "deep", allow_reserved=allow_reserved
            )
    else:
        text = format_text(value)
        yield name, PreEncodedText(text, _percent_encode_keeping_reserved(text)) if allow_reserved else text


def encode_body(tool: HttpEntry, body_format: str, body: Any, placements: Mapping[str, Placement]) -> tuple[bytes, str]:
    """Return `body` encoded as `body_format`, and its content type. `placements` are keyed by wire name."""
    if body_format == "json":
        return json_codec.encode(body), "application/json"
    if body_format == "text":
        return format_text(body).encode(), "text/plain; charset=utf-8"
    if body_format == "binary":
        return _read_file("The body", body, None)[:2]
    if body_format == "xml":
        _check_xml(tool.xml_root, body)
        return xmltodict.unparse({tool.xml_root: body}).encode(), "application/xml; charset=utf-8"
    if not isinstance(body, dict):
        raise build_parameter_error("A form", "needs named values")
    fields = [
        field
        for name, value in body.items()
        for field in _list_form_fields(name, value, placements.get(name, DEFAULT_PLACEMENT), tool.object_style)
    ]
    if body_format == "form":
        pairs = [pair for name, value, placement in fields for pair in list_pairs(name, value, placement.style)]
        return encode_query(pairs, quote_plus).encode(), "application/x-www-form-urlencoded"
    boundary = secrets.token_hex(16)
    chunks = [
        chunk
        for field in fields
        for part in _encode_parts(*field)
        for chunk in (f"--{boundary}\r\n".encode(), *part, b"\r\n")
    ]
    return b"".join([*chunks, f"--{boundary}--\r\n".encode()]), f"multipart/form-data; boundary={boundary}"


def check_multipart_fields(fields: Mapping[str, Any], placements: Mapping[str, Placement]) -> None:
    """Raise ToolError for a value in `fields` that is lost when a file turns a JSON body into multipart."""
    for name, value in fields.items():
        items = value if isinstance(value, list) else [value]
        is_nested = placements[name].style is None and any(isinstance(item, dict | list) for item in items)
        if is_nested or value is None or (value == [] and placements[name].style != "json"):
            raise build_parameter_error(
                name, "is null, an empty list or an object, so it needs a call that has no file"
            )


def _list_form_fields(
    name: str, value: Any, placement: Placement, object_style: str
) -> Iterator[tuple[str, Any, Placement]]:
    """Yield the form fields for `value`. A list of files or JSON objects becomes one field for each item."""
    if placement.style in FILE_STYLES or (placement.style is None and object_style == "json"):
        if isinstance(value, list):
            _check_items(name, value)
        for item in value if isinstance(value, list) else [value]:
            is_json = placement.style is None and isinstance(item, dict | list)
            yield name, item, placement.model_copy(update={"style": "json"}) if is_json else placement
    else:
        yield name, value, placement


def _encode_parts(name: str, value: Any, placement: Placement) -> Iterator[tuple[bytes, bytes]]:
    """Yield the headers and the content of each part."""

    def encode_headers(part_name: str, content_type: str | None, filename: str | None = None) -> bytes:
        headers = f'Content-Disposition: form-data; name="{part_name.translate(PART_NAME_ESCAPES)}"'
        headers += f'; filename="{filename.translate(PART_NAME_ESCAPES)}"' if filename else ""
        return (headers + (f"\r\nContent-Type: {content_type}" if content_type else "") + "\r\n\r\n").encode()

    if placement.style in FILE_STYLES and isinstance(value, dict | LoadedFile):
        content, content_type, filename = _read_file(name, value, placement.content_type)
        yield encode_headers(name, content_type, filename or name), content
    elif placement.style == "file" and value is not None:
        raise build_parameter_error(name, "is a file, so it must be an object with base64 or file_id")
    else:
        text_type = placement.content_type or ("application/json" if placement.style == "json" else None)
        for part_name, text in list_pairs(name, value, placement.style):
            yield encode_headers(part_name, text_type), text.encode()


def _read_file(name: str, file: Any, default_type: str | None) -> tuple[bytes, str, str]:
    """Return the content, the content type and the filename."""
    loaded = file if isinstance(file, LoadedFile) else LoadedFile(decode_inline_file(name, file), file)
    content_type = format_text(loaded.attributes.get("content_type") or default_type or "application/octet-stream")
    if not MEDIA_TYPE.fullmatch(content_type):
        raise build_parameter_error(name, "needs a content_type like image/png")
    return loaded.content, content_type, format_text(loaded.attributes.get("filename") or "")


def _check_xml(name: str, value: Any) -> None:
    if isinstance(value, dict):
        for key, item in value.items():
            if key != "#text" and not XML_NAME.fullmatch(key.removeprefix("@")):
                raise build_parameter_error(name, "has a key that is not an XML name")
            _check_xml(key, item)
    elif isinstance(value, list):
        for item in value:
            _check_xml(name, item)
    elif isinstance(value, str) and ILLEGAL_XML_CHARACTERS.search(value):
        raise build_parameter_error(name, "has control characters, which XML cannot hold")
