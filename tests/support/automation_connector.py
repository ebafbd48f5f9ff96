"""A connector that appends each call to a file. The service name of a copy is its file name."""

import json
from pathlib import Path

from reach_connector import CallContext, Connector

MODULE_PATH = Path(__file__)
NAME = MODULE_PATH.stem
connector = Connector(NAME, group=NAME)


def record_call(ctx, note):
    with MODULE_PATH.with_name(f"{ctx.agent}.calls").open("a") as calls:
        print(json.dumps({"id": ctx.id, "note": note, "tracestate": ctx.tracestate}), file=calls)
    return {"note": note}


@connector.tool(f"{NAME}.write", effect="write")
async def write(ctx: CallContext, note: str) -> dict:
    """Record a write."""
    return record_call(ctx, note)


@connector.tool(f"{NAME}.read", effect="read")
async def read(ctx: CallContext, note: str) -> dict:
    """Record a read."""
    return record_call(ctx, note)
