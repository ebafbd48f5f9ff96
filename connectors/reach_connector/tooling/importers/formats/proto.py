"""Import gRPC services from .proto files or server reflection. Schemas describe protobuf's JSON form."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, empty_pb2
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.unknown_fields import UnknownFieldSet

from reach.manifest.tool_types import GrpcEntry
from reach.protocol.errors import InvalidInput
from reach_connector.manifest.adapters.grpc.adapter import GrpcAdapter
from reach_connector.manifest.adapters.grpc.descriptors import FileDescriptors, build_descriptor_pool, compile_protos
from reach_connector.tooling.importers.formats.discovery import query_server
from reach_connector.tooling.importers.models import (
    ImportOptions,
    JsonObject,
    ManifestDraft,
    SourceOperation,
    UnsupportedOperationError,
)
from reach_connector.tooling.importers.naming import build_name_and_description, format_description
from reach_connector.tooling.importers.schema.definitions import SchemaDefinitions, build_object_schema, make_nullable

# Many JSON parsers round integers above 2**53, so a string is also accepted.
INT64_SCHEMA: JsonObject = {"type": ["integer", "string"], "pattern": r"^-?\d+$"}
SCALAR_SCHEMAS: dict[int, JsonObject] = {
    Field.CPPTYPE_INT32: {"type": "integer", "minimum": -(2**31), "maximum": 2**31 - 1},
    Field.CPPTYPE_UINT32: {"type": "integer", "minimum": 0, "maximum": 2**32 - 1},
    Field.CPPTYPE_INT64: INT64_SCHEMA,
    Field.CPPTYPE_UINT64: INT64_SCHEMA | {"minimum": 0},
    Field.CPPTYPE_DOUBLE: {"type": "number"},
    Field.CPPTYPE_FLOAT: {"type": "number"},
    Field.CPPTYPE_BOOL: {"type": "boolean"},
    Field.CPPTYPE_STRING: {"type": "string"},
}
WELL_KNOWN_TYPE_SCHEMAS: dict[str, JsonObject] = {
    "Timestamp": {"type": "string", "format": "date-time"},
    "Duration": {"type": "string", "pattern": r"^-?\d+(\.\d+)?s$"},
    "FieldMask": {"type": "string"},
    "Struct": {"type": "object", "additionalProperties": True},
    "Any": {"type": "object", "additionalProperties": True},
    "ListValue": {"type": "array"},
    "Value": {},
}
HTTP_RULE, HTTP_GET = 72295728, 2  # The field numbers of google.api.http and of its `get`.


def import_proto_file(options: ImportOptions) -> ManifestDraft:
    file = Path(options.spec).resolve()
    roots = [*options.import_paths] or _find_import_root(file)
    files = compile_protos([file], roots)
    main_file = list(files.values())[-1]  # protoc lists a file after its imports.
    keys = {"proto": options.format_manifest_path(file)} | (
        {"import_paths": [*map(options.format_manifest_path, roots)]} if roots else {}
    )
    services = [f"{main_file.package}.{service.name}".lstrip(".") for service in main_file.service]
    return ProtoImporter(options, files, services, options.endpoint, keys).draft


def import_grpc_server(options: ImportOptions) -> ManifestDraft:
    entry = GrpcEntry.model_validate({"tool_id": "list", "method": "any.Service/Method", **options.token_auth})
    services, files = query_server(options, GrpcAdapter, entry, options.spec, GrpcAdapter.discover_services)
    return ProtoImporter(options, files, services, options.endpoint or options.spec, {}).draft


def _find_import_root(file: Path) -> list[Path]:
    """Return the ancestor directory that the imports of `file` are relative to, unless it is the file's own."""
    names = re.findall(r'import\s+(?:public\s+)?"([^"]+)"', file.read_text(errors="replace"))
    missing = [name for name in names if not (file.parent / name).exists() and not name.startswith("google/protobuf/")]
    return [directory for directory in file.parents if any((directory / name).exists() for name in missing)][:1]


def _list_comments(file: Any) -> Iterator[tuple[str, str]]:
    """Yield the full name and the comment of each commented element of `file`."""
    children = {
        descriptor_pb2.FileDescriptorProto: {4: "message_type", 6: "service"},
        descriptor_pb2.DescriptorProto: {2: "field", 3: "nested_type"},
        descriptor_pb2.ServiceDescriptorProto: {2: "method"},
    }
    for location in file.source_code_info.location:
        text, node, name = location.leading_comments or location.trailing_comments, file, file.package
        if not text or len(location.path) % 2:
            continue
        for number, index in zip(location.path[::2], location.path[1::2], strict=True):
            if (key := children.get(type(node), {}).get(number)) is None:
                break
            node = getattr(node, key)[index]
            name = f"{name}.{node.name}".lstrip(".")
        else:
            yield name, re.sub(r"(?m)^\s*[*/]+", "", text)


def _read_option(encoded: bytes, number: int) -> Any:
    fields: Any = UnknownFieldSet(empty_pb2.Empty.FromString(encoded))
    return next((field.data for field in fields if field.field_number == number), None)


