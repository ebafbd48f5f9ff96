"""Endpoints for the roles of the identity provider's groups."""

from typing import Any

from fastapi import APIRouter

from reach.domain.catalog.items import CatalogChanges, GroupMapping, ProviderGroup, build_group_key
from reach.domain.catalog.state import Catalog
from reach.protocol.errors import NotFound
from reach.services.hub.auth import Admin, PlatformViewer
from reach.services.hub.request_bodies import BoundedRoute
from reach.services.hub.state import Hub

router = APIRouter(prefix="/v1", tags=["principals"], route_class=BoundedRoute)


@router.get("/groups")
async def list_groups(hub: Hub, _: PlatformViewer) -> list[dict[str, Any]]:
    return [mapping.model_dump() for _, mapping in sorted(hub.catalog.group_mappings.items())]


@router.put("/groups")
async def set_group(hub: Hub, admin: Admin, mapping: GroupMapping) -> dict[str, Any]:
    """Replace the roles of a group. Its members who are signed in have them from their next request."""

    def propose_changes(catalog: Catalog) -> CatalogChanges:
        return {} if catalog.group_mappings.get(mapping.group) == mapping else {build_group_key(mapping.group): mapping}

    await hub.store.commit_changes(admin, "group.set", mapping.group, propose_changes)
    return mapping.model_dump()


@router.delete("/groups")
async def remove_group(hub: Hub, admin: Admin, group: ProviderGroup) -> dict[str, str]:
    """Remove the roles of a group, also from its members who are signed in."""

    def propose_changes(catalog: Catalog) -> CatalogChanges:
        if group not in catalog.group_mappings:
            raise NotFound(f"The group {group!r} has no roles; see `reach admin group list`.")
        return {build_group_key(group): None}

    await hub.store.commit_changes(admin, "group.remove", group, propose_changes)
    return {"removed": group}
