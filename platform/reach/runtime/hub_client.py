"""The hub's HTTP API, with its errors as ours."""

import asyncio
import io
from collections.abc import AsyncIterator
from typing import Any

import aiohttp

from reach.protocol import json_codec
from reach.protocol.errors import ReachError, Unavailable, parse_error_reply
from reach.runtime.settings import ConnectionSettings

# aiohttp writes `bytes` in one piece, which would block the event loop.
MAX_UNCHUNKED_BYTES = 1024 * 1024
# Shorter than the hub's own keep-alive, so that a request never meets a closing connection.
KEEP_ALIVE_S = 30.0


class HubClient:
    def __init__(self, settings: ConnectionSettings, key: str, url: str | None = None) -> None:
        self.url = (url or settings.url).rstrip("/")
        self._settings = settings
        self._key = key
        self._session: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None

    def _get_session(self) -> aiohttp.ClientSession:
        if self._session is None:
            tls = self._settings.build_ssl_context() if self._settings.ca_file else True
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, ssl=tls, keepalive_timeout=KEEP_ALIVE_S),
                headers={"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"},
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        return self._session

    async def open_websocket(self, path: str, timeout_s: float = 10.0) -> aiohttp.ClientWebSocketResponse:
        """Raises Unavailable if the hub cannot be reached, or it or a proxy refuses the WebSocket."""
        try:
            async with asyncio.timeout(timeout_s):
                return await self._get_session().ws_connect(self.url + path, max_msg_size=0)
        except (aiohttp.ClientError, OSError) as error:
            raise Unavailable(f"Cannot open a WebSocket to {self.url}{path}: {type(error).__name__}.") from error

    async def request(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        query: dict[str, Any] | None = None,
        headers: dict[str, str] | None = None,
        timeout_s: float = 10.0,
    ) -> bytes:
        """The reply's body. `body` is bytes or a stream of them, or is sent as JSON.

        Raises Unavailable when it is worth trying again.
        """
        data = body if body is None or isinstance(body, bytes | AsyncIterator) else json_codec.encode(body)
        try:
            async with self._get_session().request(
                method,
                self.url + path,
                data=io.BytesIO(data) if isinstance(data, bytes) and len(data) > MAX_UNCHUNKED_BYTES else data,
                params=query and {name: str(value) for name, value in query.items() if value is not None},
                headers=headers,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=timeout_s),
            ) as response:
                content = await response.read()
        except aiohttp.InvalidURL:
            raise ReachError(f"{self.url!r} is not an address; write it like http://127.0.0.1:9090.") from None
        except (aiohttp.ClientError, OSError) as error:
            raise Unavailable(
                f"Cannot reach the hub at {self.url} ({str(error) or type(error).__name__}). "
                "Is it running, and is REACH_URL right?"
            ) from error
        if response.status < 300:
            return content
        raise parse_error_reply(response.status, content, self.url + path)
