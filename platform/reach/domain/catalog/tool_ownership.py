"""Which tool ids a service may register, so that it cannot come under the rules written for another service.

A tool id's prefix is its part before the first dot. A service owns the prefixes of its tools, retired ones included,
and those that an administrator assigned to it. Only new tool ids are checked, so services that already share a prefix
keep their tools.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from fnmatch import fnmatchcase

from reach.domain.catalog.state import Catalog
from reach.domain.policy.rule import Rule
from reach.protocol.errors import Forbidden
from reach.protocol.tool import ServiceSpec


def get_prefix(tool_id: str) -> str:
    """Return the prefix in lower case: `Billing.list` would pass for one of `billing`'s tools."""
    return tool_id.partition(".")[0].lower()


def _list_prefix_owners(catalog: Catalog) -> dict[str, set[str]]:
    owners: dict[str, set[str]] = defaultdict(set)
    for tool_id, service in catalog.get_tool_owners().items():
        owners[get_prefix(tool_id)].add(service)
    connectors = [principal for principal in catalog.principals.values() if principal.kind == "connector"]
    for connector in connectors:
        for prefix in connector.prefixes:
            owners[prefix.lower()].add(connector.name)
    for connector in connectors:
        owners.setdefault(connector.name.lower(), {connector.name})
    return dict(owners)


def _get_literal_start(pattern: str) -> str:
    return re.split(r"[*?\[]", pattern, maxsplit=1)[0]


class _AllowPatterns:
    """The `tool:` patterns of allow rules, indexed so that thousands of rules and tools are checked quickly.

    A pattern that starts with a wildcard is meant for any service, and is left out.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._tool_owners = catalog.get_tool_owners()
        self._tool_ids = sorted(self._tool_owners)
        self._services_by_pattern: dict[str, set[str]] = {}
        self._rules_by_start: dict[str, list[tuple[str, Rule]]] = {}
        for rule in catalog.rules.values():
            for pattern in rule.tool or ():
                if rule.effect == "allow":
                    self._rules_by_start.setdefault(_get_literal_start(pattern), []).append((pattern, rule))

    def find_matches(self, tool_id: str) -> list[tuple[str, Rule]]:
        starts = (tool_id[:length] for length in range(1, len(tool_id) + 1))
        candidates = (candidate for start in starts for candidate in self._rules_by_start.get(start, ()))
        return [(pattern, rule) for pattern, rule in candidates if fnmatchcase(tool_id, pattern)]

    def get_matched_services(self, pattern: str) -> set[str]:
        """Return the services that own a tool that `pattern` matches. Memoized."""
        if pattern not in self._services_by_pattern:
            start, tool_ids = _get_literal_start(pattern), self._tool_ids
            candidates = tool_ids[bisect_left(tool_ids, start) : bisect_left(tool_ids, f"{start}\x7f")]
            self._services_by_pattern[pattern] = {
                self._tool_owners[tool_id] for tool_id in candidates if fnmatchcase(tool_id, pattern)
            }
        return self._services_by_pattern[pattern]


def check_new_tool_ids(catalog: Catalog, spec: ServiceSpec, *, by_admin: bool) -> None:
    """Raise Forbidden if a tool id that is new to the service is in another service's namespace.

    A service may not use another's prefix, nor an id that an allow rule matches unless that rule's pattern is already
    for the service. With `by_admin`, only a wildcard pattern that is for other services' tools is an obstacle. A prefix
    that is assigned to the service is exempt.
    """
    service, tool_owners = spec.service_name, catalog.get_tool_owners()
    connector = catalog.principals.get(("connector", service))
    assigned_prefixes = {prefix.lower() for prefix in connector.prefixes} if connector else set()
    prefix_owners, allow_patterns = _list_prefix_owners(catalog), _AllowPatterns(catalog)
    for tool_id in (tool.tool_id for tool in spec.tools):
        prefix = get_prefix(tool_id)
        if tool_owners.get(tool_id) == service or prefix in assigned_prefixes:
            continue
        remedy = f"Choose another id, or have an administrator run `reach service set {service} --prefix {prefix}`."
        owners = prefix_owners.get(prefix) or ({service} if prefix == service.lower() else set())
        if not by_admin and owners and service not in owners:
            message = f"The prefix {prefix} of {tool_id} belongs to {', '.join(sorted(owners))}. {remedy}"
            raise Forbidden(message, code="prefix_owned")
        for pattern, rule in allow_patterns.find_matches(tool_id):
            if by_admin and pattern == tool_id:
                continue
            matched_services = allow_patterns.get_matched_services(pattern)
            is_for_service = service in matched_services if matched_services else by_admin or owners == {service}
            if not is_for_service:
                message = f"The rule {rule.text!r} would allow {tool_id}, but is not for {service}'s tools. {remedy}"
                raise Forbidden(message, code="prefix_owned")
