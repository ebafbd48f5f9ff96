"""Benchmark the console, the CLI and replay as the number of recorded calls grows."""

import argparse
import asyncio
import os
import subprocess
import time
from contextlib import AsyncExitStack
from functools import partial

import aiohttp
import psycopg
import uvloop
from environment import open_environment
from scaling import ScalingBenchmark, assert_ok, measure_median_latency, measure_throughput, print_metrics

from reach.dev.stack import REACH_COMMAND
from reach_agent import AsyncReachClient

CALLS_PER_SESSION = 20


def run_replay(bench, *arguments):
    started_at = time.perf_counter()
    command = subprocess.Popen([*REACH_COMMAND, "replay", *arguments], env=bench.env, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(command.pid, 0)
    command.returncode = status
    assert not status, arguments
    return f"{time.perf_counter() - started_at:,.1f} s, {usage.ru_maxrss / 1000:,.0f} MB"


async def measure_lookups(benchmark, size):
    async def get_page(path):
        async with benchmark.web.get(path, allow_redirects=False) as reply:
            assert reply.status == 200, await reply.text()
            await reply.read()

    pages = {"overview": "/", "calls": "/console/calls?tool=bench.read", "session": "/console/trace?id=chat-7"}
    print_metrics(
        f"{size:,} calls, console",
        {name: await measure_median_latency(partial(get_page, path), 10) for name, path in pages.items()},
    )
    paths = {"statistics": "/v1/statistics", "calls": "/v1/calls?tool=bench.read", "session": "/v1/traces?id=chat-7"}
    latencies = {
        name: await measure_median_latency(partial(benchmark.call_api, "GET", path), 10) for name, path in paths.items()
    }
    print_metrics(f"{size:,} calls, HTTP", latencies)
    commands = {"calls": ["calls"], "session": ["trace", "chat-7"]}
    print_metrics(
        f"{size:,} calls, commands",
        {name: await benchmark.measure_command(*REACH_COMMAND, *arguments) for name, arguments in commands.items()},
    )


async def measure_replay(bench, database, size):
    run, path = partial(asyncio.to_thread, run_replay, bench), bench.stack.directory / "calls.jsonl"
    metrics = {"diff": await run("diff", "--fail-on-change"), "export": await run("export", "-o", path)}
    metrics["diff --file"] = await run("diff", "--file", path, "--fail-on-change")
    database.execute("truncate events, calls, call_statistics")
    print_metrics(f"{size:,} calls, replay", metrics | {"rebuild": await run("rebuild")})


async def run_benchmark(bench, sizes):
    async with AsyncExitStack() as stack:
        database = stack.enter_context(psycopg.connect(bench.env["REACH_POSTGRES"], autocommit=True))
        cookies = aiohttp.CookieJar(unsafe=True)  # Accept cookies from an IP address.
        web = await stack.enter_async_context(aiohttp.ClientSession(bench.env["REACH_URL"], cookie_jar=cookies))
        (await web.post("/console/sign-in", data={"key": bench.env["REACH_ADMIN_KEY"]})).release()
        client = AsyncReachClient(f"kafka://{bench.env['REACH_KAFKA']}", key=bench.env["REACH_KEY"])
        await stack.enter_async_context(client)

        def send_read(first, n):
            return assert_ok(client.begin(f"chat-{(first + n) // CALLS_PER_SESSION}").invoke("bench.read", {"n": n}))

        for sent, size in zip([0, *sizes], sizes, strict=False):
            metrics = {"sent": await measure_throughput(partial(send_read, sent), size - sent)}
            started_at = time.perf_counter()
            while database.execute("select count(*) from calls where status = 'ok'").fetchone()[0] < size:
                await asyncio.sleep(0.2)
            print_metrics(
                f"{size:,} calls", metrics | {"all recorded": f"{time.perf_counter() - started_at:.1f} s later"}
            )
            await measure_lookups(ScalingBenchmark(bench, web, None, None, None), size)
            await measure_replay(bench, database, size)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sizes", nargs="+", type=int, default=[10_000, 1_000_000], help="call counts, in ascending order"
    )
    call_counts = parser.parse_args().sizes
    with open_environment() as bench:
        uvloop.run(run_benchmark(bench, call_counts))
