"""Every transition of a ledger entry, as a pure function from an entry and an event to an entry and commands.

- A write that is not repeatable gets a lease under at most one nonce.
- An attempt begins only with an authorization made for that claim. Compensations and restarts of a write are exempt.
- A write reserves its budgets once, with its first lease. Only an approval that named a budget lets it exceed that.
- `failed` or `started: false` covers every attempt of a write. Otherwise it ends `unknown`.
- An ended entry's outcome changes only while it is `unknown` or a flagged plan, and each change raises its revision.
- An open entry has a timer, or waits for an approver, a job slot, its saga or its leader.
- An event that does not apply to the entry's state changes nothing, so duplicates and late events are harmless.
"""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple

from reach.domain.budgets.usage import Reservation
from reach.domain.ledger import events
from reach.domain.ledger.entry import DeferredWrite, Entry, TimerKind
from reach.domain.ledger.events import Authorization, EntryCommand, EntryEvent
from reach.domain.ledger.outcomes import (
    add_warning,
    build_canceled_outcome,
    extract_outcome,
    is_job_cancellation,
    list_compensated_ids,
    qualify_outcome,
)
from reach.domain.saga import model as saga
from reach.protocol import limits
from reach.protocol.call import DEADLINE_GRACE_S, ApprovalRequirement
from reach.protocol.result import (
    FINAL_STATUSES,
    Outcome,
    build_expired_outcome,
    build_failed_outcome,
    build_rejected_outcome,
)
from reach.protocol.worker import Lease

LOST_IN_RESTORE = "lost_in_restore"
# Replaces the nonce that a restore lost, so that a reconcile hook can still report the write as done.
RESTORED_NONCE = "restored"


class LeaseSettings(NamedTuple):
    lease_s: float
    max_starts: int


def apply_event(
    entry: Entry, event: EntryEvent, now: float, settings: LeaseSettings
) -> tuple[Entry, list[EntryCommand]]:
    """Return the entry after `event`, and the commands to execute in order. `entry` is not modified."""
    transition = _Transition(entry.replace(), now, settings)
    _HANDLERS[type(event)](transition, event)
    return transition.entry, transition.commands


