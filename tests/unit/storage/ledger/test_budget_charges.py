"""When the ledger reserves and releases a budget. The counters' SQL is tested on real PostgreSQL."""

from collections import Counter
from contextlib import asynccontextmanager, closing
from decimal import Decimal

import pytest

from reach.domain.budgets.budget import Budget
from reach.domain.ledger.action_rules import compute_state_token
from reach.operations.recovery.ledger import EntryHistory
from reach.operations.recovery.recover import rebuild_calls
from reach.protocol.call import Invocation
from reach.protocol.result import Outcome, build_failed_outcome
from reach.protocol.worker import Claim, OutcomeReport
from reach.storage.ledger.budget_counters import BudgetChanges
from support.ledger_simulation import SETTINGS, LedgerSimulation

OK, FAILED = Outcome(status="ok"), build_failed_outcome("failed", "tool_error", "409")
UNKNOWN = build_failed_outcome("unknown", "backend_error", "500")
DAY_S = 86_400


class BudgetedLedger(LedgerSimulation):
    def __init__(self, counters):
        super().__init__()
        self.counters, self.nonces = counters, {}
        self.database.transaction = self._roll_back_on_error
        self.set_budget()

    @asynccontextmanager
    async def _roll_back_on_error(self):
        snapshots = [(table, dict(table)) for table in (self.database.rows, self.database.entries)]
        try:
            yield self.database
        except Exception:
            for table, snapshot in snapshots:
                table.clear()
                table.update(snapshot)
            raise

    def set_budget(self, name="spend", **fields):
        defaults = {"tool": "*", "amount": "params.amount", "limit": 10, "period": "1d"}
        self.change_catalog({f"budget/{name}": Budget(name=name, **defaults | fields)})

    def list_use(self):
        return list(self.counters.values())

    def claim_ticket(self, ticket=None):
        """Claim `ticket`, by default the latest, and return its entry."""
        ticket = ticket or self.tickets[-1]
        reach_id = Invocation.from_json(ticket.invocation).call.reach_id
        self.nonces[reach_id] = nonce = f"nonce{len(self.results)}-{len(self.tickets)}"
        action = self.sync_worker(claims=[Claim(ticket=ticket, nonce=nonce)]).leases[nonce].action
        assert (action == "run") == (self.entries[reach_id].state == "running")
        return self.entries[reach_id]

    def start_write(self, call_id, amount, tool="pay", **fields):
        self.send_intent(call_id, tool=tool, params={"amount": amount}, **fields)
        return self.claim_ticket()

    def report_outcome(self, entry, outcome, **fields):
        reach_id = entry.call.reach_id
        report = OutcomeReport(reach_id=reach_id, nonce=self.nonces[reach_id], outcome=outcome, **fields)
        return self.sync_worker(reports=[report])


@pytest.fixture
def counters(monkeypatch):
    stored = {}

    async def save(changes, _):
        changes.check_stored_use({key: stored.get(key, Decimal(0)) for key in changes.deltas})
        stored.update({key: stored.get(key, 0) + delta for key, delta in changes.deltas.items()})

    monkeypatch.setattr(BudgetChanges, "save", save)
    return stored


@pytest.fixture
def ledger(counters):
    with closing(BudgetedLedger(counters)) as running:
        yield running


def test_the_limit_is_exact_and_a_denial_says_what_is_left(ledger):
    ledger.set_budget(limit="0.35")
    assert [ledger.start_write(f"call{index}", 0.1).status for index in range(4)] == ["running"] * 3 + ["denied"]
    result = ledger.results[-1]
    assert (result.started, result.error.code, result.error.retryable) == (False, "budget_exceeded", False)
    assert (result.error.budget.remaining, result.error.budget.resets_at) == ("0.05", "2027-01-05T00:00:00Z")
    assert result.error.retry_after_s == DAY_S / 2
    too_large = ledger.start_write("large", 1).outcome.error
    assert (too_large.budget.remaining, too_large.retry_after_s) == ("0.05", None)
    assert ledger.start_write("rest", 0.05).status == "running"
    ledger.now += DAY_S / 2
    assert ledger.start_write("call3", 0.1, attempt=2).status == "running"
    assert ledger.list_use() == [Decimal("0.35"), Decimal("0.1")]


def test_claims_in_one_batch_count_each_other(ledger):
    ledger.start_write("earlier", 3)
    for index, amount in enumerate([4, 4, 3]):
        ledger.send_intent(f"call{index}", tool="pay", params={"amount": amount})
    claims = [Claim(ticket=ticket, nonce=f"n{index}") for index, ticket in enumerate(ledger.tickets[1:])]
    assert [lease.action for lease in ledger.sync_worker(claims=claims).leases.values()] == ["run", "drop", "run"]
    assert ledger.list_use() == [10]


def test_a_write_is_charged_to_all_its_budgets_or_to_none(ledger):
    ledger.set_budget("weekly", limit=6, period="1w")
    ledger.start_write("first", 5)
    assert ledger.start_write("second", 2).outcome.error.budget.name == "weekly"
    assert ledger.start_write("third", 6).outcome.error.budget.resets_at == "2027-01-11T00:00:00Z"
    assert ledger.list_use() == [5, 5]


