import asyncio
import socket
from datetime import UTC, datetime
from email.utils import format_datetime
from urllib.parse import parse_qsl

import pytest
from aiohttp import web

from reach_connector import BackendTimeout, NotSent, OutcomeUnknown, Throttled, ToolError
from support.backends.servers import serve_handler
from support.connector_manifests import BEARER, build_context, build_manifest_service, call_once

POST = {"method": "POST", "endpoint": "/x"}


@pytest.fixture
def call_tool(http_server, tmp_path):
    return lambda tool, params=None, **fields: call_once(
        build_manifest_service(tmp_path, http_server.address + "/v1/", tool), params, **fields
    )


async def test_each_value_is_sent_in_its_location_under_its_wire_name(http_server, call_tool):
    parameters = [
        {"name": "pet_id", "in": "path", "as": "id"},
        {"name": "id"},
        {"name": "tags", "in": "query"},
        {"name": "sizes", "in": "query", "style": "comma"},
        {"name": "filter", "in": "query"},
        {"name": "dry", "in": "query", "default": False},
        {"name": "tenant", "in": "header", "as": "X-Tenant"},
        {"name": "shop", "in": "cookie"},
    ]
    tool = {"method": "patch", "endpoint": "/宠物/{id}?api=2", "parameters": parameters, "headers": {"X-Api": 3}}
    params = {"pet_id": "a/b c?", "id": 7, "tags": ["x&y=1", "+"], "sizes": [1, 2], "filter": {"age": 3}}
    await call_tool(tool, params | {"tenant": "acme", "shop": "a; admin=1"})
    [request] = http_server.requests
    assert (request.method, request.rel_url.raw_path) == ("PATCH", "/v1/%E5%AE%A0%E7%89%A9/a%2Fb%20c%3F")
    assert sorted(request.query.items()) == [
        *[("api", "2"), ("dry", "false"), ("filter[age]", "3"), ("sizes", "1,2"), ("tags", "+"), ("tags", "x&y=1")]
    ]
    assert (request.headers["X-Tenant"], request.headers["X-Api"], list(request.cookies)) == ("acme", "3", ["shop"])
    assert http_server.bodies == [b'{"id":7}']


async def test_bodies_are_arrays_forms_multipart_and_xml(http_server, call_tool):
    await call_tool({**POST, "parameters": [{"name": "users", "in": "whole_body"}]}, {"users": [{"a": 1}]})
    await call_tool({**POST, "body": "form"}, {"q": "a&b=c", "n": [1, 2], "no": None})
    await call_tool({**POST, "body": "xml", "xml_root": "order"}, {"note": "</note><x/>", "line": [1, 2]})
    await call_tool({**POST, "body": "multipart"}, {"note": "中\r\n--x"})
    await call_tool({"method": "POST", "endpoint": "/{id}/cancel", "parameters": ["id"]}, {"id": 1})
    assert http_server.bodies[0] == b'[{"a":1}]'
    assert parse_qsl(http_server.bodies[1].decode()) == [("q", "a&b=c"), ("n", "1"), ("n", "2")]
    assert http_server.bodies[2].endswith(
        b"<order><note>&lt;/note&gt;&lt;x/&gt;</note><line>1</line><line>2</line></order>"
    )
    assert http_server.requests[3].content_type == "multipart/form-data"
    assert 'name="note"\r\n\r\n中\r\n--x\r\n' in http_server.bodies[3].decode()
    assert http_server.bodies[4] == b""


@pytest.mark.parametrize("value", ["..", ".", "", "../admin", "a/../../b", "..\\admin", "%2e%2e/x", "..;x"])
async def test_path_traversal_in_a_value_is_rejected(http_server, call_tool, value):
    with pytest.raises(ToolError, match="part of the path"):
        await call_tool({"endpoint": "/orders/{id}", "parameters": ["id"]}, {"id": value})
    assert not http_server.requests


async def test_a_value_cannot_add_a_header_an_element_or_a_host(http_server, call_tool):
    with pytest.raises(ToolError, match="line breaks"):
        await call_tool({**POST, "parameters": [{"name": "h", "in": "header"}]}, {"h": "x\r\nX-Admin: 1"})
    with pytest.raises(ToolError, match="XML name"):
        await call_tool({**POST, "body": "xml"}, {"a": {"b><admin/><b": 1}})
    assert not http_server.requests
    await call_tool({"endpoint": "{id}", "parameters": ["id"]}, {"id": "//@other.invalid/"})
    assert http_server.requests[0].raw_path == "/v1/%2F%2F%40other.invalid%2F"


async def test_map_is_exactly_what_is_sent_and_skips_what_is_absent(http_server, call_tool):
    mapping = {"skuId": 'concat("A", params.sku)', "hue": "params.color", "by": {"user": "user"}, "v": 2}
    tool = {"method": "POST", "endpoint": "/{shop}", "parameters": ["sku", "color", "shop"], "map": mapping}
    await call_tool(tool, {"sku": 5, "shop": "s1"}, user="ann")
    assert (http_server.requests[0].path, http_server.bodies[0]) == (
        "/v1/s1",
        b'{"by":{"user":"ann"},"skuId":"A5","v":2}',
    )
    with pytest.raises(ToolError, match="skuu"):
        await call_tool({**tool, "map": {"a": "params.skuu"}}, {"sku": 5, "shop": "s1"})


