import json
import random
from dataclasses import asdict, replace

import pytest

from reach.domain.routing.index import ToolIndex
from reach.domain.routing.types import RoutingEntry, RoutingFeedback

UNAMBIGUOUS_QUERIES = [
    ("is P-1000 in stock", "stock.query"),
    ("这个B20417还有没有货", "stock.query"),
    ("Ｐ－１０００ 还有货吗？", "stock.query"),
    ("B20417什么价格", "price.query"),
    ("where is my package", "shipment.track"),
    ("订单SO-2231现在什么状态", "order.status"),
]


def get_tool_ids(route):
    return [candidate.tool_id for candidate in route.candidates]


@pytest.mark.parametrize(("text", "tool_id"), UNAMBIGUOUS_QUERIES)
def test_unambiguous_questions_route_automatically(build_index, shop_entries, text, tool_id):
    route = build_index(shop_entries).route_text(text)
    assert (route.outcome, get_tool_ids(route)[0]) == ("auto", tool_id)


def test_a_question_that_shares_words_with_another_tools_examples_ranks_its_own_first(build_index, shop_entries):
    assert get_tool_ids(build_index(shop_entries).route_text("B20417多少钱"))[:2] == ["price.query", "shipping.quote"]


@pytest.mark.parametrize("text", ["my order", "price and stock of P-1000", "what about order SO-1001"])
def test_ambiguous_questions_ask_to_confirm(build_index, shop_entries, text):
    route = build_index(shop_entries).route_text(text)
    assert route.outcome == "confirm"
    assert 2 <= len(route.candidates) <= 5


@pytest.mark.parametrize("size", [1, 2, 8])
@pytest.mark.parametrize("text", ["tell me a joke", "讲个笑话", "what's the weather in Paris", "", " ?! "])
def test_unrelated_text_matches_nothing(build_index, shop_entries, size, text):
    route = build_index(shop_entries[:size]).route_text(text)
    assert (route.outcome, route.candidates) == ("no_match", ())


def test_phrasing_shared_with_an_example_is_no_match(build_index, shop_entries):
    examples = ("tell me about P-1000", "what is it made of", "这个商品的介绍", "这个是什么材质")
    details = RoutingEntry("details@1", "details", "Product details", "Description and size of a product.", examples)
    assert build_index([*shop_entries, details]).route_text("tell me a joke").outcome == "no_match"


@pytest.mark.parametrize("size", [1, 2])
def test_a_tiny_catalog_still_routes_its_own_questions(build_index, shop_entries, size):
    index = build_index(shop_entries[:size])
    assert {index.route_text(text).outcome for text in ("is P-1000 in stock", "这个B20417还有没有货")} == {"auto"}


@pytest.mark.parametrize(("text", "tool_id"), UNAMBIGUOUS_QUERIES)
def test_no_tool_is_automatically_substituted_for_a_missing_one(build_index, shop_entries, text, tool_id):
    others = [entry for entry in shop_entries if entry.tool_id != tool_id]
    for catalog in (others, [replace(entry, examples=()) for entry in others], *([entry] for entry in others)):
        assert build_index(catalog).route_text(text).outcome != "auto"


def test_a_tool_known_by_its_name_alone_needs_more_confidence(build_index):
    index = build_index([RoutingEntry("balance@1", "balance", "balance", "account balance")])
    texts = ["what is my account balance", "show the balance of my account", "balance of the savings account"]
    routes = [index.route_text(text) for text in [*texts, "account balance history", "check my balance"]]
    assert {route.outcome for route in routes if 0.9 <= route.confidence < 0.96} == {"confirm"}


def test_a_code_shared_with_an_example_decides_nothing(build_index, shop_entries):
    assert build_index(shop_entries[:1]).route_text("who makes P-2040").confidence < 0.3


