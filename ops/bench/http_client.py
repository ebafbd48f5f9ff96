"""`http_client.py SECONDS DIALECT URL TOOL KEY`: the same aiohttp client for every gateway, so only the gateways
differ.
"""

import json
import secrets
import sys

import aiohttp
import uvloop
from load import measure_and_report

MCP_VERSION = "2026-07-28"
MCP_META = {"io.modelcontextprotocol/protocolVersion": MCP_VERSION, "io.modelcontextprotocol/clientCapabilities": {}}


def build_tool_call(tool, n, **extra_params):
    return {
        "jsonrpc": "2.0",
        "id": n,
        "method": "tools/call",
        "params": {"name": tool, "arguments": {"n": n}, **extra_params},
    }


# Dialect -> (request builder, function that extracts the number from the response).
DIALECTS = {
    "intent": (lambda tool, n: {"tool": tool, "params": {"n": n}}, lambda reply: reply["payload"]["n"]),
    "rpc": (build_tool_call, lambda reply: json.loads(reply["result"]["content"][0]["text"])["n"]),
    "mcp": (
        lambda tool, n: build_tool_call(tool, n, _meta=MCP_META),
        lambda reply: reply["result"]["structuredContent"]["payload"],
    ),
    "restate": (lambda _, n: n, lambda reply: reply),
}


async def main(dialect, url, tool, key):
    build_request, extract_number = DIALECTS[dialect]
    headers = {"Authorization": f"Bearer {key}", "Accept": "application/json, text/event-stream"}
    if dialect == "mcp":
        headers |= {"MCP-Protocol-Version": MCP_VERSION, "Mcp-Method": "tools/call", "Mcp-Name": tool}
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(
        connector=connector, headers=headers, cookie_jar=aiohttp.DummyCookieJar()
    ) as session:

        async def send_call(n):
            # The key makes a retry safe, as a call's id does in Reach.
            call_headers = {"Idempotency-Key": secrets.token_hex(12)} if dialect == "restate" else None
            async with session.post(url, json=build_request(tool, n), headers=call_headers) as response:
                body = await response.read()
            assert response.ok and extract_number(json.loads(body)) == n, body

        await measure_and_report(send_call)


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[2:]))
