"""Finds rules that name no existing agent or tool. A misspelt deny, approval or rate would restrict nothing."""

import bisect
import difflib
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from reach.domain.catalog.state import Catalog
from reach.domain.policy.evaluation import matches_agent, matches_tool
from reach.domain.policy.rule import Rule, matches_patterns
from reach.protocol.errors import InvalidInput
from reach.protocol.tool import ToolSpec

MAX_LISTED_MISMATCHES = 10
NOUNS_BY_FIELD = {"role": "role of an agent", "agent": "agent", "resource": "group", "tool": "tool"}


class RuleMatcher:
    """An index of one catalog revision. Drafts count as tools, so that a rule can precede publication."""

    def __init__(self, catalog: Catalog) -> None:
        self._agent_roles = {name: agent.roles for (kind, name), agent in catalog.principals.items() if kind == "agent"}
        self._specs: dict[str, dict[str, list[ToolSpec]]] = {"tool": {}, "resource": {}}
        for tool_versions in catalog.tool_versions.values():
            for tool_version in tool_versions:
                self._specs["tool"].setdefault(tool_version.spec.tool_id, []).append(tool_version.spec)
                for group in {tool_version.spec.group, tool_version.spec.parent_group}:
                    self._specs["resource"].setdefault(group, []).append(tool_version.spec)
        self._names = {
            "role": sorted({role for roles in self._agent_roles.values() for role in roles}),
            "agent": sorted(self._agent_roles),
            **{key: sorted(specs) for key, specs in self._specs.items()},
        }

    def find_mismatch(self, rule: Rule) -> str | None:
        """Return why `rule`, or one pattern in it, matches nothing; None if every part matches."""
        for key, noun in NOUNS_BY_FIELD.items():
            for pattern in getattr(rule, key) or ():
                if pattern != "*" and not any(self._iter_matching_names(key, pattern)):
                    nearest = _find_nearest_name(pattern, self._names[key])
                    return f"{key}:{pattern} matches no {noun}" + (f" (the nearest is {nearest})" if nearest else "")
        if rule.agent and rule.role and self._agent_roles:
            agents = self._agent_roles.items()
            if not any(matches_agent(rule, name, roles) for name, roles in agents):
                return f"no agent matches both agent:{','.join(rule.agent)} and role:{','.join(rule.role)}"
        key = "tool" if rule.tool else "resource"
        patterns: list[str] = getattr(rule, key)
        if "*" in patterns and not (rule.tool and rule.resource):
            return None  # It is meant for whatever is registered later.
        names = (name for pattern in patterns for name in self._iter_matching_names(key, pattern))
        if not any(_can_apply(rule, spec) for name in names for spec in self._specs[key][name]):
            fields = ", ".join(
                field for field in ("resource", "tool", "action", "danger", "purpose") if getattr(rule, field)
            )
            return f"no tool matches all of its {fields}"
        return None

    def _iter_matching_names(self, key: str, pattern: str) -> Iterator[str]:
        names, prefix = self._names[key], re.split(r"[*?\[]", pattern)[0]
        for index in range(bisect.bisect_left(names, prefix), len(names)):
            if not names[index].startswith(prefix):
                return
            if fnmatchcase(names[index], pattern):
                yield names[index]


def _can_apply(rule: Rule, spec: ToolSpec) -> bool:
    """Return whether `rule` can match a call to `spec`. A tool that declares purposes accepts no others."""
    return matches_tool(rule, spec) and (not spec.purposes or matches_patterns(rule.purpose, *spec.purposes))


def _find_nearest_name(pattern: str, names: list[str]) -> str:
    """Return the closest of `names` for each part of `pattern`, which may have a wrong separator, as `a，b` does."""
    by_lowercase = {name.lower(): name for name in names}
    parts = re.findall(r"[\w.*/-]+", pattern.lower())[:MAX_LISTED_MISMATCHES]
    nearest = (match for part in parts for match in difflib.get_close_matches(part, by_lowercase, 1, cutoff=0))
    return ",".join(by_lowercase[match] for match in nearest)


def check_restrictions_match(rules: Iterable[Rule], catalog: Catalog) -> None:
    """Raise InvalidInput if a rule that denies, requires approval or sets a rate matches nothing in `catalog`."""
    restricting_rules = [rule for rule in rules if rule.is_restriction]
    if not restricting_rules:
        return
    matcher, mismatches = RuleMatcher(catalog), []
    for rule in restricting_rules:
        if mismatch := matcher.find_mismatch(rule):
            mismatches.append(f"In {rule.text!r}, {mismatch}.")
            if len(mismatches) == MAX_LISTED_MISMATCHES:
                break
    if mismatches:
        raise InvalidInput(
            f"{' '.join(mismatches)} Such a rule restricts nothing. Correct it, or, if it names something that will be "
            "added later, pass --allow-unmatched (allow_unmatched=true in the API).",
            code="unmatched_rule",
        )
