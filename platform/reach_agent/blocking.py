"""The blocking SDK. Each method runs its async counterpart on the client's own event loop thread."""

import asyncio
import functools
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import AsyncExitStack, contextmanager
from typing import Any, ClassVar, Concatenate, Self

import uvloop
from pydantic import BaseModel

from reach.protocol import events
from reach.protocol import result as wire
from reach.protocol.errors import ReachError
from reach.protocol.intent import Snapshot
from reach_agent.calls import AsyncJob, AsyncResult
from reach_agent.client import AsyncReachClient
from reach_agent.events import AsyncEvent
from reach_agent.session import AsyncSession
from reach_agent.toolbox import AsyncToolbox, ToolDefinitions, ToolReply
from reach_agent.user_token import UserToken


class _LoopThread:
    def __init__(self) -> None:
        self.loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, name="reach-client", daemon=True)
        self._thread.start()

    def schedule[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        if self.loop.is_closed():
            coroutine.close()
            raise ReachError("The client is closed.")
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def run[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = self.schedule(coroutine)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, stop waiting on the other thread too.

    def close(self) -> None:
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()


def _make_blocking[**P, T, R](
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]], wrap: Callable[[_LoopThread, T], R]
) -> Callable[Concatenate[Any, P], R]:
    @functools.wraps(method)
    def call_blocking(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if callable(repair := kwargs.get("repair")):
            # It may call a model, or this client, and must not block the loop that other threads share.
            kwargs["repair"] = functools.partial(asyncio.to_thread, repair)
        return wrap(self._loop_thread, self._loop_thread.run(method(self._delegate, *args, **kwargs)))

    return call_blocking


def _keep_value[T](_: _LoopThread, value: T) -> T:
    return value


def _wrap_model[M: BaseModel](model: type[M], loop_thread: _LoopThread, delegate: BaseModel) -> M:
    wrapper = model.model_validate(delegate.__dict__)
    object.__setattr__(wrapper, "_loop_thread", loop_thread)
    object.__setattr__(wrapper, "_delegate", delegate)
    return wrapper


def _wrap_result(loop_thread: _LoopThread, delegate: AsyncResult) -> Result:
    return _wrap_model(Result, loop_thread, delegate)


class Result(wire.Result):
    __slots__ = ("_delegate", "_loop_thread")

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    confirm: ClassVar = _make_blocking(AsyncResult.confirm, _wrap_result)
    feedback: ClassVar = _make_blocking(AsyncResult.feedback, _wrap_result)


def _wrap_reply(loop_thread: _LoopThread, delegate: ToolReply[AsyncResult]) -> ToolReply[Result]:
    return ToolReply(delegate.message, _wrap_result(loop_thread, delegate.result) if delegate.result else None)


class Job:
    """A submitted call. `status` is the last one received; `client.result(job.id)` works from any process."""

    def __init__(self, loop_thread: _LoopThread, delegate: AsyncJob) -> None:
        self.id = delegate.id
        self._loop_thread = loop_thread
        self._delegate = delegate

    @property
    def last(self) -> Result:
        return _wrap_result(self._loop_thread, self._delegate.last)

    @property
    def status(self) -> str:
        return self._delegate.status

    result = _make_blocking(AsyncJob.result, _wrap_result)
    cancel = _make_blocking(AsyncJob.cancel, _wrap_result)


class Event(events.Event):
    __slots__ = ("_delegate", "_loop_thread")

    acknowledge: ClassVar = _make_blocking(AsyncEvent.acknowledge, _keep_value)


class Toolbox(ToolDefinitions):
    def __init__(self, loop_thread: _LoopThread, delegate: AsyncToolbox) -> None:
        super().__init__(delegate.cards)
        self._loop_thread = loop_thread
        self._delegate = delegate

    run = _make_blocking(AsyncToolbox.run, _wrap_reply)


class Session:
    def __init__(self, loop_thread: _LoopThread, delegate: AsyncSession) -> None:
        self.session_id = delegate.session_id
        self.is_named = delegate.is_named
        self._loop_thread = loop_thread
        self._delegate = delegate

    invoke = _make_blocking(AsyncSession.invoke, _wrap_result)
    ask = _make_blocking(AsyncSession.ask, _wrap_result)
    run = _make_blocking(AsyncSession.run, _wrap_result)
    submit = _make_blocking(AsyncSession.submit, Job)
    find = _make_blocking(AsyncSession.find, _keep_value)
    fetch_cards = _make_blocking(AsyncSession.fetch_cards, _keep_value)
    tools = _make_blocking(AsyncSession.tools, Toolbox)
    result = _make_blocking(AsyncSession.result, _wrap_result)
    cancel = _make_blocking(AsyncSession.cancel, _wrap_result)
    upload = _make_blocking(AsyncSession.upload, _keep_value)
    download = _make_blocking(AsyncSession.download, _keep_value)

    def run_operation[T](self, operation: Callable[[AsyncSession], Coroutine[Any, Any, T]]) -> T:
        """Run `operation` with the async form of this session, on the client's thread."""
        return self._loop_thread.run(operation(self._delegate))

    def schedule_operation[T](self, operation: Callable[[AsyncSession], Coroutine[Any, Any, T]]) -> Future[T]:
        """Like `run_operation`, but without blocking."""
        return self._loop_thread.schedule(operation(self._delegate))

    @contextmanager
    def snapshot(self, join: Snapshot | dict[str, Any] | None = None) -> Iterator[Snapshot]:
        """Read one snapshot for the block: a new one, or another agent's. Raises SnapshotDrift if a recheck differs."""
        stack = AsyncExitStack()
        snapshot = self._loop_thread.run(stack.enter_async_context(self._delegate.snapshot(join)))
        try:
            yield snapshot
        except BaseException:
            self._loop_thread.run(stack.__aexit__(ReachError, ReachError("The task was abandoned."), None))
            raise
        self._loop_thread.run(stack.aclose())


class ReachClient:
    """The blocking form of AsyncReachClient. Any number of threads may share one."""

    def __init__(
        self, address: str | None = None, agent_id: str | None = None, *, key: str | None = None, **settings: Any
    ) -> None:
        self._delegate = AsyncReachClient(address, agent_id, key=key, **settings)
        self._loop_thread = _LoopThread()
        self.agent_id = self._delegate.agent_id

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._loop_thread.loop.is_closed():
            self._loop_thread.run(self._delegate.close())
            self._loop_thread.close()

    def begin(
        self,
        session_id: str | None = None,
        *,
        user: str | dict[str, Any] | None = None,
        user_token: UserToken | None = None,
    ) -> Session:
        """Return a session. `user` is an unverified label; `user_token` is an access token, or returns one."""
        return Session(self._loop_thread, self._delegate.begin(session_id, user=user, user_token=user_token))

    def events(self, wait: float | None = None) -> Iterator[Event]:
        """Yield the events of this agent's triggers, as `AsyncReachClient.events` does."""
        iterator = self._delegate.events(wait)

        async def fetch_next() -> AsyncEvent | None:
            return await anext(iterator, None)

        while event := self._loop_thread.run(fetch_next()):
            try:
                yield _wrap_model(Event, self._loop_thread, event)
            except GeneratorExit:
                if not self._loop_thread.loop.is_closed():
                    self._loop_thread.schedule(iterator.aclose())  # The collector may run this on any thread.
                raise

    result = _make_blocking(AsyncReachClient.result, _wrap_result)
    cancel = _make_blocking(AsyncReachClient.cancel, _wrap_result)
    feedback = _make_blocking(AsyncReachClient.feedback, _wrap_result)
    upload = _make_blocking(AsyncReachClient.upload, _keep_value)
    download = _make_blocking(AsyncReachClient.download, _keep_value)
