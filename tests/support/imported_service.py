"""Import an API description, and load the generated manifest."""

import json

from reach.protocol.tool import compile_schema
from reach_connector import load_service
from reach_connector.tooling.authoring.lint import lint_service
from reach_connector.tooling.importers import ImportOptions, import_spec
from support.connector_manifests import build_context


class ImportedService:
    """A manifest that was imported, loaded and linted."""

    def __init__(self, options):
        self.report, self.file = import_spec(options), options.output
        self.service = load_service(self.file)
        assert [item for item in lint_service(self.service) if item.level == "error"] == []
        self.tools = {tool.tool_id.removeprefix("shop."): tool for tool in self.service.spec.tools}
        self.skipped = {item["operation"]: item["reason"] for item in self.report.skipped}
        assert self.report.imported_count == len(self.tools)

    def is_valid(self, tool, params):
        return compile_schema(self.tools[tool].parameters).is_valid(params)

    async def call_tool(self, tool, params):
        assert self.is_valid(tool, params)
        async with load_service(self.file) as service:
            outcome = await service.call(f"shop.{tool}", params, build_context())
        assert not outcome.warnings
        return outcome.payload


def import_description(directory, spec, endpoint="http://127.0.0.1:1", **options):
    """Import `spec`, a path, a URL or a parsed document, as the service `shop` under `directory`."""
    if isinstance(spec, dict):
        (directory / "spec.json").write_text(json.dumps(spec))
        spec = directory / "spec.json"
    output = directory / "out" / "shop.yaml"
    return ImportedService(ImportOptions(str(spec), output, endpoint, "shop", force=True, **options))
