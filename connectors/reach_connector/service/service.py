"""A service: the lifecycle of a connector's tools, and their dispatch by id."""

import asyncio
import secrets
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from typing import Any, Protocol

from reach.manifest import Manifest
from reach.protocol.errors import InvalidInput, ReachError
from reach.protocol.result import Outcome
from reach.protocol.tool import ServiceSpec
from reach.runtime.tracing import describe_tool_span, is_tracing, start_span
from reach_connector.context import CallContext
from reach_connector.errors import BackendTimeout, ToolError
from reach_connector.service.bound_tool import BoundTool, ToolRunner
from reach_connector.service.secrets import SecretRegistry

DEFAULT_TIMEOUT_S = 8.0


class ToolProvider(Protocol):
    """The source of a service's tools: a manifest or a Python connector."""

    @property
    def runners(self) -> Mapping[str, ToolRunner]: ...

    @property
    def user_auth(self) -> Mapping[str, Any]:
        """The UserOAuth2 plugin of each tool that has `on_behalf_of`, by tool id."""

    async def open(self, stack: AsyncExitStack, secrets: SecretRegistry) -> None: ...


class Service:
    """The tools of one connector. Construction reads no secret and opens no connection; `open` does both."""

    def __init__(
        self, spec: ServiceSpec, notes: list[str], backend: ToolProvider, manifest: Manifest | None = None
    ) -> None:
        self.spec = spec
        self.notes = notes
        self.manifest = manifest
        self.secrets = SecretRegistry()
        self.backend = backend
        self._tools = {
            tool.tool_id: BoundTool(tool, backend.runners[tool.tool_id], self.secrets)
            for tool in spec.tools
            if not tool.plan
        }
        self._stack = AsyncExitStack()

    async def open(self) -> None:
        """Read secrets and create clients. A missing secret raises InvalidInput; an unreachable backend does not."""
        self.secrets.add_environment_secrets()
        try:
            await self.backend.open(self._stack, self.secrets)
        except Exception as error:
            await self.close()
            reason = error.message if isinstance(error, ReachError) else f"{type(error).__name__}: {error}"
            raise InvalidInput(self.secrets.mask_text(f"{self.spec.service_name} cannot start. {reason}")) from None

    async def close(self) -> None:
        await self._stack.aclose()

    async def __aenter__(self) -> Service:
        await self.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def call(self, tool_id: str, params: dict[str, Any], ctx: CallContext) -> Outcome:
        """Run one attempt of `tool_id` and return its `ok` outcome.

        Raises ToolError, NotSent, Throttled, OutcomeUnknown or BackendTimeout, with secrets masked.
        """
        if not is_tracing():
            return await self._get_tool(tool_id).run(params, ctx)
        parent, (name, attributes) = ctx.traceparent, describe_tool_span(tool_id, ctx.id, ctx.reach_id)
        with start_span(
            name, parent, attributes | {"reach.agent": ctx.agent}, tracestate=ctx.tracestate
        ) as ctx.traceparent:
            try:
                return await self._get_tool(tool_id).run(params, ctx)
            finally:
                ctx.traceparent = parent

    async def reconcile(self, tool_id: str, params: dict[str, Any], ctx: CallContext) -> Outcome | None:
        """Run the reconcile hook of `tool_id`. Return the write's outcome, or None if the backend has no record of it.

        Raises ToolError or OutcomeUnknown if the lookup is inconclusive.
        """
        return await self._get_tool(tool_id).reconcile(params, ctx)

    async def probe(self, tool_id: str, on_timeout: Callable[[float], None] | None = None) -> str | None:
        """Run the probe of `tool_id`. Return None if the reply matches `returns`, else a description of the failure.

        `on_timeout` is called with the timeout in seconds if the backend may still be processing the probe.
        """
        tool = self._get_tool(tool_id)
        if tool.spec.probe is None:
            return None
        timeout_s = tool.spec.timeout_s or DEFAULT_TIMEOUT_S
        ctx = CallContext(reach_id=secrets.token_hex(16), agent="probe", timeout_s=timeout_s, is_probe=True)
        try:
            async with asyncio.timeout(timeout_s):
                await tool.run(dict(tool.spec.probe.params), ctx, requires_all_fields=True)
        except TimeoutError:
            ctx.canceled = True
        except ReachError as error:
            if on_timeout and isinstance(error, BackendTimeout):
                on_timeout(timeout_s)
            return error.message
        if on_timeout and ctx.canceled:
            on_timeout(timeout_s)
        return f"No answer within {timeout_s:g} s." if ctx.canceled else None

    def _get_tool(self, tool_id: str) -> BoundTool:
        if tool_id not in self._tools:
            raise ToolError(
                f"{self.spec.service_name} {self.spec.version} does not run {tool_id}.", code="unknown_tool"
            )
        return self._tools[tool_id]
