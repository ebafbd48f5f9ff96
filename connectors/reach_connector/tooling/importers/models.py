"""The options, intermediate results and report of an import."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reach_connector.tooling.importers.naming import derive_service_name, format_variable_name

JsonObject = dict[str, Any]


class UnsupportedOperationError(Exception):
    """An operation cannot be imported. The message is the reason in the report."""


@dataclass(frozen=True)
class ImportOptions:
    spec: str
    """A path, a URL, or the command of an MCP server."""
    output: Path
    endpoint: str | None = None
    service: str | None = None
    format: str | None = None
    import_paths: tuple[Path, ...] = ()
    token_env: str | None = None
    env: tuple[str, ...] = ()
    force: bool = False
    dry_run: bool = False
    overlays: tuple[Path, ...] = ()
    tags: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    methods: tuple[str, ...] = ()
    exclude_tags: tuple[str, ...] = ()
    exclude_paths: tuple[str, ...] = ()
    exclude_methods: tuple[str, ...] = ()

    def format_manifest_path(self, path: Path) -> str:
        """Return `path` as the manifest refers to it: relative if both are in one directory tree, else absolute."""
        path, output_directory = path.resolve(), self.output.resolve().parent
        use_relative_path = path.is_relative_to(output_directory) or all(
            candidate.is_relative_to(Path.cwd()) for candidate in (path, output_directory)
        )
        return os.path.relpath(path, output_directory) if use_relative_path else str(path)

    @property
    def token_auth(self) -> JsonObject:
        return {"auth": [{"type": "bearer", "token_env": self.token_env}]} if self.token_env else {}


@dataclass(frozen=True)
class SourceOperation:
    label: str
    """The operation's name in the report."""
    name: str
    build_tool: Callable[[], JsonObject]
    """Returns the tool's keys, or raises UnsupportedOperationError. Deferred, so a failure skips only this tool."""
    method: str = ""
    path: str = ""
    tags: tuple[str, ...] = ()
    edits: JsonObject = field(default_factory=dict)
    """The keys that an overlay gives the tool."""


@dataclass
class ManifestDraft:
    """What an importer has read from a description, before its tools are selected and built."""

    options: ImportOptions
    title: str
    base_url: str | None
    version: str = ""
    operations: list[SourceOperation] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    edits: JsonObject = field(default_factory=dict)
    """The keys that an overlay gives the service."""
    has_overlays_applied: bool = False
    unmatched_actions: list[str] = field(default_factory=list)

    @property
    def service(self) -> str:
        return self.options.service or derive_service_name(self.title, Path(self.options.spec).stem)

    def build_variable_name(self, *parts: str) -> str:
        return format_variable_name(self.service, *parts)

    def add_unsupported_operation(self, label: str, reason: str, *, method: str = "", path: str = "") -> None:
        def raise_unsupported() -> JsonObject:
            raise UnsupportedOperationError(reason)

        self.operations.append(SourceOperation(label, label, raise_unsupported, method, path))


@dataclass
class ImportReport:
    imported_count: int = 0
    skipped: list[dict[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Setup instructions and warnings for the manifest's owner."""
    excluded_count: int = 0
    changes: JsonObject = field(default_factory=dict)
    """How the manifest differs from the one that it replaces."""
