"""The budget costs of a ledger entry, and the labels under which its counters are listed."""

from typing import Any

from reach.domain.budgets.costs import Cost, compute_costs, reads_sensitive_field
from reach.domain.catalog.state import Catalog
from reach.domain.decision.verdict import DecisionContext
from reach.domain.ledger.entry import Entry
from reach.domain.ledger.views import mask_request
from reach.protocol import expressions
from reach.protocol.result import Outcome
from reach.protocol.tool import MASK

MAX_LABEL_CHARS = 200


def _build_variables(entry: Entry, params: Any, user: Any) -> dict[str, Any]:
    call = entry.call
    return DecisionContext(call.agent, "", user, call.purpose, identity=call.identity).build_variables(params)


def compute_entry_costs(entry: Entry, catalog: Catalog) -> list[Cost] | Outcome:
    """Return the costs of the write `entry`, or a refusal. A read and a compensation cost nothing."""
    target = entry.target
    if target is None or target.effect != "write" or entry.is_compensation:
        return []
    budgets = catalog.get_budgets(entry.call.agent, target.tool, entry.requested_tool)
    return compute_costs(budgets, _build_variables(entry, target.params, entry.call.user)) if budgets else []


def build_counter_labels(costs: list[Cost], entry: Entry, plan: Entry | None, catalog: Catalog) -> list[str | None]:
    """Return the text of each cost's `per` value, or MASK if it depends on a sensitive value."""
    if all(cost.per is None for cost in costs):
        return [None] * len(costs)
    params, user = mask_request(entry, plan, catalog)
    is_masked = (params, user) != (entry.params, entry.call.user)

    def build_label(cost: Cost) -> str | None:
        if (source := cost.budget.per) is None:
            return None
        try:
            if is_masked and (
                reads_sensitive_field(source, entry.call.sensitive or ())
                or expressions.evaluate(source, _build_variables(entry, params, user)) != cost.per
            ):
                return MASK
        except expressions.ExpressionError:
            return MASK
        text = expressions.format_text(cost.per)[:MAX_LABEL_CHARS]
        return "".join(character if character.isprintable() else " " for character in text)

    return [build_label(cost) for cost in costs]
