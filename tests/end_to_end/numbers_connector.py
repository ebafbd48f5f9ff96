"""Tools that record the numbers they receive. A copy takes its service's name from its file's."""

import asyncio
import itertools
from decimal import Decimal
from pathlib import Path
from typing import Any

from reach_connector import CallContext, Connector, OutcomeUnknown, ToolError

NAME = Path(__file__).stem
connector = Connector(NAME, group=NAME)
released_holds = []
read_counter = itertools.count()


@connector.tool(f"{NAME}.echo", effect="read")
async def echo_values(values: list[Any]) -> dict:
    """Return the values, and the text of each as this process sees it."""
    return {"values": values, "texts": [str(value) for value in values]}


connector.tool(
    f"{NAME}.hold", effect="write", compensate={"tool": f"{NAME}.release", "params": {"values": "result.values"}}
)(echo_values)


@connector.tool(f"{NAME}.release", effect="write")
async def release_hold(values: list[Any]) -> dict:
    """Record what a compensation received."""
    released_holds.append([str(value) for value in values])
    return {}


@connector.tool(f"{NAME}.last_release", effect="read")
async def get_last_release() -> dict:
    """What the last compensation received."""
    return {"texts": released_holds[-1]}


@connector.tool(f"{NAME}.refuse", effect="write")
async def refuse_write() -> dict:
    """Fail, so that a plan compensates."""
    raise ToolError("Refused.")


@connector.tool(f"{NAME}.crash", effect="write")
async def crash_write() -> dict:
    """End as unknown."""
    raise OutcomeUnknown("The connection broke.")


@connector.tool(f"{NAME}.fail_once", effect="read")
async def fail_first_read(values: list[Any]) -> dict:
    """Fail the first call, and echo later ones."""
    if next(read_counter) == 0:
        raise ToolError("Refused.")
    return await echo_values(values)


@connector.tool(f"{NAME}.typed", effect="read")
async def echo_typed(amount: Decimal = Decimal(0), id: int = 0, ratio: float = 0.0) -> dict:
    """Return typed parameters."""
    return {"amount": amount, "id": id, "ratio": ratio}


@connector.tool(f"{NAME}.resume", effect="write", idempotent=True, job=True)
async def resume_job(ctx: CallContext, values: list[Any]) -> dict:
    """Save the values and wait; a later start returns its checkpoint."""
    if ctx.checkpoint is None:
        ctx.save(values)
        ctx.progress(1)
        await asyncio.Event().wait()
    return {"values": ctx.checkpoint}
