import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from reach_shop.erp import create_app

TOKEN = "shop-token"


def create_client(app):
    return TestClient(TestServer(app), headers={"Authorization": f"Bearer {TOKEN}"})


@pytest.fixture
async def client():
    async with create_client(create_app(TOKEN)) as client:
        yield client


@pytest.fixture
def call_erp(client):
    async def call_erp(route, status=200, key=None, **params):
        method, path = route.split()
        request_options = {"params" if method == "GET" else "json": params}
        reply = await client.request(method, path, headers={"Idempotency-Key": key} if key else {}, **request_options)
        assert reply.status == status, await reply.text()
        return await reply.json()

    return call_erp


@pytest.mark.parametrize("path", ["/products", "/effects", "/totals"])
@pytest.mark.parametrize("header", ["", "Bearer wrong", "Bearer 令牌"])
async def test_the_token_is_required(client, path, header):
    assert (await client.get(path, headers={"Authorization": header})).status == 401


async def test_stock_reply_has_forty_fields(call_erp):
    stock = await call_erp("POST /stock/lookup", sku="P-1000")
    assert len(stock) == 40
    assert [stock[name] for name in ("sku", "available_qty", "warehouse", "bin")] == [
        "P-1000",
        42,
        "Shanghai",
        "A-01-1",
    ]


async def test_seeded_records_can_be_read(call_erp):
    assert [product["sku"] for product in (await call_erp("GET /products", q="保温"))["products"]] == ["B20417"]
    assert (await call_erp("GET /products", q="MOUSE wireless"))["count"] == 1
    assert (await call_erp("GET /customers/C-1"))["tier"] == "gold"
    assert [order["order_id"] for order in (await call_erp("GET /orders", customer_id="C-1"))["orders"]] == [
        "SO-1001",
        "SO-1002",
    ]
    assert (await call_erp("GET /shipments/SO-1003"))["status"] == "in_transit"
    assert (await call_erp("GET /returns/RMA-1001"))["order_id"] == "SO-1006"
    assert (await call_erp("GET /shipping/quote", sku="P-1000", country="de"))["cost"] == 14.18


async def test_a_price_can_be_read_as_of_an_earlier_time(call_erp):
    changed = await call_erp("PUT /prices/P-1000", price=30)
    assert (await call_erp("GET /prices/P-1000"))["price"] == 30
    assert (await call_erp("GET /prices/P-1000", as_of=changed["valid_from"]))["price"] == 30
    assert (await call_erp("GET /prices/P-1000", as_of="2026-01-01T08:00:00+08:00"))["price"] == 24.9
    assert (await call_erp("GET /prices/P-1000", as_of="2025-06-01"))["price"] == 22.41
    await call_erp("GET /prices/P-1000", 404, as_of="2020-01-01T00:00:00Z")


async def test_a_repeated_write_takes_effect_twice_and_is_recorded_with_its_key(call_erp):
    first, second = [await call_erp("POST /refunds", key="chat/1:2", order_id="SO-1001", amount=0.1) for _ in range(2)]
    assert first["refund_id"] != second["refund_id"]
    common = {"operation": "create_refund", "key": "chat/1:2", "params": {"order_id": "SO-1001", "amount": 0.1}}
    assert await call_erp("GET /effects") == [
        {"seq": 1, **common, "result": first},
        {"seq": 2, **common, "result": second},
    ]
    assert await call_erp("GET /effects/chat/1:2") == first
    await call_erp("GET /effects/other", 404)
    assert (await call_erp("GET /totals"))["refunded"] == 0.2


async def test_a_checkout_that_cannot_ship_can_be_undone(call_erp):
    before = await call_erp("GET /totals")
    hold = await call_erp("POST /stock/reserve", key="hold", sku="P-1000", quantity=2)
    payment = await call_erp("POST /payments", customer_id="C-1", amount=49.8, hold_id=hold["hold_id"])
    assert (await call_erp("GET /totals"))["stock"]["P-1000"] == {"on_hand": 42, "held": 2, "available": 40}
    await call_erp("POST /shipments", 422, hold_id=hold["hold_id"], country="AQ")
    for status in (200, 409):
        await call_erp(f"POST /payments/{payment['payment_id']}/void", status)
        await call_erp("POST /stock/release", status, hold_id=hold["hold_id"])
    after = await call_erp("GET /totals")
    assert (after["stock"], after["charged"], after["voided"]) == (before["stock"], 49.8, 49.8)
    assert (await call_erp("GET /effects/hold"))["status"] == "held"


