"""An undo on the real ledger and saga, with rows in memory. A test plays the worker."""

import json
from collections import Counter, defaultdict
from contextlib import closing
from itertools import count

import pytest

from reach.domain.access.actor import Actor, RoleGrant
from reach.domain.catalog import releases
from reach.domain.ledger.views import describe_entry
from reach.domain.undo.preview import SessionPreview, preview_writes
from reach.domain.undo.views import describe_preview, require_undo_access
from reach.operations.recovery.ledger import EntryHistory, LedgerRebuilder, list_write_events
from reach.protocol.call import Command, Invocation
from reach.protocol.errors import Conflict, Forbidden
from reach.protocol.intent import get_root_id
from reach.protocol.result import Outcome, build_failed_outcome, decode_result
from reach.protocol.tool import MASK, ServiceSpec
from reach.protocol.worker import Claim, OutcomeReport
from reach.storage.ledger.undo import SessionUndo
from support.catalogs import build_tool
from support.ledger_simulation import ADMIN, DEFAULTS, TOOLS, LedgerSimulation

OK = Outcome(status="ok", payload={"id": "P-1"})
FAILED = build_failed_outcome("failed", "refused", "No.")
UNKNOWN = build_failed_outcome("unknown", "backend_error", "No reply.")
CARD, DERIVED = "5105105105105100", "5105105105105101"
TEXT = {"type": "string"}
CARD_TOOLS = [
    build_tool(
        "charge",
        "write",
        properties={"card": TEXT},
        sensitive=["card"],
        compensate={"tool": "void", "params": {"id": "result.id", "note": "string(int(params.card) + 1)"}},
    ),
    build_tool("void", "write", properties={"id": TEXT, "note": TEXT}, required=["id"]),
]


class UndoSimulation(LedgerSimulation):
    def __init__(self):
        self.messages, self.executed, self._nonces = [], [], count()
        super().__init__()
        self.publish_release("1.1.0", [*TOOLS, *CARD_TOOLS])

    def _record_messages(self, messages):
        self.messages += messages
        return super()._record_messages(messages)

    def publish_release(self, version, tools):
        spec = ServiceSpec(service_name="erp", version=version, tools=tools)
        self.change_catalog(releases.register_release(self.catalog, spec, by_admin=True))
        self.change_catalog(releases.publish_release(self.catalog, self.catalog.releases[f"erp@{version}"], self.now))

    def run_ticket(self, outcome):
        """Claim the oldest waiting invocation, and report `outcome` if the claim is granted."""
        ticket, nonce = self.tickets.pop(0), f"nonce{next(self._nonces)}"
        invocation = Invocation.from_json(ticket.invocation)
        self.now += 0.01
        if self.sync_worker(claims=[Claim(ticket=ticket, nonce=nonce)]).leases[nonce].action == "run":
            self.executed.append(invocation)
            self.sync_worker(reports=[OutcomeReport(reach_id=invocation.call.reach_id, nonce=nonce, outcome=outcome)])

    def run_tickets(self, *outcomes):
        """Report `outcomes` in turn, and then OK, until no invocation is left."""
        remaining = list(outcomes)
        while self.tickets:
            self.run_ticket(remaining.pop(0) if remaining else OK)
            self.advance_clock(10)

    def write(self, amount, outcome=OK, **fields):
        fields = {"tool": "pay", "params": {"amount": amount}, "session": "s", **fields}
        reach_id = self.send_intent(f"write-{amount}", **fields)
        self.run_tickets(outcome)
        return reach_id

    def run_plan(self, *outcomes):
        steps = [{"id": name, "tool": "pay", "params": {"amount": index}} for index, name in enumerate("ab", 101)]
        reach_id = self.send_intent("plan", steps=steps, mode="sequential", session="s")
        self.run_tickets(*outcomes)
        return reach_id

    def load_preview(self):
        entries = [entry for entry in self.entries.values() if entry.is_write and not entry.is_compensation]
        writes = sorted((entry for entry in entries if entry.may_be_in_effect), key=lambda entry: -entry.started_at)
        open_entries = [entry for entry in entries if entry.state not in ("ended", "joined")]
        return SessionPreview(
            "bot", "s", preview_writes(writes, self.entries, self.catalog, DEFAULTS), open_entries, None
        )

    def confirm(self, preview=None, expected_state=None):
        preview, undo = preview or self.load_preview(), SessionUndo(self.ledger, self.catalog, DEFAULTS, "key")
        return self.run(
            undo.confirm_preview(preview, expected_state or preview.state_token, ADMIN, None, lambda _: None)
        )

    def list_states(self):
        return [item.state for item in self.load_preview().writes]

    def list_refunds(self):
        return [item.target.params["amount"] for item in self.executed if item.target.tool == "refund"]


