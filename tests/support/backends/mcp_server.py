"""A stock server built on the MCP SDK. Run as a module, it uses stdio."""

import asyncio
import os
import sys
from typing import Any

from mcp import MCPError, types
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError

from support.backends import SLOW_RESPONSE_S, CrashError, FailedAfterCommitError, RejectedError, StockService


def create_mcp_server():
    server, stock = MCPServer("stock", log_level="CRITICAL"), StockService()

    @server.tool()
    async def lookup(sku: str, ctx: Context) -> dict[str, Any]:
        if sku == "exit":
            os._exit(1)
        await asyncio.sleep(SLOW_RESPONSE_S * sku.startswith("slow"))
        meta, request = ctx.request_context.meta or {}, ctx.request_context.request
        headers = {"idempotency-key": meta.get("reach/idempotency-key"), "traceparent": meta.get("traceparent")}
        try:
            return stock.lookup(sku, request.headers if request else headers | {"authorization": os.getenv("LOGIN")})
        except RejectedError as error:
            raise ToolError(str(error)) from None
        except CrashError as error:
            raise MCPError(types.INTERNAL_ERROR, str(error)) from None
        except FailedAfterCommitError as error:
            if str(error) == "invalid_params":  # What the low-level server makes of a handler's ValidationError.
                raise MCPError(types.INVALID_PARAMS, "Invalid request parameters") from None
            if str(error) == "mistyped_result":
                return 7
            raise

    basket = []

    @server.tool()
    def add_to_basket(item: str) -> dict[str, Any]:
        basket.append(item)
        return {"basket": basket, "pid": os.getpid()}

    @server.tool()
    async def export(size: int, ctx: Context) -> str:
        for done in range(4):
            await ctx.report_progress(done + 1, 4, "exporting")
        return "x" * size

    @server.tool()
    def environment() -> list[str]:
        print("signing in with", os.getenv("LOGIN"), file=sys.stderr, flush=True)
        return sorted(os.environ)

    return server


if __name__ == "__main__":
    create_mcp_server().run()
