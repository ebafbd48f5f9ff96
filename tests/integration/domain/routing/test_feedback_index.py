import pytest

from reach.domain.routing.feedback_index import MAX_PEER_VOTE, MAX_TOTAL_PEER_VOTE
from reach.domain.routing.types import RoutingFeedback

STOCK = "is P-1000 in stock"
JARGON = "run the blue sheet for P-1000"


def get_top_result(route):
    return route.outcome, route.candidates[0].tool_id if route.candidates else None


def build_bulk_feedback(agents, rows):
    return [
        RoutingFeedback(f"{agent}{n}{tool}", agent, f"{STOCK}{'?' * (n % 5)} {'.' * (n // 5)}", tool, useful=useful)
        for agent in agents
        for n in range(rows)
        for tool, useful in (("order.cancel", True), ("stock.query", False), (None, True))
    ]


def test_untrusted_feedback_applies_fully_only_to_its_author(build_index, shop_entries):
    index = build_index(shop_entries, [RoutingFeedback("1", "ann", JARGON, "stock.query")])
    assert get_top_result(index.route_text("Run the blue sheet for P-7731", agent="ann")) == ("auto", "stock.query")
    assert get_top_result(index.route_text("I need the blue sheet", agent="ann"))[1] == "stock.query"
    assert (
        index.route_text(JARGON, agent="bob").outcome == build_index(shop_entries).route_text(JARGON).outcome != "auto"
    )


def test_trusted_feedback_applies_to_every_agent_until_it_is_removed(build_index, shop_entries):
    index = build_index(shop_entries, [RoutingFeedback("1", "admin", JARGON, "stock.query", trusted=True)])
    assert get_top_result(index.route_text(JARGON, agent="bob")) == ("auto", "stock.query")
    index.sync(shop_entries)
    assert index.route_text(JARGON, agent="bob") == build_index(shop_entries).route_text(JARGON)


def test_a_correction_overrules_examples_and_earlier_successes(build_index, shop_entries):
    successes = [RoutingFeedback(str(n), "ann", STOCK, "stock.query", weight=0.3) for n in range(50)]
    index = build_index(shop_entries, [*successes, RoutingFeedback("c", "ann", STOCK, "price.query")])
    assert get_top_result(index.route_text(STOCK, agent="ann"))[1] == "price.query"
    assert get_top_result(index.route_text("where is my package", agent="ann")) == ("auto", "shipment.track")


@pytest.mark.parametrize("tool_id", ["stock.query", None])
def test_negative_feedback_prevents_the_automatic_route(build_index, shop_entries, tool_id):
    success = RoutingFeedback("0", "ann", STOCK, "stock.query", weight=0.3)
    index = build_index(shop_entries, [success, RoutingFeedback("1", "ann", STOCK, tool_id, useful=False)])
    assert index.route_text(STOCK, agent="ann").outcome != "auto"
    assert get_top_result(index.route_text(STOCK, agent="bob")) == ("auto", "stock.query")


@pytest.mark.parametrize(
    ("agents", "bound"), [(["eve"], MAX_PEER_VOTE), ([f"eve{n}" for n in range(20)], MAX_TOTAL_PEER_VOTE)]
)
def test_the_effect_of_bulk_feedback_on_other_agents_is_bounded(build_index, shop_entries, agents, bound):
    before = {scored.key: scored.compute_score() for scored in build_index(shop_entries).rank_tools(STOCK).ranked}
    index = build_index(shop_entries, build_bulk_feedback(agents, 100))
    score_changes = {
        scored.key: scored.compute_score() - before[scored.key]
        for scored in index.rank_tools(STOCK, agent="bob").ranked
    }
    assert score_changes.pop("order.cancel@1") == pytest.approx(bound, abs=1e-3)
    assert score_changes.pop("stock.query@1") == pytest.approx(-bound, abs=1e-3)
    assert set(score_changes.values()) == {0}
    assert get_top_result(index.route_text(STOCK, agent="bob")) == ("auto", "stock.query")
    assert get_top_result(index.route_text(STOCK, agent=agents[0]))[1] == "order.cancel"


def test_other_agents_reorder_candidates_but_never_make_a_route_automatic(build_index, shop_entries):
    before = build_index(shop_entries).route_text("my order")
    second = before.candidates[1].tool_id
    votes = [
        RoutingFeedback(
            f"{n}{entry.key}", f"eve{n}", "my order", entry.tool_id, useful=entry.tool_id == second, weight=99
        )
        for n in range(5)
        for entry in shop_entries
    ]
    after = build_index(shop_entries, votes).route_text("my order", agent="bob")
    assert get_top_result(after) == ("confirm", second)
    assert after.confidence <= before.confidence


def test_empty_and_weightless_feedback_changes_nothing(build_index, shop_entries):
    rows = [RoutingFeedback(str(w), "ann", STOCK, "price.query", weight=w) for w in (0, -1, float("nan"))]
    rows += [RoutingFeedback("blank", "ann", " ", "price.query"), RoutingFeedback("gone", "ann", STOCK, "retired.tool")]
    assert build_index(shop_entries, rows).route_text(STOCK, agent="ann") == build_index(shop_entries).route_text(STOCK)
