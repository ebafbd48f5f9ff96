"""Calls, jobs and plans within one session."""

import asyncio
import hashlib
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, Unpack

from reach.protocol import json_codec, limits
from reach.protocol.errors import InvalidInput, Unavailable
from reach.protocol.intent import Snapshot, validate_call_id
from reach.protocol.result import ToolCard
from reach_agent.calls import DEFAULT_WAIT_S, AsyncJob, AsyncResult, CallOptions, Client, Params
from reach_agent.files import has_oversized_files, upload_inline_files
from reach_agent.plan import Plan
from reach_agent.repair import MAX_REPAIR_ROUNDS, is_repairable, request_corrected_params
from reach_agent.snapshot import SnapshotScope
from reach_agent.tool_budget import DEFAULT_MAX_TOKENS, select_within_budget
from reach_agent.toolbox import AsyncToolbox

OPTION_NAMES = CallOptions.__optional_keys__


def _to_json_value(value: Any) -> Any:
    try:
        return json_codec.to_json_value(value, inf_nan_mode="constants")
    except ValueError as error:
        raise InvalidInput(f"The call cannot be written as JSON: {error}") from None


def _derive_repaired_id(call_id: str) -> str:
    renamed = f"{call_id}:repaired"
    return renamed if len(renamed) <= limits.ID_CHARS else hashlib.sha256(renamed.encode()).hexdigest()


