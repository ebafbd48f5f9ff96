"""The table in docs/faults.md, row by row, on servers of this module's own."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psycopg
import pytest

from reach.dev.process import Process
from reach.dev.services import Services
from reach.services.router.router import MAX_READ_CATALOG_AGE_S
from reach_agent import Unavailable
from support.platform import send_http_request, start_platform
from support.service_fixtures import publish_job_service
from support.waiting import wait_until

READ = ("inventory.stock.query", {"sku": "P-1000"})
RATED = ("price.query", {"sku": "P-1000"})
WRITE = ("stock.reserve", {"sku": "P-1001", "quantity": 1})
LONG_WAIT = {"wait": 60, "ttl_s": 120}
SHORT_WAIT = {"wait": 0.5, "ttl_s": 120}
SHORT_STALL_TIMEOUT_PROGRAM = """
import reach.kafka.consumer as consumer, reach.cli.main as cli

consumer.STALL_TIMEOUT_S = 2
cli.main()
"""
DELAYED_READER_PROGRAM = """
import asyncio, sys, reach.kafka.topic_reader as topic_reader, reach.cli.main as cli

class DelayedConsumer(topic_reader.AIOKafkaConsumer):
    async def getmany(self, **options):
        fetched = await super().getmany(**options)
        if any(partition.topic.endswith(".catalog") for partition in self.assignment()):
            await asyncio.sleep({"router": 1.5, "coordinator": 3}[sys.argv[1]])
        return fetched

