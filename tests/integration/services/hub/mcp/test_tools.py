"""Tool definitions, arguments, content blocks and protocol errors."""

import base64
import json

import httpx2
import mcp
import pytest

from support.mcp_client import connect_bridge, connect_client
from support.platform import create_unique_name


async def test_tools_have_hints_and_output_schemas(platform):
    async with connect_client(
        platform, platform.create_agent("resource:stock", "tool:stock.reserve")[1], "/mcp/direct"
    ) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
    query, reserve = tools["inventory__stock__query"], tools["stock__reserve"]
    assert (query.annotations.destructive_hint, query.annotations.idempotent_hint) == (False, True)
    assert (reserve.annotations.read_only_hint, tools["_cancel_call"].annotations.destructive_hint) == (False, True)
    assert "integer" in query.output_schema["properties"]["payload"]["anyOf"][0]["properties"]["available"]["type"]


@pytest.mark.parametrize("is_direct", [False, True])
async def test_a_cursor_fetches_every_page(platform, service, is_direct):
    quays, cursor, page_count = [], None, 0
    async with connect_client(platform, service.agent_key, "/mcp/direct" if is_direct else "/mcp") as client:
        while cursor or not page_count:
            meta_call = ("call_tool", {"tool": f"{service.name}.list_quays", "cursor": cursor})
            call = (f"{service.name}__list_quays", {"_cursor": cursor}) if is_direct else meta_call
            page = (await client.call_tool(*call)).structured_content
            quays, cursor, page_count = quays + page["payload"], page.get("cursor"), page_count + 1
    assert page_count > 1 and quays == [f"quay number {index}" for index in range(30)]


async def test_arguments_sent_as_json_text_are_parsed(platform, service):
    call = {"tool": "greet", "params": '{"name": "Ann"}'}
    async with connect_client(platform, service.agent_key) as client:
        single = await client.call_tool("call_tool", call)
        plan = await client.call_tool("run_plan", {"steps": json.dumps([{"id": "a", **call}])})
        malformed = await client.call_tool("call_tool", call | {"params": "{name"})
    assert single.structured_content["payload"] == plan.structured_content["payload"]["a"] == "Hello, Ann!"
    assert malformed.is_error and "not JSON" in malformed.structured_content["error"]["message"]


@pytest.mark.parametrize("path", ["/mcp", "/mcp/direct"])
async def test_an_unknown_tool_is_a_protocol_error(platform, service, path):
    async with connect_client(platform, service.agent_key, path) as client:
        for name in (create_unique_name("missing"), "x" * 300):
            with pytest.raises(mcp.MCPError, match="Unknown tool") as raised:
                await client.call_tool(name, {})
            assert raised.value.code == -32602


def test_a_foreign_origin_is_forbidden(platform, service):
    def send_ping(origin):
        headers = {"Authorization": f"Bearer {service.agent_key}", "Origin": origin}
        message = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
        return httpx2.post(f"{platform.url}/mcp", json=message, headers=headers, trust_env=False).status_code

    assert [send_ping(origin) for origin in (platform.url, "https://example.com", "null")] == [200, 403, 403]


@pytest.mark.parametrize(
    ("connect", "size", "is_stored", "content_type"),
    [(connect_client, 10, True, "application/pdf"), (connect_bridge, 1_000_000, False, "image/png")],
)
async def test_only_its_owner_reads_a_linked_file(platform, service, connect, size, is_stored, content_type):
    call = {"tool": f"{service.name}.download", "params": {"size": size, "is_stored": is_stored}}
    async with (
        connect(platform, service.agent_key) as owner,
        connect_client(platform, platform.create_agent()[1]) as other_agent,
    ):
        _, link = (await owner.call_tool("call_tool", call)).content
        [file] = (await owner.read_resource(link.uri)).contents
        with pytest.raises(mcp.MCPError, match="no such resource"):
            await other_agent.read_resource(link.uri)
    assert (file.mime_type, base64.b64decode(file.blob)) == (content_type, b"\xff" * size)
