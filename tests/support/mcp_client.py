"""Connect the MCP SDK's client to a platform's hub, directly or through `reach mcp`."""

import asyncio
import sys
from contextlib import asynccontextmanager
from typing import Any, Literal

import httpx2
import mcp
from mcp import types
from mcp.client.extension import ClientExtension, ResultClaim
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from pydantic import ConfigDict


@asynccontextmanager
async def connect_client(platform, key, path="/mcp", *, user=None, url=None, **options):
    headers = {"Authorization": f"Bearer {key}"} | ({"Reach-User": user} if user else {})
    async with (
        httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False) as http_client,
        mcp.Client(streamable_http_client((url or platform.url) + path, http_client=http_client), **options) as client,
    ):
        yield client


def connect_bridge(platform, key, **options):
    command = StdioServerParameters(
        command=sys.executable, args=["-m", "reach", "mcp"], env=platform.build_environment(key)
    )
    return mcp.Client(stdio_client(command, errlog=sys.__stderr__), **options)


class CreatedTask(types.Result):
    result_type: Literal["task"]
    task_id: str


class TaskParams(types.RequestParams):
    task_id: str
    input_responses: dict[str, Any] | None = None


class TaskReply(types.Result):
    model_config = ConfigDict(extra="allow")


class TasksExtension(ClientExtension):
    """The client's side of the Tasks extension, which the SDK does not include."""

    identifier = "io.modelcontextprotocol/tasks"

    def claims(self):
        async def resolve(task, _):
            return types.CallToolResult(content=[], structured_content={"id": task.task_id, "status": "task"})

        return [ResultClaim(result_type="task", model=CreatedTask, resolve=resolve)]


TASKS = TasksExtension()


async def start_task(client, name, arguments):
    """Call the tool `name`, and return the id of the task that it must create."""
    content = (await client.call_tool(name, arguments)).structured_content
    assert content["status"] == "task", content
    return content["id"]


async def request_task(client, action, task_id, **params):
    method = mcp.Method(f"tasks/{action}", TaskParams, TaskReply, name_param="taskId")
    return (await client.request(method, TaskParams(task_id=task_id, **params))).model_dump(by_alias=True)


async def wait_for_task(client, task_id, predicate=lambda task: task["status"] != "working"):
    async with asyncio.timeout(60):
        while not predicate(task := await request_task(client, "get", task_id)):
            await asyncio.sleep(0.02)
    return task
