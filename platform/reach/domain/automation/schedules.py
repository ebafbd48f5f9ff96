"""Schedules, and their policies for missed ticks and overlapping runs. Times are seconds since the epoch."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal, NamedTuple, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, Field, model_validator

from reach.domain.automation.cron import REFERENCE_TIME, check_cron, find_last_tick, find_next_tick
from reach.domain.automation.definitions import Automation
from reach.domain.automation.firings import Firing
from reach.domain.policy.item import TimeZone
from reach.protocol import expressions
from reach.protocol.errors import InvalidInput
from reach.protocol.result import FINAL_STATUSES
from reach.protocol.units import Seconds

# A tick that is at most this late is on time.
TOLERANCE_S = 60
OVERLAP_POLL_INTERVAL_S = 1.0


class Schedule(Automation):
    kind, variable_name = "schedule", "tick"

    cron: Annotated[str, AfterValidator(check_cron)] = Field(description="Five fields, or six with seconds first.")
    time_zone: TimeZone = "UTC"
    missed: Literal["latest", "skip", "all"] = Field(default="latest", description="Which ticks run after an outage.")
    max_delay: Seconds = Field(default=86_400.0, ge=TOLERANCE_S, description="An older missed tick never runs.")
    overlap: Literal["skip", "wait", "allow"] = Field(
        default="skip", description="What a tick does while the previous run is open."
    )

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if not (self.tool or self.steps):
            raise ValueError("give `tool` or `steps`")
        if self.missed == "all" and self.overlap == "skip":
            raise ValueError("`missed: all` needs `overlap: wait` or `overlap: allow`, or it would skip all but one")
        self.render_params(REFERENCE_TIME)  # Reveals a misspelt field of `tick`.
        return self

    def find_next_tick(self, after: float) -> int | None:
        return find_next_tick(self.cron, self.time_zone, int(after))

    def render_params(self, tick: int) -> Any:
        """Return `params` for `tick`. Raise ExpressionError."""
        local_time = datetime.fromtimestamp(tick, ZoneInfo(self.time_zone))
        values = {"time": local_time.isoformat(), "date": local_time.date().isoformat(), "timestamp": tick}
        return expressions.render(self.params, {"tick": values})

    def build_firing(self, tick: int, *, is_read: bool = False, skip_reason: str | None = None) -> Firing:
        call_id, content = f"{self.cause}:{datetime.fromtimestamp(tick, UTC):%Y-%m-%dT%H:%M:%SZ}", None
        if not skip_reason:
            try:
                content = self.encode_intent(call_id, self.render_params(tick), is_read=is_read)
            except InvalidInput as error:
                skip_reason = error.message
        state: Any = "skipped" if skip_reason else "pending"
        return Firing(
            id=call_id, cause=self.cause, agent=self.agent, at=tick, state=state, reason=skip_reason, content=content
        )


class TickDecision(NamedTuple):
    firings: list[Firing]  # Skipped ones first. At most one is pending.
    next_tick: int | None
    check_at: float | None  # When to decide again.


def reschedule_tick(previous: Schedule | None, schedule: Schedule, next_tick: int | None, now: float) -> int | None:
    """Return the next tick of a new, edited or resumed `schedule`, which never makes up for missed ticks.

    `next_tick` is that of `previous`. It is kept if the timing is the same, so that an edit does not lose a due tick.
    """
    is_same_timing = previous and (previous.cron, previous.time_zone) == (schedule.cron, schedule.time_zone)
    if is_same_timing and next_tick is not None and next_tick >= now - TOLERANCE_S:
        return next_tick
    return schedule.find_next_tick(now)


def is_run_open(ledger_status: str | None, start_deadline: float | None, now: float) -> bool:
    """Return True if a run may still be in progress. `start_deadline` is None until Kafka has its intent.

    A write has no ledger row, and so no `ledger_status`, until it is claimed or refused.
    """
    if ledger_status:
        return ledger_status not in FINAL_STATUSES
    return start_deadline is None or now < start_deadline + TOLERANCE_S


def _select_tick(schedule: Schedule, due_tick: int, now: float) -> int | None:
    """Return the tick to run among those from `due_tick` to `now`, or None if all are too late."""
    oldest_tick = now - (TOLERANCE_S if schedule.missed == "skip" else schedule.max_delay)
    if schedule.missed == "all":
        tick = due_tick if due_tick >= oldest_tick else schedule.find_next_tick(oldest_tick)
    else:
        tick = find_last_tick(schedule.cron, schedule.time_zone, due_tick, int(now))
    return tick if tick is not None and int(oldest_tick) <= tick <= now else None


def decide_tick(schedule: Schedule, due_tick: int, now: float, *, has_open_run: bool, is_read: bool) -> TickDecision:
    """Decide what `schedule` does at `now`, given its oldest undecided tick. Only the first missed tick is recorded."""
    if has_open_run and schedule.overlap == "wait":
        return TickDecision([], due_tick, now + OVERLAP_POLL_INTERVAL_S)
    tick = _select_tick(schedule, due_tick, now)
    firings = [] if tick == due_tick else [schedule.build_firing(due_tick, skip_reason="missed")]
    if tick is not None:
        is_overlap = has_open_run and schedule.overlap == "skip"
        firings.append(schedule.build_firing(tick, is_read=is_read, skip_reason="overlap" if is_overlap else None))
    next_tick = schedule.find_next_tick(now if tick is None else tick)
    return TickDecision(firings, next_tick, next_tick)
