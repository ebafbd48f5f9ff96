"""The tools that every framework adapter offers, and how their calls run.

A framework resumes a paused call by running the tool again. Each run sends the same intent under the same id, so the
ledger answers with the state of the first. No state is kept here, and the framework's resume value is never read.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any, TypedDict

from pydantic import Field, ValidationError

from reach.protocol import json_codec, limits
from reach.protocol.errors import InvalidInput, TooLarge, describe_validation_error
from reach.protocol.intent import CallId, StrictModel, Text, compute_digest
from reach.protocol.result import Outcome, Result, ToolCard, build_rejected_outcome
from reach.protocol.tool_export import CURSOR_HELP, build_portable_schema, import_arguments
from reach_agent.blocking import Session
from reach_agent.calls import DEFAULT_WAIT_S
from reach_agent.session import AsyncSession
from reach_agent.tool_budget import DEFAULT_MAX_TOKENS, build_anthropic_tool, select_within_budget
from reach_agent.toolbox import ToolCallError, format_outcome, parse_arguments

SEARCH_TOOL, CALL_TOOL = "search_business_tools", "call_business_tool"
# A float keeps any decimal of this many digits.
FLOAT_DIGITS = 15

# A session, or a function from the framework's run context to the session of that run.
type SessionSource = Session | AsyncSession | Callable[[Any], Session | AsyncSession]
type Operation[T] = Callable[[AsyncSession], Coroutine[Any, Any, T]]


class ToolOptions(TypedDict, total=False):
    search: bool  # Offer the search and call tools. By default, only if no cards are given.
    max_tokens: int  # The size budget of one search result.
    job_wait: float  # Seconds to wait for a job before the run pauses.
    purpose: str  # The purpose that every call declares.


class _SearchArguments(StrictModel):
    """Find the business tools that fit a task, with their parameters. Then run one with call_business_tool."""

    query: Text = Field(description="What you want to do, in English or Chinese.")
    limit: int = Field(default=8, ge=1, le=20)


class _CallArguments(StrictModel):
    """Run a tool that search_business_tools found."""

    tool: CallId = Field(description="The `tool` value of a search result.")
    params: dict[str, Any] = Field(default={}, description="The tool's parameters.")
    cursor: str | None = Field(default=None, max_length=limits.CURSOR_CHARS, description=CURSOR_HELP)


@dataclass(frozen=True)
class ToolDefinition:
    name: str
    description: str
    input_schema: dict[str, Any]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str | dict[str, Any]  # As JSON text where the framework keeps it, since that has every digit.
    id: str | None  # From derive_call_id. None if the framework can never run this tool call again.


@dataclass(frozen=True)
class Reply:
    text: str  # For the model.
    is_error: bool
    open_call: dict[str, Any] | None = None  # For the application, if the call has not ended and the run should pause.


def derive_call_id(position: list[Any], tool_call_id: str, name: str, arguments: str | dict[str, Any]) -> str:
    """Return the Reach id of a tool call. Changing this function would repeat the writes of every paused run.

    Some models give every tool call the same `tool_call_id`. `position` therefore identifies the model's response: it
    must be equal when the call is run again, in any process, and different for any other response.
    """
    try:
        digest = compute_digest({"call": [position, tool_call_id, name, parse_arguments(arguments)]})
    except ToolCallError, ValueError:  # Such arguments are rejected before anything is sent.
        digest = compute_digest({"call": [position, tool_call_id, name]})
    return f"tool-call:{digest}"


def run_blocking[T](session: Session | AsyncSession, operation: Operation[T]) -> T:
    if isinstance(session, AsyncSession):
        raise InvalidInput("A synchronous run needs a session of ReachClient, not of AsyncReachClient.")
    return session.run_operation(operation)


async def run_async[T](session: Session | AsyncSession, operation: Operation[T]) -> T:
    if isinstance(session, AsyncSession):
        return await operation(session)
    return await asyncio.wrap_future(session.schedule_operation(operation))


def _check_named(session: Session | AsyncSession) -> Session | AsyncSession:
    if not isinstance(session, Session | AsyncSession) or not session.is_named:
        raise InvalidInput("The tools need a session with the conversation's id: client.begin(session_id).")
    return session


def _reject_rounded_float(value: Any) -> Any:
    if isinstance(value, float) and (not abs(value) < 10**FLOAT_DIGITS or float(f"{value:.{FLOAT_DIGITS}g}") != value):
        message = f"The number {value!r} may have been rounded. Send it again as a string, with every digit."
        raise ToolCallError(message, code="inexact_number")
    return value


def _validate_arguments[M: StrictModel](model: type[M], arguments: dict[str, Any]) -> M:
    try:
        return model.model_validate(arguments)
    except ValidationError as error:
        raise ToolCallError(f"Fix the arguments: {describe_validation_error(error)}.", code="bad_arguments") from None


def _build_definition(name: str, model: type[StrictModel]) -> ToolDefinition:
    schema = model.model_json_schema()
    del schema["title"]
    return ToolDefinition(name, schema.pop("description"), build_portable_schema(schema))


def _build_reply(outcome: Outcome) -> Reply:
    return Reply(*format_outcome(outcome))


def _build_call_reply(result: Result) -> Reply:
    if result.error and result.error.code == "id_reused":
        # The model must not hear that the call failed, since the first one may have run.
        raise InvalidInput(f"The call {result.id} was first sent with another session id, user, purpose or parameters.")
    fields = {"id", "reach_id", "tool", "status", "progress"}
    open_call = None if result.final else result.model_dump(mode="json", include=fields, exclude_none=True)
    return Reply(*format_outcome(result), open_call)


class FrameworkTools:
    """One tool for each of `cards`, and the search and call tools. Any number of runs may share an instance."""

    def __init__(
        self,
        session: SessionSource,
        cards: Iterable[ToolCard] | None = None,
        *,
        search: bool | None = None,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        job_wait: float = 2.0,
        purpose: str | None = None,
    ) -> None:
        if not job_wait >= 1:
            raise InvalidInput(f"job_wait is {job_wait}; a resumed run needs at least 1 second to fetch a result.")
        self._session = session if callable(session) else _check_named(session)
        self._max_tokens = max_tokens
        self._job_wait_s = job_wait
        self._purpose = purpose
        self._cards: dict[str, ToolCard] = {}
        self.definitions: dict[str, ToolDefinition] = {}
        for card in cards or ():
            if not isinstance(card, ToolCard):
                raise InvalidInput(f"{card!r} is not a tool card; get cards from session.fetch_cards().")
            definition = ToolDefinition(**build_anthropic_tool(card))
            self._cards[definition.name], self.definitions[definition.name] = card, definition
        if search or (search is None and cards is None):
            self.definitions[SEARCH_TOOL] = _build_definition(SEARCH_TOOL, _SearchArguments)
            self.definitions[CALL_TOOL] = _build_definition(CALL_TOOL, _CallArguments)

    def get_session(self, run_context: Any) -> Session | AsyncSession:
        return _check_named(self._session(run_context)) if callable(self._session) else self._session

    async def run_call(self, call: ToolCall, session: AsyncSession) -> Reply:
        """Run `call`, or return its state if it has run before. A model's mistake is a reply, not an exception.

        Raises Unavailable if Reach cannot be reached; running the same `call` again is then safe.
        """
        try:
            arguments = parse_arguments(call.arguments)
            if call.name == SEARCH_TOOL:
                return await self._search_tools(_validate_arguments(_SearchArguments, arguments), session)
            if card := self._cards.get(call.name):
                params, cursor = import_arguments(arguments, [card.parameters])
                tool = card.tool
            else:
                params = parse_arguments(arguments.get("params"))  # Some models send an object as JSON text.
                request = _validate_arguments(_CallArguments, arguments | {"params": params})
                tool, cursor = request.tool, request.cursor
                card = next(iter(await session.find(tool=tool)), None)
            if not isinstance(call.arguments, str):
                json_codec.map_scalars(arguments, _reject_rounded_float)
            options: Any = {
                "id": call.id,
                "cursor": cursor and str(cursor),
                "purpose": self._purpose,
                "wait": self._job_wait_s if card and card.job else DEFAULT_WAIT_S,
                "ttl_s": DEFAULT_WAIT_S,
                # Otherwise the SDK would reopen a call whose approval timed out, and ask the approver again.
                "attempt": 1,
                # A model that repeats an open or `unknown` write gives it a new tool-call id.
                "joinable": True,
            }
            result = await session.invoke(tool, params, **options)
        except (ToolCallError, TooLarge) as error:
            return _build_reply(build_rejected_outcome("invalid", error.code, error.message))
        if result.status == "pending" and card and card.effect == "read" and not card.job:
            return _build_reply(build_rejected_outcome("timeout", "deadline_passed", f"{tool} did not answer in time."))
        return _build_call_reply(result)

    async def cancel_call(self, call_id: str, session: AsyncSession) -> Reply | None:
        """Cancel the call `call_id`. Return None if it then never runs, and otherwise its state."""
        result = await session.cancel(call_id)
        return None if result.started is False else _build_call_reply(result)

    async def _search_tools(self, request: _SearchArguments, session: AsyncSession) -> Reply:
        cards = select_within_budget(await session.find(request.query, limit=request.limit), self._max_tokens)
        fields = {"tool", "description", "effect", "parameters", "returns"}
        tools = [json_codec.to_json_value(card, include=fields, exclude_none=True) for card in cards]
        return _build_reply(Outcome(status="ok", payload={"tools": tools}))
