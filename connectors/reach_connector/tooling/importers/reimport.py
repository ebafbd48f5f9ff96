"""Import over an existing manifest: restore its options, report the differences, and back up manual edits."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reach.manifest.tool_types import SHARED_KEYS
from reach.protocol.errors import InvalidInput
from reach.protocol.yaml_loader import exceeds_document_limits, load_yaml
from reach_connector.tooling.authoring.import_header import read_header
from reach_connector.tooling.importers.models import ImportOptions, JsonObject

SELECTION_OPTIONS = ("tags", "paths", "methods", "exclude_tags", "exclude_paths", "exclude_methods")
CONNECTION_OPTIONS = ("endpoint", "service", "token_env")
MAX_CHANGES_PER_TOOL = 10


@dataclass(frozen=True)
class ExistingManifest:
    content: bytes
    recorded_options: JsonObject
    is_edited: bool
    """It was changed after its import, or was never imported."""


def read_existing_manifest(path: Path) -> ExistingManifest | None:
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}.") from None
    return ExistingManifest(content, *(read_header(content) or ({}, True)))


def get_default_overlay(output: Path) -> Path:
    return output.with_name(f"{output.stem}.overlay.yaml")


def get_recorded_options(options: ImportOptions) -> JsonObject:
    recorded = {name: getattr(options, name) for name in (*CONNECTION_OPTIONS, *SELECTION_OPTIONS)}
    recorded["overlays"] = [options.format_manifest_path(file) for file in options.overlays]
    return {name: value for name, value in recorded.items() if value}


def restore_options(options: ImportOptions, existing: ExistingManifest | None) -> ImportOptions:
    """Return `options` with each unset option taken from the header of `existing`."""
    recorded = existing.recorded_options if existing else {}
    restored: JsonObject = {}
    if not options.force:  # With --force, the manifest may be meant for another backend.
        restored |= {
            name: str(recorded[name]) for name in CONNECTION_OPTIONS if name in recorded and not getattr(options, name)
        }
    restored |= {
        name: tuple(map(str, recorded[name]))
        for name in SELECTION_OPTIONS
        if isinstance(recorded.get(name), list) and not getattr(options, name)
    }
    overlays = list(options.overlays)
    if not overlays and isinstance(recorded.get("overlays"), list):
        overlays = [options.output.parent / str(name) for name in recorded["overlays"]]
    default = get_default_overlay(options.output)
    if default.exists() and default.resolve() not in [file.resolve() for file in overlays]:
        overlays.append(default)
    elif (
        not default.exists() and default.name in recorded.get("overlays", ()) and options.force and not options.overlays
    ):
        overlays.remove(default)
    return dataclasses.replace(options, **restored, overlays=tuple(overlays))


def _split_manifest(content: bytes) -> tuple[JsonObject, dict[str, JsonObject]]:
    """Return the service-level keys in `content`, and each tool by id with its inherited keys."""
    try:
        manifest = load_yaml(content, "the manifest")
    except InvalidInput:
        return {}, {}
    if (
        not isinstance(manifest, dict)
        or not isinstance(manifest.get("tools"), list)
        or exceeds_document_limits(manifest)
    ):
        return {}, {}
    shared = {key: manifest.pop(key) for key in SHARED_KEYS if key in manifest}
    tools = [shared | tool for tool in manifest.pop("tools") if isinstance(tool, dict)]
    return manifest, {
        str(tool.get("tool_id")): {key: value for key, value in tool.items() if (key, value) != ("auth", "none")}
        for tool in tools
    }


def _list_differences(old: Any, new: Any, path: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            child_path = path if key == "properties" and path else f"{path}.{key}".removeprefix(".")
            if key in old and key in new:
                yield from _list_differences(old[key], new[key], child_path)
            else:
                yield f"{child_path} {'added' if key in new else 'removed'}"
    elif old != new:
        is_short = len(f"{old!r}{new!r}") <= 120
        yield f"{path}: {old!r} -> {new!r}" if is_short else f"{path} changed"


def compare_manifests(old_content: bytes, new_content: bytes) -> JsonObject:
    """Return the tools that are `added`, `removed` and `changed`, and the changes to the `service`'s own keys."""
    if old_content == new_content:
        return {}
    (old_service, old_tools), (new_service, new_tools) = map(_split_manifest, (old_content, new_content))
    changed = {}
    for tool_id, tool in new_tools.items():
        if differences := list(_list_differences(old_tools.get(tool_id, tool), tool, "")):
            omitted_count = len(differences) - MAX_CHANGES_PER_TOOL
            changed[tool_id] = differences[:MAX_CHANGES_PER_TOOL] + [f"and {omitted_count} more"] * (omitted_count > 0)
    changes = {
        "service": list(_list_differences(old_service, new_service, "")),
        "added": [tool_id for tool_id in new_tools if tool_id not in old_tools],
        "removed": [tool_id for tool_id in old_tools if tool_id not in new_tools],
        "changed": changed,
    }
    return {key: value for key, value in changes.items() if value}


def save_backup(path: Path, content: bytes) -> Path:
    """Write `content` to an unused backup name in the directory of `path`, and return that name."""
    number = 0
    while True:
        backup = path.with_name(f"{path.name}.{number}.bak" if number else f"{path.name}.bak")
        try:
            with backup.open("xb") as file:
                file.write(content)
            return backup
        except FileExistsError:
            number += 1
