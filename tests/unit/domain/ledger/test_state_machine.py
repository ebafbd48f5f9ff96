"""Random histories of lost, delayed and repeated messages, checked against the backend's own record."""

import inspect
import itertools
import random
from collections import Counter
from contextlib import closing
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from reach.domain.ledger import joins, state_machine
from reach.domain.ledger.entry import Entry
from reach.protocol.call import Invocation
from reach.protocol.result import FINAL_STATUSES, Outcome, build_failed_outcome, build_rejected_outcome
from reach.protocol.worker import Claim, LeaseRenewal, OutcomeReport, ReconciliationResult, SignedInvocation
from reach.storage.ledger.worker_sync import build_ticket
from support.ledger_simulation import ALLOW_RULE, MAX_PROCESSING_S, SETTINGS, LedgerSimulation

APPROVAL_RULE = "agent:bot;resource:shop;approval_timeout:60s"
REQUESTS = {
    **{name: {"tool": name} for name in ("pay", "upsert", "import", "sync")},
    "plan": {"steps": [{"id": name, "tool": "pay", "params": {"amount": 1}} for name in "ab"]},
}
UNKNOWN = build_failed_outcome("unknown", "backend_error", "No reply.")
# What the backend does: the delay until it commits (None: never), and what the worker then reports.
BEHAVIORS = {
    "commit": (0, Outcome(status="ok")),
    "refuse": (None, build_failed_outcome("failed", "tool_error", "409")),
    "refuse_connection": (None, build_rejected_outcome("failed", "backend_unreachable", "Connection refused.")),
    "drop_request": (None, UNKNOWN),
    "drop_reply": (0, UNKNOWN),
    "commit_late": (MAX_PROCESSING_S - 1, UNKNOWN),
    "drain": (0, None),
    "crash_before_commit": (None, "crash"),
    "crash_after_commit": (0, "crash"),
}
DELIVERIES = ["answered"] * 4 + ["reply_lost", "delayed"]
# The values that an action's parameter of each name can take.
ARGUMENTS = {
    "index": range(8),
    "amount": [1, 1.0, 2],
    "behavior": [*BEHAVIORS, "freeze"],
    "seconds": [0, 0, 1, SETTINGS.runtime.lease + 1, SETTINGS.runtime.lease + 1, MAX_PROCESSING_S + 1, 4000],
    "policy": ["allow", "allow", "approval", "disable"],
    **dict.fromkeys(["delivery", "report_delivery"], DELIVERIES),
    **dict.fromkeys(["joinable", "is_new_attempt", "is_lookup_working", "approved"], (True, True, False)),
}


def action(method):
    """Make `method` a rule whose arguments come from ARGUMENTS."""
    method.choices = {name: ARGUMENTS[name] for name in list(inspect.signature(method).parameters)[1:]}
    return rule(**{name: st.sampled_from(values) for name, values in method.choices.items()})(method)


def pick_recent(items, index):
    items = list(items)
    return items[-1 - index % len(items)] if items else None


@dataclass
class Attempt:
    """A worker's view of one claim."""

    ticket: SignedInvocation
    invocation: Invocation
    nonce: str
    phase: str = "claiming"
    retry: int = 0


