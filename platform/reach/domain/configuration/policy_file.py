"""A policy file: a list of rules, or a configuration file that has only the sections of POLICY_SECTIONS."""

from typing import Any, NamedTuple

from reach.domain.catalog.items import CatalogChanges, build_policy_item_key
from reach.domain.catalog.state import Catalog
from reach.domain.configuration.files import Declarations, parse_document, raise_errors
from reach.domain.configuration.reconciliation import reconcile_catalog
from reach.domain.configuration.sections import POLICY_SECTIONS, ApplyOptions, PolicyItemSection
from reach.domain.policy.rule import Rule, parse_rules
from reach.manifest.diagnostics import ManifestSource
from reach.protocol.errors import InvalidInput
from reach.protocol.yaml_loader import load_yaml


class Policy(NamedTuple):
    """Each section that the file has replaces the stored one. The others stay as they are."""

    rules: list[Rule] | None
    items: Declarations

    @property
    def has_budgets(self) -> bool:
        return "budgets" in self.items


def parse_policy(content: bytes, source: str) -> Policy:
    """Parse YAML or JSON. Raise InvalidInput, naming `source`."""
    document = load_yaml(content, source)
    sections = document if isinstance(document, dict) else {"rules": document}
    sections.pop("$schema", None)
    if not sections or not isinstance(sections.get("rules", []), list):
        raise InvalidInput(f"{source} must hold `rules:` and a list of rules. To remove them all, write `rules: []`.")
    rules = parse_rules(sections.pop("rules"), source) if "rules" in sections else None
    items: Declarations = {}
    raise_errors(parse_document(items, sections, ManifestSource(content, source), POLICY_SECTIONS))
    return Policy(rules, items)


def build_item_changes(
    catalog: Catalog, policy: Policy, *, now: float, allow_unmatched: bool, unreadable_keys: list[str]
) -> tuple[CatalogChanges, list[dict[str, Any]]]:
    """Return the changes that replace the items of each section in `policy`, and their diff. Raise InvalidInput."""
    if not policy.items:
        return {}, []
    options = ApplyOptions(now=now, prune=True, allow_mass_removal=True, allow_unmatched=allow_unmatched)
    planned = reconcile_catalog(catalog, policy.items, options)
    changes, diff = planned.changes, planned.diff
    for key, declared in policy.items.items():
        section = POLICY_SECTIONS[key]
        assert isinstance(section, PolicyItemSection)
        for kind, _, name in (unreadable_key.partition("/") for unreadable_key in unreadable_keys):
            if kind == section.kind:
                changes[build_policy_item_key(kind, name)] = declared[name].entry if name in declared else None
                if all((row["section"], row["name"]) != (key, name) for row in diff):
                    after = section.describe_entry(declared[name].entry) if name in declared else None
                    diff.append({"section": key, "name": name, "before": {"name": name}, "after": after})
    return changes, diff
