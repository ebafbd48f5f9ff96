"""Parsing and validation of a whole manifest."""

from dataclasses import dataclass
from typing import Any

from pydantic import Field, ValidationError

from reach.manifest.backend import BackendEntry, ReconcileLookup, RefusalCondition
from reach.manifest.diagnostics import KeyPath, ManifestSource, explain_validation_error, list_model_keys
from reach.manifest.entry import EntryError, ToolEntry, Version
from reach.manifest.fields import FieldEntry
from reach.manifest.http import Paging
from reach.manifest.tool_types import SHARED_KEYS, TOOL_TYPES
from reach.manifest.values import Address, Text, normalize_case, validate_endpoint
from reach.protocol import limits
from reach.protocol.errors import InvalidInput
from reach.protocol.intent import Step, StrictModel
from reach.protocol.tool import Compensation, Constraint, Probe, Purpose, ServiceSpec, ToolSpec
from reach.protocol.units import Name, Rate
from reach.protocol.yaml_loader import DOCUMENT_LIMITS_MESSAGE, exceeds_document_limits

NESTED_KEYS = list_model_keys(
    FieldEntry, Paging, ReconcileLookup, RefusalCondition, Step, Compensation, Constraint, Probe, Purpose
)


class ManifestHeader(StrictModel):
    service_name: Name
    version: Version
    description: Text = ""
    base_url: Address | None = None
    concurrency_limit: int | None = None
    job_slots: int | None = None
    rate_limit: Rate | None = None
    functions: Text | None = Field(default=None, description="A Python file whose functions `map` may use.")
    tools: list[dict[str, Any]] = Field(min_length=1, max_length=limits.TOOLS_PER_SERVICE)


@dataclass(frozen=True)
class Manifest:
    source: ManifestSource
    head: ManifestHeader
    tools: list[ToolEntry]
    spec: ServiceSpec

    def get_contract(self) -> ServiceSpec:
        """Return the contract to register. It contains no request details and no secret."""
        return self.spec

    @property
    def notes(self) -> list[str]:
        return [note for tool in self.tools for note in tool.notes]

    def resolve_address(self, tool: BackendEntry) -> str | None:
        """Return the address of the backend of `tool`.

        The endpoint given at registration overrides the top-level base_url, or each tool's if the manifest has none.
        """
        if self.head.base_url:
            return tool.base_url or self.spec.endpoint or self.head.base_url
        return self.spec.endpoint or tool.base_url


def parse_manifest(content: bytes, source: str, *, endpoint: str | None = None) -> Manifest:
    """Parse YAML or JSON. Raises InvalidInput, naming `source`, and the line and remedy of each error."""
    if len(content) > limits.MANIFEST_BYTES:
        raise InvalidInput(f"{source} is over the manifest limit of {limits.MANIFEST_BYTES} bytes; split the service")
    endpoint = validate_endpoint(endpoint)
    manifest_source = ManifestSource(content, source)
    raw = manifest_source.load_document()
    if not isinstance(raw, dict):
        raise manifest_source.build_error(
            [((), "a manifest has the keys service_name, version and tools; see `reach connector new`")]
        )
    if raw.keys() & {"openapi", "swagger"}:
        raise manifest_source.build_error(
            [((), "this is an OpenAPI description; turn it into a manifest with `reach import`")]
        )
    if exceeds_document_limits(raw):
        raise manifest_source.build_error([((), DOCUMENT_LIMITS_MESSAGE)])
    raw = _drop_null_values(raw)
    shared = {key: raw.pop(key) for key in SHARED_KEYS if key in raw}
    try:
        head = ManifestHeader.model_validate(raw)
        tools, specs = _read_tools(head, shared, manifest_source)
        settings = head.model_dump(exclude={"description", "functions", "tools"})
        manifest = Manifest(manifest_source, head, tools, ServiceSpec(**settings, tools=specs, endpoint=endpoint))
    except ValidationError as error:
        raise manifest_source.build_error(
            list(explain_validation_error(error, [*list_model_keys(ManifestHeader), *SHARED_KEYS]))
        ) from None
    if diagnostics := _check_cross_references(manifest):
        raise manifest_source.build_error(diagnostics)
    return manifest


