"""Generate a manifest from an API description. docs/import.md is the reference."""

from reach_connector.tooling.importers.manifest_writer import import_spec
from reach_connector.tooling.importers.models import ImportOptions, ImportReport

__all__ = ["ImportOptions", "ImportReport", "import_spec"]
