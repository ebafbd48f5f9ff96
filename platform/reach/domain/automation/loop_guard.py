"""Cuts off loops of triggers by holding an event, which then causes no further one.

The depth of a chain travels in `tracestate`, which connectors send to their backends. Most business systems drop it, so
a trigger's events are also counted: all of them, and those with identical parameters.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from reach.domain.automation.firings import Firing
from reach.protocol import json_codec
from reach.protocol.structs import Struct
from reach.protocol.trace_context import build_trace_context
from reach.protocol.units import parse_rate

MAX_DEPTH = 8
PAUSED = "paused"
DEPTH_ENTRY = re.compile(r"\s*reach=(\d{1,4})\s*")


class EventCounter(Struct):
    """The limit on a set of events within one fixed window."""

    key: str
    name: str  # Of the trigger's field that sets it.
    limit: int
    expires_at: float


class GuardedFiring(Struct):
    """The record on `reach.events`. It holds all that its admission needs, so a later edit does not change it."""

    firing: Firing
    counters: list[EventCounter]


def build_counter(name: str, rate: str, firing: Firing, subject: Any) -> EventCounter:
    """Return the counter that `firing` shares with those of its cause and window that have an equal `subject`."""
    limit, period_s = parse_rate(rate)
    window_index = int(firing.at // period_s)
    key = hashlib.sha256(json_codec.encode([firing.cause, name, period_s, window_index, subject])).hexdigest()[:32]
    return EventCounter(key, name, limit, (window_index + 1) * period_s)


def continue_trace(firing: Firing, headers: Mapping[str, Any]) -> Firing:
    """Return `firing` in the trace of `headers`, one level deeper. Past MAX_DEPTH it is held."""
    context = build_trace_context(headers.get("traceparent"), headers.get("tracestate"))
    depth, other_entries = 1, []
    for entry in filter(None, context.get("tracestate", "").split(",")):
        if match := DEPTH_ENTRY.fullmatch(entry):
            depth = int(match[1]) + 1
        else:
            other_entries.append(entry)
    firing = firing.replace(
        traceparent=context.get("traceparent") or f"00-{firing.reach_id}-{firing.reach_id[:16]}-01",
        tracestate=",".join([f"reach={depth}", *other_entries]),
    )
    return firing.replace(state="held", reason="depth") if depth > MAX_DEPTH else firing


def admit_firings(events: Sequence[GuardedFiring], counts: Counter[str], paused: Collection[str]) -> list[Firing]:
    """Return the firings of the new `events`, held if their cause is in `paused` or past a limit. Updates `counts`."""
    firings = []
    for event in events:
        firing = event.firing
        if firing.state != "held":
            if exceeded := [counter.name for counter in event.counters if counts[counter.key] >= counter.limit]:
                firing = firing.replace(state="held", reason=exceeded[0])
            else:
                counts.update(counter.key for counter in event.counters)
                if firing.cause in paused:
                    firing = firing.replace(state="held", reason=PAUSED)
        firings.append(firing)
    return firings
