"""A connector that appends each payment to a file of its account, and never deduplicates."""

import asyncio
import os
from decimal import Decimal
from pathlib import Path

from reach_connector import CallContext, Connector, ExactDecimal, OutcomeUnknown

NAME, DIRECTORY = os.environ["WALLET_NAME"], Path(os.environ["WALLET_DIRECTORY"])
connector = Connector(NAME, group=NAME)


def append_payment(account, amount):
    with (DIRECTORY / account).open("a") as payments:
        print(amount, file=payments)


@connector.tool(f"{NAME}.balance", effect="read", examples=["how much is in the wallet"])
async def get_balance(ctx: CallContext, account: str, config: str = "", runtime: str = "") -> dict:
    """The balance of a wallet account."""
    path = DIRECTORY / account
    balance = ExactDecimal(sum(map(Decimal, path.read_text().split())) if path.exists() else 0)
    return {"balance": balance, "user": ctx.user, "echo": config + runtime}


@connector.tool(f"{NAME}.pay", effect="write")
async def send_payment(account: str, amount: Decimal) -> dict:
    """Pay an amount into a wallet account."""
    append_payment(account, amount)
    return {"paid": ExactDecimal(amount)}


@connector.tool(f"{NAME}.wire", effect="write")
async def send_wire(account: str) -> dict:
    """Wire one unit, and lose the bank's reply."""
    append_payment(account, 1)
    raise OutcomeUnknown("The reply was lost.")


@connector.tool(f"{NAME}.audit", effect="read", job=True)
async def run_audit(account: str) -> dict:
    """Audit an account. It ends when the test releases it."""
    while not (DIRECTORY / f"{account}.release").exists():
        await asyncio.sleep(0.02)
    return {"audited": True}
