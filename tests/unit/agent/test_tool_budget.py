import pytest

from reach.protocol.result import ToolCard
from reach_agent.tool_budget import ABBREVIATION_NOTE, estimate_tokens, select_within_budget


def build_card(tool, properties, **schema):
    parameters = {"type": "object", "properties": properties, **schema}
    return ToolCard(tool=tool, version="1", name=tool, description="Does it.", effect="write", parameters=parameters)


def build_fields(count):
    return {f"field_{index}": {"type": "string", "description": "Some text. " * 30} for index in range(count)}


SMALL = build_card("small", build_fields(1))
LARGE = build_card(
    "large",
    {"order": {"$ref": "#/$defs/order"}, "state": {"enum": ["open", "paid"]}, **build_fields(40)},
    required=["order", "state"],
    **{"$defs": {"order": {"type": "object", "properties": {"parent": {"$ref": "#/$defs/order"}, **build_fields(9)}}}},
)


@pytest.mark.parametrize(("max_tokens", "property_count"), [(4000, 42), (1000, 42), (200, 2)])
def test_a_large_tool_is_abbreviated_to_fit_and_keeps_its_required_parameters(max_tokens, property_count):
    card = select_within_budget([LARGE], max_tokens)[0]
    assert estimate_tokens(card) <= max_tokens < estimate_tokens(LARGE)
    assert card.description.endswith(ABBREVIATION_NOTE)
    assert len(card.parameters["properties"]) == property_count
    assert card.parameters["required"] == ["order", "state"]
    assert card.parameters["properties"]["order"]["type"] == "object"
    assert card.parameters["properties"]["state"] == {"enum": ["open", "paid"]}


def test_a_large_tool_does_not_hide_those_after_it():
    selected = select_within_budget([SMALL, LARGE, SMALL], 1000)
    assert [card.tool for card in selected] == ["small", "large", "small"]
    assert sum(map(estimate_tokens, selected)) <= 1000


def test_tools_that_fit_together_are_unchanged():
    assert select_within_budget([SMALL, SMALL], 2 * estimate_tokens(SMALL)) == [SMALL, SMALL]


def test_later_tools_are_abbreviated_so_that_all_fit_and_keep_their_parameters():
    cards = [build_card(f"tool_{index}", build_fields(8)) for index in range(8)]
    assert 3 * estimate_tokens(cards[0]) < 4000 < 4 * estimate_tokens(cards[0])
    selected = select_within_budget(cards, 4000)
    assert [card.tool for card in selected] == [card.tool for card in cards]
    assert sum(map(estimate_tokens, selected)) <= 4000
    assert selected[:2] == cards[:2] and selected[-1].description.endswith(ABBREVIATION_NOTE)
    assert all(len(card.parameters["properties"]) == 8 for card in selected)


def test_the_best_tool_stays_whole_within_half_of_the_budget():
    cards = [build_card(f"tool_{index}", build_fields(8)) for index in range(20)]
    selected = select_within_budget(cards, 2 * estimate_tokens(cards[0]))
    assert selected[0] == cards[0] and 2 < len(selected) < 20
    assert [card.tool for card in selected] == [card.tool for card in cards[: len(selected)]]


def test_the_best_tool_is_returned_even_if_it_cannot_fit():
    assert [card.tool for card in select_within_budget([LARGE, SMALL], 1)] == ["large"]


def test_an_array_that_contains_itself_is_abbreviated():
    tree = {"type": "array", "items": {"$ref": "#/$defs/tree"}}
    card = build_card("tree", {"tree": tree, **build_fields(40)}, **{"$defs": {"tree": tree}})
    assert select_within_budget([card], 1000)[0].parameters["properties"]["tree"]["type"] == "array"
