"""Convert schemas of any OpenAPI dialect or JSON Schema draft to the JSON Schema of a manifest.

Parameter schemas keep their constraints. Reply schemas keep only properties and types, because descriptions drift from
their servers and a new enum value or a null should not fail a call.
"""

import math
import re
from functools import cache, reduce
from typing import Any

from reach.manifest.fields import TYPE_ALIASES as SPELLINGS
from reach.manifest.values import convert_yaml_numbers, get_source_text, wrap_in_list
from reach.protocol import json_codec
from reach.protocol.tool import compile_schema
from reach_connector.tooling.importers.models import JsonObject, UnsupportedOperationError
from reach_connector.tooling.importers.naming import format_description
from reach_connector.tooling.importers.schema.definitions import (
    READ_ONLY_FIELDS_KEY,
    SchemaDefinitions,
    get_types,
    make_nullable,
    map_subschemas,
    omit_keys,
)
from reach_connector.tooling.importers.schema.references import ReferenceResolver

JSON_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")
LOOSE_TYPES = {**SPELLINGS, "long": "integer", "double": "number", "file": "string"}
COUNT_KEYWORDS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
BOUND_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
ANNOTATION_KEYWORDS = {"description", "default", "examples"}
REFERENCE_SIBLING_KEYWORDS = {"description", "default", "example", "nullable", "x-nullable"}


@cache
def _is_usable_pattern(pattern: str) -> bool:
    try:
        compile_schema({"pattern": pattern})
    except ValueError:
        return False
    return not re.fullmatch(r"/\^.*/[gimu]*", pattern)  # A JavaScript literal, which would match nothing.


def _get_dict_or_empty(value: Any) -> JsonObject:
    return value if isinstance(value, dict) else {}


