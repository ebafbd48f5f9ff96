"""Cancellations in advance, by the users of one agent and by the agent itself."""

from contextlib import closing

import pytest

from reach.protocol.call import Call, Command
from reach.protocol.identity import Identity, get_identity_key
from reach.protocol.intent import compute_reach_id
from support.catalogs import decide_fields
from support.ledger_simulation import LedgerSimulation

FIRST, SECOND = Identity("issuer", "u1"), Identity("issuer", "u2")


@pytest.mark.parametrize(
    ("cancellers", "sender", "status"),
    [
        ([FIRST], FIRST, "canceled"),
        ([SECOND], FIRST, "queued"),
        ([SECOND], None, "queued"),
        ([None], FIRST, "canceled"),
        ([SECOND, None], FIRST, "canceled"),
        ([None, SECOND], FIRST, "canceled"),
        ([FIRST, SECOND], FIRST, "canceled"),
    ],
)
def test_a_tombstone_stops_only_the_calls_that_its_author_may_cancel(cancellers, sender, status):
    with closing(LedgerSimulation()) as simulation:
        reach_id, now = compute_reach_id("bot", "a1"), simulation.now
        call = Call(reach_id, "a1", "bot", simulation.key_id, "digest", now, now, now + 60, "", identity=sender)
        for identity in cancellers:
            tombstone = call.replace(digest="", identity=identity)
            simulation.run(simulation.ledger.cancel_call(reach_id, tombstone, get_identity_key(identity)))
        target = decide_fields(simulation.catalog, tool="import").target
        simulation.run(simulation.ledger.apply_records([Command("admit", call, target)]))
        assert (simulation.entries[reach_id].status, simulation.entries[reach_id].call.identity) == (status, sender)
