"""The top-level keys of a configuration file, and how each maps to the catalog.

To add a kind of item, implement Section and list it in SECTIONS. Parsing, the diff, pruning, export and the JSON Schema
all follow from that list.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from reach.domain.automation.triggers import StoredTrigger, Trigger
from reach.domain.budgets.budget import Budget
from reach.domain.catalog import principals
from reach.domain.catalog.automations import build_pause_key, find_unmatched_automations
from reach.domain.catalog.items import (
    POLICY_ITEM_TYPES,
    CatalogChanges,
    GroupMapping,
    Principal,
    build_group_key,
    build_policy_item_key,
    build_rule_key,
)
from reach.domain.catalog.rule_matching import RuleMatcher
from reach.domain.catalog.state import Catalog
from reach.domain.configuration import entries
from reach.domain.configuration.budgets import assign_counter_names, find_budget_mismatches
from reach.domain.policy.item import PolicyItem
from reach.domain.policy.rule import Rule, parse_rule
from reach.protocol.errors import InvalidInput
from reach.protocol.keys import KeyKind

UNMATCHED_REMEDY = "Correct it, or pass --allow-unmatched if that will be added later."


@dataclass(frozen=True, kw_only=True)
class ApplyOptions:
    now: float = 0
    prune: bool = False
    allow_mass_removal: bool = False
    allow_unmatched: bool = False
    restore: bool = False
    key_id: str | None = None  # Of each new principal's first key. With None, they have no key.


class Section(ABC):
    """An entry is identified by its name, and two entries are equal if their descriptions are."""

    key: str
    model: type[BaseModel]
    name_field = "name"

    @property
    def schema_type(self) -> Any:
        return self.model

    def parse_entry(self, definition: Any) -> Any:
        """Return the entry for `definition`. Raise ValidationError or InvalidInput."""
        return self.model.model_validate(definition)

    def get_name(self, entry: Any) -> str:
        return str(getattr(entry, self.name_field))

    def describe_entry(self, entry: Any) -> Any:
        """Return the definition from which `parse_entry` gives an equal entry."""
        return entry.model_dump(by_alias=True, exclude_defaults=True)

    def convert_item(self, item: BaseModel) -> Any:
        """Return the entry that has the fields of the catalog's `item`."""
        return self.model.model_construct(**{field: getattr(item, field) for field in self.model.model_fields})

    def iter_errors(self, catalog: Catalog, changed: list[Any], options: ApplyOptions) -> Iterator[tuple[str, str]]:
        """Yield a name and a message for each entry that is invalid in `catalog`, which has all the changes."""
        yield from ()

    def carry_state(self, previous: Catalog, current: Catalog) -> CatalogChanges:
        """Return further changes to `current`, for what its items inherit from those of `previous`."""
        return {}

    @abstractmethod
    def list_entries(self, catalog: Catalog) -> list[Any]:
        """Return the entries that describe `catalog`."""

    @abstractmethod
    def build_update(self, catalog: Catalog, entry: Any, options: ApplyOptions) -> CatalogChanges:
        """Return the changes that add `entry` or replace the one of its name. May raise InvalidInput."""

    @abstractmethod
    def build_removal(self, catalog: Catalog, entry: Any, options: ApplyOptions) -> CatalogChanges:
        """Return the changes that remove the stored `entry`. May raise InvalidInput."""


class PrincipalSection(Section):
    def __init__(self, key: str, kind: KeyKind, model: type[BaseModel]) -> None:
        self.key, self.kind, self.model = key, kind, model

    def list_entries(self, catalog: Catalog) -> list[Any]:
        return [self.convert_item(item) for item in catalog.principals.values() if item.kind == self.kind]

    def build_update(self, catalog: Catalog, entry: Any, options: ApplyOptions) -> CatalogChanges:
        if stored := catalog.principals.get((self.kind, entry.name)):
            return principals.update_principal(stored, **dict(entry))
        principal = Principal(kind=self.kind, **dict(entry))
        return principals.add_principal(catalog, principal, options.key_id, restore=options.restore)

    def build_removal(self, catalog: Catalog, entry: Any, options: ApplyOptions) -> CatalogChanges:
        return principals.remove_principal(catalog, catalog.principals[self.kind, entry.name], options.now)


class AgentSection(PrincipalSection):
    def iter_errors(self, catalog: Catalog, changed: list[Any], options: ApplyOptions) -> Iterator[tuple[str, str]]:
        agents_by_client: dict[str, set[str]] = {}
        for principal in catalog.principals.values():
            for client_id in principal.oauth_clients:
                agents_by_client.setdefault(client_id, set()).add(principal.name)
        for entry in changed:
            for client_id in entry.oauth_clients:
                if others := agents_by_client[client_id] - {entry.name}:
                    yield entry.name, f"the OAuth client {client_id} is also bound to the agent {min(others)}"


class GroupMappingSection(Section):
    key, model, name_field = "group_mappings", entries.GroupMappingEntry, "group"

    def list_entries(self, catalog: Catalog) -> list[Any]:
        return [self.convert_item(item) for item in catalog.group_mappings.values()]

    def build_update(self, catalog: Catalog, entry: Any, options: ApplyOptions) -> CatalogChanges:
        return {build_group_key(entry.group): GroupMapping(**dict(entry))}

    def build_removal(self, catalog: Catalog, entry: Any, options: ApplyOptions) -> CatalogChanges:
        return {build_group_key(entry.group): None}