class _Transition:
    """`entry` is a shallow copy: its fields are replaced, and the objects in them are never modified."""

    __slots__ = ("commands", "entry", "now", "settings")

    def __init__(self, entry: Entry, now: float, settings: LeaseSettings) -> None:
        self.entry = entry
        self.now = now
        self.settings = settings
        self.commands: list[EntryCommand] = []

    def _set_timer(self, timer: TimerKind, at: float) -> None:
        self.entry.timer, self.entry.timer_at = timer, at

    def _clear_timer(self) -> None:
        self.entry.timer = self.entry.timer_at = None

    def _publish(self) -> None:
        self.commands.append(events.PublishResult())
        if self.entry.follower_reach_ids:
            self.commands.append(events.UpdateFollowers())

    def _notify_plan(self, event_type: Callable[..., saga.SagaEvent], *details: Outcome) -> None:
        if self.entry.call.is_step:
            key = self.entry.call.reach_id.partition(".")[2]
            self.commands.append(events.AdvanceSaga(event_type(key, *details)))

    def _end(self, outcome: Outcome) -> None:
        """End the entry. Ending it again is a settlement."""
        entry = self.entry
        if entry.start_count and outcome.started is False:
            if entry.is_write and not is_job_cancellation(entry, outcome):
                message = "An earlier try may have taken effect, and no later one answered."
                outcome = build_failed_outcome("unknown", "worker_lost", message)
            else:
                outcome = outcome.model_copy(update={"started": None})
        timings = outcome.timings or entry.call.compute_timings(self.now)
        outcome = outcome.model_copy(update={"approval": entry.approval, "timings": timings})
        is_unsettled = outcome.status == "unknown" or (outcome.saga and outcome.saga.attention)
        entry.revision += entry.state == "ended"
        entry.state, entry.outcome, entry.checkpoint = "ended", outcome, None
        entry.closed_at = None if is_unsettled else self.now
        self._clear_timer()
        self._publish()
        self._notify_plan(saga.StepEnded, outcome)
        self.commands += map(events.MarkCompensated, list_compensated_ids(entry.call, outcome))

    # From admission to dispatch

    def _enforce_authorization(self, authorization: Authorization) -> bool:
        """Return True if the entry may start. Otherwise end it or hold it for approval."""
        if isinstance(authorization, Outcome):
            self._end(authorization)
        elif authorization and not self._is_approved(authorization):
            self._hold_for_approval(authorization)
        else:
            return True
        return False

    def _is_approved(self, requirement: ApprovalRequirement) -> bool:
        roles = self.entry.approver_roles
        return self.entry.approval is not None and ("*" in roles or set(requirement.roles) <= set(roles))

    def _hold_for_approval(self, requirement: ApprovalRequirement) -> None:
        entry = self.entry
        entry.state, entry.approval_requirement, entry.approval = "awaiting_approval", requirement, None
        entry.nonce = None  # No earlier claim may go on without the approval.
        self._clear_timer()
        if requirement.timeout_s:
            self._set_timer("approval_timeout", self.now + requirement.timeout_s)
        self._publish()
        self._notify_plan(saga.StepHeldForApproval)
        self.commands.append(events.RequestApproval())

    def _dispatch(self) -> None:
        entry = self.entry
        self._clear_timer()
        self._notify_plan(saga.StepDispatched)
        if entry.kind == "job":
            entry.state = "queued"
            self._publish()
        elif entry.not_before and entry.not_before > self.now:
            entry.state = "queued"
            self._set_timer("scheduled_start", entry.not_before)
            self._publish()
        elif entry.saga:
            entry.state = "running"
            self.commands.append(events.AdvanceSaga(saga.SagaStarted()))
        else:
            entry.state, entry.call = "dispatched", entry.call.replace(deadline=self.now + max(entry.ttl_s, 1.0))
            self._set_timer("dispatch_timeout", entry.call.deadline + DEADLINE_GRACE_S)
            self.commands.append(events.SendInvocation())

    def _resume(self, authorization: Authorization) -> None:
        if self._enforce_authorization(authorization):
            if self.entry.saga:
                self.entry.saga = self.entry.saga.replace(as_of=datetime.fromtimestamp(self.now, UTC).isoformat())
            self._dispatch()

    def admit_entry(self, event: events.Admitted) -> None:
        if self.entry.state != "new":
            return
        if self.entry.ttl_s < 0:
            self._end(build_expired_outcome())
        elif self._enforce_authorization(event.authorization):
            self._dispatch()
            if event.is_background and self.entry.status == "running":
                self._publish()

    def refuse_entry(self, event: events.Refused) -> None:
        if self.entry.state != "ended":
            self._end(event.outcome)

    def repeat_result(self, event: events.Resent) -> None:
        entry, call = self.entry, event.call
        if entry.is_tombstone:
            entry.call = call.replace(attempt=1, other_fields=None)
        if entry.call.digest != call.digest:
            self.commands.append(events.RejectReusedId(call))
            return
        if entry.closed_at is None:
            # With a lower `attempt` stored, a redelivery of this call could reopen the entry later.
            key_id = entry.call.key_id if call.is_step else call.key_id
            entry.call = entry.call.replace(attempt=max(entry.call.attempt, call.attempt), key_id=key_id)
            self.share_results(events.ResultAwaited(call.result_shard))
        self.commands.append(events.PublishResult(call))

    def share_results(self, event: events.ResultAwaited) -> None:
        if not self.entry.reaches_reader_of(event.shard):
            self.entry.call = self.entry.call.replace(result_shard=None)

    def decide_approval(self, event: events.ApprovalDecided) -> None:
        entry, approval = self.entry, event.approval
        if entry.state != "awaiting_approval":
            return
        roles = event.approver_roles
        if budgets := entry.exceeded_budgets:
            entry.approved_budgets = sorted({*entry.approved_budgets, *(budget.name for budget in budgets)})
            roles = sorted({*roles, *entry.approver_roles})  # An approval that a rule required still counts.
        entry.approval, entry.approver_roles = approval, roles
        if not approval.approved:
            reason = approval.reason or "no reason given"
            self._end(build_rejected_outcome("denied", "rejected", f"{approval.by} rejected it: {reason}"))
        elif entry.call.is_step:
            entry.state = "approved"
            self._clear_timer()
            self._notify_plan(saga.StepApproved)
        else:
            self._resume(event.authorization)
            if entry.state in ("dispatched", "running"):
                self._publish()

    def release_step(self, event: events.StepReleased) -> None:
        if self.entry.state == "approved":
            self._resume(event.authorization)

    def fire_timer(self, event: events.TimerFired) -> None:
        if self.entry.timer_at is None or self.entry.timer_at > self.now:
            return
        match self.entry.timer:
            case "approval_timeout":
                self._end(build_rejected_outcome("timeout", "approval_timed_out", "No one approved the call in time."))
            case "scheduled_start":
                self._resume(event.authorization)
            case "dispatch_timeout":
                self._end(build_expired_outcome())
            case "lease_expiry" if event.enforce_lease_expiry:
                self._expire_lease()
            case "lease_expiry":
                self._set_timer("lease_expiry", self.now + self.settings.lease_s)

    # Claims, leases and outcomes

    def _grant_lease(self, checkpoint: Any = None) -> None:
        entry, lease_s = self.entry, self.settings.lease_s
        entry.state = "running"
        self._set_timer("lease_expiry", self.now + lease_s)
        # Only a job is interrupted, because interrupting a short write would leave it `unknown`.
        is_canceled = entry.cancel_requested and entry.kind == "job"
        lease = Lease(action="cancel" if is_canceled else "run", lease_s=lease_s, checkpoint=checkpoint)
        self.commands.append(events.GrantLease(lease))

    def claim_entry(self, event: events.Claimed) -> None:
        entry = self.entry
        if entry.nonce == event.nonce:
            self._repeat_claim(event.retry)
            return
        if not entry.is_claimable or (entry.not_before or 0) > self.now:
            return
        if event.attempt > entry.call.attempt:
            entry.call = entry.call.replace(attempt=event.attempt)
        if entry.state != "queued" and self.now > entry.call.deadline:
            self._end(build_expired_outcome())
        elif self._enforce_authorization(event.authorization) and self._reserve_budgets(event.reservation):
            entry.has_unreported_attempt |= entry.nonce is not None
            entry.nonce, entry.claim_retry, entry.worker = event.nonce, event.retry, event.worker
            entry.start_count += 1
            if entry.call.session and entry.is_write:
                entry.started_at = self.now
            self._grant_lease(entry.checkpoint)
            if entry.kind == "job":
                self._publish()

    def _reserve_budgets(self, reservation: Reservation | None) -> bool:
        """Return True if the entry may start. Otherwise end it or hold it for approval."""
        if reservation is None:
            return True
        if isinstance(reservation.refusal, Outcome):
            self._end(reservation.refusal)
        elif reservation.refusal:
            self._hold_for_approval(reservation.refusal)
        else:
            self.entry.charges = reservation.charges
        return reservation.refusal is None

    def _repeat_claim(self, retry: int) -> None:
        entry = self.entry
        if entry.state != "ended":
            entry.claim_retry = max(entry.claim_retry, retry)
            self._grant_lease(entry.checkpoint)
        elif entry.is_unknown and retry > entry.claim_retry and not entry.has_earlier_attempt:
            # The worker acted on none of the replies. A lower `retry` is a delayed request, and proves nothing.
            entry.start_count = 0
            message = "Its worker lost contact with the hub before it started."
            self._end(build_rejected_outcome("timeout", "claim_lost", message))

    def renew_lease(self, event: events.LeaseRenewed) -> None:
        entry, renewal = self.entry, event.renewal
        if entry.nonce != renewal.nonce:
            return
        if entry.state == "ended":
            if entry.is_unknown:  # The worker continues, and its late outcome settles the entry.
                self.commands.append(events.GrantLease(Lease(action="run", lease_s=self.settings.lease_s)))
            return
        self._grant_lease()
        if renewal.checkpoint is not None and renewal.checkpoint != entry.checkpoint:
            # A job that makes progress between crashes is not their cause, so it is not quarantined.
            entry.checkpoint, entry.lease_expiry_count = renewal.checkpoint, 0
        if renewal.progress and renewal.progress != entry.progress:
            entry.progress = renewal.progress
            self._publish()

    def _restart(self) -> None:
        if self.entry.cancel_requested and self.entry.kind == "job":
            self._end(build_failed_outcome("canceled", "canceled", "The job was canceled."))
        else:
            self.entry.ttl_s = limits.DEFAULT_TTL_S
            self._dispatch()

    def _expire_lease(self) -> None:
        entry = self.entry
        assert entry.target
        entry.lease_expiry_count += 1
        if not entry.target.repeatable:
            message = "Its worker was lost, and the write may have happened."
            advice = "Do not repeat it; ask for this id again later."
            self._end(build_failed_outcome("unknown", "worker_lost", f"{message} {advice}"))
        elif entry.lease_expiry_count >= self.settings.max_starts:
            message = f"It lost its worker {entry.lease_expiry_count} times in a row, and will not be started again."
            self._end(build_failed_outcome("unknown" if entry.is_write else "failed", "quarantined", message))
        else:
            self._restart()

    def record_report(self, event: events.OutcomeReported) -> None:
        entry, report, outcome = self.entry, event.report, event.report.outcome
        if entry.nonce != report.nonce or entry.target is None or (outcome and outcome.status not in FINAL_STATUSES):
            return
        if entry.state == "ended" and not entry.is_unknown:
            if outcome and entry.revision and outcome.status not in (entry.status, "unknown"):
                entry.has_late_success |= outcome.status == "ok"
                self.commands.append(events.ReportContradiction(outcome.status))
        elif outcome is None:
            if entry.state == "running" and entry.target.repeatable:
                entry.nonce = None  # Otherwise a delayed renewal would regain the lease.
                self._restart()
        else:
            if report.stopped:
                entry.stopped_at = entry.stopped_at or self.now
            if outcome.started is False and not entry.has_earlier_attempt:
                entry.start_count = 0
            else:
                outcome = qualify_outcome(entry, outcome)
            if not (entry.is_unknown and outcome.status == "unknown"):
                self._end(outcome)

    def record_next_step(self, event: events.NextStepClaimed) -> None:
        self.entry.next_step = event.reach_id

    def record_step_reply(self, event: events.StepReplied) -> None:
        entry = self.entry
        if entry.target is None or entry.needs_claim or entry.state != "dispatched":
            return
        if event.result.final:
            self._end(extract_outcome(event.result))
        else:
            self._set_timer("dispatch_timeout", max(entry.timer_at or 0, self.now + entry.target.max_duration_s))

    # Settlement

    def _settle_as_failed(self, reason: str) -> None:
        self.entry.start_count = 0
        outcome = build_rejected_outcome("failed", "did_not_happen", f"{reason} It is safe to send again.")
        assert outcome.error
        outcome.error.retryable = True
        self._end(outcome)

    def record_finding(self, event: events.FindingReported) -> None:
        entry, finding = self.entry, event.finding
        if entry.nonce != finding.nonce or not entry.is_unknown:
            return
        if finding.outcome:
            if finding.outcome.status == "ok":
                self._end(finding.outcome)
        # `conclusive` says that the lookup began after the processing time, which `now` alone does not show.
        elif finding.conclusive and finding.control_found and entry.is_processing_time_over(self.now):
            self._settle_as_failed("The backend has no trace of this write.")
        elif finding.worker_gone:
            entry.stopped_at = entry.stopped_at or self.now

    def settle_write(self, event: events.Settled) -> None:
        if not (self.entry.state == "ended" and self.entry.is_unknown):
            return
        if event.happened:
            self._end(Outcome(status="ok", payload=event.payload, warnings=[f"Settled by {event.by}."]))
        else:
            self._settle_as_failed(f"{event.by} found that this write did not happen.")

    def close_compensation(self, event: events.CompensationResolved) -> None:
        """Close an unknown compensation. Its status stays `unknown`, because nobody has stated whether it happened."""
        entry = self.entry
        if entry.outcome and entry.is_unknown and entry.closed_at is None:
            entry.outcome = add_warning(entry.outcome, f"{event.by} resolved its step manually.")
            entry.revision, entry.closed_at = entry.revision + 1, self.now
            self._publish()

    def record_action(self, event: events.ActionRecorded) -> None:
        self.entry.last_action_key = event.action_key

    # Undo

    def assign_undo(self, event: events.UndoAssigned) -> None:
        if self.entry.undo_step is None:
            self.entry.undo_step, self.entry.compensation = event.undo_step, event.compensation

    def mark_compensated(self, _: events.Compensated) -> None:
        self.entry.is_compensated = True

    # Cancellation and joins

    def cancel_entry(self, event: events.CancelRequested) -> None:
        """End an entry that has not started. A running job is asked to stop, and a running plan compensates."""
        entry = self.entry
        if entry.status in FINAL_STATUSES:
            return
        if entry.state == "joined":
            self._cancel_follower()
        elif entry.follower_reach_ids and not event.includes_followers:
            self._cancel_leader()
        else:
            entry.cancel_deferred = False
            if entry.state != "running":
                self._end(build_canceled_outcome())
            elif entry.saga:
                self.commands.append(events.AdvanceSaga(saga.CancelRequested()))
            else:
                entry.cancel_requested = True

    def _cancel_follower(self) -> None:
        entry = self.entry
        assert entry.leader_reach_id
        self.commands.append(events.LeaveLeader(entry.leader_reach_id))
        entry.leader_reach_id = entry.deferred_write = None
        warning = (
            f"Only this call is canceled. The identical write that it joined, id {entry.leader_id!r}, "
            "can still take effect unless that id is canceled too."
        )
        self._end(add_warning(build_canceled_outcome(), warning))

    def _cancel_leader(self) -> None:
        entry = self.entry
        if entry.start_count or entry.state == "running":
            entry.cancel_deferred = True
            return
        follower_reach_ids, entry.follower_reach_ids = entry.follower_reach_ids, []
        warning = "Only this call is canceled. Identical calls had joined it, and one of those runs in its place."
        self._end(add_warning(build_canceled_outcome(), warning))
        self.commands.append(events.ReadmitFollowers(follower_reach_ids))

    def follow_leader(self, event: events.LeaderUpdated) -> None:
        entry, leader = self.entry, event.leader
        if entry.state == "new":
            entry.state, entry.leader_reach_id, entry.leader_id = "joined", leader.call.reach_id, leader.call.id
            entry.deferred_write = DeferredWrite(entry.target, entry.plan)
            entry.target = entry.saga = entry.join_key = None
        elif entry.leader_reach_id != leader.call.reach_id or entry.closed_at is not None:
            return
        warning = (
            f"Nothing ran again: this call repeats the identical write with id {entry.leader_id!r}, and has its "
            "outcome. To repeat the write on purpose, send it with a new `id` (`_id` on /mcp/direct)."
        )
        entry.outcome = add_warning(leader.get_outcome(), warning)
        entry.revision, entry.closed_at = leader.revision, leader.closed_at
        if leader.state == "ended":
            entry.deferred_write = None
        self._publish()

    def add_follower(self, event: events.FollowerJoined) -> None:
        if self.entry.closed_at is None:
            self.entry.follower_reach_ids = [*self.entry.follower_reach_ids, event.reach_id]

    def remove_follower(self, event: events.FollowerCanceled) -> None:
        entry = self.entry
        entry.follower_reach_ids = [reach_id for reach_id in entry.follower_reach_ids if reach_id != event.reach_id]
        if entry.cancel_deferred and not entry.follower_reach_ids:
            self.cancel_entry(events.CancelRequested())

    # Plans, payloads and restores

    def publish_plan_status(self, _: events.PlanStatusChanged) -> None:
        if self.entry.state == "running":
            self._publish()

    def finish_plan(self, event: events.PlanFinished) -> None:
        self._end(event.outcome)

    def replace_payload(self, event: events.PayloadStored) -> None:
        if outcome := self.entry.outcome:
            self.entry.outcome = outcome.model_copy(update={"payload": None, "payload_url": event.url})

    def _discard_stale_progress(self) -> None:
        entry = self.entry
        entry.saga = entry.stopped_at = entry.checkpoint = entry.leader_reach_id = entry.deferred_write = None
        entry.nonce, entry.has_unreported_attempt = entry.nonce or RESTORED_NONCE, True

    def restore_outcome(self, event: events.OutcomeRestored) -> None:
        entry, result = self.entry, event.result
        self._discard_stale_progress()
        self._clear_timer()
        entry.state, entry.revision, entry.outcome = "ended", result.revision, extract_outcome(result)
        entry.call = entry.call.replace(attempt=max(entry.call.attempt, result.attempt))
        entry.approval, entry.leader_id = result.approval, result.joined
        entry.closed_at = None if entry.is_unknown else self.now

    def restore_charges(self, event: events.ChargesRestored) -> None:
        self.entry.charges = self.entry.charges or event.charges

    def end_as_lost(self, _: events.ProgressLost) -> None:
        self._discard_stale_progress()
        message = "The ledger was restored from a backup while this was under way, and it may have taken effect."
        advice = "Do not repeat it; ask for this id later."
        self._end(build_failed_outcome("unknown", LOST_IN_RESTORE, f"{message} {advice}"))


