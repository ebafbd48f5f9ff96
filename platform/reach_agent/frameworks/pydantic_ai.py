"""Reach's tools for Pydantic AI. An open call ends the run with a deferred approval request."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Unpack

from pydantic import TypeAdapter
from pydantic_ai import ApprovalRequired, RunContext, ToolDefinition
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolReturnPart
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool

from reach.protocol.errors import InvalidInput
from reach.protocol.result import ToolCard
from reach_agent.frameworks import core

_ARGUMENTS_VALIDATOR: Any = TypeAdapter(dict[str, Any]).validator  # The router validates the parameters.


def _find_call(messages: Sequence[ModelMessage], name: str, tool_call_id: str | None) -> tuple[Any, Any]:
    """Return the last model response and its part for the tool call, or (None, None) if other code made the call."""
    response = next((message for message in reversed(messages) if isinstance(message, ModelResponse)), None)
    for part in response.tool_calls if response else ():
        if (part.tool_name, part.tool_call_id) == (name, tool_call_id):
            return response, part
    return None, None


def _build_call(context: RunContext[Any], name: str, tool_call_id: str | None, arguments: Any = None) -> core.ToolCall:
    """`arguments` are the validated ones, which hooks may have changed. By default they are the model's."""
    response, part = _find_call(context.messages, name, tool_call_id)
    if response is None:
        return core.ToolCall(name, arguments, None)
    if response.run_id is None:
        raise InvalidInput(
            f"The response with the tool call {tool_call_id} has lost its run_id, so the call cannot be identified. "
            "Resume from the history that all_messages_json() returned."
        )
    if arguments is None or arguments == part.args_as_dict():
        arguments = part.args or {}
    position = [response.run_id, response.timestamp.timestamp()]
    return core.ToolCall(name, arguments, core.derive_call_id(position, part.tool_call_id, name, part.args or {}))


class _ReachToolset(AbstractToolset[Any]):
    def __init__(self, tools: core.FrameworkTools) -> None:
        self._tools = tools

    @property
    def id(self) -> None:
        return None

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        return {
            name: ToolsetTool(
                toolset=self,
                tool_def=ToolDefinition(
                    name=name, description=tool.description, parameters_json_schema=tool.input_schema, strict=False
                ),
                max_retries=ctx.max_retries,
                args_validator=_ARGUMENTS_VALIDATOR,
            )
            for name, tool in self._tools.definitions.items()
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> str:
        call = _build_call(ctx, name, ctx.tool_call_id, tool_args)
        reply = await core.run_async(self._tools.get_session(ctx), partial(self._tools.run_call, call))
        if reply.open_call and call.id:
            # Not CallDeferred, whose result would come from the application and not from Reach.
            raise ApprovalRequired(reply.open_call)
        if reply.is_error:
            raise ToolFailed(reply.text)
        return reply.text


class ReachTools(AbstractCapability[Any]):
    """A tool for each of `cards` or, without them, two tools that search and call the whole catalog.

    If `session` is a function, it receives the RunContext.
    """

    def __init__(
        self, session: core.SessionSource, cards: Iterable[ToolCard] | None = None, **options: Unpack[core.ToolOptions]
    ) -> None:
        self._tools = core.FrameworkTools(session, cards, **options)
        self._toolset = _ReachToolset(self._tools)

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_toolset(self) -> AbstractToolset[Any]:
        return self._toolset

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """Cancel each call that the application has just denied, since Reach's approver could still approve it."""
        for part in ctx.messages[-1].parts:
            if (
                isinstance(part, ToolReturnPart)
                and part.outcome == "denied"
                and part.tool_name in self._tools.definitions
                and (call_id := _build_call(ctx, part.tool_name, part.tool_call_id).id)
            ):
                cancel_call = partial(self._tools.cancel_call, call_id)
                if reply := await core.run_async(self._tools.get_session(ctx), cancel_call):
                    part.content, part.outcome = reply.text, "failed" if reply.is_error else "success"
        return request_context
