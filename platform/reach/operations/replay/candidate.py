"""Applies proposed changes to an in-memory copy of the catalog."""

import time
from collections.abc import Sequence

from reach.domain.catalog import releases
from reach.domain.catalog.items import CatalogChanges, build_rule_key
from reach.domain.catalog.state import Catalog
from reach.domain.configuration.policy_file import Policy, build_item_changes
from reach.protocol.tool import ServiceSpec


def build_candidate_catalog(catalog: Catalog, services: Sequence[ServiceSpec], policy: Policy | None) -> Catalog:
    """Return a copy of `catalog` with `services` published as defaults and, unless None, `policy` applied.

    Raise the same errors as registering or publishing `services`.
    """
    candidate = catalog.copy()
    for service in services:
        candidate.apply_changes(releases.register_release(candidate, service, by_admin=True), candidate.revision)
        release = candidate.releases[f"{service.service_name}@{service.version}"]
        candidate.apply_changes(
            releases.publish_release(candidate, release, time.time(), default=True), candidate.revision
        )
    if policy:
        item_changes, _ = build_item_changes(
            candidate, policy, allow_unmatched=True, unreadable_keys=[], now=time.time()
        )
        candidate.apply_changes(item_changes, candidate.revision)
    if policy and policy.rules is not None:
        changes: CatalogChanges = dict.fromkeys(map(build_rule_key, candidate.rules.values()))
        candidate.apply_changes(changes | {build_rule_key(rule): rule for rule in policy.rules}, candidate.revision)
    return candidate
