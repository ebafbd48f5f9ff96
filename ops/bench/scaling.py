"""Benchmark each feature through each interface on small and large inputs, to show that cost is at most linear."""

import argparse
import asyncio
import itertools
import json
import secrets
import statistics
import sys
import time
from asyncio.subprocess import PIPE
from contextlib import AsyncExitStack, aclosing
from functools import partial

import aiohttp
import psycopg
import uvloop
from calls import get_cpu_seconds
from environment import BENCH_DIRECTORY, open_environment
from http_client import MCP_META, MCP_VERSION
from load import IN_FLIGHT

from reach.dev.stack import REACH_COMMAND
from reach.protocol.standard_webhooks import sign_webhook
from reach_agent import AsyncReachClient, Plan, ReachClient


async def measure_median_latency(operation, repetitions=30):
    await operation()
    durations = []
    for _ in range(repetitions):
        started_at = time.perf_counter()
        await operation()
        durations.append(time.perf_counter() - started_at)
    return f"{statistics.median(durations) * 1000:,.1f} ms"


async def measure_throughput(operation, count):
    numbers, started_at = iter(range(count)), time.perf_counter()

    async def run_operations():
        for number in numbers:
            await operation(number)

    await asyncio.gather(*(run_operations() for _ in range(IN_FLIGHT)))
    return f"{count / (time.perf_counter() - started_at):,.0f}/s"


def print_metrics(title, metrics):
    print(f"{title:32}", "; ".join(f"{name} {value}" for name, value in metrics.items()), flush=True)


async def assert_ok(call):
    result = await call
    assert result.ok, result
    return result


