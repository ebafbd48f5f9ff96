"""The events that the ledger's state machine accepts, and the commands that it emits."""

from typing import Any

import msgspec

from reach.domain.budgets.usage import Charge, Reservation
from reach.domain.ledger.entry import Compensation, Entry
from reach.domain.saga import model as saga
from reach.protocol.call import ApprovalRequirement, Call
from reach.protocol.result import Approval, Outcome, Result
from reach.protocol.worker import Lease, LeaseRenewal, OutcomeReport, ReconciliationResult

# The current policy decision: a refusal, the required approval, or None if the entry may start.
type Authorization = Outcome | ApprovalRequirement | None


class EntryEvent(msgspec.Struct, frozen=True, gc=False):
    pass


class Admitted(EntryEvent, frozen=True):
    authorization: Authorization
    is_background: bool = False  # Its caller waits only for a first result.


class Refused(EntryEvent, frozen=True):
    outcome: Outcome


class Resent(EntryEvent, frozen=True):
    """A call arrived for an id that has an entry, which it cannot reopen."""

    call: Call


class ResultAwaited(EntryEvent, frozen=True):
    """A process that reads the result shard `shard`, or no shard, has looked the entry up."""

    shard: str | None


class ApprovalDecided(EntryEvent, frozen=True):
    approval: Approval
    approver_roles: list[str]
    authorization: Authorization


class StepReleased(EntryEvent, frozen=True):
    authorization: Authorization


class Claimed(EntryEvent, frozen=True):
    nonce: str
    retry: int
    worker: str
    attempt: int
    authorization: Authorization
    reservation: Reservation | None = None  # For the first claim of a write under a budget.


class LeaseRenewed(EntryEvent, frozen=True):
    renewal: LeaseRenewal


class OutcomeReported(EntryEvent, frozen=True):
    report: OutcomeReport


class FindingReported(EntryEvent, frozen=True):
    finding: ReconciliationResult


class NextStepClaimed(EntryEvent, frozen=True):
    reach_id: str


class StepReplied(EntryEvent, frozen=True):
    """A plan's unclaimed read answered on `reach.steps`."""

    result: Result


class TimerFired(EntryEvent, frozen=True):
    authorization: Authorization  # For a scheduled start.
    enforce_lease_expiry: bool  # False while workers may have had no hub at which to renew.


class CancelRequested(EntryEvent, frozen=True):
    includes_followers: bool = False


class Settled(EntryEvent, frozen=True):
    happened: bool
    payload: Any
    by: str


class ActionRecorded(EntryEvent, frozen=True):
    action_key: str


class CompensationResolved(EntryEvent, frozen=True):
    """An operator has resolved the step that this entry compensates."""

    by: str


class UndoAssigned(EntryEvent, frozen=True):
    undo_step: str
    compensation: Compensation | None


class Compensated(EntryEvent, frozen=True):
    """The compensation of this write has succeeded."""


class LeaderUpdated(EntryEvent, frozen=True):
    """For a new entry, this makes it a follower of `leader`."""

    leader: Entry


class FollowerJoined(EntryEvent, frozen=True):
    reach_id: str


class FollowerCanceled(EntryEvent, frozen=True):
    reach_id: str


class PlanStatusChanged(EntryEvent, frozen=True):
    pass


class PlanFinished(EntryEvent, frozen=True):
    outcome: Outcome


class PayloadStored(EntryEvent, frozen=True):
    url: str


class OutcomeRestored(EntryEvent, frozen=True):
    """After a database restore, the log has this final result of the entry."""

    result: Result


class ChargesRestored(EntryEvent, frozen=True):
    """After a database restore, the write may have run without its charges in the backup."""

    charges: list[Charge]


class ProgressLost(EntryEvent, frozen=True):
    """After a database restore, the entry may have run and the log has no outcome."""


class EntryCommand(msgspec.Struct, frozen=True, gc=False):
    pass


class PublishResult(EntryCommand, frozen=True):
    recipient: Call | None = None  # Otherwise the entry's own call.


class RejectReusedId(EntryCommand, frozen=True):
    call: Call


class SendInvocation(EntryCommand, frozen=True):
    pass


class RequestApproval(EntryCommand, frozen=True):
    pass


class GrantLease(EntryCommand, frozen=True):
    lease: Lease


class AdvanceSaga(EntryCommand, frozen=True):
    event: saga.SagaEvent


class MarkCompensated(EntryCommand, frozen=True):
    reach_id: str


class UpdateFollowers(EntryCommand, frozen=True):
    pass


class ReadmitFollowers(EntryCommand, frozen=True):
    reach_ids: list[str]


class LeaveLeader(EntryCommand, frozen=True):
    leader_reach_id: str


class ReportContradiction(EntryCommand, frozen=True):
    late_status: str
