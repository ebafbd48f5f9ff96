"""Measure how the work of each recorder, and of each process of one agent, falls with 1, 2 and 4 replicas of both.

Every round sends the same total rate of reads, so the figures do not depend on having a core for each replica.
"""

import argparse
import asyncio
import itertools
import json
import subprocess
import sys
import time
import urllib.request
from collections import Counter
from contextlib import ExitStack
from functools import partial

import psycopg
import uvloop
from calls import get_cpu_seconds
from environment import open_environment
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console
from rich.table import Table

from reach.dev.ports import LOOPBACK
from reach.dev.process import is_http_ready
from reach.dev.stack import REACH_COMMAND
from reach.kafka.intent_client import IntentClient
from reach_agent import AsyncReachClient

BURST_SIZE = 50
SETTLE_S = 1.0
RECORDED_QUERY = "select count(*) from calls where status = 'ok' and session = %s"
COUNTED_QUERY = "select sum(successes) from call_statistics where span_s = 86400 and agent = chr(10)"
TOTAL_QUERY = "select count(*) from calls where status = 'ok' and kind is not null"


async def run_agent_process(address, rate):
    """For each line of input, `SESSION SECONDS`, send reads at `rate` for that long, and print what that took."""
    counts, handle_record = Counter(), IntentClient.handle_record

    def count_record(client, record):
        counts["records"] += 1
        return handle_record(client, record)

    IntentClient.handle_record = count_record
    async with AsyncReachClient(address) as client:
        while line := await asyncio.to_thread(sys.stdin.readline):
            session_id, seconds = line.split()
            session, started_at, cpu_before = client.begin(session_id), time.perf_counter(), time.process_time()
            counts.clear()
            for burst in range(1, round(float(seconds) * rate / BURST_SIZE) + 1):
                results = await asyncio.gather(*(session.invoke("bench.read", {"n": n}) for n in range(BURST_SIZE)))
                assert [result.payload for result in results] == list(range(BURST_SIZE)), results
                counts["calls"] += BURST_SIZE
                await asyncio.sleep(started_at + burst * BURST_SIZE / rate - time.perf_counter())
            print(json.dumps({**counts, "cpu_s": time.process_time() - cpu_before}), flush=True)


def start_recorder(bench, name):
    port = bench.get_port(name)
    health = {"REACH_HEALTH_LISTEN": f"{LOOPBACK}:{port}", "ready": partial(is_http_ready, port)}
    return bench.start_process(name, *REACH_COMMAND, "recorder", **health)


def fetch_recorded_count(port):
    with urllib.request.urlopen(f"http://{LOOPBACK}:{port}/metrics", timeout=10) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return next(family.samples[0].value for family in families if family.name == "reach_recorded_events")


def send_reads(agents, database, session_id, seconds):
    """Make each of `agents` send reads for `seconds`, wait until all are in the history, and return their reports."""
    for agent in agents:
        print(session_id, seconds, file=agent.stdin, flush=True)
    reports = [json.loads(agent.stdout.readline()) for agent in agents]
    call_count, deadline = sum(report["calls"] for report in reports), time.monotonic() + 60
    time.sleep(SETTLE_S)
    while database.execute(RECORDED_QUERY, [session_id]).fetchone()[0] < call_count:
        assert time.monotonic() < deadline, f"The history lacks some of the {call_count} calls of {session_id}."
        time.sleep(0.5)
    return reports


def measure_round(bench, database, recorders, rate, seconds):
    """Return the records and CPU seconds of each replica, by role, with as many agent processes as `recorders`."""
    replica_count = len(recorders)
    command = [sys.executable, __file__, "--as-agent", f"kafka://{bench.env['REACH_KAFKA']}"]
    command += ["--rate", str(rate / replica_count)]
    options = {"env": bench.env, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    pids = {recorder.name: recorder.pid for recorder in recorders}

    postgres_pids = {"postgres": bench.stack.services.servers["postgres"].pid}

    def read_totals():
        return [(fetch_recorded_count(bench.get_port(name)), cpu_s) for name, cpu_s in get_cpu_seconds(pids).items()]

    with ExitStack() as cleanup:
        agents = [cleanup.enter_context(subprocess.Popen(command, **options)) for _ in recorders]
        # The processes need a few seconds to find a shard each, and the recorders to be assigned the new ones.
        for attempt in range(5):
            reports = send_reads(agents, database, f"warm-up-{replica_count}-{attempt}", 2)
            if attempt and all(report["records"] == report["calls"] for report in reports):
                break
        before, postgres_before = read_totals(), get_cpu_seconds(postgres_pids)["postgres"]
        reports = send_reads(agents, database, f"measured-{replica_count}", seconds)
        differences = [(new[0] - old[0], new[1] - old[1]) for old, new in zip(before, read_totals(), strict=True)]
        postgres_cpu_s = get_cpu_seconds(postgres_pids)["postgres"] - postgres_before
    return {
        "Agent process": [(report["records"], report["cpu_s"]) for report in reports],
        "Recorder": differences,
        "PostgreSQL, for all": [(sum(record_count for record_count, _ in differences), postgres_cpu_s)],
    }


def run_benchmark(rate, seconds):
    with open_environment() as bench, psycopg.connect(bench.env["REACH_POSTGRES"], autocommit=True) as database:
        bench.stack.workers["recorder"].stop()
        recorders, rounds = [], {}
        for replica_count in (1, 2, 4):
            recorders += [start_recorder(bench, f"recorder-{index}") for index in range(len(recorders), replica_count)]
            rounds[replica_count] = measure_round(bench, database, recorders, rate, seconds)
        counts = [database.execute(query).fetchone()[0] for query in (COUNTED_QUERY, TOTAL_QUERY)]
        assert counts[0] == counts[1], f"The statistics count {counts[0]} calls, and the history has {counts[1]}."
    return rounds


def print_table(rounds):
    table = Table("", "Replicas", "Records each", "Share of one", "CPU ms each", "Share of one", box=None)
    for role, replica_count in itertools.product(rounds[1], rounds):
        cells = []
        for values, [baseline], scale in zip(
            zip(*rounds[replica_count][role], strict=True), zip(*rounds[1][role], strict=True), (1, 1000), strict=True
        ):
            cells += [
                " ".join(f"{value * scale:,.0f}" for value in values),
                f"{sum(values) / len(values) / baseline:.2f}",
            ]
        table.add_row(role, str(replica_count), *cells)
    Console(width=140).print(table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=float, default=2000, help="reads a second, over all processes")
    parser.add_argument("--seconds", type=float, default=8, help="of measured load in each round")
    parser.add_argument("--as-agent", metavar="ADDRESS", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_agent:
        uvloop.run(run_agent_process(arguments.as_agent, arguments.rate))
    else:
        print_table(run_benchmark(arguments.rate, arguments.seconds))
