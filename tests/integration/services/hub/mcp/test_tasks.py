"""Jobs, plans and approvals as MCP tasks, through the official Python client."""

import asyncio
import json
from decimal import Decimal
from pathlib import Path

import mcp
import pytest

from support.mcp_client import (
    TASKS,
    connect_bridge,
    connect_client,
    request_task,
    start_task,
    wait_for_task,
)
from support.node import run_node_script
from support.platform import create_unique_name


def build_export(service):
    return {"tool": f"{service.name}.export", "params": {"name": create_unique_name("export")}}


def release_export(service, call):
    (service.directory / call["params"]["name"]).touch()


@pytest.mark.parametrize("connect", [connect_client, connect_bridge])
async def test_a_job_is_a_task_with_progress_and_a_result(platform, service, connect):
    call = build_export(service)
    async with connect(platform, service.agent_key, extensions=[TASKS]) as client:
        task_id = await start_task(client, "call_tool", call)
        working = await wait_for_task(client, task_id, lambda task: "reach/progress" in task["_meta"])
        assert (working["status"], working["statusMessage"]) == ("working", "1 of 2: Halfway")
        assert "result" not in working
        release_export(service, call)
        result = (await wait_for_task(client, task_id))["result"]
    payload = json.loads(result["content"][0]["text"], parse_float=Decimal)["payload"]
    assert payload == {"total": Decimal("0.12345678901234567890123"), "missing": None}
    assert result["structuredContent"]["payload"] == {"total": 0.12345678901234567890123, "missing": None}
    assert result["isError"] is False


async def test_a_plan_is_a_task_that_can_be_canceled(platform, service):
    async with connect_client(platform, service.agent_key, extensions=[TASKS]) as client:
        task_id = await start_task(client, "run_plan", {"steps": [{"id": "first", **build_export(service)}]})
        assert (await request_task(client, "get", task_id))["statusMessage"] == "0 of 1"
        await request_task(client, "cancel", task_id)
        assert (await wait_for_task(client, task_id))["status"] == "cancelled"


async def test_only_an_approver_completes_a_task_that_awaits_approval(platform, service):
    vessel = create_unique_name("wreck")
    call = {"tool": f"{service.name}.scuttle", "params": {"vessel": vessel}}
    async with connect_client(platform, service.agent_key, extensions=[TASKS]) as client:
        task_id, repeated_id = [await start_task(client, "call_tool", call) for _ in range(2)]
        await request_task(client, "update", task_id, inputResponses={"approve": {"action": "accept"}})
        task = await request_task(client, "get", task_id)
        assert (task["status"], task["statusMessage"]) == ("working", "Awaiting an approver.")
        await asyncio.to_thread(platform.call_api, "POST", "/v1/approvals", {"id": task_id, "approved": True})
        for completed_id in (task_id, repeated_id):
            assert (await wait_for_task(client, completed_id))["result"]["structuredContent"]["status"] == "ok"
    assert service.count_writes(vessel) == 1


async def test_a_task_is_hidden_from_other_agents_and_users(platform, service):
    call, other_key = build_export(service), platform.create_agent(f"resource:{service.name}")[1]
    async with (
        connect_client(platform, service.agent_key, user="ann", extensions=[TASKS]) as ann,
        connect_client(platform, service.agent_key, user="bob", extensions=[TASKS]) as bob,
        connect_client(platform, other_key, user="ann", extensions=[TASKS]) as other_agent,
    ):
        task_id = await start_task(ann, "call_tool", call)
        for client in (bob, other_agent):
            for action in ("get", "cancel"):
                with pytest.raises(mcp.MCPError, match="You have no task") as raised:
                    await request_task(client, action, task_id)
                assert raised.value.code == -32602
        release_export(service, call)
        assert (await wait_for_task(ann, task_id))["status"] == "completed"


@pytest.mark.parametrize(("connect", "mode"), [(connect_client, "auto"), (connect_bridge, "legacy")])
async def test_a_client_without_tasks_gets_progress_notifications(platform, service, connect, mode):
    call, reports = build_export(service), []

    async def record_progress(*report):
        reports.append(report)
        release_export(service, call)

    async with connect(platform, service.agent_key, mode=mode) as client:
        result = await client.call_tool("call_tool", call, progress_callback=record_progress)
    assert reports == [(1, 2, "Halfway")]
    assert result.structured_content["status"] == "ok"


def test_the_official_typescript_client_confirms_a_write_and_follows_a_task(platform, service, tmp_path):
    vessel, call = create_unique_name("vessel"), build_export(service)
    arguments = [platform.url + "/mcp", service.name, vessel, service.directory / call["params"]["name"]]
    script, package = Path(__file__).with_name("client.mjs"), "@modelcontextprotocol/client@2.6.0"
    output = json.loads(run_node_script(script, package, tmp_path, *arguments, REACH_KEY=service.agent_key))
    assert output["tools"] == ["search_tools", "call_tool", "run_plan", "get_call", "cancel_call"]
    assert (output["greeting"], output["confirmed"]["status"]) == ("Hello, Ann!", "ok")
    assert service.count_writes(vessel) == 1
    assert (output["task"]["status"], output["task"]["result"]["structuredContent"]["status"]) == ("completed", "ok")
