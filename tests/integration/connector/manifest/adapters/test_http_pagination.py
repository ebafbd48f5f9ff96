"""Paginated lists: each way of signalling the last page, and continuing from a position."""

import pytest
from aiohttp import web
from multidict import CIMultiDict

from reach_connector import ToolError
from support.connector_manifests import TOKEN, build_context, build_manifest_service, call_once

ITEMS = list(range(5))


def get_page(request, size=2, first=1):
    start = (int(request.query.get("page", first)) - first) * size
    return ITEMS[start : start + size]


async def read_all_pages(http_server, tmp_path, tool, params=None):
    """Return the payload of each call, following positions until a result is not partial."""
    payloads, position = [], {}
    async with build_manifest_service(tmp_path, http_server.address, {"endpoint": "/x", **tool}) as service:
        while len(payloads) < 10:
            outcome = await service.call("t", params or {}, build_context(**position))
            payloads.append(outcome.payload)
            if not outcome.partial:
                break
            assert outcome.cursor, outcome.warnings
            position = {"position": outcome.cursor}
    return payloads


LAST_PAGE_HANDLERS = {
    "an empty page": lambda request: get_page(request),
    "404": lambda request: get_page(request) or web.json_response({"detail": "Invalid page."}, status=404),
    "416": lambda request: get_page(request) or web.Response(status=416),
    "204": lambda request: get_page(request) or web.Response(status=204),
    "400 after a short page": lambda request: get_page(request) or web.json_response({"code": "bad_page"}, status=400),
    "the last page again": lambda request: get_page(request) or ITEMS[4:],
}


@pytest.mark.parametrize("end_signal", LAST_PAGE_HANDLERS)
async def test_numbered_pagination_detects_the_last_page(http_server, tmp_path, end_signal):
    http_server.respond = LAST_PAGE_HANDLERS[end_signal]
    assert await read_all_pages(http_server, tmp_path, {"paging": {"style": "page"}}) == [ITEMS]
    assert await read_all_pages(http_server, tmp_path, {"paging": {"style": "page", "max_pages": 1}}) == [
        [0, 1],
        [2, 3],
        [4],
    ]


async def test_a_list_that_fills_max_pages_exactly_is_complete(http_server, tmp_path):
    http_server.respond = get_page
    assert await read_all_pages(http_server, tmp_path, {"paging": {"style": "page", "max_pages": 3}}) == [ITEMS]


@pytest.mark.parametrize(
    ("keys", "fields", "headers"),
    [
        ({"more": "more"}, lambda page: {"more": page < 3}, lambda _: {}),
        ({"total": "total"}, lambda _: {"total": 5}, lambda _: {}),
        ({"page_count": "pages"}, lambda _: {"pages": 3}, lambda _: {}),
        ({"next": "next"}, lambda page: {"next": "yes" if page < 3 else None}, lambda _: {}),
        ({"page_size": 2}, lambda _: {}, lambda _: {}),
        ({}, lambda _: {}, lambda _: {"X-Total-Count": "5"}),
        ({}, lambda _: {}, lambda page: {"Link": '<?page=1>; rel="first"' + ', <?n>; rel="next"' * (page < 3)}),
    ],
)
async def test_declared_last_page_avoids_an_extra_request(http_server, tmp_path, keys, fields, headers):
    def build_response(request):
        page = int(request.query["page"])
        return web.json_response({"rows": get_page(request), **fields(page)}, headers=headers(page))

    http_server.respond = build_response
    tool = {"paging": {"style": "page", "items": "rows", **keys}, "select": "rows"}
    assert await read_all_pages(http_server, tmp_path, tool) == [ITEMS]
    assert len(http_server.requests) == 3


@pytest.mark.parametrize(
    "last_fields", [{"next": None}, {"next": ""}, {}, {"next": 0}, {"next": "4"}, {"next": "9", "more": False}]
)
async def test_cursor_pagination_detects_the_last_page(http_server, tmp_path, last_fields):
    def build_response(request):
        start = int(request.query.get("cursor", 0))
        return {"rows": ITEMS[start : start + 2], **({"next": str(start + 2)} if start < 4 else last_fields)}

    http_server.respond = build_response
    tool = {"paging": {"style": "cursor", "items": "rows", "next": "next", "more": "more"}, "select": "rows"}
    assert await read_all_pages(http_server, tmp_path, tool) == [ITEMS]


