"""Handles `tools/call`: it sends one intent, and answers with a result, a task or a question for the user."""

import asyncio
import secrets
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from mcp import MCPError, types
from pydantic import ValidationError

from reach.domain.catalog.state import Catalog
from reach.protocol import json_codec, limits
from reach.protocol.errors import InvalidInput, NotFound, ReachError, describe_validation_error
from reach.protocol.result import Result, build_rejected_outcome
from reach.protocol.tool_export import export_name, import_arguments, parse_export_name
from reach.runtime.tracing import get_current_trace_context, is_tracing, read_trace_context
from reach.services.hub.intent_gateway import IntentGateway
from reach.services.hub.mcp import elicitation, meta_tools
from reach.services.hub.mcp.content import build_error_result, build_tool_result
from reach.services.hub.mcp.identity import McpCaller, is_call_visible
from reach.services.hub.mcp.request import McpContext, get_request
from reach.services.hub.mcp.tasks import TaskResult, TaskStore, supports_tasks
from reach.storage.database import Database
from reach.storage.grants import consent_links

RESULT_WAIT_S = 15.0  # Then the caller gets a non-final result, well within the 60 s timeout of MCP clients.
# A job or a plan that ends this soon after its admission is answered directly, which saves the client a poll.
TASK_DELAY_S = 0.25
CONSENT_WAIT_S, CONSENT_POLL_INTERVAL_S = 30.0, 0.5
DECLINED = build_rejected_outcome("canceled", "declined", "The user declined, so nothing ran. Do not ask again.")

CallResponse = types.CallToolResult | types.InputRequiredResult | TaskResult
SendIntent = Callable[..., Coroutine[Any, Any, Result]]


def _build_unknown_tool_error(name: str, advice: str) -> MCPError:
    return MCPError(types.INVALID_PARAMS, f"Unknown tool {name[:200]!r}; {advice}.")


async def _follow_call(context: McpContext, send_intent: SendIntent, *, may_become_task: bool) -> Result:
    """Return the result of `send_intent`, and report its progress meanwhile.

    With `may_become_task`, return TASK_DELAY_S after the first interim result, which the ledger publishes only once
    it has committed the call.
    """
    updates: asyncio.Queue[Result | None] = asyncio.Queue()
    sending = asyncio.create_task(send_intent(on_result=updates.put_nowait))
    sending.add_done_callback(lambda _: updates.put_nowait(None))
    latest, reported = None, -1.0
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                while update := await updates.get():
                    if may_become_task and latest is None:
                        timeout.reschedule(asyncio.get_running_loop().time() + TASK_DELAY_S)
                    latest = update
                    if (progress := update.progress) and progress.done > reported:  # MCP requires an increase.
                        reported = progress.done
                        await context.session.report_progress(progress.done, progress.total, progress.message)
        return latest if latest and not sending.done() else await sending
    finally:
        sending.cancel()