class SchemaConverter:
    def __init__(
        self, references: ReferenceResolver, *, for_replies: bool, is_json_schema_dialect: bool, as_xml: bool = False
    ) -> None:
        self.definitions = SchemaDefinitions(for_replies=for_replies)
        self._references = references
        self._for_replies = for_replies
        self._is_json_schema_dialect = is_json_schema_dialect
        self._as_xml = as_xml

    def convert_schema(self, source_schema: Any) -> JsonObject:
        if not isinstance(source_schema, dict):
            return {}
        parts = []
        if isinstance(reference := source_schema.get("$ref"), str):
            parts.append(
                self.definitions.get_reference(
                    reference, reference.rpartition("/")[2], lambda: self._convert_reference(reference)
                )
            )
            if not self._is_json_schema_dialect:
                source_schema = {
                    key: value for key, value in source_schema.items() if key in REFERENCE_SIBLING_KEYWORDS
                }
        parts += [self.convert_schema(branch) for branch in wrap_in_list(source_schema.get("allOf") or [])]
        # oneOf becomes anyOf: vendors' branches often overlap, and oneOf would then reject every value.
        parts += [
            {"anyOf": [*map(self.convert_schema, wrap_in_list(source_schema[key]))]}
            for key in ("anyOf", "oneOf")
            if source_schema.get(key)
        ]
        schema = reduce(self._merge_schemas, [*parts, self._convert_local_keywords(source_schema)])
        if "anyOf" in schema and not self._for_replies:
            schema = self._open_alternatives(schema)
        if self._for_replies:
            return make_nullable(schema) if "type" in schema and "anyOf" not in schema else omit_keys(schema, "type")
        declares_null = "null" in wrap_in_list(source_schema.get("type")) and "const" not in source_schema
        return (
            make_nullable(schema)
            if declares_null or True in (source_schema.get("nullable"), source_schema.get("x-nullable"))
            else schema
        )

    def _open_alternatives(self, schema: JsonObject) -> JsonObject:
        """Remove `additionalProperties: false` where `schema` and its branches would reject each other's fields."""
        if schema.get("additionalProperties") is False:
            schema = omit_keys(schema, "additionalProperties")
        if not (shared_names := schema.get("properties", {}).keys()):
            return schema
        branches = []
        for branch in schema["anyOf"]:
            resolved_schema = self.definitions.dereference_schema(branch)
            rejects_shared_names = (
                resolved_schema.get("additionalProperties") is False
                and not shared_names <= resolved_schema.get("properties", {}).keys()
            )
            branches.append(omit_keys(resolved_schema, "additionalProperties") if rejects_shared_names else branch)
        return schema | {"anyOf": branches}

    def _convert_reference(self, reference: str) -> JsonObject:
        try:
            return self.convert_schema(self._references.resolve_reference(reference))
        except UnsupportedOperationError:
            if self._for_replies:
                return {"additionalProperties": True}
            raise

    def _convert_local_keywords(self, source_schema: JsonObject) -> JsonObject:
        """Convert the keywords of `source_schema` other than `$ref`, `allOf`, `anyOf` and `oneOf`."""
        schema: JsonObject = {}
        normalized_types = [
            LOOSE_TYPES.get(str(item).lower(), str(item).lower())
            for item in wrap_in_list(source_schema.get("type") or [])
        ]
        if type_names := list(dict.fromkeys(item for item in normalized_types if item in JSON_TYPES)):
            schema["type"] = type_names[0] if len(type_names) == 1 else type_names
        if text := format_description(source_schema.get("description"), 200 if self._for_replies else 600):
            schema["description"] = text
        fields = _get_dict_or_empty(source_schema.get("properties"))
        if properties := dict(
            self._convert_property(str(name), item) for name, item in fields.items() if self._is_transmitted(item)
        ):
            schema["properties"] = properties
        if isinstance(source_schema.get("items"), dict) and "prefixItems" not in source_schema:
            schema["items"] = self.convert_schema(source_schema["items"])
        additional_properties = source_schema.get("additionalProperties")
        # With a discriminator, a value may be of a derived type that has more fields.
        if source_schema.get("patternProperties") or (
            self._for_replies and "discriminator" in source_schema and fields
        ):
            additional_properties = True
        if (
            isinstance(additional_properties, dict)
            or additional_properties is True
            or (additional_properties is False and not self._for_replies)
        ):
            schema["additionalProperties"] = additional_properties is not False and (
                self.convert_schema(additional_properties) or True
            )
        if self._for_replies:
            return schema
        if read_only_names := [name for name, item in fields.items() if not self._is_transmitted(item)]:
            schema[READ_ONLY_FIELDS_KEY] = read_only_names
        names = source_schema["required"] if isinstance(source_schema.get("required"), list) else []
        names = [
            *map(str, names),
            *(name for name, item in fields.items() if _get_dict_or_empty(item).get("required") is True),
        ]
        required_names = [
            self._convert_property(name, fields.get(name))[0]
            for name in names
            if self._is_transmitted(fields.get(name))
        ]
        return (
            schema
            | ({"required": list(dict.fromkeys(required_names))} if required_names else {})
            | _convert_constraints(source_schema, type_names)
        )

    def _is_transmitted(self, field: Any) -> bool:
        """Return False for a readOnly `field` of a request, or a writeOnly `field` of a reply."""
        flag = "writeOnly" if self._for_replies else "readOnly"
        try:
            parts = [field, *wrap_in_list(_get_dict_or_empty(field).get("allOf") or [])]
            return not any(self._references.resolve_object(part).get(flag) is True for part in parts)
        except UnsupportedOperationError:
            return True

    def _convert_property(self, name: str, source_schema: Any) -> tuple[str, JsonObject]:
        schema = self.convert_schema(source_schema)
        if not self._as_xml:
            return name, schema
        resolved_schema = self._references.resolve_object(source_schema)
        hints = _get_dict_or_empty(resolved_schema.get("xml"))
        if hints.keys() & {"prefix", "namespace"}:
            raise UnsupportedOperationError("its XML body has namespaces inside; send it with `body: text`")
        if resolved_schema.get("type") == "array":
            item = _get_dict_or_empty(self._references.resolve_object(resolved_schema.get("items")).get("xml")).get(
                "name", name
            )
            if not hints.get("wrapped"):
                return item, schema
            schema = {"type": "object", "properties": {item: schema}, "additionalProperties": False}
        return "@" * bool(hints.get("attribute")) + hints.get("name", name), schema

    def _merge_schemas(self, first: JsonObject, second: JsonObject) -> JsonObject:
        """Merge the two parts of an `allOf` into one schema, since models and forms need a flat list of properties."""
        if first.keys() <= ANNOTATION_KEYWORDS or second.keys() <= ANNOTATION_KEYWORDS:
            return first | second
        first, second = self.definitions.dereference_schema(first), self.definitions.dereference_schema(second)
        merged = first | second
        for key in first.keys() & second.keys():
            first_value, second_value = first[key], second[key]
            if key == "properties":
                common = {
                    name: self._merge_subschemas(first_value[name], second_value[name])
                    for name in first_value
                    if name in second_value
                }
                merged[key] = first_value | second_value | common
            elif key == "items":
                merged[key] = self._merge_subschemas(first_value, second_value)
            elif key in ("required", "allOf", READ_ONLY_FIELDS_KEY):
                merged[key] = [*first_value, *(item for item in second_value if item not in first_value)]
            elif key == "enum":
                merged[key] = [item for item in second_value if item in first_value] or second_value
            elif key == "type":
                type_names = [type_name for type_name in get_types(second) if type_name in get_types(first)]
                merged[key] = (
                    (type_names[0] if len(type_names) == 1 else type_names)
                    if set(type_names) - {"null"}
                    else second_value
                )
            elif key in (*COUNT_KEYWORDS, *BOUND_KEYWORDS[:4]):
                merged[key] = (max if "min" in key.lower() else min)(first_value, second_value)
        if "anyOf" in first and "anyOf" in second:
            merged["allOf"] = [*merged.get("allOf", ()), {"anyOf": first["anyOf"]}]
        if read_only_names := merged.get(READ_ONLY_FIELDS_KEY):  # One part may require what another marks readOnly.
            merged["required"] = [name for name in merged.get("required", ()) if name not in read_only_names]
        return merged

    def _merge_subschemas(self, first: JsonObject, second: JsonObject) -> JsonObject:
        if first == second or ("$ref" in first and "$ref" in second):
            return first | second  # The later one refines the earlier, and following both might never end.
        return self._merge_schemas(first, second)


