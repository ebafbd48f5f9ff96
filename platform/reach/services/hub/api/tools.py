"""Endpoints that list, show and disable registered tools."""

from typing import Any

from fastapi import APIRouter

from reach.domain.access.actor import Actor
from reach.domain.access.authority import require_service_access
from reach.domain.catalog.items import CatalogChanges, DisabledTool
from reach.domain.catalog.state import Catalog, ToolVersion
from reach.domain.catalog.traffic import compute_tool_share
from reach.domain.state_tokens import check_state_token, compute_token
from reach.protocol.errors import NotFound
from reach.protocol.units import ToolId
from reach.services.hub.api.actions import Action
from reach.services.hub.auth import Operator, ViewerOrConnector
from reach.services.hub.request_bodies import BoundedRoute
from reach.services.hub.state import Hub, HubState

router = APIRouter(tags=["registry"], route_class=BoundedRoute)


def _compute_state_token(catalog: Catalog, tool_id: str) -> str:
    return compute_token(catalog.disabled.get(tool_id), [version.key for version in catalog.tool_versions[tool_id]])


def describe_tool(version: ToolVersion, catalog: Catalog) -> dict[str, Any]:
    release, spec = catalog.releases[version.release_name], version.spec
    return {
        "tool": spec.tool_id,
        "version": spec.version,
        "service": release.name,
        "group": spec.group,
        "effect": spec.effect,
        "dangers": spec.dangers,
        "state": "disabled" if spec.tool_id in catalog.disabled else release.state,
        "percent": release.get_traffic_percent(),
        "share": 0 if spec.tool_id in catalog.disabled else compute_tool_share(catalog, version),
        "state_token": _compute_state_token(catalog, spec.tool_id),
        "degraded": release.degraded,
        "description": spec.description,
    }


def _list_visible_tool_versions(hub: HubState, identity: Actor, tool_ids: list[str]) -> list[ToolVersion]:
    versions = (version for tool_id in tool_ids for version in hub.catalog.tool_versions.get(tool_id, ()))
    return [version for version in versions if identity.has_role("viewer", version.service)]


@router.get("/v1/tools")
async def list_tools(hub: Hub, identity: ViewerOrConnector) -> list[dict[str, Any]]:
    """List every version of every tool; for a connector or a team, only its own. Agents use a `find` intent instead."""
    catalog = hub.catalog
    return [
        describe_tool(version, catalog)
        for version in _list_visible_tool_versions(hub, identity, sorted(catalog.tool_versions))
    ]


@router.get("/v1/tools/{tool_id}")
async def show_tool(hub: Hub, identity: ViewerOrConnector, tool_id: ToolId) -> list[dict[str, Any]]:
    """Return the contract of each version of a tool, newest first."""
    if not (versions := _list_visible_tool_versions(hub, identity, [tool_id])):
        raise NotFound(f"There is no tool {tool_id}; see `reach tools list`.")
    return [
        describe_tool(version, hub.catalog) | version.spec.model_dump(exclude_defaults=True) for version in versions
    ]


@router.post("/v1/tools/{tool_id}/disable", name="disable")
async def disable_tool(
    hub: Hub, admin: Operator, tool_id: ToolId, undo: bool = False, request: Action | None = None
) -> dict[str, Any]:
    """Disable a tool, or with `undo`, enable it again."""
    request = request or Action()

    def propose_changes(catalog: Catalog) -> CatalogChanges:
        if tool_id not in catalog.tool_versions:
            raise NotFound(f"There is no tool {tool_id}; see `reach tools list`.")
        require_service_access(admin, "operator", catalog.tool_versions[tool_id][0].service)
        if (tool_id not in catalog.disabled) == undo:
            return {}
        check_state_token(request.expected_state, _compute_state_token(catalog, tool_id), f"The tool {tool_id}")
        return {f"disabled/{tool_id}": None if undo else DisabledTool(by=admin.name)}

    action = "tool.enable" if undo else "tool.disable"
    changes = await hub.store.commit_changes(admin, action, tool_id, propose_changes, reason=request.reason)
    return {"tool": tool_id, "disabled": not undo, "changed": bool(changes)}
