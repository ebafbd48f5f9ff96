"""`peer_fastmcp.py PORT` serves one FastMCP tool. `PORT PROXY_PORT` serves a proxy for it, with one shared session."""

import sys

import uvloop
from fastmcp import Client, FastMCP
from fastmcp.server import create_proxy

backend = FastMCP("bench")


@backend.tool
async def read(n: int) -> dict[str, int]:
    return {"payload": n}


async def run_server(server, port):
    options = {"show_banner": False, "log_level": "error", "uvicorn_config": {"access_log": False}}
    await server.run_http_async(port=int(port), json_response=True, stateless_http=True, **options)


async def run_proxy(backend_port, port):
    async with Client(f"http://127.0.0.1:{backend_port}/mcp") as session:
        await run_server(create_proxy(session), port)


if __name__ == "__main__":
    uvloop.run(run_proxy(*sys.argv[1:]) if sys.argv[2:] else run_server(backend, sys.argv[1]))
