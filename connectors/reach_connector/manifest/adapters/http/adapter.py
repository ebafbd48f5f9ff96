"""The adapter for HTTP APIs."""

import base64
from functools import partial
from typing import Any

from reach.manifest.fields import FILE_STYLES
from reach.manifest.http import HttpEntry
from reach.protocol import limits
from reach_connector.auth import Request
from reach_connector.context import CallContext
from reach_connector.errors import ToolError
from reach_connector.manifest.adapters.base import DEFAULT_PLACEMENT
from reach_connector.manifest.adapters.http.base import HttpBasedAdapter
from reach_connector.manifest.adapters.http.pagination import PaginatedListReader
from reach_connector.manifest.adapters.http.request_encoding import (
    LoadedFile,
    check_multipart_fields,
    encode_body,
    expand_endpoint,
    format_cookie,
    format_header,
    list_pairs,
)
from reach_connector.service.reply import MISSING, Reply, UnreadableReplyError

METHODS_WITH_BODY = ("POST", "PUT", "PATCH")
ACCEPTED_TYPES = {"xml": "application/xml, */*;q=0.5", "binary": "*/*"}
MAX_BASE64_CHARS = limits.PAYLOAD_BYTES - 1024


class HttpAdapter(HttpBasedAdapter[HttpEntry]):
    def prepare(self) -> None:
        tool = self.tool
        parameter_by_placeholder = tool.resolve_placeholders(tool.endpoint)
        self._path_parameter_names = set(parameter_by_placeholder.values())
        self._path_placements = {
            placeholder: tool.placements.get(name, DEFAULT_PLACEMENT)
            for placeholder, name in parameter_by_placeholder.items()
        }
        self._file_names = [
            name
            for name, placement in tool.placements.items()
            if placement.style in FILE_STYLES or (placement.location == "whole_body" and tool.body == "binary")
        ]
        self.reply_format = "binary" if tool.reply == "file" else tool.reply
        self.may_split_replies = not (tool.refusal or tool.success)  # A condition may read any item.
        self.body_fields: dict[str, str] = {}
        locations = {placement.location for placement in tool.placements.values()}
        self._has_body_fields = tool.method in METHODS_WITH_BODY and "whole_body" not in locations
        non_body_names = self._path_parameter_names | {
            name for name, placement in tool.placements.items() if placement.location
        }
        # An operation with body parameters gets a body even if it is empty. POST /orders/1/cancel gets none.
        names = tool.parameter_names if tool.map is None else tool.map
        self._requires_body = "body" in locations or (self._has_body_fields and not non_body_names.issuperset(names))
        self._non_path_names = [name for name in names if name not in self._path_parameter_names]

    async def open(self) -> None:
        await super().open()
        self.body_fields = self.resources.secrets.resolve_settings(self.tool.body_fields)

    def get_placeholder_values(self, template: str, values: dict[str, Any], ctx: CallContext) -> dict[str, Any]:
        values = super().get_placeholder_values(template, values, ctx)
        return {placeholder: values.get(name) for placeholder, name in self.tool.resolve_placeholders(template).items()}

    def build_request(self, values: dict[str, Any], params: dict[str, Any], ctx: CallContext) -> Request:
        """Return the unsigned request for `values`. `params` also fill placeholders in the path."""
        tool = self.tool
        path, query = expand_endpoint(
            tool.endpoint, self.get_placeholder_values(tool.endpoint, params | values, ctx), self._path_placements
        )
        fixed_query_names = {name for name, _ in query}
        fields: dict[str, Any] = {}
        body_placements, headers, cookies, whole_body = {}, {}, [], MISSING
        for name in sorted(values, key=tool.placements.__contains__):
            placement, value = tool.placements.get(name, DEFAULT_PLACEMENT), values[name]
            wire_name = placement.wire_name or name
            match placement.location or (
                "path" if name in self._path_parameter_names else "body" if self._has_body_fields else "query"
            ):
                case "query":
                    pairs = list_pairs(wire_name, value, placement.style, allow_reserved=placement.allow_reserved)
                    query += [pair for pair in pairs if pair[0] not in fixed_query_names]
                case "header" if value is not None:
                    headers[wire_name] = format_header(wire_name, value, placement)
                case "cookie" if value is not None:
                    cookies.append(format_cookie(wire_name, value, placement))
                case "body":
                    fields[wire_name], body_placements[wire_name] = value, placement
                case "whole_body":
                    whole_body = value
        request = self.build_base_request(
            tool.method, self.build_url(path), headers | {"Cookie": "; ".join(cookies) or None}, ctx
        )
        request.query = query
        header_names = {name.lower() for name in request.headers}
        if whole_body is not MISSING or fields or self._requires_body or self.body_fields:
            body = fields | self.body_fields if whole_body is MISSING else whole_body
            has_file = any(_is_file(values.get(name)) for name in self._file_names)
            body_format = "multipart" if has_file and tool.body == "json" else tool.body
            if body_format != tool.body:
                check_multipart_fields(fields, body_placements)
            request.body, content_type = encode_body(tool, body_format, body, body_placements)
            if body_format == "multipart" or "content-type" not in header_names:
                has_declared_content_type = tool.content_type and body_format != "multipart"
                request.set_header(
                    "Content-Type", str(tool.content_type) if has_declared_content_type else content_type
                )
        if "accept" not in header_names:
            request.headers["Accept"] = ACCEPTED_TYPES.get(self.reply_format, "application/json, */*;q=0.5")
        return request

    async def call(self, values: dict[str, Any], params: dict[str, Any], ctx: CallContext) -> Reply:
        for name in self._file_names:
            if name in values:
                values = {**values, name: await _load_files(values[name], ctx)}
        if self.is_write or self.tool.paging == "none":
            response = await self.send_request(self.build_request(values, params, ctx), ctx, is_write=self.is_write)
            reply = self.parse_response(response, self.reply_format)
        else:
            build_request = partial(self.build_request, params=params, ctx=ctx)
            reader = PaginatedListReader(
                self, build_request, values, ctx, parameter_names=self._non_path_names, reply_format=self.reply_format
            )
            reply = await reader.read_pages()
        if isinstance(reply.data, dict) and reply.data.keys() == {"content_type", "base64"}:
            await self._store_file_reply(reply, ctx)
        return reply

    async def _store_file_reply(self, reply: Reply, ctx: CallContext) -> None:
        """Replace a binary `reply` with a file reference if the tool has `reply: file` or base64 would be too large."""
        if self.tool.reply == "file" or len(str(reply.data["base64"])) > MAX_BASE64_CHARS:
            try:
                content = base64.b64decode(reply.data["base64"])
                reply.data = await ctx.files.write(content, reply.data["content_type"], ctx)
            except ToolError as error:
                if not self.is_write:
                    raise
                raise UnreadableReplyError(f"the reply is a file that cannot be stored ({error.message})") from None


def _is_file(value: Any) -> bool:
    return any(map(_is_file, value)) if isinstance(value, list) else isinstance(value, dict | LoadedFile)


async def _load_files(value: Any, ctx: CallContext) -> Any:
    """Return `value`, a file or a list of files, with each `file_id` downloaded from the hub."""
    if isinstance(value, list):
        return [await _load_files(item, ctx) for item in value]
    if isinstance(value, dict) and "file_id" in value:
        return LoadedFile(await ctx.files.read(value, ctx), value)
    return value
