"""Keycloak, the identity provider of `reach dev --sso`, with its data in an embedded database."""

import os
import shlex
from functools import partial
from pathlib import Path

from reach.dev import toolchain
from reach.dev.ports import LOOPBACK
from reach.dev.process import Process, is_http_ready
from reach.toolchain.cache import ensure_cached, get_cache_directory

VERSION = "26.7.3"
ADMIN_USERNAME = "admin"
UNPACK_GOAL = "org.apache.maven.plugins:maven-dependency-plugin:3.11.0:unpack"


def _build_command(home: Path, *arguments: str) -> list[str]:
    # bin/kc.sh would put a shell between us and the JVM, so that a signal would reach only the shell.
    return [
        str(toolchain.java()),
        *("-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"),
        *("--add-opens=java.base/java.lang=ALL-UNNAMED", "--enable-native-access=ALL-UNNAMED"),
        f"-Dkc.home.dir={home}",
        "-Djava.util.logging.manager=org.jboss.logmanager.LogManager",
        "-Djava.util.concurrent.ForkJoinPool.common.threadFactory="
        "io.quarkus.bootstrap.forkjoin.QuarkusForkJoinWorkerThreadFactory",
        *("-cp", str(home / "lib" / "quarkus-run.jar"), "io.quarkus.bootstrap.runner.QuarkusEntryPoint"),
        *arguments,
    ]


def fetch_distribution() -> Path:
    """Return Keycloak's home directory, first downloading and building it if it is not in the cache."""
    home_name = f"keycloak-{VERSION}"

    def build_fetch_command(directory: Path, downloads: Path) -> list[str | Path]:
        unpack = [
            *(str(toolchain.maven()), "-B", "-q", UNPACK_GOAL),
            f"-Dartifact=org.keycloak:keycloak-quarkus-dist:{VERSION}:tar.gz",
            f"-Dmaven.repo.local={downloads / 'repository'}",
            f"-DoutputDirectory={directory}",
        ]
        build = _build_command(directory / home_name, "build", "--db=dev-file")
        return ["sh", "-c", f"{shlex.join(unpack)} && exec {shlex.join(build)}"]

    return ensure_cached(f"Keycloak {VERSION}", get_cache_directory() / home_name, build_fetch_command) / home_name


def build_url(port: int) -> str:
    return f"http://{LOOPBACK}:{port}"


def create_server(directory: Path, port: int, admin_password: str) -> Process:
    """Return a server that keeps its data in `directory`/keycloak. It is not started."""
    url = build_url(port)
    command = _build_command(
        fetch_distribution(),
        *("start", "--optimized", "--cache=local", "--http-enabled=true"),
        *(f"--http-host={LOOPBACK}", f"--http-port={port}", f"--hostname={url}"),
        f"--db-url=jdbc:h2:file:{directory / 'keycloak' / 'database'};NON_KEYWORDS=VALUE",
    )
    env = os.environ | {"KC_BOOTSTRAP_ADMIN_USERNAME": ADMIN_USERNAME, "KC_BOOTSTRAP_ADMIN_PASSWORD": admin_password}
    return Process("keycloak", command, directory, env=env, ready=partial(is_http_ready, port, "/realms/master"))