class WorkerHistory(RuleBasedStateMachine):
    """One call at a time, with every fault of workers, the network and the backend."""

    def __init__(self):
        super().__init__()
        self.simulation = LedgerSimulation()
        self.entries = self.simulation.entries
        self.intents = {}
        self.attempts = {}
        self.sent_batches = []
        self.commits = []  # (reach_id, time); the time can be in the future.
        self.nonces = map(str, itertools.count())
        self.offered_ticket_count = 0
        self.is_approval_required = False
        self.approved = set()

    @initialize(kinds=st.lists(st.sampled_from(list(REQUESTS)), min_size=1, max_size=2))
    def choose_tools(self, kinds):
        self.kinds = kinds
        self.send_intent(0, 1, joinable=True)

    def count_commits(self, reach_id):
        return sum(name == reach_id and at <= self.simulation.now for name, at in self.commits)

    def deliver(self, batch, delivery="answered"):
        """Return the reply if the worker gets one. Any batch can arrive again later."""
        self.sent_batches.append(batch)
        if delivery == "delayed":
            return None
        start_counts = {reach_id: entry.start_count for reach_id, entry in self.entries.items()}
        reply = self.simulation.sync_worker(**batch)
        for reach_id, entry in self.entries.items():
            if entry.start_count and not start_counts.get(reach_id) and not entry.is_compensation:
                assert entry.target.tool not in self.simulation.catalog.disabled, "started against policy"
                assert reach_id in self.approved or not self.is_approval_required, "started against policy"
        return reply if delivery == "answered" else None

    def send_intent(self, index, amount, joinable):
        request = pick_recent((REQUESTS[kind] for kind in self.kinds), index)
        params = {"params": {"amount": amount}} if "tool" in request else {}
        call_id = f"call-{len(self.intents)}"
        self.intents[call_id] = {**request, **params, "joinable": joinable, "attempt": 1}
        self.simulation.send_intent(call_id, **self.intents[call_id])

    @action
    def resend_intent(self, index, is_new_attempt):
        if call_id := pick_recent(self.intents, index):
            self.intents[call_id]["attempt"] += is_new_attempt
            self.simulation.send_intent(call_id, **self.intents[call_id])

    def take_ticket(self, index):
        """Return the next ticket of the topic, or else a queued job, or else a redelivered ticket."""
        simulation = self.simulation
        if self.offered_ticket_count < len(simulation.tickets):
            self.offered_ticket_count += 1
            return simulation.tickets[self.offered_ticket_count - 1]
        jobs = [entry for entry in self.entries.values() if entry.state == "queued" and entry.kind == "job"]
        if job := pick_recent(jobs, index):
            return build_ticket(simulation.principal_keys, job, simulation.now)
        return pick_recent(simulation.tickets, index)

    def add_attempt(self, ticket, nonce):
        self.attempts[nonce] = Attempt(ticket, Invocation.from_json(ticket.invocation), nonce)
        return self.attempts[nonce]

    def send_claim(self, attempt, delivery):
        claim = Claim(ticket=attempt.ticket, nonce=attempt.nonce, retry=attempt.retry)
        attempt.retry += 1
        if reply := self.deliver({"claims": [claim]}, delivery):
            attempt.phase = "stopped" if reply.leases[attempt.nonce].action == "drop" else "running"

    def call_backend(self, attempt, behavior, delivery):
        if behavior == "freeze":
            return
        reach_id, (delay_s, outcome) = attempt.invocation.call.reach_id, BEHAVIORS[behavior]
        attempt.phase = "stopped"
        if delay_s is not None:
            self.commits.append((reach_id, self.simulation.now + delay_s))
        if outcome == "crash":
            return
        if outcome is None and not attempt.invocation.target.repeatable:
            outcome = UNKNOWN
        report = OutcomeReport(reach_id=reach_id, nonce=attempt.nonce, outcome=outcome, next_nonce=next(self.nonces))
        if (reply := self.deliver({"reports": [report]}, delivery)) and reply.steps:
            self.add_attempt(reply.steps[report.next_nonce], report.next_nonce).retry = 1

    @action
    def start_attempt(self, index, delivery, behavior, report_delivery):
        is_topic_consumed = self.offered_ticket_count == len(self.simulation.tickets)
        if index and is_topic_consumed and all(entry.state != "queued" for entry in self.entries.values()):
            self.send_intent(index, 1, joinable=False)
        if ticket := self.take_ticket(index):
            attempt = self.add_attempt(ticket, next(self.nonces))
            self.send_claim(attempt, delivery)
            if attempt.phase == "running":
                self.call_backend(attempt, behavior, report_delivery)

    @action
    def continue_attempt(self, index, behavior, delivery):
        if attempt := pick_recent((attempt for attempt in self.attempts.values() if attempt.phase != "stopped"), index):
            if attempt.phase == "claiming":
                self.send_claim(attempt, delivery)
            if attempt.phase == "running":
                self.call_backend(attempt, behavior, delivery)

    @action
    def renew_lease(self, index, delivery):
        if attempt := pick_recent((attempt for attempt in self.attempts.values() if attempt.phase == "running"), index):
            renewal = LeaseRenewal(reach_id=attempt.invocation.call.reach_id, nonce=attempt.nonce)
            self.deliver({"renewals": [renewal]}, delivery)

    @action
    def redeliver_batch(self, index):
        if batch := pick_recent(self.sent_batches, index):
            self.deliver(batch)

    @action
    def advance_clock(self, seconds):
        self.simulation.advance_clock(seconds)

    @action
    def run_reconcile_hooks(self, is_lookup_working, delivery):
        for reach_id, entry in list(self.entries.items()):
            if entry.is_unknown and entry.nonce:
                attempt = self.attempts.get(entry.nonce)
                finding = ReconciliationResult(
                    reach_id=reach_id,
                    nonce=entry.nonce,
                    outcome=Outcome(status="ok") if is_lookup_working and self.count_commits(reach_id) else None,
                    worker_gone=attempt is not None and attempt.phase == "stopped",
                    conclusive=entry.is_processing_time_over(self.simulation.now),
                    control_found=is_lookup_working,
                )
                self.deliver({"findings": [finding]}, delivery)

    @rule(random_seed=st.integers(0, 2**32))
    def run_uniform_actions(self, random_seed):
        """Hypothesis favors short and repetitive histories, and most faults need several different actions."""
        generator = random.Random(random_seed)
        self.kinds = [generator.choice(list(REQUESTS))]
        self.send_intent(0, 1, joinable=True)
        actions = [method for _, method in inspect.getmembers(self, inspect.ismethod) if hasattr(method, "choices")]
        for method in generator.choices([*actions, self.start_attempt, self.start_attempt], k=40):
            method(**{name: generator.choice(values) for name, values in method.choices.items()})
            self.check_all_invariants()

    @invariant()
    def check_all_invariants(self):
        self.check_outcomes_against_backend()
        self.check_joins()

    def check_outcomes_against_backend(self):
        commit_counts = Counter(reach_id for reach_id, _ in self.commits)
        for reach_id, entry in self.entries.items():
            if entry.target and not entry.target.repeatable:
                assert commit_counts[reach_id] <= 1, "a write was repeated"
            if entry.outcome and not entry.saga and entry.state == "ended":
                if entry.status == "failed" or entry.outcome.started is False:
                    assert not commit_counts[reach_id], "failed without proof"
                assert entry.status != "ok" or commit_counts[reach_id], "ok without proof"

    def check_joins(self):
        open_writes = [entry for entry in self.entries.values() if entry.closed_at is None and entry.call.joinable]
        requests = [
            (entry.call.tool, entry.params.get("amount"))
            for entry in open_writes
            if entry.state != "joined" and entry.params is not None
        ]
        assert len(requests) == len(set(requests)), "identical writes are open together"
        for entry in open_writes:
            if entry.state == "joined" and (leader := self.entries[entry.leader_reach_id]).status in FINAL_STATUSES:
                assert entry.status == leader.status

    def check_published_results(self):
        finals = {}
        for result in self.simulation.results:
            if result.final:
                first = finals.setdefault((result.reach_id, result.attempt, result.revision), result)
                assert first.status == result.status, "two final results differ"
        for reach_id, entry in self.entries.items():
            assert (reach_id, entry.status) in {(result.reach_id, result.status) for result in finals.values()}

    def teardown(self):
        """With every worker gone, timers and truthful settlements must end every entry."""
        try:
            for _ in range(12):
                self.simulation.advance_clock(4000)
                for reach_id in list(self.entries):
                    entry = self.entries[reach_id]
                    if entry.state == "queued" and entry.kind == "job":
                        self.start_attempt(0, "answered", "commit", "answered")
                    elif entry.state == "ended" and entry.is_unknown:
                        self.simulation.settle_write(reach_id, self.count_commits(reach_id) > 0)
            for entry in self.entries.values():
                is_flagged = entry.outcome and entry.outcome.saga and entry.outcome.saga.attention
                assert entry.status in FINAL_STATUSES and (entry.closed_at or is_flagged), "an entry never ends"
            self.check_published_results()
        finally:
            self.simulation.close()


