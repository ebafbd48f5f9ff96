"""Import Swagger 2.0, OpenAPI 3.0 and OpenAPI 3.1."""

import contextlib
import re
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from urllib.parse import urljoin, urlsplit

from reach.manifest.fields import FILE_STYLES
from reach.manifest.http import PLACEHOLDER
from reach.manifest.values import get_source_text, normalize_case, wrap_in_list
from reach.protocol.errors import InvalidInput
from reach_connector.tooling.importers.formats.openapi import swagger
from reach_connector.tooling.importers.formats.openapi.requests import RequestSchemaBuilder
from reach_connector.tooling.importers.formats.openapi.responses import ResponseAnalyzer
from reach_connector.tooling.importers.formats.openapi.security import SecuritySchemeConverter
from reach_connector.tooling.importers.models import (
    ImportOptions,
    JsonObject,
    ManifestDraft,
    SourceOperation,
    UnsupportedOperationError,
)
from reach_connector.tooling.importers.naming import build_name_and_description, format_identifier
from reach_connector.tooling.importers.overlays import get_edits
from reach_connector.tooling.importers.schema.converter import SchemaConverter
from reach_connector.tooling.importers.schema.references import ReferenceResolver

METHODS = ("get", "head", "post", "put", "patch", "delete", "options")
# The default timeout is too short for a file near the payload limit.
FILE_TIMEOUT_S = 120
READ_METHODS = ("GET", "HEAD", "OPTIONS")
UNSUPPORTED_METHODS = ("trace", "query", "connect")
# The connector sets these headers, so they are not parameters.
RESERVED_HEADERS = re.compile(
    r"(?i)accept(-encoding)?|content-(type|length)|host|connection|transfer-encoding|trace(parent|state)"
)
CREDENTIAL_PARAMETER = re.compile(r"(?i)authorization|(x-)?(api[-_]?(key|token)|(access|auth)[-_]?token)")
NON_BEARER_TOKEN_HINT = re.compile(
    r"(?i)revok|introspect|verif|reset|confirm|invit|pagin|\bpage|\bnext|device|push|card|captcha"
)


