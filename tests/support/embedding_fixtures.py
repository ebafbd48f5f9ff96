"""Fixtures for tests that load the routing model."""

import pytest

from reach.domain.routing.index import ToolIndex
from reach.domain.routing.types import RoutingEntry
from reach.embedding.encoder import load_encoder
from reach.embedding.training_environment import get_training_python

# Model-written: tool id, name, description, examples.
SHOP = [
    ("stock.query", "Stock level", "How many units of a product can be sold right now.",
     ["is P-2040 in stock", "how many units of P-3100 are left", "这个还有货吗", "查一下库存"]),
    ("price.query", "Product price", "The current selling price of a product.",
     ["how much does P-2040 cost", "what is the price of this item", "这个多少钱", "查一下价格"]),
    ("order.status", "Order status", "The status of an order: paid, packed, shipped or cancelled.",
     ["what is the status of order SO-1001", "has my order been processed", "我的订单什么状态", "查一下订单"]),
    ("order.cancel", "Cancel order", "Cancel an order that has not shipped.",
     ["cancel order SO-1001", "I no longer want this order", "取消订单", "这个订单我不要了"]),
    ("shipment.track", "Track parcel", "Where a parcel is and when it will arrive.",
     ["where is my parcel", "when will the delivery arrive", "我的快递到哪了", "查一下物流"]),
    ("shipping.quote", "Shipping quote", "What it costs to ship a product to an address.",
     ["how much is shipping to Berlin", "what does delivery cost", "运费是多少", "寄到上海要多少钱"]),
    ("return.policy", "Return policy", "Whether and until when a product can be returned.",
     ["can I return this", "how long do I have to send it back", "可以退货吗", "退货政策是什么"]),
    ("refund.status", "Refund status", "Whether a refund has been paid out.",
     ["has my refund been paid", "when do I get my money back", "退款到账了吗", "退款进度"]),
]  # fmt: skip


@pytest.fixture(scope="session")
def encoder():
    return load_encoder()


@pytest.fixture
def training_python(tmp_path, monkeypatch):
    """The shared training environment, with an empty model cache."""
    monkeypatch.setenv("REACH_TRAINING_PYTHON", python := str(get_training_python()))
    monkeypatch.setenv("REACH_CACHE_DIR", str(tmp_path / "cache"))
    return python


@pytest.fixture
def shop_entries():
    return [
        RoutingEntry(f"{tool}@1", tool, name, description, tuple(examples))
        for tool, name, description, examples in SHOP
    ]


@pytest.fixture
def build_index(encoder):
    def build_index(entries, feedback=()):
        index = ToolIndex(encoder)
        index.sync(entries, feedback)
        return index

    return build_index
