"""Sessions with an MCP server, and the content of its results."""

import asyncio
import re

import psutil
import pytest
from aiohttp import web
from structlog.testing import capture_logs

from reach.protocol.errors import InvalidInput
from reach_connector import Identity, NotSent, OutcomeUnknown, ToolError
from support.backends import echo, servers
from support.backends.session_server import McpSessionServer
from support.connector_manifests import build_context, build_manifest_service, call_once

ADD = {"type": "mcp", "tool": "add", "parameters": ["item"]}
RAW = {"type": "mcp", "tool": "raw", "parameters": ["result"], "effect": "read"}
IMAGE = {"type": "image", "data": "aGk=", "mimeType": "image/png"}


@pytest.fixture
async def server():
    server = McpSessionServer()
    async with servers.serve_handler(server.handle_request) as server.address:
        yield server


async def wait_until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.02)


async def add_item(service, item, **caller):
    return await service.call("t", {"item": item}, build_context(**caller))


def build_text(text):
    return {"type": "text", "text": text}


async def test_each_agent_user_and_session_has_its_own_state(server, tmp_path):
    ann = {"agent": "shop", "user": {"id": "ann"}, "session": "1"}
    async with build_manifest_service(tmp_path, server.address, ADD) as service:
        await add_item(service, "ring", **ann)
        verified_users = [{"identity": Identity("issuer", subject)} for subject in ("u1", "u2")]
        for change in ({"agent": "other"}, {"user": {"id": "bob"}}, {"session": "2"}, *verified_users):
            assert (await add_item(service, "tea", **ann | change)).payload == {"basket": ["tea"]}
        assert (await add_item(service, "box", **ann)).payload == {"basket": ["ring", "box"]}
    assert server.baskets == {}


async def test_each_caller_has_its_own_process(tmp_path):
    async with servers.serve_mcp_stdio() as backend:
        tool = {**backend.keys, "tool": "add_to_basket", "parameters": ["item"]}
        async with build_manifest_service(tmp_path, None, tool) as service:
            payloads = [(await add_item(service, agent, agent=agent)).payload for agent in "aba"]
    assert [payload["basket"] for payload in payloads] == [["a"], ["b"], ["a", "a"]]
    assert not any(psutil.pid_exists(payload["pid"]) for payload in payloads)


async def test_stateless_shares_one_session(server, tmp_path):
    async with build_manifest_service(tmp_path, server.address, ADD, stateless=True) as service:
        await asyncio.gather(*(add_item(service, "tea", agent=agent) for agent in "abc"))
        assert len(server.baskets) == 1


async def test_sessions_are_bounded_and_eviction_warns_the_caller(server, tmp_path):
    async with build_manifest_service(tmp_path, server.address, ADD, max_sessions=2) as service:
        outcomes = await asyncio.gather(*(add_item(service, agent, agent=agent) for agent in "abcde"))
        assert [(outcome.payload["basket"], outcome.warnings) for outcome in outcomes] == [([a], None) for a in "abcde"]
        await wait_until(lambda: len(server.baskets) == 2)
        await add_item(service, "f", agent="f")
        await add_item(service, "g", agent="g")
        outcome = await add_item(service, "again", agent="a")
        assert (outcome.payload["basket"], "state that it held is gone" in outcome.warnings[0]) == (["again"], True)


async def test_a_call_that_finds_every_session_busy_is_not_sent(server, tmp_path):
    release, is_busy = asyncio.Event(), asyncio.Event()

    async def block_tool_calls(request):
        if b"tools/call" in await request.read():
            is_busy.set()
            await release.wait()
        return await server.handle_request(request)

    async with (
        servers.serve_handler(block_tool_calls) as address,
        build_manifest_service(tmp_path, address, ADD, max_sessions=1) as service,
    ):
        first_call = asyncio.create_task(add_item(service, "a", agent="a"))
        await is_busy.wait()
        with pytest.raises(NotSent, match="max_sessions"):
            await add_item(service, "b", agent="b", timeout_s=0.1)
        release.set()
        assert (await first_call).payload == {"basket": ["a"]}


async def test_an_idle_session_is_closed(server, tmp_path):
    async with build_manifest_service(tmp_path, server.address, ADD, session_idle_timeout_s=0.05) as service:
        assert (await add_item(service, "tea")).status == "ok"
        await wait_until(lambda: not server.baskets)


async def test_a_restarted_server_that_answers_400_gets_a_new_session(server, tmp_path):
    async with build_manifest_service(tmp_path, server.address, ADD) as service:
        await add_item(service, "before")
        server.baskets.clear()
        outcome = await add_item(service, "after")
        assert (outcome.payload, len(outcome.warnings)) == ({"basket": ["after"]}, 1)
        assert (await add_item(service, "next")).warnings is None


async def test_a_large_reply_arrives_over_sse(server, tmp_path):
    result = {"content": [build_text("x" * 1_100_000)]}
    assert (
        len((await call_once(build_manifest_service(tmp_path, server.address, RAW), {"result": result})).payload)
        == 1_100_000
    )


async def test_progress_is_reported(tmp_path):
    async with servers.serve_mcp_http() as backend:
        tool = {**backend.keys, "tool": "export", "parameters": ["size"], "job": True}
        async with build_manifest_service(tmp_path, backend.address, tool) as service:
            outcome = await service.call("t", {"size": 3}, ctx := build_context(timeout_s=None))
    assert ctx.last_progress is not None
    assert (outcome.payload, ctx.last_progress.total, ctx.last_progress.message) == ({"result": "xxx"}, 4, "exporting")


