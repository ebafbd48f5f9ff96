"""The transitions of a saga. Invariants:

- An event whose key is not pending changes nothing, so duplicate and late replies are harmless.
- No write is dispatched while an earlier read needs a recheck.
- No write, and no compensation, follows from an incomplete payload or an unproven write.
- A step is compensated only if it is known to have succeeded, and after one attempt to compensate each dependent step.
- A saga ends completed, compensated or flagged.
"""

from datetime import UTC, datetime
from typing import Any

from reach.domain.saga import provenance, report
from reach.domain.saga.model import (
    CancelRequested,
    CompensateStep,
    FinishSaga,
    ManuallyResolved,
    ReleaseStep,
    RetryRequested,
    RunStep,
    Saga,
    SagaCommand,
    SagaEvent,
    SagaStarted,
    StepApproved,
    StepDispatched,
    StepEnded,
    StepHeldForApproval,
    StepState,
    StopStep,
)
from reach.protocol import expressions
from reach.protocol.call import PlannedStep, ValidatedPlan
from reach.protocol.drift import find_drifted_fields
from reach.protocol.expressions import ExpressionError
from reach.protocol.result import Error, Outcome, Status

MAX_RESTARTS = 2
MAX_COMPENSATION_ATTEMPTS = 4
COMPENSATION_BACKOFF_S = 0.5
OPEN_STATUSES = ("running", "awaiting_approval", "approved")
RESOLVABLE_STATUSES = ("undo_failed", "undo_unknown", "interrupted", "unproven")


def create_saga(plan: ValidatedPlan, user: Any, identity: dict[str, Any] | None = None) -> Saga:
    steps = {step.id: StepState(status="done", key=step.id) if step.undoes else StepState() for step in plan.steps}
    saga = Saga(plan=plan, user=user, identity=identity, as_of=plan.snapshot.time.isoformat(), steps=steps)
    if plan.is_undo:
        saga.phase = "compensating"
    return saga


def advance_saga(saga: Saga, event: SagaEvent, now: float) -> list[SagaCommand]:
    """Apply `event` to `saga` in place and return the commands to execute. Deterministic for equal arguments."""
    if saga.phase == "completed":
        return []
    transition = _Transition(saga, now)
    transition.apply_event(event)
    if saga.phase == "running":
        transition.schedule_steps()
    if saga.phase == "compensating":
        transition.schedule_compensations()
    return transition.commands


def is_resolvable(step: PlannedStep, state: StepState) -> bool:
    return state.status in RESOLVABLE_STATUSES or (
        state.status == "done" and step.effect == "write" and not step.undoable
    )


def proves_compensation(outcome: Outcome) -> bool:
    return outcome.status == "ok" and not (outcome.accepted or outcome.partly_failed)


def _is_incomplete(outcome: Outcome) -> bool:
    return bool(outcome.partial or outcome.accepted or outcome.partly_failed)