def _drop_null_values(raw: dict[str, Any]) -> dict[str, Any]:
    """Return `raw` without its null values: an empty key counts as absent."""
    return {key: value for key, value in raw.items() if value is not None}


def _read_tools(
    head: ManifestHeader, shared: dict[str, Any], manifest_source: ManifestSource
) -> tuple[list[ToolEntry], list[ToolSpec]]:
    tools: dict[str, ToolEntry] = {}
    specs, default_type = [], shared.pop("type", "http")
    diagnostics: list[tuple[KeyPath, str]] = []
    for index, raw in enumerate(map(_drop_null_values, head.tools)):
        tool_path = ("tools", index)
        model = TOOL_TYPES.get(str(normalize_case(raw.pop("type", default_type))))
        if model is None:
            diagnostics.append(((*tool_path, "type"), f"should be one of {', '.join(TOOL_TYPES)}"))
            continue
        inherited = {key: value for key, value in shared.items() if key in model.model_fields}
        for key in ("headers", "soap_headers", "env"):
            if isinstance(inherited.get(key), dict) and isinstance(raw.get(key), dict):
                raw[key] = inherited[key] | raw[key]
        try:
            tool = model.model_validate(inherited | raw)
            specs.append(tool.build_contract(head.service_name, head.version))
            tool.check_consistency()
            if tools.setdefault(tool.tool_id, tool) is not tool:
                raise EntryError(f"{tool.tool_id} appears twice; give each tool its own id", "tool_id")
        except ValidationError as error:
            diagnostics += [
                ((*tool_path, *path), message)
                for path, message in explain_validation_error(error, [*list_model_keys(model), *NESTED_KEYS])
            ]
        except EntryError as entry_error:
            diagnostics.append(((*tool_path, *entry_error.path), str(entry_error)))
    if not diagnostics:
        used_keys = {key for model in {type(tool) for tool in tools.values()} for key in model.model_fields}
        diagnostics = [
            ((key,), "no tool here is of a type that has this key; remove it") for key in shared.keys() - used_keys
        ]
    if diagnostics:
        raise manifest_source.build_error(diagnostics)
    return list(tools.values()), specs


def _check_cross_references(manifest: Manifest) -> list[tuple[KeyPath, str]]:
    reads = {tool.tool_id: tool for tool in manifest.tools if isinstance(tool, BackendEntry) and not tool.is_write}
    diagnostics: list[tuple[KeyPath, str]] = []
    for index, tool in enumerate(manifest.tools):
        if not isinstance(tool, BackendEntry):
            continue
        if tool.reconcile and tool.reconcile.tool and tool.reconcile.tool not in reads:
            diagnostics.append((("tools", index, "reconcile"), f"{tool.reconcile.tool} is not a read of this manifest"))
        elif tool.reconcile and tool.reconcile.tool and reads[tool.reconcile.tool].user_auth != tool.user_auth:
            message = f"{tool.reconcile.tool} must have the same `on_behalf_of` auth as the write that it looks up"
            diagnostics.append((("tools", index, "reconcile"), message))
        if isinstance(tool.map, str) and not manifest.head.functions:
            diagnostics.append((("tools", index, "map"), "it names a function, so add `functions: FILE.py` at the top"))
        address = manifest.resolve_address(tool)
        if address and tool.needs_address and address.partition(":")[0] not in tool.SCHEMES:
            expected_schemes = " or ".join(f"{scheme}://" for scheme in tool.SCHEMES)
            diagnostics.append(
                (("tools", index, "base_url"), f"{tool.tool_id} needs an address that starts {expected_schemes}")
            )
        if address and "?" in address and not tool.ALLOWS_QUERY:
            message = "this address may not hold ?; put a fixed query in the tool's endpoint, and a key in auth"
            diagnostics.append((("tools", index, "base_url"), message))
    return diagnostics
