"""The hub's HTTP server: uvicorn, run as a task of the process's own event loop."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator

import uvicorn
from fastapi import FastAPI

from reach.protocol import limits
from reach.protocol.errors import InvalidInput
from reach.runtime.process import HealthChecks
from reach.runtime.settings import split_address
from reach.runtime.tasks import wait_for_event

KEEP_ALIVE_S = 75


class _UvicornServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.stopping = asyncio.Event()

    async def main_loop(self) -> None:
        # The base class polls for shutdown ten times a second, which costs CPU in an idle process.
        while not self.stopping.is_set():
            await self.on_tick(0)
            await wait_for_event(self.stopping, 1)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `run_until_signal` handles signals, as in the other processes.


def _open_listening_socket(address: str) -> socket.socket:
    host, port = split_address(address)
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        raise InvalidInput(f"Cannot listen on {address}: {error.strerror}. Choose another hub.listen.") from None


@contextlib.asynccontextmanager
async def serve_http(app: FastAPI, address: str) -> AsyncIterator[HealthChecks]:
    """Serve `app` on `address` until the context exits. Raise InvalidInput if `address` cannot be bound."""
    config = uvicorn.Config(
        app,
        http="httptools",
        ws="websockets-sansio",
        ws_max_size=limits.SYNC_MESSAGE_BYTES,
        ws_ping_interval=None,  # A worker reads its WebSocket only while it awaits a reply.
        ws_per_message_deflate=False,
        lifespan="on",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=3,
    )
    server = _UvicornServer(config)
    serve_task = asyncio.create_task(server.serve([_open_listening_socket(address)]))
    try:
        yield HealthChecks(lambda: server.started, lambda: not serve_task.done())
    finally:
        server.stopping.set()
        await asyncio.wait([serve_task], timeout=5)
