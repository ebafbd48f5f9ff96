"""What an import infers from an operation's responses: paging, errors inside a 200, files and dangers."""

import base64

import pytest
from aiohttp import web

from reach_connector import OutcomeUnknown, ToolError, load_service
from support.api_descriptions import INTEGER, STRING, build_api, build_object, build_operation, build_parameter
from support.connector_manifests import build_context

INTEGER_ARRAY, BOOLEAN = {"type": "array", "items": INTEGER}, {"type": "boolean"}
ITEMS = list(range(65))


async def read_all_pages(shop):
    payloads, position = [], {}
    async with load_service(shop.file) as service:
        while (outcome := await service.call("shop.t", {}, build_context(**position))).partial:
            payloads.append(outcome.payload)
            position = {"position": outcome.cursor}
    return [*payloads, outcome.payload]


def build_page(request, build_fields):
    query = request.query
    start = int(query.get("offset") or query.get("cursor") or 0) + 20 * (int(query.get("page", 1)) - 1)
    return {"results": ITEMS[start : start + 20], **build_fields(start + 20 if start + 20 < len(ITEMS) else None)}


@pytest.mark.parametrize(
    ("parameter", "schemas", "build_fields"),
    [
        (
            build_parameter("q", "query"),
            {"next": {**STRING, "format": "uri"}},
            lambda end: {"next": end and f"/?offset={end}"},
        ),
        (
            build_parameter("page", "query", INTEGER),
            {"next": STRING},
            lambda end: {"next": end and f"/?page={end // 20 + 1}"},
        ),
        (
            build_parameter("cursor", "query"),
            {"meta": build_object(next_cursor=STRING)},
            lambda end: {"meta": {"next_cursor": end and str(end)}},
        ),
        (build_parameter("offset", "query", INTEGER), {"total": INTEGER}, lambda _: {"total": 65}),
        (build_parameter("page", "query", INTEGER), {"has_more": BOOLEAN}, lambda end: {"has_more": bool(end)}),
        (build_parameter("page", "query", {**INTEGER, "default": 1}), {}, lambda _: {}),
        (build_parameter("offset", "query", INTEGER), None, lambda _: {}),
    ],
)
async def test_an_imported_list_gives_one_page_and_can_be_continued(
    import_service, http_server, parameter, schemas, build_fields
):
    reply = None if schemas is None else build_object(results=INTEGER_ARRAY, **schemas)
    shop = import_service(
        build_api({"/": {"get": build_operation(parameters=[parameter], reply=reply)}}), http_server.address
    )
    http_server.respond = lambda request: build_page(request, build_fields)
    assert [payload["results"] for payload in await read_all_pages(shop)] == [
        ITEMS[:20],
        ITEMS[20:40],
        ITEMS[40:60],
        ITEMS[60:],
    ]


async def test_an_undeclared_link_header_makes_an_imported_list_partial(import_service, http_server):
    shop = import_service(build_api({"/": {"get": build_operation(reply=INTEGER_ARRAY)}}), http_server.address)
    http_server.respond = lambda r: (
        ITEMS[20:] if r.query else web.json_response(ITEMS[:20], headers={"Link": '</?p=2>; rel="next"'})
    )
    assert await read_all_pages(shop) == [ITEMS[:20], ITEMS[20:]]


@pytest.mark.parametrize(
    ("reply", "accepted", "refused", "ambiguous"),
    [
        (
            build_object(ok=BOOLEAN, error=STRING, id=INTEGER),
            {"ok": True, "id": 1},
            {"ok": False, "error": "room_not_found"},
            {"ok": False, "error": "internal_error"},
        ),
        (
            {"oneOf": [build_object(ok={"const": True}, id=INTEGER), build_object(ok={"const": False}, error=STRING)]},
            {"ok": True, "id": 1},
            {"ok": False, "error": "room_not_found"},
            None,
        ),
        (
            build_object(success=BOOLEAN, message=STRING),
            {"success": True},
            {"success": False, "message": "room_not_found"},
            None,
        ),
        (
            build_object(errcode=INTEGER, errmsg=STRING),
            {"errcode": 0},
            {"errcode": 40003, "errmsg": "room_not_found"},
            {"errcode": -1},
        ),
        (
            build_object(code={**INTEGER, "description": "0 表示成功"}, msg=STRING, data=INTEGER),
            {"code": 0, "data": 1},
            {"code": 41, "msg": "room_not_found"},
            {"code": 500, "msg": "busy"},
        ),
        (
            build_object(status={**STRING, "enum": ["success", "error"]}, message=STRING),
            {"status": "success"},
            {"status": "error", "message": "room_not_found"},
            None,
        ),
        (
            {"oneOf": [build_object(id=INTEGER), build_object("error", error=STRING)]},
            {"id": 1},
            {"error": "room_not_found"},
            None,
        ),
    ],
)
async def test_a_declared_error_inside_a_200_fails_with_its_reason(
    import_service, http_server, reply, accepted, refused, ambiguous
):
    shop = import_service(
        build_api({"/": {"post": build_operation(reply=reply)}}, version="3.1.0"), http_server.address
    )
    http_server.respond = lambda _: accepted
    assert await shop.call_tool("t", {}) == accepted
    http_server.respond = lambda _: refused
    with pytest.raises(ToolError, match="room_not_found"):
        await shop.call_tool("t", {})
    for response in (web.json_response(refused, status=500), *[ambiguous] * bool(ambiguous)):
        http_server.respond = lambda _, response=response: response
        with pytest.raises(OutcomeUnknown):
            await shop.call_tool("t", {})
    http_server.respond = lambda _: web.Response(status=204)
    assert await shop.call_tool("t", {}) is None


async def test_an_error_shape_in_the_default_response_counts(import_service, http_server):
    operation = build_operation(reply=build_object(ok=BOOLEAN))
    operation["responses"]["default"] = {
        "content": {"application/json": {"schema": build_object(ok=BOOLEAN, error=STRING)}}
    }
    http_server.respond = lambda _: {"ok": False, "error": "room_not_found"}
    with pytest.raises(ToolError, match="room_not_found"):
        await import_service(build_api({"/": {"get": operation}}), http_server.address).call_tool("t", {})


@pytest.mark.parametrize(
    ("method", "schema", "record"),
    [
        (
            "get",
            build_object(id=INTEGER, success=BOOLEAN, error=STRING),
            {"id": 1, "success": False, "error": "tests failed"},
        ),
        ("post", build_object(status={**STRING, "enum": ["paid", "failed"]}, message=STRING), {"status": "failed"}),
        ("post", build_object(code=INTEGER, message=STRING), {"code": 200, "message": "done"}),
    ],
)
async def test_a_records_own_status_is_data(import_service, http_server, method, schema, record):
    http_server.respond = lambda _: record
    assert (
        await import_service(build_api({"/": {method: build_operation(reply=schema)}}), http_server.address).call_tool(
            "t", {}
        )
        == record
    )


async def test_a_declared_download_keeps_the_bytes_of_a_json_file(import_service, http_server):
    content = b'{ "a": 1.10 }'
    responses = {"200": {"content": {"application/octet-stream": {"schema": {**STRING, "format": "binary"}}}}}
    http_server.respond = lambda _: web.Response(body=content, content_type="application/json")
    payload = await import_service(
        build_api({"/": {"get": build_operation(responses=responses)}}), http_server.address
    ).call_tool("t", {})
    assert payload == {"content_type": "application/json", "base64": base64.b64encode(content).decode()}
