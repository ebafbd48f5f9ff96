"""The result that an agent receives."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field

from reach.protocol import json_codec

FinalStatus = Literal[
    "ok",
    "failed",
    "denied",
    "invalid",
    "no_match",
    "confirm",
    "rate_limited",
    "unavailable",
    "timeout",
    "canceled",
    "unknown",
]
Status = FinalStatus | Literal["queued", "awaiting_approval", "running", "pending"]
Danger = Literal["deletes", "credentials"]
FINAL_STATUSES = frozenset(get_args(FinalStatus))


class BudgetStatus(BaseModel):
    """A budget that a write would exceed. Amounts are decimal strings."""

    name: str
    per: str | None = Field(default=None, description="The expression whose every value has a limit of its own.")
    limit: str
    remaining: str
    resets_at: str = Field(description="The end of the period, in RFC 3339.")


class Error(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    code: str
    message: str
    retryable: bool = False
    retry_after_s: float | None = None
    fields: dict[str, str] | None = Field(default=None, description="The error of each invalid parameter.")
    parameters: dict[str, Any] | None = Field(default=None, alias="schema", description="The parameter schema.")
    fallback: str | None = Field(default=None, description="What to tell the user if the call cannot be repaired.")
    step: str | None = Field(default=None, description="The plan step that failed.")
    url: str | None = Field(default=None, description="With `consent_required`: the page that the user must open.")
    budget: BudgetStatus | None = Field(default=None, description="With `budget_exceeded`.")


class ToolCard(BaseModel):
    """The description of a tool that a model receives."""

    tool: str
    version: str
    name: str
    description: str
    effect: Literal["read", "write"]
    parameters: dict[str, Any]
    returns: dict[str, str] | None = Field(default=None, description="Each field, and its description.")
    dangers: list[Danger] | None = Field(default=None, description="It deletes data, or returns credentials.")
    purposes: list[str] | None = None
    job: bool = False
    score: float | None = None
    params: dict[str, Any] | None = Field(default=None, description="For a read: the parameters found in the text.")


class Timings(BaseModel):
    to_router_ms: float = Field(description="From the broker's append until the router had the intent.")
    platform_ms: float = Field(description="From then until the tool started, or the call was rejected.")
    tool_ms: float = 0.0


class JobProgress(BaseModel):
    done: float = 0
    total: float | None = None
    message: str | None = None


class Approval(BaseModel):
    approved: bool
    by: str
    at: float
    reason: str | None = None


class SagaReport(BaseModel):
    state: Literal["running", "compensating", "completed", "compensated", "needs_attention"]
    steps: dict[str, str] = Field(description="Each step's state.")
    restarts: int = 0
    attention: dict[str, str] | None = Field(default=None, description="The steps that need a person, and why.")


class SnapshotReport(BaseModel):
    time: str | None = Field(default=None, description="The time that the data was read as of.")
    recheck: list[str] | None = Field(default=None, description="The fields of this read that must not drift.")
    unchecked: list[str] | None = Field(default=None, description="Tools or steps whose reads nothing verifies.")


class Outcome(BaseModel):
    """The status of a call, without the fields that identify the call."""

    status: Status
    payload: Any = None
    payload_url: str | None = Field(default=None, description="Where its owner fetches a payload too large to inline.")
    error: Error | None = None
    candidates: list[ToolCard] | None = None
    progress: JobProgress | None = None
    warnings: list[str] | None = None
    partial: bool | None = Field(default=None, description="There is more than the payload; `cursor` continues it.")
    cursor: str | None = None
    accepted: bool | None = Field(default=None, description="The backend took the request, and may not have finished.")
    partly_failed: bool | None = Field(default=None, description="The backend applied only some of the items.")
    cached: bool | None = None
    started: bool | None = Field(default=None, description="False when the call provably never reached the backend.")
    timings: Timings | None = None
    approval: Approval | None = None
    saga: SagaReport | None = None
    snapshot: SnapshotReport | None = None


class Result(Outcome):
    id: str
    reach_id: str
    agent: str
    final: bool
    digest: str = Field(description="Of the intent's content; it tells apart two intents that share an id.")
    tool: str | None = None
    version: str | None = None
    session: str | None = None
    identity_key: str | None = Field(default=None, description="A digest of the verified user's issuer and subject.")
    attempt: int = 1
    revision: int = Field(default=0, description="A higher one settles an `unknown` write or a flagged plan.")
    intent_time: str | None = Field(default=None, description="The `time` of the intent that opened this attempt.")
    about: str | None = Field(default=None, description="In the answer to a get, cancel or feedback: the earlier id.")
    joined: str | None = Field(default=None, description="The identical write whose outcome this call shares.")


decode_result: Callable[[bytes], Result] = partial(json_codec.decode_model, Result)


def build_rejected_outcome(status: Status, code: str, message: str, **details: Any) -> Outcome:
    """Return the outcome of a call that never reached its backend. `details` are further fields of Error."""
    retryable = status in ("rate_limited", "unavailable", "timeout")
    return Outcome(
        status=status, started=False, error=Error(code=code, message=message, retryable=retryable, **details)
    )


def build_failed_outcome(status: Status, code: str, message: str, *, retryable: bool = False) -> Outcome:
    """Return the outcome of a failed call that reached its backend, or may have."""
    return Outcome(status=status, error=Error(code=code, message=message, retryable=retryable))


def build_expired_outcome() -> Outcome:
    """Return the outcome of a call whose deadline passed before it started."""
    return build_rejected_outcome(
        "timeout", "deadline_passed", "No connector answered before the call's ttl_s ran out. Nothing was changed."
    )
