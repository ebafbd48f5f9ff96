"""Endpoints that list and export the audit log."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Depends, Query
from fastapi.responses import Response, StreamingResponse

from reach.domain.access.scope import resolve_scope
from reach.domain.history.filters import AuditFilters
from reach.protocol import json_codec
from reach.services.hub.api.history import Limit, build_rows_response
from reach.services.hub.auth import Viewer
from reach.services.hub.state import Hub
from reach.storage.audit import MAX_ID, iter_audit_batches, list_audit

router = APIRouter(prefix="/v1", tags=["history"])


async def _parse_filters(
    since: str | None = None,
    until: str | None = None,
    actor: str | None = None,
    action: str | None = None,
    subject: str | None = None,
    outcome: str | None = None,
    service: str | None = None,
    reach_id: str | None = None,
) -> AuditFilters:
    return AuditFilters.parse(**locals())


ParsedFilters = Annotated[AuditFilters, Depends(_parse_filters)]


@router.get("/audit", name="changes")
async def get_audit_log(
    hub: Hub,
    viewer: Viewer,
    filters: ParsedFilters,
    before: Annotated[int | None, Query(ge=1, le=MAX_ID)] = None,
    limit: Limit = 50,
) -> Response:
    """List administrative changes and refused requests, newest first."""
    scope = resolve_scope(viewer, hub.catalog)
    return build_rows_response(await list_audit(hub.database, filters, limit, before, scope=scope), limit)


@router.get("/audit/export")
async def export_audit_log(hub: Hub, viewer: Viewer, filters: ParsedFilters) -> Response:
    """Stream every matching record as JSON Lines, oldest first. A failure midway aborts the connection."""
    batches = iter_audit_batches(hub.database, filters, scope=resolve_scope(viewer, hub.catalog))
    first_batch = await anext(batches, None)  # Before the status is sent, so that an outage is a 503.

    async def iter_chunks() -> AsyncIterator[bytes]:
        batch = first_batch
        while batch:
            yield b"".join(json_codec.encode(record) + b"\n" for record in batch)
            batch = await anext(batches, None)

    return StreamingResponse(iter_chunks(), media_type="application/jsonl")
