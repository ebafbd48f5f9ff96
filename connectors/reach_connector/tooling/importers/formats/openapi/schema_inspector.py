"""Inspect a description's source schemas, whose formats and enums are not kept in a tool's `returns`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from reach.manifest.values import wrap_in_list
from reach_connector.tooling.importers.models import JsonObject, UnsupportedOperationError
from reach_connector.tooling.importers.schema.references import ReferenceResolver

MAX_COMPOSITION_DEPTH = 8


class SchemaInspector:
    def __init__(self, references: ReferenceResolver) -> None:
        self._references = references

    def list_parts(self, schema: Any, depth: int = 0) -> Iterator[JsonObject]:
        """Yield `schema` and the schemas that it is composed of."""
        if isinstance(schema, dict) and depth < MAX_COMPOSITION_DEPTH:
            with contextlib.suppress(UnsupportedOperationError):
                schema = self._references.resolve_object(schema)
                yield schema
                for key in ("allOf", "anyOf", "oneOf"):
                    for part in wrap_in_list(schema.get(key) or []):
                        yield from self.list_parts(part, depth + 1)

    def get_properties(self, schema: Any) -> dict[str, JsonObject]:
        """Return for each property of any part of `schema` the union of its definitions."""
        properties: dict[str, JsonObject] = {}
        for part in self.list_parts(schema):
            for name, field in (part.get("properties") or {}).items():
                properties.setdefault(str(name), {"anyOf": []})["anyOf"].append(field)
        return properties

    def get_field_type(self, schema: Any) -> str | None:
        parts = list(self.list_parts(schema))
        if any(part.get("format") in ("uri", "url", "uri-reference") for part in parts):
            return "link"
        types = {name for part in parts for name in wrap_in_list(part.get("type") or [])}
        types |= {
            type_name
            for part in parts
            for key, type_name in (("items", "array"), ("properties", "object"))
            if key in part
        }
        types |= {"boolean" for value in self.list_values(schema) if isinstance(value, bool)}
        types |= {"integer"} if "number" in types else set()
        return next(
            (type_name for type_name in ("array", "object", "string", "integer", "boolean") if type_name in types), None
        )

    def list_values(self, schema: Any) -> list[Any]:
        parts = list(self.list_parts(schema))
        return [
            *(part["const"] for part in parts if "const" in part),
            *(value for part in parts for value in wrap_in_list(part.get("enum") or [])),
        ]
