"""The user and session of an MCP call, and the outcome that its model sees."""

import json
import sys
from contextlib import asynccontextmanager

import httpx2
import mcp
import pytest
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from reach_agent.toolbox import AsyncToolbox
from support.teams import create_connector_team


@pytest.fixture(scope="module")
def team(platform, tmp_path_factory):
    with create_connector_team(platform, tmp_path_factory.mktemp("mcp")) as team:
        write = {"method": "POST", "effect": "write"}
        tools = [
            team.build_tool("profile", map={"X-Run-As": "user"}, send={"X-Run-As": {"in": "header"}}),
            team.build_tool("cart", map={"cart": "session"}),
            team.build_tool("pay", parameters=[{"name": "amount", "type": "integer"}], **write),
            team.build_tool("update", parameters=["_id"], **write),
            team.build_tool("crash", **write),
            team.build_tool("refuse", **write),
        ]
        team.backend.respond = lambda request: {"crash": (500, {}), "refuse": (409, {})}.get(request.action)
        team.run_workers(team.register("1.0.0", *tools))
        yield team


@asynccontextmanager
async def connect_client(team, path="/mcp", **identity):
    headers = {f"Reach-{name}": value.encode() for name, value in identity.items()}
    headers["Authorization"] = f"Bearer {team.agent_key}".encode()
    async with (
        httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False) as http_client,
        mcp.Client(streamable_http_client(team.platform.url + path, http_client=http_client)) as client,
    ):
        yield client


async def call_tool(client, team, action, **arguments):
    return await client.call_tool("call_tool", {"tool": f"{team.name}.{action}", **arguments})


@pytest.mark.parametrize(("action", "name"), [("profile", "user"), ("cart", "session")])
async def test_a_model_can_neither_choose_nor_omit_an_identity(team, action, name):
    request_count = len(team.backend.get_requests(action))
    async with connect_client(team) as client:
        chosen, omitted = (
            await call_tool(client, team, action, **{name: "admin"}),
            await call_tool(client, team, action),
        )
        properties = [tool.input_schema["properties"] for tool in (await client.list_tools()).tools]
    assert len(team.backend.get_requests(action)) == request_count
    assert chosen.is_error and f"Reach-{name.title()}" in chosen.structured_content["error"]["message"]
    assert omitted.structured_content["error"]["code"] == f"{name}_required"
    assert not any(name in names for names in properties)


async def test_the_host_sets_the_user_and_the_session(team):
    async with connect_client(team, user="ann", session="会话-7") as client:
        await call_tool(client, team, "profile")
        await call_tool(client, team, "cart")
    assert [request.headers.get("X-Run-As") for request in team.backend.get_requests("profile")][-1:] == ["ann"]
    assert team.backend.get_requests("cart")[-1].query == {"cart": "会话-7"}


async def test_a_refused_user_header_names_its_cause(team):
    with pytest.RaisesGroup(pytest.RaisesExc(mcp.MCPError, match="and no id"), flatten_subgroups=True):
        async with connect_client(team, user='{"tenant": "acme", "access_token": "t"}') as client:
            await client.list_tools()


async def test_the_bridge_sets_the_user(team, tmp_path):
    arguments = ["-m", "reach", "mcp", "--direct", "--user", "bob"]
    bridge = StdioServerParameters(
        command=sys.executable, args=arguments, env=team.platform.build_environment(team.agent_key)
    )
    with (tmp_path / "log").open("w") as log:
        async with mcp.Client(stdio_client(bridge, errlog=log)) as client:
            await client.call_tool(f"{team.name}__profile", {})
    assert team.backend.get_requests("profile")[-1].headers["X-Run-As"] == "bob"


