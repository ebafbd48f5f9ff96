import asyncio
import io
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from rich.console import Console

from reach_agent import InvalidInput, ReachClient, Unauthenticated, Unavailable
from reach_shop.demo import run_demo
from support.platform import create_unique_name, find_free_port, send_http_request, start_platform

STOCK = "inventory.stock.query"
READS = "resource:stock,prices,orders,shipping;action:read"
for_each_transport = pytest.mark.parametrize("via", ["http", "kafka"])


@for_each_transport
def test_calls_by_id_and_by_meaning(platform, via):
    with platform.create_client(platform.create_agent(READS, "tool:refund.create")[1], via) as client:
        ctx = client.begin(session_id="chat-17")
        first = ctx.invoke(STOCK, {"sku": "P-1007"}, op=1, purpose="quote")
        assert (first.id, first.payload) == ("chat-17:1", {"available": 0})
        assert ctx.ask("这个B20417还有没有货", wait=170).payload["sku"] == "B20417"
        assert ctx.ask("how much does P-1003 cost?").tool == "price.query"
        assert ctx.ask("tell me a joke").status == "no_match"
        assert ctx.ask("refund order SO-1003").candidates[0].tool == "refund.create"
        unclear = ctx.ask("where is my order SO-1003?")
        assert {card.tool for card in unclear.candidates[:2]} == {"order.get", "shipping.track"}
        assert unclear.confirm("shipping.track").payload["tracking_number"].startswith("TRK")
        assert "customer.get" not in [card.tool for card in ctx.find("what tier is customer C-1")]
        missing = ctx.invoke(STOCK, {"sku": "P-9"})
        assert (missing.status, "no product" in missing.error.message) == ("failed", True)


@for_each_transport
async def test_concurrent_calls_each_get_their_own_result(platform, via):
    skus = [f"P-{1000 + n % 20}" for n in range(300)]
    async with platform.create_async_client(platform.create_agent(READS)[1], via) as client:
        ctx = client.begin()
        results = await asyncio.gather(*(ctx.invoke(STOCK, {"sku": sku}) for sku in skus))
    assert [result.payload["sku"] for result in results] == skus
    assert platform.call_erp("GET", "/totals")["peak_concurrency"] <= 12 + 4 + 1  # The shop, its reports, and a test.


@for_each_transport
def test_threads_share_a_client_and_another_fetches_their_results(platform, via):
    key = platform.create_agent(READS)[1]
    unusual_ids = ["a/b", "..", "订单 1?x=%20#", "x" * 200]
    with platform.create_client(key, via) as client, ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda name: client.begin().invoke(STOCK, {"sku": "P-1007"}, id=name).ok, unusual_ids))
        with pytest.raises(InvalidInput, match="JSON"):
            client.begin().invoke(STOCK, {"sku": float("nan")})
        with pytest.raises(InvalidInput, match="limit"):
            client.begin().invoke(STOCK, {"sku": "x" * 800_000})
        with pytest.raises(InvalidInput, match="id"):
            client.begin().invoke(STOCK, id="x" * 201)
    with platform.create_client(key, "kafka" if via == "http" else "http") as other:
        assert [other.result(name, wait=20).payload["available"] for name in unusual_ids] == [0] * 4
    with platform.create_client(platform.create_agent(READS)[1], via) as other_agent:
        assert other_agent.result("a/b").status == "pending"


def test_a_policy_change_applies_to_the_next_call(platform):
    name, key = platform.create_agent()
    rule = {"rule": f"agent:{name};tool:{STOCK}"}
    with platform.create_client(key, "kafka") as client:
        for _ in range(10):
            platform.call_api("POST", "/v1/policy", rule)
            assert client.begin().invoke(STOCK, {"sku": "P-1000"}).status == "ok"
            platform.call_api("POST", "/v1/policy/remove", rule)
            assert client.begin().invoke(STOCK, {"sku": "P-1000"}).status == "denied"


async def test_a_rate_limit_admits_exactly_its_count_for_each_agent(platform):
    role = create_unique_name("role")
    platform.call_api("POST", "/v1/policy", {"rule": f"role:{role};resource:stock;rate:7/h"}, allow_unmatched=True)
    for _ in range(2):
        async with platform.create_async_client(platform.create_agent(roles=[role])[1], "kafka") as client:
            results = await asyncio.gather(*(client.begin().invoke(STOCK, {"sku": "P-1000"}) for _ in range(20)))
        assert sorted(result.status for result in results) == ["ok"] * 7 + ["rate_limited"] * 13
        assert all(r.error.retryable and 3000 < r.error.retry_after_s <= 3780 for r in results if not r.ok)


