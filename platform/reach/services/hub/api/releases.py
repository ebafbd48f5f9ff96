"""Endpoints that list, publish, roll back and retire releases."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter
from pydantic import Field

from reach.domain.access.actor import Actor
from reach.domain.access.authority import require_service_access
from reach.domain.catalog import releases, traffic
from reach.domain.catalog.items import CatalogChanges, Release
from reach.domain.catalog.state import Catalog
from reach.domain.state_tokens import check_state_token
from reach.protocol.errors import InvalidInput
from reach.services.hub.api.actions import Action
from reach.services.hub.auth import OperatorOrConnector, TeamAdminOrConnector, ViewerOrConnector
from reach.services.hub.request_bodies import BoundedRoute
from reach.services.hub.state import Hub, HubState
from reach.storage.ledger import queries

router = APIRouter(tags=["registry"], route_class=BoundedRoute)


class Publication(Action):
    canary: int = Field(default=100, ge=1, le=100, description="The release's share of sessions, in percent.")
    default: bool = Field(default=False, description="Move unpinned callers to its major version.")


def describe_release(release: Release, catalog: Catalog) -> dict[str, Any]:
    return {
        **release.model_dump(exclude={"rollout", "default_at"}),
        "connector_id": release.name,
        "percent": release.get_traffic_percent(),
        "share": traffic.compute_release_share(catalog, release),
        "state_token": releases.compute_state_token(catalog, release.service),
        "default": release.get_traffic_percent() > 0 and release.major == catalog.get_default_major(release.service),
        "tools": len(catalog.tools.get(release.name, ())),
    }


def _select_replicas(workers: list[dict[str, Any]], release_name: str) -> list[dict[str, Any]]:
    return [worker for worker in workers if f"{worker['service']}@{worker['version']}" == release_name]


async def count_replicas(hub: HubState) -> Counter[str]:
    """Return the number of live workers by release name."""
    return Counter(f"{worker['service']}@{worker['version']}" for worker in await hub.workers.list_live_workers())


async def _change_release(
    hub: HubState,
    identity: Actor,
    action: str,
    name: str,
    states: tuple[str, ...],
    request: Action | None,
    propose_changes: Callable[[Catalog, Release], CatalogChanges],
) -> dict[str, Any]:
    require_service_access(identity, "admin" if action == "retire" else "operator", name.partition("@")[0])
    await hub.follower.catch_up()
    name = releases.find_release(hub.catalog, name, *states).name
    request = request or Action()

    def propose_checked_changes(catalog: Catalog) -> CatalogChanges:
        release = catalog.releases[name]
        # A repeat changes nothing, so it succeeds although the first request has outdated its token.
        if changes := propose_changes(catalog, release):
            state_token = releases.compute_state_token(catalog, release.service)
            check_state_token(request.expected_state, state_token, f"The service {release.service}")
        return changes

    changes = await hub.store.commit_changes(identity, action, name, propose_checked_changes, reason=request.reason)
    return describe_release(hub.catalog.releases[name], hub.catalog) | {"changed": bool(changes)}


@router.post("/v1/releases/{name}/publish", name="publish")
async def publish_release(
    hub: Hub, identity: OperatorOrConnector, name: str, publication: Publication
) -> dict[str, Any]:
    """Publish a release. `name` is SERVICE@VERSION, or SERVICE for its newest version."""

    def propose_changes(catalog: Catalog, release: Release) -> CatalogChanges:
        return releases.publish_release(catalog, release, time.time(), publication.canary, publication.default)

    release = await _change_release(
        hub, identity, "publish", name, ("draft", "published"), publication, propose_changes
    )
    replica_count = (await count_replicas(hub))[release["connector_id"]]
    published = hub.catalog.releases[release["connector_id"]]
    warnings = traffic.collect_publication_warnings(hub.catalog, published, replica_count)
    return {**release, "replicas": replica_count, "warnings": warnings}


@router.post("/v1/releases/{name}/rollback", name="rollback")
async def roll_back_release(
    hub: Hub, identity: OperatorOrConnector, name: str, request: Action | None = None
) -> dict[str, Any]:
    """Make a published release a draft again. Its sessions need an earlier version to return to."""

    def propose_changes(catalog: Catalog, release: Release) -> CatalogChanges:
        is_repeat = release.state == "draft" and release.rollout
        return {} if is_repeat else releases.roll_back_release(catalog, release, time.time())

    return await _change_release(hub, identity, "rollback", name, ("published",), request, propose_changes)


@router.post("/v1/releases/{name}/retire", name="retire")
async def retire_release(
    hub: Hub, identity: TeamAdminOrConnector, name: str, request: Action | None = None
) -> dict[str, Any]:
    """Stop new calls to a release. It is `retired` once `open` is 0; repeat the request to poll."""
    service, _, version = name.partition("@")
    if not version and sum(release.state != "retired" for release in hub.catalog.get_releases(service)) > 1:
        raise InvalidInput(f"{service} has several versions; name one, as {service}@VERSION.")
    states = ("published", "draft", "retiring")
    release = await _change_release(
        hub,
        identity,
        "retire",
        name,
        states,
        request,
        lambda _, release: releases.begin_retirement(release, time.time()),
    )
    open_count = await finish_retirement(hub, release["connector_id"])
    return {**describe_release(hub.catalog.releases[release["connector_id"]], hub.catalog), "open": open_count}


async def finish_retirement(hub: HubState, name: str) -> int:
    """Return the number of open calls and plans that need the release `name`, and retire it if there are none."""
    open_count = await queries.count_dependent_entries(hub.database, name)
    if not open_count:
        await hub.store.commit_changes(
            "hub", "retired", name, lambda catalog: releases.finish_retirement(catalog, catalog.releases[name])
        )
    return open_count


@router.get("/v1/releases")
async def list_releases(hub: Hub, identity: ViewerOrConnector) -> list[dict[str, Any]]:
    """List each release with its live replicas and their failing probes; for a connector or a team, only its own."""
    catalog, workers = hub.catalog, await hub.workers.list_live_workers()

    def describe_with_replicas(release: Release) -> dict[str, Any]:
        replicas = _select_replicas(workers, release.name)
        faults = {tool_id: fault for worker in replicas for tool_id, fault in worker["faults"].items()}
        return {**describe_release(release, catalog), "replicas": replicas, "faults": faults}

    all_services = {release.service for release in catalog.releases.values()}
    services = sorted(service for service in all_services if identity.has_role("viewer", service))
    return [describe_with_replicas(release) for service in services for release in catalog.get_releases(service)]
