"""The index has no encoder here, so it ranks by keyword."""

from dataclasses import replace

import pytest

from reach.domain.routing.index import ToolIndex
from reach.domain.routing.prerequisites import find_missing_resources, find_provided_resources
from reach.domain.routing.types import RoutingEntry


def build_entry(tool_id, description="", operation=" ", required=(), **fields):
    method, path = operation.split(" ")
    parameters = {"properties": {name: {} for name in required}, "required": list(required)}
    defaults = {"writes": method not in ("", "GET"), "group": tool_id.partition(".")[0], "method": method, "path": path}
    return RoutingEntry(f"{tool_id}@1.0.0", tool_id, tool_id, description, (), parameters, **defaults | fields)


LIST_PROJECTS = build_entry("work.browse", "Browse", "GET /projects")
ENTRIES = [
    LIST_PROJECTS,
    build_entry("work.members", "List the members", "GET /projects/{project_gid}/members"),
    build_entry("work.create", "Create", "POST /projects"),
    build_entry("other.browse", "Browse", "GET /projects"),
    build_entry("mail.send", "Notify a person by electronic mail, with a subject line", "POST /messages"),
    *(build_entry(f"billing.tool_{index}", "Refund overdue invoice", f"POST /refund{index}") for index in range(9)),
]


def find_tool_ids(text, entries=ENTRIES, **options):
    index = ToolIndex(None)
    index.sync(entries)
    return [candidate.tool_id for candidate in index.route_task(text, **options).candidates]


def test_each_clause_gets_a_tool_even_if_another_clause_has_many_matches():
    text = "refund the overdue invoice, then notify Sam"
    index = ToolIndex(None)
    index.sync(ENTRIES)
    best_matches = [candidate.tool_id for candidate in index.route_text(text, limit=3).candidates]
    tool_ids = find_tool_ids(text, limit=3)
    assert "mail.send" not in best_matches and "mail.send" in tool_ids
    assert tool_ids[0] == best_matches[0] and len(tool_ids) == 3


def test_a_missing_identifier_adds_a_read_of_the_same_service():
    assert find_tool_ids("members of Apollo") == ["work.members", "work.browse"]
    assert find_tool_ids("members of Apollo", limit=1) == ["work.members"]
    assert find_tool_ids("members of 1204558") == ["work.members"]


def test_a_prerequisite_obeys_visibility_and_excluding_keywords():
    visible_keys = frozenset(entry.key for entry in ENTRIES[1:])
    assert find_tool_ids("members of Apollo", visible_keys=visible_keys) == ["work.members"]
    entries = [replace(LIST_PROJECTS, exclude_keywords=("apollo",)), *ENTRIES[1:]]
    assert find_tool_ids("members of Apollo", entries) == ["work.members"]


def test_a_clause_offers_no_hidden_tool():
    visible_keys = frozenset(entry.key for entry in ENTRIES if entry.group != "mail")
    assert "mail.send" not in find_tool_ids("refund the invoice, then notify Sam", visible_keys=visible_keys)


def test_a_removed_tool_is_no_longer_a_prerequisite():
    index = ToolIndex(None)
    index.sync(ENTRIES)
    index.sync(ENTRIES[1:])
    assert [candidate.tool_id for candidate in index.route_task("members of Apollo").candidates] == ["work.members"]


@pytest.mark.parametrize("text", ["", "?!", "sing, and then dance"])
def test_an_unrelated_text_gets_no_tools(text):
    assert find_tool_ids(text) == []


@pytest.mark.parametrize(
    ("tool_id", "operation", "required", "text", "expected"),
    [
        ("a.b", "GET /people/{id}/films", (), "films by Ada", [{"person"}]),
        ("a.b", "GET /ContactGroups/{ContactGroupID}", (), "the VIP group", [{"contact group"}]),
        ("a.b", "GET /reports/{period}", (), "last week", []),
        ("a.b", "POST /pickups", ("label_ids",), "collect them", [{"label"}]),
        ("order.refund", " ", ("orderId",), "refund $1200 paid on 2026-03-01 at 1030am", [{"order"}]),
        ("order.refund", " ", ("orderId",), "refund SO-1003", []),
        ("order.refund", " ", ("orderId",), "refund order #61", []),
        ("order.refund", " ", ("orderId",), "给SO-1003退款", []),
        ("a.b", "PUT /teams/{id}/users/{user_id}", (), "add Kim to team 7", [{"user"}]),
    ],
)
def test_missing_identifiers_are_named_by_their_resource(tool_id, operation, required, text, expected):
    assert find_missing_resources(build_entry(tool_id, "", operation, required), text) == expected


@pytest.mark.parametrize(
    ("tool_id", "operation", "expected"),
    [
        ("a.b", "GET /projects", {"project"}),
        ("a.b", "GET /search/projects", {"project"}),
        ("a.b", "GET /teams/{team_id}/projects", {"project"}),
        ("a.b", "GET /search", {"*"}),
        ("a.b", "GET /users/me", {"user"}),
        ("a.b", "GET /projects/{project_id}", set()),
        ("a.b", "POST /projects", set()),
        ("order.search", " ", {"order"}),
        ("shop.listOrders", " ", {"shop", "order"}),
        ("order.get", " ", set()),
    ],
)
def test_reads_that_list_or_search_provide_identifiers(tool_id, operation, expected):
    assert find_provided_resources(build_entry(tool_id, "", operation)).keys() == expected
