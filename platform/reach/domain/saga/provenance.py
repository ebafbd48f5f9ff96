"""Trace a step back to an incomplete payload or an unproven write, from which no write may follow.

An incomplete payload affects the steps that refer to it. An unproven write affects all that are ordered after it.
"""

import re
from typing import Any

from reach.domain.saga.model import Saga, StepState
from reach.protocol import expressions
from reach.protocol.call import PlannedStep
from reach.protocol.expressions import ExpressionError
from reach.protocol.result import Error


def _refers_to(name: str, step: PlannedStep, template: Any) -> bool:
    # Plan validation has rejected every other syntax for a step reference.
    reference = re.compile(rf"""\bsteps\s*(\.\s*{name}\b|\[\s*["']{name}["'])""")
    return any(map(reference.search, [step.when or "", *expressions.iter_embedded_expressions(template)]))


def find_partial_source(saga: Saga, step: PlannedStep, template: Any = None) -> str | None:
    """Return the step whose incomplete payload reaches `step` through its `when`, or through `template`."""
    for name in step.after:
        if (source := saga.steps[name].partial_source) and _refers_to(name, step, template):
            return source
    return None


def check_payloads_inline(saga: Saga, step: PlannedStep, template: Any = None) -> None:
    """Raise ExpressionError if `step` refers to a payload that is stored by reference, which would read as null."""
    for name in step.after:
        if saga.steps[name].payload_url and _refers_to(name, step, template):
            raise ExpressionError(f"The result of step {name} is too large for an expression to refer to.")


def find_unproven_source(saga: Saga, step: PlannedStep) -> str | None:
    for name in saga.steps if saga.plan.sequential else step.after:
        if source := saga.steps[name].unproven_source:
            return source
    return None


def build_dependency_error(state: StepState) -> Error | None:
    """Return the error that blocks a write in `state`, or None if its inputs are complete and proven."""
    if state.unproven_source:
        message = f"It follows step {state.unproven_source}, which the backend has accepted but not confirmed."
        return Error(code="unproven_step", message=message)
    if state.partial_source:
        message = f"It depends on step {state.partial_source}, whose result is incomplete. Narrow that step's query."
        return Error(code="partial_step", message=message)
    return None
