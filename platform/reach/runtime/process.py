"""The lifecycle of a long-running process: logs, signals and health endpoints."""

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple

import structlog
import uvloop
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, Gauge, generate_latest

from reach.runtime.garbage_collector import tune_garbage_collector
from reach.runtime.logs import configure_logs
from reach.runtime.settings import ConnectionSettings, split_address
from reach.runtime.tracing import configure_span_export

log = structlog.get_logger()
READY = Gauge("reach_ready", "Whether a process is at work, as /readyz says.", ["process"])


class HealthChecks(NamedTuple):
    ready: Callable[[], bool]
    alive: Callable[[], bool]


@contextlib.asynccontextmanager
async def serve_health(address: str | None, health: HealthChecks) -> AsyncIterator[None]:
    """Serve /healthz, /readyz and /metrics at `address` during the block. Does nothing if `address` is empty."""
    if not address:
        yield
        return

    async def handle_request(request: web.Request) -> web.Response:
        if request.path == "/metrics":
            return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})
        is_healthy = health.alive() and (request.path == "/healthz" or health.ready())
        return web.Response(status=200 if is_healthy else 503, text="ok" if is_healthy else "not making progress")

    app = web.Application()
    app.add_routes([web.get(path, handle_request) for path in ("/healthz", "/readyz", "/metrics")])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, *split_address(address)).start()
        yield
    finally:
        await runner.cleanup()


def run_coroutine[T](coroutine: Coroutine[Any, Any, T]) -> T:
    return uvloop.run(coroutine)


def run_until_signal(
    name: str,
    settings: ConnectionSettings,
    process: AbstractAsyncContextManager[HealthChecks],
    *,
    companion: AbstractAsyncContextManager[None] | None = None,
) -> None:
    """Enter `companion` and `process`, and exit them on SIGTERM or SIGINT.

    While `process` starts or drains, the endpoints report alive but not ready, since a restart would not help.
    """
    configure_logs(settings.log_level)
    configure_span_export(f"reach-{name}")

    process_health: HealthChecks | None = None
    health = HealthChecks(
        lambda: bool(process_health and process_health.ready()), lambda: not process_health or process_health.alive()
    )
    READY.labels(name).set_function(lambda: health.alive() and health.ready())

    async def serve() -> None:
        nonlocal process_health
        async with (
            serve_health(settings.health_listen, health),
            companion or contextlib.nullcontext(),
            process as started_health,
        ):
            process_health = started_health
            tune_garbage_collector()
            log.info(f"{name} started")
            try:
                await asyncio.Event().wait()
            finally:
                process_health = None

    async def main() -> None:
        serving = asyncio.create_task(serve())
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(
                signal_number, lambda: serving.cancelling() or serving.cancel()
            )
        with contextlib.suppress(asyncio.CancelledError):
            await serving
        log.info(f"{name} stopped")
        # A Kafka client whose broker is gone can ignore cancellation, and must not keep the process alive.
        remaining_tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in remaining_tasks:
            task.cancel()
        if remaining_tasks:
            await asyncio.wait(remaining_tasks, timeout=1)

    uvloop.new_event_loop().run_until_complete(main())
