"""A stdio transport for the MCP SDK, whose own transport rounds decimals and does not limit line length."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import sys
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import anyio
import structlog
from mcp import types
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage

from reach.protocol import limits
from reach.protocol.json_codec import unmark_json
from reach_connector.manifest.adapters.mcp.decimals import mark_result_decimals

log = structlog.get_logger()
EXIT_TIMEOUT_S = 2.0
STREAM_ERRORS = (anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)


@contextlib.asynccontextmanager
async def open_process(
    command: list[str], env: dict[str, str], directory: Path, scrub: Callable[[str], str], on_exit: Callable[[], None]
) -> AsyncIterator[Any]:
    """Start `command` and yield the SDK's read and write streams. Call `on_exit` when its stdin or stdout closes."""
    # The process gets only the SDK's few safe variables and the manifest's, never the connector's key.
    env = get_default_environment() | env
    program = (sys.platform == "win32" and shutil.which(command[0])) or command[0]  # npx is npx.cmd there.
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        program,
        *command[1:],
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        env=env,
        cwd=directory,
        start_new_session=True,
        limit=limits.PAYLOAD_BYTES,
    )
    incoming, read_stream = anyio.create_memory_object_stream[Any]()
    write_stream, outgoing = anyio.create_memory_object_stream[Any]()
    tasks = [
        asyncio.create_task(_read_messages(process.stdout, incoming)),
        asyncio.create_task(_write_messages(process.stdin, outgoing)),
        asyncio.create_task(_log_lines(process.stderr, scrub)),
    ]
    for task in tasks[:2]:
        task.add_done_callback(lambda _: on_exit())
    try:
        with incoming, read_stream, write_stream, outgoing:
            yield read_stream, write_stream
    finally:
        try:
            await _stop_process(process)
        finally:
            for task in tasks:
                task.cancel()


async def _read_messages(stdout: Any, incoming: Any) -> None:
    with incoming, contextlib.suppress(*STREAM_ERRORS):
        try:
            async for line in stdout:
                if not line.lstrip().startswith(b"{"):
                    continue  # Many servers print a banner.
                if message := _parse_message(line):
                    await incoming.send(SessionMessage(message))
        except ValueError:
            log.warning("mcp server wrote a line that is over the payload limit", limit=limits.PAYLOAD_BYTES)


def _parse_message(line: bytes) -> Any:
    """Return the JSON-RPC message in `line`. A response that cannot be parsed becomes an error for its request."""
    try:
        return types.jsonrpc_message_adapter.validate_json(mark_result_decimals(line), by_name=False)
    except ValueError:
        log.warning("mcp server wrote a line that is not a JSON-RPC message in UTF-8", size=len(line))
    with contextlib.suppress(ValueError, KeyError, RecursionError):
        fields = json.loads(line.decode("latin-1"))  # Every byte is valid there, and only the id is needed.
        if "method" not in fields:
            error = types.ErrorData(code=types.PARSE_ERROR, message="its reply is not valid JSON in utf-8")
            return types.JSONRPCError(jsonrpc="2.0", id=fields["id"], error=error)
    return None


async def _write_messages(stdin: Any, outgoing: Any) -> None:
    with contextlib.suppress(*STREAM_ERRORS):
        async for session_message in outgoing:
            content = session_message.message.model_dump_json(by_alias=True, exclude_unset=True).encode()
            stdin.write(unmark_json(content) + b"\n")
            await stdin.drain()


async def _log_lines(stderr: Any, scrub: Callable[[str], str]) -> None:
    with contextlib.suppress(ValueError):
        async for line in stderr:
            log.info("mcp server stderr", line=scrub(line.decode(errors="replace").rstrip()))


async def _stop_process(process: Any) -> None:
    """Close the stdin of `process`, then send SIGTERM and SIGKILL to its process group until it exits."""
    process.stdin.close()
    try:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), EXIT_TIMEOUT_S)
        if process.returncode is None:
            _send_signal(process, signal.SIGTERM)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), EXIT_TIMEOUT_S)
    finally:
        if process.returncode is None:
            _send_signal(process, getattr(signal, "SIGKILL", signal.SIGTERM))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), EXIT_TIMEOUT_S)


def _send_signal(process: Any, signal_number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        getattr(os, "killpg", os.kill)(process.pid, signal_number)