class AsyncSession:
    def __init__(self, client: Client, session_id: str | None, user: str | dict[str, Any] | None) -> None:
        self.session_id = session_id or secrets.token_hex(8)
        self.is_named = session_id is not None
        self._client = client
        self._user = user
        self._snapshot_scope: SnapshotScope | None = None

    async def invoke(self, tool: str, params: Params = None, **options: Unpack[CallOptions]) -> AsyncResult:
        """Call a tool by id. Returns when the result is final or awaits approval, or after `wait` seconds."""
        return await self._make_call({"tool": tool, "params": params}, options)

    async def ask(self, text: str, params: Params = None, /, **options: Unpack[CallOptions]) -> AsyncResult:
        """Call the tool that matches `text`. A write, or an ambiguous match, returns `confirm` with candidates."""
        return await self._make_call({"text": text, "params": params}, options)

    async def submit(self, tool: str | Plan, params: Params = None, **options: Unpack[CallOptions]) -> AsyncJob:
        """Queue a job or start a plan, and return as soon as Reach has accepted or refused it."""
        fields = tool.to_intent_fields() if isinstance(tool, Plan) else {"tool": tool}
        return AsyncJob(self._client, await self._make_call({**fields, "params": params, "background": True}, options))

    async def run(
        self, plan: Plan | dict[str, Any] | list[dict[str, Any]], params: Params = None, **options: Unpack[CallOptions]
    ) -> AsyncResult:
        """Run `plan`. It ends `ok` with each step's payload, or is compensated."""
        fields = (
            plan.to_intent_fields() if isinstance(plan, Plan) else {"steps": plan} if isinstance(plan, list) else plan
        )
        return await self._make_call({"params": params, **fields}, options)

    async def find(self, text: str | None = None, *, tool: str | None = None, limit: int = 5) -> list[ToolCard]:
        """Return the permitted tools that match `text`, best first; or `tool`; or, with neither, the first by name."""
        find = {name: value for name, value in {"text": text, "tool": tool, "limit": limit}.items() if value}
        return [ToolCard.model_validate(card) for card in (await self._query_router({"find": find}))["tools"]]

    async def fetch_cards(self, *tools: str) -> list[ToolCard]:
        """Return the card of each tool id in `tools`. Raises InvalidInput if one is unknown or not permitted."""
        matches = await asyncio.gather(*(self.find(tool=validate_call_id(tool)) for tool in tools))
        if missing := [tool for tool, cards in zip(tools, matches, strict=True) if not cards]:
            raise InvalidInput(f"No tool that this agent may use has the id {', '.join(missing)}.")
        return [cards[0] for cards in matches]

    async def tools(self, task: str, *, max_tokens: int = DEFAULT_MAX_TOKENS, limit: int = 8) -> AsyncToolbox:
        """Return the permitted tools for every step of `task`, best first, for function calling. There may be none.

        Tools are abbreviated to fit in `max_tokens`, and the best is returned even if it does not fit.
        """
        if not (task := task[: limits.TEXT_CHARS]).strip():
            raise InvalidInput("Describe the task, so that tools can be chosen for it.")
        return AsyncToolbox(self, task, select_within_budget(await self.find(task, limit=limit), max_tokens))

    async def result(self, id: str, wait: float = 0) -> AsyncResult:
        """Like the client's `result`, but with a `user_token` another user's call is `pending`."""
        return await self._client.result(id, wait)

    async def cancel(self, id: str) -> AsyncResult:
        """Like the client's `cancel`, but with a `user_token` it cancels only that user's call."""
        return await self._client.cancel(id)

    async def upload(
        self, content: bytes, *, filename: str | None = None, content_type: str | None = None
    ) -> dict[str, str]:
        """Like the client's `upload`, but with a `user_token` the file is that user's."""
        return await self._client.upload(content, filename=filename, content_type=content_type)

    async def download(self, file: Mapping[str, Any]) -> bytes:
        """Like the client's `download`, but with a `user_token` only that user's files are found."""
        return await self._client.download(file)

    async def _query_router(self, fields: dict[str, Any]) -> Any:
        snapshot_fields = {"snapshot": self._snapshot_scope.binding} if self._snapshot_scope else {}
        intent = self._client.build_intent(
            {"session": self.session_id, "ttl_s": DEFAULT_WAIT_S, **snapshot_fields, **fields}
        )
        result = await self._client.send(intent, DEFAULT_WAIT_S)
        if not result.ok:
            error_type = InvalidInput if result.status == "invalid" else Unavailable
            raise error_type(result.error.message if result.error else "The router did not answer in time.")
        return result.payload

    @asynccontextmanager
    async def snapshot(self, join: Snapshot | dict[str, Any] | None = None) -> AsyncIterator[Snapshot]:
        """Read one snapshot for the block: a new one, or another agent's. Raises SnapshotDrift if a recheck differs."""
        if self._snapshot_scope:
            raise InvalidInput("This session is already in a snapshot.")
        snapshot = Snapshot.model_validate(join or await self._query_router({"snapshot": "new"}))
        scope = self._snapshot_scope = SnapshotScope(snapshot, self._send_with_reopening, self._is_read_tool)
        try:
            yield snapshot
            await scope.finish()
        finally:
            self._snapshot_scope = None

    async def _is_read_tool(self, tool: str) -> bool:
        return all(card.effect == "read" for card in await self.find(tool=tool))

    async def _make_call(self, call_fields: dict[str, Any], options: CallOptions) -> AsyncResult:
        fields = {
            name: value for name, value in {"user": self._user, **call_fields, **options}.items() if value is not None
        }
        if options:
            if unknown_options := options.keys() - OPTION_NAMES:
                raise TypeError(
                    f"Unknown option {min(unknown_options)!r}; the options are {', '.join(sorted(OPTION_NAMES))}."
                )
            if "op" in fields:
                if not self.is_named or "id" in fields:
                    raise InvalidInput("op= needs begin(session_id=…), and cannot be combined with id=.")
                fields["id"] = f"{self.session_id}:{fields.pop('op')}"
        wait_s, repair = fields.pop("wait", DEFAULT_WAIT_S), fields.pop("repair", None)
        if "id" not in fields:
            fields["joinable"] = True
        # The session is part of a call's digest, so a generated one would make a business key fail after a restart.
        if self.is_named or "id" not in fields:
            fields["session"] = self.session_id
        if wait_s > 0 and "background" not in fields:
            fields.setdefault("ttl_s", min(wait_s, limits.MAX_TTL_S))
        fields = _to_json_value(fields)
        if "tool" in fields and has_oversized_files(fields.get("params")):
            for card in await self.find(tool=fields["tool"]):
                await upload_inline_files(self._client.upload, fields["params"], card.parameters)
        send = self._snapshot_scope.send_call if self._snapshot_scope else self._send_with_reopening
        result = await send(fields, wait_s)
        if repair is None and self._client.model and is_repairable(result):
            # A write is never guessed: a model changes one only where the caller has passed it as repair=.
            cards = await self.find(tool=result.tool)
            repair = self._client.model if cards and cards[0].effect == "read" else None
        for round_number in range(1, MAX_REPAIR_ROUNDS + 1) if repair else ():
            if (
                not is_repairable(result)
                or (params := await request_corrected_params(fields, result, repair, round_number)) is None
            ):
                break
            # The rejected call used the first id. The next derives from it, so a business key still writes once.
            renamed = {"id": _derive_repaired_id(fields["id"])} if "id" in fields else {}
            fields = {**fields, **renamed, "tool": fields.get("tool", result.tool), "params": _to_json_value(params)}
            result = await send(fields, wait_s)
        if repair and result.error and result.error.fallback:
            result.error = result.error.model_copy(update={"message": result.error.fallback})
        result.bind(self._client, (self, fields))
        return result

    async def _send_with_reopening(self, fields: dict[str, Any], wait_s: float) -> AsyncResult:
        intent = self._client.build_intent(fields)
        result = await self._client.send(intent, wait_s)
        # Reopen an earlier call with this id that never started, unless a person canceled or rejected it.
        is_earlier = result.started is False and result.intent_time not in (None, intent["time"])
        is_stopped = result.status == "canceled" or (result.approval and not result.approval.approved)
        if is_earlier and "id" in fields and "attempt" not in fields and not is_stopped:
            return await self._client.send(self._client.build_intent({**fields, "attempt": result.attempt + 1}), wait_s)
        return result
