"""Tool names and schemas in the restricted forms that function calling APIs and MCP clients accept."""

import hashlib
import re
from collections.abc import Callable, Iterable
from typing import Any

from reach.protocol.result import ToolCard
from reach.protocol.schema_references import resolve_local_reference

MAX_NAME_CHARS = 64
DIGEST_SEPARATOR = "___"
_REVERSIBLE_TOOL_ID = re.compile(r"[A-Za-z0-9-]+(?:[._][A-Za-z0-9-]+)*")
_COMBINERS = ("allOf", "anyOf", "oneOf")
_UNSUPPORTED_ROOT_KEYS = (*_COMBINERS, "$ref", "not", "enum", "const", "if", "then", "else")
_PORTABLE_PROPERTY = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_SUBSCHEMA_KEYS = (*_COMBINERS, "items", "prefixItems", "additionalProperties", "contains", "not", "if", "then", "else")
_SUBSCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
CURSOR_ARGUMENT = "_cursor"
CURSOR_HELP = "To continue a `partial` result: its `cursor`, with the same parameters."


def export_name(tool_id: str) -> str:
    """Return `order.get` as `order__get`: at most 64 of [A-Za-z0-9_-], independent of any other tool.

    If the conversion of `tool_id` is not reversible, the name is truncated and ends in `___` and a digest.
    """
    name = tool_id.replace(".", "__")
    if len(name) <= MAX_NAME_CHARS and _REVERSIBLE_TOOL_ID.fullmatch(tool_id):
        return name
    return _append_digest(re.sub(r"[^A-Za-z0-9_-]", "_", name), tool_id, 16)


def _append_digest(stem: str, original: str, digest_chars: int) -> str:
    suffix = DIGEST_SEPARATOR + hashlib.sha256(original.encode()).hexdigest()[:digest_chars]
    return stem[: MAX_NAME_CHARS - len(suffix)] + suffix


def export_property_name(name: str) -> str:
    """Return `name` if model APIs accept it as a property key, and otherwise its ASCII part with a digest."""
    if _PORTABLE_PROPERTY.fullmatch(name) and name != CURSOR_ARGUMENT:
        return name
    return _append_digest(re.sub(r"[^A-Za-z0-9_.-]+", "_", name).strip("_") or "field", name, 8)


def _export_subschema(schema: Any, rename: Callable[[str], str]) -> Any:
    """Return a copy of `schema` with `rename` applied to each property name, and with `items` on each array."""
    if isinstance(schema, list):
        return [_export_subschema(item, rename) for item in schema]
    if not isinstance(schema, dict):
        return schema
    exported: dict[str, Any] = schema | {
        key: _export_subschema(schema[key], rename) for key in _SUBSCHEMA_KEYS if key in schema
    }
    for key in _SUBSCHEMA_MAPS:
        if isinstance(schema.get(key), dict):
            exported[key] = {name: _export_subschema(item, rename) for name, item in schema[key].items()}
    if "properties" in schema:
        exported["properties"] = {
            rename(name): field if rename(name) == name else _add_name_to_description(name, field)
            for name, field in exported["properties"].items()
        }
    if isinstance(schema.get("required"), list):
        exported["required"] = [rename(name) for name in schema["required"]]
    types = schema.get("type", [])
    if "array" in ([types] if isinstance(types, str) else types) and not isinstance(schema.get("items"), dict):
        exported["items"] = {}
    return exported


def _add_name_to_description(name: str, field: Any) -> dict[str, Any]:
    """Errors and other descriptions use the original `name`, so the model must see it."""
    field = field if isinstance(field, dict) else {}
    return {**field, "description": f"{name}: {field['description']}" if field.get("description") else name}


def export_schema(card: ToolCard) -> dict[str, Any]:
    """Return the parameters of `card` as a schema that OpenAI and Anthropic accept. A read also takes `_cursor`."""
    schema: dict[str, Any] = _export_subschema(build_portable_schema(card.parameters), export_property_name)
    if card.effect == "read":
        schema["properties"][CURSOR_ARGUMENT] = {"type": "string", "description": CURSOR_HELP}
    return schema


def import_arguments(arguments: dict[str, Any], schemas: Iterable[dict[str, Any]]) -> tuple[dict[str, Any], Any]:
    """Return the parameters and the cursor in `arguments`, which follow the export of one of `schemas`."""
    original_names: dict[str, str] = {}
    unread_schemas = iter(schemas)

    def record_name(name: str) -> str:
        original_names[export_property_name(name)] = name
        return name

    def restore_name(name: str) -> str:
        if DIGEST_SEPARATOR not in name:
            return name
        for schema in unread_schemas:
            _export_subschema(schema, record_name)
        return original_names.get(name, name)

    def restore_names(value: Any) -> Any:
        if isinstance(value, dict):
            return {restore_name(name): restore_names(item) for name, item in value.items()}
        return [restore_names(item) for item in value] if isinstance(value, list) else value

    params = restore_names({name: value for name, value in arguments.items() if name != CURSOR_ARGUMENT})
    return params, arguments.get(CURSOR_ARGUMENT) or None


def parse_export_name(name: str) -> str | None:
    """Return the tool id for the export name `name`.

    Return None if `name` ends in a digest; the caller must then compare it with each tool's export name.
    """
    return None if DIGEST_SEPARATOR in name else name.replace("__", ".")


def build_portable_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Return `schema` as one object with properties, with no combinator or reference at its root.

    The result accepts a superset of what `schema` accepts. The router still validates each call against the original.
    """
    portable = {key: value for key, value in schema.items() if key not in _UNSUPPORTED_ROOT_KEYS}
    properties, required = _collect_properties(schema, schema, 0)
    portable |= {"type": "object", "properties": properties}
    return portable | {"required": required} if required else portable


def _collect_properties(schema: Any, root: dict[str, Any], depth: int) -> tuple[dict[str, Any], list[str]]:
    """Return the properties that any branch of `schema` declares, and the names that every branch requires."""
    if not isinstance(schema, dict) or depth > 8:
        return {}, []
    parts = [(schema.get("properties", {}), schema.get("required", []))]
    parts += [
        _collect_properties(part, root, depth + 1)
        for part in (resolve_local_reference(schema, root), *schema.get("allOf", ()))
    ]
    for key in ("anyOf", "oneOf"):
        if branches := [_collect_properties(branch, root, depth + 1) for branch in schema.get(key, ())]:
            schemas_by_name: dict[str, list[Any]] = {}
            for name, property_schema in (field for properties, _ in branches for field in properties.items()):
                if property_schema not in schemas_by_name.setdefault(name, []):
                    schemas_by_name[name].append(property_schema)
            merged = {
                name: options[0] if len(options) == 1 else {"anyOf": options}
                for name, options in schemas_by_name.items()
            }
            parts.append((merged, [name for name in branches[0][1] if all(name in other for _, other in branches)]))
    properties: dict[str, Any] = {}
    for part_properties, _ in parts:
        properties |= {
            name: property_schema for name, property_schema in part_properties.items() if name not in properties
        }
    return properties, list(dict.fromkeys(name for _, required in parts for name in required))