class _Transition:
    def __init__(self, saga: Saga, now: float) -> None:
        self.saga = saga
        self.now = now
        self.commands: list[SagaCommand] = []

    def _get_steps(self) -> list[tuple[PlannedStep, StepState]]:
        return [(step, self.saga.steps[step.id]) for step in self.saga.plan.steps]

    def apply_event(self, event: SagaEvent) -> None:
        saga = self.saga
        match event:
            case SagaStarted() if saga.phase == "new":
                saga.phase = "running"
            case CancelRequested() if saga.phase in ("new", "running"):
                saga.canceled = True
                self._fail_saga(None, Error(code="canceled", message="The plan was canceled."))
            case RetryRequested(name):
                for step, state in self._get_steps():
                    if state.status == "undo_failed" and name in (None, step.id):
                        state.status = "done"  # `schedule_compensations` starts it again, in order.
            case ManuallyResolved(name) if saga.phase == "compensating":
                for step, state in self._get_steps():
                    if is_resolvable(step, state) and name in (None, step.id):
                        state.status, state.pending_key = "resolved", None
            case StepDispatched(key) | StepHeldForApproval(key) | StepApproved(key) | StepEnded(key):
                for step, state in self._get_steps():
                    if state.pending_key == key:
                        self._apply_step_event(step, state, event)

    def _apply_step_event(self, step: PlannedStep, state: StepState, event: SagaEvent) -> None:
        match state.status, event:
            case "running", StepDispatched() if step.effect == "write":
                self._record_write()
            case "running", StepHeldForApproval():
                state.status = "awaiting_approval"
            case "awaiting_approval", StepApproved():
                state.status = "approved"
                # An approval can take days, so earlier rechecks must be repeated.
                for other in self.saga.steps.values():
                    other.recheck_status = "stale" if other.recheck_status == "fresh" else other.recheck_status
            case "done", StepEnded(_, outcome):
                self._handle_recheck_outcome(step, state, outcome)
            case "undoing" | "undo_unknown", StepEnded(_, outcome):
                self._handle_compensation_outcome(state, outcome)
            case "running" | "awaiting_approval" | "approved" | "unknown", StepEnded(_, outcome):
                self._handle_step_outcome(step, state, outcome)

    def _record_write(self) -> None:
        self.saga.has_written = True
        self.saga.write_epoch += 1
        for state in self.saga.steps.values():
            if state.recheck_status == "fresh":
                state.recheck_status = None  # After a write, a changed value could be the plan's own effect.

    def _handle_step_outcome(self, step: PlannedStep, state: StepState, outcome: Outcome) -> None:
        is_write = step.effect == "write"
        self.saga.write_epoch += is_write
        state.warnings = outcome.warnings
        error = self.saga.error
        if state.status == "unknown" and outcome.status != "unknown" and error and error.step == step.id:
            message = f"The outcome of step {step.id} was unknown, and has since been settled as {outcome.status}."
            self.saga.error = error.model_copy(update={"message": message})
        if outcome.status == "unknown" and is_write:
            state.status = "unknown"  # The key stays pending, to receive the settlement.
        elif outcome.status == "ok":
            state.status, state.payload, state.payload_url = "done", outcome.payload, outcome.payload_url
            state.pending_key, state.recheck_status = None, "stale" if step.recheck else None
            if _is_incomplete(outcome):
                state.partial_source = step.id
            if is_write and outcome.accepted:
                state.unproven_source = step.id
            if is_write and outcome.partly_failed:
                self._fail_saga(
                    step, Error(code="partly_failed", message="The backend applied only part of the write.")
                )
            return
        elif outcome.status == "canceled":
            state.status = "interrupted" if is_write and outcome.started is None else "canceled"
            state.pending_key = None
        else:
            state.status, state.pending_key = "failed", None
        self._fail_saga(step, outcome.error or Error(code=outcome.status, message=f"It ended as {outcome.status}."))

    def _handle_recheck_outcome(self, step: PlannedStep, state: StepState, outcome: Outcome) -> None:
        saga = self.saga
        state.pending_key, state.recheck_status = None, "fresh"
        if saga.phase != "running":
            return
        if outcome.status != "ok" or outcome.payload_url or state.payload_url:
            self._fail_saga(
                step, outcome.error or Error(code="too_large", message="Its reply is too large to recheck.")
            )
        elif _is_incomplete(outcome) and state.partial_source != step.id:
            self._fail_saga(step, Error(code="partial_step", message="Its recheck is incomplete.", retryable=True))
        elif changed := find_drifted_fields(step.recheck or [], state.payload, outcome.payload):
            if saga.has_written or saga.restarts == MAX_RESTARTS:
                message = f"{', '.join(changed)} changed while the plan ran."
                self._fail_saga(step, Error(code="snapshot_drift", message=message, retryable=True))
            else:
                self._stop_open_steps()
                saga.restarts += 1
                saga.as_of = datetime.fromtimestamp(self.now, UTC).isoformat()
                saga.steps = {name: StepState() for name in saga.steps}

    def _fail_saga(self, step: PlannedStep | None, error: Error) -> None:
        if self.saga.phase != "compensating":
            self.saga.phase = "compensating"
            self.saga.error = error.model_copy(update={"step": step and step.id})
            self._stop_open_steps()

    def _stop_open_steps(self) -> None:
        for state in self.saga.steps.values():
            if state.pending_key and (state.status in OPEN_STATUSES or state.recheck_status == "checking"):
                self.commands.append(StopStep(state.pending_key))

    def _build_variables(self) -> dict[str, Any]:
        done = {name: state.payload for name, state in self.saga.steps.items() if state.status == "done"}
        return {"steps": done, "params": self.saga.plan.params, "user": self.saga.user, "identity": self.saga.identity}

    def schedule_steps(self) -> None:
        saga = self.saga
        steps = self._get_steps()
        active = [step for step, state in steps if state.status in OPEN_STATUSES]
        for step, state in steps:
            if saga.phase != "running":
                return
            if state.status == "approved" and (step.effect == "read" or self._ensure_reads_rechecked()):
                state.status = "running"
                self.commands.append(ReleaseStep(str(state.key)))
            elif state.status == "pending" and all(
                saga.steps[name].status in ("done", "skipped") for name in step.after
            ):
                if active and (saga.plan.sequential or step.strict or any(other.strict for other in active)):
                    continue
                self._start_step(step, state)
                if state.pending_key:
                    active.append(step)
                elif saga.plan.sequential and saga.steps[step.id].status == "pending":
                    return
        finished = all(state.status in ("done", "skipped") for _, state in steps)
        if saga.phase == "running" and finished and (saga.has_written or self._ensure_reads_rechecked()):
            self._complete_saga()

    def _start_step(self, step: PlannedStep, state: StepState) -> None:
        saga = self.saga
        predecessors = {name: saga.steps[name] for name in step.after}
        done = {name: predecessor.payload for name, predecessor in predecessors.items() if predecessor.status == "done"}
        variables = {"steps": done, "params": saga.plan.params, "user": saga.user, "identity": saga.identity}
        is_write = step.effect == "write"
        state.unproven_source = provenance.find_unproven_source(saga, step)
        state.partial_source = provenance.find_partial_source(saga, step)
        try:
            provenance.check_payloads_inline(saga, step)
            # Skipping a write because of incomplete data would be as wrong as running it.
            is_decidable = not (is_write and state.partial_source)
            if step.when and is_decidable and not expressions.evaluate_condition(step.when, variables):
                state.status = "skipped"
                return
            state.partial_source = provenance.find_partial_source(saga, step, step.params)
            if is_write and (dependency_error := provenance.build_dependency_error(state)):
                state.status = "failed"
                self._fail_saga(step, dependency_error)
                return
            provenance.check_payloads_inline(saga, step, step.params)
            state.params = expressions.render(step.params, variables)
        except ExpressionError as error:
            if error.missing_key in predecessors.keys() - done.keys():
                state.status = "skipped"  # It needs the result of a step that was skipped.
            else:
                state.status = "failed"
                self._fail_saga(step, Error(code="bad_reference", message=error.message))
            return
        if is_write and not self._ensure_reads_rechecked():
            return
        if identical_read := self._find_identical_read(step, state):
            if identical_read.status == "done":
                state.status = "done"
                state.payload, state.payload_url = identical_read.payload, identical_read.payload_url
                state.partial_source = state.partial_source or identical_read.partial_source
            return
        state.status, state.write_epoch = "running", saga.write_epoch
        state.key = state.pending_key = f"{step.id}~{saga.restarts}" if saga.restarts else step.id
        self.commands.append(RunStep(state.key, step, state.params))

    def _find_identical_read(self, step: PlannedStep, state: StepState) -> StepState | None:
        """Return an earlier read whose result `step` can reuse: same call, no snapshot support, no write between."""
        if step.effect == "write" or step.as_of or step.recheck:
            return None
        for other, other_state in self._get_steps():
            is_same_tool = (other.tool, other.version, other.purpose) == (step.tool, step.version, step.purpose)
            is_same_epoch = other_state.key and other_state.write_epoch == self.saga.write_epoch
            if is_same_tool and is_same_epoch and other_state.params == state.params:
                return other_state
        return None

    def _ensure_reads_rechecked(self) -> bool:
        """Issue a recheck for each stale read. Return True if no recheck is outstanding."""
        for step, state in self._get_steps():
            if state.recheck_status == "stale":
                self.saga.rechecks += 1
                state.recheck_status, state.pending_key = "checking", f"{step.id}~check{self.saga.rechecks}"
                self.commands.append(RunStep(state.pending_key, step, state.params, is_recheck=True))
        return all(state.recheck_status != "checking" for state in self.saga.steps.values())

    def _complete_saga(self) -> None:
        saga, variables = self.saga, self._build_variables()
        references = {
            name: {"payload_url": state.payload_url} for name, state in saga.steps.items() if state.payload_url
        }
        payload = variables["steps"] | references
        warnings = report.collect_warnings(saga)
        rechecked_fields = [
            f"{step.id}.{field}" for step in saga.plan.steps if step.id in payload for field in step.recheck or ()
        ]
        if saga.plan.output is not None:
            try:
                payload = expressions.render(saga.plan.output, variables)
                rechecked_fields = rechecked_fields and list(payload)
            except ExpressionError as error:
                # Every step has succeeded, so an error in the output template does not trigger compensation.
                warnings.append(f"The plan's output cannot be built, so this is each step's payload: {error.message}")
        saga.phase = "completed"
        summary = report.build_saga_report(saga, "completed")
        snapshot = report.build_snapshot_report(saga, rechecked_fields)
        outcome = Outcome(status="ok", payload=payload, warnings=warnings or None, saga=summary, snapshot=snapshot)
        states = saga.steps.values()
        outcome.accepted = any(state.unproven_source for state in states) or None
        outcome.partial = any(state.partial_source not in (None, state.unproven_source) for state in states) or None
        self.commands.append(FinishSaga(outcome))

    def schedule_compensations(self) -> None:
        saga = self.saga
        blocked_step_ids: set[str] = set()
        for step, state in reversed(self._get_steps()):
            if state.status == "done" and step.effect == "write" and state.partial_source:
                state.status = "unproven"
            needs_compensation = state.status == "done" and step.undoable
            if needs_compensation and step.id not in blocked_step_ids:
                state.compensation_attempts_left = MAX_COMPENSATION_ATTEMPTS
                self._start_compensation(state, 0)
            unsettled = step.effect == "write" and state.status in (*OPEN_STATUSES, "unknown", "unproven")
            is_first_attempt = state.compensation_attempts_left == MAX_COMPENSATION_ATTEMPTS - 1
            # An undo also waits for retries, because its writes may have changed the same record.
            is_awaited = state.status == "undoing" and (is_first_attempt or saga.plan.is_undo)
            if unsettled or needs_compensation or is_awaited or step.id in blocked_step_ids:
                blocked_step_ids.update(saga.steps if saga.plan.sequential else step.after)
        if any(state.status in (*OPEN_STATUSES, "undoing") for state in saga.steps.values()):
            return
        flagged = report.find_flagged_steps(saga)
        summary = report.build_saga_report(saga, "needs_attention" if flagged else "compensated", flagged)
        if summary != saga.last_report:
            saga.last_report = summary
            # `failed` and `retryable` would tell the caller to repeat the steps that are not undone.
            error = saga.error.model_copy(update={"retryable": False}) if flagged and saga.error else saga.error
            status: Status = "canceled" if saga.canceled else "unknown" if flagged else "failed"
            if saga.plan.is_undo and not flagged:
                status = "ok"
            outcome = Outcome(status=status, error=error, saga=summary)
            outcome.warnings = report.collect_warnings(saga) or None
            self.commands.append(FinishSaga(outcome))

    def _start_compensation(self, state: StepState, delay_s: float) -> None:
        state.compensation_attempts += 1
        state.compensation_attempts_left -= 1
        state.status, state.pending_key = "undoing", f"{state.key}~undo{state.compensation_attempts}"
        self.commands.append(CompensateStep(state.pending_key, str(state.key), delay_s))

    def _handle_compensation_outcome(self, state: StepState, outcome: Outcome) -> None:
        state.compensation_error = outcome.error.message if outcome.error else " ".join(outcome.warnings or ()) or None
        if proves_compensation(outcome):
            state.status, state.pending_key = "undone", None
        elif outcome.status in ("ok", "unknown") or (outcome.status == "canceled" and outcome.started is None):
            state.status = "undo_unknown"  # A retry could compensate twice.
        elif state.compensation_attempts_left:
            retry_count = MAX_COMPENSATION_ATTEMPTS - 1 - state.compensation_attempts_left
            self._start_compensation(state, COMPENSATION_BACKOFF_S * 2**retry_count)
        else:
            state.status, state.pending_key = "undo_failed", None
