"""The results that an agent receives for a backend's replies, through the whole platform."""

import asyncio
import base64
import random

from aiohttp import web

from reach_agent import Plan
from support.backends.servers import serve_handler

FILE_CONTENT = random.Random(0).randbytes(3_000_000)


async def test_a_login_page_a_field_error_and_a_large_file_reach_the_agent_as_they_are(team):
    paths = []

    async def handle(request):
        paths.append(request.path)
        if request.path == "/pay":
            return web.Response(text="<html>Please sign in</html>", content_type="text/html")
        if request.path == "/order":
            return web.json_response({"detail": [{"loc": ["body", "qty"], "msg": "Field required"}]}, status=422)
        return web.Response(body=FILE_CONTENT, content_type="application/pdf")

    def check_results(address):
        writes = [team.build_tool(action, method="POST", returns=None) for action in ("pay", "ship", "order")]
        team.run_workers(team.register("1.0.0", team.build_tool("invoice", returns=None), *writes, base_url=address))

        plan = Plan(sequential=True)
        for action in ("pay", "ship"):
            plan.step(action, f"{team.name}.{action}")
        plan_result = team.client.begin().run(plan)
        assert (plan_result.saga.state, plan_result.saga.steps["pay"], paths) == (
            "needs_attention",
            "unknown",
            ["/pay"],
        )

        order_result = team.call("order")
        assert (order_result.status, order_result.error.fields) == ("failed", {"qty": "Field required"})

        invoice_result = team.call("invoice")
        assert invoice_result.payload_url
        assert base64.b64decode(invoice_result.payload["base64"]) == FILE_CONTENT

    async with serve_handler(handle) as address:
        await asyncio.to_thread(check_results, address)


async def test_a_large_list_is_trimmed_in_slices_for_reads_writes_and_pages(team):
    rows = [{"id": index, "note": "行" * 30, "internal": "x"} for index in range(20_000)]
    expected = [{"id": row["id"], "note": row["note"]} for row in rows]

    async def handle(request):
        items = [*rows, {"id": "text"}] if request.path == "/drifting" else rows
        return web.json_response({"items": items, "total": len(items) + (request.path == "/page")})

    def check_results(address):
        returns = [{"name": "id", "type": "integer"}, {"name": "note", "type": "string"}]
        keys = {"select": "items", "returns": returns}
        paging = {"style": "offset", "items": "items", "total": "total", "max_pages": 1}
        tools = [team.build_tool(action, **keys) for action in ("export", "drifting")]
        tools += [team.build_tool("page", paging=paging, **keys), team.build_tool("archive", method="POST", **keys)]
        team.run_workers(team.register("1.0.0", *tools, base_url=address))

        for action, is_partial in (("export", False), ("archive", False), ("page", True)):
            result = team.call(action)
            assert (result.status, bool(result.partial), bool(result.payload_url)) == ("ok", is_partial, True)
            assert result.payload == expected
        assert team.call("drifting").error.code == "schema_drift"

    async with serve_handler(handle) as address:
        await asyncio.to_thread(check_results, address)
