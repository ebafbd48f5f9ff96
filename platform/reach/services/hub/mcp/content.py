"""Converts a result to MCP content: JSON text, followed by one block for each file in its payload."""

import base64
import re
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlsplit

from mcp import types

from reach.protocol import json_codec
from reach.protocol.files import FILE_ID
from reach.protocol.model_view import build_model_view
from reach.protocol.result import Result

MCP_FIELDS = dict.fromkeys(["final", "tool", "error", "cursor", "payload_url", "candidates"], True)
FILE_URI, PAYLOAD_URI, INLINE_URI = "reach://files/", "reach://payloads/", "reach://inline/"
# Model APIs reject a request that has an image of any other type.
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
BINARY_TYPE = "application/octet-stream"
_TEXT_TYPE = re.compile(r"text/.+|.+[/+](json|xml)")
_FILE_KEY = re.compile(rb'"(?:base64|file_id|mimeType)":')


def build_resource_contents(
    uri: str, content_type: str, content: bytes
) -> types.TextResourceContents | types.BlobResourceContents:
    """Return `content` as text if `content_type` is textual and it is UTF-8, and otherwise as a blob."""
    if _TEXT_TYPE.fullmatch(content_type.partition(";")[0].strip().lower()):
        with suppress(UnicodeDecodeError):
            return types.TextResourceContents(uri=uri, mime_type=content_type, text=content.decode())
    return types.BlobResourceContents(uri=uri, mime_type=content_type, blob=base64.b64encode(content).decode())


def _build_inline_block(uri: str, content_type: Any, encoded: Any) -> types.ContentBlock | None:
    if not (isinstance(content_type, str) and isinstance(encoded, str) and encoded):
        return None
    try:
        content = base64.b64decode(encoded, validate=True)
    except ValueError:
        return None
    media_type = content_type.partition(";")[0].strip().lower()
    if media_type in IMAGE_TYPES:
        return types.ImageContent(data=encoded, mime_type=media_type)
    if media_type.startswith("audio/"):
        return types.AudioContent(data=encoded, mime_type=media_type)
    return types.EmbeddedResource(resource=build_resource_contents(uri, content_type, content))


def _build_file_link(file: dict[str, Any]) -> types.ResourceLink | None:
    file_id, content_type = file.get("file_id"), str(file.get("content_type") or BINARY_TYPE)
    if not (isinstance(file_id, str) and re.fullmatch(FILE_ID, file_id)):
        return None
    uri = f"{FILE_URI}{file_id}?type={quote(content_type, safe='')}"
    return types.ResourceLink(uri=uri, name=str(file.get("filename") or file_id), mime_type=content_type)


def _extract_files(value: Any, reach_id: str, blocks: list[types.ContentBlock]) -> Any:
    """Append a block to `blocks` for each file in `value`, and return `value` without the files' base64."""
    if isinstance(value, list):
        return [_extract_files(item, reach_id, blocks) for item in value]
    if not isinstance(value, dict):
        return value
    if link := _build_file_link(value):
        blocks.append(link)
        return value
    index = len(blocks) + 1  # The JSON text is the first block.
    # The last two are the content of an MCP backend.
    for data_key, type_key in (("base64", "content_type"), ("data", "mimeType"), ("blob", "mimeType")):
        if block := _build_inline_block(f"{INLINE_URI}{reach_id}/{index}", value.get(type_key), value.get(data_key)):
            blocks.append(block)
            return {key: item for key, item in value.items() if key != data_key} | {"content_block": index}
    return {key: _extract_files(item, reach_id, blocks) for key, item in value.items()}


def build_error_result(content: dict[str, Any]) -> types.CallToolResult:
    text = types.TextContent(text=json_codec.encode(content).decode())
    return types.CallToolResult(content=[text], structured_content=content, is_error=True)


def build_tool_result(result: Result, *, is_cancel: bool = False) -> types.CallToolResult:
    """Return `result` for a model. Its structured content keeps the whole payload, for programs."""
    content, is_error = build_model_view(result, MCP_FIELDS)
    content["id"] = result.about or result.id
    blocks: list[types.ContentBlock] = []
    if result.payload_url:
        warning = "The payload is too large to show; ask for less, or read the linked resource."
        content["warnings"] = [*(result.warnings or ()), warning]
        uri = PAYLOAD_URI + urlsplit(result.payload_url).path.rpartition("/")[2]
        blocks.append(types.ResourceLink(uri=uri, name="payload"))
    text = json_codec.encode(content)
    if "payload" in content and _FILE_KEY.search(text):
        text = json_codec.encode(content | {"payload": _extract_files(content["payload"], result.reach_id, blocks)})
    return types.CallToolResult(
        content=[types.TextContent(text=text.decode()), *blocks],
        structured_content=content,
        is_error=is_error and not (is_cancel and result.status == "canceled"),
    )


def dump_tool_result(result: types.CallToolResult) -> dict[str, Any]:
    """Return the wire form of `result`. Unlike `model_dump`, it neither copies the payload nor quotes its decimals."""
    return {
        "resultType": "complete",
        "content": [block.model_dump(by_alias=True, exclude_none=True) for block in result.content],
        "structuredContent": result.structured_content,
        "isError": result.is_error,
    }
