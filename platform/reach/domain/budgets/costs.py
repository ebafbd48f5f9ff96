"""What a write costs under each of its budgets, and which counter it is charged to."""

import hashlib
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from reach.domain.budgets.amounts import parse_amount, parse_number
from reach.domain.budgets.budget import Budget
from reach.domain.policy.evaluation import evaluate_call_condition
from reach.protocol import json_codec
from reach.protocol.expressions import Evaluation, ExpressionError
from reach.protocol.result import Outcome, build_rejected_outcome
from reach.protocol.sensitive import is_credential_field

BAD_BUDGET_VALUE = "bad_budget_value"
ONE = Decimal(1)


class Cost(NamedTuple):
    budget: Budget
    amount: Decimal
    per: Any  # The value of `budget.per`, or None if the budget has one counter.

    @property
    def can_fit(self) -> bool:
        """Whether it fits an unused counter."""
        return self.amount <= self.budget.limit


def normalize_per_value(value: Any) -> Any:
    """Return one form for the spellings that a backend may take as the same id: 7, 7.0, "007"; "C-1", " c-1".

    Raise ValueError for a value that identifies nothing.
    """
    if isinstance(value, list) and value:
        return [normalize_per_value(item) for item in value]
    if isinstance(value, dict) and value:
        return {key: normalize_per_value(value[key]) for key in sorted(value)}
    if isinstance(value, str | bool):
        value = unicodedata.normalize("NFKC", str(value)).casefold().strip()
    if (number := parse_number(value)) is not None:
        # Not `normalize`, which rounds to the context's precision.
        sign, digits, exponent = number.as_tuple()
        significant = "".join(map(str, digits)).rstrip("0")
        return f"{'-' * sign}{significant}e{int(exponent) + len(digits) - len(significant)}" if significant else "0"
    if not (isinstance(value, str) and value):
        raise ValueError("must not be null or empty")
    return value


def build_counter_key(budget: Budget, per: Any, period_end: float) -> str:
    """Return the key of a counter. No view shows it, because a sensitive `per` could be guessed from it."""
    content = json_codec.encode([budget.counter_id, int(period_end), None if per is None else normalize_per_value(per)])
    return hashlib.sha256(content).hexdigest()[:32]


def reads_sensitive_field(source: str | None, sensitive_names: Collection[str]) -> bool:
    """Return True if the expression `source` names a sensitive field or a credential."""
    return any(is_credential_field(name, "") for name in re.findall(r"\w+", source or "")) or any(
        re.search(rf"(?<!\w){re.escape(name)}(?!\w)", source or "") for name in sensitive_names
    )


def _is_counted(budget: Budget, variables: Mapping[str, Any]) -> bool:
    try:
        return budget.when is None or evaluate_call_condition(budget.when, variables)
    except ExpressionError:
        return True  # As for a rule, a condition that cannot be evaluated has the more restrictive effect.


def compute_costs(budgets: Sequence[Budget], variables: Mapping[str, Any]) -> list[Cost] | Outcome:
    """Return the cost under each of `budgets` that counts the write, or a refusal, which quotes no value."""
    evaluation, costs = Evaluation(variables), []
    for budget in budgets:
        if not _is_counted(budget, variables):
            continue
        source, amount, per = "", ONE, None
        try:
            if source := budget.amount or "":
                amount = parse_amount(evaluation.evaluate_expression(source))
            if source := budget.per or "":
                normalize_per_value(per := evaluation.evaluate_expression(source))
        except ExpressionError as error:
            return _build_refusal(budget, source, "is missing" if error.missing_key else "cannot be evaluated")
        except ValueError as error:
            return _build_refusal(budget, source, str(error))
        costs.append(Cost(budget, amount, per))
    return costs


def _build_refusal(budget: Budget, source: str, problem: str) -> Outcome:
    message = f"The budget {budget.name} cannot count this write: {source} {problem}."
    parameter = re.fullmatch(r"params\.([\w.]+)", source)
    return build_rejected_outcome("invalid", BAD_BUDGET_VALUE, message, fields=parameter and {parameter[1]: problem})