async def test_a_shipped_hold_leaves_stock_and_becomes_an_order(call_erp):
    hold = (await call_erp("POST /stock/reserve", sku="P-1000", quantity=2))["hold_id"]
    await call_erp("POST /payments", customer_id="C-2", amount=49.8, hold_id=hold)
    shipment = await call_erp("POST /shipments", hold_id=hold, country="CN")
    assert await call_erp(f"GET /shipments/{shipment['order_id']}") == shipment
    assert (await call_erp(f"GET /orders/{shipment['order_id']}"))["customer_id"] == "C-2"
    assert (await call_erp("GET /totals"))["stock"]["P-1000"] == {"on_hand": 40, "held": 0, "available": 40}
    assert (await call_erp("POST /returns", order_id=shipment["order_id"], reason="Too small"))[
        "return_id"
    ] == "RMA-1002"


async def test_canceled_order_restores_stock(call_erp):
    await call_erp("PUT /stock/P-1000", available_qty=5)
    order = await call_erp("POST /orders", customer_id="C-1", sku="P-1000", quantity=5)
    assert (order["order_id"], order["total"]) == ("SO-1009", 124.5)
    assert (await call_erp("POST /stock/lookup", sku="P-1000"))["available_qty"] == 0
    await call_erp("POST /orders/SO-1009/cancel")
    assert (await call_erp("POST /stock/lookup", sku="P-1000"))["available_qty"] == 5


@pytest.mark.parametrize(
    ("route", "params", "status", "cause"),
    [
        ("POST /stock/lookup", {"sku": "P-9"}, 404, "P-9"),
        ("POST /stock/lookup", {}, 400, "sku"),
        ("POST /stock/lookup", {"sku": "P-1000", "self": 1}, 400, "self"),
        ("POST /stock/reserve", {"sku": "P-1000", "quantity": 43}, 409, "Only 42"),
        ("POST /stock/reserve", {"sku": "P-1000", "quantity": -1}, 400, "quantity"),
        ("POST /orders", {"customer_id": "C-9", "sku": "P-1000", "quantity": 1}, 404, "C-9"),
        ("POST /orders/SO-1001/cancel", {}, 409, "delivered"),
        ("POST /payments", {"customer_id": "C-1", "amount": float("nan")}, 400, "amount"),
        ("POST /refunds", {"order_id": "SO-1001", "amount": 49.81}, 422, "49.80"),
        ("POST /returns", {"order_id": "SO-1004", "reason": "Late"}, 409, "open"),
        ("GET /prices/P-1000", {"as_of": "yesterday"}, 400, "as_of"),
    ],
)
async def test_a_refusal_names_its_cause_and_has_no_effect(call_erp, route, params, status, cause):
    before = await call_erp("GET /totals")
    assert cause in (await call_erp(route, status, **params))["error"]
    assert await call_erp("GET /effects") == []
    assert (await call_erp("GET /totals"))["stock"] == before["stock"]


@pytest.mark.parametrize("body", [b"{", b"[]", b"\xff"])
async def test_a_body_that_is_no_json_object_is_refused(client, body):
    assert (await client.post("/stock/lookup", data=body)).status == 400


async def test_sales_pages_cover_every_row_once(call_erp):
    ids, page = [], 1
    while page:
        reply = await call_erp("GET /sales", page=page)
        ids += [row["sale_id"] for row in reply["rows"]]
        page = reply["next_page"]
    assert ids == [f"S-{number}" for number in range(1, 501)]


async def test_requests_held_by_an_added_middleware_count_as_concurrent():
    barrier = asyncio.Barrier(3)

    @web.middleware
    async def hold(request, handler):
        if request.path == "/products":
            await barrier.wait()
        return await handler(request)

    app = create_app(TOKEN)
    app.middlewares.append(hold)
    async with create_client(app) as client:
        await asyncio.gather(*(client.get("/products") for _ in range(3)))
        await client.get("/orders")
        totals = await (await client.get("/totals")).json()
    assert (totals["peak_concurrency"], totals["requests"]) == (3, {"search_products": 3, "list_orders": 1})