class ScalingBenchmark:
    def __init__(self, bench, web, kafka_client, http_client, blocking_client):
        self.bench, self.web, self.http_client = bench, web, http_client
        self.kafka, self.http, self.blocking = kafka_client.begin(), http_client.begin(), blocking_client.begin()

    async def call_api(self, method, path, body=None, key="REACH_ADMIN_KEY", headers=None):
        headers = {"Authorization": f"Bearer {self.bench.env[key]}", **(headers or {})}
        async with self.web.request(method, path, json=body, headers=headers) as reply:
            assert reply.ok, await reply.text()
            return await reply.json()

    async def call_mcp(self, method, **params):
        headers = {"MCP-Protocol-Version": MCP_VERSION, "Mcp-Method": method, "Mcp-Name": params.get("name", "")}
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": {**params, "_meta": MCP_META}}
        reply = await self.call_api("POST", "/mcp/direct", body, "REACH_KEY", headers)
        assert "result" in reply and not reply["result"].get("isError"), reply

    async def wait_for_row_count(self, from_clause, count, deadline):
        with psycopg.connect(self.bench.env["REACH_POSTGRES"], autocommit=True) as database:
            while database.execute(f"select count(*) {from_clause}").fetchone()[0] < count:
                assert time.time() < deadline, f"Timed out waiting for {count} rows {from_clause}"
                await asyncio.sleep(0.25)

    async def measure_command(self, *arguments):
        return await measure_median_latency(lambda: asyncio.to_thread(self.bench.run_command, *arguments), 5)

    async def measure_reads(self):
        def send_read(_=0):
            return assert_ok(self.kafka.invoke("bench.read", {"n": 1}))

        return {
            "read": await measure_median_latency(send_read, 300),
            "64 in flight": await measure_throughput(send_read, 8000),
        }

    async def measure_router_stall(self, operation):
        """Await `operation`, and return the longest wait for the router's health endpoint in the meantime."""
        address = self.bench.stack.workers["router"].env["REACH_HEALTH_LISTEN"]
        probe = await asyncio.create_subprocess_exec(
            sys.executable, BENCH_DIRECTORY / "stall_probe.py", address, stdin=PIPE, stdout=PIPE
        )
        await probe.stdout.readline()
        await operation
        output, _ = await probe.communicate(b"stop")
        return f"{float(output) * 1000:,.0f} ms"

    async def measure_stalls(self):
        step = {"id": "a", "tool": "bench.read", "params": {"n": "${size(params.items.map(x, x))}"}}
        operations = {
            "costly plan": partial(self.blocking.run, [step], {"items": list(range(6000))}),
            "intent of 700 kB": partial(self.blocking.invoke, "bench.count", {"items": [{"a": 1}] * 87_000}),
            "the same, invalid": partial(self.blocking.invoke, "bench.count", {"items": [{"a": []}] * 77_000}),
        }
        stalls = {name: await self.measure_router_stall(asyncio.to_thread(call)) for name, call in operations.items()}
        print_metrics("longest router stall", stalls)

    async def measure_start_up(self):
        await asyncio.sleep(10)  # Wait for the broker's JIT compilation.
        stack = self.bench.stack
        pids = {process.name: process.pid for process in (*stack.services.servers.values(), *stack.workers.values())}
        pids["connector"] = self.bench.tools_connector.pid
        before = get_cpu_seconds(pids)
        await asyncio.sleep(20)
        cpu_percent = {name: (total - before[name]) * 5 for name, total in get_cpu_seconds(pids).items()}
        print_metrics(
            "idle, % of a core",
            {name: f"{share:.1f}" for name, share in {"all": sum(cpu_percent.values()), **cpu_percent}.items()},
        )
        imports = {
            name: await self.measure_command(sys.executable, "-c", f"import {name}")
            for name in ("reach", "reach_agent")
        }
        print_metrics("import", imports)
        invoke = await self.measure_command(*REACH_COMMAND, "invoke", "bench.read", "--params", '{"n": 1}')
        print_metrics("commands", {"--help": await self.measure_command(*REACH_COMMAND, "--help"), "invoke": invoke})

    async def measure_payloads(self):
        for _ in range(5):
            await self.measure_reads()  # Warm-up: a new broker is several times slower.
        for effect, size in itertools.product(("read", "write"), (100, 10_000, 500_000)):
            tool, params = f"bench.{effect}_text", {"text": "字x" * (size // 4)}

            async def call_tool(invoke, tool=tool, params=params):
                assert (await invoke(tool, params)).payload == params["text"]

            transports = {
                "Kafka": partial(call_tool, self.kafka.invoke),
                "blocking SDK": partial(call_tool, partial(asyncio.to_thread, self.blocking.invoke)),
                "HTTP": partial(call_tool, self.http.invoke),
                "MCP": partial(self.call_mcp, "tools/call", name=tool.replace(".", "__"), arguments=params),
            }
            print_metrics(
                f"{effect} of {size:,} B each way",
                {name: await measure_median_latency(operation) for name, operation in transports.items()},
            )

    async def measure_plans(self):
        for steps in (10, 100):
            metrics = {}
            for mode in ("sequential", "parallel"):
                plan = Plan(sequential=mode == "sequential")
                for number in range(steps):
                    plan.step(f"s{number}", "bench.write", {"n": number})
                metrics[mode] = await measure_median_latency(lambda plan=plan: assert_ok(self.kafka.run(plan)), 5)
            print_metrics(f"plan of {steps} writes", metrics)

    async def measure_jobs(self):
        open_jobs_query = "select count(*) from ledger where kind = 'job' and status <> 'ok'"
        for count in (1000, 10_000):
            self.bench.tools_connector.stop()
            metrics = {"submit": await measure_throughput(lambda n: self.kafka.submit("bench.write", {"n": n}), count)}
            metrics["list"] = await measure_median_latency(
                lambda: self.call_api("GET", "/v1/ledger?kind=job&status=queued"), 5
            )
            self.bench.tools_connector.start()
            started_at = time.perf_counter()
            with psycopg.connect(self.bench.env["REACH_POSTGRES"], autocommit=True) as database:
                while database.execute(open_jobs_query).fetchone()[0]:
                    await asyncio.sleep(0.2)
            print_metrics(
                f"{count:,} queued jobs", metrics | {"run": f"{count / (time.perf_counter() - started_at):,.0f}/s"}
            )

    async def measure_schedules(self, count=10_000):
        """Measure `count` schedules that are all due in the same second. Each makes one write."""

        async def apply_schedules(schedules):
            body = {
                "files": {"f.json": json.dumps({"schedules": schedules})},
                "prune": True,
                "allow_mass_removal": True,
            }
            await self.call_api("POST", "/v1/configuration", body)

        started_at = time.time()
        tick = int(started_at) + 25
        common = {"cron": time.strftime("%S %M %H * * *", time.gmtime(tick)), "agent": "bench", "tool": "bench.write"}
        await apply_schedules([{**common, "name": f"s{n}", "params": {"n": n}} for n in range(count)])
        metrics = {"apply": f"{time.time() - started_at:.1f} s"}
        conditions = {
            "scheduled": "from schedule_states",
            "tick to last intent": "from firings where state = 'sent'",
            "tick to last outcome": "from firings join ledger using (reach_id) where status = 'ok'",
        }
        for name, condition in conditions.items():
            await self.wait_for_row_count(condition, count, tick + (0 if name == "scheduled" else 120))
            metrics[name] = f"{time.time() - (started_at if name == 'scheduled' else tick):.1f} s"
        metrics["list"] = await measure_median_latency(lambda: self.call_api("GET", "/v1/schedules"), 3)
        print_metrics(f"{count:,} schedules", metrics)
        await apply_schedules([])

    async def measure_undo(self):
        for count in (10, 1000):
            session = self.http_client.begin(f"undo-{count}")
            await measure_throughput(
                lambda n, session=session: assert_ok(session.invoke("bench.reserve", {"n": n})), count
            )
            preview = await measure_median_latency(
                partial(self.call_api, "GET", f"/v1/undo?agent=bench&session=undo-{count}"), 5
            )
            started_at = time.perf_counter()
            await asyncio.to_thread(
                self.bench.run_cli, "undo", "--agent=bench", f"--session=undo-{count}", "--yes", "--json"
            )
            elapsed_s = time.perf_counter() - started_at
            print_metrics(
                f"undo of {count:,} writes", {"preview's first page": preview, "command": f"{elapsed_s:.1f} s"}
            )

    async def measure_triggers(self, count=2000):
        source = {"webhook": {"secret_env": "BENCH_HOOK_SECRET"}}
        common = {"source": source, "agent": "bench", "max_rate": "1000000/h", "max_repeats": "1000000/h"}
        triggers = [
            {**common, "name": "write", "tool": "bench.write", "params": {"n": "${event.n}"}},
            {**common, "name": "subscribe"},
        ]
        await self.call_api("POST", "/v1/configuration", {"files": {"f.json": json.dumps({"triggers": triggers})}})

        async def post_event(trigger, n, text=""):
            event_id, timestamp = secrets.token_hex(8), str(int(time.time()))
            body = json.dumps({"n": n, "text": text}).encode()
            signature = sign_webhook(self.bench.env["BENCH_HOOK_SECRET"].encode(), event_id, timestamp, body)
            headers = {"webhook-id": event_id, "webhook-timestamp": timestamp, "webhook-signature": signature}
            async with self.web.post(f"/hooks/{trigger}", data=body, headers=headers) as reply:
                assert reply.status == 202, await reply.text()

        started_at = time.time()
        metrics = {"accept": await measure_throughput(partial(post_event, "write"), count)}
        ended = f"from firings join ledger using (reach_id) where status = 'ok' and ledger.created_at > {started_at}"
        await self.wait_for_row_count(ended, count, started_at + 120)
        metrics["write"] = f"{count / (time.time() - started_at):,.0f}/s"
        await measure_throughput(partial(post_event, "subscribe"), count)
        async with aclosing(self.http_client.events()) as events:
            started_at = time.perf_counter()
            for _ in range(count):
                await anext(events)
        metrics["one subscriber"] = f"{count / (time.perf_counter() - started_at):,.0f}/s"
        for size in (100, 500_000):
            metrics[f"accept {size:,} B"] = await measure_median_latency(partial(post_event, "write", 0, "x" * size))
        print_metrics(f"{count:,} webhook events", metrics)

    async def measure_rules(self):
        existing_rules = [stored["rule"] for stored in await self.call_api("GET", "/v1/policy")]
        for count in (10, 5000):
            rules = [f"role:{'bench' if n % 5 == 0 else f'r{n % 97}'};tool:t{n}.*;action:read" for n in range(count)]
            started_at = time.perf_counter()
            await self.call_api("PUT", "/v1/policy", {"rules": existing_rules + rules})
            print_metrics(
                f"{count:,} rules", {"apply": f"{time.perf_counter() - started_at:.2f} s", **await self.measure_reads()}
            )

    async def measure_agents(self):
        async with AsyncExitStack() as clients:
            sessions = []

            def send_read(n):
                return assert_ok(sessions[n % len(sessions)].invoke("bench.read", {"n": n}))

            for count in (1, 50, 500):
                while len(sessions) < count:
                    agent = {"kind": "agent", "name": f"agent{len(sessions)}", "roles": ["bench"]}
                    key = (await self.call_api("POST", "/v1/principals", agent))["key"]
                    client = AsyncReachClient(self.bench.env["REACH_URL"], key=key)
                    sessions.append((await clients.enter_async_context(client)).begin())
                await measure_throughput(send_read, 1000)
                await asyncio.sleep(8)  # Wait for the recorder to subscribe to the new topics.
                metrics = {
                    "read": await measure_median_latency(partial(send_read, 0), 300),
                    "64 in flight": await measure_throughput(send_read, 4000),
                }
                print_metrics(f"{count} agents over HTTP", metrics)

    async def measure_tools(self):
        """Measure registration and calls as the catalog grows, while the router embeds the tools in the background."""
        for number, count in enumerate((10, 9990, *[18_000] * 5)):
            tool = {"name": "Look up", "description": "Look a record up.", "group": "bench", "method": "GET"}
            tools = [{**tool, "tool_id": f"s{number}.t{n}", "endpoint": f"/{n}"} for n in range(count)]
            manifest = {"service_name": f"s{number}", "version": "1.0.0", "base_url": "http://127.0.0.1:1"}
            path = self.bench.stack.directory / "many.yaml"
            path.write_text(json.dumps({**manifest, "tools": tools}))
            started_at = time.perf_counter()
            stall = await self.measure_router_stall(
                asyncio.to_thread(self.bench.run_cli, "register", path, "--publish")
            )
            metrics = {"register": f"{count / (time.perf_counter() - started_at):,.0f}/s", "its router stall": stall}
            if total := {0: 10, 1: 10_000, 6: 100_000}.get(number):
                metrics["MCP call"] = await measure_median_latency(
                    partial(self.call_mcp, "tools/call", name="bench__read", arguments={"n": 1})
                )
                started_at = time.perf_counter()
                stall = await self.measure_router_stall(self.call_mcp("tools/list"))
                metrics["first MCP list"] = (
                    f"{(time.perf_counter() - started_at) * 1000:,.0f} ms (router stall {stall})"
                )
                metrics["MCP list"] = await measure_median_latency(partial(self.call_mcp, "tools/list"), 5)
                print_metrics(f"{total:,} tools", metrics | await self.measure_reads())


# Sections do not clean up, so those that add the most data run last.
SECTIONS = [
    "start_up",
    "stalls",
    "payloads",
    "plans",
    "jobs",
    "schedules",
    "undo",
    "triggers",
    "rules",
    "agents",
    "tools",
]


async def run_benchmark(bench, sections):
    url = bench.env["REACH_URL"]
    kafka = f"kafka://{bench.env['REACH_KAFKA']}"
    key = bench.env["REACH_KEY"]
    async with AsyncExitStack() as stack:
        web = await stack.enter_async_context(aiohttp.ClientSession(url, json_serialize=dump_utf8_json))
        clients = [await stack.enter_async_context(AsyncReachClient(address, key=key)) for address in (kafka, url)]
        clients.append(stack.enter_context(ReachClient(kafka, key=key)))
        benchmark = ScalingBenchmark(bench, web, *clients)
        for section in sections:
            await getattr(benchmark, f"measure_{section}")()


dump_utf8_json = partial(json.dumps, ensure_ascii=False)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    only = parser.parse_args().only
    with open_environment() as bench:
        uvloop.run(run_benchmark(bench, only))
