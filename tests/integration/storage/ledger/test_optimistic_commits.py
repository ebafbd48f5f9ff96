"""Two processes share one PostgreSQL database, and neither commits a decision that it made on outdated rows."""

import secrets
from contextlib import closing
from unittest.mock import AsyncMock, patch

import psycopg
import pytest

from reach.domain.catalog.items import DisabledTool
from reach.protocol.result import Outcome, build_failed_outcome
from reach.protocol.worker import Claim, LeaseRenewal, OutcomeReport
from reach.storage.database import CONFIGURE_DIRECT_SESSION, Database
from reach.storage.ledger import queries, saga_parts
from reach.storage.ledger.transaction import MAX_ASSUMED_NEW
from reach.storage.migrations.migrate import migrate_tables
from support.ledger_simulation import LedgerSimulation
from support.platform import create_unique_name

STEP_COUNT = 12
STEPS = [{"id": f"s{index}", "tool": "pay", "params": {"amount": index}} for index in range(STEP_COUNT)]


@pytest.fixture(scope="module")
def url(services):
    name, server = create_unique_name("optimistic"), services.env["REACH_POSTGRES"]
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"create database {name}")
    migrate_tables(url := psycopg.conninfo.make_conninfo(server, dbname=name))
    return url


@pytest.fixture
def sql(url):
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("delete from ledger; delete from saga_parts; delete from catalog")
        yield connection


@pytest.fixture
def simulation(url, sql):
    """A simulation on PostgreSQL. `switch_process` exchanges its ledger for that of a second process."""
    with closing(LedgerSimulation()) as simulation:
        database = simulation.run(Database(url).__aenter__())
        ledgers = [simulation.create_ledger(database) for _ in range(2)]

        def switch_process():
            ledgers.reverse()
            simulation.ledger = ledgers[0]

        simulation.switch_process = switch_process
        switch_process()
        yield simulation
        simulation.run(database.__aexit__())


def claim_tickets(simulation, tickets, nonce):
    claims = [Claim(ticket=ticket, nonce=f"{nonce}{index or ''}") for index, ticket in enumerate(tickets)]
    return [lease.action for lease in simulation.sync_worker(claims=claims).leases.values()]


def fetch_entry(simulation, reach_id):
    return simulation.run(queries.fetch_entries(simulation.ledger.database, [reach_id]))[0]


def start_plan(simulation):
    plan_id = simulation.send_intent("plan", steps=STEPS, mode="sequential")
    assert claim_tickets(simulation, simulation.tickets, "n0") == ["run"]
    return plan_id


def report_step(simulation, plan_id, index, outcome):
    report = OutcomeReport(
        reach_id=f"{plan_id}.s{index}", nonce=f"n{index}", outcome=outcome, next_nonce=f"n{index + 1}"
    )
    return simulation.sync_worker(reports=[report])


def test_a_claim_and_a_report_each_take_one_statement(simulation):
    reach_id, execute = simulation.send_intent("call", tool="pay", joinable=True), psycopg.AsyncConnection.execute
    simulation.sync_worker()
    with patch.object(psycopg.AsyncConnection, "execute", autospec=True, side_effect=execute) as spy:
        assert claim_tickets(simulation, simulation.tickets, "first") == ["run"]
        simulation.sync_worker(reports=[OutcomeReport(reach_id=reach_id, nonce="first", outcome=Outcome(status="ok"))])
    # The pool opens its other connections in the background, at any time.
    statements = [call for call in spy.call_args_list if call.args[1] != CONFIGURE_DIRECT_SESSION]
    assert (len(statements), fetch_entry(simulation, reach_id).status) == (2, "ok")


@pytest.mark.parametrize("count", [1, MAX_ASSUMED_NEW + 1])
@pytest.mark.parametrize("repeat", ["redelivered", "identical"])
def test_a_write_that_another_process_has_granted_gets_no_second_lease(simulation, count, repeat):
    def send_writes(prefix):
        for amount in range(count):
            simulation.send_intent(
                f"{prefix}{amount}", tool="pay", params={"amount": amount}, joinable=repeat == "identical"
            )
        return simulation.tickets[-count:]

    assert claim_tickets(simulation, send_writes("a"), "first") == ["run"] * count
    simulation.switch_process()
    tickets = send_writes("b" if repeat == "identical" else "a")
    assert claim_tickets(simulation, tickets, "second") == ["drop"] * count


