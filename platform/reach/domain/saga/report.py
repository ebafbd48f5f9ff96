"""Builds the outcomes and reports that describe a saga to its caller."""

from typing import Any

from reach.domain.saga.model import Saga, StepStatus
from reach.protocol.result import JobProgress, Outcome, SagaReport, SnapshotReport, Status

ATTENTION_REASONS = {
    "unknown": "It may have happened. Settle it, and the plan goes on undoing.",
    "interrupted": "It was stopped while it ran, and may be partly done.",
    "unproven": "Its reply does not prove what it changed, so it is not undone. Check the backend, and resolve it.",
    "undo_failed": "Its compensation failed.",
    "undo_unknown": "Its compensation may have happened.",
}
MAX_WARNINGS = 50


def collect_warnings(saga: Saga) -> list[str]:
    warnings = [f"Step {name}: {text}" for name, state in saga.steps.items() for text in state.warnings or ()]
    omitted_count = len(warnings) - MAX_WARNINGS
    return [*warnings[:MAX_WARNINGS], f"{omitted_count} more warnings are omitted."] if omitted_count > 0 else warnings


def find_flagged_steps(saga: Saga) -> dict[str, str]:
    """Return a reason for each write that is not fully compensated. Call it once no step is running."""
    flagged = {}
    for step in saga.plan.steps:
        state = saga.steps[step.id]
        if state.status in ATTENTION_REASONS:
            flagged[step.id] = " ".join(filter(None, [ATTENTION_REASONS[state.status], state.compensation_error]))
        elif state.status == "done" and step.effect == "write":
            blocked_reason = "It is undone once the steps after it are settled."
            flagged[step.id] = blocked_reason if step.undoable else "It happened, and its tool has no compensation."
    return flagged


def build_saga_report(saga: Saga, state: Any, flagged: dict[str, str] | None = None) -> SagaReport:
    steps: dict[str, str] = {name: step.status for name, step in saga.steps.items()}
    return SagaReport(state=state, steps=steps, restarts=saga.restarts, attention=flagged or None)


def build_snapshot_report(saga: Saga, rechecked_fields: list[str]) -> SnapshotReport:
    """Build the snapshot report. `rechecked_fields` are the payload fields that the calling task must recheck."""
    reads = (step for step in saga.plan.steps if step.effect == "read" and saga.steps[step.id].status == "done")
    unchecked = [step.id for step in reads if not (step.as_of or step.recheck)]
    return SnapshotReport(
        time=saga.as_of, recheck=None if saga.has_written else rechecked_fields or None, unchecked=unchecked or None
    )


def get_interim_status(saga: Saga) -> Status:
    return (
        "awaiting_approval" if any(state.status == "awaiting_approval" for state in saga.steps.values()) else "running"
    )


def build_interim_outcome(saga: Saga) -> Outcome:
    statuses = [step.status for step in saga.steps.values()]
    finished_statuses: tuple[StepStatus, ...] = ("undone", "resolved") if saga.plan.is_undo else ("done", "skipped")
    return Outcome(
        status=get_interim_status(saga),
        progress=JobProgress(done=sum(map(statuses.count, finished_statuses)), total=len(statuses)),
        saga=build_saga_report(saga, "compensating" if saga.phase == "compensating" else "running"),
    )
