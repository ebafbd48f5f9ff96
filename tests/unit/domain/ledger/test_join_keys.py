"""Which writes have the same join key, and for how long they join."""

from contextlib import closing

import pytest

from reach.domain.ledger.entry import Entry
from reach.domain.ledger.join_keys import compute_join_key
from reach.protocol import json_codec
from reach.protocol.result import Outcome
from reach.protocol.worker import Claim, OutcomeReport
from support.ledger_simulation import RELEASED_ROW, LedgerSimulation


def compute_key(params_text, **call_fields):
    entry = Entry.from_json(RELEASED_ROW)
    target = entry.target.replace(params=json_codec.decode(params_text))
    return compute_join_key(entry.call.replace(**call_fields), target, None, None)


@pytest.mark.parametrize(
    ("first", "second", "is_identical"),
    [
        ('{"a": 1, "b": [{"c": 2, "d": 0}]}', '{"b": [{"d": -0.0, "c": 2e0}], "a": 1.0}', True),
        ('{"a": 1e23}', '{"a": 100000000000000000000000}', True),
        ('{"a": 0.100000000000000000010}', '{"a": 1.0000000000000000001e-1}', True),
        ('{"a": 0.1}', '{"a": 0.10000000000000000001}', False),
        ('{"a": 9007199254740993}', '{"a": 9007199254740992}', False),
        ('{"a": 1}', '{"a": true}', False),
        ('{"a": 1}', '{"a": "1"}', False),
        ('{"a": [1, 2]}', '{"a": [2, 1]}', False),
    ],
)
def test_parameters_are_compared_by_value(first, second, is_identical):
    assert (compute_key(first) == compute_key(second)) == is_identical


def test_the_key_of_a_stored_write_never_changes():
    assert compute_key('{"b": [0.1, 1e-7, 2.0], "a": "é\\n"}') == "5763ec0c85a88cf7c506ca1765f8ac26"


def test_each_agent_user_and_session_has_its_own_key():
    keys = [compute_key("{}", **fields) for fields in ({}, {"agent": "a"}, {"user": "a"}, {"session": "a"})]
    assert len(set(keys)) == 4


def test_a_success_is_joined_for_ten_minutes_which_joining_does_not_extend():
    with closing(LedgerSimulation()) as simulation:
        orders = []
        for nonce, delay_s in (("first", 0), ("second", 599), ("third", 2)):
            simulation.advance_clock(delay_s)
            reach_id = simulation.send_intent(nonce, tool="pay", joinable=True, join_succeeded=True)
            reply = simulation.sync_worker(claims=[Claim(ticket=simulation.tickets[-1], nonce=nonce)])
            orders.append(reply.leases[nonce].action)
            report = OutcomeReport(reach_id=reach_id, nonce=nonce, outcome=Outcome(status="ok"))
            simulation.sync_worker(reports=[report])
    assert orders == ["run", "drop", "run"]
