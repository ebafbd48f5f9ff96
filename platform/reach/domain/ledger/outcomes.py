"""Builds the outcomes with which the state machine ends an entry."""

from reach.domain.ledger.entry import Entry
from reach.domain.saga.state_machine import proves_compensation
from reach.protocol.call import Call
from reach.protocol.intent import get_root_id
from reach.protocol.result import Outcome, Result, build_failed_outcome, build_rejected_outcome


def extract_outcome(result: Result) -> Outcome:
    return Outcome(**{name: getattr(result, name) for name in Outcome.model_fields})


def add_warning(outcome: Outcome, warning: str) -> Outcome:
    return outcome.model_copy(update={"warnings": [*(outcome.warnings or ()), warning]})


def build_canceled_outcome() -> Outcome:
    return build_rejected_outcome("canceled", "canceled", "The call was canceled.")


def is_job_cancellation(entry: Entry, outcome: Outcome) -> bool:
    return outcome.status == "canceled" and entry.kind == "job"


def list_compensated_ids(call: Call, outcome: Outcome) -> list[str]:
    """Return the reach_id of the write that `outcome` of `call` proves compensated and, in an undo, of its plan."""
    if not (call.undoes and proves_compensation(outcome)):
        return []
    return sorted({call.undoes, get_root_id(call.undoes)} - {get_root_id(call.reach_id)})


def qualify_outcome(entry: Entry, outcome: Outcome) -> Outcome:
    """Return the outcome of all attempts of `entry`, one of which may have started, given `outcome` of the latest."""
    if not entry.is_write and outcome.status == "unknown":
        return outcome.model_copy(update={"status": "failed"})  # A read leaves nothing to settle.
    if entry.is_write and outcome.status not in ("ok", "unknown") and not is_job_cancellation(entry, outcome):
        reason = outcome.error.message if outcome.error else outcome.status
        if entry.has_earlier_attempt:
            message = f"An earlier try may have taken effect, and the last one ended with: {reason}"
            return build_failed_outcome("unknown", "worker_lost", message)
        if outcome.status in ("timeout", "unavailable"):
            return build_failed_outcome("unknown", "backend_error", f"The write may have happened: {reason}")
    return outcome
