"""A connector whose tools report the verified user. The service name of a copy is its file name."""

from pathlib import Path

from reach_connector import CallContext, Connector

NAME = Path(__file__).stem
connector = Connector(NAME, group=NAME)


def get_email(ctx):
    return ctx.identity.email if ctx.identity else None


@connector.tool(f"{NAME}.whoami", effect="read", cache_ttl_s=600)
async def whoami(ctx: CallContext) -> dict:
    """Show the signed-in person's name and groups."""
    return {"email": get_email(ctx), "groups": list(ctx.identity.groups) if ctx.identity else None, "user": ctx.user}


@connector.tool(f"{NAME}.pay", effect="write")
async def pay(ctx: CallContext, note: str = "") -> dict:
    """Pay an invoice."""
    return {"email": get_email(ctx), "note": note}


@connector.tool(f"{NAME}.refund", effect="write")
async def refund(ctx: CallContext) -> dict:
    """Refund an order."""
    return {"email": get_email(ctx)}


@connector.tool(f"{NAME}.dump", effect="read")
async def dump() -> dict:
    """Return a payload that is too large for a record."""
    return {"text": "x" * 900_000}


@connector.tool(f"{NAME}.copy", effect="read")
async def copy(ctx: CallContext, file: dict) -> dict:
    """Store a copy of a file, in upper case."""
    return await ctx.files.write((await ctx.files.read(file, ctx)).upper(), "text/plain", ctx)
