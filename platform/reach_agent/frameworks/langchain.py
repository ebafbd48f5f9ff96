"""Reach's tools for LangChain and LangGraph. An open call pauses the graph with an interrupt."""

import threading
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Annotated, Any, NamedTuple, NoReturn, Unpack

from cachetools import LRUCache
from langchain_core.messages import AIMessage
from langchain_core.tools import BaseTool, InjectedToolArg, ToolException
from langgraph.prebuilt import ToolRuntime
from langgraph.runtime import get_runtime
from langgraph.types import interrupt

from reach.protocol.result import ToolCard
from reach_agent.blocking import Session
from reach_agent.frameworks import core
from reach_agent.session import AsyncSession

# The parallel calls of one ToolNode share its count of interrupts, which is not thread-safe.
_INTERRUPT_LOCK = threading.Lock()
# By execution of a node and call: how often that call has ended. Only the nodes that are running need their entries.
_ended_counts: LRUCache[tuple[Any, ...], int] = LRUCache(100_000)
_ENDED_COUNTS_LOCK = threading.Lock()


def create_tools(
    session: core.SessionSource, cards: Iterable[ToolCard] | None = None, **options: Unpack[core.ToolOptions]
) -> list[BaseTool]:
    """Return a tool for each of `cards` or, without them, two tools that search and call the whole catalog.

    If `session` is a function, it receives LangGraph's Runtime.
    """
    tools = core.FrameworkTools(session, cards, **options)
    return [
        _ReachTool(name=name, description=definition.description, args_schema=definition.input_schema, tools=tools)
        for name, definition in tools.definitions.items()
    ]


def _find_message_id(tool_runtime: Any, tool_call_id: str | None) -> str | None:
    """Return the id of the last model response in a ToolNode's state, if it has the tool call."""
    state = tool_runtime and tool_runtime.state
    if isinstance(state, Mapping):
        state = state.get("messages")
    messages = state if isinstance(state, list) else getattr(state, "messages", None) or []
    response = next((message for message in reversed(messages) if isinstance(message, AIMessage)), None)
    return response.id if response and any(call["id"] == tool_call_id for call in response.tool_calls) else None


def _pause_graph(open_call: dict[str, Any]) -> NoReturn:
    with _INTERRUPT_LOCK:
        while True:
            interrupt(open_call)  # It returns once for each earlier resume, and then raises.


class _Execution(NamedTuple):
    session: Session | AsyncSession
    operation: core.Operation[core.Reply]
    is_resumable: bool = False
    count_key: tuple[Any, ...] | None = None

    def deliver_reply(self, reply: core.Reply) -> str:
        if reply.open_call and self.is_resumable:
            _pause_graph(reply.open_call)
        if self.count_key:
            with _ENDED_COUNTS_LOCK:
                _ended_counts[self.count_key] = _ended_counts.get(self.count_key, 0) + 1
        if reply.is_error:
            raise ToolException(reply.text)
        return reply.text


def _declare_injected_arguments(
    _reach_runtime: ToolRuntime[Any, Any], _reach_tool_call_id: Annotated[str, InjectedToolArg]
) -> None:
    """ToolNode reads these annotations from a tool's `func`, and removes a model's arguments of the same names."""


class _ReachTool(BaseTool):
    """Not a StructuredTool, which would take a parameter named `config` or `callbacks` for its own."""

    tools: Any
    func: Any = _declare_injected_arguments
    handle_tool_error: bool = True

    def run(self, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        return super().run({**tool_input, "_reach_tool_call_id": kwargs.get("tool_call_id")}, *args, **kwargs)

    async def arun(self, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        return await super().arun({**tool_input, "_reach_tool_call_id": kwargs.get("tool_call_id")}, *args, **kwargs)

    def _run(
        self,
        /,
        _reach_tool_call_id: Annotated[str | None, InjectedToolArg],
        _reach_runtime: Annotated[Any, InjectedToolArg] = None,
        **arguments: Any,
    ) -> str:
        execution = self._prepare_execution(_reach_tool_call_id, _reach_runtime, arguments)
        return execution.deliver_reply(core.run_blocking(execution.session, execution.operation))

    async def _arun(self, /, _reach_tool_call_id: str | None, _reach_runtime: Any = None, **arguments: Any) -> str:
        execution = self._prepare_execution(_reach_tool_call_id, _reach_runtime, arguments)
        return execution.deliver_reply(await core.run_async(execution.session, execution.operation))

    def _prepare_execution(self, tool_call_id: str | None, tool_runtime: Any, arguments: dict[str, Any]) -> _Execution:
        runtime = get_runtime()
        task, call_id, count_key = runtime and runtime.execution_info, None, None
        derive_id = partial(core.derive_call_id, tool_call_id=tool_call_id or "", name=self.name, arguments=arguments)
        # A message's id outlives the task's, which changes when a thread is forked or its state is updated.
        if task and task.thread_id and (message_id := _find_message_id(tool_runtime, tool_call_id)):
            call_id = derive_id([str(task.thread_id), message_id])
        elif task:
            # A node may make an identical call several times. When it is rerun, it counts them again from zero.
            count_key = (derive_id([task.task_id]), task.node_first_attempt_time, task.node_attempt)
            with _ENDED_COUNTS_LOCK:
                call_id = derive_id([task.task_id, _ended_counts.get(count_key, 0)])
        operation = partial(self.tools.run_call, core.ToolCall(self.name, arguments, call_id))
        return _Execution(self.tools.get_session(runtime), operation, bool(task and task.thread_id), count_key)
