"""Named schema definitions, which may be recursive, and their bundling into a self-contained schema for one tool."""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from pydantic_core import to_json

from reach_connector.tooling.importers.models import JsonObject
from reach_connector.tooling.importers.naming import format_identifier

DEFS_PREFIX = "#/$defs/"
SCHEMA_KEYWORDS = ("items", "additionalProperties", "propertyNames")
SCHEMA_LIST_KEYWORDS = ("allOf", "anyOf", "prefixItems")
SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties")
# Lists a schema's readOnly fields while schemas are merged. It is removed from the output.
READ_ONLY_FIELDS_KEY = "x-unsent"
MAX_INLINE_DEPTH = 6
MAX_INLINE_BYTES = 300
MAX_PARAMETER_SCHEMA_BYTES = 128 * 1024
MAX_REPLY_SCHEMA_BYTES = 32 * 1024


def map_subschemas(schema: JsonObject, transform: Callable[[Any], Any]) -> JsonObject:
    """Return a copy of `schema` with `transform` applied to each direct subschema."""
    copy = dict(schema)
    for key, value in schema.items():
        if key in SCHEMA_KEYWORDS and isinstance(value, dict):
            copy[key] = transform(value)
        elif key in SCHEMA_LIST_KEYWORDS and isinstance(value, list):
            copy[key] = [transform(subschema) for subschema in value]
        elif key in SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            copy[key] = {name: transform(subschema) for name, subschema in value.items()}
    return copy


def iterate_subschemas(schema: Any) -> Iterator[JsonObject]:
    """Yield `schema` and all its subschemas, breadth first."""
    pending = deque([schema])
    while pending:
        if isinstance(schema := pending.popleft(), dict):
            yield schema
            map_subschemas(schema, pending.append)
            pending.extend(schema.get("$defs", {}).values())


def omit_keys(schema: JsonObject, *keys: str) -> JsonObject:
    return {key: value for key, value in schema.items() if key not in keys}


def _list_referenced_names(schema: JsonObject) -> list[str]:
    return [
        subschema["$ref"].removeprefix(DEFS_PREFIX) for subschema in iterate_subschemas(schema) if "$ref" in subschema
    ]


def build_object_schema(properties: JsonObject, required: list[str], *, closed: bool) -> JsonObject:
    schema: JsonObject = {"type": "object", "properties": properties}
    return schema | ({"required": required} if required else {}) | ({"additionalProperties": False} if closed else {})


def make_nullable(schema: JsonObject) -> JsonObject:
    if schema.keys() & {"$ref", "allOf", "anyOf"}:
        annotations = {key: schema[key] for key in ("description",) if key in schema}
        return {**annotations, "anyOf": [omit_keys(schema, "description"), {"type": "null"}]}
    schema = dict(schema)
    if "type" in schema:
        schema["type"] = list(dict.fromkeys([*get_types(schema), "null"]))
    if "enum" in schema and None not in schema["enum"]:
        schema["enum"] = [*schema["enum"], None]
    return schema


def get_types(schema: JsonObject) -> list[str]:
    type_names = schema.get("type", [])
    return [type_names] if isinstance(type_names, str) else list(type_names)


