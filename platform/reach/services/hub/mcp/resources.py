"""Serves the resource links in results: the caller's stored files, and payloads that were too large to inline."""

import asyncio
import base64
from contextlib import suppress
from urllib.parse import parse_qs

from mcp import MCPError, types

from reach.protocol import json_codec
from reach.services.hub.api.files import BlobScope, load_blob
from reach.services.hub.mcp.content import BINARY_TYPE, FILE_URI, PAYLOAD_URI, build_resource_contents
from reach.services.hub.mcp.identity import McpCaller
from reach.services.hub.state import HubState

RESOURCE_TEMPLATES = [
    types.ResourceTemplate(uri_template=FILE_URI + "{file_id}{?type}", name="file", description="A stored file."),
    types.ResourceTemplate(uri_template=PAYLOAD_URI + "{id}", name="payload", description="A large result's payload."),
]


def _unwrap_payload(payload: bytes) -> tuple[str, bytes]:
    """Return the media type and content of `payload`: those of the file that it holds, if it is nothing else."""
    if b'"base64":' in payload:
        match json_codec.decode(payload):
            case {"content_type": str(content_type), "base64": str(encoded), **other_fields} if not other_fields:
                with suppress(ValueError):
                    return content_type, base64.b64decode(encoded, validate=True)
    return "application/json", payload


def _build_result(uri: str, content: bytes) -> types.ReadResourceResult:
    if uri.startswith(PAYLOAD_URI):
        content_type, content = _unwrap_payload(content)
    else:
        content_type = parse_qs(uri.partition("?")[2]).get("type", [BINARY_TYPE])[0]
    return types.ReadResourceResult(contents=[build_resource_contents(uri, content_type, content)])


async def read_resource(hub: HubState, caller: McpCaller, uri: str) -> types.ReadResourceResult:
    """Return the content of `uri`. Raises MCPError unless `caller` owns it."""
    prefix, _, blob_id = uri.partition("?")[0].rpartition("/")
    is_valid = f"{prefix}/" == (FILE_URI if blob_id.startswith("file_") else PAYLOAD_URI) and blob_id.isprintable()
    content = await load_blob(hub, blob_id, BlobScope.from_caller(caller.agent)) if is_valid else None
    if content is None:
        raise MCPError(
            types.INVALID_PARAMS, "You have no such resource; it may have passed its retention.", {"uri": uri}
        )
    return await asyncio.to_thread(_build_result, uri, content)
