"""Endpoints for intents, their results and large payloads."""

from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.responses import Response

from reach.protocol import json_codec, limits
from reach.protocol.errors import InvalidInput, NotFound
from reach.protocol.result import Result
from reach.runtime.tracing import read_trace_context
from reach.services.hub.api import files
from reach.services.hub.request_bodies import read_body
from reach.services.hub.responses import build_json_response
from reach.services.hub.state import Hub, get_hub
from reach.services.hub.user_auth import AdminOrAgentCaller, Caller, authenticate_caller, require_caller

router = APIRouter(tags=["intents"])
router.include_router(files.router)
DEFAULT_WAIT_S = 30.0
MAX_WAIT_S = 300.0


def _build_result_response(result: Result) -> Response:
    return build_json_response(result, 200 if result.final else 202)


@router.post("/v1/intents", response_model=Result)
async def post_intent(request: Request) -> Response:
    """Send an intent, and wait up to `wait` seconds for its result: 200 when that is final, else 202."""
    # Hot path: FastAPI's dependency injection and validation would double the cost of this endpoint.
    # The gateway checks the authority: an agent, its user, or an administrator who names an agent.
    hub, identity = await get_hub(request), await authenticate_caller(request)
    try:
        wait_s = float(request.query_params.get("wait", DEFAULT_WAIT_S))
        if not wait_s >= 0:
            raise ValueError
    except ValueError:
        raise InvalidInput("wait must be a number of seconds.") from None
    try:
        fields = json_codec.decode(await read_body(request, limits.INTENT_BYTES))
    except ValueError as error:
        raise InvalidInput(f"The body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InvalidInput('The body must be a JSON object, such as {"tool": "…", "params": {}}.')
    trace_context = read_trace_context(request.headers)
    return _build_result_response(
        await hub.gateway.send_intent(identity, fields, min(wait_s, MAX_WAIT_S), trace_context=trace_context)
    )


@router.get("/v1/intents", response_model=Result)
@router.get("/v1/intents/{id:path}", response_model=Result)
async def get_intent(
    hub: Hub,
    identity: Annotated[Caller, require_caller("admin")],
    id: str,
    wait: Annotated[float, Query(ge=0)] = 0,
    agent: str | None = None,
) -> Response:
    """Return the current result of an earlier intent. An unknown id is `pending`, since it may be in transit."""
    return _build_result_response(await hub.gateway.fetch_result(identity, id, min(wait, MAX_WAIT_S), as_agent=agent))


@router.get("/v1/payloads/{blob_id}")
async def get_payload(hub: Hub, caller: AdminOrAgentCaller, blob_id: str) -> Response:
    """Return a payload that was too large for its result. An agent or a user can fetch only their own."""
    scope = files.BlobScope.from_caller(caller)
    if response := await files.stream_blob(hub, blob_id.replace("\0", ""), scope, "application/json"):
        return response
    raise NotFound("You have no such payload; it may have passed its retention.")
