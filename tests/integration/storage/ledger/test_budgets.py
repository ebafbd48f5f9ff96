"""Budgets on real PostgreSQL, through each interface."""

import asyncio
import json
import random
import time
from contextlib import contextmanager
from decimal import Decimal
from functools import partial

import httpx2
import psycopg
import pytest

from reach.domain.budgets.budget import Budget
from reach.domain.budgets.costs import Cost
from reach.protocol.errors import Forbidden, InvalidInput, NotFound
from reach.storage.database import Database
from reach.storage.ledger.budget_counters import BudgetChanges, StaleBudgetUseError, fetch_counters, purge_counters
from reach_agent import Plan
from support.mcp_client import connect_client
from support.platform import create_unique_name, send_http_request
from support.service_fixtures import publish_shop_service

# A test that ran across the end of a period would see a reset.
PERIOD = "10y"


@pytest.fixture(scope="module")
def shop(platform):
    def mark_sensitive(text):
        return text.replace("    endpoint: /returns\n", "    endpoint: /returns\n    sensitive: [reason]\n")

    with publish_shop_service(platform, timeout_s=30, edit_manifest=mark_sensitive) as copy:
        copy.start_worker()
        yield copy


@contextmanager
def apply_budget(shop, tool="payment.charge", **fields):
    """Add a budget with a new name, and yield its definition."""
    stored = shop.platform.call_api("GET", "/v1/configuration")["budgets"]
    budget = {"name": create_unique_name("budget"), "tool": shop(tool), "period": PERIOD, **fields}
    shop.platform.call_api("PUT", "/v1/policy", {"budgets": [*stored, budget]})
    try:
        yield budget
    finally:
        shop.platform.call_api("PUT", "/v1/policy", {"budgets": stored})


def get_use(shop, budget, **query):
    counters = shop.platform.call_api("GET", f"/v1/budgets/{budget['name']}", **query)["counters"]
    return {counter["per"]: counter["used"] for counter in counters}


def build_charge(amount, customer_id="C-1"):
    return {"customer_id": customer_id, "amount": amount}


def add_principal(platform, kind, **fields):
    return platform.call_api("POST", "/v1/principals", {"kind": kind, "name": create_unique_name(kind), **fields})[
        "key"
    ]


def fetch_console_page(platform, key, path):
    with httpx2.Client(base_url=platform.url, timeout=60, trust_env=False) as browser:
        browser.post("/console/sign-in", data={"key": key})
        return browser.get(path).raise_for_status().text


async def test_concurrent_transactions_neither_deadlock_nor_pass_a_limit(platform):
    budget = Budget(name=create_unique_name("budget"), tool="*", per="params.id", limit=3, period="1d")
    randomness, now = random.Random(1), 1e9  # Long ago, so that the purge deletes only these counters.

    async def reserve_counters(database, ids):
        stored_use = {}
        while True:
            changes = BudgetChanges(stored_use)
            reservation = changes.decide_write([Cost(budget, Decimal("0.1"), id) for id in ids], (), now)
            if reservation.refusal is None:
                changes.apply_charges(reserved=reservation.charges)
            try:
                async with database.transaction() as connection:
                    await changes.save(connection)
            except StaleBudgetUseError:
                continue
            return reservation.refusal is None

    async with Database(platform.env["REACH_POSTGRES"], pool_size=6) as database:
        # Like the pool's own waiters, these would time out on a busy machine if all were started at once.
        async def reserve_repeatedly():
            return [await reserve_counters(database, randomness.sample(range(20), 20)) for _ in range(8)]

        outcomes = await asyncio.gather(*(reserve_repeatedly() for _ in range(6)))
        assert sum(map(sum, outcomes)) == 30
        assert [row["used"] for row in await fetch_counters(database, [budget], now, 100)] == [3] * 20
        await purge_counters(database, now)
        assert await fetch_counters(database, [budget], now, 1)
        await purge_counters(database, now + 86_400)
        assert not await fetch_counters(database, [budget], now, 1)


async def test_agents_share_a_limit_for_each_customer_over_every_transport(platform, shop):
    _, other_key = platform.create_agent(shop.rule)
    effect_count = len(shop.erp.get_effects())
    with apply_budget(shop, amount="params.amount", per="params.customer_id", limit="1.05") as budget:
        async with (
            platform.create_async_client(shop.agent_key) as over_http,
            platform.create_async_client(other_key, "kafka") as over_kafka,
            connect_client(platform, other_key, "/mcp/direct") as over_mcp,
        ):
            results = await asyncio.gather(
                *(
                    client.begin().invoke(shop("payment.charge"), build_charge(0.1, customer_id))
                    for client in (over_http, over_kafka) * 7
                    for customer_id in ("C-1", "C-2")
                )
            )
            reply = await over_mcp.call_tool(shop("payment.charge").replace(".", "__"), build_charge(0.06))
        denials = [result.error.budget for result in results if not result.ok]
        assert [(denial.limit, denial.remaining) for denial in denials] == [("1.05", "0.05")] * 8
        assert len(shop.erp.get_effects()) - effect_count == 20
        assert get_use(shop, budget) == {"C-1": "1", "C-2": "1"}
        assert get_use(shop, budget, per="c-2") == {"C-2": "1"}
        error = reply.structured_content["error"]
        assert (error["budget"]["remaining"], error["retryable"]) == ("0.05", False)
        assert "0.05 of 1.05 is left for this params.customer_id until" in error["message"]

        table = platform.run_cli("budgets").stdout
        assert [budget["name"], "C-2", "1", "0.05", "1.05"] in [line.split()[:5] for line in table.splitlines()]
        arguments = ("--agent", shop.agent, "--params", json.dumps(build_charge(0.06)), "--json")
        explanation = json.loads(platform.run_cli("policy", "check", shop("payment.charge"), *arguments).stdout)
        assert (explanation["verdict"], explanation["budgets"][0]["remaining"]) == ("denied", "0.05")
        metrics = send_http_request("GET", f"{platform.url}/metrics")[1].decode()
        assert f'reach_budget_exceeded_total{{action="deny",budget="{budget["name"]}"}} 9.0' in metrics


