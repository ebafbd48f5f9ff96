"""A Redis cluster and a Sentinel group on loopback."""

from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from redis import Redis
from redis.crc import REDIS_CLUSTER_HASH_SLOTS

from reach.dev import toolchain
from reach.dev.process import Process
from support.ports import is_listening, reserve_free_port
from support.waiting import wait_until

PASSWORD = "server-password"
SENTINEL_PASSWORD = "sentinel-password"


class RedisNode(NamedTuple):
    port: int
    process: Process
    client: Redis


def _start_node(stack, directory, *config_lines, password=PASSWORD, arguments=()):
    port = reserve_free_port(stack)
    home = directory / f"redis-{port}"
    home.mkdir()
    common = ["bind 127.0.0.1", f"port {port}", f"requirepass {password}", "locale-collate C"]
    (home / "redis.conf").write_text("\n".join([*common, *config_lines, ""]))
    command = [toolchain.redis(), "redis.conf", *arguments]
    process = Process(home.name, command, directory, cwd=home, ready=lambda: is_listening(port), grace_s=0)
    stack.enter_context(process)
    client = stack.enter_context(Redis("127.0.0.1", port, password=password, decode_responses=True))
    return RedisNode(port, process, client)


def _format_hosts(nodes):
    return ",".join(f"127.0.0.1:{node.port}" for node in nodes)


@contextmanager
def run_redis_cluster(directory, node_count=3):
    """Yield the URL and the nodes of a cluster of `node_count` primaries."""
    with ExitStack() as stack:
        bus_ports = [reserve_free_port(stack) for _ in range(node_count)]
        nodes = [_start_node(stack, directory, "cluster-enabled yes", f"cluster-port {port}") for port in bus_ports]
        for index, node in enumerate(nodes):
            first, end = (REDIS_CLUSTER_HASH_SLOTS * bound // node_count for bound in (index, index + 1))
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", first, end - 1)
            node.client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
        for index, node in enumerate(nodes):
            for other, bus_port in zip(nodes[:index], bus_ports, strict=False):
                node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", other.port, bus_port)
        wait_until(lambda: all(node.client.cluster("info")["cluster_state"] == "ok" for node in nodes))
        yield f"redis+cluster://:{PASSWORD}@{_format_hosts(nodes)}", nodes


@contextmanager
def run_redis_sentinel(directory):
    """Yield the URL, the primary and the replica of a group with one Sentinel. The URL first names a dead Sentinel."""
    with ExitStack() as stack:
        primary = _start_node(stack, directory, "repl-diskless-sync-delay 0")
        replica = _start_node(stack, directory, f"replicaof 127.0.0.1 {primary.port}", f"masterauth {PASSWORD}")
        wait_until(lambda: replica.client.info("replication")["master_link_status"] == "up")
        config_lines = [
            f"sentinel monitor reach 127.0.0.1 {primary.port} 1",
            f"sentinel auth-pass reach {PASSWORD}",
            "sentinel down-after-milliseconds reach 1000",
            "sentinel failover-timeout reach 3000",
        ]
        sentinel = _start_node(stack, directory, *config_lines, password=SENTINEL_PASSWORD, arguments=["--sentinel"])
        wait_until(lambda: any(item["master-link-status"] == "ok" for item in sentinel.client.sentinel_slaves("reach")))
        hosts = f"127.0.0.1:{reserve_free_port(stack)},127.0.0.1:{sentinel.port}"
        yield f"redis+sentinel://:{PASSWORD}@{hosts}/reach?sentinel_password={SENTINEL_PASSWORD}", primary, replica
