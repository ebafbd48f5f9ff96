"""One row of the ledger. Times are seconds since the epoch. Only `state_machine.py` changes an entry."""

import re
from typing import Any, Literal, Self

from msgspec import field

from reach.domain.budgets.usage import Charge, describe_excess
from reach.domain.ledger.join_keys import compute_join_key, has_write_effect
from reach.domain.saga.model import Saga
from reach.domain.saga.report import build_interim_outcome, get_interim_status
from reach.domain.saga.state_machine import create_saga
from reach.protocol.call import ApprovalRequirement, Call, Target, ValidatedPlan
from reach.protocol.result import Approval, BudgetStatus, JobProgress, Outcome, Result, Status
from reach.protocol.structs import Struct

REACH_ID = re.compile(r"[0-9a-f]{32}(\..+)?")
EntryState = Literal[
    "new",  # Until its first event. It is never stored.
    "awaiting_approval",
    "approved",  # A step, until its plan has rechecked its reads.
    "queued",  # In PostgreSQL, until `not_before` and, for a job, until a worker has a slot.
    "dispatched",  # On its service's topic.
    "running",
    "joined",  # A follower: it has the outcome of its leader, an identical write.
    "ended",
]
TimerKind = Literal["approval_timeout", "scheduled_start", "dispatch_timeout", "lease_expiry"]
# For stored rows that have `due_at` and no `timer`.
TIMER_BY_STATE: dict[EntryState, TimerKind] = {
    "awaiting_approval": "approval_timeout",
    "queued": "scheduled_start",
    "dispatched": "dispatch_timeout",
    "running": "lease_expiry",
}


class Compensation(Struct):
    """The compensating call of a step, authorized together with the step."""

    target: Target
    params: dict[str, str]
    sensitive: list[str] | None = None


class DeferredWrite(Struct):
    """What a follower runs itself if its leader is canceled before it starts."""

    target: Target | None = None
    plan: ValidatedPlan | None = None


