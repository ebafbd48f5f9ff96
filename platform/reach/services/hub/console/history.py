"""Pages for calls, traces, dead letters and the audit log."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, get_args

from fastapi import Query, Request
from fastapi.responses import Response

from reach.domain.access.scope import resolve_scope
from reach.domain.history.filters import AuditFilters, Filters, PeriodFilters
from reach.protocol.errors import InvalidInput
from reach.protocol.intent import CallId, validate_call_id
from reach.protocol.result import Status
from reach.services.hub.console.dependencies import SignedInViewer
from reach.services.hub.console.rendering import (
    PageNumber,
    compute_row_limit,
    create_page_router,
    render_page,
    select_page,
)
from reach.services.hub.console.waterfall import build_waterfall
from reach.services.hub.state import Hub
from reach.storage.audit import list_audit
from reach.storage.history.dead_letters import list_dead_letters
from reach.storage.history.listing import list_calls
from reach.storage.history.trace import find_traces

router = create_page_router()
MAX_TRACES = 20
STATUSES = [status for group in get_args(Status) for status in get_args(group)]


async def _render_filtered_list[FilterType: PeriodFilters](
    request: Request,
    template: str,
    filter_type: type[FilterType],
    list_rows: Callable[[FilterType], Awaitable[list[dict[str, Any]]]],
    **values: Any,
) -> Response:
    """Render the rows that match the filters in the query. A bad value keeps the form, with an error above it."""
    filter_values = {
        name: value for name in filter_type.model_fields if (value := request.query_params.get(name, "").strip())
    }
    try:
        rows, error = await list_rows(filter_type.parse(**filter_values)), None
    except InvalidInput as invalid:
        rows, error = [], invalid
    values |= {"page": select_page(rows, 1), "filter_values": filter_values, "error": error}
    return render_page(request, template, 400 if error else 200, **values)


@router.get("/calls")
async def show_calls(request: Request, hub: Hub, viewer: SignedInViewer, before: CallId | None = None) -> Response:
    scope = resolve_scope(viewer, hub.catalog)
    return await _render_filtered_list(
        request,
        "calls",
        Filters,
        lambda filters: list_calls(hub.database, filters, compute_row_limit(1), before, scope=scope),
        before=before,
        statuses=STATUSES,
    )


@router.get("/trace")
async def show_trace(request: Request, hub: Hub, viewer: SignedInViewer, id: str) -> Response:
    traces = await find_traces(
        hub.database,
        hub.catalog,
        validate_call_id(id.strip()),
        limit=MAX_TRACES,
        scope=resolve_scope(viewer, hub.catalog),
    )
    # The latest calls of a session may all be reads.
    sessions = {
        (trace["agent"], trace["session"])
        for trace in traces
        if trace["session"] == id.strip()
        or (trace["session"] and any(call["effect"] == "write" for call in (trace, *trace["steps"])))
    }
    return render_page(
        request,
        "trace",
        id=id,
        traces=[(trace, build_waterfall(trace)) for trace in traces],
        max_traces=MAX_TRACES,
        undoable_sessions=sorted(sessions) if viewer.role != "viewer" else [],
    )


@router.get("/dead-letters")
async def show_dead_letters(request: Request, hub: Hub, viewer: SignedInViewer, page: PageNumber = 1) -> Response:
    rows = await list_dead_letters(
        hub.database, hub.catalog, Filters(), compute_row_limit(page), scope=resolve_scope(viewer, hub.catalog)
    )
    return render_page(request, "dead_letters", page=select_page(rows, page))


@router.get("/audit")
async def show_audit_log(
    request: Request, hub: Hub, viewer: SignedInViewer, before: Annotated[int | None, Query(ge=1, le=2**62)] = None
) -> Response:
    scope = resolve_scope(viewer, hub.catalog)
    return await _render_filtered_list(
        request,
        "audit",
        AuditFilters,
        lambda filters: list_audit(hub.database, filters, compute_row_limit(1), before, scope=scope),
        before=before,
    )