async def test_map_can_call_user_defined_functions(http_server, tmp_path):
    (tmp_path / "helpers.py").write_text(
        "def pad(n): return f'{n:04}'\ndef whole(params): return {'n': params['n'] + 1}"
    )
    for mapping in ({"n": "pad(params.n)"}, "whole"):
        tool = {**POST, "parameters": ["n"], "map": mapping}
        await call_once(build_manifest_service(tmp_path, http_server.address, tool, functions="helpers.py"), {"n": 7})
    assert http_server.bodies == [b'{"n":"0007"}', b'{"n":8}']


async def test_the_snapshot_time_is_sent_only_inside_a_task(http_server, call_tool):
    tool = {"endpoint": "/x", "snapshot": "as_of", "as_of_param": "at"}
    await call_tool(tool, as_of=datetime(2027, 1, 2, tzinfo=UTC))
    await call_tool(tool)
    assert [dict(request.query) for request in http_server.requests] == [{"at": "2027-01-02T00:00:00Z"}, {}]


async def test_an_xml_reply_takes_its_types_from_returns(http_server, call_tool):
    xml = '<?xml version="1.0" encoding="ISO-8859-1"?><s:r xmlns:s="urn:s"><s:n unit="kg">42</s:n><code>007</code>'
    xml += '<ok>true</ok><line id="é"><q>1.5</q></line><cost>9</cost></s:r>'
    http_server.respond = lambda _: web.Response(body=xml.encode("latin-1"), content_type="application/xml")
    line = [{"name": "id", "from": "@id"}, {"name": "q", "type": "number"}]
    returns = [{"name": name, "type": kind} for name, kind in (("n", "integer"), ("code", "string"), ("ok", "boolean"))]
    outcome = await call_tool(
        {"endpoint": "/x", "returns": [*returns, {"name": "line", "type": "array", "fields": line}]}
    )
    assert outcome.payload == {"n": 42, "code": "007", "ok": True, "line": [{"id": "é", "q": 1.5}]}


@pytest.mark.parametrize(
    ("status", "headers", "error", "retry_after_s"),
    [
        (400, {}, ToolError, None),
        (429, {"Retry-After": "7"}, Throttled, 7),
        (429, {"Retry-After": format_datetime(datetime(2020, 1, 1, tzinfo=UTC), usegmt=True)}, Throttled, 0),
        (429, {}, Throttled, 1),
        (503, {"Retry-After": "2"}, OutcomeUnknown, None),
        (503, {}, OutcomeUnknown, None),
        (504, {}, BackendTimeout, None),
    ],
)
async def test_http_status_determines_the_error_class_of_a_write(
    http_server, call_tool, status, headers, error, retry_after_s
):
    http_server.respond = lambda _: web.json_response(
        {"error": {"message": "Because."}}, status=status, headers=headers
    )
    with pytest.raises(error, match=f"{status}: Because") as raised:
        await call_tool(POST)
    assert (type(raised.value), getattr(raised.value, "retry_after_s", None)) == (error, retry_after_s)


async def test_a_refusal_inside_a_200_is_a_failure(http_server, call_tool):
    tool = {**POST, "select": "data", "refusal": {"when": "reply.code != 0", "message": "reply.why"}}
    http_server.respond = lambda _: {"code": 0, "data": {"n": 1}}
    assert (await call_tool(tool)).payload == {"n": 1}
    http_server.respond = lambda _: {"code": 41, "why": "库存不足"}
    with pytest.raises(ToolError, match="库存不足"):
        await call_tool(tool)


@pytest.mark.parametrize("method", ["PUT", "DELETE", "POST", "GET"])
async def test_a_write_whose_reply_is_dropped_is_sent_once(http_server, tmp_path, method):
    tool = {"method": method, "endpoint": "/x", "effect": "write", "idempotency_header": "X-Request-Id"}
    async with build_manifest_service(tmp_path, http_server.address, tool) as service:
        await service.call("t", {}, build_context())
        http_server.respond = lambda request: request.transport.close() or {}
        with pytest.raises(OutcomeUnknown):
            await service.call("t", {}, ctx := build_context())
    assert [request.headers["X-Request-Id"] == ctx.reach_id for request in http_server.requests] == [False, True]


async def test_closed_keep_alive_connection_does_not_affect_a_write(tmp_path):
    async def respond_once(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}")
        await reader.read(1)
        writer.close()

    async with await asyncio.start_server(respond_once, "127.0.0.1") as server:
        address = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with build_manifest_service(tmp_path, address, POST, {"tool_id": "r", "endpoint": "/x"}) as service:
            assert [(await service.call(tool, {}, build_context())).status for tool in "rtrtt"] == ["ok"] * 5
        await asyncio.sleep(0.05)


