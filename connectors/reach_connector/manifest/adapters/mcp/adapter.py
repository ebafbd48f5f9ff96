"""The adapter for the tools of an MCP server, over stdio or streamable HTTP."""

import asyncio
import contextlib
import secrets
from typing import Any

import mcp
from mcp import types
from pydantic import ValidationError

from reach.manifest.tool_types import MCP_CONTENT_KEY, McpEntry
from reach.protocol.json_codec import mark_data, remove_markers, unmark_data
from reach_connector.context import CallContext
from reach_connector.errors import BackendTimeout, NotSent, OutcomeUnknown
from reach_connector.manifest.adapters.base import Adapter
from reach_connector.manifest.adapters.evidence import get_json_rpc_evidence
from reach_connector.manifest.adapters.mcp.http_transport import ATTEMPT_KEY, McpAttempt
from reach_connector.manifest.adapters.mcp.sessions import McpSession, McpSessionPool
from reach_connector.service.classification import Evidence, Observation, find_error_field
from reach_connector.service.reply import Reply, UnreadableReplyError
from reach_connector.transport.decoding import parse_json
from reach_connector.transport.http_observation import observe_status

# The specification asks for 404, and many servers that are built on the TypeScript SDK answer 400.
LOST_SESSION_STATUSES = (400, 404)
NEW_SESSION_WARNING = "The earlier session with the MCP server had ended, so any state that it held is gone."


class McpAdapter(Adapter[McpEntry]):
    async def open(self) -> None:
        await super().open()
        tool = self.tool
        settings = (
            tool.command,
            tool.env,
            tool.headers,
            tool.stateless,
            tool.max_sessions,
            tool.session_idle_timeout_s,
        )
        key = ("mcp", self.address, self.credentials.key, tool.ca_file, repr(settings))
        self._pool = self.resources.get_or_create(key, lambda: McpSessionPool(self))
        returns = tool.build_return_schema()
        needs_fields = tool.select or tool.refusal or tool.success or (returns and returns.get("type") != "string")
        self._may_be_json = tool.reply == "auto" and bool(needs_fields)

    async def discover_tools(self, ctx: CallContext) -> tuple[str, list[dict[str, Any]]]:
        """Return the server's name and the tools that it lists."""
        async with self._pool.use_session(ctx) as session:
            client = session.client
            pages = [await client.list_tools()]
            while pages[-1].next_cursor:
                pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
            tools = [tool.model_dump(mode="json", by_alias=True) for page in pages for tool in page.tools]
            return client.server_info.name if client.server_info else "", unmark_data(tools)

    async def call(self, values: dict[str, Any], params: dict[str, Any], ctx: CallContext) -> Reply:
        arguments = mark_data(self.split_values(values)[0])
        observation = await self._call_in_session(arguments, ctx, may_reconnect=True)
        return self.classify_observation(observation)

    async def _call_in_session(self, arguments: dict[str, Any], ctx: CallContext, may_reconnect: bool) -> Observation:
        attempt = McpAttempt(self.build_base_request("POST", self.address, {}, ctx).headers, ctx.user_token)
        async with self._pool.use_session(ctx) as session:
            try:
                observation = self._observe_result(await self._call_tool(session, attempt, arguments, ctx))
            except mcp.MCPError as error:
                if attempt.send_error and not attempt.was_accepted:
                    raise attempt.send_error from error
                observation = _observe_error(error, attempt)
                is_rejected = observation.evidence is Evidence.REJECTION
                if not (is_rejected and session.has_state and observation.status in LOST_SESSION_STATUSES):
                    return observation
                session.is_usable = False
            else:
                if session.is_replacement:
                    observation.reply.warning, session.is_replacement = NEW_SESSION_WARNING, False
                return observation
        return await self._call_in_session(arguments, ctx, may_reconnect=False) if may_reconnect else observation

    async def _call_tool(
        self, session: McpSession, attempt: McpAttempt, arguments: dict[str, Any], ctx: CallContext
    ) -> Any:
        if not session.is_usable and session.task.done():
            raise NotSent("The MCP server ended before the call was sent.")
        token, timeout_s = secrets.token_hex(8), self.get_read_timeout_s(ctx)
        meta = {
            ATTEMPT_KEY: token,
            "traceparent": ctx.traceparent,
            "tracestate": ctx.tracestate,
            "reach/idempotency-key": self.is_write and ctx.reach_id,
        }

        async def record_progress(done: float, total: float | None, message: str | None) -> None:
            ctx.progress(done, total, message and self.resources.secrets.mask_text(remove_markers(message)))
            if ctx.timeout_s is None and token in session.attempts and not deadline.expired():
                deadline.reschedule(asyncio.get_running_loop().time() + timeout_s)

        session.attempts[token] = attempt
        try:
            async with asyncio.timeout(timeout_s) as deadline:
                return await session.client.call_tool(
                    self.tool.tool,
                    arguments,
                    progress_callback=record_progress,
                    meta={key: value for key, value in meta.items() if value},
                )
        except TimeoutError:
            raise BackendTimeout(f"The MCP server did not answer within {timeout_s:g} s.") from None
        except ValidationError as error:
            raise OutcomeUnknown(remove_markers(f"The MCP server's result is not valid: {error}")) from None
        finally:
            del session.attempts[token]

    def _observe_result(self, result: Any) -> Observation:
        structured = unmark_data(result.structured_content)
        blocks = [
            block
            for block in result.content
            if structured is None or not _is_duplicate_of_structured_content(block, structured)
        ]
        text = remove_markers("\n".join(block.text for block in blocks if block.type == "text"))
        if result.is_error:
            # The SDKs set isError for any exception in the tool, and for a result that does not fit its schema.
            data = dict(structured) if isinstance(structured, dict) else {"details": structured}
            if text:
                data |= {"message": text} | ({"details": structured} if structured else {})
            return Observation(Evidence.PERMANENT_ERROR, Reply(data), "The MCP tool reported an error")
        content = unmark_data([block.model_dump(mode="json", by_alias=True, exclude_none=True) for block in blocks])
        if structured is not None:
            record = structured if isinstance(structured, dict) else {"result": structured}
            return Observation(Evidence.SUCCESS, Reply(record | {MCP_CONTENT_KEY: content} if content else structured))
        if any(block.type != "text" for block in blocks):
            return Observation(Evidence.SUCCESS, Reply(content))
        return self._observe_text(text)

    def _observe_text(self, text: str) -> Observation:
        """Return the observation for a text result.

        Text has no media type in MCP, so it is parsed as JSON only if the tool has `reply: json` or expects fields.
        """
        observation = Observation(Evidence.SUCCESS, Reply(text))
        if self.tool.reply == "json" or (self._may_be_json and text.lstrip().startswith(("{", "["))):
            try:
                observation.reply = Reply(parse_json(text))
            except UnreadableReplyError as error:
                observation.decode_error = str(error) if self.tool.reply == "json" else None
        elif self.is_write and self.tool.reply == "auto" and text.lstrip().startswith("{"):
            # The Python SDK sends a tool's plain dict as text, which would hide its error from the classifier.
            with contextlib.suppress(UnreadableReplyError):
                if find_error_field(data := parse_json(text)):
                    observation.reply = Reply(data)
        return observation


