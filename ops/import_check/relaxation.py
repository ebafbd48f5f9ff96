"""Relax the parts of a description that no request can satisfy as they are written."""

import json
import re
from collections.abc import Iterator
from typing import Any

import jsonpath

Json = dict[str, Any]
COMBINERS = ("allOf", "anyOf", "oneOf")
# Some descriptions have these numbers and booleans as strings.
QUOTED_KEYS = {"required", "explode", "nullable", "additionalProperties", "minimum", "maximum", "minItems", "maxItems"}


def _list_objects(node: Any) -> Iterator[Json]:
    if isinstance(node, dict):
        yield node
    for child in list(node.values()) if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _list_objects(child)


def _list_parts(document: Json, schema: Any, keys: tuple[str, ...], depth: int = 0) -> Iterator[Json]:
    """Yield `schema`, and what it refers to or is composed of under `keys`."""
    if not isinstance(schema, dict) or depth > 10:
        return
    yield schema
    parts = [part for key in keys if isinstance(schema.get(key), list) for part in schema[key]]
    if str(schema.get("$ref")).startswith("#/"):
        parts.append(jsonpath.pointer.resolve(schema["$ref"][1:], document, default={}))
    for part in parts:
        yield from _list_parts(document, part, keys, depth + 1)


def relax_description(document: Json) -> None:
    """Change `document` in place. Types, formats, limits and the other required fields still apply."""
    for node in _list_objects(document):
        for key in QUOTED_KEYS.intersection(node):
            if isinstance(node[key], str) and re.fullmatch(r"true|false|-?\d+(\.\d+)?", node[key]):
                node[key] = json.loads(node[key])
        if node.get("type") in ("integer", "number", "boolean") and isinstance(node.get("default"), str):
            del node["default"]
        if node.get("type") == "string" and isinstance(node.get("enum"), list):
            node["enum"] = [str(value) if type(value) is int else value for value in node["enum"]]
        if any(isinstance(node.get(key), list) for key in COMBINERS):
            _relax_composition(document, node)
        if "$ref" in node and str(document.get("openapi")).startswith("3.0"):
            node.pop("type", None)  # OpenAPI 3.0 ignores it, and the validator does not.
        # Raw bytes are not base64, and the validator does not convert a multipart field to a boolean.
        if (
            isinstance(body := node.get("application/octet-stream"), dict)
            and body.get("schema", {}).get("format") == "byte"
        ):
            body["schema"]["format"] = "binary"
        for part in _list_parts(document, node.get("multipart/form-data", {}).get("schema"), ("allOf",)):
            for field in part.get("properties", {}).values():
                if field.get("type") == "boolean":
                    field.update(type="string", enum=["true", "false"])


def _relax_composition(document: Json, schema: Json) -> None:
    parts = list(_list_parts(document, schema, COMBINERS))
    fields = [item for part in parts for item in part.get("properties", {}).items()]
    read_only = {
        name for name, field in fields if any(part.get("readOnly") for part in _list_parts(document, field, ("allOf",)))
    }
    for part in parts:
        # A closed part refuses the fields of the other parts, and a required readOnly field is seen only beside it.
        if part.get("additionalProperties") is False:
            part["properties"] = {name: {} for name, _ in fields} | part.get("properties", {})
        if isinstance(part.get("required"), list):
            part["required"] = [name for name in part["required"] if name not in read_only]
    if "oneOf" in schema and "anyOf" not in schema:  # Its branches often overlap.
        schema["anyOf"] = schema.pop("oneOf")
