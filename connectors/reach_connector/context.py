"""The context of the call that a tool is serving."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Protocol

from reach.protocol import json_codec, limits
from reach.protocol.identity import Identity
from reach.protocol.result import JobProgress
from reach_connector.files import NO_FILE_STORE, FileStore


class UserToken(Protocol):
    """The source of one user's backend token during one attempt of a call."""

    grant_id: str

    async def get_token(self) -> str:
        """Return a valid access token. Raises UserNotAuthorized or NotSent if there is none."""

    def reject_token(self, token: str) -> None:
        """Make the next `get_token` replace `token`, which the backend has rejected."""


@dataclass(slots=True)
class CallContext:
    """Passed to a tool that has a parameter of this type. Its methods are thread-safe and never block."""

    reach_id: str
    """Equal for every attempt of one call, and distinct between agents: use it as the backend's idempotency key."""
    id: str = ""
    agent: str = ""
    session: str | None = None
    user: str | dict[str, Any] | None = None
    """The agent's own label for its user, which nothing verifies."""
    purpose: str | None = None
    as_of: datetime | None = None
    """The time of the caller's snapshot, for a tool with `snapshot="as_of"`; None outside a task."""
    timeout_s: float | None = None
    traceparent: str | None = None
    tracestate: str | None = None
    position: str | None = None
    """The position after an earlier partial reply to the same call, if the agent sent that result's cursor."""
    files: FileStore = field(default=NO_FILE_STORE, repr=False)
    """The files that the agent has uploaded to the hub."""
    checkpoint: Any = None
    """The value that the job last passed to `save`, on any replica."""
    canceled: bool = False
    """A sync tool should poll this and raise when it is True. An async tool receives CancelledError."""
    is_probe: bool = False
    """True for a health probe or a call from `connector verify`, which act for no user."""
    identity: Identity | None = None
    """The user whom the identity provider has authenticated, or None."""
    last_progress: JobProgress | None = None
    on_change: Callable[[], None] | None = field(default=None, repr=False)
    backend_token: str | None = field(default=None, repr=False)
    """The user's access token for the backend, in a tool with `auth`. It is renewed in place, and None once revoked."""
    user_token: UserToken | None = field(default=None, repr=False)
    accepts_sliced_payload: bool = field(default=False, repr=False)

    def progress(self, done: float, total: float | None = None, message: str | None = None) -> None:
        """Report a job's progress. A non-finite `done` is stored as 0, and a non-finite `total` as None."""
        self.last_progress = JobProgress(
            done=done if math.isfinite(done) else 0,
            total=total if total is not None and math.isfinite(total) else None,
            message=message and message[:500].encode(errors="backslashreplace").decode(),
        )
        if self.on_change:
            self.on_change()

    def save(self, checkpoint: Any) -> None:
        """Set the JSON value that a job resumes from. It is stored asynchronously, so a resumed job may repeat work.

        Raises ValueError if `checkpoint` cannot be stored. A ToolError would imply that the job has changed nothing.
        """
        try:
            encoded = json_codec.encode(checkpoint)
            value = json_codec.decode(encoded)
        except ValueError as error:
            raise ValueError(f"The checkpoint is not JSON data: {error}") from None
        if len(encoded) > limits.CHECKPOINT_BYTES or limits.exceeds_depth(value, limits.PAYLOAD_NESTING):
            raise ValueError(
                f"A checkpoint is limited to {limits.CHECKPOINT_BYTES} bytes and {limits.PAYLOAD_NESTING} levels."
            )
        self.checkpoint = value
        if self.on_change:
            self.on_change()
