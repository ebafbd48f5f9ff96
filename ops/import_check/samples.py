"""Deterministic sample values for a tool's parameter schema."""

import base64
import math
from collections.abc import Iterator
from functools import cache
from typing import Any

from hypothesis import Phase, find, settings, strategies

from reach.protocol.files import FILE_SCHEMA
from reach.protocol.tool import compile_schema

Json = dict[str, Any]
# It has the characters that each part of a request must escape, but for those that separate a list's items.
TEXT = "a&b=c+é中?#"
FORMATS = {
    "date": "2027-01-02",
    "date-time": "2027-01-02T03:04:05Z",
    "time": "03:04:05Z",
    "duration": "P1D",
    "uuid": "0b9f6b7e-3c1d-4a55-9d2e-6f8a1c2b3d4e",
    "email": "ann@example.com",
    "uri": "https://example.com/a",
    "url": "https://example.com/a",
    "hostname": "example.com",
    "ipv4": "192.0.2.1",
    "byte": "aGk=",
}
FILE = {"base64": base64.b64encode(b"\x89PNG\r\n\xff").decode(), "filename": "报告.png"}
MAX_OPTIONAL_DEPTH = 3


@cache
def _generate_matching_text(pattern: str, min_length: int) -> str:
    texts = strategies.from_regex(pattern, alphabet=strategies.characters(min_codepoint=33, max_codepoint=126))
    options = settings(derandomize=True, database=None, max_examples=2000, phases=[Phase.generate])
    return find(texts, lambda text: len(text) >= min_length and text.isprintable(), settings=options)


class ParameterSampler:
    def __init__(self, root: Json, *, with_optional: bool, branch_index: int = 0) -> None:
        """`branch_index` selects the branch of each `anyOf` that is tried first."""
        self._root, self._with_optional, self._branch_index = root, with_optional, branch_index

    def build_parameters(self) -> Json:
        """Raises LookupError if no sample fits the schema."""
        parameters: Json = self._build_value(self._root, 0)
        return parameters

    def _build_value(self, schema: Json, depth: int) -> Any:
        validator = compile_schema(schema | {"$defs": self._root.get("$defs", {})})
        for candidate in self._list_candidates(schema, depth):
            if validator.is_valid(candidate):
                return candidate
        raise LookupError(f"no sample fits {str(schema)[:200]}")

    def _list_candidates(self, schema: Json, depth: int) -> Iterator[Any]:
        if "$ref" in schema:
            target = self._root["$defs"][schema["$ref"].rpartition("/")[2]]
            yield from self._list_candidates(target, depth)
        elif schema.get("properties") == FILE_SCHEMA["properties"]:
            yield FILE
        elif "anyOf" in schema:
            shared = {key: value for key, value in schema.items() if key != "anyOf"}
            first_index = self._branch_index % len(schema["anyOf"])
            for branch in schema["anyOf"][first_index:] + schema["anyOf"][:first_index]:
                if "$ref" in branch:
                    branch = self._root["$defs"][branch["$ref"].rpartition("/")[2]]
                properties = shared.get("properties", {}) | branch.get("properties", {})
                required = [*shared.get("required", ()), *branch.get("required", ())]
                combined = {"properties": properties, "required": required} if properties else {}
                yield from self._list_candidates(shared | branch | combined, depth)
        else:
            yield from sorted(schema.get("enum", ()), key=lambda value: value in ("", None))
            yield from self._list_typed_candidates(schema, depth)

    def _list_typed_candidates(self, schema: Json, depth: int) -> Iterator[Any]:
        types = schema.get("type") or (
            "object" if "properties" in schema else "array" if "items" in schema else "string"
        )
        match types if isinstance(types, str) else types[0]:
            case "object":
                yield self._build_object(schema, depth)
            case "array":
                count = max(schema.get("minItems", 0), 1 if schema.get("uniqueItems") else 2)
                yield [self._build_value(schema.get("items", {}), depth + 1)] * min(
                    count, schema.get("maxItems", count)
                )
            case "boolean":
                yield True
            case "integer" | "number":
                bounds = [schema[key] for key in ("minimum", "exclusiveMinimum", "maximum") if key in schema]
                yield from (1, *(math.floor(bound) + step for bound in bounds for step in (0, 1)))
            case "string":
                min_length = schema.get("minLength", 1)
                text = FORMATS.get("byte" if "contentEncoding" in schema else schema.get("format", ""), TEXT)
                yield from (text, text.ljust(min_length, "a")[: schema.get("maxLength")], *schema.get("examples", ()))
                if "pattern" in schema:
                    yield _generate_matching_text(schema["pattern"], max(min_length, 1))

    def _build_object(self, schema: Json, depth: int) -> Json:
        required, properties = schema.get("required", ()), schema.get("properties", {})
        value = {name: self._build_value(properties.get(name, {}), depth + 1) for name in required}
        for name, field in properties.items():
            is_needed = len(value) < schema.get("minProperties", 0)
            if name not in value and (is_needed or (self._with_optional and depth < MAX_OPTIONAL_DEPTH)):
                try:
                    value[name] = self._build_value(field, depth + 1)
                except LookupError:
                    continue
        return value
