"""Endpoints for connector workers. A connector's key gives access to its own service only."""

import asyncio
import secrets
import time
from contextlib import suppress
from typing import Annotated

import structlog
from fastapi import APIRouter, Query, Request, WebSocket, WebSocketDisconnect
from fastapi.responses import Response
from pydantic import ValidationError

from reach.domain.catalog.items import Release
from reach.domain.ledger.sync_validation import parse_sync
from reach.protocol import limits
from reach.protocol.errors import InvalidInput, NotFound, ReachError, describe_validation_error
from reach.protocol.result import Outcome
from reach.protocol.structs import encode
from reach.protocol.units import Name
from reach.protocol.worker import CapacityShare, Heartbeat, SyncReply, WorkOffer
from reach.runtime.tasks import wait_for_event
from reach.services.hub.api.files import IdentityKey
from reach.services.hub.auth import Connector, Viewer, authorize_request
from reach.services.hub.http_server import KEEP_ALIVE_S
from reach.services.hub.request_bodies import read_body, read_chunks
from reach.services.hub.responses import build_json_response
from reach.services.hub.state import Hub, HubState, get_hub
from reach.storage.blobs import insert_blob
from reach.storage.ledger.payloads import build_payload_url

log = structlog.get_logger()
router = APIRouter(tags=["workers"])
POLL_INTERVAL_S = 1.0
MAX_BODY_BYTES = 2 * limits.PAYLOAD_BYTES


async def _find_release(hub: HubState, service: str, version: str) -> Release:
    name = f"{service}@{version}"
    if name not in hub.catalog.releases:
        await hub.follower.catch_up()
    if name not in hub.catalog.releases:
        raise NotFound(f"{name} is not registered; run `reach register` on its file first.", code="not_registered")
    return hub.catalog.releases[name]


@router.post("/connector/heartbeat", response_model=CapacityShare, name="heartbeat")
async def record_heartbeat(request: Request, hub: Hub, connector: Connector) -> Response:
    """Record a worker's heartbeat, and return its share of the service's limits."""
    try:
        heartbeat = Heartbeat.model_validate_json(await read_body(request, MAX_BODY_BYTES))
    except ValidationError as error:
        raise InvalidInput(describe_validation_error(error)) from None
    release = await _find_release(hub, connector.name, heartbeat.version)
    return build_json_response(await hub.workers.record_heartbeat(release, heartbeat))


@router.post("/connector/sync", response_model=SyncReply, name="sync")
async def sync_worker(request: Request) -> Response:
    """Apply a worker's claims, renewals, outcomes and reconciliation results in one transaction. Safe to repeat."""
    # Hot path: no FastAPI dependencies.
    hub, service = await get_hub(request), (await authorize_request(request, "connector")).name
    return build_json_response(await _apply_sync(hub, service, await read_body(request, MAX_BODY_BYTES)))


async def stream_syncs(websocket: WebSocket) -> None:
    """Answer each binary message as `sync_worker` answers a body. On any error, close without an answer."""
    await authorize_request(websocket, "connector")
    await websocket.accept()
    hub = await get_hub(websocket)
    with suppress(WebSocketDisconnect):
        with suppress(ReachError, TimeoutError):
            while True:
                message = await asyncio.wait_for(websocket.receive(), KEEP_ALIVE_S)
                if message["type"] == "websocket.disconnect":
                    return
                if message.get("bytes") is None:
                    break
                # For each message, because the key can be revoked or expire at any time.
                service = (await authorize_request(websocket, "connector")).name
                await websocket.send_bytes(encode(await _apply_sync(hub, service, message["bytes"])))
        await websocket.close()


async def _apply_sync(hub: HubState, service: str, body: bytes) -> SyncReply:
    batch, errors = parse_sync(body)
    reply = await hub.ledger.sync_worker(service, batch)
    if errors:
        log.warning("a worker sent malformed items", service=service, worker=batch.worker, errors=errors)
        reply.errors = errors
    return reply


@router.get("/connector/work", response_model=WorkOffer)
async def get_work(
    hub: Hub,
    connector: Connector,
    version: str,
    jobs: Annotated[int, Query(ge=0, le=10_000)] = 0,
    wait: Annotated[float, Query(ge=0, le=30)] = 0,
    skip: Annotated[str, Query(max_length=20_000, pattern=r"^[^\x00]*$")] = "",
) -> Response:
    """Return up to `jobs` queued jobs, and the unknown writes that are due for reconciliation.

    `skip` is a comma-separated list of tool ids to leave out. Waits up to `wait` seconds if there is no work.
    """
    release = (await _find_release(hub, connector.name, version)).name
    deadline = time.monotonic() + wait
    while True:
        notified = hub.ledger.job_notifier.get_next_notification(release)
        work = await hub.ledger.find_work(release, min(jobs, 100), skip.split(",") if skip else ())
        if work.jobs or work.reconciliation_requests:
            return build_json_response(work)
        await wait_for_event(notified, min(POLL_INTERVAL_S, deadline - time.monotonic()))
        if not notified.is_set() and time.monotonic() >= deadline:
            return build_json_response(work)


@router.post("/connector/payloads")
async def put_payload(
    request: Request,
    hub: Hub,
    _: Connector,
    agent: Name,
    key_id: Annotated[str, Query(pattern=r"^\w{1,32}$")],
    identity_key: IdentityKey = None,
) -> Response:
    """Store a large payload for `agent`, and return an outcome that refers to it."""
    blob_id = secrets.token_hex(16)
    chunks = await read_chunks(request, limits.PAYLOAD_BYTES, limits.PAYLOAD_UPLOAD_S)
    async with hub.database.connection() as connection:
        await insert_blob(connection, blob_id, agent, identity_key, chunks)
    url = build_payload_url(hub.settings.url, hub.signer.keyring, blob_id, agent, key_id)
    return build_json_response(Outcome(status="ok", payload_url=url))


@router.get("/v1/workers")
async def list_workers(hub: Hub, actor: Viewer) -> Response:
    workers = await hub.workers.list_live_workers()
    return build_json_response([worker for worker in workers if actor.has_role("viewer", worker["service"])])
