"""Decides whether an actor may perform an operation. Each function raises Forbidden, naming what is required."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from reach.domain.access.actor import Actor
from reach.domain.catalog.items import AdminRole
from reach.domain.catalog.state import Catalog
from reach.domain.ledger.entry import Entry
from reach.protocol.errors import Forbidden
from reach.protocol.keys import KeyKind

# The fields that make an intent reach beyond the one tool that it names.
UNSCOPED_INTENT_FIELDS = ("steps", "get", "cancel", "feedback", "find", "confirms")


class Authority(NamedTuple):
    """What an operation requires: an administrator with at least `role`, or an actor of one of `kinds`."""

    role: AdminRole | None
    kinds: tuple[KeyKind, ...] = ()
    platform_wide: bool = False  # If False, `role` for any service passes, and the operation applies the scope.

    def accepts(self, actor: Actor) -> bool:
        if (actor.kind != "admin" and actor.kind in self.kinds) or ("approver" in self.kinds and actor.is_approver):
            return True
        if actor.kind != "admin" or self.role is None:
            return False
        services = actor.get_services(self.role)
        return services is None or (bool(services) and not self.platform_wide)


def describe_actor(actor: Actor) -> str:
    if not actor.grants:
        return f"this is the {actor.kind} {actor.name}"
    grants = (
        f"{role} for {'all services' if services is None else ', '.join(sorted(services))}"
        for role, services in actor.grants
    )
    return f"{actor.name} is {', and '.join(grants)}"


def require_authority(actor: Actor, authority: Authority) -> Actor:
    """Return `actor` if `authority` accepts it."""
    if authority.accepts(actor):
        return actor
    required = [f"a key of kind {' or '.join(authority.kinds)}"] if authority.kinds else []
    if authority.role:
        required.insert(0, f"the role {authority.role}{' for all services' if authority.platform_wide else ''}")
    raise Forbidden(f"This requires {', or '.join(required)}; {describe_actor(actor)}.")


def require_service_access(actor: Actor, role: AdminRole, service: str) -> None:
    """Require `role` for `service`, or that service's own connector."""
    if actor.has_role(role, service):
        return
    if actor.kind == "connector":
        raise Forbidden(f"This key is for the service {actor.name}, not {service}.")
    raise Forbidden(f"This requires the role {role} for the service {service}; {describe_actor(actor)}.")


def require_entry_access(actor: Actor, role: AdminRole, entry: Entry) -> None:
    """Require `role` for every service that `entry` uses, or the agent that made the call."""
    is_own_call = actor.kind == "agent" and actor.name == entry.call.agent
    if not (is_own_call or actor.has_role(role, *entry.services)):
        raise Forbidden(f"This requires the role {role} for every service of the call; {describe_actor(actor)}.")


def require_intent_access(actor: Actor, role: AdminRole, intent: Mapping[str, Any], catalog: Catalog) -> None:
    """Require `role` for every service that `intent` can reach, in order to send it in an agent's name."""
    if actor.has_role(role):
        return
    tool_id = intent.get("tool")
    is_single_tool = isinstance(tool_id, str) and not any(intent.get(name) for name in UNSCOPED_INTENT_FIELDS)
    versions = catalog.tool_versions.get(str(tool_id), []) if is_single_tool else []
    delegates = [
        delegate
        for version in versions
        for purpose in version.spec.purposes.values()
        for delegate in catalog.tool_versions.get(purpose.tool or "", ())
    ]
    reachable = [*versions, *delegates]
    if any(version.spec.plan for version in reachable) or not actor.has_role(
        role, *(version.service for version in reachable)
    ):
        raise Forbidden(
            f"Acting as an agent requires the role {role} for all services, or for the service of the one tool that "
            f"the intent names (not a plan); {describe_actor(actor)}."
        )


def qualify_call_id(actor: Actor, call_id: str) -> str:
    """Return the id under which `actor`, a team's administrator, sends `call_id` in an agent's name.

    Without the prefix, a team could use up an id that the agent will need for another service's write.
    """
    prefix = f"{actor.label}:"
    return prefix + call_id.removeprefix(prefix)