def _unquote_number(value: Any) -> Any:
    """Parse `value` if it is a quoted number. Generated descriptions often have `"maximum": "50"`."""
    is_quoted = isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,30}(\.[0-9]{1,30})?", value)
    return json_codec.parse_number(value) if is_quoted else convert_yaml_numbers(value)


def _convert_constraints(source_schema: JsonObject, type_names: list[str]) -> JsonObject:
    def convert_value(item: Any) -> Any:
        if {"integer", "number"} & set(type_names):
            return convert_yaml_numbers(item) if "string" in type_names else _unquote_number(item)
        return convert_yaml_numbers(get_source_text(item)) if "string" in type_names else convert_yaml_numbers(item)

    constraints: JsonObject = {}
    for key in (*COUNT_KEYWORDS, *BOUND_KEYWORDS):
        number = _unquote_number(source_schema.get(key))
        if type(number) in (int, float, json_codec.ExactDecimal) and abs(number) < 2**63 and math.isfinite(number):
            if key in COUNT_KEYWORDS and number >= 0:
                constraints[key] = int(number)
            elif key in BOUND_KEYWORDS and (key != "multipleOf" or number > 0):
                constraints[key] = number
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if source_schema.get(flag) is True and bound in constraints:
            constraints[flag] = constraints.pop(bound)
    if choices := [source_schema["const"]] if "const" in source_schema else source_schema.get("enum"):
        choices = [convert_value(item) for item in wrap_in_list(choices)]
        if type_names != ["array"] or all(isinstance(item, list) for item in choices):
            constraints["enum"] = _coerce_enum_values(choices, type_names)
    if isinstance(source_schema.get("pattern"), str) and _is_usable_pattern(source_schema["pattern"]):
        constraints["pattern"] = source_schema["pattern"]
    if (
        source_schema.get("type") == "file"
        or source_schema.get("contentEncoding", "binary" * ("contentMediaType" in source_schema)) == "binary"
    ):
        constraints["format"] = "binary"
    elif isinstance(source_schema.get("format"), str):
        constraints["format"] = source_schema["format"]
    if source_schema.get("uniqueItems") is True:
        constraints["uniqueItems"] = True
    if source_schema.get("default") is not None:
        constraints["default"] = convert_value(source_schema["default"])
    examples = (
        source_schema["examples"] if isinstance(source_schema.get("examples"), list) else [source_schema.get("example")]
    )
    if short_examples := [
        convert_value(item) for item in examples[:2] if isinstance(item, str | int | float) and len(str(item)) < 100
    ]:
        constraints["examples"] = short_examples
    return constraints


def _coerce_enum_values(choices: list[Any], type_names: list[str]) -> list[Any]:
    """Convert `choices` to the declared type. An integer schema with the enum ["1", "2"] would match no value."""
    if type_names == ["integer"]:
        return [
            int(choice) if isinstance(choice, str) and re.fullmatch(r"-?\d+", choice) else choice for choice in choices
        ]
    if type_names == ["boolean"]:
        return [choice == "true" if choice in ("true", "false") else choice for choice in choices]
    if type_names == ["string"]:
        return [str(choice).lower() if isinstance(choice, bool | float) else choice for choice in choices]
    return choices


def build_returns_keys(converter: SchemaConverter, source_schemas: list[Any], tool_count: int) -> JsonObject:
    """Return the `returns` key for the union of `source_schemas`, or no key if they declare no fields."""
    distinct = [
        source_schema
        for index, source_schema in enumerate(source_schemas)
        if source_schema not in source_schemas[:index]
    ]
    schema = converter.convert_schema(distinct[0] if len(distinct) == 1 else {"anyOf": distinct})
    bundled = converter.definitions.bundle_schema(schema, tool_count=tool_count)
    return {"returns": _allow_free_form_branches(bundled)} if bundled.keys() & {"properties", "items", "anyOf"} else {}


def _allow_free_form_branches(schema: Any) -> Any:
    """Set `additionalProperties` on free-form branches, or projection would keep only the other branches' fields."""
    copy = map_subschemas(schema, _allow_free_form_branches)
    for branch in copy.get("anyOf", ()):
        if not branch.keys() & {"properties", "$ref", "anyOf", "items"} and "object" in (
            get_types(branch) or ["object"]
        ):
            branch.setdefault("additionalProperties", True)
    if "$defs" in copy:
        copy["$defs"] = {name: _allow_free_form_branches(definition) for name, definition in copy["$defs"].items()}
    return copy
