"""A firing: what one tick or one event causes. Its id derives from its cause, so a repeat is recognized."""

from typing import Literal

from reach.protocol.intent import compute_reach_id
from reach.protocol.structs import Struct

FiringState = Literal[
    "pending",  # Its intent is not yet in Kafka.
    "sent",
    "waiting",  # For the subscribed agent.
    "acknowledged",
    "held",  # For an operator.
    "discarded",
    "skipped",  # A tick that made no intent.
]


class Firing(Struct, kw_only=True):
    id: str
    cause: str  # `schedule:NAME` or `trigger:NAME`
    agent: str
    at: float  # The tick, or the event's arrival.
    state: FiringState
    reason: str | None = None  # Why it is held or skipped.
    is_call: bool = True  # Otherwise `content` is for the agent's `events()`.
    content: str | None = None  # JSON: the intent without its time, or the event's data.
    traceparent: str | None = None
    tracestate: str | None = None

    @property
    def reach_id(self) -> str:
        return compute_reach_id(self.agent, self.id)
