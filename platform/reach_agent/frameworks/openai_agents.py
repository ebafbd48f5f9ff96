"""Reach's tools for the OpenAI Agents SDK. An open call pauses the run with an interruption.

The SDK lets a function tool pause only in `needs_approval`, before guardrails and hooks have seen the call, and with
its numbers rounded. An agent that is used as a tool can pause at any time. Each tool is therefore such an agent, whose
model is not a language model: it runs the Reach call, and asks for an approval for as long as that call is open.
"""

import json
import sys
from collections.abc import AsyncIterator, Iterable
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

from agents import Agent, FunctionTool, Model, ModelResponse, RunConfig, Usage
from agents.tool_context import ToolContext
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText

from reach.protocol.result import ToolCard
from reach_agent.blocking import Session
from reach_agent.frameworks import core
from reach_agent.session import AsyncSession

PAUSE_TOOL = "reach_open_call"
_RESUMED = "resumed"
_current_call: ContextVar[tuple[core.ToolCall, Session | AsyncSession]] = ContextVar("reach_tool_call")


def create_tools(
    session: core.SessionSource, cards: Iterable[ToolCard] | None = None, **options: Unpack[core.ToolOptions]
) -> list[FunctionTool]:
    """Return a tool for each of `cards` or, without them, two tools that search and call the whole catalog.

    If `session` is a function, it receives the ToolContext.
    """
    tools = core.FrameworkTools(session, cards, **options)
    pause_tool = FunctionTool(
        PAUSE_TOOL, "An open Reach call.", {}, _report_resume, strict_json_schema=False, needs_approval=True
    )
    agent = Agent(name="Reach", model=_CallModel(tools), tools=[pause_tool])
    return [_build_tool(agent, tools, definition) for definition in tools.definitions.values()]


async def _report_resume(context: ToolContext[Any], arguments: str) -> str:
    return _RESUMED


def _get_position(context: ToolContext[Any], session_id: str) -> list[Any]:
    """A run has no id, but the SDK keeps its tool-call ids distinct. Its input and the provider's ids tell it apart."""
    user_messages = [item.get("content") for item in context.turn_input if item.get("role") == "user"]
    provider_data = getattr(context.tool_call, "provider_data", None) or {}
    return [session_id, user_messages, getattr(context.tool_call, "id", None), provider_data.get("response_id")]


def _build_tool(agent: Agent[Any], tools: core.FrameworkTools, definition: core.ToolDefinition) -> FunctionTool:
    tool = agent.as_tool(
        definition.name,
        definition.description,
        run_config=RunConfig(tracing_disabled=True),  # The application's RunConfig could replace the model.
        max_turns=sys.maxsize,  # Each pause is a turn.
        failure_error_function=None,  # Told of a lost connection, the model would repeat a write that may have run.
    )
    run_agent = tool.on_invoke_tool

    async def invoke_tool(context: ToolContext[Any], arguments: str) -> Any:
        session = tools.get_session(context)
        position = _get_position(context, session.session_id)
        call_id = core.derive_call_id(position, context.tool_call_id, definition.name, arguments)
        with _current_call.set((core.ToolCall(definition.name, arguments, call_id), session)):
            return await run_agent(context, json.dumps({"input": definition.name}))

    tool.on_invoke_tool, tool.params_json_schema, tool.strict_json_schema = invoke_tool, definition.input_schema, False
    return tool


class _CallModel(Model):
    def __init__(self, tools: core.FrameworkTools) -> None:
        self._tools = tools

    async def get_response(self, system_instructions: Any, input: Any, *args: Any, **kwargs: Any) -> ModelResponse:
        call, session = _current_call.get()
        pauses = [item for item in input if item.get("type") == "function_call"]
        if not pauses:
            reply = await core.run_async(session, partial(self._tools.run_call, call))
        else:
            call_id = json.loads(pauses[0]["arguments"])["id"]
            if input[-1]["output"] != _RESUMED:  # The application rejected the interruption.
                await core.run_async(session, partial(self._tools.cancel_call, call_id))
            reply = await core.run_async(session, partial(self._tools.run_call, replace(call, id=call_id)))
        item_id = f"{call.id}:{len(pauses)}"
        item: ResponseFunctionToolCall | ResponseOutputMessage
        if reply.open_call:
            arguments = json.dumps(reply.open_call)
            item = ResponseFunctionToolCall(type="function_call", name=PAUSE_TOOL, call_id=item_id, arguments=arguments)
        else:
            content = [ResponseOutputText(type="output_text", text=reply.text, annotations=[])]
            item = ResponseOutputMessage(
                type="message", id=item_id, role="assistant", status="completed", content=content
            )
        return ModelResponse(output=[item], usage=Usage(), response_id=None)

    def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        raise NotImplementedError("An agent that is used as a tool streams only if it has `on_stream`.")
