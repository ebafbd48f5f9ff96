"""Catalog mutations for principals and their keys. Each returns the changes to commit and modifies nothing."""

from typing import Any

from pydantic import ValidationError

from reach.domain.catalog.items import (
    CatalogChanges,
    Principal,
    RemovedPrincipal,
    build_principal_key,
    build_removed_key,
    build_rule_key,
)
from reach.domain.catalog.state import Catalog
from reach.domain.policy.rule import Rule
from reach.protocol.errors import Conflict, InvalidInput, NotFound, describe_validation_error

MAX_VALID_KEYS = 8
ROOT_ADMIN_NAME = "admin"
KINDS_BY_ATTRIBUTE = {
    "admin_role": ("admin",),
    "services": ("admin",),
    "email": ("admin", "approver"),
    "subject": ("admin", "approver"),
    "prefixes": ("connector",),
}
# The ledger, the history and Kafka's topics are keyed by the names of these.
KINDS_WITH_RESERVED_NAME = ("agent", "connector")


def find_principal(catalog: Catalog, name: str, kind: str | None = None) -> Principal:
    """Return the principal called `name`. Raise NotFound, or InvalidInput if `kind` is needed to disambiguate."""
    matches = [
        principal
        for principal in catalog.principals.values()
        if principal.name == name and kind in (None, principal.kind)
    ]
    if not matches:
        raise NotFound(f"There is no {kind or 'agent, approver, connector or administrator'} named {name!r}.")
    if len(matches) > 1:
        raise InvalidInput(f"{name} names both {' and '.join(match.kind for match in matches)}; choose with --kind.")
    return matches[0]


def find_oauth_client_agent(catalog: Catalog, client_id: str) -> str | None:
    """Return the name of the agent to which the OAuth client `client_id` is bound, if any."""
    agents = (principal for principal in catalog.principals.values() if principal.kind == "agent")
    return next((agent.name for agent in agents if client_id in agent.oauth_clients), None)


def check_oauth_clients(catalog: Catalog, principal: Principal) -> None:
    """Raise InvalidInput unless `principal` may have its `oauth_clients`. A client is bound to at most one agent."""
    if principal.oauth_clients and principal.kind != "agent":
        raise InvalidInput(f"Only an agent can have an OAuth client; {principal.name} is of kind {principal.kind}.")
    for client_id in principal.oauth_clients:
        if (agent := find_oauth_client_agent(catalog, client_id)) not in (None, principal.name):
            raise Conflict(f"The OAuth client {client_id} is already bound to the agent {agent}.")


def update_principal(principal: Principal, **fields: object) -> CatalogChanges:
    return {build_principal_key(principal.kind, principal.name): principal.model_copy(update=fields)}


def _check_attributes(principal: Principal) -> None:
    for attribute, kinds in KINDS_BY_ATTRIBUTE.items():
        if getattr(principal, attribute) and principal.kind not in kinds:
            raise InvalidInput(f"{attribute} applies to the kind {' or '.join(kinds)}, not {principal.kind}.")
    if principal.kind == "admin" and principal.admin_role is None:
        raise InvalidInput("An administrator needs admin_role: viewer, operator or admin.")


def add_principal(
    catalog: Catalog, principal: Principal, key_id: str | None, *, restore: bool = False
) -> CatalogChanges:
    """Add `principal` with the key `key_id`, if any.

    Raise Conflict if its name is in use, or reserved and not `restore`.
    """
    kind, name, keys = principal.kind, principal.name, {key_id: None} if key_id else {}
    _check_attributes(principal)
    check_oauth_clients(catalog, principal)
    if (kind, name.lower()) == ("admin", ROOT_ADMIN_NAME):
        raise Conflict(f"The name {name} belongs to the root key, which derives from REACH_SECRET.")
    if (kind, name) in catalog.principals:
        raise Conflict(f"The {kind} {name} exists. For a new key, run `reach key rotate`.")
    removed = catalog.removed_principals.get((kind, name))
    if removed is None:
        return update_principal(principal, keys=keys)
    if not restore:
        raise Conflict(
            f"The {kind} {name} was removed, and its calls are on record under that name. Choose another name, or add "
            "it with --restore (restore: true in the API) to give it access to those calls again.",
            code="name_reserved",
        )
    changes = update_principal(principal, keys=keys, revoked_key_ids=removed.revoked_key_ids)
    return changes | {build_removed_key(kind, name): None}


def set_attributes(principal: Principal, **attributes: Any) -> CatalogChanges:
    """Replace `attributes` of `principal`. Raise InvalidInput if one is invalid or does not apply to its kind."""
    try:
        changed = Principal.model_validate(principal.model_dump() | attributes)
    except ValidationError as error:
        raise InvalidInput(describe_validation_error(error)) from None
    _check_attributes(changed)
    return {} if changed == principal else update_principal(changed)


def remove_principal(catalog: Catalog, principal: Principal, now: float) -> CatalogChanges:
    """Remove `principal` and its keys; for an agent, also its lessons and its name in rules.

    Raise Conflict for a connector whose service has a release that is not retired.
    """
    kind, name = principal.kind, principal.name
    changes: CatalogChanges = {build_principal_key(kind, name): None}
    if kind in KINDS_WITH_RESERVED_NAME:
        key_ids = [*principal.revoked_key_ids, *principal.keys]
        changes[build_removed_key(kind, name)] = RemovedPrincipal(at=now, revoked_key_ids=key_ids)
    if kind == "connector":
        if active := [release.name for release in catalog.get_releases(name) if release.state != "retired"]:
            raise Conflict(f"{name} has releases that are not retired ({', '.join(active)}); run `reach retire` first.")
    elif kind == "agent":
        for key, lesson in catalog.lessons.items():
            if lesson.agent == name and not lesson.trusted:
                changes[f"lesson/{key}"] = None
        for rule in catalog.rules.values():
            if rule.agent and name in rule.agent:
                changes[build_rule_key(rule)] = None
                if other_agents := [pattern for pattern in rule.agent if pattern != name]:
                    narrowed = Rule.model_validate(rule.model_dump(exclude_defaults=True) | {"agent": other_agents})
                    changes[build_rule_key(narrowed)] = narrowed
    return changes


def rotate_key(principal: Principal, key_id: str, now: float, grace_s: float) -> CatalogChanges:
    """Add `key_id`, and expire the existing keys after `grace_s` so that clients can switch without downtime."""
    grace_ends_at = now + grace_s
    keys = {
        old_key_id: min(principal.keys[old_key_id] or grace_ends_at, grace_ends_at)
        for old_key_id in principal.get_valid_key_ids(now)
    }
    if len(keys) >= MAX_VALID_KEYS:
        raise Conflict(f"{principal.name} has reached the limit of {MAX_VALID_KEYS} valid keys; revoke one first.")
    return update_principal(principal, keys={**keys, key_id: None})


def revoke_key(principal: Principal, key_id: str | None) -> CatalogChanges:
    """Revoke `key_id`, or every key if it is None. Raise NotFound for an unknown `key_id`."""
    if key_id is not None and key_id not in principal.keys:
        raise NotFound(f"{principal.name} has no key {key_id!r}; its keys are {', '.join(principal.keys) or 'none'}.")
    revoked_key_ids = [key_id] if key_id else list(principal.keys)
    keys = {
        old_key_id: expires_at for old_key_id, expires_at in principal.keys.items() if old_key_id not in revoked_key_ids
    }
    return update_principal(principal, keys=keys, revoked_key_ids=[*principal.revoked_key_ids, *revoked_key_ids])
