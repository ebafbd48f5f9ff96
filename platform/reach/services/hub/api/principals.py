"""Endpoints for agents, approvers, connectors, administrators and their keys. No key is stored."""

import time
from contextlib import suppress
from typing import Any, Literal

from fastapi import APIRouter
from pydantic import Field

from reach.domain.access.actor import Actor
from reach.domain.access.authority import Authority, require_authority, require_service_access
from reach.domain.catalog import principals
from reach.domain.catalog.items import AdminRole, CatalogChanges, Email, Principal, ServiceNames, ToolPrefix
from reach.domain.catalog.state import Catalog
from reach.protocol.errors import Conflict, NotFound, Unavailable
from reach.protocol.intent import CallId, StrictModel
from reach.protocol.keys import KeyKind, compute_fingerprint
from reach.protocol.units import Name, ToolId
from reach.services.hub.auth import Admin, AnyPrincipal, TeamAdmin, Viewer
from reach.services.hub.request_bodies import BoundedRoute
from reach.services.hub.state import Hub, HubState
from reach.storage.ledger import queries
from reach.storage.ledger.transaction import AuditRecord
from reach.storage.migrations.migrate import ensure_topics, list_principal_topics

router = APIRouter(tags=["principals"], route_class=BoundedRoute)
KeyHolderKind = Literal["agent", "approver", "connector", "admin"]
CANCEL_BATCH_SIZE = 200


class PrincipalAttributes(StrictModel):
    roles: list[Name] = Field(default=[], description="An agent's roles; for the other kinds, approver roles.")
    groups: list[ToolId] = []
    prefixes: list[ToolPrefix] = []
    oauth_clients: list[CallId] = []
    admin_role: AdminRole | None = None
    services: ServiceNames | None = Field(default=None, description="Those to which admin_role applies; null is all.")
    email: Email | None = None
    subject: CallId | None = None


class NewPrincipal(PrincipalAttributes):
    kind: KeyHolderKind
    name: Name
    restore: bool = Field(default=False, description="Reuse the name of a removed principal, with its calls.")


class PrincipalUpdate(PrincipalAttributes):
    kind: KeyHolderKind | None = None


class KeyRotation(StrictModel):
    kind: KeyHolderKind | None = None
    grace_s: float = Field(default=3600, ge=0, le=90 * 86_400, description="How long the old keys still work.")


class KeyRevocation(StrictModel):
    kind: KeyHolderKind | None = None
    key_id: str | None = Field(default=None, description="If omitted, every key is revoked.")


class RoleAssignment(StrictModel):
    kind: KeyHolderKind | None = None
    roles: list[Name]


async def add_principal(hub: HubState, actor: Actor, new: NewPrincipal) -> dict[str, Any]:
    """Create the principal `new` with its topics and its Kafka user, and return its key."""
    settings, keyring = hub.settings, hub.signer.keyring
    if topics := list_principal_topics(settings, new.kind, new.name):
        await ensure_topics(settings, topics)
    key_id, principal = keyring.generate_key_id(), Principal(**new.model_dump(exclude={"restore"}))
    await hub.store.commit_changes(
        actor,
        f"{new.kind}.add",
        new.name,
        lambda catalog: principals.add_principal(catalog, principal, key_id, restore=new.restore),
    )
    key = keyring.get_key(new.kind, new.name, key_id)
    return {"key": key, **await hub.kafka_users.handle_issued_key(key)}


@router.post("/v1/principals", name="add")
async def create_principal(hub: Hub, admin: Admin, new: NewPrincipal) -> dict[str, Any]:
    """Create a principal, and return its key."""
    return {new.kind: new.name, **await add_principal(hub, admin, new)}


def describe_actor_roles(actor: Actor) -> dict[str, Any]:
    grants = [{"role": role, "services": services and sorted(services)} for role, services in actor.grants]
    roles = sorted(actor.approver_roles)
    return {"grants": grants, "approver_roles": roles, "email": actor.email, "subject": actor.subject}


