"""The Tasks extension. A task is a view of a ledger entry, so every hub answers for it, and hubs store nothing."""

import time
from datetime import UTC, datetime
from typing import Any, Literal

from mcp import MCPError, Method, types

from reach.domain.ledger.entry import REACH_ID, Entry
from reach.protocol.result import Result
from reach.services.hub.mcp.content import build_tool_result, dump_tool_result
from reach.services.hub.mcp.identity import McpCaller, is_own_call
from reach.storage.database import Database
from reach.storage.ledger import queries

TASKS_EXTENSION = "io.modelcontextprotocol/tasks"
PROGRESS_META_KEY = "reach/progress"
MIN_POLL_INTERVAL_S, MAX_POLL_INTERVAL_S = 0.5, 10.0


class TaskParams(types.RequestParams):
    task_id: str


class UpdateTaskParams(TaskParams):
    input_responses: dict[str, Any]


class TaskResult(types.Result):
    result_type: Literal["task", "complete"]
    task_id: str
    status: Literal["working", "completed", "cancelled"]
    status_message: str
    created_at: str
    last_updated_at: str
    ttl_ms: int
    poll_interval_ms: int
    result: dict[str, Any] | None = None


GET_TASK = Method("tasks/get", TaskParams, TaskResult, name_param="taskId")
UPDATE_TASK = Method("tasks/update", UpdateTaskParams, types.Result, name_param="taskId")
CANCEL_TASK = Method("tasks/cancel", TaskParams, types.Result, name_param="taskId")


def supports_tasks(capabilities: types.ClientCapabilities | None) -> bool:
    return capabilities is not None and TASKS_EXTENSION in (capabilities.extensions or ())


def _format_time(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _describe_status(result: Result) -> str:
    if result.final:
        return result.error.message if result.error else "The call succeeded."
    if result.status == "awaiting_approval":
        return "Awaiting an approver."
    if progress := result.progress:
        count = f"{progress.done:.15g}" + (f" of {progress.total:.15g}" if progress.total else "")
        return f"{count}: {progress.message}" if progress.message else count
    return f"{result.status.capitalize()}."


def build_task(entry: Entry, now: float, retention_s: float, *, is_new: bool = False) -> TaskResult:
    """Return the task of `entry`. With `is_new`, it is the answer to `tools/call`, which never carries a result."""
    result = entry.build_result()
    task = TaskResult(
        result_type="task" if is_new else "complete",
        task_id=entry.call.reach_id,
        status="working",
        status_message=_describe_status(result),
        created_at=_format_time(entry.created_at),
        last_updated_at=_format_time(entry.closed_at or now),
        # It counts from the creation, and the ledger keeps an entry for `retention_s` after it closes.
        ttl_ms=int(((entry.closed_at or now) - entry.created_at + retention_s) * 1000),
        poll_interval_ms=int(min(max((now - entry.created_at) / 10, MIN_POLL_INTERVAL_S), MAX_POLL_INTERVAL_S) * 1000),
        _meta={PROGRESS_META_KEY: result.progress.model_dump(exclude_none=True)} if result.progress else None,
    )
    if is_new or not result.final:
        return task
    # `cancelled` has no result, so it would hide the steps of a canceled plan that are still in effect.
    if result.status == "canceled" and not (result.saga and result.saga.attention):
        task.status = "cancelled"
    else:
        task.status, task.result = "completed", dump_tool_result(build_tool_result(result))
    return task


class TaskStore:
    def __init__(self, database: Database, retention_s: float) -> None:
        self._database = database
        self._retention_s = retention_s

    async def find_entry(self, caller: McpCaller, task_id: str) -> Entry | None:
        """Return the entry of `task_id`, or None if it does not exist or belongs to another agent or user."""
        if not REACH_ID.fullmatch(task_id) or "." in task_id:
            return None
        entries = await queries.fetch_entries(self._database, [task_id])
        return next((entry for entry in entries if not entry.is_tombstone and is_own_call(caller, entry.call)), None)

    async def fetch_entry(self, caller: McpCaller, task_id: str) -> Entry:
        """Like `find_entry`, but raises MCPError in place of returning None."""
        if entry := await self.find_entry(caller, task_id):
            return entry
        raise MCPError(types.INVALID_PARAMS, f"You have no task {task_id[:64]!r}; it may have passed its retention.")

    def build_task(self, entry: Entry, *, is_new: bool = False) -> TaskResult:
        return build_task(entry, time.time(), self._retention_s, is_new=is_new)
