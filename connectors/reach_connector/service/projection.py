"""Project a reply onto a tool's `returns` schema, and validate the result."""

import re
from functools import cached_property
from itertools import islice
from typing import Any

from reach.manifest.entry import ToolEntry
from reach.protocol import json_codec
from reach.protocol.schema_references import resolve_local_reference
from reach.protocol.tool import compile_schema
from reach_connector.service.reply import MISSING, get_at_path

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
WHOLE_LIST_KEYWORDS = re.compile(rb'"((min|max|unique|prefix|unevaluated)Items|contains)":|"from":"([^"]*\.)?\d+[."]')
BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
JSON_TYPE_NAMES = {dict: "an object", list: "an array", str: "text", bool: "a boolean", type(None): "null"}


class Projection:
    """Keeps the fields that `schemas` declare. Child projections are created lazily, so a schema may be recursive."""

    def __init__(self, schemas: list[Any], root: dict[str, Any]) -> None:
        self._root = root
        self._branches: list[dict[str, Any]] = []
        for schema in schemas:
            self._collect_branches(schema)
        type_keywords = [branch["type"] for branch in self._branches if "type" in branch]
        self.types = {
            type_name
            for type_keyword in type_keywords
            for type_name in ([type_keyword] if isinstance(type_keyword, str) else type_keyword)
        }
        self.is_scalar = bool(self.types) and not self.types & {"object", "array"}

    def _collect_branches(self, schema: Any) -> None:
        if not isinstance(schema, dict) or any(schema is branch for branch in self._branches):
            return
        self._branches.append(schema)
        if (reference := schema.get("$ref", "")).startswith("#"):
            is_pointer = reference.startswith("#/")
            self._collect_branches(resolve_local_reference(schema, self._root) if is_pointer else self._root)
        for keyword in ("allOf", "anyOf", "oneOf"):
            for branch in schema.get(keyword, ()):
                self._collect_branches(branch)

    def _get_subschemas(self, keyword: str) -> list[Any]:
        return [branch[keyword] for branch in self._branches if branch.get(keyword) not in (None, False)]

    @cached_property
    def fields(self) -> list[tuple[str, str, Projection]]:
        """The name, the path in the reply and the projection of each declared field."""
        schemas: dict[str, list[Any]] = {}
        for properties in self._get_subschemas("properties"):
            for name, schema in properties.items():
                schemas.setdefault(name, []).append(schema)
        return [
            (
                name,
                field_schemas[0].get("from", name) if isinstance(field_schemas[0], dict) else name,
                Projection(field_schemas, self._root),
            )
            for name, field_schemas in schemas.items()
        ]

    @cached_property
    def _additional_projection(self) -> Projection | None:
        schemas = self._get_subschemas("additionalProperties")
        return Projection(schemas, self._root) if schemas else None

    @cached_property
    def _item_projection(self) -> Projection:
        schemas = [
            *self._get_subschemas("items"),
            *(item_schema for items in self._get_subschemas("prefixItems") for item_schema in items),
        ]
        # A list in place of one record is projected item by item, so that no undeclared field passes.
        return Projection(schemas, self._root) if schemas or ("array" in self.types and not self.fields) else self

    def project(self, value: Any, is_untyped: bool) -> Any:
        """Return the declared parts of `value`. With `is_untyped`, text is first converted to the declared type."""
        if is_untyped:
            value = self._coerce_type(value)
        if isinstance(value, dict):
            return self._project_record(value, is_untyped)
        if isinstance(value, list) and self._branches:
            return [] if self.is_scalar else [self._item_projection.project(item, is_untyped) for item in value]
        return value

    def _project_record(self, record: dict[str, Any], is_untyped: bool) -> Any:
        if not (self.fields or self._additional_projection):
            if self.is_scalar:
                return {}
            return self._item_projection.project(record, is_untyped) if self._get_subschemas("items") else record
        projected = {}
        for name, path, projection in self.fields:
            value = record[path] if path in record else get_at_path(record, path)
            if value is not MISSING:
                projected[name] = (
                    projection.project(value, is_untyped) if is_untyped or isinstance(value, dict | list) else value
                )
        if additional := self._additional_projection:
            projected |= {
                name: additional.project(value, is_untyped) for name, value in record.items() if name not in projected
            }
        return projected

    def _coerce_type(self, value: Any) -> Any:
        if "array" in self.types and not isinstance(value, list):
            return (
                [] if value is None or (isinstance(value, str) and value.isspace()) else [value]
            )  # XML cannot distinguish one item from a list of one.
        if self.is_scalar and isinstance(value, dict) and all(key[:1] in "@#" for key in value):
            value = value.get("#text")
        if not isinstance(value, str) or "string" in self.types:
            return value
        text = value.strip()
        if self.types & {"integer", "number"} and NUMBER.fullmatch(text):
            return json_codec.parse_number(text)
        if not text and self.types:  # An empty element that contains only indentation.
            return None
        return BOOLEANS.get(text, value) if "boolean" in self.types else value


