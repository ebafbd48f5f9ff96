"""The messages with which a subscribed agent takes its events from the hub."""

from typing import Annotated, Any

from pydantic import BaseModel, Field

from reach.protocol.intent import CallId, StrictModel

MAX_EVENT_WAIT_S = 30.0
LeaseToken = Annotated[
    str, Field(pattern=r"^[0-9a-f]{32}$", description="Random, and new for each event. A retry repeats it.")
]


class Event(BaseModel):
    id: str = Field(description="The same for every delivery, so a write with this id runs once.")
    trigger: str
    time: float = Field(description="When the event arrived, in seconds since the epoch.")
    attempt: int = Field(description="1 for the first delivery.")
    data: Any = None


class EventRequest(StrictModel):
    lease: LeaseToken
    acknowledge: CallId | None = Field(default=None, description="The id of the event that was just handled.")
    wait: float = Field(default=0, ge=0, le=MAX_EVENT_WAIT_S, description="Seconds to wait for an event.")


class EventReply(BaseModel):
    event: Event | None = None
    lease_s: float = Field(description="Unless it is renewed or acknowledged by then, the event is delivered again.")


class EventLease(StrictModel):
    id: CallId
    lease: LeaseToken
