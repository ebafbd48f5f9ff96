"""Endpoints for calls, traces, statistics, dead letters and redrive."""

import asyncio
from collections.abc import Sized
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query
from fastapi.responses import Response
from pydantic import Field

from reach.domain.access.scope import resolve_scope
from reach.domain.history.filters import Filters
from reach.protocol import json_codec
from reach.protocol.errors import ReachError
from reach.protocol.intent import CallId, StrictModel
from reach.services.hub.auth import Operator, Viewer, ViewerOrAgent, resolve_agent_filter
from reach.services.hub.request_bodies import BoundedRoute
from reach.services.hub.state import Hub
from reach.storage.audit import write_audit_record
from reach.storage.history.dead_letters import list_dead_letters
from reach.storage.history.listing import list_calls
from reach.storage.history.redrive import RedriveCandidate, select_candidates
from reach.storage.history.statistics import compute_statistics
from reach.storage.history.trace import find_traces

router = APIRouter(prefix="/v1", tags=["history"], route_class=BoundedRoute)

MAX_ROWS = 1000
REDRIVE_WAIT_S = 15.0
Limit = Annotated[int, Query(ge=1, le=MAX_ROWS)]


async def _parse_period(since: str | None = None, until: str | None = None) -> Filters:
    return Filters.parse(since=since, until=until)


Period = Annotated[Filters, Depends(_parse_period)]


def _build_response(value: Any) -> Response:
    """Return `value` as JSON including nulls, so that all rows have the same keys and payloads are unchanged."""
    return Response(json_codec.encode(value), media_type="application/json")


def build_rows_response(rows: Sized, limit: int) -> Response:
    response = _build_response(rows)
    if len(rows) >= limit:
        response.headers["Reach-Limit-Reached"] = "true"
    return response


@router.get("/calls", name="calls")
async def get_calls(
    hub: Hub,
    identity: ViewerOrAgent,
    period: Period,
    agent: str | None = None,
    session: str | None = None,
    tool: str | None = None,
    status: str | None = None,
    subject: str | None = None,
    email: str | None = None,
    before: CallId | None = None,
    limit: Limit = 50,
) -> Response:
    """List recorded calls, newest first. `before` is the reach_id of the last call of the previous page."""
    exact_matches = {"agent": resolve_agent_filter(identity, agent), "session": session, "tool": tool, "status": status}
    filters = Filters.parse(since=period.since, until=period.until, subject=subject, email=email, **exact_matches)
    return build_rows_response(
        await list_calls(hub.database, filters, limit, before, scope=resolve_scope(identity, hub.catalog)), limit
    )


@router.get("/traces", name="traces")
async def get_traces(
    hub: Hub, identity: ViewerOrAgent, id: CallId, agent: CallId | None = None, limit: Limit = 50
) -> Response:
    """Return the traces that match `id`: a reach_id, an intent's id or a session."""
    return build_rows_response(
        await find_traces(
            hub.database,
            hub.catalog,
            id,
            resolve_agent_filter(identity, agent),
            limit,
            scope=resolve_scope(identity, hub.catalog),
        ),
        limit,
    )


@router.get("/statistics", name="figures")
async def get_statistics(
    hub: Hub,
    identity: ViewerOrAgent,
    since: str = "1h",
    agent: CallId | None = None,
    tool: CallId | None = None,
    limit: Limit = 20,
) -> Response:
    """Return call counts, success rates and latencies since `since`: in total, by tool, by agent and over time."""
    start, _ = Filters.parse(since=since).period
    return _build_response(
        await compute_statistics(
            hub.database,
            start,
            agent=resolve_agent_filter(identity, agent),
            tool=tool,
            limit=limit,
            scope=resolve_scope(identity, hub.catalog),
        )
    )


@router.get("/dead-letters", name="dead_letters")
async def get_dead_letters(hub: Hub, identity: Viewer, period: Period, limit: Limit = 50) -> Response:
    """List the records that could not be verified, decoded or delivered."""
    return build_rows_response(
        await list_dead_letters(hub.database, hub.catalog, period, limit, scope=resolve_scope(identity, hub.catalog)),
        limit,
    )


class RedriveRequest(StrictModel):
    ids: list[CallId] = Field(default=[], max_length=MAX_ROWS, description="The ids of calls or dead letters.")
    filters: Filters = Filters()
    dead_letters: bool = Field(default=False, description="Without ids: choose dead letters, not failed calls.")
    limit: int = Field(default=100, ge=1, le=MAX_ROWS)
    send: bool = Field(default=False, description="If false, only list the candidates.")


@router.post("/redrive", name="redrive")
async def redrive_calls(hub: Hub, identity: Operator, options: RedriveRequest) -> Response:
    """List failed calls or dead letters, and with `send`, send them again under the current policy."""
    candidates = await select_candidates(
        hub.database,
        hub.catalog,
        hub.signer,
        options.filters,
        options.ids,
        dead_letters=options.dead_letters,
        limit=options.limit,
        scope=resolve_scope(identity, hub.catalog, "operator"),
    )
    if sent_ids := [candidate.reach_id for candidate in candidates if options.send and not candidate.skipped]:
        owners = hub.catalog.get_tool_owners()
        services = [owners.get(candidate.tool or "", "") for candidate in candidates if not candidate.skipped]
        async with hub.database.connection() as connection:
            await write_audit_record(
                connection,
                identity,
                "redrive",
                f"{len(sent_ids)} call(s)",
                sent_ids,
                services=services if all(services) else (),
            )

    async def send_candidate(candidate: RedriveCandidate) -> dict[str, Any]:
        outcome: str | None = None
        if options.send and candidate.intent and not candidate.skipped:
            try:
                outcome = (
                    await hub.gateway.send_intent(
                        identity,
                        candidate.intent,
                        REDRIVE_WAIT_S,
                        as_agent=candidate.agent,
                        required_role="operator",
                        is_redrive=True,
                    )
                ).status
            except ReachError as error:
                outcome = f"error: {error.message}"
        return candidate.to_row() | {"outcome": outcome}

    return _build_response(await asyncio.gather(*map(send_candidate, candidates)))
