"""Validates a whole plan (its graph, references and policy) before any step runs."""

import dataclasses
import re
from graphlib import CycleError, TopologicalSorter
from typing import Any

from reach.domain.catalog.state import Catalog, ToolVersion
from reach.domain.decision.calls import (
    authorize_call,
    build_invalid_parameters_outcome,
    decide_call,
    is_purpose_known,
    resolve_tool_version,
)
from reach.domain.decision.parameters import coerce_parameters, find_schema_errors
from reach.domain.decision.verdict import DecisionContext, DecisionDefaults, Verdict
from reach.protocol import expressions
from reach.protocol.call import PlannedStep, ValidatedPlan
from reach.protocol.expression_identity import find_missing_identities, get_identity_hint
from reach.protocol.expressions import STRING_LITERAL, Evaluation, ExpressionError
from reach.protocol.intent import Snapshot, Step
from reach.protocol.result import Outcome, build_rejected_outcome
from reach.protocol.tool import NamedPlan, Recheck

# Matches a string literal, to skip it; or `steps`, then the step id, then the field name.
REFERENCE = re.compile(
    rf"""{STRING_LITERAL}|(?<![\w.])(steps)\b"""
    r"""(?:\s*\.\s*(\w+)|\s*\[\s*["']([\w-]+)["']\s*\])?(?:\s*\.\s*(\w+)\b(?!\s*\())?"""
)


class InvalidPlanError(Exception):
    def __init__(self, step: str | None, outcome: Outcome | str) -> None:
        self.outcome = build_rejected_outcome("invalid", "bad_plan", outcome) if isinstance(outcome, str) else outcome
        assert self.outcome.error
        if step:
            self.outcome.error.step = step
            self.outcome.error.message = f"Step {step}: {self.outcome.error.message}"


def get_condition(step: Step) -> str | None:
    """Return `step.when` without its optional ${…} wrapper."""
    return step.when and re.sub(r"^\s*\$\{(.*)\}\s*$", r"\1", step.when, flags=re.S)


def find_references(template: Any, *sources: str | None) -> list[tuple[str, str]]:
    """Return the (step id, field) pairs that `template` and `sources` refer to. Raise ExpressionError."""
    references = []
    for source in filter(None, (*expressions.iter_embedded_expressions(template), *sources)):
        expressions.check_variable_names(source, ("steps", "params", "user", "identity"))
        for is_reference, dotted, quoted, field in REFERENCE.findall(source):
            if is_reference and not (dotted or quoted):
                raise ExpressionError(f"{source!r} must name its step, as steps.NAME or steps['NAME']")
            if is_reference:
                references.append((dotted or quoted, field))
    return references


def build_step_context(
    plan_context: DecisionContext, step: Step | PlannedStep, catalog: Catalog, defaults: DecisionDefaults
) -> DecisionContext:
    """Return the context for `step`: its own version range, and the plan's purpose if its tool knows that purpose."""
    context = dataclasses.replace(plan_context, version=step.version, purpose=step.purpose)
    if plan_context.purpose and not step.purpose:
        tool_version = resolve_tool_version(step.tool, context, catalog, defaults).tool_version
        if tool_version and is_purpose_known(plan_context.purpose, context.agent, tool_version, catalog):
            context.purpose = plan_context.purpose
    return context


def find_compensation_version(tool_version: ToolVersion, catalog: Catalog) -> ToolVersion | None:
    """Return the tool that compensates `tool_version`, preferring the one in the same release."""
    tool_id = tool_version.spec.compensate.tool if tool_version.spec.compensate else ""
    return catalog.tools[tool_version.release_name].get(tool_id) or catalog.select_tool_version(tool_id)


def _sort_steps(definition: NamedPlan) -> list[tuple[Step, list[str]]]:
    """Return each step with its dependencies, in topological order and otherwise in declaration order."""
    steps = {step.id: step for step in definition.steps}
    if len(steps) < len(definition.steps):
        raise InvalidPlanError(None, "Two steps share an id; give each its own.")
    dependencies = {}
    for step in definition.steps:
        try:
            references = [name for name, _ in find_references(step.params, get_condition(step))]
        except ExpressionError as error:
            raise InvalidPlanError(step.id, error.message) from None
        dependencies[step.id] = list(dict.fromkeys([*step.after, *references]))
        if missing := [name for name in dependencies[step.id] if name not in steps]:
            raise InvalidPlanError(step.id, f"it refers to {missing[0]!r}, which is not a step of this plan.")
    sorter = TopologicalSorter(dependencies)
    try:
        sorter.prepare()
    except CycleError as error:
        raise InvalidPlanError(
            None, f"The steps wait for each other in a cycle: {' -> '.join(error.args[1])}."
        ) from None
    position = {name: index for index, name in enumerate(steps)}
    ordered, ready = [], list[str]()
    while sorter.is_active():
        ready = sorted([*ready, *sorter.get_ready()], key=position.__getitem__)
        ordered.append(name := ready.pop(0))
        sorter.done(name)
    return [(steps[name], dependencies[name]) for name in ordered]


