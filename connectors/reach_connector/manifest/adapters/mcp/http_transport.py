"""The MCP SDK's HTTP transport. It signs each request, and records the failure details that the SDK discards."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import NoReturn
from urllib.parse import parse_qsl

import httpx2

from reach.manifest.tool_types import McpEntry
from reach.protocol import limits
from reach.protocol.json_codec import unmark_json
from reach_connector.auth import Request
from reach_connector.context import UserToken
from reach_connector.errors import NotSent, ToolError
from reach_connector.manifest.adapters.base import Adapter
from reach_connector.manifest.adapters.mcp.decimals import mark_result_decimals
from reach_connector.service.reply import get_at_path
from reach_connector.transport.decoding import parse_json
from reach_connector.transport.http_client import HttpResponse

ATTEMPT_KEY = "reach/try"
SESSION_HEADER = "mcp-session-id"
BODY_FRAMING_HEADERS = ("content-length", "content-encoding")


@dataclass(slots=True)
class McpAttempt:
    """The headers and HTTP failure of one call, shared with the SDK task that sends its requests."""

    headers: dict[str, str]
    user_token: UserToken | None
    send_error: ToolError | None = None
    error_response: HttpResponse | None = None
    read_error: str | None = None
    was_accepted: bool = False
    """The server accepted an earlier request of this call, so a later failure does not prove that nothing ran."""


class SigningTransport(httpx2.AsyncHTTPTransport):
    def __init__(self, adapter: Adapter[McpEntry], attempts: dict[str, McpAttempt], handshake: McpAttempt) -> None:
        tls = adapter.credentials.get_tls_context(adapter.resources, adapter.tool.ca_file)
        # No keep-alive: a server that closes an idle connection as it is reused would leave a write unknown.
        super().__init__(verify=tls, limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0))
        self._adapter = adapter
        self._attempts = attempts
        self._handshake = handshake
        self.has_session_id = False

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        body, credentials = unmark_json(await request.aread()), self._adapter.credentials
        token = get_at_path(parse_json(body or b"{}"), f"params._meta.{ATTEMPT_KEY}")
        attempt = self._attempts.get(token) or self._handshake
        attempt.send_error = attempt.error_response = None
        # Without a session the client is shared, and a cookie set for one caller must not go out with another's call.
        dropped_headers = ("content-length",) if self.has_session_id else ("content-length", "cookie")
        headers = {name: value for name, value in request.headers.items() if name not in dropped_headers}
        url, _, query = str(request.url).partition("?")
        unsigned = Request(request.method, url, parse_qsl(query, keep_blank_values=True), headers, body)
        unsigned.user_token = attempt.user_token
        for name, value in attempt.headers.items():
            unsigned.set_header(name, value)
        try:
            response = await self._send_request(signed := await credentials.sign_request(unsigned), request)
            if response.status_code == 401 and await credentials.renew(signed):
                await response.aclose()
                response = await self._send_request(await credentials.sign_request(unsigned), request)
        except ToolError as error:
            attempt.send_error = error
            raise httpx2.ConnectError("not signed") from None
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            attempt.send_error = NotSent(f"Cannot connect to {self._adapter.address}: {error}")
            raise
        self.has_session_id |= response.is_success and SESSION_HEADER in response.headers
        attempt.was_accepted |= response.is_success
        if response.is_error:
            attempt.error_response = HttpResponse(response.status_code, response.headers, b"", "", None)
        kept_headers = [pair for pair in response.headers.multi_items() if pair[0] not in BODY_FRAMING_HEADERS]
        return httpx2.Response(
            response.status_code,
            headers=kept_headers,
            stream=DecimalMarkingStream(response, attempt),
            extensions=response.extensions,
        )

    async def _send_request(self, signed: Request, original: httpx2.Request) -> httpx2.Response:
        request = httpx2.Request(
            signed.method,
            signed.url,
            params=tuple(signed.query) or None,
            headers=signed.headers,
            content=signed.body,
            extensions=original.extensions,
        )
        response = await super().handle_async_request(request)
        response.request = request
        return response


class DecimalMarkingStream(httpx2.AsyncByteStream):
    """A response body with its exact decimals marked. An event stream is forwarded line by line."""

    def __init__(self, response: httpx2.Response, attempt: McpAttempt) -> None:
        self._response = response
        self._attempt = attempt

    async def __aiter__(self) -> AsyncIterator[bytes]:
        is_event_stream = self._response.headers.get("content-type", "").lower().startswith("text/event-stream")
        buffer = bytearray()
        async for chunk in self._response.aiter_bytes():
            if line_end := is_event_stream and max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1:
                yield self._convert_lines(bytes(buffer) + chunk[:line_end])
                buffer.clear()
            buffer += chunk[line_end:]
            if len(buffer) > limits.PAYLOAD_BYTES:
                self._raise_read_error(f"its reply is over the limit of {limits.PAYLOAD_BYTES} bytes")
        yield self._convert_lines(bytes(buffer))

    def _convert_lines(self, content: bytes) -> bytes:
        try:
            content.decode()  # The event stream's parser would replace invalid bytes.
        except UnicodeDecodeError:
            if self._response.is_success:
                self._raise_read_error("its reply is not valid utf-8")
        return mark_result_decimals(content)

    def _raise_read_error(self, reason: str) -> NoReturn:
        self._attempt.read_error = reason
        raise httpx2.ReadError(reason)

    async def aclose(self) -> None:
        await self._response.aclose()
