"""The HTTP request and reply bodies between a connector's worker and the hub."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from reach.protocol.intent import CallId
from reach.protocol.result import JobProgress, Outcome
from reach.protocol.tool import SemVer


class _AliasedModel(BaseModel):
    """Python code uses the field names. The aliases are the names on the wire, and never change."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)


class SignedInvocation(BaseModel):
    """An invocation exactly as the platform signed it, so that it cannot be forged."""

    invocation: str
    signature: str

    @classmethod
    def from_record(cls, value: bytes, signature: bytes) -> Self:
        return cls(invocation=value.decode(), signature=signature.decode(errors="replace"))


class Claim(BaseModel):
    ticket: SignedInvocation
    nonce: CallId = Field(description="New for each claim and reused by its retries. It also fences the lease.")
    retry: int = Field(default=0, ge=0, le=10**9, description="How many earlier replies to this claim were discarded.")


class LeaseRenewal(BaseModel):
    reach_id: CallId
    nonce: CallId
    progress: JobProgress | None = None
    checkpoint: Any = None


class OutcomeReport(BaseModel):
    """The outcome of a claimed call."""

    reach_id: CallId
    nonce: CallId
    outcome: Outcome | None = Field(default=None, description="None releases a repeatable call to run again.")
    stopped: bool = Field(default=True, description="False while the tool's code may still be running.")
    next_nonce: CallId | None = Field(
        default=None, description="The worker keeps its slot, and with this claims a step that the outcome starts."
    )


class ReconciliationResult(BaseModel):
    """The result of a reconcile hook for an `unknown` write."""

    reach_id: CallId
    nonce: CallId
    outcome: Outcome | None = Field(default=None, description="None: the backend has no trace of it.")
    worker_gone: bool = Field(default=False, description="The process that held the call is known to have ended.")
    conclusive: bool = Field(default=False, description="Copied from the request.")
    control_found: bool = Field(default=False, description="The same lookup then found the request's `control`.")


class SyncRequest(_AliasedModel):
    worker: CallId
    claims: list[Claim] = []
    renewals: list[LeaseRenewal] = []
    reports: list[OutcomeReport] = []
    reconciliation_results: list[ReconciliationResult] = Field(default=[], alias="findings")


class Lease(_AliasedModel):
    action: Literal["run", "cancel", "drop"] = Field(
        alias="order", description="drop: the call is not, or no longer, this worker's."
    )
    lease_s: float = 0
    checkpoint: Any = None


class SyncReply(BaseModel):
    leases: dict[str, Lease] = Field(description="For each claim and renewal, by nonce.")
    steps: dict[str, SignedInvocation] = Field(default={}, description="For each `next_nonce` that has claimed one.")
    errors: list[str] | None = Field(default=None, description="What was wrong with each malformed item.")


class ReconciliationRequest(BaseModel):
    """A request to find out whether an `unknown` write took effect."""

    ticket: SignedInvocation
    nonce: str
    worker: str
    conclusive: bool = Field(description="That worker stopped more than the tool's `max_processing_s` ago.")
    control: SignedInvocation | None = Field(
        default=None, description="A successful write of the tool, to test the lookup on."
    )


class WorkOffer(_AliasedModel):
    """Queued jobs to claim, and `unknown` writes to reconcile. An offer changes no state."""

    jobs: list[SignedInvocation] = []
    reconciliation_requests: list[ReconciliationRequest] = Field(default=[], alias="doubts")


class Heartbeat(_AliasedModel):
    worker: CallId
    version: SemVer
    held_slots: int = Field(
        alias="holding", ge=0, le=10_000, description="Slots that it may be using, even above its share."
    )
    faults: dict[str, str] = Field(default={}, description="Each tool whose probe fails, and how.")
    calls: int = Field(default=0, ge=0, le=10**9, description="In the last minute.")
    errors: int = Field(default=0, ge=0, le=10**9)
    is_stopping: bool = Field(default=False, alias="leaving")


class CapacityShare(BaseModel):
    """A worker's part of its service's limits. It is valid until the next heartbeat's reply."""

    slots: int
    job_slots: int
    standby: bool = Field(default=False, description="Take no calls: a healthy replica serves this version.")
    has_peers: bool = Field(default=False, description="Other replicas run this version.")
    rate_per_s: float | None = None
    heartbeat_s: float = 1.0