async def test_failed_tls_handshake_raises_not_sent(http_server, tmp_path):
    with pytest.raises(NotSent):
        await call_once(build_manifest_service(tmp_path, http_server.address.replace("http", "https"), POST))


async def test_connect_timeout_expires_before_the_call_timeout(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_socket:
        service = build_manifest_service(tmp_path, f"https://127.0.0.1:{unresponsive_socket.getsockname()[1]}", POST)
        with pytest.raises(NotSent, match=r"within 0\.15 s"):
            await call_once(service, timeout_s=0.2)


async def test_an_unreadable_reply_fails_a_read_and_proves_a_write_only_by_its_status(http_server, call_tool):
    http_server.respond = lambda _: web.Response(text='{"cut": ', content_type="application/json", status=201)
    assert (await call_tool(POST)).warnings[0].startswith("schema drift: the reply is not JSON")
    http_server.respond = lambda _: web.Response(text='{"cut": ', content_type="application/json")
    assert (await call_tool({**POST, "success": "status == 200"})).status == "ok"
    with pytest.raises(OutcomeUnknown, match="not JSON"):
        await call_tool(POST)
    with pytest.raises(ToolError, match="not JSON"):
        await call_tool({"endpoint": "/x"})


async def test_only_same_origin_redirects_are_followed(http_server, call_tool):
    http_server.respond = lambda r: (
        {"n": 1} if r.path == "/new" else web.Response(status=308, headers={"Location": "/new"})
    )
    assert (await call_tool({**POST, "auth": BEARER}, {"a": 1})).payload == {"n": 1}
    assert http_server.bodies == [b'{"a":1}'] * 2
    other_server = type(http_server)()
    async with serve_handler(other_server.handle_request) as other_address:
        for status, tool, error in (
            (302, {"endpoint": "/x"}, ToolError),
            (308, POST, ToolError),
            (307, POST, OutcomeUnknown),
            (302, POST, OutcomeUnknown),
        ):
            http_server.respond = lambda _, status=status: web.Response(
                status=status, headers={"Location": other_address}
            )
            with pytest.raises(error):
                await call_tool({**tool, "auth": BEARER})
    assert not other_server.requests


def build_page_response(request):
    query = request.query
    start = int(query.get("offset") or query.get("cursor") or 0) + 2 * (int(query.get("page", 1)) - 1)
    more = start + 2 < 5
    body = {"data": {"rows": list(range(5))[start : start + 2]}, "next": str(start + 2) if more else None}
    return web.json_response(body, headers={"Link": f'</v1/x?offset={start + 2}>; rel="next"'} if more else {})


@pytest.mark.parametrize(
    "paging", [{"style": "cursor", "next": "next"}, *({"style": s} for s in ("page", "offset", "link"))]
)
async def test_pages_are_concatenated_and_truncation_is_reported(http_server, call_tool, paging):
    http_server.respond = build_page_response
    tool = {"endpoint": "/x", "select": "data.rows", "paging": {**paging, "items": "data.rows"}}
    complete_result = await call_tool(tool)
    assert (complete_result.payload, complete_result.partial) == ([0, 1, 2, 3, 4], None)
    tool["paging"]["max_pages"] = 2
    partial_result = await call_tool(tool)
    assert (partial_result.payload, partial_result.partial, "2 pages" in partial_result.warnings[0]) == (
        [0, 1, 2, 3],
        True,
        True,
    )


async def test_a_backend_that_ignores_paging_gives_no_duplicates(http_server, call_tool):
    http_server.respond = lambda _: [1, 2]
    with pytest.raises(ToolError, match="same page twice"):
        await call_tool({"endpoint": "/x", "paging": {"style": "page"}})


@pytest.mark.parametrize(
    "reconcile_settings",
    [{"endpoint": "/effects/{idempotency_key}"}, {"tool": "find", "params": {"key": "idempotency_key"}}],
)
async def test_reconcile_distinguishes_found_not_found_and_ambiguous(http_server, tmp_path, reconcile_settings):
    find = {"tool_id": "find", "endpoint": "/effects/{key}", "parameters": ["key"]}
    async with build_manifest_service(
        tmp_path, http_server.address, {**POST, "reconcile": reconcile_settings, "returns": ["id"]}, find
    ) as service:
        http_server.respond = lambda _: {"id": 5, "cost": 1}
        ctx = build_context()
        assert (await service.reconcile("t", {}, ctx)).payload == {"id": 5}
        assert (http_server.requests[0].method, http_server.requests[0].path) == ("GET", f"/effects/{ctx.reach_id}")
        http_server.respond = lambda _: web.Response(status=404)
        assert await service.reconcile("t", {}, ctx) is None
        for ambiguous_response in (
            web.Response(status=500),
            web.Response(status=403),
            web.Response(text="<html>Sign in"),
        ):
            http_server.respond = lambda _, ambiguous_response=ambiguous_response: ambiguous_response
            with pytest.raises((OutcomeUnknown, ToolError)):
                await service.reconcile("t", {}, ctx)
