"""Carries small sync requests over a WebSocket, at a quarter of the CPU cost of an HTTP request.

A sync request is safe to repeat, so whatever the WebSocket does not answer is posted instead. That covers a proxy that
does not allow WebSockets and a hub that restarts, and it yields the hub's error message.
"""

import asyncio
import time

import aiohttp

from reach.protocol import limits
from reach.protocol.errors import Unavailable
from reach.runtime.hub_client import KEEP_ALIVE_S, HubClient
from reach.runtime.tasks import BackgroundTasks, close_quietly

SYNC_PATH = "/connector/sync"
REOPEN_AFTER_REFUSAL_S = 60.0


class SyncStream:
    def __init__(self, hub: HubClient) -> None:
        self._hub = hub
        self._idle_socket: aiohttp.ClientWebSocketResponse | None = None
        self._idle_since = 0.0
        self._open_after = 0.0  # Infinite while a socket is opening, idle or in use.
        self._tasks = BackgroundTasks()

    def open_in_background(self) -> None:
        """Open the WebSocket, unless it is open or has recently been refused."""
        if time.monotonic() >= self._open_after:
            self._open_after = float("inf")
            self._tasks.spawn(self._open_socket())

    async def _open_socket(self) -> None:
        try:
            self._idle_socket = await self._hub.open_websocket(SYNC_PATH)
            self._idle_since = time.monotonic()
        except Unavailable:
            self._open_after = time.monotonic() + REOPEN_AFTER_REFUSAL_S

    async def send_request(self, body: bytes, timeout_s: float) -> bytes | None:
        """Return the reply to `body`, or None if it must be posted. Raises Unavailable after `timeout_s`."""
        if self._idle_socket is None or len(body) > limits.SYNC_MESSAGE_BYTES:
            return None
        socket, self._idle_socket = self._idle_socket, None
        try:
            if time.monotonic() - self._idle_since < KEEP_ALIVE_S:  # After that, a firewall may have dropped it.
                async with asyncio.timeout(timeout_s):
                    await socket.send_bytes(body)
                    reply = await socket.receive()
                if reply.type is aiohttp.WSMsgType.BINARY:
                    self._idle_socket, self._idle_since = socket, time.monotonic()
                    return bytes(reply.data)
        except TimeoutError:
            raise Unavailable(f"The hub at {self._hub.url} did not answer within {timeout_s:g} s.") from None
        except aiohttp.ClientError, OSError:
            pass
        finally:
            if self._idle_socket is None:  # Also after a cancellation, since its late reply would answer the next body.
                self._open_after = 0.0
                self._tasks.spawn(close_quietly(socket.close()))
        return None

    async def close(self) -> None:
        await self._tasks.cancel()
        if self._idle_socket:
            await close_quietly(self._idle_socket.close(), 0.2)
