"""Endpoints for policy rules."""

import asyncio
import time
from itertools import chain, islice
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request

from reach.domain.access.actor import Actor
from reach.domain.access.authority import Authority, require_authority
from reach.domain.budgets.budget import Budget
from reach.domain.catalog.items import CatalogChanges, build_rule_key
from reach.domain.catalog.rule_matching import RuleMatcher, check_restrictions_match
from reach.domain.catalog.state import Catalog
from reach.domain.configuration.budgets import find_budget_mismatches
from reach.domain.configuration.policy_file import build_item_changes, parse_policy
from reach.domain.policy.rule import Rule, parse_rule
from reach.protocol import limits
from reach.protocol.errors import NotFound
from reach.protocol.intent import StrictModel
from reach.services.hub.auth import Admin, PlatformViewer
from reach.services.hub.request_bodies import BoundedRoute, read_body
from reach.services.hub.state import Hub, HubState

router = APIRouter(tags=["policy"], route_class=BoundedRoute)
AllowUnmatched = Annotated[bool, Query(description="Accept a deny, approval or rate rule that matches nothing yet.")]


class RuleInput(StrictModel):
    rule: str | dict[str, Any]


def _describe_rule(rule: Rule) -> dict[str, str]:
    return {"id": rule.id, "rule": rule.text}


def _get_unreadable_rules(hub: HubState) -> dict[str, str]:
    """Return a placeholder text for each stored rule that this hub cannot parse, by rule id."""
    return {
        key.removeprefix("rule/"): f"(unreadable: {reason})"
        for key, reason in hub.follower.unreadable_records.items()
        if key.startswith("rule/")
    }


async def add_rules(hub: HubState, actor: Actor, rules: list[Rule], *, allow_unmatched: bool) -> None:
    def propose_changes(catalog: Catalog) -> CatalogChanges:
        added = [rule for rule in rules if rule.id not in catalog.rules]
        if not allow_unmatched:
            check_restrictions_match(added, catalog)
        return {build_rule_key(rule): rule for rule in added}

    await hub.store.commit_changes(actor, "policy.add", ", ".join(rule.id for rule in rules), propose_changes)


@router.get("/v1/policy")
async def list_rules(hub: Hub, _: PlatformViewer) -> list[dict[str, str]]:
    unreadable = [{"id": rule_id, "rule": text} for rule_id, text in _get_unreadable_rules(hub).items()]
    return unreadable + [
        _describe_rule(rule) for rule in sorted(hub.catalog.rules.values(), key=lambda rule: rule.text)
    ]


@router.get("/v1/policy/unmatched")
async def list_unmatched_rules(
    hub: Hub, _: PlatformViewer, limit: Annotated[int, Query(ge=1)] = 50
) -> list[dict[str, Any]]:
    """List the budgets and rules that match no agent or no tool, restrictions first. A budget's `id` is its name."""
    await hub.follower.catch_up()
    catalog = hub.catalog.copy()

    def find_unmatched_rules() -> list[dict[str, Any]]:
        matcher = RuleMatcher(catalog)
        rows = (
            {**_describe_rule(rule), "restricts": rule.is_restriction, "reason": mismatch}
            for rule in sorted(catalog.rules.values(), key=lambda rule: (not rule.is_restriction, rule.text))
            if (mismatch := matcher.find_mismatch(rule))
        )
        budgets = list(catalog.get_policy_items(Budget).values())
        budget_rows = (
            {"id": name, "rule": f"budget:{name}", "restricts": True, "reason": mismatch}
            for name, mismatch in find_budget_mismatches(catalog, budgets)
        )
        return list(islice(chain(budget_rows, rows), min(limit, len(catalog.rules) + len(budgets))))

    return await asyncio.to_thread(find_unmatched_rules)


@router.post("/v1/policy")
async def add_rule(
    hub: Hub, admin: Admin, rule_input: RuleInput, allow_unmatched: AllowUnmatched = False
) -> dict[str, str]:
    rule = parse_rule(rule_input.rule)
    await add_rules(hub, admin, [rule], allow_unmatched=allow_unmatched)
    return _describe_rule(rule)


@router.post("/v1/policy/remove")
async def remove_rule(hub: Hub, admin: Admin, rule_input: RuleInput) -> dict[str, str]:
    """Remove a rule, given its id or its text."""
    is_id = isinstance(rule_input.rule, str) and ":" not in rule_input.rule
    rule_id = str(rule_input.rule) if is_id else parse_rule(rule_input.rule).id
    removed = {"id": rule_id}

    def propose_changes(catalog: Catalog) -> CatalogChanges:
        text = catalog.rules[rule_id].text if rule_id in catalog.rules else _get_unreadable_rules(hub).get(rule_id)
        if text is None:
            raise NotFound("There is no such rule; see `reach policy list`.")
        removed["rule"] = text
        return {f"rule/{rule_id}": None}

    await hub.store.commit_changes(admin, "policy.remove", rule_id, propose_changes)
    return removed


@router.put("/v1/policy")
async def apply_policy(
    request: Request,
    hub: Hub,
    admin: PlatformViewer,
    dry_run: bool = False,
    source: str = "the policy",
    allow_unmatched: AllowUnmatched = False,
) -> dict[str, Any]:
    """Replace each section that the policy file in the body has, in one change, and return the difference.

    `added`, `removed` and `kept` describe the rules, and `diff` the other sections. A viewer may only make a dry run.
    """
    if not dry_run:
        require_authority(admin, Authority("admin", platform_wide=True))
    policy = await asyncio.to_thread(parse_policy, await read_body(request, limits.MANIFEST_BYTES), source)
    difference: dict[str, Any] = {"applied": not dry_run}

    def propose_changes(catalog: Catalog) -> CatalogChanges:
        expected_rules = catalog.rules if policy.rules is None else {rule.id: rule for rule in policy.rules}
        added = [rule for rule in expected_rules.values() if rule.id not in catalog.rules]
        if not allow_unmatched:
            check_restrictions_match(added, catalog)
        stored = {rule.id: rule.text for rule in catalog.rules.values()}
        stored |= {} if policy.rules is None else _get_unreadable_rules(hub)
        removed = {rule_id: text for rule_id, text in stored.items() if rule_id not in expected_rules}
        changes, item_diff = build_item_changes(
            catalog,
            policy,
            now=time.time(),
            allow_unmatched=allow_unmatched,
            unreadable_keys=list(hub.follower.unreadable_records),
        )
        difference.update(
            added=[rule.text for rule in added],
            removed=list(removed.values()),
            kept=len(expected_rules) - len(added),
            diff=item_diff,
        )
        changes |= {f"rule/{rule_id}": None for rule_id in removed}
        return {} if dry_run else changes | {build_rule_key(rule): rule for rule in added}

    await hub.store.commit_changes(admin, "policy.apply", source, propose_changes)
    return difference
