from dataclasses import replace

import pytest

from reach.domain.routing.index import ToolIndex
from reach.domain.routing.read_requests import is_destructive, is_read_request
from reach.domain.routing.tokenization import normalize_text
from reach.domain.routing.types import RoutingEntry

LIST = RoutingEntry("list@1", "team.members", "Members", "The people in a team.")
REMOVE = RoutingEntry(
    "remove@1", "team.removeUser", "Remove a user", "Remove a user from a team. 从团队移除用户。", writes=True
)


@pytest.mark.parametrize(
    "text",
    [
        "Which users are on the design team",
        "can you show me the followers of that task?",
        "I’d like to see what was deleted",
        "who removed Sam",
        "did Sam delete the draft?",
        "tags on task 12?",
        "our saved cards",
        "这个团队有哪些用户",
        "谁删除了这个任务？",
        "查一下已取消的订单",
        "订单取消了吗",
    ],
)
def test_questions_and_requests_to_see_are_reads(text):
    assert is_read_request(normalize_text(text))


@pytest.mark.parametrize(
    "text",
    [
        "remove Sam from the team",
        "can you take Sam off the team?",
        "could we end this subscription?",
        "find the old draft and delete it",
        "did it fail and can you delete it",
        "get rid of that tag",
        "my old card is no longer needed",
        "能帮我把这个任务删掉吗？",
        "找到那条评论然后删除",
        "这几个订单不要了",
        "Lösche die Aufgabe",
    ],
)
def test_requests_to_destroy_are_not_reads(text):
    assert not is_read_request(normalize_text(text))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"writes": True, "method": "DELETE"}, True),
        ({"writes": True, "deletes": True}, True),
        ({"writes": True, "tool_id": "label.voidLabel"}, True),
        ({"writes": True, "name": "取消订单"}, True),
        ({"writes": True, "tool_id": "team.searchRemovedUsers"}, False),
        ({"name": "Cancel reasons"}, False),
    ],
)
def test_only_a_write_that_deletes_or_cancels_is_destructive(changes, expected):
    assert is_destructive(replace(LIST, **changes)) == expected


@pytest.mark.parametrize(
    ("entries", "text", "expected"),
    [
        ([LIST, REMOVE], "which user is from that team", ["team.members", "team.removeUser"]),
        ([LIST, REMOVE], "remove a user from that team", ["team.removeUser", "team.members"]),
        ([LIST, REMOVE], "what about team.removeUser", ["team.removeUser", "team.members"]),
        ([REMOVE], "这个团队有哪些用户", []),
    ],
)
def test_a_read_request_never_ranks_a_destructive_tool_first(entries, text, expected):
    index = ToolIndex(None)
    index.sync(entries)
    assert [candidate.tool_id for candidate in index.route_text(text).candidates] == expected
