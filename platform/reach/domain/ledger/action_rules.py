"""The preconditions of an operator's actions on a ledger entry."""

import re
from typing import Any

from reach.domain.catalog.state import Catalog, ToolVersion
from reach.domain.decision.parameters import check_parameters
from reach.domain.ledger.entry import Entry
from reach.domain.state_tokens import compute_token
from reach.protocol import expressions
from reach.protocol.call import Target
from reach.protocol.expressions import ExpressionError
from reach.protocol.result import FINAL_STATUSES
from reach.protocol.tool import compile_schema

MAX_REPORTED_ERRORS = 10
RESULT_REFERENCE = re.compile(r"\bresult\b")


def compute_state_token(entry: Entry) -> str:
    """Return a digest of what a decision about `entry` depends on. Progress and lease renewals do not change it."""
    saga, requirement = entry.saga, entry.approval_requirement
    steps = saga.steps.values() if saga and saga.phase == "compensating" else ()
    return compute_token(
        entry.call.reach_id,
        entry.created_at,
        entry.state,
        entry.revision,
        requirement and requirement.roles,
        [(step.status, step.compensation_attempts) for step in steps],
        *(budget.name for budget in entry.exceeded_budgets),
    )


def check_decidable(entry: Entry, now: float) -> str | None:
    """Return the reason why `entry` cannot be approved or rejected at `now`, or None."""
    if entry.state == "awaiting_approval":
        return "The call no longer awaits approval; it has timed out." if (entry.timer_at or now) < now else None
    approval = entry.approval
    decision = f" {approval.by} {'approved' if approval.approved else 'rejected'} it." if approval else ""
    return f"The call no longer awaits approval; it is {entry.status}.{decision}"


def check_cancelable(entry: Entry) -> str | None:
    """Return the reason why canceling `entry` would have no effect, or None."""
    if entry.is_compensation:
        return "A compensation cannot be canceled."
    if entry.status in FINAL_STATUSES:
        return f"Nothing was canceled: the {entry.kind} has already ended, with the status {entry.status}."
    if entry.saga and entry.saga.phase == "compensating":
        return "Nothing was canceled: the plan is already compensating its writes."
    if entry.state == "running" and entry.kind == "call":
        return "Nothing was canceled: the call has started, and only a job or a plan can be interrupted."
    return "The job has already been asked to stop." if entry.cancel_requested else None


def check_settleable(entry: Entry) -> str | None:
    """Return the reason why `entry` cannot be settled, or None."""
    if entry.outcome and entry.outcome.saga and entry.outcome.saga.attention:
        return "A flagged plan cannot be settled as a whole. `reach plans show` lists the steps to settle."
    return None if entry.is_unknown else f"Only an unknown write can be settled; this call is {entry.status}."


def find_tool_version(catalog: Catalog, target: Target | None) -> ToolVersion | None:
    return catalog.tools.get(f"{target.service}@{target.service_version}", {}).get(target.tool) if target else None


def list_result_references(entry: Entry) -> dict[str, str]:
    """Return the expression of each parameter that the compensation of `entry` takes from the write's payload."""
    params = entry.compensation.params if entry.compensation else {}
    return {name: source for name, source in params.items() if RESULT_REFERENCE.search(source)}


def find_settlement_errors(entry: Entry, payload: Any, catalog: Catalog) -> list[str]:
    """Return why `payload` cannot be the result of the write `entry`.

    It must match the tool's `returns`, and give valid parameters to the compensation. None passes the first check,
    because an operator may know only that the write happened.
    """
    errors = []
    tool_version = find_tool_version(catalog, entry.target)
    if payload is not None and tool_version and tool_version.spec.returns:
        for error in compile_schema(tool_version.spec.returns, validate_formats=False).iter_errors(payload):
            path = ".".join(["payload", *map(str, error.instance_path)])
            errors.append(f"{path} does not match `returns` of {tool_version.spec.tool_id}: {error.message[:300]}")
            if len(errors) == MAX_REPORTED_ERRORS:
                break
    return errors or _find_compensation_errors(entry, payload, catalog)


def _find_compensation_errors(entry: Entry, payload: Any, catalog: Catalog) -> list[str]:
    references = list_result_references(entry)
    if not (references and entry.compensation):
        return []
    target, params, errors = entry.compensation.target, {}, {}
    for name, source in references.items():
        try:
            params[name] = expressions.evaluate(source, {"params": entry.params, "result": payload})
        except ExpressionError:
            errors[name] = "is not in the payload"
    if tool_version := find_tool_version(catalog, target):
        errors = check_parameters(tool_version, params)[1] | errors
    return [
        f"the compensation {target.tool} takes {name} from {source}, which {message}"
        for name, source in references.items()
        for path, message in errors.items()
        if path.partition(".")[0] == name
    ]
