"""`http_backend.py PORT` serves a no-op backend for the gateways to call, over plain HTTP and over MCP.

An MCP framework would cost more than the gateway in front of it, so the three methods are answered directly.
"""

import sys

import uvloop
from aiohttp import web
from http_client import MCP_VERSION

READ_TOOL = {"name": "read", "inputSchema": {"type": "object", "properties": {"n": {"type": "integer"}}}}
MCP_RESULTS = {
    "server/discover": lambda _: {"supportedVersions": [MCP_VERSION], "capabilities": {"tools": {}}},
    "tools/list": lambda _: {"tools": [READ_TOOL]},
    "tools/call": lambda params: {
        "content": [{"type": "text", "text": str(params["arguments"]["n"])}],
        "structuredContent": {"payload": params["arguments"]["n"]},
    },
}


async def echo_request(request):
    return web.json_response(await request.json())


async def export_records(_):
    record = b'{"id":123456,"note":"%s","amount":19.99,"tags":["a","b"]}' % (b"n" * 70)
    return web.json_response(body=b'{"rows":[%s]}' % b",".join([record] * (50_000_000 // len(record))))


async def answer_mcp_request(request):
    message = await request.json()
    result = MCP_RESULTS[message["method"]](message.get("params")) | {"resultType": "complete"}
    return web.json_response({"jsonrpc": "2.0", "id": message["id"], "result": result})


if __name__ == "__main__":
    app = web.Application()
    app.router.add_post("/read", echo_request)
    app.router.add_route("*", "/export", export_records)
    app.router.add_post("/mcp", answer_mcp_request)
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=None, loop=uvloop.new_event_loop())