@router.get("/v1/whoami", name="whoami")
async def get_identity(actor: AnyPrincipal) -> dict[str, Any]:
    """Return the holder of the request's key; for an administrator or an approver, also their roles."""
    identity = {"kind": actor.kind, "name": actor.name, "key_id": actor.key_id}
    return identity | describe_actor_roles(actor) if actor.kind in ("admin", "approver") else identity


@router.get("/v1/principals")
async def list_principals(hub: Hub, viewer: Viewer, kind: KeyHolderKind | None = None) -> list[dict[str, Any]]:
    """List the principals, with the ids of their valid keys. A team sees only its own connectors."""
    now, sorted_principals = time.time(), sorted(hub.catalog.principals.items())
    return [
        {**principal.model_dump(), "keys": principal.get_valid_key_ids(now)}
        for _, principal in sorted_principals
        if kind in (None, principal.kind)
        and viewer.has_role("viewer", *([principal.name] if principal.kind == "connector" else []))
    ]


def _authorize_key_access(actor: Actor, name: str | None, kind: KeyHolderKind | None) -> KeyHolderKind | None:
    """Return the kind under which `actor` may manage the keys of `name`: a team has only its connectors' keys."""
    if actor.is_platform_admin:
        return kind
    if name is None or kind not in (None, "connector"):
        require_authority(actor, Authority("admin", platform_wide=True))
    require_service_access(actor, "admin", str(name))
    return "connector"


async def _find_kind_and_keys(hub: HubState, name: str, kind: KeyHolderKind | None) -> tuple[KeyKind, list[str]]:
    """Return the kind of the principal `name`, and those of its keys that have a Kafka user."""
    with suppress(Unavailable):  # A revocation is stored even while Kafka is down.
        await hub.follower.catch_up()
    resolved_kind = principals.find_principal(hub.catalog, name, kind).kind
    return resolved_kind, hub.kafka_users.list_keys(resolved_kind, name)


@router.post("/v1/principals/{name}/rotate", name="rotate")
async def rotate_key(hub: Hub, admin: TeamAdmin, name: Name, rotation: KeyRotation) -> dict[str, Any]:
    """Issue a new key. The previous keys expire after `grace_s` seconds."""
    keyring = hub.signer.keyring
    key_id = keyring.generate_key_id()
    kind, previous_keys = await _find_kind_and_keys(hub, name, _authorize_key_access(admin, name, rotation.kind))
    await hub.store.commit_changes(
        admin,
        "key.rotate",
        name,
        lambda catalog: principals.rotate_key(
            principals.find_principal(catalog, name, kind), key_id, time.time(), rotation.grace_s
        ),
    )
    key = keyring.get_key(kind, name, key_id)
    return {kind: name, "key": key, **await hub.kafka_users.handle_issued_key(key, previous_keys)}


@router.post("/v1/principals/{name}/revoke", name="revoke")
async def revoke_key(hub: Hub, admin: TeamAdmin, name: Name, revocation: KeyRevocation) -> dict[str, Any]:
    """Revoke one key or all keys of a principal, and return the ids of those that remain."""
    key_id = revocation.key_id
    kind, previous_keys = await _find_kind_and_keys(hub, name, _authorize_key_access(admin, name, revocation.kind))
    await hub.store.commit_changes(
        admin,
        "key.revoke",
        name,
        lambda catalog: principals.revoke_key(principals.find_principal(catalog, name, kind), key_id),
    )
    remaining_key_ids = principals.find_principal(hub.catalog, name, kind).get_valid_key_ids(time.time())
    revoked_keys = [key for key in previous_keys if key not in hub.kafka_users.list_keys(kind, name)]
    return {"name": name, "keys": remaining_key_ids, **await hub.kafka_users.handle_revoked_keys(revoked_keys)}


@router.get("/v1/kafka-users")
async def list_kafka_users(
    hub: Hub, admin: TeamAdmin, name: Name | None = None, kind: KeyHolderKind | None = None
) -> list[dict[str, Any]]:
    """List the user, password, ACLs and quota of each valid key, for an externally managed cluster."""
    kind = _authorize_key_access(admin, name, kind)
    keys = (await _find_kind_and_keys(hub, name, kind))[1] if name else hub.kafka_users.list_keys(kind)
    return [hub.settings.build_kafka_user(key).describe_creation() for key in keys]