class Entry(Struct):
    call: Call
    state: EntryState
    created_at: float
    target: Target | None = None
    saga: Saga | None = None
    outcome: Outcome | None = None
    revision: int = 0
    closed_at: float | None = None  # None while it is open, unknown or flagged.
    timer: TimerKind | None = None
    timer_at: float | None = field(default=None, name="due_at")
    ttl_s: float = 0  # The time allowed to start, counted from the next dispatch.
    not_before: float | None = None

    requested_tool: str | None = None  # The tool that the agent named, if a purpose redirected the call.
    plan_key_id: str | None = None  # Of a step: the agent's key that signed the plan.
    approval_requirement: ApprovalRequirement | None = field(default=None, name="need")
    approval: Approval | None = None
    approver_roles: list[str] = []
    approved_budgets: list[str] = []  # Those that an approver has let it exceed.
    charges: list[Charge] | None = None  # Reserved by its first claim. See `held_charges`.
    has_late_success: bool = False  # Its worker reported `ok` after it was settled as not having happened.

    nonce: str | None = None  # Of the latest claim. It is the fencing token.
    claim_retry: int = 0  # The highest `Claim.retry` that was answered for `nonce`.
    worker: str | None = None
    next_step: str | None = None  # The reach_id of the step that was claimed with its outcome.
    start_count: int = field(default=0, name="starts")  # Attempts that may have reached the backend.
    lease_expiry_count: int = field(default=0, name="deaths")  # Since the last new checkpoint.
    has_unreported_attempt: bool = False  # An attempt other than the latest may still be running.
    started_at: float | None = None  # Of the latest attempt of a write in a session. It orders an undo.
    stopped_at: float | None = None  # When the latest attempt was first known to have stopped.
    progress: JobProgress | None = None
    checkpoint: Any = None
    cancel_requested: bool = False
    last_action_key: str | None = None  # Identifies the latest operator action, so that its repeat is recognized.
    cancel_deferred: bool = False  # Its caller has canceled it, but followers still need its outcome.

    compensation: Compensation | None = field(default=None, name="undo")
    is_compensation: bool = False
    is_compensated: bool = False  # Its compensation has provably succeeded. Of a plan: an undo compensated a step.
    undo_step: str | None = None  # `PLAN.STEP` of the one undo that may compensate it. It never changes once set.
    join_key: str | None = None
    leader_reach_id: str | None = field(default=None, name="leader")
    leader_id: str | None = None
    deferred_write: DeferredWrite | None = None
    follower_reach_ids: list[str] = field(default_factory=list, name="followers")

    @classmethod
    def from_json(cls, text: bytes | str) -> Self:
        """Parse a stored row, and derive `timer` and `join_key` if it lacks them. Raises Malformed."""
        entry = super().from_json(text)
        if entry.timer is None and entry.timer_at is not None:
            entry.timer = TIMER_BY_STATE.get(entry.state)
        if entry.join_key is None:
            entry.join_key = compute_join_key(entry.call, entry.target, entry.plan, entry.not_before)
        return entry

    @property
    def kind(self) -> str:
        return "plan" if self.saga else "job" if self.target and self.target.job else "call"

    @property
    def plan(self) -> ValidatedPlan | None:
        return self.saga.plan if self.saga else None

    @property
    def release(self) -> str | None:
        return f"{self.target.service}@{self.target.service_version}" if self.target else None

    @property
    def releases(self) -> list[str]:
        """The releases that it calls, or may call to compensate."""
        return self.saga.plan.releases if self.saga else [self.release] if self.release else []

    @property
    def services(self) -> frozenset[str]:
        return frozenset(release.partition("@")[0] for release in self.releases)

    @property
    def params(self) -> dict[str, Any] | None:
        return self.target.params if self.target else self.saga.plan.params if self.saga else None

    @property
    def is_write(self) -> bool:
        return has_write_effect(self.target, self.plan)

    @property
    def is_unknown(self) -> bool:
        """Whether it awaits a settlement. A flagged plan does not: its steps are settled or resolved instead."""
        return self.outcome is not None and self.outcome.status == "unknown" and self.outcome.saga is None

    @property
    def may_be_in_effect(self) -> bool:
        """Whether it is a single write that has ended, with no proof that it changed nothing."""
        outcome = self.outcome
        if outcome is None or self.target is None or self.target.effect != "write":
            return False
        return outcome.status in ("ok", "unknown") or (outcome.status == "canceled" and outcome.started is None)

    @property
    def held_charges(self) -> list[Charge] | None:
        """Its charges, until there is proof that it changed nothing or has been compensated."""
        if not self.charges or self.is_compensated:
            return None
        return self.charges if self.outcome is None or self.may_be_in_effect or self.has_late_success else None

    @property
    def exceeded_budgets(self) -> list[BudgetStatus]:
        """The budgets for which it awaits approval."""
        requirement = self.approval_requirement if self.state == "awaiting_approval" else None
        return (requirement and requirement.budgets) or []

    @property
    def is_tombstone(self) -> bool:
        """Whether it records the cancellation of an id whose call has not arrived."""
        return not self.call.digest

    @property
    def needs_claim(self) -> bool:
        """Whether it runs under a claim. A plan's plain reads do not: they reply on `reach.steps`."""
        return self.target is not None and (self.is_write or bool(self.target.job) or not self.call.is_step)

    @property
    def is_claimable(self) -> bool:
        is_queued_job = self.state == "queued" and self.kind == "job"
        return self.target is not None and (self.state in ("new", "dispatched") or is_queued_job)

    @property
    def has_earlier_attempt(self) -> bool:
        """Whether an attempt before the latest may have reached the backend."""
        return self.start_count > 1 or self.has_unreported_attempt

    @property
    def status(self) -> Status:
        if self.outcome:
            return self.outcome.status
        if self.saga and self.state == "running":
            return get_interim_status(self.saga)
        return self.state if self.state in ("awaiting_approval", "running") else "queued"

    @property
    def result_recipient(self) -> Call:
        """Its call, addressed to the agent's shared topic if the process that sent it may have stopped waiting."""
        is_deferred = self.kind == "job" or self.not_before or self.approval_requirement or self.revision
        return self.call.replace(result_shard=None) if is_deferred and self.call.result_shard else self.call

    def reaches_reader_of(self, shard: str | None) -> bool:
        """Return True if its next result goes to `shard`, or to the shared topic, which every process reads."""
        return self.result_recipient.result_shard in (None, shard)

    def can_reopen(self, call: Call) -> bool:
        """Return True if `call` is a later attempt of this entry, which provably never started.

        A user's tombstone stops only that user's call, so any other call replaces it.
        """
        if self.is_tombstone and not call.is_accessible_to(self.call.identity_key):
            return True
        is_later_attempt = call.attempt > (1 if self.is_tombstone else self.call.attempt)
        is_same_request = self.is_tombstone or self.call.digest == call.digest
        return is_later_attempt and is_same_request and self.outcome is not None and self.outcome.started is False

    def is_processing_time_over(self, now: float) -> bool:
        """Return True if no attempt of this write can still be committed by its backend."""
        max_processing_s = self.target and self.target.max_processing_s
        if not max_processing_s or self.stopped_at is None or self.has_unreported_attempt:
            return False
        return now > self.stopped_at + max_processing_s

    def get_outcome(self) -> Outcome:
        """Return the final outcome, or else the current status and progress."""
        if self.outcome:
            return self.outcome
        if self.saga and self.state == "running":
            return build_interim_outcome(self.saga)
        warnings = [describe_excess(status) for status in self.exceeded_budgets] or None
        return Outcome(status=self.status, progress=self.progress, approval=self.approval, warnings=warnings)

    def get_listed_outcome(self) -> Outcome:
        """Like `get_outcome`, but a flagged plan that is compensating again is running."""
        if self.saga and any(step.status == "undoing" for step in self.saga.steps.values()):
            return build_interim_outcome(self.saga)
        return self.get_outcome()

    def build_result(self) -> Result:
        result = self.call.build_result(self.get_outcome(), revision=self.revision, joined=self.leader_id)
        if self.cancel_deferred:
            warning = "This call was not canceled: it had started, and identical calls had joined it."
            result.warnings = [*(result.warnings or ()), warning]
        if self.is_compensated and not self.call.is_step:
            subject = "one or more of this plan's writes" if self.call.tool is None or self.saga else "this write"
            warning = f"An operator has since undone {subject}. Sending the same id again does not repeat it."
            result.warnings = [*(result.warnings or ()), warning]
        return result


def create_entry(
    call: Call, now: float, target: Target | None = None, plan: ValidatedPlan | None = None, **fields: Any
) -> Entry:
    """Return an entry that awaits its first event. `fields` are further fields of Entry."""
    requested_tool = call.other_fields and call.other_fields.get("tool")
    if target and requested_tool and requested_tool != target.tool:
        fields["requested_tool"] = requested_tool
    fields.setdefault("ttl_s", call.deadline - now)
    return Entry(
        call=call.replace(other_fields=None),  # The history has the intent; the ledger needs only the decision.
        state="new",
        created_at=now,
        target=target,
        saga=create_saga(plan, call.user, call.identity.to_dict() if call.identity else None) if plan else None,
        join_key=compute_join_key(call, target, plan, fields.get("not_before")),
        **fields,
    )
