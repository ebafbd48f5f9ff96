"""A connector that exposes secrets in results, errors and progress. Its service name is its file's stem."""

import asyncio
from pathlib import Path

from reach_connector import CallContext, Connector, ToolError

NAME = Path(__file__).stem
CARD = "4012888877771881"
connector = Connector(NAME, group=NAME)


@connector.tool(f"{NAME}.find", effect="read", sensitive=["card"])
async def find_card() -> dict:
    """Return the card on file."""
    return {"card": CARD, "bank": "First"}


@connector.tool(f"{NAME}.pay", effect="write")
async def submit_payment(reference: str, memo: str = "", authorization_header: str = "") -> dict:
    """Decline every payment, and quote it."""
    raise ToolError(f"Declined {reference} with {authorization_header}")


@connector.tool(f"{NAME}.verify", effect="read")
async def verify_reference(reference: str) -> dict:
    """Raise an exception that the worker logs."""
    raise KeyError(reference)


@connector.tool(f"{NAME}.export", effect="read", job=True, sensitive=["iban"])
async def export_statement(ctx: CallContext, iban: str) -> dict:
    """Report progress until canceled."""
    ctx.progress(1, 2, f"exporting {iban}")
    await asyncio.sleep(120)
    return {}
