"""Run a connector's test cases without the platform. The backend is stubbed unless the run is live."""

import secrets
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, TypeAdapter, ValidationError

from reach.manifest.diagnostics import ManifestSource, explain_validation_error, list_model_keys
from reach.manifest.values import Json, Text, convert_yaml_numbers
from reach.protocol.errors import InvalidInput, ReachError
from reach.protocol.expressions import ExpressionError, evaluate_condition, format_text
from reach.protocol.intent import StatedIdentity, StrictModel
from reach.protocol.result import Outcome
from reach.protocol.tool import ToolSpec
from reach_connector.context import CallContext
from reach_connector.errors import ToolError
from reach_connector.manifest.backend import ManifestBackend
from reach_connector.service.service import DEFAULT_TIMEOUT_S, Service
from reach_connector.tooling.authoring.lint import describe_parameter_errors
from reach_connector.tooling.authoring.stub_backend import NoStubResponseError, StubBackend

PlainObject = Annotated[dict[str, Any], BeforeValidator(convert_yaml_numbers)]
SAMPLE_VALUES = {"string": "1", "integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}


class ConnectorCase(StrictModel):
    tool: str
    name: Text | None = None
    params: PlainObject = {}
    purpose: Text | None = None
    user: Text | PlainObject | None = None
    identity: StatedIdentity | None = None
    session: Text | None = None
    sent: PlainObject | None = None
    status: int = 200
    reply: Json = None
    payload: Json = None
    error: Text | None = None


@dataclass(frozen=True)
class CaseResult:
    tool: str
    case: str
    result: Literal["passed", "failed", "skipped"]
    detail: str


def read_cases(path: Path, service: Service) -> list[ConnectorCase]:
    """Load the cases in `path`. Raise InvalidInput, with the line number, if one is not valid for `service`."""
    try:
        source = ManifestSource(path.read_bytes(), str(path))
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}.") from None
    try:
        cases = TypeAdapter(list[ConnectorCase]).validate_python(source.load_document() or [])
    except ValidationError as error:
        raise source.build_error(list(explain_validation_error(error, list_model_keys(ConnectorCase)))) from None
    runners = service.backend.runners
    for index, case in enumerate(cases):
        if case.tool not in runners:
            raise source.build_error([((index, "tool"), f"the connector runs only {', '.join(list(runners)[:20])}")])
        if not service.manifest and case.model_fields_set & {"sent", "reply", "status"}:
            raise source.build_error(
                [((index,), "sent, status and reply are for manifests; a Python tool really runs")]
            )
    return cases


def _build_sample_params(tool: ToolSpec) -> dict[str, Any] | None:
    """Return valid parameters for `tool` from its probe, examples or types, or None if those are not valid."""
    if tool.probe:
        return tool.probe.params
    params = {}
    for name in tool.parameters.get("required", ()):
        schema = tool.parameters.get("properties", {}).get(name)
        schema = schema if isinstance(schema, dict) else {}
        params[name] = (
            schema.get("examples") or schema.get("enum") or [SAMPLE_VALUES.get(str(schema.get("type")), "1")]
        )[0]
    return None if _find_validation_error(tool, params) else params


def _find_validation_error(tool: ToolSpec, params: dict[str, Any]) -> str:
    """Return why the router would reject `params` for `tool`, or an empty string if they are valid."""
    if errors := describe_parameter_errors(tool.parameters, params):
        return errors
    for constraint in tool.constraints:
        try:
            if not evaluate_condition(constraint.rule, {"params": params}):
                return constraint.message or f"{constraint.rule} does not hold"
        except ExpressionError as error:
            if not isinstance(error.__cause__, KeyError):
                return error.message
    return ""


