"""The in-memory catalog, with the indexes that keep a decision within microseconds."""

import copy
import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, Self

from cachetools import LRUCache
from semantic_version import NpmSpec, Version

from reach.domain.automation.definitions import Pause
from reach.domain.budgets.budget import Budget
from reach.domain.catalog.items import (
    POLICY_ITEM_TYPES,
    CatalogItem,
    DisabledTool,
    GroupMapping,
    Lesson,
    Principal,
    Release,
    RemovedPrincipal,
    RetiredTool,
    SharedSetting,
)
from reach.domain.policy.evaluation import (
    Permission,
    PolicyContext,
    evaluate_rules,
    is_visible,
    matches_agent,
    matches_tool,
    matches_user,
)
from reach.domain.policy.item import PolicyItem
from reach.domain.policy.rule import Rule, matches_patterns
from reach.protocol.identity import Identity
from reach.protocol.tool import ToolSpec, compile_schema

parse_version = lru_cache(maxsize=4096)(Version)


@lru_cache(maxsize=1024)
def parse_version_range(text: str) -> Any:
    """Parse an npm-style version range. Raise ValueError if `text` is not one."""
    try:
        return NpmSpec(" ".join(text.replace(",", " ").replace("==", "=").split()))
    except AttributeError:  # NpmSpec does not check the ends of a hyphen range, such as `a - b`.
        raise ValueError(f"{text!r} is not a version range") from None


class ToolVersion:
    """One tool in one release."""

    def __init__(self, release_name: str, spec: ToolSpec) -> None:
        self.release_name = release_name
        self.service, _, self.service_version = release_name.partition("@")
        self.spec = spec
        self.key = f"{spec.tool_id}@{self.service_version}"

    @cached_property
    def validator(self) -> Any:
        return compile_schema(self.spec.parameters)

    @property
    def sort_key(self) -> tuple[Any, Any]:
        return parse_version(self.spec.version), parse_version(self.service_version)


MAX_KEY_SETS = 1024


@dataclass(slots=True)
class _Caches:
    """The results of Catalog's memoized methods, each keyed by the method's arguments."""

    releases: dict[str, list[Release]] | None = None
    sensitive_names: frozenset[str] | None = None
    tool_owners: dict[str, str] | None = None
    rule_indexes: dict[str, tuple[dict[str, list[Rule]], set[int]]] = field(default_factory=dict)
    rules: dict[tuple[str, ToolVersion], list[Rule]] = field(default_factory=dict)
    permissions: dict[tuple[str, ToolVersion, bool, bool], Permission | None] = field(default_factory=dict)
    budgets: dict[tuple[str, str, str | None], list[Budget]] = field(default_factory=dict)
    group_rules: list[Rule] | None = None
    # Bounded, because users can be in any combination of groups.
    visible_keys: LRUCache[tuple[Any, ...], frozenset[str]] = field(default_factory=lambda: LRUCache(MAX_KEY_SETS))
    interned_key_sets: LRUCache[frozenset[str], frozenset[str]] = field(default_factory=lambda: LRUCache(MAX_KEY_SETS))