async def test_a_user_cannot_get_or_cancel_the_call_of_another(team):
    async with connect_client(team, user='{"id": "ann"}') as ann, connect_client(team, user='{"id": "bob"}') as bob:
        await call_tool(ann, team, "pay", id="order-1", params={"amount": 1})
        for name in ("get_call", "cancel_call"):
            assert (await bob.call_tool(name, {"id": "order-1"})).structured_content["error"]["code"] == "not_found"
        assert (await ann.call_tool("get_call", {"id": "order-1"})).structured_content["status"] == "ok"


async def test_an_outcome_that_must_not_be_repeated_is_not_an_error(team):
    steps = [{"id": "pay", "tool": f"{team.name}.pay"}, {"id": "refuse", "tool": f"{team.name}.refuse"}]
    async with connect_client(team) as client:
        unknown, flagged = await call_tool(client, team, "crash"), await client.call_tool("run_plan", {"steps": steps})
        failed, invalid = await call_tool(client, team, "refuse"), await call_tool(client, team, "pay", params={"a": 1})
    assert [result.is_error for result in (unknown, flagged, failed, invalid)] == [False, False, True, True]
    assert unknown.structured_content["status"] == "unknown"
    assert flagged.structured_content["saga"]["state"] == "needs_attention"
    assert all("Do not repeat" in result.structured_content["note"] for result in (unknown, flagged))
    assert invalid.structured_content["started"] is False


async def test_function_calling_tells_a_model_not_to_repeat_a_flagged_plan(team):
    steps = [{"id": "pay", "tool": f"{team.name}.pay"}, {"id": "refuse", "tool": f"{team.name}.refuse"}]
    plan = {
        "tool_id": f"{team.name}.checkout",
        "type": "plan",
        "description": "Pay.",
        "effect": "write",
        "steps": steps,
    }
    manifest = {"service_name": f"{team.name}_plans", "version": "1.0.0", "tools": [plan | {"group": team.name}]}
    team.platform.call_api("POST", "/connector/register", manifest, publish=True)
    try:
        async with team.platform.create_async_client(team.agent_key) as client:
            session = client.begin()
            toolbox = AsyncToolbox(session, "pay", await session.find(tool=plan["tool_id"]))
            block = (await toolbox.run({"id": "toolu_1", "name": f"{team.name}__checkout", "input": {}})).message
    finally:
        team.platform.call_api("POST", f"/v1/releases/{team.name}_plans/retire")
    assert not block["is_error"] and "Do not repeat" in json.loads(block["content"])["note"]


async def test_direct_mode_takes_an_id(team):
    def count_payments():
        return len(team.backend.get_requests("pay"))

    async with connect_client(team, "/mcp/direct") as client:
        schemas = {tool.name: tool.input_schema["properties"] for tool in (await client.list_tools()).tools}
        assert list(schemas[f"{team.name}__pay"]) == ["amount", "_id"]
        assert list(schemas[f"{team.name}__update"]) == ["_id", "__id"]
        payment_count = count_payments()
        for call_id in ("first", "first", "second"):
            result = await client.call_tool(f"{team.name}__pay", {"amount": 7, "_id": call_id})
            assert (result.structured_content["id"], result.structured_content["status"]) == (call_id, "ok")
        assert count_payments() == payment_count + 2
        updated = await client.call_tool(f"{team.name}__update", {"_id": "document-1", "__id": "third"})
        assert (updated.structured_content["id"], updated.structured_content["status"]) == ("third", "ok")


async def test_a_repeated_write_shows_its_join_and_never_joins_another_user(team):
    payment_count = len(team.backend.get_requests("pay"))
    async with connect_client(team, user="ann") as ann, connect_client(team, user="bob") as bob:
        results = [await call_tool(client, team, "pay", params={"amount": 99}) for client in (ann, ann, bob)]
    first, repeated, other = (result.structured_content for result in results)
    assert (repeated.get("joined"), other.get("joined")) == (first["id"], None)
    assert "_id" in repeated["warnings"][0]
    assert len(team.backend.get_requests("pay")) == payment_count + 2
