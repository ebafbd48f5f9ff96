"""Kafka, PostgreSQL and Redis on loopback, with their data in one directory."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from reach.dev import kafka, postgres, redis
from reach.dev.certificates import Certificates
from reach.dev.directory import lock_directory
from reach.dev.files import JsonStore
from reach.dev.lifecycle import Startable
from reach.dev.ports import PortAllocator, is_port_free
from reach.dev.process import Process, wait_all_ready
from reach.protocol.errors import Conflict, InvalidInput

Server = Process

ADDRESS_VARIABLES = ("REACH_KAFKA", "REACH_POSTGRES", "REACH_REDIS")
KAFKA_ADMIN_VARIABLES = ("REACH_KAFKA_ADMIN__USERNAME", "REACH_KAFKA_ADMIN__PASSWORD")
SECURE_VARIABLES = ("REACH_CA_FILE", "REACH_KAFKA_SCRAM", *KAFKA_ADMIN_VARIABLES)


class Services(Startable):
    """Starts each server whose address is not in `environ` (by default, this process's environment).

    After `start`, `env` holds the three addresses, and `servers` holds the locally started processes by name. With
    `secure`, the servers accept only TLS, Kafka enforces ACLs, and `env` also holds the connection settings.
    """

    ports: PortAllocator
    secrets: JsonStore

    def __init__(
        self,
        directory: Path,
        *,
        brokers: int = 1,
        usual_ports: bool = True,
        environ: Mapping[str, str] | None = None,
        secure: bool = False,
    ) -> None:
        if brokers < 1:
            raise InvalidInput("Kafka needs at least one broker.")
        self.directory = Path(directory).resolve()
        self.env: dict[str, str] = {}
        self.servers: dict[str, Server] = {}
        self._brokers = brokers
        self._secure = secure
        self._usual_ports = usual_ports
        self._environ = os.environ if environ is None else environ
        self._cleanup = ExitStack()

    @property
    def kafka(self) -> list[Server]:
        return [server for name, server in self.servers.items() if name.startswith("kafka")]

    @property
    def postgres(self) -> Server:
        return self._get_server("postgres")

    @property
    def redis(self) -> Server:
        return self._get_server("redis")

    def start(self) -> None:
        """Block until every server is ready. If one fails, nothing is left running."""
        with ExitStack() as cleanup:
            cleanup.enter_context(lock_directory(self.directory))
            self.secrets = JsonStore(self.directory / "secrets.json")
            self.ports = PortAllocator(JsonStore(self.directory / "ports.json"), use_default_ports=self._usual_ports)
            cleanup.callback(self.ports.close)
            own_addresses = JsonStore(self.directory / "addresses.json")
            external_addresses = self._get_external_addresses(own_addresses)
            if self._secure and external_addresses:
                raise InvalidInput(f"--secure starts servers of its own; unset {', '.join(external_addresses)}.")
            tls = Certificates.load_or_create(self.directory) if self._secure else None
            self.env = dict(external_addresses)
            self.servers = {}
            cleanup.callback(self._stop_servers)
            if "REACH_KAFKA" not in self.env:
                self._launch_kafka()
            for name, module, default_port in (("postgres", postgres, 5432), ("redis", redis, 6379)):
                if (variable := f"REACH_{name.upper()}") not in self.env:
                    port, password = self.ports.allocate_port(name, default_port), self.secrets.ensure_secret(name)
                    self._launch_server(module.create_server(self.directory, port, password, tls))
                    self.env[variable] = module.build_url(port, password, tls)
            for variable in self.env.keys() - external_addresses.keys():
                own_addresses.set_value(variable, self.env[variable])
            wait_all_ready(self.servers.values())
            if tls:
                password = self.secrets.ensure_secret("kafka")
                kafka.run_probe(self.directory, self.env["REACH_KAFKA"], tls.authority, password)
                self.env |= dict(
                    zip(SECURE_VARIABLES, (str(tls.authority), "true", kafka.ADMIN_USER, password), strict=True)
                )
            elif self.kafka:
                kafka.run_probe(self.directory, self.env["REACH_KAFKA"])
            self._cleanup = cleanup.pop_all()

    def stop(self) -> None:
        self._cleanup.close()

    def _get_external_addresses(self, own_addresses: JsonStore) -> dict[str, str]:
        external_addresses = {name: self._environ[name] for name in ADDRESS_VARIABLES if self._environ.get(name)}
        # A shell that sourced this directory's env file still exports the stack's own addresses after it has stopped.
        return {
            name: address
            for name, address in external_addresses.items()
            if not (address == own_addresses.values.get(name) and is_port_free(_parse_port(address)))
        }

    def _launch_kafka(self) -> None:
        cluster_state = JsonStore(self.directory / "kafka.json")
        if (existing := cluster_state.values.get("brokers", self._brokers)) != self._brokers:
            raise Conflict(f"{self.directory} holds a cluster of {existing} broker(s), not {self._brokers}.")
        # Kafka's first user can be created only when storage is formatted, so every new directory gets one.
        if self._secure and cluster_state.values and not cluster_state.values.get("has_admin"):
            raise Conflict(f"The Kafka in {self.directory} was made with no administrator. Use another --dir.")
        if not cluster_state.values:
            cluster_state.set_value("has_admin", True)
        cluster_state.set_value("brokers", self._brokers)
        cluster = [
            kafka.KafkaNode(
                node_id,
                self.ports.allocate_port(f"kafka-{node_id}", 9092 if node_id == 1 else None),
                self.ports.allocate_port(f"kafka-{node_id}-controller"),
            )
            for node_id in range(1, self._brokers + 1)
        ]
        seed, password = cluster_state.ensure_secret("cluster"), self.secrets.ensure_secret("kafka")
        security = kafka.build_security_settings(password) if self._secure else {}
        for server in [
            kafka.create_server(self.directory, node, kafka.build_settings(node, cluster) | security, seed, password)
            for node in cluster
        ]:
            self._launch_server(server)
        self.env["REACH_KAFKA"] = ",".join(node.address for node in cluster)

    def _launch_server(self, server: Server) -> None:
        self.servers[server.name] = server
        server.start(wait=False)

    def _stop_servers(self) -> None:
        # A controlled shutdown needs a quorum, so the last brokers of a cluster would wait until they time out.
        for broker in self.kafka if len(self.kafka) > 1 else []:
            broker.kill()
        for server in self.servers.values():
            server.stop()

    def _get_server(self, name: str) -> Server:
        if name not in self.servers:
            raise InvalidInput(f"No {name} server was started here. Is REACH_{name.upper()} set?")
        return self.servers[name]


def _parse_port(address: str) -> int:
    return int(address.rpartition(":")[2].partition("/")[0])