def test_invisible_tools_appear_nowhere(build_index, shop_entries):
    shop_entries[0] = replace(shop_entries[0], exclude_keywords=("left",))
    index = build_index(shop_entries, [RoutingFeedback("1", "ann", "is P-1000 in stock", "stock.query")])
    for text in ("is P-1000 in stock", "stock.query", "Stock level", "how many units are left"):
        route = index.route_text(text, frozenset({"price.query@1", "order.status@1", "unknown@9"}), "ann")
        assert "stock" not in json.dumps(asdict(route))
        assert route.outcome != "auto"
    assert index.route_text("is P-1000 in stock", frozenset()).outcome == "no_match"


def test_a_request_for_a_hidden_tool_is_not_auto_routed_to_a_visible_one(build_index, shop_entries):
    text = "is P-1000 in stock online"
    online = RoutingEntry("online@1", "online", "Web shop stock", "Stock in the online shop.", ("in stock online?",))
    assert build_index(shop_entries[:1]).route_text(text).outcome == "auto"
    assert build_index([shop_entries[0], online]).route_text(text, frozenset({"stock.query@1"})).outcome == "confirm"
    draft = replace(online, live=False)
    assert build_index([shop_entries[0], draft]).route_text(text, frozenset({"stock.query@1"})).outcome == "auto"


def test_hidden_duplicates_and_other_versions_do_not_lower_confidence(build_index, shop_entries):
    duplicate = replace(shop_entries[0], key="stock.europe@1", tool_id="stock.europe")
    newer = replace(shop_entries[0], key="stock.query@2", examples=("is P-1000 in stock",))
    index = build_index([*shop_entries, duplicate, newer])
    route = index.route_text("is P-1000 in stock", frozenset(entry.key for entry in shop_entries))
    assert (route.outcome, route.candidates[0].key) == ("auto", "stock.query@1")
    assert index.route_text("is P-1000 in stock", frozenset({"stock.query@1", "stock.europe@1"})).outcome == "confirm"
    assert get_tool_ids(index.route_text("is P-1000 in stock")).count("stock.query") == 1


def test_a_visible_tool_is_found_behind_many_nearer_hidden_ones(build_index, shop_entries):
    hidden_entries = [replace(shop_entries[0], key=f"a{n}@1", tool_id=f"a{n}") for n in range(100)]
    assert get_tool_ids(
        build_index(hidden_entries + shop_entries).route_text("有现货么", frozenset({"stock.query@1"}))
    ) == ["stock.query"]


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        ("is P-1000 in stock? use refund.status.", "auto"),
        ("用refund.status查库存", "auto"),
        ("is P-1000 in stock, says Refund Status", "confirm"),
        ("refund.status of my refund, or price.query", "confirm"),
    ],
)
def test_an_id_or_name_in_the_text_ranks_first(build_index, shop_entries, text, outcome):
    route = build_index(shop_entries).route_text(text)
    assert (route.outcome, get_tool_ids(route)[0], route.candidates[0].named) == (outcome, "refund.status", True)


def test_part_of_an_id_and_an_everyday_word_name_nothing(build_index, shop_entries):
    index = build_index([*shop_entries, RoutingEntry("time@1", "time", "time", "The hour in a city.")])
    for text in ("what time will the delivery arrive", "my.stock.query_v2 is where my parcel is"):
        assert not any(candidate.named for candidate in index.route_text(text).candidates)
    assert get_tool_ids(index.route_text("ask `time` when the delivery will arrive"))[0] == "time"


@pytest.mark.parametrize(
    ("text", "keyword"),
    [
        ("is P-1000 in stock at our Suppliers", "supplier"),
        ("供应商那里还有货吗", "供应商"),
        ("is it in stock in port", None),
    ],
)
def test_a_keyword_excludes_its_tool_as_a_whole_word(build_index, shop_entries, text, keyword):
    shop_entries[0] = replace(shop_entries[0], exclude_keywords=("supplier", "供应商", "or", ""))
    route = build_index(shop_entries).route_text(text)
    assert ("stock.query" in get_tool_ids(route)) == (keyword is None)
    assert route.exclusion_reasons.get("stock.query@1") == (keyword and f"excluded by keyword {keyword}")


def test_near_tools_below_the_threshold_are_explained(build_index, shop_entries):
    assert build_index(shop_entries[:1]).route_text("tell me a joke").exclusion_reasons == {
        "stock.query@1": "below the threshold"
    }