class RuleSection(Section):
    key, model, name_field = "rules", Rule, "text"

    @property
    def schema_type(self) -> Any:
        return str | Rule

    def parse_entry(self, definition: Any) -> Rule:
        return parse_rule(definition)

    def describe_entry(self, entry: Rule) -> Any:
        # The one-line form would lose a condition's outer whitespace, and splits differently around these characters.
        needs_mapping = entry.when or not set(entry.text).isdisjoint("\"'；")
        return entry.model_dump(exclude_defaults=True) if needs_mapping else entry.text

    def iter_errors(self, catalog: Catalog, changed: list[Any], options: ApplyOptions) -> Iterator[tuple[str, str]]:
        if options.allow_unmatched or not (restrictions := [rule for rule in changed if rule.is_restriction]):
            return
        matcher = RuleMatcher(catalog)
        for rule in restrictions:
            if mismatch := matcher.find_mismatch(rule):
                yield rule.text, f"{mismatch}, so the rule restricts nothing. {UNMATCHED_REMEDY}"

    def list_entries(self, catalog: Catalog) -> list[Any]:
        return list(catalog.rules.values())

    def build_update(self, catalog: Catalog, entry: Rule, options: ApplyOptions) -> CatalogChanges:
        return {build_rule_key(entry): entry}

    def build_removal(self, catalog: Catalog, entry: Rule, options: ApplyOptions) -> CatalogChanges:
        return {build_rule_key(entry): None}


# Given the catalog with every change, and the new and changed items, it yields an item's name and a message.
type ItemCheck = Callable[[Catalog, list[Any]], Iterator[tuple[str, str]]]


class PolicyItemSection(Section):
    """`find_mismatches` finds the items that name something that the catalog lacks, which `allow_unmatched` accepts."""

    model: type[PolicyItem]

    def __init__(self, kind: str, find_mismatches: ItemCheck | None = None) -> None:
        self.key, self.kind, self.model = f"{kind}s", kind, POLICY_ITEM_TYPES[kind]
        self._find_mismatches = find_mismatches

    def iter_errors(self, catalog: Catalog, changed: list[Any], options: ApplyOptions) -> Iterator[tuple[str, str]]:
        if self._find_mismatches and changed and not options.allow_unmatched:
            for name, mismatch in self._find_mismatches(catalog, changed):
                yield name, f"{mismatch}. {UNMATCHED_REMEDY}"

    def list_entries(self, catalog: Catalog) -> list[Any]:
        return list(catalog.get_policy_items(self.model).values())

    def build_update(self, catalog: Catalog, entry: PolicyItem, options: ApplyOptions) -> CatalogChanges:
        return {build_policy_item_key(self.kind, entry.name): entry}

    def build_removal(self, catalog: Catalog, entry: PolicyItem, options: ApplyOptions) -> CatalogChanges:
        return {build_policy_item_key(self.kind, entry.name): None}


class AutomationSection(PolicyItemSection):
    def __init__(self, kind: str) -> None:
        super().__init__(kind, find_unmatched_automations)

    def build_removal(self, catalog: Catalog, entry: PolicyItem, options: ApplyOptions) -> CatalogChanges:
        changes = super().build_removal(catalog, entry, options)
        if f"{self.kind}/{entry.name}" in catalog.pauses:
            changes[build_pause_key(self.kind, entry.name)] = None
        return changes


class TriggerSection(AutomationSection):
    """The catalog's item also has the time at which the trigger got its source, which no file has."""

    def __init__(self) -> None:
        super().__init__("trigger")
        self.model = Trigger

    def list_entries(self, catalog: Catalog) -> list[Any]:
        return [self.convert_item(item) for item in catalog.get_policy_items(StoredTrigger).values()]

    def build_update(self, catalog: Catalog, entry: Any, options: ApplyOptions) -> CatalogChanges:
        stored = catalog.get_policy_items(StoredTrigger).get(entry.name)
        since = stored.since if stored and stored.source == entry.source else options.now
        return super().build_update(catalog, StoredTrigger.model_construct(**dict(entry), since=since), options)


class BudgetSection(PolicyItemSection):
    def parse_entry(self, definition: Any) -> Budget:
        if (budget := Budget.model_validate(definition)).counter_name:
            raise InvalidInput("counter_name: unknown key")
        return budget

    def describe_entry(self, entry: PolicyItem) -> Any:
        return entry.model_dump(exclude_defaults=True, exclude={"counter_name"})

    def carry_state(self, previous: Catalog, current: Catalog) -> CatalogChanges:
        before, after = previous.get_policy_items(Budget), current.get_policy_items(Budget)
        changed = assign_counter_names(before, after, previous.revision)
        return {build_policy_item_key(self.kind, budget.name): budget for budget in changed}


# The sections that a policy file may have.
POLICY_SECTIONS: dict[str, Section] = {
    section.key: section
    for section in (
        RuleSection(),
        BudgetSection("budget", find_budget_mismatches),
        AutomationSection("schedule"),
        TriggerSection(),
    )
}
# In the order of application: removing an agent changes rules, which the files then override.
SECTIONS: dict[str, Section] = {
    section.key: section
    for section in (
        AgentSection("agents", "agent", entries.AgentEntry),
        PrincipalSection("approvers", "approver", entries.ApproverEntry),
        PrincipalSection("administrators", "admin", entries.AdministratorEntry),
        GroupMappingSection(),
        PrincipalSection("services", "connector", entries.ServiceEntry),
        *POLICY_SECTIONS.values(),
    )
}


def index_entries(section: Section, catalog: Catalog) -> dict[str, Any]:
    """Return the entries of `section` in `catalog` by name, in order of name."""
    return dict(sorted((section.get_name(entry), entry) for entry in section.list_entries(catalog)))


def export_configuration(catalog: Catalog) -> dict[str, list[Any]]:
    """Return the content of a file that describes `catalog`. It has no key, nor a key's id."""
    return {
        key: [section.describe_entry(entry) for entry in index_entries(section, catalog).values()]
        for key, section in SECTIONS.items()
    }