class SchemaDefinitions:
    """A registry of named schemas. Each is built once, when a tool first needs it."""

    def __init__(self, *, for_replies: bool) -> None:
        self.for_replies = for_replies
        self._names: dict[Hashable, str] = {}
        self._builders: dict[str, Callable[[], JsonObject]] = {}
        self._schemas: dict[str, JsonObject] = {}
        self._measurements: dict[str, tuple[int, list[str]]] = {}
        self._names_in_progress: set[str] = set()

    def get_reference(self, key: Hashable, name_hint: str, build_schema: Callable[[], JsonObject]) -> JsonObject:
        """Register `build_schema` under `key` unless it is registered, and return a `$ref` named after `name_hint`."""
        if key not in self._names:
            name = format_identifier(name_hint)[:80] or "type"
            while name in self._builders:
                name = f"{name}_{len(self._builders)}"
            self._names[key], self._builders[name] = name, build_schema
        return {"$ref": DEFS_PREFIX + self._names[key]}

    def _get_definition(self, name: str) -> JsonObject:
        if name in self._names_in_progress:
            return {}  # The type is composed of itself with no property in between, which adds no constraint.
        if name not in self._schemas:
            self._names_in_progress.add(name)
            try:
                schema = self.dereference_schema(self._builders[name]())
                # If Cat extends Pet and Pet is `anyOf: [Cat, Dog]`, the inherited `anyOf` is redundant in Cat.
                is_own_alternative = any(branch.get("$ref") == DEFS_PREFIX + name for branch in schema.get("anyOf", ()))
                self._schemas[name] = omit_keys(schema, "anyOf") if is_own_alternative else schema
            finally:
                self._names_in_progress.remove(name)
        return self._schemas[name]

    def dereference_schema(self, schema: JsonObject) -> JsonObject:
        """Return `schema` with its top-level `$ref`, if any, replaced by the definition."""
        if "$ref" not in schema:
            return schema
        return self._get_definition(schema["$ref"].removeprefix(DEFS_PREFIX)) | omit_keys(schema, "$ref")

    def _measure_definition(self, name: str) -> tuple[int, list[str]]:
        if name not in self._measurements:
            self._measurements[name] = (
                len(to_json(self._get_definition(name))),
                _list_referenced_names(self._get_definition(name)),
            )
        return self._measurements[name]

    def _build_placeholder(self, schema: JsonObject) -> JsonObject:
        """Return a schema that accepts and keeps any content, for a definition that exceeds the size budget."""
        resolved_schema = self.dereference_schema(schema)
        if self.for_replies:
            return {"additionalProperties": True}
        return {key: resolved_schema[key] for key in ("type", "description") if key in resolved_schema}

    def bundle_schema(self, root: JsonObject, *, tool_count: int) -> JsonObject:
        """Return `root` with the definitions that it references, breadth first, until the size budget is spent.

        The budget decreases as `tool_count` grows.
        """
        root, budget = (
            self.dereference_schema(root),
            MAX_REPLY_SCHEMA_BYTES if self.for_replies else MAX_PARAMETER_SCHEMA_BYTES,
        )
        # If all types reference each other, each of a thousand tools would otherwise contain all of them.
        remaining_bytes = min(budget, max(budget * 32 // max(tool_count, 1), budget // 32)) - len(to_json(root))
        reference_counts, included_names = Counter(_list_referenced_names(root)), set[str]()
        pending = deque(reference_counts)
        while pending:
            size, targets = self._measure_definition(name := pending.popleft())
            if size <= remaining_bytes or (size <= MAX_INLINE_BYTES and not targets):
                remaining_bytes -= size
                included_names.add(name)
                pending.extend(target for target in dict.fromkeys(targets) if target not in reference_counts)
                reference_counts.update(targets)
        shared_definitions: JsonObject = {}
        pending_definitions: list[str] = []

        def inline_references(schema: Any, depth: int) -> Any:
            if not isinstance(schema, dict):
                return schema
            if "$ref" not in schema:
                return map_subschemas(
                    omit_keys(schema, READ_ONLY_FIELDS_KEY), lambda subschema: inline_references(subschema, depth + 1)
                )
            if (name := schema["$ref"].removeprefix(DEFS_PREFIX)) not in included_names:
                return self._build_placeholder(schema)
            size, targets = self._measure_definition(name)
            is_simple = not targets and (
                size <= MAX_INLINE_BYTES or (depth == 1 and "properties" not in self._get_definition(name))
            )
            if is_simple or (reference_counts[name] == 1 and depth <= MAX_INLINE_DEPTH):
                return inline_references(self.dereference_schema(schema), depth)
            if name not in shared_definitions:
                shared_definitions[name] = {}
                pending_definitions.append(name)
            return (self._build_placeholder(schema) if depth == 1 and not self.for_replies else {}) | schema

        bundled: JsonObject = inline_references(root, 0)
        for name in pending_definitions:
            shared_definitions[name] = inline_references(self._get_definition(name), 2)
        return bundled | ({"$defs": shared_definitions} if shared_definitions else {})
