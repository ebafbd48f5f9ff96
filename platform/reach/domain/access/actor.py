"""The authenticated party of a request, and the roles that it has for each service."""

from typing import NamedTuple, get_args

from reach.domain.catalog.items import AdminRole, Principal
from reach.domain.catalog.state import Catalog
from reach.protocol.keys import KeyKind

ADMIN_ROLES: tuple[AdminRole, ...] = get_args(AdminRole)  # Each includes those before it.
ROOT_ADMIN = Principal(kind="admin", name="admin", admin_role="admin")


class RoleGrant(NamedTuple):
    role: AdminRole
    services: frozenset[str] | None  # None is every service, and what belongs to no service.


class Person(NamedTuple):
    """What the identity provider stated when someone signed in. It is trusted until `expires_at`."""

    subject: str
    email: str | None
    groups: tuple[str, ...]
    expires_at: int

    @property
    def name(self) -> str:
        """A name that no holder of a key can have."""
        return self.email if self.email and "@" in self.email else f"sub:{self.subject}"


class Actor(NamedTuple):
    kind: KeyKind
    name: str
    key_id: str
    # Kept apart, so that a role for one service and a lower role for all do not combine into the higher one for all.
    grants: tuple[RoleGrant, ...] = ()
    approver_roles: frozenset[str] = frozenset()
    email: str | None = None
    subject: str | None = None
    person: Person | None = None  # Set instead of `key_id` after a sign-in through the provider.

    @property
    def label(self) -> str:
        """The name in the audit log."""
        return f"{self.kind}:{self.name}"

    @property
    def role(self) -> AdminRole | None:
        """The highest role for any service."""
        return max((grant.role for grant in self.grants), key=ADMIN_ROLES.index, default=None)

    @property
    def is_platform_admin(self) -> bool:
        return RoleGrant("admin", None) in self.grants

    @property
    def is_approver(self) -> bool:
        return self.kind == "approver" or bool(self.approver_roles) or self.is_platform_admin

    def get_services(self, role: AdminRole = "viewer") -> frozenset[str] | None:
        """Return the services for which the actor has at least `role`, or None for all. A connector has its own."""
        if self.kind == "connector":
            return frozenset([self.name])
        services: frozenset[str] = frozenset()
        for grant in self.grants:
            if ADMIN_ROLES.index(grant.role) >= ADMIN_ROLES.index(role):
                if grant.services is None:
                    return None
                services |= grant.services
        return services

    def has_role(self, role: AdminRole, *services: str) -> bool:
        """Return whether the actor has `role` for each of `services` or, given none, for the whole platform."""
        granted = self.get_services(role)
        return granted is None or (bool(services) and granted.issuperset(services))


def _build_grant(role: AdminRole, services: list[str] | None) -> RoleGrant:
    return RoleGrant(role, None if services is None else frozenset(services))


def build_key_actor(principal: Principal, key_id: str) -> Actor:
    if principal.kind not in ("admin", "approver"):
        return Actor(principal.kind, principal.name, key_id)
    role = principal.admin_role if principal.kind == "admin" else None
    grants = (_build_grant(role, principal.services),) if role else ()
    return Actor(
        principal.kind, principal.name, key_id, grants, frozenset(principal.roles), principal.email, principal.subject
    )


def build_person_actor(person: Person, catalog: Catalog, now: float) -> Actor | None:
    """Return `person` with the roles that their groups map to in `catalog`, or None if none or if expired."""
    mappings = [catalog.group_mappings[group] for group in person.groups if group in catalog.group_mappings]
    grants = tuple(_build_grant(mapping.admin_role, mapping.services) for mapping in mappings if mapping.admin_role)
    approver_roles = frozenset(role for mapping in mappings for role in mapping.roles)
    if now >= person.expires_at or not (grants or approver_roles):
        return None
    return Actor(
        "admin" if grants else "approver", person.name, "", grants, approver_roles, person.email, person.subject, person
    )
