"""Endpoints that register a service's contract as a draft release."""

import asyncio
import time
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from pydantic import ValidationError

from reach.domain.access.actor import Actor
from reach.domain.access.authority import require_service_access
from reach.domain.catalog import releases, traffic
from reach.domain.catalog.items import CatalogChanges
from reach.domain.catalog.rule_matching import check_restrictions_match
from reach.domain.catalog.state import Catalog
from reach.domain.policy.rule import parse_rule
from reach.manifest import parse_manifest
from reach.protocol import json_codec, limits
from reach.protocol.errors import Forbidden, InvalidInput, describe_validation_error
from reach.protocol.tool import ServiceSpec
from reach.services.hub.api.policy import AllowUnmatched, add_rules
from reach.services.hub.api.principals import NewPrincipal, add_principal
from reach.services.hub.api.releases import count_replicas
from reach.services.hub.auth import TeamAdminOrConnector
from reach.services.hub.request_bodies import BoundedRoute, read_body
from reach.services.hub.state import Hub, HubState

router = APIRouter(tags=["registry"], route_class=BoundedRoute)
# How long a debug call can wait for the first worker of its draft. It also allows for clock skew.
DRAFT_CALL_WINDOW_S = 600.0
Rules = Annotated[list[str] | None, Query(description="Rules to add with the release. Administrators only.")]


async def _register_release(
    hub: HubState,
    identity: Actor,
    spec: ServiceSpec,
    policy: list[str] | None,
    publish: bool,
    allow_unmatched: bool = False,
) -> dict[str, Any]:
    service, is_admin = spec.service_name, identity.is_platform_admin
    name = f"{service}@{spec.version}"
    require_service_access(identity, "admin", service)
    if policy and not is_admin:
        raise Forbidden("Only an administrator of all services can add rules.")
    rules = [parse_rule(text) for text in policy or ()]

    def propose_changes(catalog: Catalog) -> CatalogChanges:
        changes = releases.register_release(catalog, spec, by_admin=is_admin)
        if publish or rules:
            catalog = catalog.copy()
            catalog.apply_changes(changes, catalog.revision)
        if not allow_unmatched:
            check_restrictions_match((rule for rule in rules if rule.id not in catalog.rules), catalog)
        if publish:
            changes |= releases.publish_release(catalog, catalog.releases[name], time.time())
        return changes

    await hub.follower.catch_up()
    reply: dict[str, Any] = {}
    if ("connector", service) not in hub.catalog.principals:
        propose_changes(hub.catalog)  # Validate first, or the key would be created and never returned.
        reply = await add_principal(hub, identity, NewPrincipal(kind="connector", name=service))
    await hub.store.commit_changes(identity, "publish" if publish else "register", name, propose_changes)
    if rules:
        await add_rules(hub, identity, rules, allow_unmatched=True)  # `propose_changes` has checked them.
    release = hub.catalog.releases[name]
    if publish:
        replica_count = (await count_replicas(hub))[name]
        if warnings := traffic.collect_publication_warnings(hub.catalog, release, replica_count):
            reply["notes"] = warnings
    overridden = [
        other for other in hub.catalog.get_releases(service) if other.endpoint and other.get_traffic_percent()
    ]
    if overridden and not release.endpoint:
        reply.setdefault("notes", []).append(
            f"{overridden[-1].name} was registered with --endpoint {overridden[-1].endpoint}, "
            f"but {name} has none, and will call the address in its file."
        )
    return {"connector_id": name, "state": release.state, "tools": len(spec.tools), **reply}


@router.post("/connector/register")
async def register_manifest(
    request: Request,
    hub: Hub,
    identity: TeamAdminOrConnector,
    endpoint: str | None = None,
    policy: Rules = None,
    publish: bool = False,
    allow_unmatched: AllowUnmatched = False,
) -> dict[str, Any]:
    """Register a manifest, in YAML or JSON, as a draft."""
    content = await read_body(request, limits.MANIFEST_BYTES)
    manifest = await asyncio.to_thread(parse_manifest, content, "the manifest", endpoint=endpoint)
    spec = await asyncio.to_thread(manifest.get_contract)
    reply = await _register_release(hub, identity, spec, policy, publish, allow_unmatched)
    return {**reply, "notes": [*manifest.notes, *reply.get("notes", ())]}


async def _read_contract(request: Request) -> ServiceSpec:
    try:
        return await asyncio.to_thread(
            json_codec.decode_model, ServiceSpec, await read_body(request, limits.MANIFEST_BYTES)
        )
    except ValidationError as error:
        raise InvalidInput(describe_validation_error(error)) from None


@router.put("/v1/services")
async def register_contract(
    request: Request,
    hub: Hub,
    identity: TeamAdminOrConnector,
    policy: Rules = None,
    publish: bool = False,
    allow_unmatched: AllowUnmatched = False,
) -> dict[str, Any]:
    """Register a service's contract (schemas/service.json) as a draft."""
    return await _register_release(hub, identity, await _read_contract(request), policy, publish, allow_unmatched)


@router.post("/connector/hello", name="hello")
async def check_worker_contract(request: Request, hub: Hub, identity: TeamAdminOrConnector) -> dict[str, Any]:
    """Check that a starting worker's contract is the registered one.

    Returns the registered `endpoint`, and `calls_since`, before which the topic has no invocation of this version.
    """
    spec = await _read_contract(request)
    name = f"{spec.service_name}@{spec.version}"
    require_service_access(identity, "admin", spec.service_name)
    await hub.follower.catch_up()
    registered = hub.catalog.releases.get(name)
    if hub.settings.registry.enable_auto_discovery and not (registered and registered.rollout):
        await _register_release(hub, identity, spec, None, False)
    releases.check_registered(hub.catalog, spec)
    release = hub.catalog.releases[name]
    first_call_at = release.rollout[0][0] if release.rollout else time.time()
    return {"endpoint": release.endpoint, "calls_since": first_call_at - DRAFT_CALL_WINDOW_S}
