"""Kafka and Redis are awaited only with no row locked, and what they answer still decides the entry."""

from contextlib import closing

import pytest

from reach.domain.catalog.items import DisabledTool
from reach.protocol.errors import Unavailable
from reach.protocol.result import build_rejected_outcome
from reach.protocol.worker import Claim
from support.ledger_simulation import ALLOW_RULE, LedgerSimulation

STEPS = [{"id": "a", "tool": "pay", "params": {"amount": 1}}]


@pytest.fixture
def simulation():
    with closing(LedgerSimulation()) as running:
        yield running


def claim_last_ticket(simulation):
    return simulation.sync_worker(claims=[Claim(ticket=simulation.tickets[-1], nonce="first")]).leases["first"].action


@pytest.mark.parametrize("is_published", [True, False])
def test_a_claim_waits_for_a_catalog_change_that_this_process_has_not_read(simulation, is_published):
    async def catch_up():
        assert not simulation.database.is_in_transaction
        if is_published:
            simulation.catalog.apply_changes(
                {"disabled/pay": DisabledTool(by="admin")}, simulation.database.catalog_revision
            )

    simulation.send_intent("call", tool="pay")
    simulation.database.catalog_revision += 1
    simulation.follower.catch_up = catch_up
    assert claim_last_ticket(simulation) == ("drop" if is_published else "run")


def test_a_current_catalog_costs_a_claim_no_second_transaction(simulation):
    simulation.send_intent("call", tool="pay")
    assert (claim_last_ticket(simulation), simulation.database.transaction_count) == ("run", 1)


def test_an_unreadable_catalog_neither_starts_nor_ends_a_write(simulation):
    def check_readable():
        raise Unavailable("A catalog record is unreadable.")

    simulation.send_intent("call", tool="pay")
    simulation.follower.check_readable = check_readable
    with pytest.raises(Unavailable):
        claim_last_ticket(simulation)
    assert not simulation.entries


@pytest.mark.parametrize("concurrent_event", ["nothing", "over the limit", "canceled"])
def test_a_steps_rate_is_counted_once_with_the_locks_released(simulation, concurrent_event):
    counted = []

    async def acquire_permits(calls):
        assert not simulation.database.is_in_transaction
        counted.extend(calls)
        if concurrent_event == "canceled":
            await simulation.ledger.cancel_call(plan_id, None)
        return [
            build_rejected_outcome("rate_limited", "rate_limited", "Too many.")
            if concurrent_event == "over the limit"
            else None
        ]

    simulation.set_rule(f"{ALLOW_RULE};rate:5/m")
    simulation.rate_limiter.acquire_permits = acquire_permits
    plan_id = simulation.send_intent("plan", steps=STEPS, not_before="2027-01-04T12:00:05Z")
    simulation.advance_clock(5)
    expected = {"nothing": ("running", 1), "over the limit": ("failed", 0), "canceled": ("canceled", 0)}[
        concurrent_event
    ]
    assert (simulation.entries[plan_id].status, len(simulation.tickets)) == expected
    assert len(counted) == 1


def test_a_revoked_key_stops_the_waiting_step_of_its_plan(simulation):
    plan_id = simulation.send_intent("plan", steps=STEPS)
    simulation.set_keys(simulation.signer.keyring.generate_key_id(), revoked=[simulation.key_id])
    assert claim_last_ticket(simulation) == "drop"
    assert simulation.entries[plan_id].outcome.error.code == "key_revoked"
