"""Applies the coordinator's inputs to the ledger: the router's commands, replies to plans' reads, and timers."""

from reach.domain.ledger import events
from reach.domain.ledger.entry import create_entry
from reach.domain.ledger.sync_validation import restrict_outcome
from reach.protocol.call import Command
from reach.protocol.result import Result
from reach.storage.ledger.unit_of_work import LedgerUnitOfWork


async def apply_command(unit: LedgerUnitOfWork, command: Command) -> None:
    """Admit or refuse the call of `command`, unless the ledger has already decided it."""
    call = command.call
    if not await unit.deduplicate_call(call):
        return
    if command.outcome:
        await unit.apply_event(create_entry(call, unit.now), events.Refused(command.outcome))
        return
    entry = create_entry(call, unit.now, command.target, command.plan, not_before=command.not_before)
    if not await unit.coalesce_write(entry):
        is_background = bool(call.other_fields and call.other_fields.get("background"))
        # A named plan has no claim of its own, and the command may have waited in its topic.
        authorization = unit.authorize_entry(entry) if command.plan and call.tool else None
        await unit.apply_event(entry, events.Admitted(authorization or command.approval, is_background))


async def apply_step_reply(unit: LedgerUnitOfWork, result: Result) -> None:
    if entry := await unit.transaction.get(result.reach_id):
        await unit.apply_event(entry, events.StepReplied(restrict_outcome(result)))


async def fire_timer(unit: LedgerUnitOfWork, reach_id: str, *, enforce_lease_expiry: bool) -> None:
    if entry := await unit.transaction.get(reach_id):
        authorization = unit.authorize_entry(entry) if entry.timer == "scheduled_start" else None
        await unit.apply_event(entry, events.TimerFired(authorization, enforce_lease_expiry))