@pytest.fixture
def simulation():
    with closing(UndoSimulation()) as running:
        yield running


def test_writes_and_steps_are_compensated_one_at_a_time_newest_first_for_their_own_users(simulation):
    simulation.write(1, user="ann")
    simulation.run_plan()
    simulation.write(2, user="bob")
    simulation.set_keys(revoked=[simulation.key_id])
    [undo_id] = simulation.confirm().plan_ids
    assert (len(simulation.tickets), simulation.entries[undo_id].get_outcome().progress.done) == (1, 0)
    simulation.run_tickets()
    assert simulation.list_refunds() == [2, 102, 101, 1]
    assert [item.call.user for item in simulation.executed[-4:]] == ["bob", None, None, "ann"]
    assert (simulation.entries[undo_id].status, simulation.list_states()) == ("ok", ["undone"] * 4)
    with pytest.raises(Conflict, match="no compensation to run"):
        simulation.confirm()


def test_a_repeated_or_overlapping_confirmation_starts_nothing(simulation):
    simulation.write(1)
    first_preview = simulation.load_preview()
    simulation.write(2)
    second_preview = simulation.load_preview()
    with pytest.raises(Conflict, match="has changed"):
        simulation.confirm(second_preview, first_preview.state_token)
    started = simulation.confirm(second_preview)
    assert simulation.confirm(second_preview) == (started.plan_ids, False)
    with pytest.raises(Conflict, match="has changed"):
        simulation.confirm(first_preview)  # As another hub has read it before the first commit.
    with pytest.raises(Conflict, match="is running"):
        simulation.confirm()
    simulation.run_tickets()
    assert simulation.list_refunds() == [2, 1]


def test_an_open_write_blocks_an_undo_and_an_unknown_one_is_undone_after_its_settlement(simulation):
    simulation.write(1)
    unknown_id = simulation.write(2, UNKNOWN)
    job_id = simulation.send_intent("job", tool="import", session="s")
    with pytest.raises(Conflict, match="not finished"):
        simulation.confirm()
    simulation.cancel_call(job_id)
    simulation.confirm()
    simulation.run_tickets()
    assert simulation.list_states() == ["unknown", "undone"]
    simulation.settle_write(unknown_id, happened=True)
    simulation.confirm()
    simulation.run_tickets()
    assert simulation.list_refunds() == [1, 2]


@pytest.mark.parametrize(
    ("outcomes", "state"),
    [([OK], "undone"), ([FAILED] * 4, "in_flagged_plan"), ([UNKNOWN], "in_flagged_plan")],
)
def test_a_step_of_a_failed_plan_is_left_to_that_plan(simulation, outcomes, state):
    plan_id = simulation.run_plan(OK, FAILED, *outcomes)
    assert simulation.list_states() == [state]
    if state != "undone":
        simulation.run(simulation.ledger.repair_plan(plan_id, simulation.build_audit_record(), "a", retry=False))
        assert simulation.list_states() == ["resolved"]


