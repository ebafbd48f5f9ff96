"""Apache Kafka in KRaft mode: every node is both a broker and a controller."""

import base64
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from reach.dev import toolchain
from reach.dev.certificates import Certificates
from reach.dev.files import write_private_file
from reach.dev.ports import LOOPBACK
from reach.dev.process import Process
from reach.protocol.kafka_users import MECHANISM

ADMIN_USER = "admin"
JVM_OPTIONS = (
    "-Xms256m",
    "-Xmx512m",
    "-Xmn64m",  # A small young generation keeps each pause short.
    # On a few shared cores, parallel GC threads and the optimizing compiler cost more than they save.
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-XX:-UsePerfData",
    "-XX:+ExitOnOutOfMemoryError",
    "-Djava.awt.headless=true",
    "-Djava.net.preferIPv4Stack=true",
    "-Dlog4j2.disableJmx=true",
    f"-Dlog4j2.configurationFile={Path(__file__).with_name('kafka-log4j2.properties').as_uri()}",
)


@dataclass(frozen=True)
class KafkaNode:
    id: int
    port: int
    controller_port: int

    @property
    def name(self) -> str:
        return f"kafka-{self.id}"

    @property
    def address(self) -> str:
        return f"{LOOPBACK}:{self.port}"


def build_settings(node: KafkaNode, cluster: Sequence[KafkaNode]) -> dict[str, object]:
    """Return the broker settings of `node` as a member of `cluster`."""
    replicas = min(len(cluster), 3)
    in_sync = replicas // 2 + 1
    return {
        "process.roles": "broker,controller",
        "node.id": node.id,
        "log.dirs": "data",
        # A static quorum stores no addresses in the log, so ports may change between starts.
        "controller.quorum.voters": ",".join(f"{peer.id}@{LOOPBACK}:{peer.controller_port}" for peer in cluster),
        "listeners": f"CLIENT://{node.address},CONTROLLER://{LOOPBACK}:{node.controller_port}",
        "advertised.listeners": f"CLIENT://{node.address}",
        "listener.security.protocol.map": "CLIENT:PLAINTEXT,CONTROLLER:PLAINTEXT",
        "inter.broker.listener.name": "CLIENT",
        "controller.listener.names": "CONTROLLER",
        "auto.create.topics.enable": "false",
        "default.replication.factor": replicas,
        "min.insync.replicas": in_sync,
        "offsets.topic.num.partitions": 1 if replicas == 1 else 3,
        "offsets.topic.replication.factor": replicas,
        "transaction.state.log.num.partitions": 1,
        "transaction.state.log.replication.factor": replicas,
        "transaction.state.log.min.isr": in_sync,
        "share.coordinator.state.topic.replication.factor": replicas,
        "share.coordinator.state.topic.min.isr": in_sync,
        "group.initial.rebalance.delay.ms": 0,
        "group.min.session.timeout.ms": 1000,
        # A killed broker cannot rejoin, and its partitions cannot move, until its old session expires.
        "broker.session.timeout.ms": 4000,
        "broker.heartbeat.interval.ms": 1000,
        "metadata.max.idle.interval.ms": 0,  # Write no no-op metadata records (one fsync each) while idle.
        "num.network.threads": 2,
        "num.io.threads": 2,
        "background.threads": 2,
        "group.coordinator.threads": 1,
        "log.cleaner.dedupe.buffer.size": 8 * 2**20,
        "log.index.size.max.bytes": 2**20,
    }


def build_security_settings(admin_password: str) -> dict[str, object]:
    """Return settings that require TLS and SASL on every port and deny requests without an ACL.

    Paths are relative to a node's directory.
    """
    modules, login = "org.apache.kafka.common.security", f'username="{ADMIN_USER}" password="{admin_password}"'
    return {
        "listener.security.protocol.map": "CLIENT:SASL_SSL,CONTROLLER:SASL_SSL",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": f"../{Certificates.SERVER}",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": f"../{Certificates.AUTHORITY}",
        "sasl.enabled.mechanisms": MECHANISM,
        "sasl.mechanism.inter.broker.protocol": MECHANISM,
        "listener.name.client.scram-sha-512.sasl.jaas.config": f"{modules}.scram.ScramLoginModule required {login};",
        # SCRAM credentials are in the metadata log, which controllers can read only after they connect to each other.
        "sasl.mechanism.controller.protocol": "PLAIN",
        "listener.name.controller.sasl.enabled.mechanisms": "PLAIN",
        "listener.name.controller.plain.sasl.jaas.config": (
            f'{modules}.plain.PlainLoginModule required {login} user_{ADMIN_USER}="{admin_password}";'
        ),
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "allow.everyone.if.no.acl.found": "false",
        "super.users": f"User:{ADMIN_USER}",
    }


def create_server(
    directory: Path, node: KafkaNode, config: Mapping[str, object], cluster_seed: str, admin_password: str
) -> Process:
    """Write `config` for `node` and return its process, not yet started.

    On the first call it formats the node's storage, creating the admin user with `admin_password`.
    """
    node_directory = directory / node.name
    node_directory.mkdir(mode=0o700, exist_ok=True)
    write_private_file(
        node_directory / "server.properties", "".join(f"{key}={value}\n" for key, value in config.items())
    )
    # The first broker to stop archives its loaded classes, which halves the time of later starts.
    class_archive = [f"-XX:SharedArchiveFile={toolchain.get_kafka_archive_path()}", "-XX:+VerifySharedSpaces"]
    java: list[str | Path] = [toolchain.java(), *JVM_OPTIONS, *class_archive, "-cp", toolchain.get_kafka_classpath()]
    format_marker = node_directory / "formatted"
    if not format_marker.exists():
        shutil.rmtree(node_directory / "data", ignore_errors=True)
        cluster_id = base64.urlsafe_b64encode(bytes.fromhex(cluster_seed)[:16]).decode().rstrip("=")
        admin = f"{MECHANISM}=[name={ADMIN_USER},password={admin_password}]"
        arguments = f"kafka.tools.StorageTool format --cluster-id={cluster_id} -c server.properties --add-scram {admin}"
        write_private_file(
            node_directory / "format.arguments", arguments
        )  # Use an argument file: any user can read a command line.
        Process(node.name, [*java, "@format.arguments"], directory, cwd=node_directory).run()
        format_marker.touch()

    def is_listening() -> bool:
        # The client port opens once the broker has caught up and may lead partitions.
        try:
            sockets = psutil.Process(broker.pid).net_connections("tcp")
        except psutil.Error:
            return False
        return any(socket.status == psutil.CONN_LISTEN and socket.laddr[1:] == (node.port,) for socket in sockets)

    command = [*java, "-XX:+AutoCreateSharedArchive", "kafka.Kafka", "server.properties"]
    broker = Process(node.name, command, directory, cwd=node_directory, ready=is_listening)
    return broker


def run_probe(directory: Path, addresses: str, authority: Path | None = None, admin_password: str = "") -> None:
    """Block until a produce and a group join succeed on the cluster at `addresses`, or raise `StartFailed`."""
    command: list[str | Path] = [sys.executable, "-m", "reach.dev.kafka_probe", addresses]
    if authority:
        command += [authority, ADMIN_USER]
    Process("kafka-probe", command, directory).run(admin_password)
