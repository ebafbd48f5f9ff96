"""A connector whose jobs a test can observe and block. The service name of a copy is its file name."""

import asyncio
import os
import signal
from pathlib import Path

from reach_connector import CallContext, Connector

MODULE_PATH = Path(__file__)
NAME = MODULE_PATH.stem
connector = Connector(NAME, concurrency_limit=8, group=NAME)


def record_start(name, checkpoint=None):
    with MODULE_PATH.with_name(f"{name}.starts").open("a") as starts:
        print(os.getpid(), checkpoint or 0, file=starts)


async def wait_for_release(name):
    while not MODULE_PATH.with_name(f"{name}.go").exists():
        await asyncio.sleep(0.05)


@connector.tool(f"{NAME}.count", effect="write", idempotent=True, job=True)
async def count(ctx: CallContext, name: str) -> dict:
    """Count to three, wait to be released, and count on to five."""
    record_start(name, ctx.checkpoint)
    for number in range((ctx.checkpoint or 0) + 1, 6):
        if number > 3:
            await wait_for_release(name)
        ctx.save(number)
        ctx.progress(number, 5, f"[bold]{number} counted")
        await asyncio.sleep(0.05)
    return {"counted": 5}


@connector.tool(f"{NAME}.once", effect="write", job=True)
async def once(name: str) -> dict:
    """A job that must never be repeated."""
    record_start(name)
    await wait_for_release(name)
    return {"name": name}


@connector.tool(f"{NAME}.poison", effect="read", job=True)
async def poison(name: str) -> dict:
    """Kill the worker."""
    record_start(name)
    os.kill(os.getpid(), signal.SIGKILL)
    return {}


@connector.tool(f"{NAME}.export", effect="read", job=True)
async def export(size: int) -> dict:
    """A result of any size."""
    return {"text": "é" * (size // 2)}


@connector.tool(f"{NAME}.ping", effect="read")
async def ping() -> dict:
    """A short read."""
    return {"pong": True}


@connector.tool(f"{NAME}.note", effect="write")
async def note(name: str) -> dict:
    """A short write."""
    record_start(name)
    return {"name": name}


@connector.tool(f"{NAME}.dump", effect="read")
async def dump(size: int) -> dict:
    """A short read with a result of any size."""
    return {"text": "x" * size}