def _check_step(
    step: Step,
    variables: Evaluation,
    context: DecisionContext,
    catalog: Catalog,
    defaults: DecisionDefaults,
    now: float,
) -> Verdict:
    """Decide `step` fully if all its parameters are known, and otherwise check those that are."""
    known_params = {}
    for name, template in step.params.items():
        try:
            if not find_references(template):
                known_params[name] = variables.render_template(template)
        except ExpressionError as error:
            if not step.when:
                raise InvalidPlanError(step.id, error.message) from None
    if len(known_params) == len(step.params):
        return decide_call(step.tool, known_params, context, catalog, defaults, now)
    verdict = resolve_tool_version(step.tool, context, catalog, defaults)
    if verdict.rejection or verdict.tool_version is None:
        return verdict
    schema = verdict.tool_version.spec.parameters
    unresolved_names = step.params.keys() - known_params.keys()
    errors = find_schema_errors(
        verdict.tool_version, coerce_parameters(known_params, schema, schema) | dict.fromkeys(unresolved_names)
    )
    definite_errors = {
        name: error
        for name, error in errors.items()
        if error == "is not a parameter" or name.partition(".")[0] not in {*unresolved_names, "params"}
    }
    if definite_errors:
        raise InvalidPlanError(step.id, build_invalid_parameters_outcome(verdict.tool_version, definite_errors))
    return authorize_call(verdict, None, context, catalog, defaults, now)


def _check_user(step: Step, context: DecisionContext) -> None:
    for source in filter(None, (*expressions.iter_embedded_expressions(step.params), get_condition(step))):
        for name in find_missing_identities(source, {"user": context.user, "identity": context.identity}):
            message = f"{source!r} reads {name}, and the call has none. {get_identity_hint(name)}"
            raise InvalidPlanError(step.id, build_rejected_outcome("invalid", f"{name}_required", message))


def _check_fields(
    step_id: str | None, references: list[tuple[str, str]], tool_versions: dict[str, ToolVersion]
) -> None:
    for name, field in references:
        if name not in tool_versions:
            raise InvalidPlanError(step_id, f"The output refers to {name!r}, which is not a step of this plan.")
        returns = tool_versions[name].spec.returns or {}
        fields = returns.get("properties")
        if field and fields and field not in fields and not returns.get("additionalProperties"):
            raise InvalidPlanError(step_id, f"{name} returns no field {field!r}; it returns {', '.join(fields)}.")


def check_plan(
    definition: NamedPlan,
    params: dict[str, Any],
    context: DecisionContext,
    snapshot: Snapshot,
    ttl_s: float,
    catalog: Catalog,
    defaults: DecisionDefaults,
    now: float,
) -> ValidatedPlan:
    """Return the executable plan for `definition`. Raise InvalidPlanError if any step is invalid or denied."""
    context = dataclasses.replace(context, snapshot=snapshot, affinity_key=snapshot.id)
    # One evaluation budget for the whole plan, so that the time of its check is bounded.
    variables = Evaluation({"params": params, **context.build_user_variables()})
    planned_steps, tool_versions, releases = [], {}, set()
    for step, dependencies in _sort_steps(definition):
        _check_user(step, context)
        step_context = build_step_context(context, step, catalog, defaults)
        verdict = _check_step(step, variables, step_context, catalog, defaults, now)
        if verdict.rejection or verdict.tool_version is None:
            raise InvalidPlanError(step.id, verdict.rejection or "its tool cannot be found.")
        tool_version = tool_versions[step.id] = verdict.tool_version
        spec, compensation = tool_version.spec, find_compensation_version(tool_version, catalog)
        if spec.plan:
            raise InvalidPlanError(
                step.id, f"{step.tool} is itself a plan, and plans do not nest; list its steps here."
            )
        if spec.compensate and (compensation is None or compensation.spec.plan):
            raise InvalidPlanError(
                step.id, f"it could not be undone, as {spec.compensate.tool} is not a published tool."
            )
        _check_fields(step.id, find_references(step.params, get_condition(step)), tool_versions)
        releases |= {tool_version.release_name, (compensation or tool_version).release_name}
        planned_steps.append(
            PlannedStep(
                **{**step.__dict__, "after": dependencies, "when": get_condition(step)},
                effect=spec.effect,
                undoable=spec.compensate is not None,
                strict=spec.strict,
                as_of=spec.snapshot == "as_of",
                recheck=spec.snapshot.recheck if isinstance(spec.snapshot, Recheck) else None,
            )
        )
    try:
        _check_fields(None, find_references(definition.output), tool_versions)
    except ExpressionError as error:
        raise InvalidPlanError(None, error.message) from None
    return ValidatedPlan(
        steps=planned_steps,
        sequential=definition.mode == "sequential",
        params=params,
        output=definition.output,
        snapshot=snapshot,
        ttl_s=ttl_s,
        releases=sorted(releases),
    )
