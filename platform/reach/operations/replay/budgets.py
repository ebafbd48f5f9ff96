"""Charges past writes to proposed budgets, in the order in which they started."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from reach.domain.budgets.costs import Cost, compute_costs
from reach.domain.budgets.usage import EXCESS_PREFIX, BudgetUsage, Charge, Reservation
from reach.domain.catalog.state import Catalog
from reach.domain.decision.verdict import DecisionContext
from reach.domain.history.aggregate import CallAggregate
from reach.domain.saga.state_machine import proves_compensation
from reach.protocol.call import Call
from reach.protocol.result import Outcome, Result


class BudgetVerdict(NamedTuple):
    verdict: str  # allowed, awaiting_approval, denied or invalid
    budget: str | None = None


class _PastWrite(NamedTuple):
    at: float
    call: Call
    costs: Sequence[Cost] | Outcome | None  # None for a compensation, which releases `call.undoes`.
    before: BudgetVerdict = BudgetVerdict("allowed")
    keeps_charges: bool = False


def estimate_start(call: Call, result: Result) -> float:
    return call.routed_at + (result.timings.platform_ms / 1000 if result.timings else 0)


def _find_recorded_verdict(aggregate: CallAggregate, result: Result) -> BudgetVerdict | None:
    """Return what the budgets decided, or None if the write ended before it reached them."""
    if result.error and result.error.budget:
        return BudgetVerdict("denied", result.error.budget.name)
    for _, interim in aggregate.results:
        for warning in interim.warnings or () if interim.status == "awaiting_approval" else ():
            if warning.startswith(EXCESS_PREFIX):
                return BudgetVerdict("awaiting_approval", warning.removeprefix(EXCESS_PREFIX).partition(":")[0])
    return BudgetVerdict("allowed") if result.final and result.started is not False else None


def _summarize_reservation(reservation: Reservation) -> BudgetVerdict:
    if isinstance(refusal := reservation.refusal, Outcome):
        budget = refusal.error.budget if refusal.error else None
        return BudgetVerdict(refusal.status, budget.name if budget else None)
    if refusal and refusal.budgets:
        return BudgetVerdict("awaiting_approval", refusal.budgets[0].name)
    return BudgetVerdict("allowed")


class BudgetSimulation:
    """A write that is no longer stopped is assumed to succeed, and one that newly needs approval to get it."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._writes: list[_PastWrite] = []

    def add_call(self, aggregate: CallAggregate) -> None:
        """Note one call or step, if it is a write that a budget counts or has stopped, or a compensation."""
        call, target, result = aggregate.call, aggregate.target, aggregate.result
        if not (call and target and result) or target.effect != "write" or result.joined:
            return
        requested_tool = (call.other_fields or {}).get("tool")
        at, call = estimate_start(call, result), call.replace(other_fields=None)
        if call.decision and call.decision.by == "compensation":
            if call.undoes and proves_compensation(result):
                self._writes.append(_PastWrite(at, call, None))
            return
        before = _find_recorded_verdict(aggregate, result)
        budgets = self._catalog.get_budgets(call.agent, target.tool, requested_tool)
        if before is None or not (budgets or before.budget) or any(event.masked for event, _ in aggregate.requests):
            return
        context = DecisionContext(call.agent, "", call.user, call.purpose, identity=call.identity)
        costs = compute_costs(budgets, context.build_variables(target.params))
        keeps_charges = before.verdict == "denied" or result.status in ("ok", "unknown")
        self._writes.append(_PastWrite(at, call, costs, before, keeps_charges))

    def iter_changes(self) -> Iterator[tuple[Call, BudgetVerdict, BudgetVerdict]]:
        """Yield each write whose verdict would differ, with the recorded verdict and the new one."""
        usage, held_charges = BudgetUsage({}), dict[str, list[Charge]]()
        for write in sorted(self._writes, key=attrgetter("at")):
            if write.costs is None:
                usage.apply_charges(released=held_charges.pop(str(write.call.undoes), ()))
                continue
            if isinstance(write.costs, Outcome):
                reservation = Reservation(write.costs, [])
            else:
                reservation = usage.decide_write(write.costs, (), write.at)
            after = _summarize_reservation(reservation)
            no_longer_waits = (write.before.verdict, after.verdict) == ("awaiting_approval", "allowed")
            if (write.keeps_charges or no_longer_waits) and not isinstance(reservation.refusal, Outcome):
                held_charges[write.call.reach_id] = reservation.charges
                usage.apply_charges(reserved=reservation.charges)
            if after.verdict != write.before.verdict:
                yield write.call, write.before, after
