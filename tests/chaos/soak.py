"""`make soak`: a steady mixed load on a dedicated stack, with a phase of tenfold overload. Memory must not grow.

The run has five equal phases: warm-up, steady, overload, recovery, and steady again. The warm-up also begins with an
overload, because the allocator retains its peak memory.
"""

import argparse
import asyncio
import itertools
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path

import psutil

from reach.dev.services import Services
from reach.protocol.errors import ReachError
from support.platform import start_platform
from support.service_fixtures import publish_job_service
from support.teams import create_connector_team

PHASES = ("warm-up", "steady", "overload", "recovery", "end")
SLOW_S, SLOTS, OVERLOAD = 0.2, 2, 10
SLOW_TTL_S = 5
MAX_GROWTH_MIB, MAX_GROWTH_RATIO = 8, 0.05
PRICE = {"tool": "price.query", "params": {"sku": "P-1013"}}


class SoakLoad:
    def __init__(self, minutes):
        self.phase_s = minutes * 60 / len(PHASES)
        self.started_at = time.monotonic()
        self.outcomes = defaultdict(Counter)
        self.memory = defaultdict(lambda: defaultdict(list))

    @property
    def progress(self):
        """The elapsed time, in phases."""
        return (time.monotonic() - self.started_at) / self.phase_s

    def get_slow_call_rate(self):
        is_overloaded = self.progress < 0.6 or int(self.progress) == PHASES.index("overload")
        return SLOTS / SLOW_S * (OVERLOAD if is_overloaded else 0.2)

    async def send_calls(self, kind, get_rate, call):
        """Start `call` at `get_rate()` per second, regardless of response times (an open-loop load)."""

        async def send_call(number):
            try:
                self.outcomes[kind][(await call(number)).status] += 1
            except ReachError as error:
                self.outcomes[kind][error.code] += 1

        due_at = time.monotonic()
        async with asyncio.TaskGroup() as calls:
            for number in itertools.takewhile(lambda _: self.progress < len(PHASES), itertools.count()):
                calls.create_task(send_call(number))
                due_at += 1 / get_rate()
                await asyncio.sleep(max(due_at - time.monotonic(), 0))

    async def sample_memory(self, workers):
        """Sample the resident memory of `workers` every second. Raise if one exits: a restart would hide growth."""
        processes = {name: psutil.Process(worker.pid) for name, worker in workers.items()}
        while (phase := int(self.progress)) < len(PHASES):
            for name, process in processes.items():
                self.memory[name][PHASES[phase]].append(process.memory_info().rss / 2**20)
            await asyncio.sleep(1)


async def run_load(platform, job_service, slow, workers, minutes):
    key = platform.create_agent(job_service.rule, "resource:prices,stock;action:read")[1]
    async with (
        platform.create_async_client(key, "kafka") as kafka,
        platform.create_async_client(key, "http") as http,
        platform.create_async_client(slow.agent_key, "kafka") as overload_client,
    ):
        assert (await kafka.begin().ask("what does P-1013 cost", wait=120)).final  # The model has loaded.
        steps = [{"id": "a", **PRICE}, {"id": "b", "tool": job_service("note"), "params": {"name": "${steps.a.sku}"}}]
        workload = {
            "reads": (20, lambda n: (http if n % 2 else kafka).begin().invoke(PRICE["tool"], PRICE["params"])),
            "writes": (5, lambda n: kafka.begin().invoke(job_service("note"), {"name": "soak"})),
            "jobs": (2, lambda n: kafka.begin().invoke(job_service("export"), {"size": 1000})),
            "plans": (2, lambda n: http.begin().run(steps)),
            "texts": (1, lambda n: kafka.begin().ask(f"what does P-{1000 + n} cost")),
        }

        def send_slow_call(number):
            action = "get" if number % 5 else "put"
            return overload_client.begin().invoke(f"{slow.name}.{action}", ttl_s=SLOW_TTL_S, wait=60)

        load = SoakLoad(minutes)
        await asyncio.gather(
            load.sample_memory(workers),
            load.send_calls("slow", load.get_slow_call_rate, send_slow_call),
            *(load.send_calls(kind, lambda rate=rate: rate, call) for kind, (rate, call) in workload.items()),
        )
    return load


def report_results(load):
    """Print the measurements of `load`, and return the problems found."""
    problems = []
    print(f"{'MiB resident':<16}{'steady':>9}{'overload':>10}{'end':>9}{'growth':>9}")
    for name, samples in load.memory.items():
        steady, end = (statistics.median(samples[phase]) for phase in ("steady", "end"))
        peak = max(samples["overload"])
        print(f"{name:<16}{steady:>9.1f}{peak:>10.1f}{end:>9.1f}{end - steady:>+9.1f}")
        if (growth := max(peak, end) - steady) > max(MAX_GROWTH_MIB, MAX_GROWTH_RATIO * steady):
            problems.append(f"{name} grew by {growth:.1f} MiB after the warm-up.")
    for kind, outcomes in load.outcomes.items():
        print(f"{kind}: {dict(outcomes)}")
        # Each text is new, so that no cache hides a leak, and most name a product that the shop does not have.
        expected_statuses = ("ok", "confirm", "failed") if kind == "texts" else ("ok",)
        if kind != "slow" and outcomes.keys() - set(expected_statuses):
            problems.append(f"Not all of the {kind} were served.")
    if not 0 < load.outcomes["slow"]["ok"] < load.outcomes["slow"].total() / 2:
        problems.append("The slow connector was not both serving and overloaded.")
    return problems


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    minutes = parser.parse_args().minutes
    if not 1 <= minutes <= 24 * 60:
        parser.error("--minutes must be from 1 to 1440")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="reach-soak-")))
        services = stack.enter_context(Services(directory / "services", usual_ports=False))
        platform = stack.enter_context(start_platform(services, directory / "platform", REACH_RUNTIME__LEASE="15"))
        job_service = stack.enter_context(publish_job_service(platform))
        slow = stack.enter_context(create_connector_team(platform, directory))
        slow.backend.respond = lambda _: time.sleep(SLOW_S)
        tools = slow.build_tool("get"), slow.build_tool("put", method="POST")
        [slow_worker] = slow.run_workers(slow.register("1.0.0", *tools, concurrency_limit=SLOTS))
        workers = {name: worker for name, worker in platform.stack.workers.items() if name != "erp"}
        workers |= {"jobs connector": job_service.start_worker(), "slow connector": slow_worker}
        problems = report_results(asyncio.run(run_load(platform, job_service, slow, workers, minutes)))
    print("\n".join(problems) or "Memory is flat.")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