def test_a_failed_compensation_is_retried_in_order_and_an_unknown_one_never(simulation):
    for amount in (1, 2, 3):
        simulation.write(amount)
    [undo_id] = simulation.confirm().plan_ids
    simulation.run_tickets(*[FAILED] * 4, UNKNOWN, *[FAILED] * 4)
    assert simulation.list_refunds() == [3, 3, 3, 3, 2, 1, 1, 1, 1]
    assert simulation.list_states() == ["undo_failed", "undo_unknown", "undo_failed"]
    preview = simulation.load_preview()
    assert simulation.confirm(preview).plan_ids == [undo_id]
    assert len(simulation.tickets) == 1
    simulation.run_tickets(OK, *[FAILED] * 4)
    with pytest.raises(Conflict, match="has changed"):
        simulation.confirm(preview)
    assert simulation.list_refunds()[9:] == [3, 1, 1, 1, 1]
    simulation.run(simulation.ledger.repair_plan(undo_id, simulation.build_audit_record(), None, retry=False))
    assert simulation.list_states() == ["undone", "resolved", "resolved"]


def test_disabling_the_compensating_tool_stops_an_undo_until_it_is_run_again(simulation):
    for amount in (1, 2):
        simulation.write(amount)
    simulation.confirm()
    simulation.set_disabled("refund", True)
    simulation.run_tickets()
    assert simulation.list_states() == ["undone", "undo_failed"]
    simulation.set_disabled("refund", False)
    simulation.confirm()
    simulation.run_tickets()
    assert simulation.list_refunds() == [2, 1]


@pytest.mark.parametrize(
    ("fields", "outcome", "state", "reason"),
    [
        ({"tool": "upsert"}, OK, "no_compensation", "declares no compensation"),
        ({}, Outcome(status="ok", accepted=True), "unproven", "incomplete"),
        ({}, Outcome(status="ok", partial=True), "unproven", "incomplete"),
        ({}, Outcome(status="ok", partly_failed=True), "unproven", "incomplete"),
        ({"tool": "charge", "params": {"card": CARD}}, Outcome(status="ok"), "no_compensation", "cannot be built"),
        (
            {"tool": "charge", "params": {"card": CARD}},
            Outcome(status="ok", payload={"id": [1]}),
            "no_compensation",
            "id",
        ),
        (
            {"tool": "charge", "params": {"card": CARD}},
            Outcome(status="ok", payload_url="http://127.0.0.1/v1/payloads/1"),
            "no_compensation",
            "too large",
        ),
    ],
)
def test_a_write_whose_compensation_would_be_a_guess_is_only_listed(simulation, fields, outcome, state, reason):
    simulation.write(1, outcome, **fields)
    [item] = simulation.load_preview().writes
    assert (item.state, item.target) == (state, None)
    assert reason in item.reason


def test_a_write_of_a_retired_release_is_compensated_by_a_published_one(simulation):
    simulation.write(1)
    state_token = simulation.load_preview().state_token
    simulation.publish_release("1.2.0", [*TOOLS, *CARD_TOOLS])
    release = simulation.catalog.releases["erp@1.1.0"]
    simulation.change_catalog(releases.finish_retirement(simulation.catalog, release))
    preview = simulation.load_preview()
    assert preview.writes[0].target.service_version == "1.2.0"
    assert preview.state_token != state_token
    simulation.set_disabled("refund", True)
    assert "disabled" in simulation.load_preview().writes[0].reason
    simulation.publish_release("2.0.0", [tool.model_copy(update={"version": "2.0.0"}) for tool in TOOLS])
    for version in ("1.0.0", "1.2.0"):
        simulation.change_catalog(
            releases.finish_retirement(simulation.catalog, simulation.catalog.releases[f"erp@{version}"])
        )
    assert "no compatible version" in simulation.load_preview().writes[0].reason


