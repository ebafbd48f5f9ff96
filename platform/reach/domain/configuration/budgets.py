"""Checks budgets against the catalog, and keeps the use of a renamed one."""

import re
from collections.abc import Iterator, Mapping

from reach.domain.budgets.budget import Budget
from reach.domain.catalog.rule_matching import RuleMatcher
from reach.domain.catalog.state import Catalog, ToolVersion
from reach.domain.policy.rule import Rule, matches_patterns

PARAMETER_REFERENCE = re.compile(r"(?<![\w.])params\.(\w+)\b(?!\s*\()")


def list_matching_tools(budget: Budget, catalog: Catalog) -> list[ToolVersion]:
    """Return the versions of the tools whose calls `budget` counts. Reads and named plans have no claim to count."""
    return [
        version
        for tool_id, versions in catalog.tool_versions.items()
        if matches_patterns(budget.tool, tool_id)
        for version in versions
        if version.spec.effect == "write" and not version.spec.plan
    ]


def find_budget_mismatches(catalog: Catalog, budgets: list[Budget]) -> Iterator[tuple[str, str]]:
    """Yield the name of each budget that would count nothing or refuse every call of a tool, and the reason."""
    matcher = RuleMatcher(catalog)
    for budget in budgets:
        scope = Rule.model_validate(
            {"agent": "*"} | budget.model_dump(include={"tool", "agent", "role"}, exclude_none=True)
        )
        if mismatch := matcher.find_mismatch(scope) or _find_tool_mismatch(
            budget, list_matching_tools(budget, catalog)
        ):
            yield budget.name, f"in {budget.name}, {mismatch}"


def _find_tool_mismatch(budget: Budget, versions: list[ToolVersion]) -> str | None:
    for pattern in budget.tool:
        if pattern != "*" and not any(matches_patterns([pattern], version.spec.tool_id) for version in versions):
            return f"tool:{pattern} matches only reads or plans, and a budget counts writes (a plan's, by their tools)"
    for field in ("amount", "per", "when"):
        source = getattr(budget, field) or ""
        for name in PARAMETER_REFERENCE.findall(source):
            lacking = [version for version in versions if name not in version.spec.parameters.get("properties", ())]
            may_be_optional = budget.when is not None or "has(" in source
            if lacking and not (may_be_optional and len(lacking) < len(versions)):
                return f"{field} reads params.{name}, which is not a parameter of {lacking[0].key}"
    return None


def assign_counter_names(previous: Mapping[str, Budget], current: Mapping[str, Budget], revision: int) -> list[Budget]:
    """Return the budgets of `current` whose `counter_name` must change.

    A new budget takes over the use of one that the same change removes, if both sum the same thing for the same tools.
    """
    removed = [budget for name, budget in previous.items() if name not in current]
    counter_names = {name: previous[name].counter_name or name for name in current if name in previous}
    for name, budget in current.items():
        predecessor = next((other for other in removed if _has_same_sum(budget, other)), None)
        if name not in previous and predecessor:
            removed.remove(predecessor)
            counter_names[name] = predecessor.counter_name or predecessor.name
    for name in current.keys() - counter_names.keys():
        counter_names[name] = f"{name}@{revision}" if name in counter_names.values() else name
    return [
        budget.replace_counter_name(counter_names[name])
        for name, budget in current.items()
        if counter_names[name] != (budget.counter_name or name)
    ]


def _has_same_sum(budget: Budget, other: Budget) -> bool:
    return budget.sum_definition == other.sum_definition and not set(budget.tool).isdisjoint(other.tool)
