"""Per-test services on a running platform: a copy of the shop whose ERP has injectable faults, and a job connector."""

import asyncio
import json
import re
import shutil
import sys
import threading
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path

from aiohttp import web
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

import reach_shop
from reach.protocol.intent import compute_reach_id
from reach.protocol.structs import encode
from reach_connector import load_service
from reach_shop.erp.api import create_app
from support.platform import create_unique_name, find_free_port, send_http_request
from support.raw_kafka import RawAgent
from support.waiting import wait_until

SUPPORT_DIRECTORY = Path(__file__).parent
ERP_TOKEN = "the-token-of-a-test-erp"


class ErpServer:
    """The shop's ERP on a thread. Faults are keyed by idempotency key, so that tests can share one server."""

    def __init__(self):
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.faults = {}  # refuse, drop_request, drop_reply, garble, or an Event to wait for.
        self.hidden_keys = set()  # Keys for which the reconcile lookup returns 503.
        self.received_keys = set()
        self.latency_s = {}  # By operation.
        self.after_read = defaultdict(list)  # By (operation, sku): one callback to run after each of the next reads.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)
        app = create_app(ERP_TOKEN)
        app.middlewares.append(self._inject_fault)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)

    @web.middleware
    async def _inject_fault(self, request, handler):
        operation, key = request.match_info.route.name, request.headers.get("Idempotency-Key")
        if operation is None:
            return (
                web.Response(status=503)
                if request.match_info.get("key") in self.hidden_keys
                else await handler(request)
            )
        self.received_keys.add(key)
        await asyncio.sleep(self.latency_s.get(operation, 0))
        fault = self.faults.get(key) or self.faults.get(re.sub(r"\d+$", "*", key or ""))
        if isinstance(fault, threading.Event):
            await asyncio.to_thread(fault.wait, 60)
        if fault == "refuse":
            return web.json_response({"error": "Not today."}, status=409)
        reply = web.Response() if fault == "drop_request" else await handler(request)
        if fault in ("drop_request", "drop_reply"):
            request.transport.abort()
        if reply.text and (changes := self.after_read.get((operation, json.loads(reply.text).get("sku")))):
            await asyncio.to_thread(changes.pop(0))
        return web.json_response({"hold_id": ["not", "text"]}) if fault == "garble" else reply

    def _run_coroutine(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def __enter__(self):
        self._thread.start()
        self._run_coroutine(self._runner.setup())
        self._run_coroutine(web.TCPSite(self._runner, "127.0.0.1", self.port).start())
        self.set_stock("P-1013", 10**9)
        return self

    def __exit__(self, *_):
        self._run_coroutine(self._runner.cleanup())
        self._run_coroutine(self._loop.shutdown_default_executor())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def send_request(self, method, path, body=None):
        return json.loads(send_http_request(method, self.url + path, ERP_TOKEN, body)[1])

    def set_stock(self, sku, units):
        self.send_request("PUT", f"/stock/{sku}", {"available_qty": units})

    def set_price(self, sku, price):
        self.send_request("PUT", f"/prices/{sku}", {"price": price})

    def get_effects(self, key=""):
        return [effect for effect in self.send_request("GET", "/effects") if (effect["key"] or "").startswith(key)]


class PartitionedRawAgent(RawAgent):
    """A raw agent that partitions its intents by id, and reads every partition of its results topic."""

    def __init__(self, platform, name, key):
        super().__init__(platform, name, key)
        self._received = []
        topic = platform.topics.get_results_topic(name)
        self._consumer = Consumer(
            {"bootstrap.servers": platform.env["REACH_KAFKA"], "group.id": "unused", "enable.auto.commit": False}
        )
        partitions = self._consumer.list_topics(topic, 20).topics[topic].partitions
        self._consumer.assign([TopicPartition(topic, index, OFFSET_BEGINNING) for index in partitions])

    def send_intent(self, call_id, **fields):
        value = self.encode_intent(call_id, **fields)
        self.producer.produce(self.topic, value, call_id, headers=[("reach-signature", self.compute_signature(value))])
        assert self.producer.flush(20) == 0

    def poll_results(self):
        while records := self._consumer.consume(1000, 0.02):
            self._received += [json.loads(record.value()) for record in records if not record.error()]
        return self._received

    def wait_for_status(self, call_id, status, times=1):
        """Return the `times`-th result of `call_id` that has `status`, waiting up to 60 s for it."""

        def get_matches():
            matches = [
                result for result in self.poll_results() if (result["id"], result["status"]) == (call_id, status)
            ]
            return matches[times - 1 :]

        return wait_until(get_matches, 60)[0]

    def __exit__(self, *_):
        self._consumer.close()
        super().__exit__()


class PublishedService:
    """A published service, and an agent that may call all of its tools. `service("ping")` returns a tool's id."""

    def __init__(self, platform, path, cleanup):
        self.platform, self.path, self.name, self._cleanup = platform, path, path.stem, cleanup
        self.key = platform.call_api("PUT", "/v1/services", encode(load_service(path).spec), publish=True)["key"]
        self.rule = f"resource:{self.name};approval:none"
        self.agent, self.agent_key = platform.create_agent(self.rule)
        self.client = cleanup.enter_context(platform.create_client(self.agent_key))

    def __call__(self, tool):
        return f"{self.name}.{tool}"

    def start_worker(self, crash_points=None, **env):
        """Start a replica. If `crash_points` is given, even empty, the replica restarts whenever it is killed."""
        options = {} if crash_points is None else {"command": build_crashing_command(crash_points)}
        process = self.platform.create_process(
            "connector", "run", self.path, key=self.key, SHOP_TOKEN=ERP_TOKEN, **options, **env
        )
        return self._cleanup.enter_context(process)

    def create_raw_agent(self):
        return PartitionedRawAgent(self.platform, self.agent, self.agent_key)

    def create_call_id(self):
        """Return a new call id and its idempotency key."""
        call_id = create_unique_name("call")
        return call_id, compute_reach_id(self.agent, call_id)

    def wait_for_result(self, call_id, expected, timeout_s=60):
        """Wait until the result of `call_id` matches `expected`, a status or a predicate, and return it."""
        last_result = []

        def get_matching_result():
            last_result[:] = [result := self.client.result(call_id)]
            return (expected(result) if callable(expected) else result.status == expected) and result

        return wait_until(get_matching_result, timeout_s, 0.2, describe=lambda: f"the result is {last_result[0]!r}")

    def get_job_starts(self, name):
        """Return (pid, checkpoint) for each start of the job `name`."""
        log = self.path.with_name(f"{name}.starts")
        return [tuple(map(int, line.split())) for line in log.read_text().splitlines()] if log.exists() else []

    def release_job(self, name):
        self.path.with_name(f"{name}.go").touch()


def build_crashing_command(crash_points):
    # -P: platform.py must not shadow the standard module.
    return sys.executable, "-P", SUPPORT_DIRECTORY / "crash_injector.py", ",".join(crash_points)


@contextmanager
def publish_shop_service(platform, *, timeout_s=8, start_erp=True, erp=None, edit_manifest=lambda text: text):
    """Publish the shop's tools under a unique service name, without starting a worker."""
    name, erp = create_unique_name("shop"), erp or ErpServer()
    text = (Path(reach_shop.__file__).parent / "shop.yaml").read_text()
    text = re.sub(r"\b(tool|tool_id): ", rf"\1: {name}.", text)
    text = re.sub(r"group: \w+", f"group: {name}", text)
    text = re.sub(r"    probe: .*\n", "", text)
    text = text.replace("    effect: write\n", f"    effect: write\n    timeout_s: {timeout_s}\n")
    text = re.sub(r"max_processing_s: \d+", f"max_processing_s: {timeout_s}", text)
    path = platform.stack.directory / f"{name}.yaml"
    text = text.replace("service_name: shop", f"service_name: {name}").replace("http://127.0.0.1:8100", erp.url)
    path.write_text(edit_manifest(text))
    with ExitStack() as cleanup:
        if start_erp:
            cleanup.enter_context(erp)
        shop = PublishedService(platform, path, cleanup)
        shop.erp = erp
        yield shop


@contextmanager
def publish_job_service(platform):
    """Publish the job connector under a unique service name, without starting a worker."""
    path = shutil.copy(
        SUPPORT_DIRECTORY / "job_connector.py", platform.stack.directory / f"{create_unique_name('lab')}.py"
    )
    with ExitStack() as cleanup:
        yield PublishedService(platform, Path(path), cleanup)