async def test_an_empty_page_with_a_cursor_is_not_the_end(http_server, tmp_path):
    pages = {"": {"next": "a"}, "a": {"rows": [], "next": "b"}, "b": {"rows": [7]}}
    http_server.respond = lambda request: pages[request.query.get("cursor", "")]
    tool = {"paging": {"style": "cursor", "items": "rows", "next": "next"}, "select": "rows"}
    assert await read_all_pages(http_server, tmp_path, tool) == [[7]]


@pytest.mark.parametrize("first", [0, 1])
async def test_first_page_number_is_detected(http_server, tmp_path, first):
    http_server.respond = lambda request: get_page(request, first=first)
    assert await read_all_pages(http_server, tmp_path, {"paging": {"style": "page", "first": "auto"}}) == [ITEMS]


async def test_a_backend_that_pages_only_on_request_gives_no_duplicates(http_server, tmp_path):
    def build_response(request):
        is_paged = "page" in request.query
        return [{"InvoiceID": id, "is_detailed": is_paged} for id in (get_page(request) if is_paged else ITEMS)]

    http_server.respond = build_response
    [payload] = await read_all_pages(http_server, tmp_path, {"paging": {"style": "page", "first": "auto"}})
    assert [item["InvoiceID"] for item in payload] == ITEMS


async def test_a_page_that_the_agent_numbered_is_partial_if_the_reply_has_a_total(http_server, tmp_path):
    http_server.respond = lambda request: {"results": get_page(request), "total_pages": 3}
    assert await read_all_pages(http_server, tmp_path, {"parameters": ["page"], "select": "results"}, {"page": 2}) == [
        [2, 3],
        [4],
    ]


async def test_a_refused_page_after_a_full_one_leaves_the_list_partial(http_server, tmp_path):
    refusal = {"message": "Only the first 4 results are available."}
    http_server.respond = lambda r: get_page(r) if int(r.query["page"]) < 3 else web.json_response(refusal, status=422)
    outcome = await call_once(
        build_manifest_service(tmp_path, http_server.address, {"endpoint": "/x", "paging": {"style": "page"}})
    )
    assert (outcome.payload, outcome.partial, outcome.cursor) == ([0, 1, 2, 3], True, None)
    assert refusal["message"] in outcome.warnings[0]


async def test_missing_linked_page_is_an_error(http_server, tmp_path):
    http_server.respond = lambda r: (
        web.Response(status=404) if r.query else web.json_response([1], headers={"Link": "<?p=2>; rel=next"})
    )
    with pytest.raises(ToolError, match="page after the first"):
        await read_all_pages(http_server, tmp_path, {"paging": {"style": "link"}})


@pytest.mark.parametrize(
    "fields",
    [
        ['</x?at=a,b+c%2F>; rel="next last"'],
        ['</x?at=1>; rel=prev, </x?at=a,b+c%2F>; title="a, b; rel=prev"; REL=Next'],
        ['</x?at=1>; rel="prev"', '<?at=a,b+c%2F> ; rel = "next"; rel="last"'],
        ['</other>; rel="next"; anchor="#comments", </x?at=a,b+c%2F>; rel="next"'],
        ['<https://internal.invalid:8000/x?at=a,b+c%2F>; rel="next"'],
    ],
)
@pytest.mark.parametrize(("keys", "expected"), [({"paging": {"style": "link"}}, [[1, 2]]), ({}, [[1], [2]])])
async def test_a_link_header_is_followed_as_written(http_server, tmp_path, fields, keys, expected):
    headers = CIMultiDict(("Link", field) for field in fields)
    http_server.respond = lambda request: [2] if request.query else web.json_response([1], headers=headers)
    assert await read_all_pages(http_server, tmp_path, keys) == expected
    assert http_server.requests[1].raw_path == "/x?at=a,b+c%2F"


