"""Benchmark Reach with its default safety settings against its peers, interleaved on the same servers in one run."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime

import psutil
import psycopg
from environment import BENCH_DIRECTORY, open_environment
from load import ARRIVALS_PER_S, EXTENDED_VARIABLE, HIGH_IN_FLIGHT
from rich.console import Console
from rich.table import Table
from targets import TARGETS

# Row name -> the rows that it is compared with.
BASELINES = {
    "read": ["taskiq", "Celery", "echo"],
    "replay": ["read"],
    "HTTP": ["ContextForge"],
    "MCP": ["vmcp", "FastMCP"],
    "write": ["Restate-1", "DBOS-1"],
    "budget": ["write"],
    "plan": ["Restate-3", "DBOS-3"],
}
# Reach and the strongest peer of each row also run the high load and the fixed arrival rate.
EXTENDED_ROWS = {"read", "taskiq", "MCP", "vmcp", "write", "Restate-1", "plan", "Restate-3"}
COLUMNS = {
    "per_s": ("a second", ",.0f"),
    "p50_ms": ("p50 ms", ".2f"),
    "p99_ms": ("p99 ms", ".2f"),
    "high_per_s": (f"a second at {HIGH_IN_FLIGHT:,}", ",.0f"),
    "fixed_rate_p99_ms": (f"p99 ms at {ARRIVALS_PER_S}/s", ".1f"),
    "cpu_us": ("CPU µs a call", ",.0f"),
    "memory_mb": ("MB", ",.0f"),
    "behind_s": ("recorder behind, s", ".2f"),
}
LATEST_RECORDED_AT_QUERY = "select max(at) from calls where status = 'ok'"


def sum_over_process_tree(pid, get_value):
    total = 0
    for process in [root := psutil.Process(pid), *root.children(recursive=True)]:
        with suppress(psutil.Error):
            total += get_value(process)
    return total


def get_cpu_seconds(pids):
    return {
        name: sum_over_process_tree(pid, lambda process: sum(process.cpu_times()[:4])) for name, pid in pids.items()
    }


def measure_target(bench, target, seconds, database, is_extended):
    command = [target.python, target.script, seconds, *target.arguments]
    env = bench.env | {EXTENDED_VARIABLE: "1" if is_extended else ""}
    with subprocess.Popen(command, env=env, cwd=BENCH_DIRECTORY, stdout=subprocess.PIPE) as client:
        pids = {"client": client.pid} | {process.name: process.pid for process in target.processes}
        json.loads(client.stdout.readline())
        cpu_before = get_cpu_seconds(pids)
        row = json.loads(client.stdout.readline())
        if target.is_recorded:
            row["behind_s"] = time.time() - database.execute(LATEST_RECORDED_AT_QUERY).fetchone()[0]
        cpu_us = {
            name: round((total - cpu_before[name]) / row["calls"] * 1e6)
            for name, total in get_cpu_seconds(pids).items()
        }
        # Use the proportional set size, so that pages shared by PostgreSQL's processes count once.
        memory = sum(
            sum_over_process_tree(pid, lambda process: process.memory_full_info().pss) for pid in pids.values()
        )
        row |= {"cpu_us": sum(cpu_us.values()), "memory_mb": memory / 1e6, **json.loads(client.stdout.readline())}
    print("  CPU µs a call:", cpu_us, file=sys.stderr)
    return row


def measure_replay(bench, since):
    """Return the replay throughput over the calls made after `since`, minus the command's start-up time."""

    def run_diff(start):
        started_at = time.perf_counter()
        counts = bench.run_cli("replay", "diff", "--since", start.isoformat(), "--json")
        assert not counts["changed"], counts
        return counts["compared"], time.perf_counter() - started_at

    (calls, elapsed_s), (_, startup_s) = run_diff(since), run_diff(datetime.now(UTC))
    return {"per_s": calls / (elapsed_s - startup_s)}


def run_benchmark(seconds, runs, only, brief):
    with open_environment() as bench, psycopg.connect(bench.env["REACH_POSTGRES"], autocommit=True) as database:
        targets = {name: set_up(bench) for name, set_up in TARGETS.items() if not only or name in only}
        samples = {}

        def record_sample(name, row):
            samples.setdefault(name, []).append(row)
            print(name, {key: round(value, 2) for key, value in row.items()}, file=sys.stderr)

        for _ in range(runs):
            for name, target in targets.items():
                started_at = datetime.now(UTC)
                record_sample(
                    name, measure_target(bench, target, seconds, database, not brief and name in EXTENDED_ROWS)
                )
                if name == "read" and (not only or "replay" in only):
                    record_sample("replay", measure_replay(bench, started_at))
    return {
        name: {key: statistics.median(sample[key] for sample in rows) for key in rows[0]}
        for name, rows in samples.items()
    }


def print_table(rows):
    table = Table("", *(title for title, _ in COLUMNS.values()), "throughput (and p50), as ratios", box=None)
    for name, row in rows.items():
        ratios = [
            f"{row['per_s'] / rows[peer]['per_s']:.2f}"
            + (f" ({row['p50_ms'] / rows[peer]['p50_ms']:.2f})" if "p50_ms" in row else "")
            + f" × {peer}"
            for peer in BASELINES.get(name, ())
            if peer in rows
        ]
        cells = (format(row[key], format_spec) if key in row else "" for key, (_, format_spec) in COLUMNS.items())
        table.add_row(name, *cells, "; ".join(ratios))
    Console(width=210).print(table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", default="4", help="of load, for each row in each run")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=[*TARGETS, "replay"], help="replay needs read")
    parser.add_argument("--brief", action="store_true", help="omit the high load and the fixed arrival rate")
    print_table(run_benchmark(**vars(parser.parse_args())))