class OpenApiImporter:
    def __init__(self, options: ImportOptions, document: JsonObject, file: Path | None) -> None:
        self._options, self._document = options, document
        self._is_swagger = "swagger" in document
        self._references = references = ReferenceResolver(document, file)
        is_json_schema_dialect = not self._is_swagger and not str(document["openapi"]).startswith("3.0")
        create_converter = partial(SchemaConverter, references, is_json_schema_dialect=is_json_schema_dialect)
        self._request_converter, self._xml_converter = (
            create_converter(for_replies=False),
            create_converter(for_replies=False, as_xml=True),
        )
        self._responses = ResponseAnalyzer(document, references, create_converter(for_replies=True))
        self._declared_operations: list[tuple[JsonObject, JsonObject]] = []
        declared_servers = swagger.convert_servers(document) if self._is_swagger else document.get("servers")
        servers = self._resolve_server_urls(
            declared_servers or [{"url": "/"}]
        )  # OpenAPI's default: the host that served the description.
        default_server = next((server for server in servers if re.match(r"https?://[^{]+$", server)), None)
        if not (options.endpoint or default_server):
            raise InvalidInput(f"{options.spec} names no full server address; give one with --endpoint.")
        info = references.resolve_object(document.get("info"))
        self.draft = ManifestDraft(
            options,
            str(info.get("title") or ""),
            options.endpoint or default_server,
            str(get_source_text(info.get("version"))),
        )
        self._security = SecuritySchemeConverter(document, references, self.draft, servers)
        base_path = urlsplit(servers[0]).path.rstrip("/") if servers else ""
        if options.endpoint and base_path and not urlsplit(options.endpoint).path.strip("/"):
            self.draft.notes.append(
                f"The description's server ends in {base_path}; add that to base_url if yours does."
            )
        if document.get("webhooks"):
            self.draft.notes.append("Webhooks are calls that the backend makes, so they are not tools.")
        for path, item in references.resolve_object(document.get("paths")).items():
            if not path.startswith("x-"):
                self._add_path_operations(path, item)

    def _resolve_server_urls(self, servers: list[JsonObject] | None) -> list[str]:
        def expand_server_url(server: JsonObject) -> str:
            defaults = {name: variable.get("default") for name, variable in (server.get("variables") or {}).items()}
            url = PLACEHOLDER.sub(lambda match: str(defaults.get(match[1], match[0])), str(server.get("url", "")))
            return urljoin(self._options.spec, url) if "://" in self._options.spec else url

        return [expand_server_url(server) for server in servers or () if isinstance(server, dict)]

    def _add_path_operations(self, path: str, item: JsonObject) -> None:
        try:
            item = self._references.resolve_object(item)
        except UnsupportedOperationError as error:
            self.draft.add_unsupported_operation(path, str(error), path=path)
            return
        for key, declared_operation in item.items():
            method = key.upper()
            try:
                if key.lower() in UNSUPPORTED_METHODS:
                    raise UnsupportedOperationError(f"a tool cannot send {method}")
                if key.lower() in METHODS:
                    self._add_operation(method, path, item, declared_operation)
            except UnsupportedOperationError as error:
                self.draft.add_unsupported_operation(f"{method} {path}", str(error), method=method, path=path)

    def _add_operation(self, method: str, path: str, item: JsonObject, declared_operation: Any) -> None:
        if not isinstance(declared_operation, dict):
            raise UnsupportedOperationError("it is not described")
        operation = self._references.resolve_object(declared_operation)
        name = str(get_source_text(operation.get("operationId")) or "")
        if not re.search("[A-Za-z]", format_identifier(name)):
            name = method.lower() + "_" + format_identifier(PLACEHOLDER.sub(r"by_\1", path))
        tags = tuple(str(get_source_text(tag)) for tag in wrap_in_list(operation.get("tags") or []))
        build = partial(self._build_tool, name, method, path, item, operation)
        self.draft.operations.append(
            SourceOperation(f"{method} {path}", name, build, method, path, tags, get_edits(operation))
        )
        self._declared_operations.append((item, operation))

    def _build_tool(self, name: str, method: str, path: str, item: JsonObject, operation: JsonObject) -> JsonObject:
        resolve_object, tool_count = self._references.resolve_object, len(self.draft.operations)
        declared_parameters = [
            resolve_object(parameter) for owner in (item, operation) for parameter in owner.get("parameters") or ()
        ]
        if not all(parameter.get("in") and "name" in parameter for parameter in declared_parameters):
            raise UnsupportedOperationError("one of its parameters lacks `name` or `in`")
        parameters = list({_get_parameter_key(parameter): parameter for parameter in declared_parameters}.values())
        body: JsonObject | None = resolve_object(operation.get("requestBody"))
        if self._is_swagger:
            parameters, body = swagger.convert_parameters(operation, parameters, self._document)
        keys: JsonObject = build_name_and_description(
            name,
            operation.get("summary") or item.get("summary"),
            operation.get("description") or item.get("description"),
        )
        if operation.get("deprecated"):
            keys["description"] = f"Deprecated. {keys['description']}"
        # An overlay's effect decides here too whether the operation is paged or has an idempotency header.
        keys["effect"] = normalize_case(get_edits(operation).get("effect")) or (
            "read" if method in READ_METHODS else "write"
        )
        connector_keys: JsonObject = {
            "auth": self._security.build_auth_blocks(operation) or self._options.token_auth.get("auth", [])
        }
        is_agent_parameter = partial(
            self._is_agent_parameter, connector_keys=connector_keys, path=path, is_write=keys["effect"] == "write"
        )
        request = RequestSchemaBuilder(method, path, self._request_converter, self._references)
        request.add_parameters([parameter for parameter in parameters if is_agent_parameter(parameter)])
        if body and body.get("content"):
            request.add_body(body, self._xml_converter, is_agent_parameter)
        if servers := self._resolve_server_urls(operation.get("servers") or item.get("servers")):
            if self._options.endpoint:
                self.draft.notes.append(f"Operations that name the server {servers[0]} go to the endpoint too.")
            else:
                connector_keys["base_url"] = urljoin(str(self.draft.base_url), servers[0])
        tool = keys | connector_keys | request.build_keys(tool_count)
        tool |= self._responses.build_keys(operation, tool, tool_count)
        has_file_field = any(placement.get("style") in FILE_STYLES for placement in tool.get("send", {}).values())
        if has_file_field or "binary" in (tool.get("body"), tool.get("reply")):
            tool["timeout_s"] = FILE_TIMEOUT_S
        return tool

    def _is_agent_parameter(
        self, parameter: JsonObject, *, connector_keys: JsonObject, path: str, is_write: bool
    ) -> bool:
        """Return True if the agent supplies `parameter`. Otherwise add to `connector_keys` what supplies it."""
        location, name = parameter["in"], str(parameter["name"])
        auth_parameter_keys = {
            _get_parameter_key({"in": "header", "name": "Authorization"} | block) for block in connector_keys["auth"]
        }
        if _get_parameter_key(parameter) in auth_parameter_keys or (
            location == "header" and RESERVED_HEADERS.fullmatch(name)
        ):
            return False
        if self._is_bearer_token_parameter(parameter, connector_keys["auth"], path):
            if parameter.get("required"):
                variables = [block["token_env"] for block in connector_keys["auth"] if "token_env" in block]
                variable = variables[0] if variables else self.draft.build_variable_name(name)
                if location == "body":
                    connector_keys["body_fields"] = {name: {"env": variable}}
                else:
                    connector_keys["auth"] = [
                        *connector_keys["auth"],
                        {"type": "api_key", "key_env": variable, "name": name, "in": location},
                    ]
            return False
        is_required = parameter.get("required") or _get_parameter_key(parameter) == ("header", "authorization")
        if location in ("header", "query", "cookie") and is_required and CREDENTIAL_PARAMETER.fullmatch(name):
            connector_keys["auth"] = [*connector_keys["auth"], self._security.build_api_key_block(name, parameter)]
            return False
        if location == "header" and is_write and re.search(r"(?i)idempoten.*(key|token|id)$", name):
            connector_keys["idempotency_header"] = name
            return False
        return True

    def _is_bearer_token_parameter(self, parameter: JsonObject, auth: list[JsonObject], path: str) -> bool:
        """Return True if `parameter` duplicates the bearer token of `auth`, and is not one to verify or revoke."""
        description = str(parameter.get("description") or "")
        has_bearer = any(block["type"] in ("bearer", "oauth2") for block in auth)
        if (
            not has_bearer
            or parameter["name"] != "token"
            or parameter["in"] == "path"
            or NON_BEARER_TOKEN_HINT.search(description)
        ):
            return False
        if parameter["in"] == "header" or re.search(r"(?i)\bauthenticat|\bscope|\bbearer", description):
            return True
        return self._has_token_in_most_operations and not NON_BEARER_TOKEN_HINT.search(path)

    @cached_property
    def _has_token_in_most_operations(self) -> bool:
        resolve_object, count = self._references.resolve_object, 0
        for item, operation in self._declared_operations:
            with contextlib.suppress(UnsupportedOperationError, AttributeError, TypeError):
                names = [
                    resolve_object(parameter).get("name")
                    for owner in (item, operation)
                    for parameter in owner.get("parameters") or ()
                ]
                form = (resolve_object(operation.get("requestBody")).get("content") or {}).get(swagger.FORM) or {}
                count += "token" in (*names, *(resolve_object(form.get("schema")).get("properties") or ()))
        return count * 2 > len(self._declared_operations)


def _get_parameter_key(parameter: JsonObject) -> tuple[str, str]:
    name = str(parameter["name"])
    return parameter["in"], name.lower() if parameter["in"] == "header" else name