class Catalog:
    """Modify it only through `apply_changes`, which invalidates the results of the memoized methods."""

    def __init__(self) -> None:
        self.revision = 0
        self.tools_revision = 0  # The revision of the last change to a tool or release.
        self.lessons_revision = 0
        self.access_revision = 0  # The revision of the last change to anything but a lesson.
        self.principals: dict[tuple[str, str], Principal] = {}
        self.removed_principals: dict[tuple[str, str], RemovedPrincipal] = {}
        self.group_mappings: dict[str, GroupMapping] = {}
        self.releases: dict[str, Release] = {}
        self.tools: dict[str, dict[str, ToolVersion]] = {}  # release name -> tool id -> version
        self.tool_versions: dict[str, list[ToolVersion]] = {}  # tool id -> newest first
        self.retired_tools: dict[str, RetiredTool] = {}
        self.rules: dict[str, Rule] = {}
        self.disabled: dict[str, DisabledTool] = {}
        self.lessons: dict[str, Lesson] = {}
        self.settings: dict[str, SharedSetting] = {}
        self.pauses: dict[str, Pause] = {}  # By KIND/NAME.
        self._policy_items: dict[type[PolicyItem], dict[str, Any]] = {model: {} for model in POLICY_ITEM_TYPES.values()}
        self._caches = _Caches()

    def copy(self) -> Self:
        """Return a copy to which changes can be applied without affecting this catalog."""
        other = copy.copy(self)
        other.__dict__.update({name: dict(value) for name, value in vars(self).items() if isinstance(value, dict)})
        other.tools = {name: dict(tool_versions) for name, tool_versions in self.tools.items()}
        other._policy_items = {model: dict(items) for model, items in self._policy_items.items()}  # noqa: SLF001
        other._caches = _Caches()  # noqa: SLF001
        return other

    def take_snapshot(self, previous: Self | None) -> Self:
        """Return a copy for another thread. It takes over the memoized results of `previous` if they still hold."""
        snapshot = self.copy()
        if previous and previous.access_revision == self.access_revision:
            snapshot._caches = previous._caches  # noqa: SLF001
        return snapshot

    def apply_changes(self, changes: Mapping[str, CatalogItem | None], revision: int) -> None:
        """Store each item of `changes` under its key, or delete the key if the item is None."""
        self.revision = revision
        if not all(key.startswith("lesson/") for key in changes):
            self._caches, self.access_revision = _Caches(), revision
        tables: dict[str, dict[Any, Any]] = {
            "principal": self.principals,
            "removed": self.removed_principals,
            "group": self.group_mappings,
            "release": self.releases,
            "retired": self.retired_tools,
            "rule": self.rules,
            "disabled": self.disabled,
            "lesson": self.lessons,
            "setting": self.settings,
            "paused": self.pauses,
            **{kind: self._policy_items[model] for kind, model in POLICY_ITEM_TYPES.items()},
        }
        for key, item in changes.items():
            kind, _, name = key.partition("/")
            if kind == "lesson":
                self.lessons_revision = revision
            elif kind in ("tool", "release"):
                self.tools_revision = revision
            table_key = tuple(name.split("/")) if kind in ("principal", "removed") else name
            if kind == "tool":
                self._put_tool(name, item)
            elif item is None:
                tables[kind].pop(table_key, None)
            else:
                tables[kind][table_key] = item

    def _put_tool(self, name: str, spec: CatalogItem | None) -> None:
        release_name, _, tool_id = name.partition("/")
        versions = [version for version in self.tool_versions.pop(tool_id, ()) if version.release_name != release_name]
        release_tools = self.tools.setdefault(release_name, {})
        release_tools.pop(tool_id, None)
        if isinstance(spec, ToolSpec):
            release_tools[tool_id] = ToolVersion(release_name, spec)
            versions.append(release_tools[tool_id])
        if len(versions) > 1:
            versions.sort(key=lambda version: version.sort_key, reverse=True)
        if versions:
            self.tool_versions[tool_id] = versions

    def get_policy_items[T: PolicyItem](self, model: type[T]) -> Mapping[str, T]:
        """Return the items of type `model`, by name."""
        return self._policy_items[model]

    def iter_tool_versions(self) -> Iterator[ToolVersion]:
        return chain.from_iterable(self.tool_versions.values())

    def get_sensitive_names(self) -> frozenset[str]:
        """Return the field names that any version of any tool marks as sensitive. Memoized."""
        caches = self._caches
        if caches.sensitive_names is None:
            caches.sensitive_names = frozenset(
                name for version in self.iter_tool_versions() for name in version.spec.sensitive
            )
        return caches.sensitive_names

    def get_tool_owners(self) -> dict[str, str]:
        """Return the service of each tool id. A retired id keeps its service until another registers it. Memoized."""
        caches = self._caches
        if caches.tool_owners is None:
            caches.tool_owners = {tool_id: retired.service for tool_id, retired in self.retired_tools.items()}
            caches.tool_owners |= {tool_id: versions[0].service for tool_id, versions in self.tool_versions.items()}
        return caches.tool_owners

    def get_releases(self, service: str) -> list[Release]:
        """Return the releases of `service` in ascending version order. Memoized."""
        caches = self._caches
        if caches.releases is None:
            caches.releases = {}
            for release in sorted(self.releases.values(), key=lambda release: parse_version(release.version)):
                caches.releases.setdefault(release.service, []).append(release)
        return caches.releases.get(service, [])

    def get_default_major(self, service: str, at: float | None = None) -> int | None:
        """Return the major that unpinned calls use at the timestamp `at`, or None if no release has traffic."""
        live_releases = [release for release in self.get_releases(service) if release.get_traffic_percent(at)]
        default_releases = [
            release for release in live_releases if release.default_at and (at is None or release.default_at <= at)
        ]
        if default_releases:
            return max(default_releases, key=lambda release: release.default_at or 0).major
        return live_releases[0].major if live_releases else None

    def select_tool_version(
        self,
        tool_id: str,
        version_range: str | None = None,
        affinity_key: str = "",
        at: float | None = None,
        debug: bool = False,
        bucket: int | None = None,
    ) -> ToolVersion | None:
        """Select the version of `tool_id` for a call: by range or default major, then canary share, then health.

        Equal `affinity_key` values fall on the same side of a canary. `at` is a snapshot's timestamp, for which the
        selection is stable. `debug` includes drafts. Raise ValueError for a malformed `version_range`.
        `bucket`, from 0 to 99, replaces the hash of `affinity_key`.
        """
        releases = self.releases
        candidates = [
            version
            for version in self.tool_versions.get(tool_id, ())
            if (release := releases[version.release_name]).get_traffic_percent(at)
            or (debug and release.state == "draft")
        ]
        if not candidates and at is not None:
            return self.select_tool_version(tool_id, version_range, affinity_key, None, debug, bucket)
        if version_range and candidates:
            allowed_range = parse_version_range(version_range)
            candidates = [version for version in candidates if parse_version(version.spec.version) in allowed_range]
        if len(candidates) < 2 or debug:
            return candidates[0] if candidates else None
        if not version_range:
            default_major = self.get_default_major(candidates[0].service, at) or 0
            max_major = max(default_major, min(releases[version.release_name].major for version in candidates))
            candidates = [version for version in candidates if releases[version.release_name].major <= max_major]
        if bucket is None:
            bucket = zlib.crc32(f"{candidates[0].service}\n{affinity_key}".encode()) % 100
        eligible = (
            version for version in candidates if bucket < releases[version.release_name].get_traffic_percent(at)
        )
        preferred = next(eligible, candidates[0])
        preferred_release = releases[preferred.release_name]
        if preferred_release.degraded and at is None:
            # Majors have different contracts, so fail over to another only within the caller's explicit range.
            for version in candidates:
                release = releases[version.release_name]
                if not release.degraded and (version_range or release.major == preferred_release.major):
                    return version
        return preferred

    def get_visible_keys(
        self,
        agent: str,
        version_range: str | None,
        *,
        debug: bool,
        default_allow: bool,
        identity: Identity | None = None,
    ) -> frozenset[str]:
        """Return the key of the selected version of each enabled tool that `agent` may use for `identity`.

        Memoized only without `version_range`, because callers can send unboundedly many ranges.
        """
        caches = self._caches
        if caches.group_rules is None:
            caches.group_rules = [rule for rule in self.rules.values() if rule.group]
        # Users who match the same rules see the same tools.
        user_key = tuple(matches_user(rule, identity) for rule in caches.group_rules) if identity else None
        cache_key = (agent, debug, default_allow, user_key)
        if not version_range and cache_key in caches.visible_keys:
            return caches.visible_keys[cache_key]
        try:
            versions = [self.select_tool_version(tool_id, version_range, debug=debug) for tool_id in self.tool_versions]
        except ValueError:
            return frozenset()
        keys = frozenset(
            version.key
            for version in versions
            if version
            and version.spec.tool_id not in self.disabled
            and is_visible(self.find_rules(agent, version.spec), default_allow, identity)
        )
        # Agents with equal key sets share one object, and so one mask in the routing index.
        keys = caches.interned_key_sets.setdefault(keys, keys)
        if not version_range:
            caches.visible_keys[cache_key] = keys
        return keys

    def get_unconditional_permission(
        self, agent: str, tool_version: ToolVersion, default_allow: bool, default_approval: bool
    ) -> Permission | None:
        """Return the permission for every call by `agent` to `tool_version`, or None if it depends on the call.

        Memoized: do not modify the result.
        """
        cache_key = (agent, tool_version, default_allow, default_approval)
        try:
            return self._caches.permissions[cache_key]
        except KeyError:
            rules, permission = self.get_rules(agent, tool_version), None
            if not any(rule.is_conditional for rule in rules):
                context = PolicyContext(now=0, purpose=None, variables=None)  # Only conditional rules read it.
                permission = evaluate_rules(
                    rules, context, default_allow=default_allow, default_approval=default_approval
                )
            self._caches.permissions[cache_key] = permission
            return permission

    def get_budgets(self, agent: str, tool_id: str, requested_tool_id: str | None = None) -> list[Budget]:
        """Return the budgets that match a write by `agent`, in order of name, ignoring their conditions. Memoized.

        `requested_tool_id` is the tool that the agent named, if a purpose redirected the call to `tool_id`.
        """
        cache_key = (agent, tool_id, requested_tool_id)
        budgets = self._caches.budgets.get(cache_key)
        if budgets is None:
            principal = self.principals.get(("agent", agent))
            budgets = self._caches.budgets[cache_key] = [
                budget
                for _, budget in sorted(self._policy_items[Budget].items())
                if matches_patterns(budget.tool, tool_id, requested_tool_id or tool_id)
                and budget.matches_agent(agent, principal.roles if principal else ())
            ]
        return budgets

    def get_rules(self, agent: str, tool_version: ToolVersion) -> list[Rule]:
        """Like `find_rules`, but memoized."""
        rules = self._caches.rules.get((agent, tool_version))
        if rules is None:
            rules = self._caches.rules[agent, tool_version] = self.find_rules(agent, tool_version.spec)
        return rules

    def find_rules(self, agent: str, tool: ToolSpec) -> list[Rule]:
        """Return the rules that match `agent` and `tool`, ignoring their conditions, in order of id."""
        rule_indexes = self._caches.rule_indexes
        if agent not in rule_indexes:
            index = self._index_rules(agent)
            rule_indexes[agent] = index, {len(prefix) for prefix in index}
        index, prefix_lengths = rule_indexes[agent]
        prefixes = (name[:length] for name in (tool.tool_id, f"/{tool.group}") for length in prefix_lengths)
        candidates = {rule.id: rule for prefix in prefixes for rule in index.get(prefix, ())}
        return [candidates[rule_id] for rule_id in sorted(candidates) if matches_tool(candidates[rule_id], tool)]

    def _index_rules(self, agent: str) -> dict[str, list[Rule]]:
        """Index the rules of `agent` by the literal prefix of each tool pattern, or of each `/group` pattern."""
        principal = self.principals.get(("agent", agent))
        index: dict[str, list[Rule]] = {}
        for rule in self.rules.values():
            if principal and matches_agent(rule, agent, principal.roles):
                for name in rule.tool or [f"/{group}" for group in rule.resource or ()]:
                    index.setdefault(re.split(r"[*?\[]", name)[0], []).append(rule)
        return index