def test_a_step_past_the_limit_waits_for_an_approver_who_sees_why(platform, shop):
    plan, session = Plan(sequential=True), shop.client.begin()
    for name, amount in (("first", 6), ("second", 5)):
        plan.step(name, shop("payment.charge"), build_charge(amount))
    role = create_unique_name("role")
    key = add_principal(platform, "approver", roles=[role])
    with apply_budget(shop, amount="params.amount", limit=10, on_exceed="approval", approver=role) as budget:
        pending = session.run(plan, wait=0)
        shop.wait_for_result(pending.id, "awaiting_approval")
        [entry] = [row for row in platform.call_api("GET", "/v1/approvals", key=key) if row["agent"] == shop.agent]
        assert (entry["approvers"], entry["budgets"][0]["remaining"]) == ([role], "4")
        assert "4 of 10 was left" in fetch_console_page(
            platform, key, f"/console/approvals/review?id={entry['reach_id']}"
        )
        platform.call_api("POST", "/v1/approvals", {"id": entry["reach_id"], "approved": True}, key)
        shop.wait_for_result(pending.id, "ok")
        assert get_use(shop, budget) == {None: "11"}
        [record] = platform.call_api("GET", "/v1/audit", reach_id=entry["reach_id"])
        assert record["detail"]["budgets"][0]["name"] == budget["name"]


def test_a_compensated_plan_releases_what_its_steps_reserved(shop):
    plan = Plan(sequential=True)
    for name in ("first", "second"):
        plan.step(name, shop("payment.charge"), build_charge(6))
    with apply_budget(shop, amount="params.amount", limit=10) as budget:
        result = shop.client.begin().run(plan)
        assert (result.saga.state, result.error.code) == ("compensated", "budget_exceeded")
        assert get_use(shop, budget) == {}
        assert shop.client.begin().invoke(shop("payment.charge"), build_charge(10)).ok


def test_a_team_sees_its_own_budgets_and_nobody_a_sensitive_value(platform, shop):
    secret, params = "planted-reason-52817", {"order_id": "SO-1003"}
    own, other = (
        add_principal(platform, "admin", admin_role="viewer", services=[name]) for name in (shop.name, "shop")
    )
    with apply_budget(shop, "return.create", per="params.reason", limit=1) as budget:
        path = f"/v1/budgets/{budget['name']}"
        send_return = partial(shop.client.begin().invoke, shop("return.create"), params | {"reason": secret})
        assert send_return().ok
        denial = send_return()
        assert denial.error.code == "budget_exceeded"
        assert platform.call_api("GET", path, key=own)["counters"] == [{"per": "***", "used": "1", "remaining": "0"}]
        with psycopg.connect(platform.env["REACH_POSTGRES"]) as connection:
            rows = connection.execute("select * from budget_use").fetchall()
        page = fetch_console_page(platform, own, f"/console/budgets?name={budget['name']}")
        assert "***" in page
        assert secret not in f"{rows} {page} {denial}"
        with pytest.raises(InvalidInput, match="sensitive"):
            platform.call_api("GET", path, per=secret)
        with pytest.raises(NotFound):
            platform.call_api("GET", path, key=other)
        assert budget["name"] not in fetch_console_page(platform, other, "/console/budgets")
        with pytest.raises(Forbidden):
            platform.call_api("GET", path, key=shop.agent_key)


def test_replay_shows_what_a_proposed_budget_would_have_stopped(platform, shop, tmp_path):
    since, session = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), shop.client.begin(create_unique_name("chat"))
    failing_id, key = shop.create_call_id()
    shop.erp.faults[key] = "refuse"
    with apply_budget(shop, amount="params.amount", limit=10) as budget:
        results = [
            session.invoke(shop("payment.charge"), build_charge(amount), id=call_id)
            for amount, call_id in ((5, failing_id), (4, None), (7, None), (3, None))
        ]
    assert [result.status for result in results] == ["failed", "ok", "denied", "ok"]
    (tmp_path / "policy.json").write_text(json.dumps({"budgets": [budget | {"limit": 12}]}))
    options = ("--policy", tmp_path / "policy.json", "--since", since, "--session", results[0].session, "--json")
    changes = json.loads(platform.run_cli("replay", "diff", *options).stdout)["changes"]
    assert [(change["id"], change["before"]["verdict"], change["after"]["verdict"]) for change in changes] == [
        (results[2].id, "denied", "allowed"),
        (results[3].id, "allowed", "denied"),
    ]
    assert changes[1]["after"]["budget"] == budget["name"]
