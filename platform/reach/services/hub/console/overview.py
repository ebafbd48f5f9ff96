"""The overview page: traffic, consumer lag, and the entries that need an operator."""

import asyncio
import time
from typing import Literal

from fastapi import Request
from fastapi.responses import Response

from reach.domain.access.scope import resolve_scope
from reach.domain.catalog.traffic import compute_release_share
from reach.domain.history.filters import Filters
from reach.services.hub.api.releases import count_replicas
from reach.services.hub.console import formats
from reach.services.hub.console.charts import build_chart
from reach.services.hub.console.consumer_lag import LagMonitor
from reach.services.hub.console.dependencies import SignedIn
from reach.services.hub.console.rendering import build_redirect, create_page_router, render_page
from reach.services.hub.state import Hub
from reach.storage.history.statistics import compute_statistics
from reach.storage.ledger.queries import count_open_entries

router = create_page_router("")
STALE_LAG_S = 30  # With an older reading, the page refreshes sooner, to show the next one.


@router.get("/console")
@router.get("/console/")
async def redirect_to_overview(_: SignedIn) -> Response:
    return build_redirect("/")


@router.get("/")
async def show_overview(
    request: Request,
    hub: Hub,
    session: SignedIn,
    since: Literal["15m", "1h", "24h", "7d", "30d"] = "1h",
    agent: str = "",
    tool: str = "",
) -> Response:
    if session.identity.kind != "admin":
        return build_redirect("/console/approvals")
    lag_monitor: LagMonitor = request.app.state.lag_monitor
    filters = Filters.parse(since=since, agent=agent or None, tool=tool or None)
    scope = resolve_scope(session.identity, hub.catalog)
    statistics, open_counts, replica_counts, lag = await asyncio.gather(
        compute_statistics(
            hub.database, filters.period[0], agent=filters.agent, tool=filters.tool, limit=10, scope=scope
        ),
        count_open_entries(hub.database, scope=scope),
        count_replicas(hub),
        lag_monitor.get_reading(),
    )
    if lag and scope:
        own_groups = {
            name: count for name, count in lag.lag_by_group.items() if name.rpartition("@")[0] in scope.services
        }
        lag = lag._replace(lag_by_group=own_groups)
    now = time.time()
    return render_page(
        request,
        "overview",
        since=since,
        filters=filters,
        statistics=statistics,
        lag=lag,
        refresh_s=3 if lag is None or now - lag.at > STALE_LAG_S else 15,
        open_counts=open_counts,
        degraded_count=sum(
            release.state == "published"
            and session.identity.has_role("viewer", release.service)
            and (
                release.degraded
                or (not replica_counts[release.name] and compute_release_share(hub.catalog, release) > 0)
            )
            for release in hub.catalog.releases.values()
        ),
        calls=build_chart(statistics, now, ["calls", "successes"], formats.format_count),
        success=build_chart(statistics, now, ["success_rate"], formats.format_percent, y_max=1),
        latency=build_chart(statistics, now, ["p95_ms", "p50_ms"], formats.format_duration),
    )
