"""Derive `returns`, `reply`, `paging` and `refusal` from an OpenAPI operation's responses."""

import contextlib
from typing import Any

from reach_connector.manifest.adapters.http import pagination_conventions as conventions
from reach_connector.tooling.importers.formats.openapi import swagger
from reach_connector.tooling.importers.formats.openapi.error_detection import detect_refusal
from reach_connector.tooling.importers.formats.openapi.requests import is_binary, select_media_type
from reach_connector.tooling.importers.formats.openapi.schema_inspector import SchemaInspector
from reach_connector.tooling.importers.models import JsonObject, UnsupportedOperationError
from reach_connector.tooling.importers.schema.converter import SchemaConverter, build_returns_keys
from reach_connector.tooling.importers.schema.definitions import get_types
from reach_connector.tooling.importers.schema.references import ReferenceResolver


class ResponseAnalyzer:
    def __init__(self, document: JsonObject, references: ReferenceResolver, converter: SchemaConverter) -> None:
        self._document, self._references, self._converter = document, references, converter
        self._inspector = SchemaInspector(references)

    def build_keys(self, operation: JsonObject, tool: JsonObject, tool_count: int) -> JsonObject:
        """Return the reply keys for `operation`, whose request keys are in `tool`.

        Malformed responses yield no keys, so the tool is still imported and returns the whole reply.
        """
        with contextlib.suppress(UnsupportedOperationError, AttributeError, TypeError, RecursionError):
            responses = {
                str(status): self._read_response(response, operation)
                for status, response in (operation.get("responses") or {}).items()
            }
            successes = [response for status, response in responses.items() if status[0] == "2" and status != "204"]
            reply_schemas, accepted_media = [], None
            for content in filter(None, (response.get("content") for response in successes)):
                body_format, media_type = select_media_type(content)
                schema = (content[media_type] or {}).get("schema") or {}
                if body_format != "json" or is_binary(self._references.resolve_object(schema)):
                    if media_type.startswith("text/html") and tool["effect"] == "write":
                        # Otherwise an HTML reply would leave the write unknown.
                        return {"success": "status >= 200 && status < 300"}
                    return self._build_non_json_keys(body_format, media_type, content)
                reply_schemas.append(schema)
                accepted_media = None if media_type.startswith("application/json") or "*" in media_type else media_type
            keys = build_returns_keys(self._converter, reply_schemas, tool_count) if reply_schemas else {}
            keys |= {"headers": {"Accept": accepted_media}} if accepted_media else {}
            reply = {"anyOf": reply_schemas}
            if tool["effect"] == "read":
                headers = {name.lower() for response in successes for name in response.get("headers") or ()}
                keys |= self._detect_paging(reply, tool, has_link_header="link" in headers)
            default_content = responses.get("default", {}).get("content") or {}
            error_schemas = [(media_type or {}).get("schema") for media_type in default_content.values()]
            return keys | detect_refusal(self._inspector, reply, error_schemas, is_write=tool["effect"] == "write")
        return {}

    def _read_response(self, declared_response: Any, operation: JsonObject) -> JsonObject:
        try:
            response = self._references.resolve_object(declared_response)
        except UnsupportedOperationError:
            return {}
        return response | (
            swagger.convert_response(response, operation, self._document) if "swagger" in self._document else {}
        )

    def _build_non_json_keys(self, body_format: str, media_type: str, content: JsonObject) -> JsonObject:
        is_file = body_format == "binary" or is_binary(
            self._references.resolve_object((content[media_type] or {}).get("schema"))
        )
        if is_file:
            # Frameworks that negotiate content often serve a file from a view that offers only JSON.
            concrete_types = [name for name in content if "*" not in name and "octet-stream" not in name]
            return {"reply": "binary"} | (
                {"headers": {"Accept": ", ".join([*concrete_types, "*/*;q=0.5"])}} if concrete_types else {}
            )
        return {"reply": "xml"} if body_format == "xml" and len(content) == 1 else {}

    def _list_reply_fields(self, schema: Any, path: tuple[str, ...] = ()) -> dict[tuple[str, ...], str]:
        field_type = self._inspector.get_field_type(schema)
        fields = {path: field_type} if field_type else {}
        if field_type == "object" and conventions.is_container(path):
            for name, field in self._inspector.get_properties(schema).items():
                fields |= self._list_reply_fields(field, (*path, name))
        return fields

    def _detect_paging(self, reply: JsonObject, tool: JsonObject, *, has_link_header: bool) -> JsonObject:
        """Return the `paging` key for `reply`. It has `max_pages: 1`, so the agent's page size bounds the result."""
        parameters = {
            name: schema
            for name, schema in tool["parameters"].get("properties", {}).items()
            if tool.get("send", {}).get(name, {}).get("in") != "path"
        }
        fields = self._list_reply_fields(reply)
        paging = conventions.infer_paging(fields, parameters, has_link_header=has_link_header)
        if fields.keys() <= {()} and fields.get(()) != "array":
            # The description declares no reply fields, so pagination is inferred from each reply at run time.
            is_numbered = conventions.find_parameter(
                parameters, (*conventions.PAGE_PARAMETERS, *conventions.OFFSET_PARAMETERS)
            )
            return {"paging": "auto"} if is_numbered else {}
        if paging is None or (paging["style"] == "cursor" and "param" not in paging):
            return {}
        if (
            paging["style"] == "cursor"
            and conventions.normalize_name(paging.get("next", "").rpartition(".")[2]) in conventions.NEXT_FIELDS
        ):
            return {"paging": "auto"}  # Only its value shows whether a bare `next` is a link.
        if paging["style"] in ("page", "offset"):
            number = parameters[paging["param"]]
            if paging["style"] == "offset" and "string" in get_types(number):
                return {}  # It is a cursor, which the reply will name.
            first = next(
                (value for value in (number.get("default"), number.get("minimum") or None) if value in (0, 1)), None
            )
            paging["first"] = first if first is not None else "auto" if paging["style"] == "page" else 0
            size_param = conventions.find_parameter(parameters, conventions.SIZE_PARAMETERS)
            if size_param and type(size := parameters[size_param].get("default")) is int and size > 0:
                paging |= {"page_size": size, "size_param": size_param}
        return {"paging": paging | {"max_pages": 1}}