async def run_cases(service: Service, cases: list[ConnectorCase], *, live: bool) -> list[CaseResult]:
    """Run `cases`, then check each tool that has none. If `live` is set, a manifest's reads go to its backend."""
    specs = {tool.tool_id: tool for tool in service.spec.tools if not tool.plan}
    stub_backend = None
    async with AsyncExitStack() as stack:
        if isinstance(service.backend, ManifestBackend) and not live:
            stub_backend = StubBackend(service.backend)
        else:
            await stack.enter_async_context(service)
        results = []
        for number, case in enumerate(cases, 1):
            label, tool = case.name or f"case {number}", specs[case.tool]
            if live and service.manifest and (tool.effect == "write" or (case.error and _has_stub_response(case))):
                reason = "a write is never sent by a test" if tool.effect == "write" else "it stubs a backend error"
                results.append(CaseResult(case.tool, label, "skipped", reason))
            else:
                results.append(CaseResult(case.tool, label, *await _run_case(service, tool, case, stub_backend)))
        covered_tool_ids = {case.tool for case in cases}
        for tool_id, tool in specs.items():
            if tool.probe and not stub_backend and (live or tool_id not in covered_tool_ids):
                probe_error = await service.probe(tool_id)
                results.append(CaseResult(tool_id, "probe", "failed" if probe_error else "passed", probe_error or ""))
            elif tool_id in covered_tool_ids:
                continue
            elif stub_backend and (params := _build_sample_params(tool)) is not None:
                result = await _run_case(service, tool, ConnectorCase(tool=tool_id, params=params), stub_backend)
                results.append(CaseResult(tool_id, "sample", *result))
            else:
                results.append(CaseResult(tool_id, "", "skipped", "it has no case"))
    return results


def _has_stub_response(case: ConnectorCase) -> bool:
    return bool(case.model_fields_set & {"reply", "status"})


async def _run_case(
    service: Service, tool: ToolSpec, case: ConnectorCase, stub_backend: StubBackend | None
) -> tuple[Literal["passed", "failed"], str]:
    timeout_s = tool.timeout_s or (None if tool.job else DEFAULT_TIMEOUT_S)
    ctx = CallContext(
        secrets.token_hex(16),
        agent="test",
        user=case.user,
        identity=case.identity.to_identity() if case.identity else None,
        session=case.session,
        purpose=case.purpose,
        timeout_s=timeout_s,
    )
    if stub_backend:
        stub_backend.set_response((case.status, case.reply) if _has_stub_response(case) else None)
    outcome: Outcome | ReachError
    try:
        if validation_error := _find_validation_error(tool, case.params):
            raise ToolError(validation_error, code="bad_parameters")
        if case.purpose and case.purpose not in tool.purposes:
            raise ToolError(f"{tool.tool_id} has no purpose {case.purpose}", code="unknown_purpose")
        outcome = await service.call(tool.tool_id, case.params, ctx)
    except ReachError as error:
        outcome = error
    if stub_backend and case.sent is not None:
        sent = {key: stub_backend.sent_request.get(key) for key in case.sent}
        if isinstance(expected_headers := case.sent.get("headers"), dict) and stub_backend.sent_request:
            sent["headers"] = {
                name: stub_backend.sent_request["headers"].get(name.lower()) for name in expected_headers
            }
        if sent != case.sent:
            return "failed", f"expected to send {format_text(case.sent)}, and sent {format_text(sent)}"
    if isinstance(outcome, NoStubResponseError):
        if case.error or "payload" in case.model_fields_set:
            return "failed", "the request would be sent, so the case needs a `reply` to check"
        return "passed", outcome.message
    # A live backend's data changes, so a payload that was written for a stub response is not compared with it.
    return _check_outcome(case, outcome, exact=bool(stub_backend) or not _has_stub_response(case))


def _check_outcome(
    case: ConnectorCase, outcome: Outcome | ReachError, *, exact: bool
) -> tuple[Literal["passed", "failed"], str]:
    if isinstance(outcome, ReachError):
        is_expected = case.error and (case.error == outcome.code or case.error in outcome.message)
        return "passed" if is_expected else "failed", f"{outcome.code}: {outcome.message}"
    actual = format_text(outcome.payload)
    if case.error:
        return "failed", f"expected the error {case.error!r}, and got {actual}"
    if outcome.warnings and not outcome.partial:
        return "failed", "; ".join(outcome.warnings)
    if exact and "payload" in case.model_fields_set and outcome.payload != case.payload:
        return "failed", f"expected {format_text(case.payload)}, and got {actual}"
    return "passed", actual[:200]
