"""Restores the ledger changes made since the backup, from the records in Kafka.

A restored ledger lacks some writes that ran, and shows others as waiting. Both kinds would run a second time.

- A call that has a final result in Kafka gets that outcome.
- A write or plan that may have started, and has no outcome, becomes `unknown`. No plan resumes from a stale state.
- A call that cannot have started is left unchanged, or is admitted again.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from reach.domain.history.aggregate import is_id_reused
from reach.domain.history.events import HistoryEvent
from reach.domain.ledger import events, state_machine
from reach.domain.ledger.entry import Entry, create_entry
from reach.domain.ledger.outcomes import list_compensated_ids
from reach.protocol.call import Command, Invocation
from reach.protocol.intent import get_root_id
from reach.protocol.result import FINAL_STATUSES, Result, build_rejected_outcome
from reach.storage.ledger import admission
from reach.storage.ledger.unit_of_work import LedgerUnitOfWork

SELECT_STEPS = "select reach_id from ledger where reach_id > %(plan)s || '.' and reach_id < %(plan)s || '/'"


@dataclass
class EntryHistory:
    """The requests and final results of one reach_id, oldest first."""

    requests: list[Invocation | Command] = field(default_factory=list)
    finals: list[Result] = field(default_factory=list)

    def without_reused_ids(self, entry: Entry | None) -> EntryHistory:
        """Return only the records with the digest of `entry`, or of the first request that was not `id_reused`."""
        reused = {record.digest for record in self.finals if is_id_reused(record)}
        digests = [record.call.digest for record in self.requests if record.call.digest not in reused]
        digest = (entry and entry.call.digest) or next(iter(digests), None)
        return EntryHistory(
            [record for record in self.requests if record.call.digest == digest],
            [record for record in self.finals if record.digest == digest],
        )


def build_histories(log_events: list[HistoryEvent]) -> dict[str, EntryHistory]:
    """Return the history of a call and of each of its steps. A plain read has no ledger entry, and so none."""
    histories: dict[str, EntryHistory] = defaultdict(EntryHistory)
    is_read = False
    for event in log_events:
        match content := event.content:
            case Invocation() if content.claim or content.call.is_step:
                histories[event.reach_id].requests.append(content)
            case Command() if content.kind in ("admit", "refuse") or content.call.is_step or content.plan:
                histories[event.reach_id].requests.append(content)
            case Result(final=True, about=None):
                histories[event.reach_id].finals.append(content)
            case Invocation() | Command():
                is_read = True
    # A result without a request is kept: the call may have waited longer than Kafka's retention.
    return {} if is_read and not any(history.requests for history in histories.values()) else histories


def list_write_events(histories: dict[str, EntryHistory]) -> list[tuple[str, events.EntryEvent]]:
    """Return the events, by reach_id, with which the undo or compensations in `histories` mark other entries.

    Apply them after every entry has been rebuilt.
    """
    marks: list[tuple[str, events.EntryEvent]] = []
    for reach_id, history in histories.items():
        for request in history.requests:
            call = request.call
            if isinstance(request, Command) and request.plan and request.plan.is_undo:
                marks += [
                    (str(step.undoes), events.UndoAssigned(f"{reach_id}.{step.id}", None))
                    for step in request.plan.steps
                ]
            if call.undoes and get_root_id(call.undoes) != get_root_id(reach_id):
                marks.append((call.undoes, events.UndoAssigned(reach_id.partition("~")[0], None)))
            for final in history.finals:
                marks += [(write_id, events.Compensated()) for write_id in list_compensated_ids(call, final)]
    return marks


class LedgerRebuilder:
    def __init__(self, unit: LedgerUnitOfWork, counts: Counter[str]) -> None:
        self._unit = unit
        self._counts = counts

    async def rebuild_call(self, histories: dict[str, EntryHistory]) -> None:
        root = get_root_id(next(iter(histories)))
        changes = [
            await self._rebuild_entry(reach_id, history) for reach_id, history in histories.items() if reach_id != root
        ]
        if await self._rebuild_entry(
            root, histories.get(root, EntryHistory()), steps_changed=any(changes), has_steps=bool(changes)
        ):
            entry = await self._unit.transaction.get(root)
            if changes and entry and entry.state == "ended":
                await self._cancel_waiting_steps(root)

    async def _rebuild_entry(
        self, reach_id: str, history: EntryHistory, *, steps_changed: bool = False, has_steps: bool = False
    ) -> bool:
        """Bring the entry of `reach_id` up to date with `history`. Return True if it was out of date."""
        stored = await self._unit.transaction.get(reach_id)
        history = history.without_reused_ids(stored)
        final = max(history.finals, key=lambda record: (record.attempt, record.revision), default=None)
        entry = self._select_latest_attempt(stored, history, final)
        if entry is None:
            return False
        # Only an attempt that never started can have been followed by another.
        if final and not (final.started is False and final.attempt < entry.call.attempt):
            is_later = (final.attempt, final.revision) > (entry.call.attempt, entry.revision)
            if is_later or entry.status not in FINAL_STATUSES:
                await self._restore_outcome(entry, final)
                return True
        if entry.is_unknown or entry.closed_at is not None:
            return False
        requests = [record for record in history.requests if record.call.attempt >= entry.call.attempt]
        if steps_changed or (entry is not stored and has_steps) or self._may_have_begun(entry, requests):
            await self._end_as_unknown(entry)
        elif entry is not stored and not entry.call.is_step and isinstance(command := requests[-1], Command):
            await admission.apply_command(self._unit, command)
            self._counts["admitted"] += 1
        else:
            return entry is not stored
        return True

    def _select_latest_attempt(self, stored: Entry | None, history: EntryHistory, final: Result | None) -> Entry | None:
        """Return `stored`, or a new entry if `history` has a later attempt."""
        request = max(history.requests, key=lambda record: (record.call.attempt, bool(record.target)), default=None)
        reopened = any(outcome and outcome.started is False for outcome in (stored and stored.outcome, final))
        if request is None or (stored and not (reopened and request.call.attempt > stored.call.attempt)):
            return stored
        not_before = request.not_before if isinstance(request, Command) else None
        return create_entry(
            request.call,
            request.call.received_at,
            request.target,
            not_before=not_before,
            is_compensation=bool(request.call.decision and request.call.decision.by == "compensation"),
        )

    def _may_have_begun(self, entry: Entry, requests: list[Invocation | Command]) -> bool:
        if entry.state == "new" and entry.call.decision and entry.call.decision.by == "undo":
            return True  # Its record is published after its first compensation has been dispatched.
        if not (entry.target and entry.is_write) or entry.state == "joined":
            return False
        # The hub dispatches jobs directly, so one can start without a record in Kafka.
        is_due_job = entry.target.job and (entry.not_before or 0) <= self._unit.now
        return bool(is_due_job) or any(isinstance(record, Invocation) for record in requests)

    async def _restore_outcome(self, entry: Entry, final: Result) -> None:
        await self._unit.apply_event(entry, events.OutcomeRestored(final))
        if final.saga and final.saga.attention:
            # Without its saga it could be neither retried nor resolved.
            await self._end_as_unknown(self._unit.transaction.get_loaded(entry.call.reach_id))
        else:
            self._counts["outcomes"] += 1

    async def _end_as_unknown(self, entry: Entry) -> None:
        # A step's plan gets this event only once it has been rebuilt too, and has no saga left to act on it.
        await self._unit.apply_event(entry, events.ProgressLost())
        self._counts["unknown"] += 1

    async def _cancel_waiting_steps(self, plan: str) -> None:
        transaction = self._unit.transaction
        stopped = events.Refused(
            build_rejected_outcome("canceled", state_machine.LOST_IN_RESTORE, "Its plan was stopped by a restore.")
        )
        for (reach_id,) in await (await transaction.connection.execute(SELECT_STEPS, {"plan": plan})).fetchall():
            if step := await transaction.get(reach_id):
                await self._unit.apply_event(step, stopped)
