"""The records that the router sends to connectors and to the coordinator.

Every authentic intent becomes one Invocation or one Command, which holds all fields of the intent. Times are seconds
since the epoch.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, field
from pydantic import BaseModel, Field

from reach.protocol.identity import Identity
from reach.protocol.intent import Snapshot
from reach.protocol.result import FINAL_STATUSES, BudgetStatus, Outcome, Result, Timings
from reach.protocol.structs import Struct, serialized_default

# How long past a deadline the platform waits for a result that may be in transit.
DEADLINE_GRACE_S = 0.5
RETRY_DELAY_S = 0.5
# The intent fields that a Call stores as fields of its own. The others are in `Call.other_fields`.
CALL_FIELD_BY_INTENT_FIELD = {
    name: name for name in ("id", "agent", "time", "attempt", "session", "user", "purpose", "joinable")
}
CALL_FIELD_BY_INTENT_FIELD |= {"join_succeeded": "join_succeeded", "draft": "debug"}
# These become `Call.identity`. An assertion is never stored.
IDENTITY_FIELDS = ("assertion", "identity")


def _to_milliseconds(seconds: float) -> float:
    return round(seconds * 100_000) / 100 if seconds > 0 else 0.0


class Decision(Struct):
    """How the router selected the tool, and which rule applied."""

    by: Literal["id", "text", "plan", "compensation", "undo"] = serialized_default("id")
    catalog: Annotated[int, Meta(description="The catalog's revision.")] = serialized_default(0)
    rule: Annotated[str | None, Meta(description="The rule that decided.")] = None
    model: str | None = None
    feedback: Annotated[int | None, Meta(description="The revision of the last feedback applied.")] = None
    confidence: float | None = None
    candidates: Annotated[list[dict[str, Any]] | None, Meta(description="With their scores, best first.")] = None
    reason: str | None = None


class Call(Struct):
    """The identity and context of one call, from its intent to its result."""

    reach_id: Annotated[str, Meta(description="A plan step's is the plan's, a dot, and the step's key.")]
    id: str
    agent: str
    key_id: Annotated[str, Meta(description="The key from which this call's result key derives.")]
    digest: str
    received_at: Annotated[float, Meta(description="The broker's append time.")]
    routed_at: float
    deadline: Annotated[float, Meta(description="The latest time at which it may start.")]
    traceparent: str
    tracestate: str | None = None
    time: str | None = None
    attempt: int = serialized_default(1)
    session: str | None = None
    user: str | dict[str, Any] | None = None
    identity: Annotated[Identity | None, Meta(description="The verified user.")] = None
    purpose: str | None = None
    joinable: bool | None = None
    join_succeeded: bool | None = None
    debug: bool | None = None
    sent_by: Annotated[str | None, Meta(description="The administrator, schedule or trigger that sent it.")] = None
    other_fields: Annotated[
        dict[str, Any] | None,
        Meta(description="The intent's other fields, as sent; `params` only if they were changed or refused."),
    ] = field(default=None, name="asked")
    decision: Decision | None = None
    tool: str | None = None
    version: str | None = None
    sensitive: list[str] | None = None
    undoes: Annotated[str | None, Meta(description="Of a compensation: the reach_id of its write.")] = None
    result_shard: Annotated[str | None, Meta(description="The result shard that its sender reads.")] = None

    @property
    def is_step(self) -> bool:
        return "." in self.reach_id

    @property
    def identity_key(self) -> str | None:
        return self.identity.key if self.identity else None

    def is_accessible_to(self, identity_key: str | None) -> bool:
        """Return True if this call was made for the user `identity_key`. None is the agent, which owns every call."""
        return identity_key is None or identity_key == self.identity_key

    def compute_timings(self, started_at: float, tool_s: float = 0.0) -> Timings:
        """Return the latency breakdown of a call whose tool started at `started_at` and ran for `tool_s`."""
        return Timings(
            to_router_ms=_to_milliseconds(self.routed_at - self.received_at),
            platform_ms=_to_milliseconds(started_at - self.routed_at),
            tool_ms=_to_milliseconds(tool_s),
        )

    def build_result(self, outcome: Outcome, **changes: Any) -> Result:
        """Return `outcome` as the result of this call. `changes` overrides fields."""
        return Result.model_validate(
            {
                **outcome.__dict__,
                "id": self.id,
                "reach_id": self.reach_id,
                "agent": self.agent,
                "final": outcome.status in FINAL_STATUSES,
                "digest": self.digest,
                "tool": self.tool,
                "version": self.version,
                "session": self.session,
                "identity_key": self.identity_key,
                "attempt": self.attempt,
                "intent_time": self.time,
                **changes,
            }
        )


class Target(Struct):
    """The tool version to run, with its parameters and execution options."""

    tool: str
    version: str
    service: str
    service_version: str
    effect: Literal["read", "write"]
    params: dict[str, Any]
    repeatable: Annotated[bool, Meta(description="A read or an idempotent write.")]
    timeout_s: Annotated[float | None, Meta(description="For each attempt. A job has none unless it sets one.")] = None
    retries: int = serialized_default(0)
    job: bool | None = None
    reconcile: bool | None = None
    max_processing_s: Annotated[float | None, Meta(description="The maximum delay until a lookup finds it.")] = None
    as_of: Annotated[str | None, Meta(description="The time of the task's snapshot.")] = None
    recheck: Annotated[list[str] | None, Meta(description="Under a snapshot: the fields that must not drift.")] = None
    unchecked: Annotated[bool | None, Meta(description="Under a snapshot: nothing verifies this read.")] = None
    max_bytes: int | None = None
    cursor: str | None = None

    @property
    def max_duration_s(self) -> float:
        """The maximum duration of all attempts, with the delays between them."""
        return ((self.timeout_s or 0) + RETRY_DELAY_S) * (self.retries + 1)


class Invocation(Struct):
    """On `reach.invocations.<service>`, signed with each of the connector's keys and with the platform's."""

    call: Call
    target: Target
    claim: Annotated[bool, Meta(description="Claim it at the hub first, and report the outcome there.")] = (
        serialized_default(False)
    )
    reply_to: Annotated[str | None, Meta(description="Otherwise, the topic for the result.")] = None
    sealed_keys: Annotated[dict[str, str] | None, Meta(description="The result key, by connector key id.")] = None

    @property
    def seal_context(self) -> str:
        return f"{self.call.reach_id}\n{self.call.digest}\n{self.call.key_id}"


class ApprovalRequirement(Struct):
    """The approval that a call needs before it starts."""

    roles: Annotated[list[str], Meta(description="An approver must hold them all.")] = serialized_default([])
    timeout_s: float | None = None
    budgets: Annotated[list[BudgetStatus] | None, Meta(description="The budgets that the write would exceed.")] = None


class PlannedStep(Struct, kw_only=True):
    """A step of a validated plan. Its `after` includes the steps that its expressions reference."""

    id: str
    tool: str
    params: dict[str, Any] = serialized_default({})
    after: list[str] = serialized_default([])
    when: str | None = None
    version: str | None = None
    purpose: str | None = None
    effect: Literal["read", "write"]
    undoable: bool = serialized_default(False)
    strict: bool = serialized_default(False)
    as_of: bool = serialized_default(False)
    recheck: list[str] | None = None
    undoes: Annotated[str | None, Meta(description="In an undo: the reach_id of the write, which has run.")] = None


class ValidatedPlan(Struct, kw_only=True):
    """A plan that has passed the router's validation."""

    steps: Annotated[list[PlannedStep], Meta(description="In topological order.")]
    sequential: bool = serialized_default(False)
    params: dict[str, Any] = serialized_default({})
    output: dict[str, Any] | None = None
    snapshot: Snapshot
    ttl_s: Annotated[float, Meta(description="How long each step may wait to start.")]
    releases: Annotated[list[str], Meta(description="The service@version of each step and compensation.")] = (
        serialized_default([])
    )

    @property
    def is_undo(self) -> bool:
        """Whether its steps are writes that ran earlier, and are only to be compensated."""
        return any(step.undoes for step in self.steps[:1])


class Command(Struct):
    """On `reach.commands`, signed with the platform's key.

    `admit` stores a job, a plan or a call that needs approval in the ledger. `refuse` rejects a call, unless the ledger
    already has an outcome for it. `get`, `cancel` and `feedback` apply to the id that the intent named. `answered`
    means that the router or the ledger has handled the call, and is only recorded in history.
    """

    kind: Literal["admit", "refuse", "get", "cancel", "feedback", "answered"]
    call: Call
    target: Target | None = None
    plan: ValidatedPlan | None = None
    approval: ApprovalRequirement | None = None
    not_before: float | None = None
    outcome: Outcome | None = None


class DeadLetter(BaseModel):
    """On `reach.dead-letters`: a record that could not be attributed, read or delivered."""

    reason: str
    message: str
    source: str = Field(description="The consumer group that rejected it.")
    topic: str
    partition: int
    offset: int
    size: int = 0
    value: str | None = Field(default=None, description="Base64; left out when it is over the intent size limit.")
    signature: str | None = None
