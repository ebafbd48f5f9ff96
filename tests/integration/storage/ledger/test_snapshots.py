"""A task reads one snapshot while the ERP keeps changing. Prices are read `as_of`; stock is rechecked."""

from functools import partial

import pytest

from reach_agent import Plan, SnapshotDrift


def build_comparison_plan(shop, *skus):
    plan = Plan(sequential=True)
    for number, sku in enumerate(skus):
        plan.step(f"stock{number}", shop("inventory.stock.query"), {"sku": sku})
        plan.step(f"price{number}", shop("price.query"), {"sku": sku})
    return plan


def sell_after_each_read(shop, sku, *levels):
    shop.erp.after_read["lookup_stock", sku] = [partial(shop.erp.set_stock, sku, level) for level in levels]


def read_payload(ctx, shop, tool, sku):
    return ctx.invoke(shop(tool), {"sku": sku}).payload


def reserve_stock(ctx, shop, sku):
    return ctx.invoke(shop("stock.reserve"), {"sku": sku, "quantity": 1})


def test_a_plan_compares_prices_as_of_its_start(shop):
    shop.erp.after_read["get_price", "P-1000"] = [partial(shop.erp.set_price, "P-1001", 1)]
    result = shop.client.begin().run(build_comparison_plan(shop, "P-1000", "P-1001"))
    assert (result.payload["price1"]["price"], result.saga.restarts, result.snapshot.unchecked) == (89, 0, None)
    assert read_payload(shop.client.begin(), shop, "price.query", "P-1001")["price"] == 1


def test_plan_restarts_at_a_later_time_on_drift(shop):
    def change_stock_and_price():
        shop.erp.set_stock("P-1002", 7)
        shop.erp.set_price("P-1003", 2)

    shop.erp.after_read["lookup_stock", "P-1002"] = [change_stock_and_price]
    result = shop.client.begin().run(build_comparison_plan(shop, "P-1002", "P-1003"))
    assert (result.payload["stock0"]["available"], result.payload["price1"]["price"], result.saga.restarts) == (7, 2, 1)


def test_plan_fails_after_two_restarts(shop):
    sell_after_each_read(shop, "P-1004", *range(20))
    result = shop.client.begin().run(build_comparison_plan(shop, "P-1004"))
    assert (result.status, result.error.code, result.saga.restarts) == ("failed", "snapshot_drift", 2)


def test_a_plan_that_has_written_compensates_on_drift(shop):
    sell_after_each_read(shop, "P-1005", 9)
    plan = Plan(sequential=True)
    plan.step("a", shop("stock.reserve"), {"sku": "P-1013", "quantity": 1})
    plan.step("stock", shop("inventory.stock.query"), {"sku": "P-1005"})
    plan.step("b", shop("stock.reserve"), {"sku": "P-1005", "quantity": 1})
    result = shop.client.begin().run(plan)
    assert (result.error.code, result.saga.state) == ("snapshot_drift", "compensated")
    assert [effect["operation"] for effect in shop.erp.get_effects(result.reach_id)] == [
        "reserve_stock",
        "release_stock",
    ]


def test_a_plan_names_its_unchecked_reads(shop):
    result = shop.client.begin().invoke(shop("customer.offer"), {"customer_id": "C-1", "sku": "P-1006"})
    assert result.snapshot.unchecked == ["customer"]


def test_a_block_and_those_who_join_it_read_prices_as_of_its_start(platform, shop):
    ctx = shop.client.begin()
    with ctx.snapshot() as snapshot, platform.create_client(platform.create_agent(shop.rule)[1]) as other_client:
        shop.erp.set_price("P-1008", 3)
        other = other_client.begin()
        with other.snapshot(snapshot.model_dump(mode="json")):
            assert read_payload(other, shop, "price.query", "P-1008")["price"] == 109
        assert read_payload(ctx, shop, "price.query", "P-1008")["price"] == 109
        assert ctx.run(build_comparison_plan(shop, "P-1008")).payload["price0"]["price"] == 109
    assert read_payload(ctx, shop, "price.query", "P-1008")["price"] == 3


READS = {
    "a call": lambda ctx, shop: ctx.invoke(shop("inventory.stock.query"), {"sku": "P-1011"}),
    "a call with its own id": lambda ctx, shop: ctx.invoke(
        shop("inventory.stock.query"), {"sku": "P-1011"}, id=shop.create_call_id()[0]
    ),
    "a plan": lambda ctx, shop: ctx.run(build_comparison_plan(shop, "P-1011")),
    "a named plan": lambda ctx, shop: ctx.invoke(shop("customer.offer"), {"customer_id": "C-1", "sku": "P-1011"}),
}


@pytest.mark.parametrize("then_writes", [False, True])
@pytest.mark.parametrize("run_read", READS.values(), ids=READS)
def test_a_block_raises_on_drift_before_its_write_or_at_its_end(shop, run_read, then_writes):
    shop.erp.set_stock("P-1011", 50)
    ctx = shop.client.begin()
    with pytest.raises(SnapshotDrift, match="available"), ctx.snapshot():
        assert run_read(ctx, shop).ok
        shop.erp.set_stock("P-1011", 49)
        if then_writes:
            reserve_stock(ctx, shop, "P-1011")
    assert read_payload(ctx, shop, "inventory.stock.query", "P-1011")["available"] == 49


def test_a_block_raises_if_a_plan_in_it_had_to_move_to_a_later_time(shop):
    sell_after_each_read(shop, "P-1015", 1)
    ctx = shop.client.begin()
    with pytest.raises(SnapshotDrift), ctx.snapshot():
        ctx.run(build_comparison_plan(shop, "P-1015"))


def test_a_blocks_own_writes_are_not_drift(shop):
    ctx = shop.client.begin()
    with ctx.snapshot():
        read_payload(ctx, shop, "inventory.stock.query", "P-1012")
        assert reserve_stock(ctx, shop, "P-1012").ok and reserve_stock(ctx, shop, "P-1012").ok
        assert read_payload(ctx, shop, "inventory.stock.query", "P-1012")["available"] == 308


def test_an_unchecked_read_repeats_its_first_answer_until_the_block_writes(shop):
    ctx = shop.client.begin()
    with ctx.snapshot():
        first = ctx.invoke(shop("order.get"), {"order_id": "SO-1004"})
        assert first.snapshot.unchecked == [shop("order.get")]
        shop.erp.send_request("POST", "/orders/SO-1004/cancel")
        first.payload["status"] = "edited by the caller"
        assert ctx.invoke(shop("order.get"), {"order_id": "SO-1004"}).payload["status"] == "open"
        reserve_stock(ctx, shop, "P-1013")
        assert ctx.invoke(shop("order.get"), {"order_id": "SO-1004"}).payload["status"] == "canceled"
