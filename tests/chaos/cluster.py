"""Three brokers, PostgreSQL, Redis, two replicas of each worker, and a shop. Workers that exit are not restarted.

Every connection between two of them passes through a proxy, which is named after its server.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import psycopg

from chaos.backend import FaultyErp
from chaos.kafka import KafkaInspector
from reach.dev.process import Process, is_http_ready, wait_all_ready
from reach.dev.services import ADDRESS_VARIABLES
from reach.dev.stack import REACH_COMMAND, Stack
from support.platform import PlatformHarness
from support.proxy import ProxyNetwork, proxy_kafka
from support.service_fixtures import ERP_TOKEN, publish_shop_service

WORKERS = ("hub", "router", "coordinator", "recorder", "connector")
REPLICAS = (1, 2)
MUTATED_COMMAND = (sys.executable, "-P", Path(__file__).with_name("mutations.py"))
HOOK_SECRET_VARIABLE, HOOK_SECRET = "CHAOS_HOOK_SECRET", "whsec_dGhlIHNlY3JldCBvZiBhIHRlc3QgdHJpZ2dlcg=="
SETTINGS = {
    HOOK_SECRET_VARIABLE: HOOK_SECRET,
    **dict.fromkeys(ADDRESS_VARIABLES, ""),  # Never use external servers: the harness kills them.
    "REACH_ENVIRONMENT": "chaos",
    "REACH_RUNTIME__LEASE": "4",  # Short enough for a fault to outlast it.
    "REACH_WEBHOOK__SECRET": "the-secret-of-a-test-webhook",
}


class ChaosCluster:
    """Each connector uses one hub, so a hub failure also disconnects a live worker until its leases expire."""

    def __init__(self, stack, network, options, cleanup):
        self.platform = PlatformHarness(stack)
        self.network = network
        self.kafka = KafkaInspector(stack.env["REACH_KAFKA"])
        self.processes = dict(stack.services.servers)
        self._stack = stack
        self._command = (*MUTATED_COMMAND, options.mutation) if options.mutation else REACH_COMMAND
        listen_addresses = [stack.env["REACH_HUB__LISTEN"], f"127.0.0.1:{stack.services.ports.allocate_port('hub-2')}"]
        self.hub_urls = [
            self._add_proxy(f"hub-{replica}", f"http://{address}")
            for replica, address in zip(REPLICAS, listen_addresses, strict=True)
        ]
        self._addresses = {
            "REACH_KAFKA": ",".join(
                f"127.0.0.1:{network.proxies[broker.name].port}" for broker in stack.services.kafka
            ),
            "REACH_POSTGRES": self._add_proxy("postgres", stack.env["REACH_POSTGRES"]),
            "REACH_REDIS": self._add_proxy("redis", stack.env["REACH_REDIS"]),
        }

        cleanup.callback(self._kill_workers)
        self.platform.run_cli("migrate")
        for replica, listen in zip(REPLICAS, listen_addresses, strict=True):
            self._launch_worker(f"hub-{replica}", ["hub"], REACH_HUB__LISTEN=listen)
        wait_all_ready(self.get_workers("hub"))
        erp = FaultyErp(options.late_commit_s)
        erp_url = self._add_proxy("erp", erp.url)
        edit = partial(_edit_manifest, erp_url=(erp.url, erp_url), max_processing_s=options.max_processing_s)
        self.shop = cleanup.enter_context(publish_shop_service(self.platform, erp=erp, edit_manifest=edit))
        for replica, url in zip(REPLICAS, self.hub_urls, strict=True):
            for role in ("router", "coordinator", "recorder"):
                self._launch_worker(f"{role}-{replica}", [role])
            arguments = ["connector", "run", self.shop.path]
            self._launch_worker(f"connector-{replica}", arguments, self.shop.key, REACH_URL=url, SHOP_TOKEN=ERP_TOKEN)
        wait_all_ready(self.get_workers())

        topics = self.platform.topics
        coordinator_topics = [
            topics.commands,
            topics.steps,
            invocations := topics.get_invocations_topic(self.shop.name),
        ]
        self.groups = {
            topics.get_group_id("router"): [topics.intents],
            topics.get_group_id("coordinator"): coordinator_topics[:2],
            topics.get_connector_group_id(self.shop.name, "1.0.0"): [invocations],
            topics.get_group_id("recorder"): [*coordinator_topics, topics.get_results_topic(self.shop.agent)],
        }

    def get_workers(self, *roles):
        return [process for name, process in self.processes.items() if name.partition("-")[0] in (roles or WORKERS)]

    def fetch_rows(self, query, parameters=None):
        with psycopg.connect(self.platform.env["REACH_POSTGRES"]) as connection:
            return connection.execute(query, parameters).fetchall()

    def _add_proxy(self, name, url):
        port = urlsplit(url).port
        return url.replace(f"127.0.0.1:{port}", f"127.0.0.1:{self.network.add_proxy(name, port).port}")

    def _launch_worker(self, name, arguments, key=None, **env):
        port = self._stack.services.ports.allocate_port(f"{name}-health")
        environment = self.platform.build_environment(key, REACH_HEALTH_LISTEN=f"127.0.0.1:{port}", **env)
        environment |= {variable: address for variable, address in self._addresses.items() if variable in environment}
        ready = partial(is_http_ready, port)
        command = [*self._command, *arguments]
        self.processes[name] = Process(name, command, self._stack.directory, env=environment, ready=ready)
        self.processes[name].start(wait=False)

    def _kill_workers(self):
        run_in_parallel(Process.kill, self.get_workers())


def _edit_manifest(text, erp_url, max_processing_s):
    hold = "      - {name: hold_id, type: string, description: Names the reservation.}\n"
    optional_hold = "      - {<<: *hold, required: false}\n"
    card = "      - {name: card, in: header, type: string, description: The card's number.}\n"
    reference = "      - {name: reference, in: header, type: string, description: Any text.}\n"
    for old, new in (
        erp_url,
        ("max_processing_s: 8", f"max_processing_s: {max_processing_s}"),
        (hold, f"{hold}    sensitive: [hold_id]\n"),
        (optional_hold, f"{optional_hold}{card}{reference}    sensitive: [card]\n"),
    ):
        assert old in text or "max_processing_s" in old, old
        text = text.replace(old, new)
    return text


def run_in_parallel(action, processes):
    with ThreadPoolExecutor(max(len(processes), 1)) as pool:
        list(pool.map(action, processes))


@contextmanager
def start_cluster(directory, options, webhook_url):
    env = {**SETTINGS, "REACH_WEBHOOK__URL": webhook_url}
    with ExitStack() as cleanup:
        network = cleanup.enter_context(ProxyNetwork())
        with proxy_kafka(network):
            stack = cleanup.enter_context(Stack(directory, services_only=True, env=env, brokers=3, usual_ports=False))
        yield ChaosCluster(stack, network, options, cleanup)
