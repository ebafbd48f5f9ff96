"""Build the tools of the selected operations, and validate each as a manifest entry."""

from collections import Counter
from itertools import compress
from typing import Any

from pydantic import ValidationError

from reach.manifest.diagnostics import explain_validation_error, list_model_keys
from reach.manifest.tool_types import TOOL_TYPES
from reach.protocol import limits
from reach.protocol.errors import InvalidInput, describe_validation_error
from reach_connector.auth import find_plugin
from reach_connector.tooling.authoring.examples import find_invalid_examples
from reach_connector.tooling.importers.models import (
    ImportReport,
    JsonObject,
    ManifestDraft,
    SourceOperation,
    UnsupportedOperationError,
)
from reach_connector.tooling.importers.naming import (
    assign_tool_ids,
    build_name_and_description,
    format_description,
    format_group_name,
)
from reach_connector.tooling.importers.overlays import EDITS_KEY
from reach_connector.tooling.importers.risk_detection import find_dangers, find_sensitive_fields
from reach_connector.tooling.importers.selection import select_operations


def build_tools(draft: ManifestDraft, report: ImportReport) -> list[JsonObject]:
    # Ids are assigned before the selection, so that choosing more operations later renames no tool.
    ids = assign_tool_ids(draft.service, [(operation.label, operation.name) for operation in draft.operations])
    selected = list(
        compress(zip(ids, draft.operations, strict=True), select_operations(draft.options, draft.operations))
    )
    report.excluded_count = len(ids) - len(selected)
    draft.operations = [operation for _, operation in selected]
    built: dict[str, tuple[JsonObject, SourceOperation]] = {}
    for tool_id, operation in selected:
        try:
            if tool_id in built:
                raise UnsupportedOperationError("it is described twice")
            if len(built) == limits.TOOLS_PER_SERVICE:
                raise UnsupportedOperationError(f"a service is limited to {limits.TOOLS_PER_SERVICE} tools")
            built[tool_id] = _validate_tool(_complete_tool(tool_id, operation, draft), draft), operation
        except InvalidInput:
            raise
        except Exception as error:
            report.skipped.append(
                {
                    "operation": format_description(operation.label, 2000),
                    "reason": format_description(_describe_skip_reason(error), 1000),
                }
            )
    _distinguish_descriptions(list(built.values()))
    return [_apply_edits(tool, operation, draft) for tool, operation in built.values()]


def _complete_tool(tool_id: str, operation: SourceOperation, draft: ManifestDraft) -> JsonObject:
    """Build the tool of `operation`, and add the keys that do not depend on the description's format."""
    keys = operation.build_tool()
    tool: JsonObject = {"tool_id": tool_id, **{key: keys.pop(key) for key in ("name", "description") if key in keys}}
    if subgroup := next(filter(None, map(format_group_name, operation.tags)), None):
        tool["group"] = f"{draft.service}/{subgroup}"
    tool["effect"] = keys.pop("effect", "write")
    if dangers := list(dict.fromkeys([*keys.pop("dangers", ()), *find_dangers(tool | keys, operation.name)])):
        tool["dangers"] = dangers
    tool |= keys
    if sensitive := find_sensitive_fields(tool):
        tool["sensitive"] = sensitive
    # An example that the tool refuses would mislead a model.
    properties = tool["parameters"].get("properties", {})
    for name, example in list(find_invalid_examples(tool["parameters"])):
        properties[name] = {
            **properties[name],
            "examples": [other for other in properties[name]["examples"] if other != example],
        }
    return tool


def _distinguish_descriptions(tools: list[tuple[JsonObject, SourceOperation]]) -> None:
    """Prefix duplicate descriptions with the operation name. Some frameworks reuse one for a whole resource."""
    counts = Counter(tool["description"] for tool, _ in tools)
    for tool, operation in tools:
        operation_name = build_name_and_description(operation.name, None)["description"]
        if counts[tool["description"]] > 1 and operation_name != tool["description"]:
            tool["description"] = f"{operation_name}. {tool['description']}"


def _apply_edits(tool: JsonObject, operation: SourceOperation, draft: ManifestDraft) -> JsonObject:
    """Return `tool` with the `x-reach` keys of `operation` applied. A null removes a key."""
    if not operation.edits:
        return tool
    try:
        return _validate_tool(
            {key: value for key, value in (tool | operation.edits).items() if value is not None}, draft
        )
    except ValidationError as error:
        errors = "; ".join(
            f"{'.'.join(map(str, path))}: {message}"
            for path, message in explain_validation_error(error, list_model_keys(*TOOL_TYPES.values()))
        )
    except (UnsupportedOperationError, ValueError) as error:
        errors = str(error)
    raise InvalidInput(f"The overlay's {EDITS_KEY} for {operation.label} is not valid: {errors}")


def _describe_skip_reason(error: Exception) -> str:
    if isinstance(error, UnsupportedOperationError):
        return str(error)
    if isinstance(error, ValidationError):
        return f"it does not make a valid tool: {describe_validation_error(error)}"
    if isinstance(error, RecursionError):
        return "its description nests without end"
    return f"its description is malformed ({type(error).__name__}: {error})"


def _validate_tool(tool: JsonObject, draft: ManifestDraft) -> JsonObject:
    if limits.exceeds_depth(tool, limits.DOCUMENT_NESTING - 10):
        raise UnsupportedOperationError(f"its schemas nest over {limits.DOCUMENT_NESTING - 10} levels")
    protocol = tool.get("type", "http")
    if protocol not in TOOL_TYPES:
        raise UnsupportedOperationError(f"`type` is one of {', '.join(TOOL_TYPES)}")
    entry: Any = TOOL_TYPES[protocol].model_validate({key: value for key, value in tool.items() if key != "type"})
    if draft.base_url and entry.needs_address and draft.base_url.partition(":")[0].lower() not in entry.SCHEMES:
        raise InvalidInput(
            f"For {protocol}, --endpoint starts with {' or '.join(f'{scheme}://' for scheme in entry.SCHEMES)}."
        )
    entry.check_consistency()
    for block in entry.auth:
        find_plugin(block.type).model_validate(block.model_extra)
    if len(entry.build_contract(draft.service, "1.0.0").model_dump_json().encode()) > limits.TOOL_BYTES:
        if tool.pop("returns", None):
            return _validate_tool(tool, draft)
        raise UnsupportedOperationError(f"its parameters are over a tool's limit of {limits.TOOL_BYTES} bytes")
    return tool
