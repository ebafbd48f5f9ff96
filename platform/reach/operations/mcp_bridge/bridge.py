"""An MCP server on standard input and output that forwards each request to the hub."""

import asyncio
import secrets
import sys
from typing import Any

import anyio
import httpx2
from mcp import types

from reach.operations.hub_requests import request_hub
from reach.operations.mcp_bridge.hub_connection import HubConnection, Message, build_error_response
from reach.protocol import json_codec
from reach.protocol.errors import Unauthenticated
from reach.runtime.settings import ConnectionSettings

HUB_TIMEOUT_S = 55.0
MAX_ELICITATION_ROUNDS = 5
STATELESS_VERSION = "2026-07-28"


def write_message(message: Message) -> None:
    sys.stdout.buffer.write(json_codec.encode(message) + b"\n")
    sys.stdout.buffer.flush()


class Bridge:
    """Forwards messages unchanged, except that it presents the hub's questions to a host of an earlier revision."""

    def __init__(self, hub: HubConnection, task_group: asyncio.TaskGroup) -> None:
        self._hub = hub
        self._task_group = task_group
        self._requests: dict[str | int, asyncio.Task[None]] = {}
        self._questions: dict[str | int, asyncio.Future[Message]] = {}
        # Only a host that sends `initialize` has these.
        self._protocol_version: str | None = None
        self._elicitation_capability: Any = None

    def handle_line(self, line: bytes) -> None:
        try:
            message = json_codec.decode(line)
        except ValueError as error:
            write_message(build_error_response(None, types.PARSE_ERROR, f"The message is not JSON: {error}"))
            return
        match message:
            case {"method": str(), "id": str() | int() as request_id}:
                self._requests[request_id] = self._task_group.create_task(self._serve_request(message))
            case {"method": "notifications/cancelled", "params": {"requestId": str() | int() as request_id}}:
                if request := self._requests.pop(request_id, None):
                    request.cancel()
            case {"method": str()} if "id" not in message:
                pass  # The hub is stateless, so no other notification concerns it.
            case {"id": str() | int() as question_id} if "method" not in message:
                if (question := self._questions.pop(question_id, None)) and not question.done():
                    question.set_result(message)
            case _:
                write_message(build_error_response(None, types.INVALID_REQUEST, "The message is not JSON-RPC."))

    def cancel_requests(self) -> None:
        for request in self._requests.values():
            request.cancel()

    async def _serve_request(self, request: Message) -> None:
        try:
            write_message(await self._fetch_response(request))
        finally:
            self._requests.pop(request["id"], None)

    async def _fetch_response(self, request: Message) -> Message:
        match request:
            case {"method": "tools/call", "params": dict()} if self._elicitation_capability is not None:
                return await self._call_tool(request)
        response = await self._hub.send_request(request, self._protocol_version)
        if request["method"] == "initialize" and "result" in response:
            self._protocol_version = response["result"]["protocolVersion"]
            self._elicitation_capability = request["params"]["capabilities"].get("elicitation")
        return response

    async def _call_tool(self, request: Message) -> Message:
        """Send `request` in the stateless revision, and relay each question as an `elicitation/create` request."""
        meta = request["params"].get("_meta")
        meta = (meta if isinstance(meta, dict) else {}) | {
            types.PROTOCOL_VERSION_META_KEY: STATELESS_VERSION,
            types.CLIENT_CAPABILITIES_META_KEY: {"elicitation": self._elicitation_capability},
        }
        answers: Message = {}
        for _ in range(MAX_ELICITATION_ROUNDS):
            params = request["params"] | answers | {"_meta": meta}
            response = await self._hub.send_request(request | {"params": params}, None)
            result = response.get("result", {})
            if result.pop("resultType", None) != "input_required":
                return response
            responses = {key: await self._ask_user(question) for key, question in result["inputRequests"].items()}
            answers = {"inputResponses": responses, "requestState": result["requestState"]}
        message = f"The call still needs the user's input after {MAX_ELICITATION_ROUNDS} rounds. Nothing ran."
        return build_error_response(request["id"], types.INTERNAL_ERROR, message)

    async def _ask_user(self, question: Message) -> Any:
        question_id, params = f"reach-{secrets.token_hex(8)}", question["params"]
        if params.get("mode") == "url":
            params["elicitationId"] = question_id
        answer = self._questions[question_id] = asyncio.get_running_loop().create_future()
        write_message({"jsonrpc": "2.0", "id": question_id, "method": question["method"], "params": params})
        try:
            return (await answer).get("result", {"action": "cancel"})
        finally:
            self._questions.pop(question_id, None)


async def run_bridge(user: str | None, session: str | None, *, direct: bool) -> None:
    """Serve until standard input closes, making every call for `user` in `session`.

    With `direct`, forward to `/mcp/direct`. Raises Unauthenticated unless REACH_KEY is a valid agent's key.
    """
    settings = ConnectionSettings.load()
    key = settings.key.get_secret_value() if settings.key else ""
    if not key.startswith("reach.agent."):
        raise Unauthenticated("Set REACH_KEY to an agent's key; `reach agent add` prints one.")
    # Fail here on a wrong key or address, so that the host's log gets a readable message.
    request_hub("GET", "/v1/whoami", prefer=("agent",))
    url = settings.url.rstrip("/") + ("/mcp/direct" if direct else "/mcp")
    values = {"Authorization": f"Bearer {key}", "Reach-User": user, "Reach-Session": session}
    headers = {name.encode(): value.strip().encode() for name, value in values.items() if value is not None}
    verify = settings.build_ssl_context()
    async with (
        httpx2.AsyncClient(headers=headers, timeout=HUB_TIMEOUT_S, trust_env=False, verify=verify) as http,
        asyncio.TaskGroup() as task_group,
    ):
        bridge = Bridge(HubConnection(http, url, write_message), task_group)
        async for line in anyio.wrap_file(sys.stdin.buffer):
            if line.strip():
                bridge.handle_line(line)
        bridge.cancel_requests()