def _is_duplicate_of_structured_content(block: Any, structured: Any) -> bool:
    """Return True if `block` is the text form of `structured`, or of a value that a server wrapped in it."""
    if block.type != "text":
        return False
    candidates = [structured]
    if isinstance(structured, dict) and len(structured) == 1:
        [wrapped] = structured.values()
        candidates += [wrapped, *(wrapped if isinstance(wrapped, list) else ())]
    with contextlib.suppress(UnreadableReplyError):
        return block.text in candidates or parse_json(block.text) in candidates
    return False


def _observe_error(error: mcp.MCPError, attempt: McpAttempt) -> Observation:
    if attempt.read_error:
        return Observation(Evidence.PERMANENT_ERROR, Reply(None), f"The MCP call failed: {attempt.read_error}")
    reply = Reply(
        {"code": error.code, "message": remove_markers(error.message), "details": unmark_data(error.error.data)}
    )
    observation = Observation(get_json_rpc_evidence(error.code), reply, "The MCP call failed")
    if attempt.error_response and error.code != types.INVALID_PARAMS:  # Servers send that code with the status 400.
        observation = observe_status(attempt.error_response)
        observation.reply = reply
        if observation.error_code == "not_found":  # The 404 refers to the endpoint, not to a record.
            observation.error_code = None
        if attempt.was_accepted:
            observation.evidence = Evidence.TRANSIENT_ERROR
    elif isinstance(error, mcp.ConnectionClosedError):
        observation.evidence = Evidence.GATEWAY_ERROR
    return observation