async def test_a_link_to_another_address_is_reported_and_not_followed(http_server, tmp_path):
    http_server.respond = lambda _: web.json_response(
        [1], headers={"Link": '<https://other.invalid/y?p=2>; rel="next"'}
    )
    outcome = await call_once(
        build_manifest_service(tmp_path, http_server.address, {"endpoint": "/x", "paging": {"style": "link"}})
    )
    assert (outcome.payload, outcome.partial, outcome.cursor, len(http_server.requests)) == ([1], True, None, 1)


async def test_a_position_holds_no_key_that_the_backend_echoes(http_server, tmp_path):
    http_server.respond = lambda r: (
        [2] if "p" in r.query else web.json_response([1], headers={"Link": f"<{r.raw_path}&p=2>; rel=next"})
    )
    tool = {"endpoint": "/x", "auth": {"type": "api_key", "key_env": "ERP_TOKEN", "in": "query", "name": "key"}}
    outcome = await call_once(build_manifest_service(tmp_path, http_server.address, tool))
    assert "planted" not in outcome.cursor
    assert await read_all_pages(http_server, tmp_path, tool) == [[1], [2]]
    assert http_server.requests[-1].query["key"] == TOKEN


@pytest.mark.parametrize(
    ("parameter", "first_fields", "expected_query"),
    [
        ("q", {"next": "/x?page=2"}, {"page": "2"}),
        ("q", {"@odata.nextLink": "/x?skip=1"}, {"skip": "1"}),
        ("offset", {"next_page": {"offset": "e1", "uri": "/x?offset=e1"}}, {"offset": "e1"}),
        ("cursor", {"response_metadata": {"next_cursor": "c2"}}, {"cursor": "c2"}),
        ("pageToken", {"nextPageToken": "t2"}, {"pageToken": "t2"}),
        ("continue", {"metadata": {"continue": "k2"}}, {"continue": "k2"}),
        ("starting_after", {"has_more": True}, {"starting_after": "a"}),
        ("offset", {"total": 2}, {"offset": "1"}),
    ],
)
async def test_pagination_is_inferred_for_a_tool_without_paging(
    http_server, tmp_path, parameter, first_fields, expected_query
):
    http_server.respond = lambda request: (
        {"data": [{"id": "b"}]} if request.query else {"data": [{"id": "a"}], **first_fields}
    )
    payloads = await read_all_pages(http_server, tmp_path, {"parameters": [parameter], "select": "data"})
    assert (payloads, dict(http_server.requests[1].query)) == ([[{"id": "a"}], [{"id": "b"}]], expected_query)


@pytest.mark.parametrize(
    ("reply", "keys", "is_partial"),
    [
        ({"data": [1], "has_more": True}, {}, True),
        ({"data": [1], "has_more": True}, {"paging": "none"}, None),
        ({"lines": [1], "total": 99}, {}, None),
        ({"items": [1], "total": 2}, {"parameters": ["limit"]}, True),
        ({"items": [1], "total": 2}, {"parameters": ["start", "count"]}, True),
        ({"items": [1], "totalResults": 2}, {}, True),
        ({"items": [1], "total": 1}, {"parameters": ["limit"]}, None),
        ({"tags": [1], "next": "/lessons/2"}, {}, None),
        ({"data": [1]}, {"parameters": ["page"]}, None),
    ],
)
async def test_only_a_paging_signal_makes_an_undeclared_list_partial(http_server, tmp_path, reply, keys, is_partial):
    http_server.respond = lambda _: reply
    outcome = await call_once(build_manifest_service(tmp_path, http_server.address, {"endpoint": "/x", **keys}))
    assert (outcome.payload, outcome.partial, outcome.cursor, len(http_server.requests)) == (reply, is_partial, None, 1)


async def test_a_query_key_without_a_value_has_no_equals_sign(http_server, tmp_path):
    http_server.respond = lambda request: {"data": [1], "next": None if "page" in request.query else "/x?acl&page=2&q="}
    await read_all_pages(http_server, tmp_path, {"endpoint": "/x?acl&q="})
    assert [request.raw_path for request in http_server.requests] == ["/x?acl&q=", "/x?acl&page=2&q="]