def test_an_undone_write_keeps_its_outcome_with_a_warning_and_is_not_joined(simulation):
    simulation.write(1)
    simulation.confirm()
    simulation.run_tickets()
    simulation.write(1)
    resent = simulation.results[-1]
    assert (resent.id, resent.status, resent.payload, resent.revision) == ("write-1", "ok", OK.payload, 0)
    assert "has since undone this write" in resent.warnings[0]
    simulation.write(2, params={"amount": 1}, joinable=True, join_succeeded=True)
    assert [item.target.tool for item in simulation.executed] == ["pay", "refund", "pay"]


def test_a_value_derived_from_a_sensitive_parameter_is_masked_in_the_preview_and_the_undo(simulation):
    simulation.write(1, tool="charge", params={"card": CARD})
    view = describe_preview(simulation.load_preview(), ADMIN, simulation.catalog)
    assert view["writes"][0]["compensation"]["params"] == {"id": "P-1", "note": MASK}
    [undo_id] = simulation.confirm().plan_ids
    simulation.run_tickets(*[build_failed_outcome("failed", "refused", f"No {DERIVED} for {CARD}.")] * 4)
    assert simulation.executed[-1].target.params["note"] == DERIVED
    undo = simulation.entries[undo_id]
    views = [describe_entry(undo, None, simulation.catalog)]
    views.append(describe_entry(simulation.entries[f"{undo_id}.write_1~undo1"], undo, simulation.catalog))
    assert all(f"No {MASK} for {MASK}." in json.dumps(item, ensure_ascii=False) for item in views)
    assert CARD[:12] not in json.dumps([view, views])


def test_a_team_sees_only_its_own_writes_and_needs_the_operator_role_for_all(simulation):
    def build_actor(role, service):
        return Actor("admin", "ann", "key", (RoleGrant(role, frozenset([service])),))

    simulation.write(1)
    preview = simulation.load_preview()
    require_undo_access(build_actor("operator", "erp"), preview)
    for actor in (build_actor("viewer", "erp"), build_actor("operator", "crm")):
        with pytest.raises(Forbidden):
            require_undo_access(actor, preview)
    view = describe_preview(preview, build_actor("operator", "crm"), simulation.catalog)
    assert (view["writes"], view["hidden_count"]) == ([], 1)


def recover_ledger(restored, messages):
    """Roll `restored` forward from `messages`, as `reach recover` does from Kafka."""
    groups = defaultdict(lambda: defaultdict(EntryHistory))
    for message in messages:
        if (record_type := dict(message.headers)["ce_type"]) != b"reach.result":
            request = (Command if record_type == b"reach.command" else Invocation).from_json(message.value)
            groups[get_root_id(request.call.reach_id)][request.call.reach_id].requests.append(request)
        elif (result := decode_result(message.value)).final:
            groups[get_root_id(result.reach_id)][result.reach_id].finals.append(result)

    async def rebuild_entries(unit):
        for histories in groups.values():
            await LedgerRebuilder(unit, Counter()).rebuild_call(histories)
        for reach_id, event in (mark for histories in groups.values() for mark in list_write_events(histories)):
            await unit.apply_event(await unit.transaction.get(reach_id), event)

    restored.run(restored.ledger.run_transaction(rebuild_entries))


@pytest.mark.parametrize(
    ("finished_count", "states"),
    [(0, ["undo_unknown"] * 2), (1, ["undone", "undo_unknown"]), (2, ["undone"] * 2)],
)
def test_an_undo_that_a_restore_lost_is_not_run_again(simulation, finished_count, states):
    with closing(UndoSimulation()) as restored:
        for ledger in (simulation, restored):
            ledger.write(1)
            ledger.write(2)
        simulation.messages.clear()
        simulation.confirm()
        for _ in range(finished_count):
            simulation.run_ticket(OK)
        recover_ledger(restored, simulation.messages)
        assert (restored.list_states(), restored.tickets) == (states, [])
