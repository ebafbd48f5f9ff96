"""Builds the call that compensates a write."""

from reach.domain.catalog.state import Catalog
from reach.domain.decision.parameters import check_parameters
from reach.domain.ledger.action_rules import RESULT_REFERENCE, find_tool_version
from reach.domain.ledger.entry import Compensation, Entry
from reach.protocol import expressions
from reach.protocol.call import Target
from reach.protocol.expressions import ExpressionError
from reach.protocol.result import Outcome, build_rejected_outcome


def build_compensation_target(
    write: Entry | None, compensation: Compensation | None, catalog: Catalog
) -> Target | Outcome:
    """Return the target that compensates `write`, or a refusal.

    Its only inputs are the declaration in `compensation`, and the parameters and result of `write`.
    """
    if not (compensation and write and write.target and write.outcome):
        return build_rejected_outcome(
            "failed", "no_compensation", "Its compensating tool was not published when the step ran."
        )
    if write.outcome.payload_url and any(map(RESULT_REFERENCE.search, compensation.params.values())):
        return build_rejected_outcome(
            "invalid", "bad_compensation", "The write's result is too large for an expression to refer to."
        )
    variables = {"params": write.target.params, "result": write.outcome.payload}
    try:
        params = {name: expressions.evaluate(source, variables) for name, source in compensation.params.items()}
    except ExpressionError as error:
        return build_rejected_outcome("invalid", "bad_compensation", error.message)
    if tool_version := find_tool_version(catalog, compensation.target):
        params, errors = check_parameters(tool_version, params)
        if errors:
            return build_rejected_outcome(
                "invalid", "bad_compensation", "; ".join(f"{name} {message}" for name, message in errors.items())
            )
    return compensation.target.replace(params=params)
