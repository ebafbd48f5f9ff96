"""The reads of one `with ctx.snapshot():` block."""

import asyncio
import copy
from collections.abc import Awaitable, Callable
from typing import Any

from reach.protocol.drift import find_drifted_fields
from reach.protocol.errors import ReachError, Unavailable
from reach.protocol.intent import Snapshot, compute_digest
from reach_agent.calls import AsyncResult

RECHECK_WAIT_S = 30.0


class SnapshotDrift(ReachError):
    """A value that the task read has changed. The following write was not sent; restart the task."""

    code = "snapshot_drift"
    retryable = True

    def __init__(self, tool: str, params: dict[str, Any], fields: list[str]) -> None:
        super().__init__(f"{', '.join(fields)} of {tool} changed during the task.")
        self.tool = tool
        self.params = params
        self.fields = fields


class SnapshotScope:
    """Sends the calls of one snapshot block, and rechecks its reads before each write and at the end."""

    def __init__(
        self,
        snapshot: Snapshot,
        send: Callable[[dict[str, Any], float], Awaitable[AsyncResult]],
        is_read_tool: Callable[[str], Awaitable[bool]],
    ) -> None:
        self.binding = snapshot.model_dump(mode="json")
        self._send = send
        self._is_read_tool = is_read_tool
        self._is_read: dict[str, bool] = {}
        self._cached_results: dict[str, AsyncResult] = {}
        self._rechecked_reads: list[tuple[dict[str, Any], list[str], Any]] = []
        self._write_count = 0

    async def send_call(self, fields: dict[str, Any], wait_s: float) -> AsyncResult:
        fields = {**fields, "snapshot": self.binding}
        tools = [step["tool"] for step in fields.get("steps", ())] or [fields.get("tool")]
        for tool in set(tools) - {None} - self._is_read.keys():
            self._is_read[tool] = await self._is_read_tool(tool)
        # Text is never routed to a write.
        if not all(tool is None or self._is_read[tool] for tool in tools):
            return await self._send_write(fields, wait_s)
        digest, write_count = compute_digest(fields), self._write_count
        result = self._cached_results.get(digest) or await self._send(fields, wait_s)
        if result.ok and result.saga and result.saga.restarts:  # It read at a later time than the snapshot's.
            recheck_fields = result.snapshot and result.snapshot.recheck
            raise SnapshotDrift(result.tool or "the plan", fields.get("params", {}), recheck_fields or ["A read"])
        if result.ok and result.snapshot and write_count == self._write_count:
            if result.snapshot.recheck:
                self._rechecked_reads.append((fields, result.snapshot.recheck, copy.deepcopy(result.payload)))
            elif result.snapshot.unchecked:
                return self._cached_results.setdefault(digest, result).model_copy(deep=True)
        return result

    async def _send_write(self, fields: dict[str, Any], wait_s: float) -> AsyncResult:
        checked_count = len(self._rechecked_reads)
        await self._recheck_reads()
        result = None
        try:
            result = await self._send(fields, wait_s)
        finally:
            if result is None or result.started is not False:
                del self._rechecked_reads[:checked_count]  # Any later difference could be caused by this write.
                self._cached_results.clear()
                self._write_count += 1
        return result

    async def finish(self) -> None:
        if not self._write_count:
            await self._recheck_reads()

    async def _recheck_reads(self) -> None:
        reads = list(self._rechecked_reads)
        repeated_calls = [
            {name: value for name, value in fields.items() if name not in ("id", "attempt")} for fields, _, _ in reads
        ]
        results = await asyncio.gather(*(self._send(fields, RECHECK_WAIT_S) for fields in repeated_calls))
        for (fields, recheck_fields, first_payload), result in zip(reads, results, strict=True):
            name = result.tool or "the plan"
            if not result.ok:
                raise Unavailable(f"{name} cannot be read again ({result.status}), so the task is unverified.")
            if changed := find_drifted_fields(recheck_fields, first_payload, result.payload):
                raise SnapshotDrift(name, fields.get("params", {}), changed)
