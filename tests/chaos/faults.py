"""The seeded fault schedule and its injector. Faults overlap, but never on one process or on two brokers."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice, product
from typing import NamedTuple

import redis

from chaos.cluster import REPLICAS, WORKERS, run_in_parallel
from chaos.kafka import wait_for_kafka
from chaos.revocations import REVOCATION_METHODS, PermissionRevoker
from reach.dev.process import Process, wait_all_ready

ACTIONS = ("kill", "pause", "restart")
TARGETS = {
    **{role: [f"{role}-{replica}" for replica in REPLICAS] for role in WORKERS},
    "kafka": ["kafka-1", "kafka-2", "kafka-3"],
    "postgres": ["postgres"],
    "redis": ["redis"],
}
NETWORK_ACTIONS = ("partition", "half-open")
# Client role -> the server roles that it connects to. The harness itself is the agent.
SERVERS = {
    "agent": ("kafka", "hub"),
    "hub": ("kafka", "postgres", "redis"),
    "router": ("kafka", "redis"),
    "coordinator": ("kafka", "postgres", "redis"),
    "recorder": ("kafka", "postgres"),
    "connector": ("kafka", "hub", "erp"),
    "kafka": ("kafka",),
}
CONNECTIONS = [(client, server) for client, servers in SERVERS.items() for server in servers]
NETWORK_FAULTS_PER_CYCLE = 5
FAULTS_PER_RESET = 75  # Each reset replays the whole log.


class Fault(NamedTuple):
    action: str
    target: str
    duration_s: float = 0
    server: str | None = None  # For a network fault, the role at the other end.

    @property
    def role(self):
        return self.target.partition("-")[0]

    def __str__(self):
        action = f"{self.action} {self.target}" + (f" from {self.server}" if self.server else "")
        return action + (f" for {self.duration_s:.1f} s" if self.duration_s else "")


RESET = Fault("reset", "groups")


def build_schedule(rng, count, max_duration_s):
    """Return `count` faults in cycles of 15: one for each role, a Redis flush, a revocation, and five network faults.

    Three cycles cover each action for each role, four cover each revocation method, and seven cover each network action
    for each connection.
    """
    resets = -(-count // FAULTS_PER_RESET)
    actions_by_role = {role: rng.sample(ACTIONS, len(ACTIONS)) for role in TARGETS}
    links = list(product(NETWORK_ACTIONS, CONNECTIONS))
    links = cycle(rng.sample(links, len(links)))
    methods = cycle(rng.sample(REVOCATION_METHODS, len(REVOCATION_METHODS)))
    faults = []
    while len(faults) < count - resets:
        cycle_faults = [Fault("flush", "redis"), Fault(next(methods), "backlog")]
        for action, (client, server) in islice(links, NETWORK_FAULTS_PER_CYCLE):
            duration_s = rng.uniform(max_duration_s / 3, max_duration_s) if action == "partition" else 0
            cycle_faults.append(Fault(action, rng.choice(TARGETS.get(client, [client])), duration_s, server))
        for role, actions in actions_by_role.items():
            actions.append(action := actions.pop(0))
            duration_s = {
                "kill": rng.uniform(0, max_duration_s / 2),
                "pause": rng.uniform(0, max_duration_s),
                "restart": 0,
            }
            cycle_faults.append(Fault(action, rng.choice(TARGETS[role]), duration_s[action]))
        faults += rng.sample(cycle_faults, len(cycle_faults))
    del faults[count - resets :]
    for number in range(1, resets + 1):
        faults.insert(count * number // (resets + 1), RESET)
    return faults


class FaultInjector:
    def __init__(self, cluster, history):
        self.injected = []
        self.dead_connection_count = 0
        self._cluster = cluster
        self._revocations = PermissionRevoker(cluster, history)
        self._pool = ThreadPoolExecutor(len(cluster.processes))
        self._active_faults = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._pool.shutdown()

    def get_active_faults(self):
        """Return the faults that are still active. Re-raise the exception of any whose recovery failed."""
        for future in [candidate for candidate in self._active_faults if candidate.done()]:
            del self._active_faults[future]
            future.result()
        return list(self._active_faults.values())

    def can_inject(self, fault):
        def conflicts_with(other):
            if RESET in (fault, other):
                return {fault.role, other.role} <= {RESET.role, "backlog", *WORKERS}
            if "backlog" in (fault.role, other.role):  # It pauses both connectors.
                return {fault.role, other.role} <= {"backlog", "connector"}
            return fault.target == other.target or fault.role == other.role == "kafka"

        return not any(map(conflicts_with, self.get_active_faults()))

    def inject_fault(self, fault):
        self.injected.append(fault)
        self._active_faults[self._pool.submit(self._inject_and_recover, fault)] = fault

    def _inject_and_recover(self, fault):
        if fault == RESET:
            self._reset_groups()
        elif fault.action == "flush":
            with redis.Redis.from_url(self._cluster.platform.env["REACH_REDIS"]) as client:
                client.flushall()
        elif fault.role == "backlog":
            self._revocations.revoke_under_backlog(fault.action)
        elif fault.server:
            self._inject_network_fault(fault)
        else:
            process = self._cluster.processes[fault.target]
            {"kill": process.kill, "pause": process.pause, "restart": process.stop}[fault.action]()
            time.sleep(fault.duration_s)
            process.resume() if fault.action == "pause" else process.start()
        if fault.role == "kafka":
            wait_for_kafka(self._cluster.kafka.is_in_sync)

    def _inject_network_fault(self, fault):
        processes, proxies = self._cluster.processes, self._cluster.network.proxies
        pid = os.getpid() if fault.role == "agent" else processes[fault.target].pid
        links = [(proxy, pid) for name, proxy in proxies.items() if name.partition("-")[0] == fault.server]
        if fault.role == "kafka":  # The other brokers also connect to this one.
            own_proxies = [proxy for name, proxy in proxies.items() if name.startswith(fault.target)]
            links += product(own_proxies, [processes[name].pid for name in TARGETS["kafka"] if name != fault.target])
        if fault.action == "half-open":
            self.dead_connection_count += sum(proxy.make_half_open(pid) for proxy, pid in links)
            return
        for proxy, pid in links:
            proxy.start_partition(pid)
        time.sleep(fault.duration_s)
        for proxy, pid in links:
            proxy.heal_partition(pid)

    def _reset_groups(self):
        members = self._cluster.get_workers("router", "coordinator", "recorder", "connector")
        run_in_parallel(Process.stop, members)
        for group, topics in self._cluster.groups.items():
            wait_for_kafka(partial(self._cluster.kafka.rewind_group, group, topics))
        for process in members:
            process.start(wait=False)
        wait_all_ready(members)
