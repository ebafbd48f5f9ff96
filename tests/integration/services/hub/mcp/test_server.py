import asyncio
import re

import pytest

from support.mcp_client import connect_client
from support.platform import create_unique_name, send_http_request

META_TOOLS = ["search_tools", "call_tool", "run_plan", "get_call", "cancel_call"]
STOCK = {"tool": "inventory.stock.query", "params": {"sku": "P-1007"}}


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_meta_tools_search_call_and_run_plans(platform, mode):
    async with connect_client(
        platform, platform.create_agent("resource:stock,prices;action:read")[1], mode=mode
    ) as client:
        assert [tool.name for tool in (await client.list_tools()).tools] == META_TOOLS
        search_result = (await client.call_tool("search_tools", {"query": "is it in stock"})).structured_content
        assert search_result["payload"]["tools"][0]["tool"] == STOCK["tool"]
        assert (await client.call_tool("call_tool", STOCK)).structured_content["payload"]["available"] == 0
        steps = [{"id": "a", **STOCK}, {"id": "b", "tool": "price.query", "params": {"sku": "${steps.a.sku}"}}]
        assert (await client.call_tool("run_plan", {"steps": steps})).structured_content["payload"]["b"][
            "sku"
        ] == "P-1007"
        for arguments, code in (({"tool": "order.get"}, "not_allowed"), ({"tol": "x"}, "invalid")):
            rejected = await client.call_tool("call_tool", arguments)
            assert (rejected.is_error, rejected.structured_content["error"]["code"]) == (True, code)


async def test_a_retry_joins_a_call_that_awaits_approval(platform):
    reserve = {"tool": "stock.reserve", "params": {"sku": "P-1018", "quantity": 1}}
    name, key = platform.create_agent("tool:stock.reserve")
    async with connect_client(platform, key) as client:
        first, retry = [(await client.call_tool("call_tool", reserve)).structured_content for _ in range(2)]
        assert (first["status"], retry["status"], first["id"] != retry["id"]) == ("awaiting_approval",) * 2 + (True,)
        [pending] = [entry for entry in platform.call_api("GET", "/v1/approvals") if entry["agent"] == name]
        await asyncio.to_thread(
            platform.call_api, "POST", "/v1/approvals", {"id": pending["reach_id"], "approved": True}
        )
        final_results = [
            (await client.call_tool("get_call", {"id": result["id"]})).structured_content for result in (first, retry)
        ]
        assert final_results[0]["payload"]["hold_id"] == final_results[1]["payload"]["hold_id"]
        third = (await client.call_tool("call_tool", {**reserve, "id": "third"})).structured_content
        canceled = (await client.call_tool("cancel_call", {"id": third["id"]})).structured_content
        assert (canceled["id"], canceled["status"]) == (third["id"], "canceled")


async def test_direct_mode_pages_through_the_permitted_tools_only(platform):
    service = create_unique_name("many")
    tools = [{"tool_id": f"{service}.zq{index}", "description": f"zq{index}", "endpoint": "/"} for index in range(205)]
    manifest = {"service_name": service, "version": "1.0.0", "base_url": "http://127.0.0.1:1", "tools": tools}
    platform.call_api("POST", "/connector/register", manifest, publish=True)
    try:
        async with connect_client(
            platform, platform.create_agent(f"resource:{service},stock")[1], "/mcp/direct"
        ) as client:
            first = await client.list_tools()
            second = await client.list_tools(cursor=first.next_cursor)
            names = [tool.name for tool in first.tools + second.tools]
            assert (len(set(names)), second.next_cursor) == (205 + 2 + 2, None)
            assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in names)
            called = await client.call_tool("inventory__stock__query", STOCK["params"])
            assert called.structured_content["payload"]["available"] == 0
            assert (await client.call_tool("order__get", {})).structured_content["status"] == "denied"
    finally:
        platform.call_api("POST", f"/v1/releases/{service}/retire")


def test_the_endpoint_accepts_only_an_agent_key(platform):
    statuses = [
        send_http_request("POST", platform.url + "/mcp", key, {})[0]
        for key in (None, "x", platform.env["REACH_ADMIN_KEY"])
    ]
    assert statuses == [401, 401, 403]