class ProtoImporter:
    def __init__(
        self, options: ImportOptions, files: FileDescriptors, services: list[str], address: str | None, keys: JsonObject
    ) -> None:
        if not services:
            raise InvalidInput(f"{options.spec} defines no service; give the file that has the `service` block.")
        self._keys = {"type": "grpc", **keys, **options.token_auth}
        self._comments = dict(pair for file in files.values() for pair in _list_comments(file))
        self._request_definitions, self._reply_definitions = (
            SchemaDefinitions(for_replies=False),
            SchemaDefinitions(for_replies=True),
        )
        self._pool = build_descriptor_pool(files)
        methods = [method for name in services for method in self._pool.FindServiceByName(name).methods]
        self.draft = ManifestDraft(
            options, services[0].rpartition(".")[2] if len(services) == 1 else services[0].split(".")[0], address
        )
        counts = Counter(method.name for method in methods)
        for method in methods:
            service = method.containing_service
            name = method.name if counts[method.name] == 1 else f"{service.name}.{method.name}"
            label = f"{service.full_name}/{method.name}"
            self.draft.operations.append(SourceOperation(label, name, partial(self._build_tool, label, method)))

    def _build_tool(self, label: str, method: Any) -> JsonObject:
        if method.client_streaming:
            raise UnsupportedOperationError("it takes a stream, and a tool sends one request")
        keys: JsonObject = build_name_and_description(method.name, None, self._comments.get(method.full_name))
        method_options, tool_count = method.GetOptions(), len(self.draft.operations)
        is_get = _read_option(_read_option(method_options.SerializeToString(), HTTP_RULE) or b"", HTTP_GET)
        if is_get or method_options.idempotency_level == method_options.NO_SIDE_EFFECTS:
            keys["effect"] = "read"
        elif method_options.idempotency_level == method_options.IDEMPOTENT:
            keys |= {"effect": "write", "idempotent": True}
        request = self._request_definitions.dereference_schema(
            self._convert_message(method.input_type, self._request_definitions)
        )
        if request.get("type") != "object":
            if not method.input_type.file.name.endswith("wrappers.proto"):
                raise UnsupportedOperationError(
                    f"its request is a bare {method.input_type.full_name}, which has no named parameters"
                )
            request = build_object_schema({"value": request}, ["value"], closed=True)
        reply = self._convert_message(method.output_type, self._reply_definitions)
        returns = self._reply_definitions.bundle_schema(
            {"type": "array", "items": reply} if method.server_streaming else reply, tool_count=tool_count
        )
        keys |= {
            **self._keys,
            "method": label,
            "parameters": self._request_definitions.bundle_schema(request, tool_count=tool_count),
        }
        return keys | ({"returns": returns} if returns.get("properties") or "items" in returns else {})

    def _convert_message(self, message: Any, definitions: SchemaDefinitions) -> JsonObject:
        if message.file.name == "google/protobuf/wrappers.proto":
            return self._convert_value(message.fields[0], definitions)
        if message.file.package == "google.protobuf" and message.name in WELL_KNOWN_TYPE_SCHEMAS:
            return WELL_KNOWN_TYPE_SCHEMAS[message.name]

        def build_schema() -> JsonObject:
            fields = {field.name: self._convert_field(field, definitions) for field in message.fields}
            if definitions.for_replies:
                return make_nullable(build_object_schema(fields, [], closed=False))
            return build_object_schema(
                fields, [field.name for field in message.fields if field.is_required], closed=True
            )

        return definitions.get_reference(message.full_name, message.name, build_schema)

    def _convert_field(self, field: Any, definitions: SchemaDefinitions) -> JsonObject:
        if field.message_type and field.message_type.GetOptions().map_entry:
            values = self._convert_value(field.message_type.fields_by_name["value"], definitions)
            schema: JsonObject = {"type": "object", "additionalProperties": values or True}
        else:
            schema = self._convert_value(field, definitions)
            schema = {"type": "array", "items": schema} if field.is_repeated else schema
        text = format_description(self._comments.get(field.full_name), 600)
        if (group := field.containing_oneof) and len(group.fields) > 1 and not definitions.for_replies:
            text = f"{text} Give only one of {', '.join(member.name for member in group.fields)}.".strip()
        return schema | ({"description": text} if text else {})

    def _convert_value(self, field: Any, definitions: SchemaDefinitions) -> JsonObject:
        if field.message_type:
            return self._convert_message(field.message_type, definitions)
        if not definitions.for_replies:
            if field.enum_type:
                return {"type": "string", "enum": [value.name for value in field.enum_type.values]}
            return SCALAR_SCHEMAS[field.cpp_type] | (
                {"contentEncoding": "base64"} if field.type == Field.TYPE_BYTES else {}
            )
        # An unknown enum value arrives as its number, and NaN as a string.
        if field.enum_type or SCALAR_SCHEMAS[field.cpp_type]["type"] == "number":
            return {"type": ["string", "integer"] if field.enum_type else ["number", "string"]}
        return {"type": SCALAR_SCHEMAS[field.cpp_type]["type"]}
