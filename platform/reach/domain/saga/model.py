"""A saga's state, the events that it consumes and the commands that it emits.

Each execution of a step, recheck or compensation has a unique key. Events with any other key than the pending one are
ignored.
"""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from reach.protocol.call import PlannedStep, ValidatedPlan
from reach.protocol.result import Error, Outcome, SagaReport
from reach.protocol.structs import Struct

StepStatus = Literal[
    "pending",
    "running",
    "awaiting_approval",
    "approved",
    "done",
    "skipped",
    "failed",
    "canceled",
    "unknown",
    "interrupted",
    "unproven",
    "undoing",
    "undone",
    "undo_failed",
    "undo_unknown",
    "resolved",
]


class StepState(Struct):
    """Stored as JSON in ledger rows, so each field keeps its serialized name."""

    status: StepStatus = "pending"
    key: str | None = None
    pending_key: str | None = msgspec.field(default=None, name="awaited")
    params: dict[str, Any] = {}
    payload: Any = None
    payload_url: str | None = None
    write_epoch: int = msgspec.field(default=0, name="era")  # The saga's, when this step started.
    # Set only for a read that must be rechecked.
    recheck_status: Literal["stale", "checking", "fresh"] | None = msgspec.field(default=None, name="guard")
    compensation_attempts: int = msgspec.field(default=0, name="undo_tries")
    compensation_attempts_left: int = msgspec.field(default=0, name="undo_tries_left")
    compensation_error: str | None = msgspec.field(default=None, name="trouble")
    warnings: list[str] | None = None
    partial_source: str | None = None  # The step, perhaps this one, whose incomplete payload this one depends on.
    unproven_source: str | None = None  # The write, perhaps this one, that precedes it and was only accepted.


class Saga(Struct, kw_only=True):
    plan: ValidatedPlan
    user: Any = None
    identity: dict[str, Any] | None = None  # As expressions see it.
    as_of: str
    steps: dict[str, StepState]
    phase: Literal["new", "running", "compensating", "completed"] = "new"
    restarts: int = 0
    rechecks: int = 0
    write_epoch: int = msgspec.field(default=0, name="era")  # Incremented when a write is dispatched or ends.
    has_written: bool = msgspec.field(default=False, name="wrote")
    canceled: bool = False
    error: Error | None = None
    last_report: SagaReport | None = msgspec.field(default=None, name="reported")


@dataclass(frozen=True)
class SagaStarted:
    pass


@dataclass(frozen=True)
class StepDispatched:
    key: str


@dataclass(frozen=True)
class StepHeldForApproval:
    key: str


@dataclass(frozen=True)
class StepApproved:
    key: str


@dataclass(frozen=True)
class StepEnded:
    key: str
    outcome: Outcome


@dataclass(frozen=True)
class CancelRequested:
    pass


@dataclass(frozen=True)
class RetryRequested:
    step: str | None = None


@dataclass(frozen=True)
class ManuallyResolved:
    step: str | None = None


SagaEvent = (
    SagaStarted
    | StepDispatched
    | StepHeldForApproval
    | StepApproved
    | StepEnded
    | CancelRequested
    | RetryRequested
    | ManuallyResolved
)


@dataclass(frozen=True)
class RunStep:
    key: str
    step: PlannedStep
    params: dict[str, Any]
    is_recheck: bool = False


@dataclass(frozen=True)
class ReleaseStep:
    key: str


@dataclass(frozen=True)
class StopStep:
    key: str


@dataclass(frozen=True)
class CompensateStep:
    key: str
    original_key: str
    delay_s: float


@dataclass(frozen=True)
class FinishSaga:
    """Report the plan's outcome. Emitted again whenever the state of a flagged plan changes."""

    outcome: Outcome


SagaCommand = RunStep | ReleaseStep | StopStep | CompensateStep | FinishSaga
