"""Decides writes against budget counters, and collects the changes to them.

A counter's stored use is assumed until it has been read. The decisions stand if, when the changes are stored, every
write that was allowed still fits. Otherwise they are all made again, with the values that storing returned. So no
counter is locked while the decisions are made, and none can pass its limit.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import NamedTuple

from reach.domain.budgets.amounts import EXACT, ZERO, format_amount
from reach.domain.budgets.budget import Budget
from reach.domain.budgets.costs import Cost, build_counter_key
from reach.domain.budgets.periods import find_period
from reach.protocol.call import ApprovalRequirement
from reach.protocol.result import BudgetStatus, Outcome, build_rejected_outcome
from reach.protocol.structs import Struct

BUDGET_EXCEEDED = "budget_exceeded"
EXCESS_PREFIX = "This write would exceed the budget "


class Charge(Struct):
    """An amount that a write has reserved in one counter. It is released to the same counter, in the same period."""

    key: str
    amount: str
    counter_id: str
    period_end: float


class Reservation(NamedTuple):
    refusal: Outcome | ApprovalRequirement | None
    charges: list[Charge]  # One for each cost. They apply only if there is no refusal.


class _Excess(NamedTuple):
    cost: Cost
    status: BudgetStatus
    period_end: float


def format_period_end(period_end: float) -> str:
    return datetime.fromtimestamp(period_end, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def compute_remaining(budget: Budget, used: Decimal) -> Decimal:
    return max(EXACT.subtract(budget.limit, used), ZERO)


def describe_excess(status: BudgetStatus) -> str:
    scope = f" for this {status.per}" if status.per else ""
    return (
        f"{EXCESS_PREFIX}{status.name}: {status.remaining} of {status.limit} is left{scope} until {status.resets_at}."
    )


def build_charge(cost: Cost, now: float) -> Charge:
    budget = cost.budget
    period_end = find_period(budget.period, budget.time_zone, now).end
    key = build_counter_key(budget, cost.per, period_end)
    return Charge(key, format_amount(cost.amount), budget.counter_id, period_end)


def _build_denial(excess: _Excess, now: float) -> Outcome:
    can_fit = excess.cost.can_fit
    advice = "Do not repeat it before then" if can_fit else "It is over the limit by itself, so do not repeat it"
    message = f"{describe_excess(excess.status)} Nothing was changed. {advice}; tell the user."
    retry_after_s = round(excess.period_end - now, 3) if can_fit else None
    return build_rejected_outcome("denied", BUDGET_EXCEEDED, message, budget=excess.status, retry_after_s=retry_after_s)


def _build_requirement(excesses: list[_Excess]) -> ApprovalRequirement:
    budgets = [excess.cost.budget for excess in excesses]
    return ApprovalRequirement(
        roles=sorted({budget.approver for budget in budgets if budget.approver}),
        timeout_s=min((budget.approval_timeout for budget in budgets if budget.approval_timeout), default=None),
        budgets=[excess.status for excess in excesses],
    )


class BudgetUsage:
    def __init__(self, stored_use: Mapping[str, Decimal]) -> None:
        """`stored_use` has the counters that have been read, by key. The others are assumed to be zero."""
        self.deltas: dict[str, Decimal] = {}
        self.counters: dict[str, Charge] = {}  # For each key of `deltas`, a charge that describes its counter.
        self.exceeded_budgets: list[Budget] = []  # Once for each write that the budget stopped.
        self._stored_use = stored_use
        self._max_stored_use: dict[str, Decimal] = {}  # The most with which each allowed write fits.
        self._has_unread_excess = False

    def decide_write(self, costs: Sequence[Cost], approved_budgets: Collection[str], now: float) -> Reservation:
        """Decide a write against all its budgets. Only `apply_charges` changes a counter.

        The write may exceed those of `approved_budgets` that go to approval.
        """
        charges = [build_charge(cost, now) for cost in costs]
        excesses, headrooms = [], {}
        for cost, charge in zip(costs, charges, strict=True):
            budget, key = cost.budget, charge.key
            if budget.on_exceed == "approval" and budget.name in approved_budgets:
                continue
            delta, stored = self.deltas.get(key, ZERO), self._stored_use.get(key, ZERO)
            headrooms[key] = EXACT.subtract(budget.limit, EXACT.add(delta, cost.amount))
            if stored > headrooms[key]:
                status = BudgetStatus(
                    name=budget.name,
                    per=budget.per,
                    limit=format_amount(budget.limit),
                    remaining=format_amount(compute_remaining(budget, EXACT.add(stored, delta))),
                    resets_at=format_period_end(charge.period_end),
                )
                excesses.append(_Excess(cost, status, charge.period_end))
        if not excesses:
            for key, headroom in headrooms.items():
                self._max_stored_use[key] = min(headroom, self._max_stored_use.get(key, headroom))
            return Reservation(None, charges)
        # A refusal says what is left, so it must not rest on an assumed value.
        for charge in charges:
            if charge.key not in self._stored_use:
                self._has_unread_excess = True
                self._add_delta(charge, ZERO)
        denials = [excess for excess in excesses if excess.cost.budget.on_exceed == "deny"]
        self.exceeded_budgets += [excess.cost.budget for excess in denials or excesses]
        if denials:
            longest = max(denials, key=lambda excess: (not excess.cost.can_fit, excess.period_end))
            return Reservation(_build_denial(longest, now), charges)
        return Reservation(_build_requirement(excesses), charges)

    def apply_charges(self, *, released: Iterable[Charge] = (), reserved: Iterable[Charge] = ()) -> None:
        for charge in released:
            self._add_delta(charge, Decimal(charge.amount).copy_negate())
        for charge in reserved:
            self._add_delta(charge, Decimal(charge.amount))

    def _add_delta(self, charge: Charge, amount: Decimal) -> None:
        self.deltas[charge.key] = EXACT.add(self.deltas.get(charge.key, ZERO), amount)
        self.counters[charge.key] = charge

    def is_valid(self, stored_use: Mapping[str, Decimal]) -> bool:
        """Return True if the decisions stand, given the use that was stored for each key of `deltas`."""
        return not self._has_unread_excess and all(
            used <= self._max_stored_use.get(key, used) for key, used in stored_use.items()
        )
