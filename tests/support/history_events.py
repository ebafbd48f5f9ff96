"""Builders of calls and history events, as the router and connectors produce them."""

import time

from reach.domain.history.events import parse_stored_event
from reach.protocol.call import Call, Command, Invocation, Target
from reach.protocol.intent import compute_reach_id
from reach.protocol.result import Outcome, Result
from reach.protocol.structs import encode

OK = Outcome(status="ok", payload={"available": 42})


def build_call(call_id, *, agent="clerk", key_id="000000aa", ttl_s=60, **changes):
    now = changes.pop("at", None) or round(time.time(), 3)
    fields = {
        "reach_id": compute_reach_id(agent, call_id),
        "id": call_id,
        "agent": agent,
        "key_id": key_id,
        "digest": "d" * 32,
        "received_at": now,
        "routed_at": now,
        "deadline": now + ttl_s,
        "traceparent": f"00-{'1' * 32}-{'2' * 16}-01",
        "time": "2027-01-02T10:00:00Z",
        "other_fields": {"tool": "stock.query"},
        "tool": "stock.query",
        "version": "1.0.0",
    }
    return Call(**fields | changes)


def build_target(**changes):
    fields = {"tool": "stock.query", "version": "1.0.0", "service": "shop", "service_version": "1.0.0"}
    return Target(**fields | {"effect": "read", "params": {"sku": "P-1"}, "repeatable": True, "timeout_s": 1} | changes)


def build_events(*contents, after_s=0.004):
    """Return one event for each invocation, command or result in `contents`, at consecutive offsets."""
    events, at = [], 0.0
    for offset, content in enumerate(contents):
        if isinstance(content, Result):
            reach_id, kind, at = content.reach_id, "result" if content.final else "progress", at + after_s
        else:
            reach_id, at = content.call.reach_id, max(at, content.call.received_at)
            kind = "command" if isinstance(content, Command) else "invocation"
        events.append(parse_stored_event(reach_id, at, kind, 0, offset, False, encode(content)))
    return events


def build_answered_events(call, outcome=OK, **target):
    return build_events(Invocation(call=call, target=build_target(**target)), call.build_result(outcome))