async def test_an_address_may_have_a_query_but_no_credential(server, tmp_path):
    await call_once(
        build_manifest_service(tmp_path, f"{server.address}/mcp?project=a&read_only=", ADD), {"item": "tea"}
    )
    assert set(server.queries) == {"project=a&read_only="}
    with pytest.raises(InvalidInput, match="may not hold credentials"):
        build_manifest_service(tmp_path, f"{server.address}/mcp?api_key=1", ADD)
    with pytest.raises(InvalidInput, match=r"may not hold \?"):
        build_manifest_service(tmp_path, f"{server.address}?project=a", {"endpoint": "/orders"})


@pytest.mark.parametrize(
    ("result", "keys", "expected"),
    [
        (
            {"structuredContent": {"n": 1}, "content": [build_text('{"n": 1}'), build_text("Sold out"), IMAGE]},
            {},
            {"n": 1, "_content": [build_text("Sold out"), IMAGE]},
        ),
        ({"structuredContent": {"result": ["a", 2]}, "content": [*map(build_text, "a2")]}, {}, {"result": ["a", 2]}),
        ({"content": [build_text("A chart"), IMAGE]}, {}, [build_text("A chart"), IMAGE]),
        ({"content": [build_text('{"version": 1.10}')]}, {}, '{"version": 1.10}'),
        ({"content": [build_text('{"n": 1}')]}, {"reply": "json"}, {"n": 1}),
        ({"content": [build_text('{"n": 1, "cost": 2}')]}, {"returns": ["n"]}, {"n": 1}),
    ],
)
async def test_every_part_of_a_result_is_kept(server, tmp_path, result, keys, expected):
    assert (
        await call_once(build_manifest_service(tmp_path, server.address, RAW | keys), {"result": result})
    ).payload == expected


@pytest.mark.parametrize(
    "result",
    [{"content": [build_text('{"error": "no_stock"}')]}, {"content": [], "structuredContent": {"error": "no_stock"}}],
)
async def test_an_error_inside_a_result_leaves_a_write_unknown(server, tmp_path, result):
    with pytest.raises(OutcomeUnknown, match="no_stock"):
        await call_once(build_manifest_service(tmp_path, server.address, RAW | {"effect": "write"}), {"result": result})


async def test_an_error_with_only_structured_content_gives_its_reason(server, tmp_path):
    result = {"isError": True, "content": [], "structuredContent": {"errors": [{"field": "qty", "message": "Too low"}]}}
    with pytest.raises(ToolError, match="qty: Too low"):
        await call_once(build_manifest_service(tmp_path, server.address, RAW), {"result": result})


@pytest.mark.parametrize("serve", [echo.serve_mcp_http, echo.serve_mcp_stdio])
async def test_a_reply_that_is_not_utf_8_is_an_error(tmp_path, serve):
    async with serve() as backend:
        with pytest.raises((ToolError, OutcomeUnknown), match="utf-8"):
            await call_once(
                build_manifest_service(tmp_path, backend.address, backend.keys | {"tool": "gbk", "effect": "read"})
            )


@pytest.mark.parametrize("number", ["1E+400", "12345678901234567.89"])
@pytest.mark.parametrize(
    "template",
    [
        '"result": {"structuredContent": {}, "content": [{"type": "text", "text": "a", "_meta": {"fee": NUMBER}}]}',
        '"result": {"structuredContent": {}, "content": NUMBER}',
        '"result": {"structuredContent": {}, "content": [{"type": "text", "text": NUMBER}], "isError": true}',
        '"error": {"code": -32602, "message": "Too low", "data": {"structuredContent": NUMBER}}',
        '"error": {"code": NUMBER, "message": "structuredContent"}',
    ],
)
async def test_no_part_of_the_number_marker_reaches_a_caller(server, tmp_path, template, number):
    async def handle_request(request):
        if (message := await request.json() if request.can_read_body else {}).get("method") != "tools/call":
            return await server.handle_request(request)
        body = f'{{"jsonrpc": "2.0", "id": {message["id"]}, {template.replace("NUMBER", number)}}}'
        return web.Response(text=body, content_type="application/json")

    async with servers.serve_handler(handle_request) as address:
        try:
            text = str((await call_once(build_manifest_service(tmp_path, address, RAW), {"result": 1})).payload)
        except (ToolError, OutcomeUnknown) as error:
            text = error.message
    assert not re.search("[0-9a-f]{8}", text.replace(number, ""))


async def test_an_mcp_process_is_restarted_and_sees_and_logs_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("REACH_KEY", "reach.connector.erp.1.2")
    async with servers.serve_mcp_stdio() as backend:
        tools = [backend.keys, {**backend.keys, "tool_id": "env", "tool": "environment"}]
        with capture_logs() as logs:
            async with build_manifest_service(tmp_path, None, *tools) as service:
                with pytest.raises(OutcomeUnknown):
                    await service.call("t", {"sku": "exit"}, build_context())
                names = (await service.call("env", {}, build_context())).payload["result"]
    assert ("LOGIN" in names, "REACH_KEY" in names, "ERP_TOKEN" in names) == (True, False, False)
    assert "signing in with ***" in [entry.get("line") for entry in logs]


async def test_stopped_mcp_server_raises_not_sent(tmp_path):
    async with servers.serve_mcp_http() as backend:
        service = build_manifest_service(tmp_path, backend.address, backend.keys)
        await service.open()
        await service.call("t", {"sku": "P"}, build_context())
    with pytest.raises(NotSent):
        await service.call("t", {"sku": "P"}, build_context())
    await service.close()