_HANDLERS: dict[type[EntryEvent], Callable[[_Transition, Any], None]] = {
    events.Admitted: _Transition.admit_entry,
    events.Refused: _Transition.refuse_entry,
    events.Resent: _Transition.repeat_result,
    events.ResultAwaited: _Transition.share_results,
    events.ApprovalDecided: _Transition.decide_approval,
    events.StepReleased: _Transition.release_step,
    events.TimerFired: _Transition.fire_timer,
    events.Claimed: _Transition.claim_entry,
    events.LeaseRenewed: _Transition.renew_lease,
    events.OutcomeReported: _Transition.record_report,
    events.NextStepClaimed: _Transition.record_next_step,
    events.StepReplied: _Transition.record_step_reply,
    events.FindingReported: _Transition.record_finding,
    events.Settled: _Transition.settle_write,
    events.CompensationResolved: _Transition.close_compensation,
    events.ActionRecorded: _Transition.record_action,
    events.UndoAssigned: _Transition.assign_undo,
    events.Compensated: _Transition.mark_compensated,
    events.CancelRequested: _Transition.cancel_entry,
    events.LeaderUpdated: _Transition.follow_leader,
    events.FollowerJoined: _Transition.add_follower,
    events.FollowerCanceled: _Transition.remove_follower,
    events.PlanStatusChanged: _Transition.publish_plan_status,
    events.PlanFinished: _Transition.finish_plan,
    events.PayloadStored: _Transition.replace_payload,
    events.OutcomeRestored: _Transition.restore_outcome,
    events.ChargesRestored: _Transition.restore_charges,
    events.ProgressLost: _Transition.end_as_lost,
}
