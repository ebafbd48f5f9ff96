"""Pages for tools and connectors."""

from typing import Any

from fastapi import Request
from fastapi.responses import Response

from reach.domain.catalog.releases import check_rollback
from reach.domain.catalog.state import ToolVersion
from reach.domain.history.filters import Filters
from reach.protocol.units import ToolId
from reach.services.hub.api import releases, tools
from reach.services.hub.console.dependencies import SignedInViewer
from reach.services.hub.console.rendering import (
    PageNumber,
    create_page_router,
    render_page,
    select_page,
)
from reach.services.hub.state import Hub
from reach.storage.history.statistics import compute_statistics

router = create_page_router()


def _build_search_text(version: ToolVersion) -> str:
    spec = version.spec
    return " ".join(
        [version.key, version.release_name, spec.name, spec.group, spec.description, *spec.examples]
    ).casefold()


@router.get("/tools")
async def show_tools(
    request: Request, hub: Hub, admin: SignedInViewer, q: str = "", release: str = "", page: PageNumber = 1
) -> Response:
    catalog, words = hub.catalog, q.casefold().split()
    versions = [
        version
        for tool_id in sorted(catalog.tool_versions)
        for version in catalog.tool_versions[tool_id]
        if release in ("", version.release_name) and admin.has_role("viewer", version.service)
    ]
    for word in words:
        versions = [version for version in versions if word in _build_search_text(version)]
    row_page = select_page(versions, page, lambda version: tools.describe_tool(version, catalog))
    return render_page(
        request,
        "tools",
        page=row_page,
        total=len(versions),
        q=q,
        release=release,
        replica_counts=await releases.count_replicas(hub),
    )


@router.get("/tools/{tool_id}")
async def show_tool(request: Request, hub: Hub, admin: SignedInViewer, tool_id: ToolId) -> Response:
    versions = await tools.show_tool(hub, admin, tool_id)
    statistics = await compute_statistics(hub.database, Filters.parse(since="24h").period[0], tool=tool_id, limit=10)
    return render_page(
        request, "tool", versions=versions, statistics=statistics, replica_counts=await releases.count_replicas(hub)
    )


@router.get("/connectors")
async def show_connectors(
    request: Request, hub: Hub, admin: SignedInViewer, q: str = "", page: PageNumber = 1
) -> Response:
    services: dict[str, list[dict[str, Any]]] = {}
    for release in await releases.list_releases(hub, admin):
        if q.strip().casefold() in release["service"].casefold():
            services.setdefault(release["service"], []).insert(0, release)

    def list_probed_tools(release_name: str) -> list[str]:
        versions = hub.catalog.tools.get(release_name, {}).values()
        return [version.spec.tool_id for version in versions if version.spec.probe]

    def describe_releases(service: str) -> list[dict[str, Any]]:
        return [
            release
            | {
                "probes": list_probed_tools(name := release["connector_id"]),
                "can_roll_back": check_rollback(hub.catalog, hub.catalog.releases[name]) is None,
            }
            for release in services[service]
        ]

    return render_page(request, "connectors", page=select_page(list(services), page, describe_releases), q=q)
