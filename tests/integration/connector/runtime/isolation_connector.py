"""Tools that misuse their context or depend on it. The service name is the file's stem."""

import asyncio
import functools
import itertools
import math
from pathlib import Path

from reach_connector import CallContext, Connector, ToolError

NAME = Path(__file__).stem
connector = Connector(NAME, group=NAME, job_slots=8)
call_counter = itertools.count()


@connector.tool(f"{NAME}.cart", effect="read", cache_ttl_s=60)
async def get_cart(ctx: CallContext) -> dict:
    """The session's cart."""
    return {"session": ctx.session}


@connector.tool(f"{NAME}.price", effect="read", cache_ttl_s=60)
async def get_price(ctx: CallContext) -> dict:
    """A reply that does not depend on the session."""
    return {"call_index": next(call_counter), "agent": ctx.agent}


@connector.tool(f"{NAME}.job", effect="write", job=True)
async def run_job(ctx: CallContext, fault: str, duration_s: float) -> dict:
    """Report something that JSON cannot hold, and outlast the lease."""
    if fault == "nan_progress":
        ctx.progress(math.nan, math.inf)
    elif fault == "surrogate_progress":
        ctx.progress(1, 2, "file \udcff")
    elif fault == "assigned_checkpoint":
        ctx.checkpoint = {"connection": object()}
    elif fault == "nan_checkpoint":
        ctx.save({"ratio": math.nan})
    await asyncio.sleep(duration_s)
    return {"fault": fault}


async def raise_fault(fault: str) -> dict:
    """Fail in a way that cannot be written as JSON."""
    await asyncio.sleep(0.2)  # So that the outcomes share a batch.
    if fault == "surrogate_error":
        raise ToolError("no file \udcff")
    if fault == "numeric_code":
        raise ToolError("no file", code=404)
    if fault == "deep_reply":
        return functools.reduce(lambda inner, _: {"a": inner}, range(220), {})
    return {"fault": fault}


connector.tool(f"{NAME}.write", effect="write")(raise_fault)
connector.tool(f"{NAME}.read", effect="read")(raise_fault)
