"""Decides whether a write joins an earlier one that has the same join key."""

from reach.domain.ledger.entry import Entry
from reach.protocol.call import Call

# A write joins one that closed at least this long after it was sent. A smaller difference may be clock skew between two
# sequential writes.
CLOCK_SKEW_S = 1.0
JOIN_SUCCEEDED_S = 600.0


def get_join_cutoff(call: Call) -> float:
    """Return the time at or before which a write must have closed for `call` never to join it."""
    return call.received_at + (-JOIN_SUCCEEDED_S if call.join_succeeded else CLOCK_SKEW_S)


def can_join(call: Call, leader: Entry) -> bool:
    """Return True if `call` shares the outcome of `leader`, a write with the same join key."""
    if leader.is_compensated:
        return False
    if leader.closed_at is None:
        return True
    if leader.status == "ok":
        return leader.closed_at > get_join_cutoff(call)
    return leader.closed_at > call.received_at + CLOCK_SKEW_S and leader.get_outcome().started is not False
