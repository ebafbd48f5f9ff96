"""A Python connector with one long-running job."""

import asyncio
from collections.abc import AsyncIterator

import aiohttp
from pydantic import BaseModel, Field

from reach_connector import CallContext, Connector

connector = Connector("shop_reports", version="1.0.0", endpoint="http://127.0.0.1:8100", concurrency_limit=4)
erp: aiohttp.ClientSession
PAGE_DELAY_S = 0.1  # Limits the request rate on the ERP.


class Report(BaseModel):
    rows: int = Field(description="Sales counted.")
    units: int = Field(description="Units sold.")


@connector.lifespan
async def open_erp_session() -> AsyncIterator[None]:
    global erp
    headers = {"Authorization": f"Bearer {connector.secret('SHOP_TOKEN')}"}
    async with aiohttp.ClientSession(connector.endpoint, headers=headers, raise_for_status=True) as erp:
        yield


@connector.tool(
    "report.export", effect="read", group="reports", job=True, examples=["export the sales report", "导出销售报表"]
)
async def export_sales(ctx: CallContext) -> Report:
    """Add up every sale of the year, page by page."""
    checkpoint = ctx.checkpoint or {"next_page": 1, "rows": 0, "units": 0}
    while checkpoint["next_page"]:
        async with erp.get("/sales", params={"page": checkpoint["next_page"]}) as reply:
            page = await reply.json()
        units = sum(row["quantity"] for row in page["rows"])
        checkpoint = {
            "next_page": page["next_page"],
            "rows": checkpoint["rows"] + len(page["rows"]),
            "units": checkpoint["units"] + units,
        }
        ctx.save(checkpoint)
        ctx.progress(page["page"], page["pages"], f"{checkpoint['rows']} sales")
        await asyncio.sleep(PAGE_DELAY_S)
    return Report(rows=checkpoint["rows"], units=checkpoint["units"])
