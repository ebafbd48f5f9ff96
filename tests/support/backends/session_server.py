"""An MCP server (protocol 2025-06-18) with sessions and exact numbers. Run as a script, it uses stdio."""

import json
import secrets
import sys
from decimal import Decimal

import msgspec
from aiohttp import web

encode_json = msgspec.json.Encoder(decimal_format="number").encode


def decode_json(content):
    return json.loads(content, parse_float=Decimal)


def build_response(message, basket):
    """The tool `echo` returns its arguments, `add` keeps an item, and `raw` returns its argument as the result."""
    params = message.get("params", {})
    arguments, reply = params.get("arguments"), {"jsonrpc": "2.0", "id": message["id"]}
    match message["method"], params.get("name"):
        case "initialize", _:
            server_info = {"name": "sessions", "version": "1"}
            result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": server_info}
        case "tools/call", "echo":
            result = {"content": [], "structuredContent": arguments}
        case "tools/call", "add":
            basket.append(arguments["item"])
            result = {"content": [], "structuredContent": {"basket": basket}}
        case "tools/call", "raw":
            result = arguments["result"]
        case "tools/call", "gbk":
            result = {"content": [{"type": "text", "text": "陶喆"}]}
            return encode_json(reply | {"result": result}).decode().encode("gbk")
        case _:
            return encode_json(reply | {"error": {"code": -32601, "message": "Method not found"}})
    return encode_json(reply | {"result": result})


class McpSessionServer:
    """Streamable HTTP. Like the TypeScript SDK's example, it answers 400 for a session that it does not know."""

    def __init__(self):
        self.baskets, self.queries = {}, []

    async def handle_request(self, request):
        session_id = request.headers.get("mcp-session-id")
        self.queries.append(request.query_string)
        if request.method != "POST":
            is_closed = request.method == "DELETE" and self.baskets.pop(session_id, None) is not None
            return web.Response(status=200 if is_closed else 405)
        message = decode_json(await request.read())
        if message["method"] == "initialize":
            self.baskets[session_id := secrets.token_hex(8)] = []
        if session_id not in self.baskets:
            error = {"code": -32000, "message": "Bad Request: No valid session ID provided"}
            return web.json_response({"jsonrpc": "2.0", "id": None, "error": error}, status=400)
        if "id" not in message:
            return web.Response(status=202)
        event = b"event: message\ndata: %s\n\n" % build_response(message, self.baskets[session_id])
        return web.Response(body=event, content_type="text/event-stream", headers={"mcp-session-id": session_id})


if __name__ == "__main__":
    for line in sys.stdin.buffer:
        if "id" in (message := decode_json(line)):
            sys.stdout.buffer.write(build_response(message, []) + b"\n")
            sys.stdout.flush()
