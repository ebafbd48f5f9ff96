"""The load generator of every target. It uses only the standard library, so that peers' environments can run it.

A client prints one JSON line when the timed load starts, one when it ends, and one with its other figures.
"""

import asyncio
import itertools
import json
import os
import statistics
import sys
import time

IN_FLIGHT = 64
HIGH_IN_FLIGHT = 1024
ARRIVALS_PER_S = 200
# If this variable is set, the client also measures HIGH_IN_FLIGHT and ARRIVALS_PER_S.
EXTENDED_VARIABLE = "BENCH_EXTENDED"
PAUSE_S = 0.5  # Lets background work finish, so that it is not charged to the next phase.


def print_json(**fields):
    print(json.dumps(fields), flush=True)


def compute_percentiles_ms(latencies):
    percentiles = statistics.quantiles(latencies, n=100, method="inclusive")
    return percentiles[49] * 1000, percentiles[98] * 1000


async def measure_and_report(send_call):
    """Measure `send_call(n)` for the seconds given in `sys.argv[1]`. `send_call` must verify its own response."""
    seconds, numbers = float(sys.argv[1]), itertools.count()

    async def measure_latency(started_at):
        await send_call(next(numbers))
        return time.perf_counter() - started_at

    async def call_until(deadline):
        latencies = []
        while (started_at := time.perf_counter()) < deadline:
            latencies.append(await measure_latency(started_at))
        return latencies

    async def run_concurrent_load(duration_s, in_flight):
        started_at = time.perf_counter()
        latencies_by_caller = await asyncio.gather(*(call_until(started_at + duration_s) for _ in range(in_flight)))
        calls = sum(map(len, latencies_by_caller))
        return {"calls": calls, "per_s": calls / (time.perf_counter() - started_at)}

    async def run_fixed_rate(duration_s):
        """Return latencies from each call's due time, so that a stall counts for every call that it delays."""
        started_at, calls = time.perf_counter(), []
        for index in range(int(duration_s * ARRIVALS_PER_S)):
            due_at = started_at + index / ARRIVALS_PER_S
            await asyncio.sleep(due_at - time.perf_counter())
            calls.append(asyncio.create_task(measure_latency(min(due_at, time.perf_counter()))))
        return await asyncio.gather(*calls)

    await send_call(next(numbers))
    await run_concurrent_load(seconds / 2, IN_FLIGHT)
    print_json()
    print_json(**await run_concurrent_load(seconds, IN_FLIGHT))
    await asyncio.sleep(PAUSE_S)
    figures = {}
    figures["p50_ms"], figures["p99_ms"] = compute_percentiles_ms(await call_until(time.perf_counter() + seconds / 2))
    if os.environ.get(EXTENDED_VARIABLE):
        _, figures["fixed_rate_p99_ms"] = compute_percentiles_ms(await run_fixed_rate(seconds * 0.75))
        figures["high_per_s"] = (await run_concurrent_load(seconds * 0.75, HIGH_IN_FLIGHT))["per_s"]
        await asyncio.sleep(PAUSE_S)
    print_json(**figures)
