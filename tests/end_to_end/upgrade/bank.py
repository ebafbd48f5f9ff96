"""A connector that every release can run. It appends each effect to the file that BANK_EFFECTS names.

With BANK_FAULTY set, its jobs hang, its uncertain writes lose their replies, and its lookup is down.
"""

import asyncio
import os
from pathlib import Path

from reach_connector import CallContext, Connector, OutcomeUnknown

connector = Connector("bank", concurrency_limit=8, group="bank")
IS_FAULTY = "BANK_FAULTY" in os.environ


def read_effects():
    return Path(os.environ["BANK_EFFECTS"]).read_text().splitlines()


def record_effect(effect):
    with open(os.environ["BANK_EFFECTS"], "a") as effects:
        print(effect, file=effects)
    return {"effect": effect}


@connector.tool("bank.hold", effect="write", compensate={"tool": "bank.release", "params": {"name": "params.name"}})
async def hold(name: str) -> dict:
    """Set money aside."""
    return record_effect(f"hold {name}")


@connector.tool("bank.release", effect="write")
async def release(name: str) -> dict:
    """Undo a hold."""
    return record_effect(f"release {name}")


@connector.tool("bank.pay", effect="write", sensitive=["card"])
async def pay(name: str, amount: float, card: str = "") -> dict:
    """Pay, after an approval."""
    return record_effect(f"pay {name} {amount}")


@connector.tool("bank.wire", effect="write")
async def wire(name: str) -> dict:
    """A write that nothing can look up."""
    if IS_FAULTY:
        raise OutcomeUnknown("The request was lost.")
    return record_effect(f"wire {name}")


@connector.tool("bank.transfer", effect="write")
async def transfer(name: str) -> dict:
    """A write with a reconcile hook."""
    record_effect(f"transfer {name}")
    raise OutcomeUnknown("The reply was lost.")


@connector.reconcile("bank.transfer")
async def find_transfer(name: str) -> dict | None:
    if IS_FAULTY:
        raise OutcomeUnknown("The lookup is down.")
    return {"effect": f"transfer {name}"} if f"transfer {name}" in read_effects() else None


@connector.tool("bank.settle", effect="write", idempotent=True, job=True)
async def settle(ctx: CallContext, name: str) -> dict:
    """A job of two parts, with a checkpoint between them."""
    if not ctx.checkpoint:
        record_effect(f"first part {name}")
        ctx.save({"parts": 1})
        ctx.progress(1, 2, "第一部分")
    if IS_FAULTY:
        await asyncio.Event().wait()
    return record_effect(f"second part {name}")


@connector.tool("bank.statement", effect="read", job=True)
async def export_statement() -> dict:
    """A result that is too large for a record."""
    return {"text": "账" * 300_000}
