"""Sessions with an MCP server. A session can hold state, so callers do not share one."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import httpx2
import mcp
from cachetools import FIFOCache
from mcp.client.streamable_http import streamable_http_client

from reach.manifest.tool_types import McpEntry
from reach.protocol import json_codec, limits
from reach.protocol.errors import ReachError
from reach.protocol.identity import get_identity_key
from reach_connector.context import CallContext, UserToken
from reach_connector.errors import NotSent, ToolError
from reach_connector.manifest.adapters.base import CONNECT_TIMEOUT_S, Adapter
from reach_connector.manifest.adapters.mcp.http_transport import McpAttempt, SigningTransport
from reach_connector.manifest.adapters.mcp.stdio_transport import open_process
from reach_connector.service.classification import classify_observation
from reach_connector.transport.http_observation import observe_status

START_TIMEOUT_S = 60.0
CLOSE_TIMEOUT_S = 10.0
MAX_PROCESSES, MAX_HTTP_SESSIONS = 16, 256
MAX_TRACKED_CALLERS = 10_000
SHARED_KEY = ""
format_session_key = json_codec.build_formatter(sort_keys=True)


class McpSession:
    """One MCP session. The constructor starts a task that connects and holds the session until `close`."""

    def __init__(self, adapter: Adapter[McpEntry], env: dict[str, str], key: str, user_token: UserToken | None) -> None:
        self.key = key
        self.attempts: dict[str, McpAttempt] = {}
        self.client: Any = None
        self.call_count = 0
        self.idle_timer: asyncio.TimerHandle | None = None
        self.is_replacement = False
        self.is_shared = False
        self.is_usable = True
        self._adapter = adapter
        self._env = env
        self._handshake = McpAttempt(adapter.fixed_headers, user_token)
        self._transport: SigningTransport | None = None
        self._start_error: ReachError | None = None
        self._started, self._closing = asyncio.Event(), asyncio.Event()
        self.task = asyncio.create_task(self._run_client())

    @property
    def has_state(self) -> bool:
        """True for a stdio process, and for an HTTP server that issued a session id."""
        return self._transport is None or self._transport.has_session_id

    async def wait_until_ready(self) -> None:
        await self._started.wait()
        if self._start_error:
            raise self._start_error

    def close(self) -> None:
        self._mark_ended()
        if not self._started.is_set():
            self.task.cancel()

    def _mark_ended(self) -> None:
        self.is_usable = False
        self._closing.set()

    async def _run_client(self) -> None:
        """Hold the client open until `close`. The SDK requires that one task enters and exits its context."""
        try:
            async with (
                asyncio.timeout(START_TIMEOUT_S) as deadline,
                mcp.Client(self._open_streams(), validate_tool_results=False) as self.client,
            ):
                deadline.reschedule(None)
                self._started.set()
                await self._closing.wait()
                deadline.reschedule(asyncio.get_running_loop().time() + CLOSE_TIMEOUT_S)
        except Exception as error:
            if not self._started.is_set():
                self._start_error = self._build_start_error(error)
        finally:
            if self.client is None and self._start_error is None:
                self._start_error = NotSent("The MCP session was closed before it was ready.")
            self._started.set()
            self._mark_ended()

    def _build_start_error(self, error: BaseException) -> ToolError:
        if self._handshake.send_error:
            return self._handshake.send_error
        if response := self._handshake.error_response:
            try:
                classify_observation(observe_status(response), is_write=False)
            except ReachError as status_error:
                if isinstance(status_error, ToolError) and status_error.code != "not_found":
                    return status_error
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        return NotSent(f"Cannot reach the MCP server: {type(error).__name__}: {error}")

    @asynccontextmanager
    async def _open_streams(self) -> AsyncIterator[Any]:
        adapter, resources = self._adapter, self._adapter.resources
        if command := adapter.tool.command:
            scrub = resources.secrets.mask_text
            async with open_process(command, self._env, resources.directory, scrub, self._mark_ended) as streams:
                yield streams
            return
        self._transport = SigningTransport(adapter, self.attempts, self._handshake)
        timeout = httpx2.Timeout(None, connect=adapter.tool.connect_timeout_s or CONNECT_TIMEOUT_S)
        async with (
            httpx2.AsyncClient(transport=self._transport, timeout=timeout, trust_env=False) as http_client,
            streamable_http_client(
                adapter.address,
                http_client=http_client,
                max_sse_event_size=limits.PAYLOAD_BYTES,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams


class McpSessionPool:
    """The sessions with one server, keyed by caller. Their number is bounded, and idle ones are closed."""

    def __init__(self, adapter: Adapter[McpEntry]) -> None:
        self._adapter = adapter
        self._tool = tool = adapter.tool
        self._env = adapter.resources.secrets.resolve_settings(tool.env)
        self._max_sessions = tool.max_sessions or (MAX_PROCESSES if tool.command else MAX_HTTP_SESSIONS)
        self._is_shared = tool.stateless
        # Least recently used first. Not an LRUCache, which would also evict a session that a call is using.
        self._sessions: OrderedDict[str, McpSession] = OrderedDict()
        self._evicted_caller_hashes: FIFOCache[int, None] = FIFOCache(MAX_TRACKED_CALLERS)
        self._running_sessions: set[McpSession] = set()
        self._released = asyncio.Event()
        adapter.resources.stack.push_async_callback(self._close_sessions)

    @asynccontextmanager
    async def use_session(self, ctx: CallContext) -> AsyncIterator[McpSession]:
        """Yield the ready session of the caller in `ctx`. Raise ToolError if none is ready in time."""
        # A process can be slow to start, so it gets most of the call's timeout and keeps starting after that.
        timeout_s = self._tool.connect_timeout_s or (ctx.timeout_s or START_TIMEOUT_S) * 0.75
        try:
            async with asyncio.timeout(timeout_s):
                session = await self._acquire_ready_session(ctx)
        except TimeoutError:
            is_full = self._get_session_key(ctx) not in self._sessions
            reason = f"All {self._max_sessions} MCP sessions (max_sessions) were busy for"
            raise NotSent(f"{reason if is_full else 'The MCP server was not ready within'} {timeout_s:g} s.") from None
        try:
            yield session
        finally:
            self._release_session(session)

    def _get_session_key(self, ctx: CallContext) -> str:
        # A session's own requests carry the token of the user who opened it, so users never share one.
        user_key = ctx.user_token.grant_id if ctx.user_token else SHARED_KEY
        if self._is_shared:
            return user_key
        return format_session_key([ctx.agent, ctx.user, get_identity_key(ctx.identity), ctx.session, user_key])

    async def _acquire_ready_session(self, ctx: CallContext) -> McpSession:
        while (session := self._find_or_open_session(ctx)) is None:
            self._released.clear()
            await self._released.wait()
        session.call_count += 1
        if session.idle_timer:
            session.idle_timer.cancel()
        try:
            await session.wait_until_ready()
        except BaseException:
            self._release_session(session)
            raise
        self._is_shared = self._tool.stateless or not session.has_state
        if session.is_shared and not self._is_shared:  # The server was replaced by one that keeps state.
            session.is_usable = False
            self._release_session(session)
            return await self._acquire_ready_session(ctx)
        return session

    def _find_or_open_session(self, ctx: CallContext) -> McpSession | None:
        """Return the caller's session, evicting an idle one if the pool is full. Return None if all are busy."""
        key = self._get_session_key(ctx)
        session = self._sessions.get(key)
        if session and session.is_usable:
            self._sessions.move_to_end(key)
            return session
        if session:
            self._remove_session(session)
        if len(self._sessions) >= self._max_sessions:
            idle_session = next((other for other in self._sessions.values() if not other.call_count), None)
            if idle_session is None:
                return None
            self._remove_session(idle_session)
        self._sessions[key] = session = McpSession(self._adapter, self._env, key, ctx.user_token)
        session.is_shared = self._is_shared
        session.is_replacement = hash(key) in self._evicted_caller_hashes
        self._running_sessions.add(session)
        session.task.add_done_callback(lambda _: self._running_sessions.discard(session))
        return session

    def _release_session(self, session: McpSession) -> None:
        session.call_count -= 1
        if not session.is_usable:
            self._remove_session(session)
        elif not session.call_count:
            idle_timeout_s = self._tool.session_idle_timeout_s
            session.idle_timer = asyncio.get_running_loop().call_later(idle_timeout_s, self._remove_session, session)
        self._released.set()

    def _remove_session(self, session: McpSession) -> None:
        """Remove `session` from the pool, and close it unless a call is using it."""
        session.is_usable = False
        if session.idle_timer:
            session.idle_timer.cancel()
        if self._sessions.get(session.key) is session:
            del self._sessions[session.key]
            if session.client and session.has_state and not session.is_shared:
                self._evicted_caller_hashes[hash(session.key)] = None
        if not session.call_count:
            session.close()

    async def _close_sessions(self) -> None:
        sessions = list(self._running_sessions)
        for session in sessions:
            self._remove_session(session)
            session.close()
        await asyncio.gather(*(session.task for session in sessions), return_exceptions=True)
