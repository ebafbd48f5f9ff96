"""Tool definitions for function calling APIs, and execution of a model's tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Unpack

from pydantic import BaseModel

from reach.protocol import json_codec
from reach.protocol.errors import InvalidInput
from reach.protocol.model_view import build_model_view
from reach.protocol.result import Outcome, ToolCard, build_rejected_outcome
from reach.protocol.tool_export import export_name, import_arguments
from reach_agent.calls import AsyncResult, CallOptions, Invoker
from reach_agent.tool_budget import build_anthropic_tool, build_openai_tool, estimate_tokens

TOOLBOX_FIELDS = {
    "cursor": True,
    "error": {"code", "message", "retryable", "retry_after_s", "fields", "fallback", "url", "budget"},
}


def format_outcome(outcome: Outcome) -> tuple[str, bool]:
    """Return `outcome` as JSON text for a model, and whether to mark it as an error."""
    view, is_error = build_model_view(outcome, TOOLBOX_FIELDS)
    return json_codec.encode(view).decode(), is_error


@dataclass(frozen=True)
class ToolReply[R]:
    message: dict[str, Any]  # For the model: an OpenAI tool message or an Anthropic tool_result block, as it asked.
    result: R | None  # None if the tool call was malformed, and so was not sent.


class ToolDefinitions:
    def __init__(self, cards: list[ToolCard]) -> None:
        self.cards = cards

    def __len__(self) -> int:
        return len(self.cards)

    @property
    def openai(self) -> list[dict[str, Any]]:
        """`tools` for the Chat Completions API."""
        return [build_openai_tool(card) for card in self.cards]

    @property
    def anthropic(self) -> list[dict[str, Any]]:
        """`tools` for the Messages API."""
        return [build_anthropic_tool(card) for card in self.cards]

    @property
    def tokens(self) -> int:
        """The estimated token count of either list."""
        return sum(map(estimate_tokens, self.cards))


class AsyncToolbox(ToolDefinitions):
    def __init__(self, session: Invoker, task: str, cards: list[ToolCard]) -> None:
        super().__init__(cards)
        self._session = session
        self._task = task

    async def run(self, call: Mapping[str, Any] | BaseModel, **options: Unpack[CallOptions]) -> ToolReply[AsyncResult]:
        """Run an item of OpenAI's `tool_calls`, or an Anthropic `tool_use` block.

        A malformed call is answered with an error message, so that the model can correct it.
        """
        tool_call = call.model_dump() if isinstance(call, BaseModel) else call
        is_openai = isinstance(tool_call, Mapping) and "function" in tool_call
        try:
            call_id, function = tool_call["id"], tool_call["function"] if is_openai else tool_call
            name, arguments = function["name"], function.get("arguments") if is_openai else function["input"]
        except KeyError, TypeError:
            raise InvalidInput("Give one item of OpenAI's tool_calls, or one Anthropic tool_use block.") from None
        result = None
        outcome: Outcome
        try:
            card = self._get_card(name)
            params, cursor = import_arguments(parse_arguments(arguments), [card.parameters])
            call_options: Any = {"text": self._task, "cursor": cursor and str(cursor), **options}
            outcome = result = await self._session.invoke(card.tool, params, **call_options)
        except ToolCallError as error:
            outcome = build_rejected_outcome("invalid", error.code, error.message)
        content, is_error = format_outcome(outcome)
        if is_openai:
            return ToolReply({"role": "tool", "tool_call_id": call_id, "content": content}, result)
        block = {"type": "tool_result", "tool_use_id": call_id, "content": content, "is_error": is_error}
        return ToolReply(block, result)

    def _get_card(self, name: str) -> ToolCard:
        tools = {export_name(card.tool): card for card in self.cards}
        if name not in tools:
            raise ToolCallError(f"There is no tool {name!r} here; use one of: {', '.join(tools)}.", code="unknown_tool")
        return tools[name]


class ToolCallError(InvalidInput):
    """An error in a model's tool call, which is returned to the model instead of being raised."""


def parse_arguments(arguments: Any) -> dict[str, Any]:
    try:
        params = json_codec.decode(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
        json_codec.encode(params)  # A parsed string can hold an unpaired surrogate.
    except ValueError as error:
        raise ToolCallError(f"The arguments are not JSON: {error}", code="bad_arguments") from None
    if not isinstance(params, dict | None):
        raise ToolCallError("The arguments must be one JSON object.", code="bad_arguments")
    return params or {}
