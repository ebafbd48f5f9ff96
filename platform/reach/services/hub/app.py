"""The hub's ASGI application: its routes and health endpoints."""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect
from starlette.routing import Route, WebSocketRoute

from reach.protocol.errors import ReachError, Unauthenticated, Unavailable
from reach.services.hub.api import (
    audit,
    automations,
    budgets,
    configuration,
    events,
    groups,
    history,
    identity,
    intents,
    learning,
    ledger,
    policy,
    principals,
    registration,
    releases,
    tools,
    undo,
    workers,
)
from reach.services.hub.console import login
from reach.services.hub.console import routes as console
from reach.services.hub.console.consumer_lag import LagMonitor
from reach.services.hub.console.sessions import SessionManager
from reach.services.hub.grants import api as grants
from reach.services.hub.grants import connector_api as connector_grants
from reach.services.hub.grants import consent
from reach.services.hub.mcp.server import MCP_PATHS, McpServer
from reach.services.hub.responses import handle_error
from reach.services.hub.state import Hub, HubState

API_MODULES = (
    configuration,
    identity,
    intents,
    workers,
    ledger,
    undo,
    registration,
    releases,
    tools,
    policy,
    budgets,
    principals,
    groups,
    history,
    audit,
    learning,
    automations,
    events,
)


async def _check_readiness(hub: Hub) -> Response:
    """Succeed while Kafka delivers the catalog and no PostgreSQL query is stalled.

    If PostgreSQL refuses connections, the hub stays ready: writes fail immediately, and reads do not need it.
    """
    if hub.database.is_stalled:
        raise Unavailable("PostgreSQL does not answer on this hub's connections.")
    await hub.follower.catch_up()
    return Response("ok")


async def _check_liveness() -> Response:
    return Response("ok")


async def _get_metrics() -> Response:
    return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)


def create_app(hub: HubState, sessions: SessionManager, lag_monitor: LagMonitor) -> FastAPI:
    mcp_server = McpServer(hub)
    # FastAPI's documentation pages are disabled because they load third-party scripts.
    app = FastAPI(
        title="Reach",
        version=version("reach-bus"),
        docs_url=None,
        redoc_url=None,
        lifespan=lambda _: mcp_server.run_sessions(),
    )
    app.router.routes.extend(Route(path, mcp_server, methods=["POST"]) for path in MCP_PATHS)
    app.router.routes.append(WebSocketRoute("/connector/sync", workers.stream_syncs))
    app.state.hub, app.state.authenticator = hub, hub.authenticator
    app.state.console_sessions, app.state.lag_monitor = sessions, lag_monitor
    for module in (*API_MODULES, grants, connector_grants, consent, login, console):
        app.include_router(module.router)
    for path, endpoint in (("/readyz", _check_readiness), ("/healthz", _check_liveness), ("/metrics", _get_metrics)):
        app.add_api_route(path, endpoint, include_in_schema=False)
    for error_type in (ReachError, RequestValidationError, ClientDisconnect):
        app.add_exception_handler(error_type, handle_error)
    app.add_exception_handler(Unauthenticated, identity.handle_unauthenticated)
    return app