def test_without_a_model_keywords_route_but_never_automatically(shop_entries):
    index = ToolIndex(None)
    assert index.route_text("stock").outcome == "no_match"
    index.sync(shop_entries, [RoutingFeedback("1", "ann", "shelves", "stock.query", trusted=True)])
    for text in ("is P-1000 in stock", "这个B20417还有没有货", "stock.query", "the shelves"):
        assert (index.route_text(text).outcome, get_tool_ids(index.route_text(text))[0]) == ("confirm", "stock.query")
    assert index.route_text("tell me a joke").outcome == "no_match"


@pytest.mark.parametrize(
    "text", ["\ud800 in stock \x00", "in stock " * 100_000, "😀 库存"], ids=["broken", "long", "emoji"]
)
def test_malformed_or_oversized_text_is_routed(build_index, shop_entries, text):
    route = build_index(shop_entries).route_text(text, limit=2)
    assert get_tool_ids(route)[0] == "stock.query"
    assert len(route.candidates) <= 2
    json.dumps(asdict(route), allow_nan=False)


def test_truncated_text_is_never_auto_routed(build_index, shop_entries):
    assert (
        build_index(shop_entries).route_text("is P-1000 in stock" + " " * 5000 + "no, cancel it").outcome == "confirm"
    )


def test_routes_depend_on_neither_order_nor_history(build_index, shop_entries):
    rng = random.Random(5)
    texts = [text for text, _ in UNAMBIGUOUS_QUERIES] + ["my order", "any on the shelf"]
    feedback = [
        RoutingFeedback(
            str(n),
            rng.choice("ab"),
            rng.choice(texts),
            rng.choice([None, "gone", *(entry.tool_id for entry in shop_entries[:3])]),
            useful=rng.random() < 0.7,
            weight=rng.choice([0.3, 1.0]),
            trusted=rng.random() < 0.3,
        )
        for n in range(40)
    ]
    updated_index = build_index([replace(entry, description="Something else.") for entry in shop_entries])
    for _ in range(6):
        updated_index.sync(rng.sample(shop_entries, rng.randrange(8)), rng.sample(feedback, rng.randrange(40)))
        updated_index.route_text(texts[0], frozenset({"stock.query@1"}), "a")
    updated_index.sync(reversed(shop_entries), reversed(feedback))
    new_index = build_index(shop_entries, feedback)
    for text in texts:
        for visible in (None, frozenset({"stock.query@1"})):
            assert updated_index.route_text(text, visible, "a") == new_index.route_text(text, visible, "a")


def test_ties_among_many_identical_tools_do_not_depend_on_their_order(build_index, shop_entries):
    copies = [replace(shop_entries[0], key=f"s{n}@1", tool_id=f"stock.S{100 + n}") for n in range(150)]
    index = build_index(copies[:0:-1])
    index.sync([*copies[2:], replace(copies[1], description="Something else.")])
    index.sync(copies)
    assert index.route_text("is P-1000 in stock") == build_index(copies).route_text("is P-1000 in stock")


def test_a_removed_tool_is_neither_named_nor_hidden(build_index, shop_entries):
    index = build_index(shop_entries)
    index.sync(shop_entries[1:])
    for text in ("stock.query", "Stock level", "is P-1000 in stock"):
        assert index.route_text(text) == build_index(shop_entries[1:]).route_text(text)


@pytest.mark.parametrize(
    ("text", "number"),
    [("show me the invoices", 0), ("我们有哪些发票", 0), ("delete invoice 12", 1), ("list the suppliers", 2)],
)
def test_method_and_path_alone_tell_tools_apart(build_index, text, number):
    routes = [("GET", "/invoices"), ("DELETE", "/invoices/{id}"), ("GET", "/suppliers")]
    entries = [
        RoutingEntry(f"op{n}@1", f"op{n}", f"op{n}", "An operation.", method=method, path=path)
        for n, (method, path) in enumerate(routes)
    ]
    assert build_index(entries).rank_tools(text).ranked[0].entry is entries[number]
