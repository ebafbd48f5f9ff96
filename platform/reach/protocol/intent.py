"""The request that an agent sends."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from reach.protocol import json_codec, limits
from reach.protocol.errors import InvalidInput, Unauthenticated
from reach.protocol.identity import Identity, parse_assertion
from reach.protocol.units import Name

CallId = Annotated[str, Field(min_length=1, max_length=limits.ID_CHARS, pattern=r"^[^\x00-\x1f\x7f]+$")]
StepId = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_-]{0,63}$")]
Text = Annotated[str, Field(min_length=1, max_length=limits.TEXT_CHARS)]
Mode = Literal["parallel", "sequential"]


class StrictModel(BaseModel):
    """A model that rejects unknown keys, so that a misspelt key is never silently ignored."""

    model_config = ConfigDict(extra="forbid")


class Step(StrictModel):
    id: StepId
    tool: CallId
    params: dict[str, Any] = Field(
        default={}, description="A string may hold ${CEL} over steps, params, user and identity."
    )
    after: list[StepId] = Field(default=[], description="Steps to wait for, besides those that it references.")
    when: str | None = Field(default=None, description="CEL; the step is skipped when it is false.")
    version: CallId | None = None
    purpose: CallId | None = None


Steps = Annotated[list[Step], Field(min_length=1, max_length=limits.PLAN_STEPS)]


class Snapshot(StrictModel):
    """A point in time that a task reads at, which also fixes tool versions. Any agent with the value can join it."""

    id: CallId
    time: AwareDatetime


class Feedback(StrictModel):
    id: CallId = Field(description="The earlier intent.")
    useful: bool = True
    tool: CallId | None = Field(default=None, description="The tool that was right, if another was chosen.")


class FindQuery(StrictModel):
    """A query for permitted tools: one by id, the best matches for a text, or, with neither, a page of all."""

    tool: CallId | None = None
    text: Text | None = None
    limit: int = Field(default=5, ge=1, le=200)
    after: CallId | None = Field(default=None, description="The last tool id of the previous page.")


class StatedIdentity(StrictModel):
    """A user that an administrator or a test case names, with no token."""

    issuer: str = ""
    subject: Annotated[str, Field(min_length=1)]
    email: str | None = None
    groups: list[str] = []

    def to_identity(self) -> Identity:
        return Identity(self.issuer, self.subject, self.email, tuple(self.groups))


class Intent(StrictModel):
    id: CallId = Field(description="Unique for this agent. The same id never makes a second write.")
    agent: Name
    time: AwareDatetime = Field(description="Bounds the reuse of a signed record, to 24 hours around its append time.")

    tool: CallId | None = None
    text: Text | None = Field(default=None, description="Route by meaning. With `tool` it is only context.")
    steps: Steps | None = None
    get: CallId | None = None
    cancel: CallId | None = None
    feedback: Feedback | None = None
    find: FindQuery | None = None

    session: CallId | None = None
    params: dict[str, Any] | None = None
    mode: Mode | None = None
    purpose: CallId | None = None
    user: CallId | dict[str, Any] | None = Field(default=None, description="The agent's unverified label for its user.")
    assertion: str | None = Field(default=None, description="From POST /v1/assertions: the verified user.")
    identity: StatedIdentity | None = Field(default=None, description="Administrators only, with `explain`.")
    version: CallId | None = Field(default=None, description="A range, such as ^1.2 or >=1.0 <3.")
    confirms: CallId | None = Field(default=None, description="The id whose `confirm` this answers.")
    attempt: int = Field(default=1, ge=1, le=1_000_000, description="A higher one reopens a call that never started.")
    ttl_s: float = Field(default=limits.DEFAULT_TTL_S, gt=0, le=limits.MAX_TTL_S, description="Time allowed to start.")
    not_before: AwareDatetime | None = None
    snapshot: Snapshot | Literal["new"] | None = Field(default=None, description='"new", alone, opens one.')
    background: bool = Field(default=False, description="Queue it as a job, whatever the tool.")
    joinable: bool = Field(default=False, description="Join an identical write that is still open or `unknown`.")
    join_succeeded: bool = Field(default=False, description="With joinable: or that succeeded in the last 10 minutes.")
    max_bytes: int | None = Field(default=None, ge=200, description="A size budget for a read's payload.")
    cursor: str | None = Field(default=None, max_length=limits.CURSOR_CHARS, description="From a partial result.")
    explain: bool = Field(default=False, description="Answer with the decision, and call nothing.")
    draft: bool = Field(default=False, description="Debug mode, in which drafts can be called. Administrators only.")

    @model_validator(mode="after")
    def _check_single_operation(self) -> Self:
        operations = (self.tool or self.text, self.steps, self.get, self.cancel, self.feedback, self.find)
        if 6 - operations.count(None) + (self.snapshot == "new") != 1:
            raise ValueError("an intent needs exactly one of tool, text, steps, get, cancel, feedback and find")
        values = [self.params, self.user, *[step.params for step in self.steps or ()]]
        if limits.exceeds_depth(values, limits.NESTING + 1):
            raise ValueError(f"values nest deeper than the limit of {limits.NESTING} levels")
        return self


_CALL_ID: TypeAdapter[str] = TypeAdapter(CallId)


def validate_call_id(call_id: Any) -> str:
    """Return `call_id`. Raises InvalidInput if it is not a valid CallId."""
    try:
        return _CALL_ID.validate_python(call_id)
    except ValidationError:
        raise InvalidInput(f"An id must be one line of text, of 1 to {limits.ID_CHARS} characters.") from None


DIGEST_EXCLUDED_FIELDS = frozenset({"id", "agent", "time", "ttl_s", "attempt", "joinable", "join_succeeded"})
_format_canonical_json = json_codec.build_formatter(
    sort_keys=True, separators=(",", ":"), allow_nan=False, check_circular=False
)


def compute_digest(fields: Mapping[str, Any]) -> str:
    """Return the digest of an intent's content, independent of key order and formatting.

    Of a user, only the issuer and the subject count, so a renewed assertion gives the same digest.
    Raises ValueError if `fields` holds a number that JSON cannot represent.
    """
    content = {name: value for name, value in fields.items() if value and name not in DIGEST_EXCLUDED_FIELDS}
    if "assertion" in content:
        with suppress(Unauthenticated):  # The router refuses the intent, and its result needs some digest.
            content["identity"] = parse_assertion(str(content["assertion"])).identity.key
            del content["assertion"]
    elif "identity" in content:
        with suppress(ValidationError):
            content["identity"] = StatedIdentity.model_validate(content["identity"]).to_identity().key
    return hashlib.sha256(_format_canonical_json(content).encode()).hexdigest()[:32]


def compute_reach_id(agent: str, call_id: str) -> str:
    """Return the platform's id for a call. It is a valid trace id, and is used as one if the agent sends none."""
    return hashlib.sha256(f"{agent}\n{call_id}".encode()).hexdigest()[:32]


def get_root_id(reach_id: str) -> str:
    """Return the reach_id of a step's plan, or `reach_id` itself if it is not a step's."""
    return reach_id.partition(".")[0]
