"""A result goes to its sender's shard only while no other process may be waiting for it."""

import pytest

from reach.domain.ledger import events, state_machine
from reach.domain.ledger.entry import Entry
from reach.protocol.call import ApprovalRequirement
from support.history_events import build_call, build_target

SHARD, OTHER_SHARD = "clerk.shard-0", "clerk.shard-1"
CALL = build_call("a", result_shard=SHARD)


def build_entry(**changes):
    return Entry(CALL, "running", 0, build_target(effect="write")).replace(**changes)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, SHARD),
        ({"target": build_target(job=True)}, None),
        ({"not_before": 1.0}, None),
        ({"approval_requirement": ApprovalRequirement()}, None),
        ({"revision": 1}, None),
    ],
)
def test_deferred_results_go_to_the_shared_topic(changes, expected):
    assert build_entry(**changes).result_recipient == CALL.replace(result_shard=expected)


@pytest.mark.parametrize(("shard", "expected"), [(SHARD, SHARD), (OTHER_SHARD, None), (None, None)])
def test_a_resend_or_lookup_from_another_process_moves_results_to_the_shared_topic(shard, expected):
    for event in (events.Resent(CALL.replace(result_shard=shard)), events.ResultAwaited(shard)):
        entry, _ = state_machine.apply_event(build_entry(), event, 0, state_machine.LeaseSettings(30, 3))
        assert entry.result_recipient.result_shard == expected