class CallerHistory(WorkerHistory):
    """Adds identical writes, cancellations, approvals and changes of policy."""

    @action
    def send_another_intent(self, index, amount, joinable):
        self.send_intent(index, amount, joinable)

    @action
    def cancel_call(self, index):
        if entry := pick_recent((entry for entry in self.entries.values() if not entry.call.is_step), index):
            was_stopping = (
                entry.cancel_requested or entry.status in FINAL_STATUSES or bool(entry.saga and entry.saga.canceled)
            )
            updated = self.simulation.cancel_call(entry.call.reach_id)
            if entry.follower_reach_ids and not was_stopping:
                assert not (updated.cancel_requested or (updated.saga and updated.saga.canceled))
                assert all(self.entries[reach_id].status != "canceled" for reach_id in entry.follower_reach_ids)

    @action
    def decide_approval(self, index, approved):
        waiting = (reach_id for reach_id, entry in self.entries.items() if entry.state == "awaiting_approval")
        if reach_id := pick_recent(waiting, index):
            self.simulation.decide_approval(reach_id, approved)
            if approved:
                self.approved.add(reach_id)

    @action
    def change_policy(self, policy):
        self.is_approval_required = policy == "approval"
        self.simulation.set_rule(APPROVAL_RULE if self.is_approval_required else ALLOW_RULE)
        self.simulation.set_disabled("pay", policy == "disable")


def run_histories(history):
    # These do not depend on the version of Hypothesis, so the mutation tests below do not either.
    for random_seed in range(50):
        state = history()
        with closing(state.simulation):
            state.run_uniform_actions(random_seed)
            state.teardown()
    options = settings(max_examples=30, stateful_step_count=25, suppress_health_check=list(HealthCheck))
    run_state_machine_as_test(history, settings=options)


@pytest.mark.parametrize("history", [WorkerHistory, CallerHistory])
def test_no_history_violates_an_invariant(history):
    run_histories(history)


Transition = state_machine._Transition


@pytest.mark.parametrize(
    ("history", "owner", "name", "mutant", "violation"),
    [
        (WorkerHistory, Transition, "_expire_lease", Transition._restart, "a write was repeated"),
        (WorkerHistory, Entry, "has_earlier_attempt", False, "failed without proof"),
        (WorkerHistory, Entry, "is_processing_time_over", lambda *_: True, "without proof|was repeated"),
        (WorkerHistory, Transition, "_set_timer", lambda *_: None, "an entry never ends"),
        (CallerHistory, Transition, "_enforce_authorization", lambda *_: True, "started against policy"),
        (CallerHistory, joins, "can_join", lambda *_: False, "identical writes are open together"),
    ],
)
def test_the_same_histories_detect_a_mutated_transition(monkeypatch, history, owner, name, mutant, violation):
    monkeypatch.setattr(owner, name, mutant)
    with pytest.raises(AssertionError, match=violation):
        run_histories(history)
