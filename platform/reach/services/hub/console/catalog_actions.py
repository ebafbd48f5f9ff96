"""Confirmation pages that publish or roll back a release, and that disable or enable a tool."""

import time
from typing import Annotated, Literal

from fastapi import Query, Request
from fastapi.responses import Response

from reach.domain.access.authority import require_service_access
from reach.domain.catalog import releases as release_rules
from reach.domain.catalog import traffic
from reach.protocol.errors import Conflict
from reach.protocol.units import ToolId
from reach.services.hub.api import releases, tools
from reach.services.hub.api.actions import Action
from reach.services.hub.console.actions import ActionReport, render_confirmation, submit_action
from reach.services.hub.console.dependencies import Form, SignedInOperator
from reach.services.hub.console.rendering import create_page_router
from reach.services.hub.state import Hub

router = create_page_router()
ReleaseAction = Literal["publish", "rollback"]
ToolAction = Literal["disable", "enable"]
Percent = Annotated[int, Query(ge=0, le=100)]


@router.get("/connectors/{name}/{action}")
async def show_release_change(
    request: Request,
    hub: Hub,
    operator: SignedInOperator,
    name: str,
    action: ReleaseAction,
    canary: Percent,
    default: bool = False,
) -> Response:
    """Show each version's share before and after the change. `canary` has no default, so that a blank is not 100."""
    require_service_access(operator, "operator", name.partition("@")[0])
    await hub.follower.catch_up()
    replica_counts = await releases.count_replicas(hub)
    catalog, changed_catalog = hub.catalog, hub.catalog.copy()
    release = release_rules.find_release(catalog, name, "draft", "published")
    refusal, warnings = None, []
    try:
        if action == "publish":
            percent = releases.Publication(canary=canary).canary
            changes = release_rules.publish_release(catalog, release, time.time(), percent, default)
        else:
            changes = release_rules.roll_back_release(catalog, release, time.time())
        changed_catalog.apply_changes(changes, catalog.revision)
    except Conflict as error:
        refusal = error.message
    versions = [
        {
            "version": other.version,
            "before": traffic.compute_release_share(catalog, other),
            "after": traffic.compute_release_share(changed_catalog, other),
            "replicas": replica_counts[other.name],
        }
        for other in reversed(catalog.get_releases(release.service))
        if other.state != "retired"
    ]
    if action == "publish" and not refusal:
        published = changed_catalog.releases[release.name]
        warnings = traffic.collect_publication_warnings(changed_catalog, published, replica_counts[release.name])
    return render_confirmation(
        request,
        "confirm_release",
        "/console/connectors",
        release=releases.describe_release(release, catalog),
        action=action,
        canary=canary,
        default=default,
        versions=versions,
        warnings=warnings,
        refusal=refusal,
    )


@router.post("/connectors/{name}/{action}")
async def change_release(
    request: Request,
    hub: Hub,
    operator: SignedInOperator,
    form: Form,
    name: str,
    action: ReleaseAction,
    canary: Percent,
    default: bool = False,
) -> Response:
    async def perform_action() -> ActionReport:
        if action == "rollback":
            release = await releases.roll_back_release(hub, operator, name, Action.model_validate(form))
            return ActionReport(f"Rolled back {release['connector_id']}.", release["changed"])
        publication = releases.Publication.model_validate({**form, "canary": canary, "default": default})
        release = await releases.publish_release(hub, operator, name, publication)
        text = f"Published {release['connector_id']}, which serves {release['share']}% of sessions."
        return ActionReport(text, release["changed"], tuple(release["warnings"]))

    return await submit_action(
        request,
        form,
        "/console/connectors",
        perform_action,
        lambda: show_release_change(request, hub, operator, name, action, canary, default),
    )


@router.get("/tools/{tool_id}/{action}")
async def show_tool_change(
    request: Request, hub: Hub, operator: SignedInOperator, tool_id: ToolId, action: ToolAction
) -> Response:
    await hub.follower.catch_up()
    versions = await tools.show_tool(hub, operator, tool_id)
    require_service_access(operator, "operator", versions[0]["service"].partition("@")[0])
    is_applied = (versions[0]["state"] == "disabled") == (action == "disable")
    return render_confirmation(
        request,
        "confirm_tool",
        f"/console/tools/{tool_id}",
        versions=versions,
        action=action,
        refusal=f"{tool_id} is already {action}d." if is_applied else None,
    )


@router.post("/tools/{tool_id}/{action}")
async def set_tool_enabled(
    request: Request, hub: Hub, operator: SignedInOperator, form: Form, tool_id: ToolId, action: ToolAction
) -> Response:
    async def perform_action() -> ActionReport:
        reply = await tools.disable_tool(hub, operator, tool_id, action == "enable", Action.model_validate(form))
        return ActionReport(f"{action.capitalize()}d {tool_id}.", reply["changed"])

    return await submit_action(
        request,
        form,
        f"/console/tools/{tool_id}",
        perform_action,
        lambda: show_tool_change(request, hub, operator, tool_id, action),
    )
