"""Runs docker-compose.yml as plain processes, for machines without a container engine.

Commands, variables, health checks and start order come from the file. Each service's host name and localhost map to its
own loopback address, each port to a free port, and each volume to a directory that is linked only where it is mounted.
"""

import json
import os
import re
import secrets
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from reach.dev import kafka, postgres, toolchain
from reach.dev.orphans import get_process_tree
from reach.dev.process import Process
from reach.toolchain.cache import get_cache_directory
from support.platform import find_free_port
from support.waiting import wait_until

REPOSITORY_ROOT = Path(__file__).parents[2]
COMPOSE = yaml.safe_load((REPOSITORY_ROOT / "docker-compose.yml").read_text())
DOCKERFILE = (REPOSITORY_ROOT / "ops/Dockerfile").read_text()
IMAGE_SETTINGS = dict(re.findall(r"(REACH_\w+_LISTEN)=(\S+)", DOCKERFILE))
PORTS = ("5432", "6379", "8100", "9090", "9092", "9093", "9464", "19092")


def _is_listening(process):
    with suppress(psutil.Error):
        connections = [item for member in get_process_tree(process.pid) for item in member.net_connections("tcp")]
        return any(connection.status == psutil.CONN_LISTEN for connection in connections)


class ComposeEmulator:
    def __init__(self, directory):
        self.directory = directory
        self.services = {name: spec for name, spec in COMPOSE["services"].items() if "profiles" not in spec}
        network = f"127.{1 + secrets.randbelow(200)}.{secrets.randbelow(200)}"
        self.hosts = {name: f"{network}.{number}" for number, name in enumerate(self.services, 2)}
        ports = set()
        while len(ports) < len(PORTS):
            ports.add(str(find_free_port()))
        self.ports = dict(zip(PORTS, ports, strict=True))
        self.processes = {}
        programs = (Path(sys.executable), toolchain.postgres(), toolchain.redis())
        self._host_env = {name: value for name, value in os.environ.items() if not name.startswith("REACH_")} | {
            "PATH": os.pathsep.join([*(str(item.parent) for item in programs), os.environ["PATH"]]),
            "REACH_CACHE_DIR": str(get_cache_directory()),
            "XDG_STATE_HOME": str(directory / "state"),
        }
        for name, spec in self.services.items():
            for volume, target, *_ in (mount.split(":") for mount in spec.get("volumes", ())):
                (directory / "volumes" / volume).mkdir(parents=True, exist_ok=True)
                link = self.get_root_directory(name) / target.lstrip("/")
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(directory / "volumes" / volume)

    def get_root_directory(self, name):
        return self.directory / "roots" / name

    def translate_text(self, name, text):
        """Return `text` with the paths, hosts and ports of the service `name` replaced by their local equivalents."""
        text = str(text).replace("$$", "$").replace("/opt/reach/compose", str(REPOSITORY_ROOT / "ops/compose"))
        text = re.sub(
            r"(?<![\w/])/(secrets|var/lib)\b", lambda match: f"{self.get_root_directory(name)}{match[0]}", text
        )
        text = re.sub(r"\b(127\.0\.0\.1|0\.0\.0\.0)\b", self.hosts[name], text)
        text = re.sub(r"\b([a-z-]+)(?=:\d)", lambda match: self.hosts.get(match[0], match[0]), text)
        return re.sub(rf"(?:^|(?<=[:/= ]))({'|'.join(PORTS)})(?![\w/-])", lambda match: self.ports[match[0]], text)

    def build_environment(self, name):
        spec = self.services[name]
        variables = (IMAGE_SETTINGS if "build" in spec else {}) | spec.get("environment", {})
        return self._host_env | {variable: self.translate_text(name, value) for variable, value in variables.items()}

    def get_url(self, name, port):
        return self.translate_text(name, f"http://{name}:{port}")

    def read_platform_settings(self):
        return json.loads((self.get_root_directory("hub") / "secrets/platform/settings.yaml").read_text())

    def run_command(self, name, *command, check=True, cwd=None, **variables):
        completed = subprocess.run(
            command,
            env=self.build_environment(name) | variables,
            cwd=cwd or self.directory,
            capture_output=True,
            text=True,
        )
        assert not check or completed.returncode == 0, completed.stdout + completed.stderr
        return completed

    def is_healthy(self, name):
        form, *words = self.services[name]["healthcheck"]["test"]
        command = [*(["sh", "-c"] if form == "CMD-SHELL" else []), *(self.translate_text(name, word) for word in words)]
        return self.run_command(name, *command, check=False).returncode == 0

    def start_services(self, *names):
        """Start the services in `names`, or all of them, each once its dependencies are healthy or complete."""
        names = names or list(self.services)
        with ThreadPoolExecutor(len(names)) as pool:
            started = {}
            for name in names:  # The file lists a service after those that it depends on.
                dependencies = [started[item] for item in self.services[name].get("depends_on", ()) if item in names]
                started[name] = pool.submit(self._start_service, name, dependencies)
            for item in started.values():
                item.result()

    def stop_services(self, *names):
        with ThreadPoolExecutor(len(names)) as pool:
            list(pool.map(lambda name: self.processes[name].stop(), names))

    def stop_all(self):
        for process in reversed(self.processes.values()):
            process.stop() if process.name == "postgres" else process.kill()

    def _start_service(self, name, dependencies):
        for item in dependencies:
            item.result()
        process = self.processes[name] = self._create_process(name)
        if "healthcheck" in self.services[name]:
            process.start(wait=False)
            # A health check is a subprocess, so polling it during the service's imports would slow down every start.
            wait_until(lambda: process.is_ready() and _is_listening(process) and self.is_healthy(name), 150, 0.3)
        else:
            process.run()

    def _create_process(self, name):
        environment = self.build_environment(name)
        if name == "kafka":
            # Advertise 127.0.0.1 for the host listener, where only a container engine would publish the port.
            listeners = environment["KAFKA_ADVERTISED_LISTENERS"]
            environment["KAFKA_ADVERTISED_LISTENERS"] = listeners.replace(
                f"HOST://{self.hosts[name]}", "HOST://127.0.0.1"
            )
            return self.create_broker(name, environment)
        if name == "postgres":
            assert (environment["POSTGRES_USER"], environment["POSTGRES_DB"]) == ("reach", "reach")
            password = Path(environment["POSTGRES_PASSWORD_FILE"]).read_text()
            server = postgres.create_server(self.directory, int(self.ports["5432"]), password)
            server.command.append(f"--listen_addresses={self.hosts[name]},127.0.0.1")
            return server
        command = [self.translate_text(name, word) for word in self.services[name]["command"]]
        return Process(name, command, self.directory, env=environment, cwd=self.directory)

    def create_broker(self, name, environment):
        """Return a broker process, not yet started. As in the image, Kafka's wrapper converts `environment` to
        settings.
        """
        config = self.get_root_directory(name) / "config"
        defaults = self.get_root_directory(name) / "defaults"
        for directory in (config, defaults):
            directory.mkdir(parents=True, exist_ok=True)
        for file in ("log4j2.yaml", "tools-log4j2.yaml"):
            (defaults / file).write_text("Configuration: {Loggers: {Root: {level: WARN}, Logger: []}}\n")
        java = [toolchain.java(), *kafka.JVM_OPTIONS, "-cp", toolchain.get_kafka_classpath()]
        directory_options = [
            "--default-configs-dir",
            defaults,
            "--mounted-configs-dir",
            defaults,
            "--final-configs-dir",
            config,
        ]
        setup = [*java, "kafka.docker.KafkaDockerWrapper", "setup", *directory_options]
        Process(name, setup, self.directory, env=environment).run()
        return Process(
            name,
            [*java, "kafka.Kafka", config / "server.properties"],
            self.directory,
            cwd=self.get_root_directory(name),
        )
