"""Authentication of keys, and the authority that each endpoint requires.

An endpoint declares its authority with `require`, or with one of the annotated types at the end of this module. The
endpoints on the path of a call use `authenticate_request` or `authorize_request` directly, because a FastAPI dependency
costs CPU on every request.
"""

import time
from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.requests import HTTPConnection

from reach.domain.access.actor import ROOT_ADMIN, Actor, Person, build_key_actor, build_person_actor
from reach.domain.access.authority import Authority, require_authority
from reach.domain.catalog.items import AdminRole
from reach.domain.catalog.state import Catalog
from reach.protocol.errors import Forbidden, Unauthenticated
from reach.protocol.keys import LOGIN_PREFIX, KeyIdentity, KeyKind, Keyring
from reach.storage.catalog.follower import CatalogFollower


class RevokedKeyError(Unauthenticated):
    """The key is authentic, so the audit log can name its holder, but it is no longer valid."""

    def __init__(self, identity: KeyIdentity) -> None:
        super().__init__("The key has been revoked or has expired.")
        self.actor = Actor(*identity)


class Authenticator:
    """Verifies keys against the keyring and the catalog's principals."""

    def __init__(self, keyring: Keyring, follower: CatalogFollower) -> None:
        self._keyring = keyring
        self._follower = follower

    def _get_key_actor(self, kind: KeyKind, name: str, key_id: str) -> Actor | None:
        if kind == "admin" and key_id in self._keyring.root_ids:
            return build_key_actor(ROOT_ADMIN, key_id)
        principal = self._follower.catalog.principals.get((kind, name))
        is_valid = principal and key_id in principal.get_valid_key_ids(time.time())
        return build_key_actor(principal, key_id) if principal and is_valid else None

    def refresh_actor(self, actor: Actor) -> Actor | None:
        """Return `actor` with the roles in the current catalog, or None if its credential is no longer valid."""
        if actor.person:
            return build_person_actor(actor.person, self._follower.catalog, time.time())
        return self._get_key_actor(actor.kind, actor.name, actor.key_id)

    async def authenticate_key(self, key: str) -> Actor:
        """Return the holder of `key`. Raise Unauthenticated if it is invalid, revoked or expired."""
        identity = self._keyring.authenticate(key)
        if actor := self._get_key_actor(*identity):
            return actor
        await self._follower.catch_up()  # Another hub may have just issued the key.
        if actor := self._get_key_actor(*identity):
            return actor
        raise RevokedKeyError(identity)

    def authenticate_person(self, person: Person) -> Actor:
        """Return `person` with their current roles. Raise Unauthenticated if they have none."""
        if actor := build_person_actor(person, self._follower.catalog, time.time()):
            return actor
        raise Unauthenticated(f"No group of {person.name} has a role in Reach; see `reach admin group set`.")


async def authenticate_request(request: HTTPConnection) -> Actor:
    """Return the holder of the bearer key or login credential of `request`, or raise Unauthenticated."""
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not key:
        raise Unauthenticated("Send a key, as the header Authorization: Bearer KEY.")
    state, key = request.app.state, key.strip()
    if key.startswith(LOGIN_PREFIX):
        actor: Actor = (await state.console_sessions.authenticate_login(key)).identity
    else:
        actor = await state.authenticator.authenticate_key(key)
    request.scope["reach.actor"] = actor  # For the audit record of a refusal.
    return actor


async def authorize_request(request: HTTPConnection, *kinds: KeyKind) -> Actor:
    """Authenticate `request`, and return its actor. Raise Forbidden unless it is of one of `kinds`."""
    return require_authority(await authenticate_request(request), Authority(None, kinds))


def resolve_agent_filter(actor: Actor, agent: str | None) -> str | None:
    """Return the agent whose history `actor` reads, or None for all. Raise Forbidden for another agent's."""
    if actor.kind != "agent":
        return agent
    if agent not in (None, actor.name):
        raise Forbidden(f"The key of the agent {actor.name} gives access only to that agent's calls.")
    return actor.name


def list_visible_agents(actor: Actor, catalog: Catalog) -> list[str]:
    """Return the names of the agents whose ledger entries `actor` may look up, removed ones included."""
    if actor.kind == "agent":
        return [actor.name]
    return [name for kind, name in (*catalog.principals, *catalog.removed_principals) if kind == "agent"]


def require(role: AdminRole | None, *kinds: KeyKind, platform_wide: bool = False) -> Any:
    """Return a dependency that gives the request's actor, if it has at least `role` or is of one of `kinds`.

    Unless `platform_wide` is set, `role` for any one service is enough, and the endpoint must apply the actor's scope.
    """
    authority = Authority(role, kinds, platform_wide)

    async def check_authority(request: Request) -> Actor:
        return require_authority(await authenticate_request(request), authority)

    return Depends(check_authority)


AnyPrincipal = Annotated[Actor, Depends(authenticate_request)]
Agent = Annotated[Actor, require(None, "agent")]
Connector = Annotated[Actor, require(None, "connector")]

Viewer = Annotated[Actor, require("viewer")]
ViewerOrAgent = Annotated[Actor, require("viewer", "agent")]
ViewerOrApprover = Annotated[Actor, require("viewer", "approver")]
ViewerOrConnector = Annotated[Actor, require("viewer", "connector")]
Operator = Annotated[Actor, require("operator")]
OperatorOrConnector = Annotated[Actor, require("operator", "connector")]
TeamAdmin = Annotated[Actor, require("admin")]
TeamAdminOrConnector = Annotated[Actor, require("admin", "connector")]

PlatformViewer = Annotated[Actor, require("viewer", platform_wide=True)]
PlatformOperator = Annotated[Actor, require("operator", platform_wide=True)]
Admin = Annotated[Actor, require("admin", platform_wide=True)]
AdminOrAgent = Annotated[Actor, require("admin", "agent", platform_wide=True)]