topic_reader.AIOKafkaConsumer = DelayedConsumer
cli.main()
"""


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with Services(tmp_path_factory.mktemp("servers"), usual_ports=False, environ={}) as running:
        yield running


@pytest.fixture(scope="module")
def platform(servers, tmp_path_factory):
    # Longer than it takes to notice that the hub is gone, as the default is.
    with start_platform(servers, tmp_path_factory.mktemp("platform"), REACH_RUNTIME__LEASE="6") as running:
        yield running


@pytest.fixture(scope="module")
def key(platform):
    return platform.create_agent("resource:stock", "resource:prices;rate:100/s", "resource:checkout;approval:none")[1]


@pytest.fixture
def client(platform, key):
    with platform.create_client(key, "kafka") as client:
        assert client.begin().invoke(*READ, **LONG_WAIT).ok
        yield client


@pytest.fixture
def http_client(platform, key):
    with platform.create_client(key) as client:
        assert client.begin().invoke(*READ, **LONG_WAIT).ok
        yield client


@pytest.fixture
def count_new_effects(platform):
    earlier = len(platform.call_erp("GET", "/effects"))
    return lambda: len(platform.call_erp("GET", "/effects")) - earlier


def test_without_redis_only_rated_calls_are_refused(servers, client):
    ctx = client.begin()
    servers.redis.kill()
    assert [ctx.invoke(*call, **LONG_WAIT).status for call in (READ, RATED, WRITE)] == ["ok", "unavailable", "ok"]
    servers.redis.start()
    wait_until(lambda: ctx.invoke(*RATED).ok)


def test_without_postgres_reads_flow_and_the_rest_waits(servers, platform, key, client, http_client, count_new_effects):
    coordinator = platform.stack.workers["coordinator"]
    coordinator.stop()
    coordinator.command = [sys.executable, "-c", SHORT_STALL_TIMEOUT_PROGRAM, "coordinator"]
    coordinator.start()

    def get_health_status():
        return send_http_request("GET", f"http://{coordinator.env['REACH_HEALTH_LISTEN']}/healthz")[0]

    write = dict(zip(("tool", "params"), WRITE, strict=True))
    earlier = client.begin().invoke(*WRITE, **LONG_WAIT)
    intents = {"write": write, "job": {**write, "background": True}, "plan": {"steps": [{"id": "hold", **write}]}}
    servers.postgres.kill()
    with ThreadPoolExecutor() as pool:
        replies = [
            pool.submit(send_http_request, "POST", f"{platform.url}/v1/intents", key, {"id": name, **intent}, wait=3)
            for name, intent in {**intents, "lookup": {"get": earlier.id}}.items()
        ]
        with pytest.raises(Unavailable, match="PostgreSQL"):
            platform.create_agent()
    assert [json.loads(reply.result()[1])["status"] for reply in replies] == ["pending"] * 4
    assert [caller.begin().invoke(*READ, **LONG_WAIT).status for caller in (client, http_client)] == ["ok", "ok"]
    wait_until(lambda: get_health_status() == 503)  # Its port answers, but its records wait.
    assert count_new_effects() == 1

    servers.postgres.start()
    assert [client.result(name, wait=60).status for name in intents] == ["ok"] * 3
    assert count_new_effects() == 4
    wait_until(lambda: get_health_status() == 200)


def test_without_the_hub_reads_flow_writes_wait_and_leases_last(platform, client, count_new_effects):
    hub = platform.stack.workers["hub"]
    with (
        publish_job_service(platform) as lab,
        platform.create_client(lab.agent_key, "kafka") as lab_client,
        psycopg.connect(platform.env["REACH_POSTGRES"], autocommit=True) as database,
    ):
        lab.start_worker()
        job = lab_client.begin().submit(lab("once"), {"name": "through_the_outage"})
        wait_until(lambda: lab.get_job_starts("through_the_outage"), 60)

        def get_lease():
            return database.execute(
                "select status, due_at from ledger where kind = 'job' and agent = %s", [lab.agent]
            ).fetchone()

        hub.kill()
        held = client.begin().invoke(*WRITE, **SHORT_WAIT)
        last_renewed = get_lease()
        assert wait_until(lambda: (now := get_lease()) != last_renewed and now)[0] == "running"
        assert (held.status, client.begin().invoke(*READ, **LONG_WAIT).status, count_new_effects()) == (
            "pending",
            "ok",
            0,
        )
        too_large = lab_client.begin().invoke(lab("dump"), {"size": 1_000_000}, **LONG_WAIT)
        assert (too_large.status, too_large.error.code) == ("unavailable", "payload_store_down")

        hub.start()
        lab.release_job("through_the_outage")
        ended = job.result(wait=60)
        assert (ended.status, ended.revision) == ("ok", 0)
        assert (client.result(held.id, wait=60).status, count_new_effects()) == ("ok", 1)


def test_without_kafka_callers_are_told_and_workers_resume(servers, platform, client, http_client, count_new_effects):
    def get_error_message(caller):
        with pytest.raises(Unavailable) as raised:
            caller.begin().invoke(*WRITE, **SHORT_WAIT)
        return raised.value.message

    def try_write():
        with suppress(Unavailable):
            return client.begin().invoke(*WRITE, id="afterwards", **LONG_WAIT).ok

    pids = [worker.pid for worker in platform.stack.workers.values()]
    servers.kafka[0].kill()
    with ThreadPoolExecutor() as pool:
        readiness = pool.submit(send_http_request, "GET", f"{platform.url}/readyz")
        assert all("Kafka" in message for message in pool.map(get_error_message, (client, http_client)))
    assert readiness.result()[0] == 503

    servers.kafka[0].start()
    wait_until(try_write, 120)
    assert http_client.begin().invoke(*READ, **LONG_WAIT).ok
    assert count_new_effects() == 1  # What was refused does not arrive later.
    assert [worker.pid for worker in platform.stack.workers.values()] == pids


def test_a_restriction_applies_to_the_next_call_despite_a_lagging_catalog_reader(platform, count_new_effects):
    name, key = platform.create_agent("resource:stock,checkout;approval:none")
    for role in ("router", "coordinator"):
        worker = platform.stack.workers[role]
        worker.stop()
        worker.command = [sys.executable, "-c", DELAYED_READER_PROGRAM, role]
        worker.start()

    def add_rule(rule):
        assert ctx.invoke(*READ, **LONG_WAIT).ok  # So that the router has only just confirmed its catalog.
        platform.call_api("POST", "/v1/policy", {"rule": f"agent:{name};{rule}"})

    with platform.create_client(key, "kafka") as client:
        ctx = client.begin()
        add_rule(f"tool:{WRITE[0]};approval:required")
        assert (
            ctx.run([{"id": "hold", "tool": WRITE[0], "params": WRITE[1]}], **LONG_WAIT).status == "awaiting_approval"
        )
        add_rule(f"tool:{WRITE[0]};effect:deny")
        assert ctx.invoke(*WRITE, **LONG_WAIT).status == "denied"
        add_rule(f"tool:{READ[0]};effect:deny")
        time.sleep(MAX_READ_CATALOG_AGE_S)
        assert ctx.invoke(*READ, **LONG_WAIT).status == "denied"
    assert count_new_effects() == 0


def test_without_kafka_shutdown_still_ends(servers, platform):
    """Must run last, since it restarts nothing. `stop` kills a process that exceeds its grace period."""
    workers = platform.stack.workers
    servers.kafka[0].kill()
    with ThreadPoolExecutor(len(workers)) as pool:
        list(pool.map(Process.stop, workers.values()))
    assert {name: worker.returncode for name, worker in workers.items()} == dict.fromkeys(workers, 0)