@router.post("/v1/secret/check")
async def check_secret(hub: Hub, _: Admin) -> list[dict[str, str]]:
    """Sign the whole catalog with the current secret, and list the principals whose keys all use another one."""
    # During a rolling restart, a hub may have signed a change with the old secret.
    await hub.store.publish_pending(republish_all=True)
    secret_fingerprint, now = compute_fingerprint(hub.settings.get_required("secret")), time.time()
    return [
        {"kind": kind, "name": name}
        for (kind, name), principal in sorted(hub.catalog.principals.items())
        if (valid_key_ids := principal.get_valid_key_ids(now))
        and not any(key_id.startswith(secret_fingerprint) for key_id in valid_key_ids)
    ]


@router.post("/v1/principals/{name}/roles")
async def set_roles(hub: Hub, admin: Admin, name: Name, assignment: RoleAssignment) -> dict[str, Any]:
    await hub.store.commit_changes(
        admin,
        "roles.set",
        name,
        lambda catalog: principals.update_principal(
            principals.find_principal(catalog, name, assignment.kind), roles=assignment.roles
        ),
    )
    return {"name": name, "roles": assignment.roles}


@router.patch("/v1/principals/{name}")
async def update_principal(hub: Hub, admin: Admin, name: Name, update: PrincipalUpdate) -> dict[str, Any]:
    """Replace the attributes that the body has, and return the principal."""
    attributes = update.model_dump(exclude_unset=True, exclude={"kind"})
    kind, _ = await _find_kind_and_keys(hub, name, update.kind)

    def propose_changes(catalog: Catalog) -> CatalogChanges:
        principal = principals.find_principal(catalog, name, kind)
        principals.check_oauth_clients(catalog, principal.model_copy(update=attributes))
        return principals.set_attributes(principal, **attributes)

    await hub.store.commit_changes(admin, f"{kind}.set", name, propose_changes)
    return principals.find_principal(hub.catalog, name, kind).model_dump(exclude={"keys", "revoked_key_ids"})


@router.delete("/v1/principals/{name}")
async def remove_principal(hub: Hub, admin: Admin, name: Name, kind: KeyHolderKind | None = None) -> dict[str, Any]:
    """Remove a principal with its keys and Kafka users; for an agent, also its waiting calls and its name in rules."""
    resolved_kind, kafka_keys = await _find_kind_and_keys(hub, name, kind)
    changed_rules: list[str] = []

    def propose_changes(catalog: Catalog) -> CatalogChanges:
        principal = principals.find_principal(catalog, name, resolved_kind)
        changes = principals.remove_principal(catalog, principal, time.time())
        changed_rules[:] = [
            rule.text for rule in catalog.rules.values() if changes.get(f"rule/{rule.id}", rule) is None
        ]
        return changes

    await hub.store.commit_changes(admin, f"{resolved_kind}.remove", name, propose_changes)
    reply = {"removed": name, "kind": resolved_kind, "rules": sorted(changed_rules)}
    return reply | await finish_removal(hub, admin, resolved_kind, name, kafka_keys)


async def finish_removal(hub: HubState, actor: Actor, kind: str, name: str, kafka_keys: list[str]) -> dict[str, Any]:
    """Cancel the waiting calls of a removed principal, remove the users of `kafka_keys`, and return response fields.

    If this is interrupted, the calls are denied when they would start, and the periodic sync removes the users.
    """
    canceled_count, audit = 0, AuditRecord(actor, "cancel", {"reason": f"The agent {name} was removed."})
    for status in ("awaiting_approval", "queued") if kind == "agent" else ():
        after = None
        while entries := await queries.list_entries(
            hub.database, CANCEL_BATCH_SIZE, after, status=status, agent=name, scope=None
        ):
            for entry in entries:
                with suppress(Conflict, NotFound):  # It has ended meanwhile, or is a compensation.
                    await hub.ledger.cancel_entry(entry.call.reach_id, audit)
                    canceled_count += 1
            after = entries[-1].call.reach_id
    return {"canceled": canceled_count, **await hub.kafka_users.handle_revoked_keys(kafka_keys)}
