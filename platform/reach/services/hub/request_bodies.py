"""Reading request bodies within limits of size and time."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from functools import wraps
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute

from reach.protocol import json_codec, limits
from reach.protocol.errors import InvalidInput, TooLarge
from reach.services.hub.auth import authenticate_request
from reach.services.hub.state import get_hub


async def read_body(request: Request, max_bytes: int) -> bytes:
    return b"".join(await read_chunks(request, max_bytes))


async def read_chunks(request: Request, max_bytes: int, timeout_s: float | None = None) -> deque[bytes]:
    """Return the body of `request`. Raise TooLarge over `max_bytes`, and InvalidInput after `timeout_s`.

    The default timeout is `hub.read_timeout`.
    """
    chunks, size = deque[bytes](), 0
    try:
        async with asyncio.timeout(timeout_s or (await get_hub(request)).settings.hub.read_timeout):
            async for chunk in request.stream():
                size += len(chunk)
                if size > max_bytes:
                    raise TooLarge(f"The request is over the limit of {max_bytes} bytes.")
                chunks.append(chunk)
    except TimeoutError:
        limit = f"{timeout_s:g} s" if timeout_s else "hub.read_timeout"
        raise InvalidInput(f"The request's body did not arrive within {limit}.") from None
    return chunks


class _BufferedRequest(Request):
    """A request whose body is already read and parsed. Construction raises InvalidInput if it is not JSON."""

    def __init__(self, request: Request, content: bytes) -> None:
        super().__init__(request.scope, request.receive)
        self._content = content
        try:
            # Unlike the standard parser, this rejects NaN and lone surrogates, which PostgreSQL cannot store.
            self._value = json_codec.decode(content) if content else None
        except ValueError as error:
            raise InvalidInput(f"The body is not JSON: {error}") from None

    async def body(self) -> bytes:
        return self._content

    async def json(self) -> Any:
        return self._value


def _mark_result_decimals(endpoint: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """Wrap `endpoint` to mark each ExactDecimal in its result, which FastAPI would serialize as a string."""

    @wraps(endpoint)
    async def call_endpoint(**arguments: Any) -> Any:
        result = await endpoint(**arguments)
        return json_codec.mark_data(result) if isinstance(result, dict | list) else result

    return call_endpoint


class BoundedRoute(APIRoute):
    """A route that authenticates before it reads a JSON body, limits the body's size and keeps decimals exact.

    FastAPI's default route reads a body of any size before it resolves any dependency.
    """

    def __init__(self, path: str, endpoint: Callable[..., Awaitable[Any]], **options: Any) -> None:
        super().__init__(path, _mark_result_decimals(endpoint), **options)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_bounded_request(request: Request) -> Response:
            if self.body_field:
                await authenticate_request(request)
                request = _BufferedRequest(request, await read_body(request, limits.REQUEST_BYTES))
            response = await handle(request)
            if response.media_type == "application/json":
                response.body = json_codec.unmark_json(bytes(response.body))
                response.headers["Content-Length"] = str(len(response.body))
            return response

        return handle_bounded_request
