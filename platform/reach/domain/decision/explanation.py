"""Builds the response to an intent with `explain`, which reports the decision without executing it."""

from typing import Any

from reach.domain.budgets.amounts import format_amount
from reach.domain.budgets.costs import Cost, reads_sensitive_field
from reach.domain.catalog.state import Catalog
from reach.domain.decision.verdict import DecisionContext, DecisionDefaults, Verdict
from reach.domain.decision.visibility import get_exclusion_reason
from reach.domain.routing.types import BELOW_THRESHOLD, Route
from reach.protocol.structs import to_json_data
from reach.protocol.tool import MASK


def _describe_cost(cost: Cost, catalog: Catalog) -> dict[str, Any]:
    """Masking finds copies of a sensitive value in a recorded result, but not the values that are computed from it."""
    budget, names = cost.budget, catalog.get_sensitive_names()
    return {
        "name": budget.name,
        "amount": MASK if reads_sensitive_field(budget.amount, names) else format_amount(cost.amount),
        "per": MASK if reads_sensitive_field(budget.per, names) else cost.per,
        "limit": format_amount(budget.limit),
        "period": budget.period,
        "on_exceed": budget.on_exceed,
    }


def build_explanation(verdict: Verdict, catalog: Catalog, *, for_admin: bool) -> dict[str, Any]:
    """Describe `verdict`. Only `for_admin` does it include skipped rules, and the version of a denied tool."""
    status = "awaiting_approval" if verdict.approval else "allowed"
    tool_version = verdict.tool_version
    explanation = {
        "verdict": verdict.rejection.status if verdict.rejection else status,
        "tool": tool_version and tool_version.spec.tool_id,
        "version": tool_version and tool_version.spec.version,
        "params": verdict.target and verdict.target.params,
        "error": verdict.rejection and verdict.rejection.error,
        "approval": to_json_data(verdict.approval) if verdict.approval and not verdict.rejection else None,
        "rates": [rule.rate for rule in verdict.rate_rules],
        "budgets": [_describe_cost(cost, catalog) for cost in verdict.costs],
        "decision": to_json_data(verdict.decision),
    }
    if verdict.rejection and verdict.rejection.status == "denied" and not for_admin:
        explanation["version"] = None
    if for_admin:
        rules = catalog.rules
        explanation["passed_over"] = {rules[rule_id].text: reason for rule_id, reason in verdict.skipped_rules.items()}
    return explanation


def collect_exclusion_reasons(
    route: Route, unfiltered: Route | None, context: DecisionContext, catalog: Catalog, defaults: DecisionDefaults
) -> dict[str, str]:
    """Return why each nearby tool version is not a candidate.

    `unfiltered` is the route over all tools. Pass it only for an administrator: it discloses tools that policy hides.
    """
    reasons = dict(route.exclusion_reasons)
    if unfiltered is None:
        return reasons
    nearby_keys = [candidate.key for candidate in (*route.candidates, *unfiltered.candidates)]
    nearby_keys += [key for key, reason in unfiltered.exclusion_reasons.items() if reason != BELOW_THRESHOLD]
    # A route contains one version of each tool, and the other versions have their own reasons.
    for tool_id in dict.fromkeys(key.rpartition("@")[0] for key in nearby_keys):
        for tool_version in catalog.tool_versions.get(tool_id, ()):
            if reason := get_exclusion_reason(tool_version.key, context, catalog, defaults):
                reasons[tool_version.key] = reason
    return reasons
