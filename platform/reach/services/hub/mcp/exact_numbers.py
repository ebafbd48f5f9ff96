"""Keep decimals exact past the MCP SDK, which rounds them as it reads a request and quotes them in a response."""

from typing import Any

from starlette.types import Message, Receive, Send

from reach.protocol import json_codec
from reach.protocol.errors import InvalidInput


class ExactExchange:
    """One HTTP request and its response. Give the SDK this object's `receive` and `send`."""

    def __init__(self, body: bytes, receive: Receive, send: Send) -> None:
        """`body` has already been read from `receive`."""
        self._body = body
        self._is_body_delivered = False
        self._receive = receive
        self._send = send
        self._has_markers = False

    async def receive(self) -> Message:
        if self._is_body_delivered:
            return await self._receive()
        self._is_body_delivered = True
        return {"type": "http.request", "body": self._body}

    def get_arguments(self, parsed_arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the exact form of a tool call's `parsed_arguments`. Raises InvalidInput past the limit of digits."""
        if not (parsed_arguments and json_codec.may_be_rounded(self._body)):
            return parsed_arguments
        try:
            arguments: dict[str, Any] = json_codec.decode(self._body)["params"]["arguments"]
        except ValueError as error:
            raise InvalidInput(f"The arguments cannot be read exactly: {error}.") from None
        return arguments

    def mark_decimals(self, data: dict[str, Any]) -> dict[str, Any]:
        """Return `data` in the form to put into the response."""
        marked: dict[str, Any] = json_codec.mark_data(data)
        self._has_markers |= marked is not data
        return marked

    async def send(self, message: Message) -> None:
        if self._has_markers and message["type"] == "http.response.start":
            message["headers"] = [header for header in message["headers"] if header[0].lower() != b"content-length"]
        elif self._has_markers:
            message["body"] = json_codec.unmark_json(message.get("body", b""))
        await self._send(message)