def test_a_cached_lease_is_not_renewed_after_another_process_has_ended_it(simulation):
    reach_id = simulation.send_intent("call", tool="pay")
    claim_tickets(simulation, simulation.tickets, "first")
    simulation.switch_process()
    simulation.sync_worker(reports=[OutcomeReport(reach_id=reach_id, nonce="first", outcome=Outcome(status="ok"))])
    simulation.switch_process()
    simulation.now += 1
    reply = simulation.sync_worker(renewals=[LeaseRenewal(reach_id=reach_id, nonce="first")])
    assert (reply.leases["first"].action, fetch_entry(simulation, reach_id).status) == ("drop", "ok")


def test_a_cached_plan_that_another_process_has_canceled_starts_no_further_step(simulation):
    plan_id = start_plan(simulation)
    simulation.switch_process()
    simulation.cancel_call(plan_id)
    simulation.switch_process()
    report_step(simulation, plan_id, 0, Outcome(status="ok"))
    steps = fetch_entry(simulation, plan_id).saga.steps
    assert (steps["s0"].status, steps["s1"].status) == ("undoing", "pending")


def test_a_catalog_change_that_only_postgresql_has_stops_a_first_claim(simulation, sql):
    revision = simulation.catalog.revision + 1
    simulation.send_intent("call", tool="pay")
    sql.execute("insert into catalog values ('head', %s, null)", [revision])
    simulation.follower.catch_up = AsyncMock(
        side_effect=lambda: simulation.catalog.apply_changes({"disabled/pay": DisabledTool(by="admin")}, revision)
    )
    assert claim_tickets(simulation, simulation.tickets, "first") == ["drop"]


def test_a_lock_of_another_transaction_fails_the_verification(sql, url):
    verify = "select verify_ledger_rows('[7, 8]', '{}', '[]', 0, 0)"
    with psycopg.connect(url) as holder:
        holder.execute("select pg_advisory_xact_lock(2, 8)")
        assert sql.execute(verify).fetchone() == (False,)
    assert sql.execute(verify).fetchone() == (True,)


def test_each_step_of_a_large_plan_writes_and_reads_only_the_changed_parts(simulation, sql):
    plan_id, payloads = start_plan(simulation), {step["id"]: secrets.token_hex(5000) for step in STEPS}
    count_written_parts = "select count(*) from saga_parts join ledger using (reach_id, version)"
    for index, payload in enumerate(payloads.values()):
        simulation.switch_process()
        with patch.object(saga_parts, "parse_part", wraps=saga_parts.parse_part) as parse_part:
            report_step(simulation, plan_id, index, Outcome(status="ok", payload=payload))
        if 1 < index < STEP_COUNT - 1:
            assert parse_part.call_count == sql.execute(count_written_parts).fetchone()[0] == 2
            assert sql.execute("select length(body) < 2000 from ledger where kind = 'plan'").fetchone() == (True,)
    plan = fetch_entry(simulation, plan_id)
    assert plan.outcome.payload == payloads == {name: step.payload for name, step in plan.saga.steps.items()}

    simulation.run(queries.purge_closed_entries(simulation.ledger.database, simulation.now + 1))
    assert sql.execute("select count(*) from saga_parts").fetchone() == (0,)


def test_a_large_plan_that_is_stored_in_one_row_is_compensated(simulation, sql):
    with patch.object(saga_parts, "MAX_INLINE_BYTES", 10**9):  # As releases without parts stored it.
        plan_id = start_plan(simulation)
        report_step(simulation, plan_id, 0, Outcome(status="ok", payload="x" * 10_000))
    assert sql.execute("select count(*) from saga_parts").fetchone() == (0,)
    simulation.switch_process()
    report_step(simulation, plan_id, 1, build_failed_outcome("failed", "tool_error", "Refused."))
    report = OutcomeReport(reach_id=f"{plan_id}.s0~undo1", nonce="n2", outcome=Outcome(status="ok"))
    simulation.sync_worker(reports=[report])
    [plan] = simulation.run(queries.list_entries(simulation.ledger.database, 10, scope=None, kind="plan"))
    assert (plan.outcome.saga.state, plan.saga.steps["s0"].payload) == ("compensated", "x" * 10_000)
