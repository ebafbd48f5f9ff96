"""Charges the writes that ran after the backup to their budgets, so that a restore opens no second allowance."""

from reach.domain.budgets.usage import build_charge
from reach.domain.ledger import events
from reach.domain.ledger.budget_costs import build_counter_labels, compute_entry_costs
from reach.domain.ledger.entry import Entry
from reach.operations.replay.budgets import estimate_start
from reach.protocol.result import Outcome, Result
from reach.storage.ledger.unit_of_work import LedgerUnitOfWork


async def restore_charges(
    unit: LedgerUnitOfWork, stored: Entry | None, entry: Entry, finals: list[Result], purged_before: float
) -> None:
    """Charge `entry`, which was rebuilt from the backup's `stored`, even past a limit.

    A write that started before `purged_before` may be missing from the backup's ledger, and is in its counters.
    """
    if stored and stored.held_charges and not entry.charges:  # A later attempt has replaced it.
        unit.budgets.apply_charges(released=stored.held_charges)
    call = entry.call
    had_started = stored and stored.start_count and stored.call.attempt == call.attempt
    is_compensation = call.decision and call.decision.by == "compensation"
    if had_started or is_compensation or entry.leader_id or entry.is_compensated or not entry.may_be_in_effect:
        return
    start_times = (estimate_start(call, final) for final in finals if final.attempt == call.attempt)
    started_at, costs = min(start_times, default=unit.now), compute_entry_costs(entry, unit.catalog)
    if isinstance(costs, Outcome) or not costs or started_at < purged_before:
        return
    charges = [build_charge(cost, started_at) for cost in costs]
    if not call.is_step:  # Its plan no longer shows which of a step's values are sensitive.
        unit.budgets.add_labels(charges, build_counter_labels(costs, entry, None, unit.catalog))
    await unit.apply_event(entry, events.ChargesRestored(charges))
