"""Sends JSON-RPC requests to the hub's MCP endpoint. The MCP SDK's client would round long decimals."""

from collections.abc import Callable
from typing import Any

import httpx2
from mcp import types
from mcp.shared.inbound import NAME_BEARING_METHODS, encode_header_value

from reach.protocol import json_codec

Message = dict[str, Any]


def build_error_response(request_id: str | int | None, code: int, message: str) -> Message:
    return {"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": message}}


def build_headers(request: Message, negotiated_version: str | None) -> dict[str, str]:
    """Return the headers that streamable HTTP requires for `request`. They repeat parts of its body."""
    match request.get("params"):
        case {"_meta": {types.PROTOCOL_VERSION_META_KEY: str(stated_version)}}:
            version: str | None = stated_version
        case _:
            version = negotiated_version
    params = request.get("params")
    name = params.get(NAME_BEARING_METHODS.get(request["method"], "taskId")) if isinstance(params, dict) else None
    values = {"MCP-Protocol-Version": version, "Mcp-Method": request["method"], "Mcp-Name": name}
    headers = {header: encode_header_value(value) for header, value in values.items() if isinstance(value, str)}
    return headers | {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}


class HubConnection:
    def __init__(self, http: httpx2.AsyncClient, url: str, on_notification: Callable[[Message], None]) -> None:
        self._http = http
        self._url = url
        self._on_notification = on_notification

    async def send_request(self, request: Message, negotiated_version: str | None) -> Message:
        """Return the hub's response to `request`. A network or HTTP error becomes a JSON-RPC error."""
        body, headers = json_codec.encode(request), build_headers(request, negotiated_version)
        try:
            async with self._http.stream("POST", self._url, content=body, headers=headers) as response:
                reply = await self._read_reply(response)
        except httpx2.HTTPError as error:
            message = f"The hub did not answer ({type(error).__name__}). The request may have arrived."
            return build_error_response(request["id"], types.INTERNAL_ERROR, message)
        match reply:
            case {"jsonrpc": "2.0"}:
                return {**reply, "id": request["id"]}  # An error that precedes parsing has no id.
            case {"error": {"message": str(message)}}:
                return build_error_response(request["id"], types.INTERNAL_ERROR, message)
        message = f"The hub's address answered with the status {response.status_code} and no MCP response."
        return build_error_response(request["id"], types.INTERNAL_ERROR, message)

    async def _read_reply(self, response: httpx2.Response) -> Any:
        try:
            if not response.headers.get("Content-Type", "").startswith("text/event-stream"):
                return json_codec.decode(await response.aread())
            async for event in httpx2.EventSource(response, max_event_size=None):
                if event.data and "id" in (message := json_codec.decode(event.data)):
                    return message
                if event.data:
                    self._on_notification(message)
        except ValueError:
            pass
        return None
