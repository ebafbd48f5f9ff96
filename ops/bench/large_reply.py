"""Measure one 50 MB reply: its time, the memory of the connector and the hub, and the latency of other calls."""

import asyncio
import json
import statistics
import time
from pathlib import Path

import uvloop
from environment import BENCH_DIRECTORY, open_environment
from targets import start_http_backend

from reach.runtime.hub_client import HubClient
from reach.runtime.settings import ConnectionSettings
from reach_agent import AsyncReachClient

MEGABYTE = 1_000_000


def read_memory_mb(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / MEGABYTE


async def measure_reply(bench, tool, processes):
    hub = HubClient(ConnectionSettings.load(url=bench.env["REACH_URL"]), bench.env["REACH_KEY"])

    async def download_reply():
        """Return the payload's size. It is not decoded, which would delay this process's other calls."""
        intent = {"tool": tool, "params": {}}
        result = json.loads(await hub.request("POST", "/v1/intents", intent, query={"wait": 60}, timeout_s=90))
        path = result["payload_url"].removeprefix(hub.url).partition("?")[0]
        return len(await hub.request("GET", path, timeout_s=90))

    async with AsyncReachClient(bench.env["REACH_URL"], key=bench.env["REACH_KEY"]) as client:
        ctx, latencies = client.begin(), []
        await ctx.invoke("web.read", {"n": 0})
        for pid in processes.values():
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
        initial_mb = {name: read_memory_mb(pid, "VmRSS") for name, pid in processes.items()}
        started_at, download = time.perf_counter(), asyncio.create_task(download_reply())
        while not download.done():
            sent_at = time.perf_counter()
            assert (await ctx.invoke("web.read", {"n": 1})).ok
            latencies.append((time.perf_counter() - sent_at) * 1000)
    await hub.close()
    growth = [f"{name} +{read_memory_mb(pid, 'VmHWM') - initial_mb[name]:.0f} MB" for name, pid in processes.items()]
    print(
        f"{tool}: {download.result() / MEGABYTE:.0f} MB in {time.perf_counter() - started_at:.1f} s;",
        *growth,
        f"; other calls p50 {statistics.median(latencies):.0f} ms, max {max(latencies):.0f} ms",
    )


if __name__ == "__main__":
    with open_environment() as bench:
        connector = bench.start_connector(BENCH_DIRECTORY / "web.yaml", "--endpoint", start_http_backend(bench)[1])
        for tool in ("web.export", "web.archive"):
            uvloop.run(measure_reply(bench, tool, {"connector": connector.pid, "hub": bench.stack.workers["hub"].pid}))