class ReturnSchema:
    """The compiled `returns` of one tool."""

    def __init__(self, entry: ToolEntry, schema: dict[str, Any]) -> None:
        self._entry = entry
        self._projection = Projection([schema], schema)
        self._accepts_list = isinstance(entry.returns, list)

    def _compile_validator(self, schema: Any) -> Any:
        # Formats are not validated: a timestamp without a zone does not justify failing the call.
        return compile_schema(schema, validate_formats=False)

    @cached_property
    def _validator(self) -> Any:
        return self._compile_validator(self._entry.build_return_schema())

    @cached_property
    def is_sliceable(self) -> bool:
        """True if each item of a list is projected and validated regardless of the other items."""
        schemas = [self._entry.build_return_schema(), self._entry.build_return_schema("trimming")]
        return not WHOLE_LIST_KEYWORDS.search(json_codec.encode(schemas))

    def project_and_validate(self, data: Any, is_untyped: bool, requires_all_fields: bool) -> tuple[Any, str | None]:
        """Return the projection of `data`, and a description of its schema drift or None."""
        payload = self._projection.project(data, is_untyped)
        validator = (
            self._compile_validator(self._entry.build_return_schema("probing"))
            if requires_all_fields
            else self._validator
        )
        for record in payload if self._accepts_list and isinstance(payload, list) else (payload,):
            if not validator.is_valid(record):
                faults = [_describe_fault(fault, data) for fault in islice(validator.iter_errors(record), 3)]
                is_unprojected_scalar = self._projection.fields and not isinstance(payload, dict | list)
                return None if is_unprojected_scalar else payload, "; ".join(faults)
            if self._accepts_list and not record:
                return payload, "the reply has none of the fields in returns"
        return payload, None


def _describe_fault(fault: Any, data: Any) -> str:
    """Return the path of `fault` and the type that arrived. The value is omitted, since it may be undeclared."""
    text = f"{'.'.join(map(str, fault.instance_path)) or 'the reply'}: {fault.message}"
    if not fault.schema_path or fault.schema_path[-1] not in ("type", "anyOf", "oneOf"):
        return text
    text += f", and {JSON_TYPE_NAMES.get(type(fault.instance), 'a number')} arrived"
    if isinstance(fault.instance, list) and '"object"' in fault.message:
        return f"{text}; if the backend sends both, write `type: [object, array]` there in `returns`"
    return f"{text}; if it is JSON under another media type, set `reply: json`" if isinstance(data, str) else text


def select_fields(payload: Any, names: list[str]) -> Any:
    """Return the fields `names` of `payload`, a record or a list of records. A dotted name selects a nested field."""
    if isinstance(payload, list):
        return [select_fields(item, names) for item in payload]
    if not isinstance(payload, dict):
        return payload
    projected = {}
    for key, value in payload.items():
        if key in names:
            projected[key] = value
        elif nested_names := [name[len(key) + 1 :] for name in names if name.startswith(key + ".")]:
            projected[key] = select_fields(value, nested_names)
    return projected
