"""Convert an OpenAPI operation's parameters and body into one flat parameter schema and the `send` placements."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from reach.manifest.http import PLACEHOLDER
from reach.manifest.values import HEADER_NAME, wrap_in_list
from reach.protocol.files import FILE_SCHEMA
from reach_connector.tooling.importers.formats.openapi.swagger import FORM, MULTIPART
from reach_connector.tooling.importers.models import JsonObject, UnsupportedOperationError
from reach_connector.tooling.importers.naming import choose_parameter_name, format_description
from reach_connector.tooling.importers.schema.converter import SchemaConverter
from reach_connector.tooling.importers.schema.definitions import build_object_schema, get_types, iterate_subschemas
from reach_connector.tooling.importers.schema.references import ReferenceResolver

METHODS_WITH_BODY = ("POST", "PUT", "PATCH")
DELIMITED_STYLES = {"form": "comma", "spaceDelimited": "space", "pipeDelimited": "pipe", "tabDelimited": "tab"}
JSON_PATCH, MERGE_PATCH = "application/json-patch+json", "application/merge-patch+json"
# In order of preference.
BODY_FORMATS = (
    ("json", r"application/json"),
    ("json", re.escape(MERGE_PATCH)),
    ("json", r"\*/\*|application/\*(\+json)?"),
    ("json", rf"(?!{re.escape(JSON_PATCH)}).*[/+]json"),
    ("json", re.escape(JSON_PATCH)),
    ("form", FORM),
    ("multipart", MULTIPART),
    ("xml", r"(?!image/).*[/+]xml"),
    ("text", r"text/.*|.*(yaml|ndjson|jsonl|graphql|sql|jwt)"),
    ("binary", r"(?!multipart/).*"),
)
PATCH_OPERATION = build_object_schema(
    {
        "op": {"type": "string", "enum": ["add", "remove", "replace", "move", "copy", "test"]},
        "path": {"type": "string", "description": "A JSON Pointer, like /spec/replicas."},
        "from": {"type": "string"},
        "value": {},
    },
    ["op", "path"],
    closed=True,
)


def select_media_type(content: JsonObject) -> tuple[str, str]:
    """Return the body format and the preferred media type in `content`."""
    for body_format, pattern in BODY_FORMATS:
        for media_type in content:
            if re.fullmatch(pattern, media_type.partition(";")[0].strip().lower()):
                return body_format, media_type
    raise UnsupportedOperationError(f"its body is {', '.join(content)}, which a manifest cannot send")


def is_binary(source_schema: JsonObject) -> bool:
    return (
        "binary" in (source_schema.get("format"), source_schema.get("contentEncoding"))
        or source_schema.get("type") == "file"
    )


class RequestSchemaBuilder:
    def __init__(self, method: str, path: str, converter: SchemaConverter, references: ReferenceResolver) -> None:
        # Some vendors distinguish operations on one path by a #suffix, which is never sent.
        self.keys: JsonObject = {"method": method, "endpoint": "/" + path.partition("#")[0].removeprefix("/")}
        self._converter = converter
        self._references = references
        self._properties: JsonObject = {}
        self._required: list[str] = []
        self._placements: JsonObject = {}
        self._additional_properties: Any = False

    def _add_property(self, wire_name: str, location: str, schema: JsonObject, required: bool, **options: Any) -> None:
        """Add a property for `wire_name`. `options` are further keys of its entry in `send`."""
        name = choose_parameter_name(wire_name, location.removeprefix("whole_"), self._properties)
        self._properties[name] = schema
        self._required += [name] * required
        options = {key: value for key, value in ({"as": name != wire_name and wire_name} | options).items() if value}
        if location != "body" or self.keys["method"] not in METHODS_WITH_BODY or options:
            self._placements[name] = {"in": location, **options}

    def add_parameters(self, parameters: list[JsonObject]) -> None:
        declared = {str(parameter["name"]): parameter for parameter in parameters if parameter["in"] == "path"}
        in_query = {str(parameter["name"]) for parameter in parameters if parameter["in"] == "query"}
        path, _, query = self.keys["endpoint"].partition("?")
        # Drop the query pairs that duplicate declared query parameters.
        pairs = [pair for pair in query.split("&") if pair and not in_query.intersection(PLACEHOLDER.findall(pair))]
        self.keys["endpoint"] = path + "?" * bool(pairs) + "&".join(pairs)
        for name in dict.fromkeys(PLACEHOLDER.findall(self.keys["endpoint"])):
            self._add_parameter(declared.get(name) or {"name": name, "in": "path", "schema": {"type": "string"}})
        for parameter in parameters:
            if parameter["in"] != "path":
                self._add_parameter(parameter)

    def _add_parameter(self, parameter: JsonObject) -> None:
        name, location, content = str(parameter["name"]), parameter["in"], parameter.get("content")
        if location not in ("path", "query", "header", "cookie"):
            raise UnsupportedOperationError(f"its parameter {name} is `in: {location}`, which OpenAPI does not have")
        if location in ("header", "cookie") and not re.fullmatch(HEADER_NAME, name):
            raise UnsupportedOperationError(f"its parameter {name!r} is not a valid {location} name")
        source_schema = next(iter(content.values())).get("schema") if content else parameter.get("schema")
        schema = self._converter.convert_schema(source_schema)
        resolved_schema = self._converter.definitions.dereference_schema(schema)
        options: JsonObject = {}
        if content and select_media_type(content)[0] == "json":
            options["style"] = "json"
        elif location == "query":
            options = {
                "style": self._select_style(parameter, resolved_schema),
                "allow_reserved": parameter.get("allowReserved") is True,
            }
        elif location == "path" and parameter.get("style") in ("label", "matrix"):
            options["style"] = parameter["style"]
        elif parameter.get("style") in (
            "spaceDelimited",
            "pipeDelimited",
            "tabDelimited",
        ):  # Swagger allows these here.
            options["style"] = DELIMITED_STYLES[parameter["style"]]
        if location != "query" and not content and self._list_types(resolved_schema) & {"array", "object"}:
            options["explode"] = parameter.get("explode", location == "cookie") is True
        is_spread = options.get("style") == "repeat" or (location == "cookie" and options.get("explode"))
        if is_spread and resolved_schema.get("properties") and not resolved_schema.get("additionalProperties"):
            # Otherwise an undeclared key could override another parameter.
            schema = resolved_schema | {"additionalProperties": False}
        if text := format_description(parameter.get("description"), 600):
            schema = schema | {"description": text}
        self._add_property(name, location, schema, location == "path" or parameter.get("required") is True, **options)

    def _list_branches(self, schema: JsonObject, depth: int = 0) -> list[JsonObject]:
        """Return `schema` and its `anyOf` branches, each dereferenced."""
        resolved_schema = self._converter.definitions.dereference_schema(schema)
        branches = resolved_schema.get("anyOf", ()) if depth < 4 else ()
        return [resolved_schema, *(inner for branch in branches for inner in self._list_branches(branch, depth + 1))]

    def _list_types(self, schema: JsonObject) -> set[str]:
        branches = self._list_branches(schema)
        implied = {
            type_name
            for branch in branches
            for key, type_name in (("properties", "object"), ("items", "array"))
            if key in branch
        }
        return implied.union(*map(get_types, branches))

    def _select_style(self, encoding: JsonObject, schema: JsonObject) -> str | None:
        style, type_names = encoding.get("style", "form"), self._list_types(schema)
        if style == "deepObject":
            return "deep"
        if encoding.get("explode", style == "form"):
            return "repeat" if "object" in type_names else None
        return DELIMITED_STYLES.get(style) if type_names & {"object", "array"} or not type_names else None

    def _select_body_media(self, content: JsonObject) -> tuple[str, str, bool]:
        """Return the body format, its media type, and whether its fields may be files."""
        body_format, media_type = select_media_type(content)
        schemas = {name: (media_object or {}).get("schema") for name, media_object in content.items()}
        if (
            media_type == MERGE_PATCH
            and JSON_PATCH in content
            and self._references.resolve_object(schemas[media_type]).get("type") == "array"
        ):
            return body_format, JSON_PATCH, False
        multipart = next((name for name in content if name.lower().startswith(MULTIPART)), None)
        if multipart is None or body_format == "multipart":
            return body_format, media_type, body_format == "multipart"
        fields = self._converter.definitions.dereference_schema(self._converter.convert_schema(schemas[multipart])).get(
            "properties", {}
        )
        styles = {self._describe_file(field, {})[1] for field in fields.values()} - {None}
        if styles and body_format == "json" and schemas[multipart] == schemas[media_type]:
            return body_format, media_type, True  # The connector sends multipart only for a call that has a file.
        return (
            ("multipart", multipart, True)
            if "file" in styles or (styles and body_format == "form")
            else (body_format, media_type, False)
        )

    def add_body(
        self, body: JsonObject, xml_converter: SchemaConverter, is_agent_field: Callable[[JsonObject], bool]
    ) -> None:
        """Add the parameters for the requestBody `body`. `is_agent_field` filters its fields."""
        body_format, media_type, has_files = self._select_body_media(body["content"])
        media_object = body["content"][media_type] or {}
        source_schema = self._references.resolve_object(media_object.get("schema"))
        if is_binary(source_schema) and media_type != "application/json" and not media_type.endswith("+json"):
            body_format = "binary"
        elif body_format == "xml" and source_schema.get("type") == "string":
            body_format = "text"
        if body_format != "json":
            self.keys["body"] = body_format
        if body_format in ("form", "multipart") or has_files:
            self.keys["object_style"] = "json"
        if "*" not in media_type and media_type not in ("application/json", FORM) and body_format != "multipart":
            self.keys["content_type"] = media_type
        if body_format in ("text", "binary"):
            schema = FILE_SCHEMA if body_format == "binary" else {"type": "string"}
        elif body_format == "xml":
            schema = self._convert_xml_body(media_object.get("schema") or {}, source_schema, xml_converter)
        else:
            schema = self._converter.definitions.dereference_schema(
                self._converter.convert_schema(media_object.get("schema"))
            )
            schema = self._add_subtype_fields(schema, media_object.get("schema"))
        if (
            media_type == JSON_PATCH
            and self.keys["method"] == "PATCH"
            and not schema.keys() & {"properties", "items", "anyOf"}
        ):
            schema = {"type": "array", "items": PATCH_OPERATION, "description": "The changes, as a JSON Patch."}
        # Many descriptions omit `required: true`, so only an explicit false makes a body optional.
        is_optional = body.get("required") is False
        is_flat = schema.get("properties") and not schema.keys() & {"anyOf", "allOf"} and body_format != "binary"
        needs_styles = body_format in ("form", "multipart") or has_files
        has_additional_properties = schema.get("additionalProperties") and self.keys["method"] not in METHODS_WITH_BODY
        if is_flat and not has_additional_properties and (needs_styles or not (is_optional and schema.get("required"))):
            encodings = (media_object.get("encoding") or {}) if body_format in ("form", "multipart") else {}
            self._add_fields(schema, encodings, is_agent_field, has_files=has_files)
        elif body_format == "multipart" and any(
            subschema.get("format") == "binary" for subschema in self._list_nested_schemas(schema)
        ):
            raise UnsupportedOperationError("its multipart body holds files, but not as a fixed set of fields")
        else:
            text = (
                format_description(body.get("description"), 600) or schema.get("description") or "The request's body."
            )
            is_empty = schema.keys() <= {"type", "description"} and not body.get("required")
            self._add_property("body", "whole_body", schema | {"description": text}, not (is_optional or is_empty))

    def _add_subtype_fields(self, schema: JsonObject, declared_schema: Any) -> JsonObject:
        """If `declared_schema` has a discriminator, return `schema` with its subtypes' fields as optional ones."""
        source_schema = self._references.resolve_object(declared_schema)
        if (
            len(parts := wrap_in_list(source_schema.get("allOf") or [])) == 1
            and "discriminator" not in source_schema
            and "properties" not in source_schema
        ):
            declared_schema, source_schema = parts[0], self._references.resolve_object(parts[0])
        if "discriminator" not in source_schema or "anyOf" in schema:
            return schema
        subtypes = self._references.list_subtypes(declared_schema)
        alternatives: dict[str, list[JsonObject]] = {}
        for reference in subtypes:
            subtype = self._converter.definitions.dereference_schema(
                self._converter.convert_schema({"$ref": reference})
            )
            for name, field in subtype.get("properties", {}).items():
                if field not in alternatives.setdefault(name, []):
                    alternatives[name].append(field)
        own_properties = schema.get("properties", {})
        added = {
            name: variants[0] if len(variants) == 1 else {"anyOf": variants}
            for name, variants in alternatives.items()
            if name not in own_properties
        }
        return schema | {"properties": own_properties | added} | ({} if subtypes else {"additionalProperties": True})

    def _list_nested_schemas(self, schema: JsonObject) -> Iterator[JsonObject]:
        return iterate_subschemas(self._converter.definitions.bundle_schema(schema, tool_count=1))

    def _convert_xml_body(
        self, declared_schema: JsonObject, source_schema: JsonObject, xml_converter: SchemaConverter
    ) -> JsonObject:
        hints = source_schema.get("xml") or {}
        root = hints.get("name") or str(declared_schema.get("$ref", "")).rpartition("/")[2]
        if not root or hints.get("prefix") or source_schema.get("type") == "array":
            raise UnsupportedOperationError("its XML body has no plain root element; send it with `body: text`")
        self.keys["xml_root"] = root
        schema = xml_converter.definitions.dereference_schema(xml_converter.convert_schema(declared_schema))
        if namespace := hints.get("namespace"):
            fields = {"@xmlns": {"type": "string", "enum": [namespace]}, **schema.get("properties", {})}
            schema = schema | {"properties": fields, "required": ["@xmlns", *schema.get("required", ())]}
        self._converter, default_converter = xml_converter, self._converter
        self._properties = {
            name: default_converter.definitions.bundle_schema(property_schema, tool_count=1)
            for name, property_schema in self._properties.items()
        }
        return schema

    def _describe_file(self, field: JsonObject, encoding: JsonObject) -> tuple[JsonObject, str | None]:
        """Return the schema and the style for a multipart `field` that takes files, or else `field` and None."""
        branches = self._list_branches(field)
        items = [item for branch in branches if "items" in branch for item in self._list_branches(branch["items"])]
        formats, item_formats = ({schema.get("format") for schema in schemas} for schemas in (branches, items))
        if not self._list_types(field) and not re.search("^$|json|^text/plain", encoding.get("contentType", "")):
            formats.add("binary")  # OpenAPI 3.1 writes a file as a field with no type.
        annotation = {"description": branches[0].get("description", "A file.")}
        if "binary" in formats | item_formats:
            variants: list[JsonObject] = [FILE_SCHEMA] * ("binary" in formats)
            variants += [{"type": "array", "items": FILE_SCHEMA}] * ("binary" in item_formats)
            variants += [{"type": "null"}] * ("null" in self._list_types(field))
            return (variants[0] if len(variants) == 1 else {"anyOf": variants}) | annotation, "file"
        if "uri" in formats:  # Django REST Framework describes a file field as the URL that a read returns.
            return {
                "anyOf": [field, FILE_SCHEMA],
                "description": branches[0].get("description", "A file or an address."),
            }, "file_or_text"
        return field, None

    def _is_any_json(self, field: JsonObject) -> bool:
        """Return True if `field` declares no type, like a JSONField of Django REST Framework."""
        branches = self._list_branches(field)
        return self._list_types(field) <= {"null"} and not any("enum" in branch for branch in branches)

    def _add_fields(
        self,
        schema: JsonObject,
        encodings: JsonObject,
        is_agent_field: Callable[[JsonObject], bool],
        *,
        has_files: bool,
    ) -> None:
        required, is_json_or_multipart = schema.get("required", ()), has_files and "body" not in self.keys
        for name, field in (
            {name: {} for name in required if name not in schema["properties"]} | schema["properties"]
        ).items():
            if not is_agent_field(
                {"name": name, "in": "body", "required": name in required, "description": field.get("description")}
            ):
                continue
            encoding = encodings.get(name) or {}
            field, style = self._describe_file(field, encoding) if has_files else (field, None)
            content_type = str(encoding.get("contentType", "")).partition(",")[0].strip()
            if not style and encoding.keys() & {"style", "explode"}:
                style, content_type = self._select_style(encoding, field), ""
            elif not style and ("json" in content_type or (is_json_or_multipart and self._is_any_json(field))):
                style = "json"
            has_content_type = has_files and "*" not in content_type and content_type != "application/json"
            self._add_property(
                name, "body", field, name in required, style=style, content_type=has_content_type and content_type
            )
        self._additional_properties = schema.get("additionalProperties", False)

    def build_keys(self, tool_count: int) -> JsonObject:
        schema = build_object_schema(self._properties, self._required, closed=True) | {
            "additionalProperties": self._additional_properties
        }
        keys = self.keys | {"parameters": self._converter.definitions.bundle_schema(schema, tool_count=tool_count)}
        return keys | ({"send": self._placements} if self._placements else {})
