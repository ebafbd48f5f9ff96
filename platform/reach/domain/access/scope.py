"""The part of the ledger and the history that a team sees."""

from typing import Any, NamedTuple

from reach.domain.access.actor import Actor
from reach.domain.catalog.items import AdminRole
from reach.domain.catalog.state import Catalog

# What a plan's trace shows to a team that owns only some of its steps.
SHARED_PLAN_FIELDS = (
    "at",
    "reach_id",
    "id",
    "agent",
    "session",
    "kind",
    "status",
    "attempt",
    "duration_ms",
    "trace_id",
)


class ServiceScope(NamedTuple):
    """Queries take None in place of a scope to select everything."""

    services: frozenset[str]
    tool_ids: frozenset[str]  # The history is keyed by tool.


def resolve_scope(actor: Actor, catalog: Catalog, role: AdminRole = "viewer") -> ServiceScope | None:
    """Return the scope in which `actor` has `role`. It is None for an agent, whose queries filter by agent instead."""
    services = actor.get_services(role)
    if services is None or actor.kind == "agent":
        return None
    tool_ids = (tool_id for tool_id, service in catalog.get_tool_owners().items() if service in services)
    return ServiceScope(services, frozenset(tool_ids))


def restrict_trace(trace: dict[str, Any], scope: ServiceScope) -> dict[str, Any] | None:
    """Return the part of `trace` that is in `scope`, or None if there is none.

    A plan that also uses other services keeps only its steps in `scope`, and loses its intent and its result.
    """
    planned_steps = (trace["plan"] or {}).get("steps") or (trace["intent"] or {}).get("steps") or []
    # Masking can replace a step with text. Its tool is then unknown, and counts as another service's.
    tool_ids = {step.get("tool") if isinstance(step, dict) else None for step in (*planned_steps, *trace["steps"])}
    tool_ids |= {trace["tool"]} - {None}
    if tool_ids and tool_ids <= scope.tool_ids:
        if candidates := (trace["decision"] or {}).get("candidates"):
            own = [candidate for candidate in candidates if candidate["tool_id"] in scope.tool_ids]
            return trace | {"decision": trace["decision"] | {"candidates": own}}
        return trace
    own_steps = [step for step in trace["steps"] if step["tool"] in scope.tool_ids]
    is_own_tool = trace["tool"] in scope.tool_ids
    if not (own_steps or is_own_tool):
        return None
    shown_fields = (*SHARED_PLAN_FIELDS, *(("tool", "version") if is_own_tool else ()))
    summary = {name: value if name in shown_fields else None for name, value in trace.items()}
    return summary | {"attempts": [], "timeline": [], "steps": own_steps}
