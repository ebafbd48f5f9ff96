"""Determines which tools an agent can list or be routed to, and why the others are excluded."""

import bisect
import heapq
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import batched
from typing import Any

from reach.domain.catalog.items import Lesson, build_release_key
from reach.domain.catalog.state import Catalog, ToolVersion
from reach.domain.decision.calls import resolve_tool_version
from reach.domain.decision.verdict import DecisionContext, DecisionDefaults
from reach.domain.policy.evaluation import hides_tool, is_visible
from reach.domain.routing.types import Route, RoutingEntry, RoutingFeedback
from reach.protocol import limits
from reach.protocol.intent import FindQuery
from reach.protocol.result import ToolCard
from reach.protocol.structs import encode

SORT_BATCH_SIZE = 10_000


def build_routing_entries(catalog: Catalog) -> list[RoutingEntry]:
    return list(convert_tool_versions(catalog.iter_tool_versions(), list_published_releases(catalog), {}).values())


def list_published_releases(catalog: Catalog) -> set[str]:
    return {name for name, release in catalog.releases.items() if release.state == "published"}


def convert_tool_versions(
    tool_versions: Iterable[ToolVersion], published_releases: set[str], previous: Mapping[ToolVersion, RoutingEntry]
) -> dict[ToolVersion, RoutingEntry]:
    """Return the routing entry of each of `tool_versions`, reusing those of `previous` that are still correct."""
    entries = {}
    for version in tool_versions:
        entry, is_live = previous.get(version), version.release_name in published_releases
        entries[version] = entry if entry and entry.live == is_live else _build_routing_entry(version, is_live)
    return entries


def _build_routing_entry(tool_version: ToolVersion, is_live: bool) -> RoutingEntry:
    spec = tool_version.spec
    return RoutingEntry(
        key=tool_version.key,
        tool_id=spec.tool_id,
        name=spec.name,
        description=spec.description,
        examples=tuple(spec.examples),
        parameters=spec.parameters,
        exclude_keywords=tuple(spec.exclude_keywords),
        live=is_live,
        writes=spec.effect == "write",
        deletes="deletes" in spec.dangers,
        method=spec.method or "",
        path=spec.path or "",
        group=spec.group,
    )


def build_routing_feedback(catalog: Catalog) -> list[RoutingFeedback]:
    return convert_lessons(catalog.lessons.values())


def convert_lessons(lessons: Iterable[Lesson]) -> list[RoutingFeedback]:
    return [
        RoutingFeedback(
            lesson.id, lesson.agent, lesson.text, lesson.tool_id, lesson.useful, lesson.weight, lesson.trusted
        )
        for lesson in lessons
    ]


def get_visible_keys(context: DecisionContext, catalog: Catalog, defaults: DecisionDefaults) -> frozenset[str]:
    """Return the routing index key of one version of each tool that `context.agent` may use."""
    return catalog.get_visible_keys(
        context.agent,
        context.version,
        debug=context.debug,
        default_allow=defaults.default_allow,
        identity=context.identity,
    )


def get_callable_version(
    tool_id: str, context: DecisionContext, catalog: Catalog, defaults: DecisionDefaults
) -> ToolVersion | None:
    """Return the version of `tool_id` that a call in `context` would run, or None if it would be rejected."""
    verdict = resolve_tool_version(tool_id, context, catalog, defaults)
    return None if verdict.rejection else verdict.tool_version


def truncate_cards(cards: Iterable[ToolCard]) -> list[ToolCard]:
    """Return the longest prefix of `cards` that fits in an inline payload."""
    included_cards, size = [], 0
    for card in cards:
        size += len(encode(card))
        if size > limits.INLINE_PAYLOAD_BYTES:
            break
        included_cards.append(card)
    return included_cards


def build_candidate_cards(
    route: Route, context: DecisionContext, catalog: Catalog, defaults: DecisionDefaults
) -> list[ToolCard]:
    return truncate_cards(
        tool_version.spec.build_card(round(candidate.score, 4))
        for candidate in route.candidates
        if (tool_version := get_callable_version(candidate.tool_id, context, catalog, defaults))
    )


@lru_cache(maxsize=8)  # Each page of a list needs the same order.
def _sort_tool_ids(keys: frozenset[str]) -> list[str]:
    tool_ids = (key.rpartition("@")[0] for key in keys)
    # One sort of a large catalog would hold the GIL for too long.
    return list(heapq.merge(*map(sorted, batched(tool_ids, SORT_BATCH_SIZE, strict=False))))


def find_tools(
    find: FindQuery, context: DecisionContext, catalog: Catalog, defaults: DecisionDefaults, route: Route | None
) -> dict[str, Any]:
    """Return the candidates of `route`; without one, the tool that `find` names or a page of all visible tools."""
    if route:
        return {"tools": build_candidate_cards(route, context, catalog, defaults)}
    if find.tool:
        tool_version = get_callable_version(find.tool, context, catalog, defaults)
        return {"tools": [tool_version.spec.build_card()] if tool_version else []}
    tool_ids = _sort_tool_ids(get_visible_keys(context, catalog, defaults))
    remaining_tool_ids = tool_ids[bisect.bisect_right(tool_ids, find.after or "") :]
    tool_versions = (
        get_callable_version(tool_id, context, catalog, defaults) for tool_id in remaining_tool_ids[: find.limit]
    )
    cards = truncate_cards(tool_version.spec.build_card() for tool_version in tool_versions if tool_version)
    return {"tools": cards, "after": cards[-1].tool if cards and cards[-1].tool != remaining_tool_ids[-1] else None}


def get_exclusion_reason(
    key: str, context: DecisionContext, catalog: Catalog, defaults: DecisionDefaults
) -> str | None:
    """Return why the routing entry `key` is not visible in `context`, or None if it is visible."""
    versions = catalog.tool_versions.get(key.rpartition("@")[0], ())
    tool_version = next((version for version in versions if version.key == key), None)
    if tool_version is None or key in get_visible_keys(context, catalog, defaults):
        return None
    release = catalog.releases[tool_version.release_name]
    if release.state != "published" and not (context.debug and release.state == "draft"):
        return release.state
    if tool_version.spec.tool_id in catalog.disabled:
        return "disabled"
    rules = catalog.find_rules(context.agent, tool_version.spec)
    if deny_rule := next(
        (rule for rule in rules if rule.effect != "allow" and hides_tool(rule, context.identity)), None
    ):
        return f"denied by the rule {deny_rule.text}"
    if not is_visible(rules, defaults.default_allow, context.identity):
        return f"outside the agent's groups (no rule allows {tool_version.spec.effect} on {tool_version.spec.group})"
    if not release.degraded:
        return "wrong version"
    healthy_catalog = catalog.copy()
    healthy_release = release.model_copy(update={"degraded": False})
    healthy_catalog.apply_changes({build_release_key(release): healthy_release}, catalog.revision)
    return "unhealthy" if key in get_visible_keys(context, healthy_catalog, defaults) else "wrong version"
