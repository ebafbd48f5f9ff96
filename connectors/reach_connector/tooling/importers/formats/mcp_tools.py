"""Import the tools of an MCP server."""

import shlex
from functools import partial
from pathlib import Path
from typing import Any

from reach.manifest.tool_types import MCP_CONTENT_KEY, McpEntry
from reach.protocol.errors import InvalidInput
from reach_connector.tooling.importers.formats.discovery import query_server
from reach_connector.tooling.importers.models import (
    ImportOptions,
    JsonObject,
    ManifestDraft,
    SourceOperation,
    UnsupportedOperationError,
)
from reach_connector.tooling.importers.naming import build_name_and_description
from reach_connector.tooling.importers.schema.converter import SchemaConverter, build_returns_keys
from reach_connector.tooling.importers.schema.definitions import build_object_schema
from reach_connector.tooling.importers.schema.references import ReferenceResolver


def import_mcp_server(options: ImportOptions) -> ManifestDraft:
    from reach_connector.manifest.adapters.mcp.adapter import McpAdapter

    address = options.spec if options.spec.startswith(("http://", "https://")) else None
    keys = options.token_auth if address else _build_process_settings(options)
    entry = McpEntry.model_validate({"tool_id": "list", "tool": "any", **keys})
    title, tools = query_server(options, McpAdapter, entry, address, McpAdapter.discover_tools)
    return import_mcp_tool_list(
        options, tools, title, options.endpoint or address, options.token_auth if options.endpoint else keys
    )


def _build_process_settings(options: ImportOptions) -> JsonObject:
    def resolve_argument(argument: str) -> str:
        """Make a relative file `argument` absolute, because the process starts in the manifest's directory.

        Symbolic links are not resolved, since a virtual environment's python is one.
        """
        path = Path(argument)
        is_moved = options.output.resolve().parent != Path.cwd() and not path.is_absolute()
        return str(path.absolute()) if is_moved and ("/" in argument or "." in argument) and path.exists() else argument

    try:
        command = [resolve_argument(argument) for argument in shlex.split(options.spec.removeprefix("stdio:"))]
    except ValueError as error:
        raise InvalidInput(f"The server's command cannot be read: {error}.") from None
    if not command:
        raise InvalidInput("Give the server's command, like 'stdio:python server.py'.")
    return {"command": command} | ({"env": {name: {"env": name} for name in options.env}} if options.env else {})


def import_mcp_tool_list(
    options: ImportOptions, tools: list[Any], title: str, address: str | None, keys: JsonObject
) -> ManifestDraft:
    """Return the draft for `tools`, the list in a tools/list result. `keys` are added to every tool."""
    draft = ManifestDraft(options, title, address)
    for index, tool in enumerate(tools):
        if isinstance(tool, dict) and isinstance(name := tool.get("name"), str):
            draft.operations.append(SourceOperation(name, name, partial(_build_tool, tool, keys, len(tools))))
        else:
            draft.add_unsupported_operation(f"tool {index + 1}", "it has no name")
    return draft


def _build_tool(tool: JsonObject, connection: JsonObject, tool_count: int) -> JsonObject:
    if (tool.get("execution") or {}).get("taskSupport") == "required":
        raise UnsupportedOperationError("it runs only as an MCP task")
    hints = tool.get("annotations") or {}
    keys: JsonObject = build_name_and_description(
        tool["name"], tool.get("title") or hints.get("title"), tool.get("description")
    )
    if hints.get("readOnlyHint") is True:
        keys["effect"] = "read"
    elif hints.get("destructiveHint") is True:
        keys["dangers"] = ["deletes"]
    keys |= {
        "type": "mcp",
        **connection,
        "tool": tool["name"],
        "parameters": _build_parameter_schema(tool.get("inputSchema") or {}),
    }
    if output := tool.get("outputSchema"):
        keys |= build_returns_keys(
            SchemaConverter(ReferenceResolver(output), for_replies=True, is_json_schema_dialect=True),
            [output],
            tool_count,
        )
    if properties := keys.get("returns", {}).get("properties"):
        properties[MCP_CONTENT_KEY] = {"type": "array", "description": "Text and images that came with the result."}
    return keys


def _build_parameter_schema(source_schema: JsonObject) -> JsonObject:
    converter = SchemaConverter(ReferenceResolver(source_schema), for_replies=False, is_json_schema_dialect=True)
    schema = converter.definitions.dereference_schema(converter.convert_schema(source_schema))
    # Model APIs reject a top-level `anyOf`, so the properties of its branches are merged and the server validates them.
    branches = [converter.definitions.dereference_schema(branch) for branch in schema.get("anyOf", ())]
    properties: JsonObject = {}
    for branch in branches:
        for name, field in branch.get("properties", {}).items():
            properties[name] = field if properties.get(name, field) == field else {"anyOf": [properties[name], field]}
    properties |= schema.get("properties", {})
    required = schema.get("required", [])
    flat_schema = build_object_schema({name: {} for name in required} | properties, required, closed=False)
    additional_properties = schema.get("additionalProperties", "properties" not in source_schema and not properties)
    return converter.definitions.bundle_schema(
        flat_schema | {"additionalProperties": additional_properties}, tool_count=1
    )