@pytest.mark.parametrize(("happened", "used"), [(True, 6), (False, 0)])
def test_an_unknown_write_is_held_until_settled_and_released_to_its_own_period(ledger, happened, used):
    entry = ledger.start_write("call", 6)
    ledger.report_outcome(entry, UNKNOWN)
    assert ledger.start_write("second", 6).status == "denied"
    ledger.now += DAY_S
    ledger.start_write("tomorrow", 7)
    ledger.settle_write(entry.call.reach_id, happened)
    assert ledger.list_use() == [used, 7]


def test_a_success_that_contradicts_its_settlement_is_charged_once_even_past_the_limit(ledger):
    entry = ledger.start_write("call", 6)
    ledger.report_outcome(entry, UNKNOWN)
    ledger.settle_write(entry.call.reach_id, False)
    assert ledger.start_write("second", 7).status == "running"
    for _ in range(2):
        ledger.report_outcome(entry, OK)
    assert (ledger.list_use(), ledger.start_write("third", 1).status) == ([13], "denied")


def test_a_failure_releases_once_even_after_the_budget_is_removed(ledger):
    ledger.start_write("other", 1)
    entry = ledger.start_write("call", 6)
    ledger.change_catalog({"budget/spend": None})
    for _ in range(2):
        ledger.report_outcome(entry, FAILED)
    assert ledger.list_use() == [1]


def test_a_restart_reserves_nothing_and_no_budget_stops_it(ledger):
    ledger.start_write("call", 6, tool="upsert")
    ledger.set_budget(limit=0)
    ledger.advance_clock(SETTINGS.runtime.lease + 1)
    assert (ledger.claim_ticket().start_count, ledger.list_use()) == (2, [6])


def test_a_joined_write_and_a_write_under_no_budget_reserve_nothing(ledger):
    ledger.set_budget(tool="pay")
    ledger.start_write("first", 6, joinable=True)
    assert ledger.start_write("second", 6, joinable=True).state == "joined"
    assert ledger.start_write("free", 99, tool="refund").status == "running"
    assert ledger.list_use() == [6]


def test_a_budget_applies_to_a_write_that_was_routed_before_it(ledger):
    ledger.set_budget(tool="refund")
    ledger.send_intent("call", tool="pay", params={"amount": -1})
    ledger.set_budget()
    assert ledger.claim_ticket().outcome.error.code == "bad_budget_value"


def test_a_plan_past_its_budget_is_compensated_and_releases_it(ledger):
    steps = [{"id": name, "tool": "pay", "params": {"amount": 10}} for name in "ab"]
    plan_id = ledger.send_intent("plan", steps=steps, mode="sequential")
    reply = ledger.report_outcome(ledger.claim_ticket(), OK, next_nonce="next")
    assert [lease.action for lease in reply.leases.values()] in (["drop"], [])
    compensation = ledger.claim_ticket()
    assert (compensation.is_compensation, compensation.status, ledger.list_use()) == (True, "running", [10])
    ledger.report_outcome(compensation, OK)
    outcome = ledger.entries[plan_id].outcome
    assert (outcome.saga.state, outcome.error.step, outcome.error.budget.remaining) == ("compensated", "b", "0")
    assert ledger.list_use() == [0]


def test_only_an_approval_that_named_the_budget_lets_a_write_exceed_it(ledger):
    ledger.set_rule("agent:bot;resource:shop;approval:required")
    ledger.set_budget(on_exceed="approval")
    reach_id = ledger.send_intent("call", tool="pay", params={"amount": 11})
    first_token = compute_state_token(ledger.entries[reach_id])
    ledger.decide_approval(reach_id)
    held = ledger.claim_ticket()
    assert (held.status, ledger.list_use()) == ("awaiting_approval", [])
    assert compute_state_token(held) != first_token
    assert "the budget spend: 10 of 10 is left" in ledger.results[-1].warnings[0]
    ledger.decide_approval(reach_id)
    assert (ledger.claim_ticket().status, ledger.list_use()) == ("running", [11])


@pytest.mark.parametrize(("name", "on_exceed", "status"), [("spend", "deny", "denied"), ("b", "approval", None)])
def test_an_approval_covers_no_other_budget_and_no_denial(ledger, name, on_exceed, status):
    ledger.set_budget(on_exceed="approval")
    ledger.decide_approval(ledger.start_write("call", 11).call.reach_id)
    ledger.set_budget(name, on_exceed=on_exceed)
    assert (ledger.claim_ticket().status, ledger.list_use()) == (status or "awaiting_approval", [])


@pytest.mark.parametrize(("retention_s", "expected"), [(DAY_S, [1 + 2]), (-1, [])])
def test_recovery_charges_the_writes_that_the_backup_lacks(ledger, counters, retention_s, expected):
    for amount, outcome in ((1, OK), (2, UNKNOWN), (4, FAILED), (99, None)):
        entry = ledger.start_write(f"call{amount}", amount)
        ledger.report_outcome(entry, outcome)
    invocations = [Invocation.from_json(ticket.invocation) for ticket in ledger.tickets]
    calls = [
        {result.reach_id: EntryHistory([invocation], [result])}
        for invocation, result in zip(invocations, ledger.results, strict=True)
    ]
    keys = list(counters)
    counters.clear()
    with closing(BudgetedLedger(counters)) as restored:
        restored.now += DAY_S
        for expected_count in (4, 0):
            counts = restored.run(rebuild_calls(restored.ledger, calls, ledger.now - retention_s))
            assert counts == Counter(outcomes=expected_count)
            assert counters == dict(zip(keys, expected, strict=False))