def test_a_rotated_key_overlaps_and_a_revoked_one_stops(platform):
    name, old = platform.create_agent(READS)
    new = json.loads(platform.run_cli("key", "rotate", name).stdout)["key"]
    for key in (old, new):
        with platform.create_client(key, "kafka") as client:
            assert client.begin().invoke(STOCK, {"sku": "P-1000"}).ok
    platform.run_cli("key", "revoke", name, "--key-id", old.split(".")[3])
    with platform.create_client(old) as client, pytest.raises(Unauthenticated, match="revoked"):
        client.begin().invoke(STOCK, {"sku": "P-1000"})
    with platform.create_client(new) as client:
        assert client.begin().invoke(STOCK, {"sku": "P-1000"}).ok


def test_the_http_endpoint_rejects_bad_requests(platform):
    url, (_, key) = platform.url + "/v1/intents", platform.create_agent(READS)
    assert (
        send_http_request("POST", url, None, {})[0] == send_http_request("POST", url, key[:-4] + "zzzz", {})[0] == 401
    )
    assert [send_http_request("POST", url, key, body)[0] for body in (b"{", b"[]", {"id": 5}, b"\xff")] == [400] * 4
    assert send_http_request("POST", url, key, {"agent": "shop_agent", "tool": STOCK})[0] == 403
    assert send_http_request("POST", url, key, {"tool": STOCK}, wait="soon")[0] == 400
    assert send_http_request("GET", platform.url + "/v1/policy", key)[0] == 403
    status, body = send_http_request("POST", url, key, {"tool": STOCK, "params": {"sku": 5}})
    assert (status, json.loads(body)["status"]) == (200, "invalid")


@pytest.mark.parametrize("scheme", ["http", "kafka"])
def test_an_address_where_nothing_listens_is_a_clear_error(platform, scheme):
    port = find_free_port()
    client = ReachClient(f"{scheme}://127.0.0.1:{port}", key=platform.env["SHOP_AGENT_KEY"])
    with client, pytest.raises(Unavailable, match=str(port)):
        client.begin().invoke(STOCK, wait=0.5)


def test_the_cli_invokes_a_tool_and_explains_policy(platform):
    added = json.loads(platform.run_cli("agent", "add", create_unique_name("cli"), "--role", "shop_assistant").stdout)
    called = platform.run_cli("invoke", STOCK, "--params", '{"sku": "P-1007"}', "--json", key=added["key"])
    assert json.loads(called.stdout)["payload"]["available"] == 0
    denied = platform.run_cli("invoke", "payment.void", "--agent", added["agent"], check=False)
    assert (denied.returncode, denied.stdout.split()[0]) == (1, "denied")
    refund = '{"order_id": "SO-1002", "amount": 501}'
    checked = platform.run_cli("policy", "check", "refund.create", "--agent", added["agent"], "--params", refund).stdout
    assert "awaiting_approval" in checked
    assert "params.amount > 500" in checked


def test_the_demo_and_a_policy_file_on_a_fresh_installation(services, tmp_path):
    with start_platform(services, tmp_path / "stack") as fresh:
        console = Console(record=True, file=io.StringIO(), width=200)
        statuses = [result["status"] for result in run_demo(fresh.env, console)]
        assert statuses == [
            "ok",
            "ok",
            "ok",
            "confirm",
            "denied",
            "invalid",
            "awaiting_approval",
            "ok",
            "denied",
            "ok",
            "failed",
            "ok",
            "ok",
        ]
        effects = [effect["operation"] for effect in fresh.call_erp("GET", "/effects")]
        assert effects[:5] == ["create_refund", "reserve_stock", "charge_payment", "void_payment", "release_stock"]
        assert effects[5:10] == ["create_order", "charge_payment", "void_payment", "cancel_order", "create_return"]
        assert effects.count("create_return") == 1
        assert "401" in console.export_text()  # What is left of the budget.

        (tmp_path / "policy.yaml").write_text("rules:\n  - role:shop_assistant;resource:prices\n")
        preview = fresh.run_cli("policy", "apply", tmp_path / "policy.yaml", "--dry-run").stdout
        assert "+ role:shop_assistant;resource:prices" in preview
        assert len(fresh.call_api("GET", "/v1/policy")) == preview.count("- role:") == 3
        fresh.run_cli("policy", "apply", tmp_path / "policy.yaml")
        with fresh.create_client() as client:
            assert [client.begin().invoke(t, {"sku": "P-1000"}).status for t in (STOCK, "price.query")] == [
                "denied",
                "ok",
            ]
