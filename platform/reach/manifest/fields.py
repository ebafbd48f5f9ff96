"""The list form of `parameters` and `returns`, and its conversion to JSON Schema."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat, field_validator, model_validator

from reach.manifest.values import Json, Lower, Text, convert_yaml_numbers, get_source_text, normalize_case
from reach.protocol.intent import StrictModel
from reach.protocol.tool import compile_schema

TYPE_ALIASES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
Type = Annotated[
    Literal["string", "integer", "number", "boolean", "array", "object"],
    BeforeValidator(lambda name: TYPE_ALIASES.get(str(name).lower(), normalize_case(name))),
]
Location = Annotated[Literal["path", "query", "header", "cookie", "body", "whole_body"], Lower]
Style = Literal["repeat", "comma", "space", "pipe", "tab", "deep", "json", "file", "file_or_text", "label", "matrix"]
FILE_STYLES = ("file", "file_or_text")
Limit = Annotated[int | FiniteFloat | None, BeforeValidator(convert_yaml_numbers)]
KEYWORDS = (
    *("description", "format", "enum", "default", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("multipleOf", "minLength", "maxLength", "minItems", "maxItems", "uniqueItems"),
)


class Placement(StrictModel):
    """The location of a value in the request."""

    location: Location | None = Field(default=None, alias="in")
    wire_name: Text | None = Field(default=None, alias="as")
    style: Style | None = Field(default=None, description="How a list or an object is written.")
    explode: bool = Field(default=False, description="OpenAPI's `explode`, in a path, a header or a cookie.")
    allow_reserved: bool = Field(default=False, description="In a query, leave characters such as / and : unescaped.")
    content_type: Annotated[str, Field(pattern=r"^[ -~]+$")] | None = Field(
        default=None, description="Of a multipart field."
    )

    @property
    def is_placed(self) -> bool:
        return not self.model_fields_set.isdisjoint(Placement.model_fields)


class ValueSchema(StrictModel):
    type: Type | None = None
    description: Text | None = None
    nullable: bool = False
    format: str | None = None
    pattern: Text | None = None
    enum: list[Json] | None = Field(default=None, min_length=1)
    default: Json = None
    example: Json = None
    examples: list[Json] = []
    minimum: Limit = None
    maximum: Limit = None
    exclusiveMinimum: Limit = None
    exclusiveMaximum: Limit = None
    multipleOf: Limit = None
    minLength: int | None = None
    maxLength: int | None = None
    minItems: int | None = None
    maxItems: int | None = None
    uniqueItems: bool | None = None
    items: ValueSchema | None = None
    fields: FieldEntries | None = Field(default=None, description="Of an object, or of each item of an array.")

    @model_validator(mode="before")
    @classmethod
    def _normalize_input(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return {"type": raw} if cls is ValueSchema and isinstance(raw, str) else raw
        raw = {_to_schema_keyword(str(key)): value for key, value in raw.items()}
        if normalize_case(raw.get("type")) in ("string", "str"):
            for key in raw.keys() & {"enum", "examples", "example", "default"}:
                raw[key] = (
                    [*map(get_source_text, raw[key])] if isinstance(raw[key], list) else get_source_text(raw[key])
                )
        return raw

    @field_validator("pattern")
    @classmethod
    def _check_pattern(cls, pattern: str | None) -> str | None:
        try:
            compile_schema({"pattern": pattern or ""})
        except ValueError:
            raise ValueError(f"{pattern!r} is not a regular expression; check its brackets and backslashes") from None
        return pattern

    @model_validator(mode="after")
    def _check_default(self) -> Self:
        if self.default is not None and not compile_schema(self.build_json_schema("parameters")).is_valid(self.default):
            raise ValueError("its default does not meet its own type, enum or limits")
        return self

    def build_json_schema(self, use: SchemaUse) -> dict[str, Any]:
        type_name = self.type or ("array" if self.items else "object" if self.fields else None)
        schema: dict[str, Any] = {"type": type_name} if type_name else {}
        schema |= {key: value for key in KEYWORDS if (value := getattr(self, key)) is not None}
        if self.pattern:
            schema["pattern"] = f"^(?:{self.pattern})$"
        if examples := self.examples + ([] if self.example is None else [self.example]):
            schema["examples"] = examples
        if self.items:
            schema["items"] = self.items.build_json_schema(use)
        if self.fields:
            record = build_object_schema(self.fields, use)
            schema |= {"items": record} if type_name == "array" else record
        return schema


class FieldEntry(ValueSchema, Placement):
    name: Text
    required: bool | None = None
    sensitive: bool = False
    source: Text | None = Field(default=None, alias="from", description="A dotted path in the backend's reply.")

    @model_validator(mode="before")
    @classmethod
    def _expand_name_shorthand(cls, raw: Any) -> Any:
        return {"name": raw} if isinstance(raw, str) else raw


def _to_schema_keyword(key: str) -> str:
    head, _, tail = key.partition("_")
    return camel if (camel := head + tail.title()) in KEYWORDS else key


def _check_unique_names(members: list[FieldEntry]) -> list[FieldEntry]:
    for name, count in Counter(member.name for member in members).items():
        if count > 1:
            raise ValueError(f"{name!r} appears twice; give each its own name, and the backend's name with `as`")
    return members


FieldEntries = Annotated[list[FieldEntry], AfterValidator(_check_unique_names)]
# `trimming` is `returns` with each field's `from`; `probing` also requires every field not marked `required: false`.
SchemaUse = Literal["parameters", "returns", "trimming", "probing"]
ValueSchema.model_rebuild()
FieldEntry.model_rebuild()


def build_object_schema(members: Sequence[FieldEntry], use: SchemaUse) -> dict[str, Any]:
    properties = {}
    for member in members:
        schema = properties[member.name] = member.build_json_schema(use)
        if member.nullable or (use != "parameters" and not member.required):
            if "type" in schema:
                schema["type"] = [schema["type"], "null"]
            if "enum" in schema:
                schema["enum"] = [*schema["enum"], None]
        if member.source and use == "trimming":
            schema["from"] = member.source
    record: dict[str, Any] = {"type": "object", "properties": properties}
    required_values = (True, None) if use == "probing" else (True,)
    if required := [member.name for member in members if member.required in required_values and member.default is None]:
        record["required"] = required
    if use == "parameters":
        record["additionalProperties"] = False
    return record


def walk_fields(members: Sequence[FieldEntry]) -> Iterator[FieldEntry]:
    """Yield each of `members` and their nested fields, at any depth."""
    for member in members:
        yield member
        shape: ValueSchema | None = member
        while shape:
            yield from walk_fields(shape.fields or [])
            shape = shape.items