class ToolCallHandler:
    def __init__(self, gateway: IntentGateway, catalog: Catalog, database: Database, tasks: TaskStore) -> None:
        self._gateway = gateway
        self._catalog = catalog
        self._database = database
        self._tasks = tasks

    async def call_tool(self, context: McpContext, params: types.CallToolRequestParams) -> CallResponse:
        """Raises MCPError for an unknown tool. Any other error is a result, so that the model can correct it."""
        request = get_request(context)
        try:
            arguments = request.exchange.get_arguments(params.arguments or {})
            match tool_request := self._parse_arguments(params.name, arguments, request.is_direct):
                case meta_tools.GetCallArguments():
                    await self._require_visible_call(request.caller, tool_request.id)
                    result = await self._gateway.fetch_result(
                        request.caller.agent, tool_request.id, tool_request.wait_s
                    )
                    return build_tool_result(result)
                case meta_tools.CancelCallArguments():
                    await self._require_visible_call(request.caller, tool_request.id)
                    result = await self.prepare_intent(context, tool_request.build_intent())()
                    return build_tool_result(result, is_cancel=True)
                case _:
                    return await self._invoke(context, params, tool_request.build_intent())
        except ReachError as error:
            return build_error_result(error.to_reply())

    def expects_progress(self, body: bytes, is_direct: bool) -> bool:
        """Return True if the request `body` has a progress token, and may start a job or a plan."""
        if b'"progressToken"' not in body:
            return False
        try:
            message = json_codec.decode(body)
        except ValueError:
            return False  # The SDK reports it.
        match message:
            case {"params": {"name": str(name)}} if is_direct:
                tool_id = self._resolve_tool_id(name)
            case {"params": {"name": "call_tool", "arguments": {"tool": str(tool_id)}}} if tool_id:
                pass
            case {"params": {"name": "call_tool" | "run_plan"}}:
                return True
            case _:
                return False
        return any(version.spec.job or version.spec.plan for version in self._catalog.tool_versions.get(tool_id, ()))

    def prepare_intent(self, context: McpContext, fields: dict[str, Any], wait_s: float = RESULT_WAIT_S) -> SendIntent:
        """Return a function that sends `fields` as an intent of the request's caller, in the request's trace."""
        request = get_request(context)
        caller = request.caller
        intent = fields | {"user": caller.user, "session": caller.session}
        trace_context = get_current_trace_context() if is_tracing() else None
        trace_context = trace_context or read_trace_context(context.meta or {}) or read_trace_context(request.headers)
        return partial(self._gateway.send_intent, caller.agent, intent, wait_s, trace_context=trace_context)

    async def _require_visible_call(self, caller: McpCaller, call_id: str) -> None:
        if not await is_call_visible(self._database, caller, call_id):
            raise NotFound(f"No call {call_id!r} of this user is on record. One just sent takes a moment.")

    async def _wait_for_consent(self, url: str) -> None:
        """Wait until the link `url` has been used. A host answers when the user opens it, not when they finish."""
        with suppress(TimeoutError):
            async with asyncio.timeout(CONSENT_WAIT_S):
                while await consent_links.find_link(self._database, url.rpartition("/")[2]):
                    await asyncio.sleep(CONSENT_POLL_INTERVAL_S)

    async def _invoke(
        self, context: McpContext, params: types.CallToolRequestParams, intent: dict[str, Any]
    ) -> CallResponse:
        overrides: dict[str, Any] | None = {}
        if params.request_state is not None:
            question = elicitation.parse_question(params.request_state)
            response = (params.input_responses or {}).get(question.key)
            if not isinstance(response, types.ElicitResult):
                return question.build_result()
            overrides = elicitation.read_answer(question, response)
            if overrides and isinstance(question.request.params, types.ElicitRequestURLParams):
                await self._wait_for_consent(question.request.params.url)
        if overrides is None:
            return build_error_result(DECLINED.model_dump(exclude_none=True) | {"final": True})
        intent = intent | overrides
        request, capabilities = get_request(context), context.session.client_capabilities
        if supports_tasks(capabilities):
            result = await self._start_task(context, intent)
            if isinstance(result, TaskResult):
                return result
        elif request.is_streamed:
            result = await _follow_call(context, self.prepare_intent(context, intent), may_become_task=False)
        else:
            result = await self.prepare_intent(context, intent)()
        if request.is_direct and result.error and result.error.code == "unknown_tool" and not result.error.step:
            raise _build_unknown_tool_error(params.name, "list the tools again")
        if result.error and capabilities and capabilities.elicitation is not None:
            new_id = secrets.token_hex(12)
            if next_question := elicitation.build_question(intent, overrides, result, capabilities.elicitation, new_id):
                return next_question.build_result()
        return build_tool_result(result)

    async def _start_task(self, context: McpContext, intent: dict[str, Any]) -> Result | TaskResult:
        """Send `intent`. Return its task once the ledger has it, unless its result comes first."""
        versions = self._catalog.tool_versions.get(intent.get("tool", ""), ())
        if "steps" in intent or any(version.spec.plan for version in versions):
            # The ledger publishes nothing when a plan starts, so look it up.
            result = await self.prepare_intent(context, intent, TASK_DELAY_S)()
            response = await self._convert_to_task(context, result)
            if response is not result or result.final:
                return response
            # It is not admitted yet. The ledger answers a repeat of the same id with the plan's state.
            intent = intent if "id" in intent else intent | {"id": result.id, "joinable": True}
        result = await _follow_call(context, self.prepare_intent(context, intent), may_become_task=True)
        return await self._convert_to_task(context, result)

    async def _convert_to_task(self, context: McpContext, result: Result) -> Result | TaskResult:
        """Return the task of `result` if its call is open and in the ledger, and otherwise `result`."""
        if not result.final:
            with suppress(ReachError):  # The call is under way, so its handle is a better answer than an error.
                entry = await self._tasks.find_entry(get_request(context).caller, result.reach_id)
                if entry and entry.call.digest == result.digest:
                    return self._tasks.build_task(entry, is_new=True)
        return result

    def _parse_arguments(self, name: str, arguments: dict[str, Any], is_direct: bool) -> Any:
        if is_direct and name not in meta_tools.DIRECT_META_TOOLS:
            name, arguments = "call_tool", self._convert_direct_arguments(name, arguments)
        model = meta_tools.META_TOOLS.get(meta_tools.DIRECT_META_TOOLS.get(name, name))
        if model is None:
            raise _build_unknown_tool_error(name, "business tools are called through call_tool")
        try:
            return model.model_validate(arguments)
        except ValidationError as error:
            raise InvalidInput(f"Fix the arguments: {describe_validation_error(error)}.") from None

    def _resolve_tool_id(self, name: str) -> str:
        return parse_export_name(name) or next(
            (tool_id for tool_id in self._catalog.tool_versions if export_name(tool_id) == name), name
        )

    def _convert_direct_arguments(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments of the equivalent `call_tool`."""
        if not (0 < len(name) <= limits.ID_CHARS and name.isprintable()):
            raise _build_unknown_tool_error(name, "list the tools again")
        catalog, tool_id = self._catalog, self._resolve_tool_id(name)
        tool_version, arguments = catalog.select_tool_version(tool_id), dict(arguments)
        call_id = arguments.pop(meta_tools.get_id_argument(tool_version.spec.parameters if tool_version else {}), None)
        schemas = (version.spec.parameters for version in catalog.tool_versions.get(tool_id, ()))
        params, cursor = import_arguments(arguments, schemas)
        return {"tool": tool_id, "params": params, "id": call_id, "cursor": cursor}
