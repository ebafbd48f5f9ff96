"""Computes the catalog changes that make the catalog match a set of declarations."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from reach.domain.catalog.items import CatalogChanges
from reach.domain.catalog.state import Catalog
from reach.domain.configuration.files import Declaration, Declarations, raise_errors
from reach.domain.configuration.sections import SECTIONS, ApplyOptions, Section, index_entries
from reach.protocol import json_codec
from reach.protocol.errors import InvalidInput

# By section key, then by name: each entry as a file would have it.
Descriptions = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Reconciliation:
    changes: CatalogChanges
    diff: list[dict[str, Any]]  # Each has section, name, before and after; None is absence.
    undeclared: list[dict[str, str]]  # The stored entries that pruning would remove.
    # Covers the stored entries and `diff`. The catalog's revision would not do: routing feedback also raises it.
    digest: str


def reconcile_catalog(catalog: Catalog, declarations: Declarations, options: ApplyOptions) -> Reconciliation:
    """Return what makes `catalog` match `declarations`, without modifying it. Raise InvalidInput.

    Only sections in `declarations` are pruned.
    """
    result, before = catalog.copy(), _describe_catalog(catalog)
    changes: CatalogChanges = {}
    for key, section in SECTIONS.items():
        if key in declarations:
            if options.prune and not options.allow_mass_removal:
                _check_removal_count(section, set(index_entries(section, result)), declarations[key])
            raise_errors(_apply_section(result, changes, section, declarations[key], options))
            changes |= section.carry_state(catalog, result)
    after = _describe_catalog(result)
    diff = [
        {"section": key, "name": name, "before": before[key].get(name), "after": after[key].get(name)}
        for key in SECTIONS
        for name in sorted(before[key].keys() | after[key].keys())
        if before[key].get(name) != after[key].get(name)
    ]
    for key, declared in declarations.items():
        changed = [item.entry for name, item in declared.items() if before[key].get(name) != after[key][name]]
        errors = SECTIONS[key].iter_errors(result, changed, options)
        raise_errors(f"{declared[name].location}: {key}: {message}" for name, message in errors)
    undeclared = [
        {"section": key, "name": name} for key in declarations for name in after[key] if name not in declarations[key]
    ]
    return Reconciliation(changes, diff, undeclared, hashlib.sha256(json_codec.encode([before, diff])).hexdigest()[:16])


def _describe_catalog(catalog: Catalog) -> Descriptions:
    return {
        key: {name: section.describe_entry(entry) for name, entry in index_entries(section, catalog).items()}
        for key, section in SECTIONS.items()
    }


def _check_removal_count(section: Section, stored_names: set[str], declared: dict[str, Declaration]) -> None:
    """Refuse to remove most of a section, as a path to only some of the files or to another installation's would."""
    removed_count = len(stored_names - declared.keys())
    if removed_count > max(1, len(stored_names) / 2):
        raise InvalidInput(
            f"--prune would remove {removed_count} of the {len(stored_names)} {section.key}. Check that the path has "
            "all of this installation's files. If it does, pass --allow-mass-removal, first with --dry-run.",
            code="mass_removal",
        )


def _apply_section(
    catalog: Catalog, changes: CatalogChanges, section: Section, declared: dict[str, Declaration], options: ApplyOptions
) -> Iterator[str]:
    """Apply the changes of one section to `catalog` and add them to `changes`. Yield a message for each error."""
    stored = index_entries(section, catalog)
    removed_names = [name for name in stored if options.prune and name not in declared]
    changed_names = [
        name
        for name in declared
        if name in stored and section.describe_entry(stored[name]) != section.describe_entry(declared[name].entry)
    ]
    # Additions come last, because they may take what the other entries release.
    for name in (*removed_names, *changed_names, *(name for name in declared if name not in stored)):
        try:
            if name in declared:
                entry_changes = section.build_update(catalog, declared[name].entry, options)
            else:
                entry_changes = section.build_removal(catalog, stored[name], options)
        except InvalidInput as error:
            location = declared[name].location if name in declared else "Cannot prune"
            yield f"{location}: {section.key}: {error.message}"
        else:
            catalog.apply_changes(entry_changes, catalog.revision)
            changes |= entry_changes
