"""Endpoints for the use of budgets in their current periods. `reach apply` and `PUT /v1/policy` define them."""

import time
from collections import defaultdict
from typing import Annotated, Any

from fastapi import APIRouter, Query

from reach.domain.access.actor import Actor
from reach.domain.access.scope import resolve_scope
from reach.domain.budgets.amounts import format_amount
from reach.domain.budgets.budget import Budget
from reach.domain.budgets.costs import build_counter_key, reads_sensitive_field
from reach.domain.budgets.periods import find_period
from reach.domain.budgets.usage import compute_remaining, format_period_end
from reach.domain.catalog.state import Catalog
from reach.domain.configuration.budgets import list_matching_tools
from reach.protocol import json_codec, limits
from reach.protocol.errors import InvalidInput, NotFound
from reach.protocol.tool import MASK
from reach.services.hub.auth import Viewer
from reach.services.hub.request_bodies import BoundedRoute
from reach.services.hub.state import Hub, HubState
from reach.storage.ledger import budget_counters

router = APIRouter(prefix="/v1/budgets", tags=["budgets"], route_class=BoundedRoute)
Limit = Annotated[int, Query(ge=1, le=10_000, description="How many counters of a budget to return, most used first.")]
PerValue = Annotated[
    str | None,
    Query(max_length=limits.TEXT_CHARS, description="Return only this value's counter. Write a list as JSON."),
]


async def list_visible_budgets(hub: HubState, viewer: Actor) -> list[Budget]:
    """Return the budgets in order of name. A team sees those that count only its own services' tools."""
    await hub.follower.catch_up()
    catalog = hub.catalog
    budgets = [budget for _, budget in sorted(catalog.get_policy_items(Budget).items())]
    if (scope := resolve_scope(viewer, catalog)) is None:
        return budgets
    return [
        budget
        for budget in budgets
        if (services := {version.service for version in list_matching_tools(budget, catalog)})
        and services <= scope.services
    ]


async def find_visible_budget(hub: HubState, viewer: Actor, name: str) -> Budget:
    for budget in await list_visible_budgets(hub, viewer):
        if budget.name == name:
            return budget
    raise NotFound("There is no such budget; see `reach budgets`.")


def _is_per_sensitive(budget: Budget, catalog: Catalog) -> bool:
    """Return True if `budget.per` reads a field that is sensitive now, even if it was not when it was charged."""
    if not reads_sensitive_field(budget.per, catalog.get_sensitive_names()):
        return False
    names = {name for version in list_matching_tools(budget, catalog) for name in version.spec.sensitive}
    return reads_sensitive_field(budget.per, names)


def _describe_budget(budget: Budget, rows: list[dict[str, Any]], catalog: Catalog, now: float) -> dict[str, Any]:
    is_masked, period = _is_per_sensitive(budget, catalog), find_period(budget.period, budget.time_zone, now)
    counters = [
        {
            "per": budget.per and (MASK if is_masked else row["label"] or MASK),
            "used": format_amount(row["used"]),
            "remaining": format_amount(compute_remaining(budget, row["used"])),
        }
        for row in rows
    ]
    return budget.model_dump(exclude={"counter_name"}) | {
        "limit": format_amount(budget.limit),
        "starts_at": format_period_end(period.start),
        "resets_at": format_period_end(period.end),
        "counter_count": rows[0].get("counter_count", 1) if rows else 0,
        "counters": counters,
    }


async def describe_budgets(hub: HubState, budgets: list[Budget], limit: int) -> list[dict[str, Any]]:
    """Return each of `budgets` with its `limit` most used counters."""
    now, rows_by_counter_id = time.time(), defaultdict(list)
    for row in await budget_counters.fetch_counters(hub.database, budgets, now, limit):
        rows_by_counter_id[row["counter_id"]].append(row)
    return [_describe_budget(budget, rows_by_counter_id[budget.counter_id], hub.catalog, now) for budget in budgets]


async def describe_counter(hub: HubState, budget: Budget, per: str) -> dict[str, Any]:
    """Return `budget` with only the counter of the value `per`. Raise InvalidInput if that cannot be looked up."""
    if budget.per is None:
        raise InvalidInput(f"The budget {budget.name} has no `per`, so it has only one counter.")
    if _is_per_sensitive(budget, hub.catalog):
        raise InvalidInput(f"{budget.per} is sensitive, so a counter cannot be looked up by its value.")
    now = time.time()
    try:
        value = json_codec.decode(per) if per.startswith(("[", "{")) else per
        key = build_counter_key(budget, value, find_period(budget.period, budget.time_zone, now).end)
    except ValueError as error:
        raise InvalidInput(f"per is not valid: {error}.") from None
    return _describe_budget(budget, await budget_counters.fetch_counter(hub.database, key), hub.catalog, now)


@router.get("")
async def list_budgets(hub: Hub, viewer: Viewer, limit: Limit = 5) -> list[dict[str, Any]]:
    """List the budgets, each with its most used counters. Amounts are decimal strings."""
    return await describe_budgets(hub, await list_visible_budgets(hub, viewer), limit)


@router.get("/{name}")
async def get_budget(hub: Hub, viewer: Viewer, name: str, per: PerValue = None, limit: Limit = 100) -> dict[str, Any]:
    """Return one budget with its counters. A value of `per` that has no counter has used nothing."""
    budget = await find_visible_budget(hub, viewer, name)
    return (
        (await describe_budgets(hub, [budget], limit))[0] if per is None else await describe_counter(hub, budget, per)
    )
