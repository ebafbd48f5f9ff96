"""Paths of the programs that a local stack runs. Each is fetched if missing, so a first call may be slow."""

import functools
import os
import re
import shlex
import shutil
import ssl
import stat
import subprocess
from contextlib import suppress
from pathlib import Path

import platformdirs

from reach.dev.files import write_private_file
from reach.toolchain.cache import ensure_cached, fetch_from_conda, get_cache_directory

KAFKA_VERSION = "4.4.0"
POSTGRES_VERSION = "18"
REDIS_VERSION = "8"
JAVA_VERSION = 25
JDK_STORE_PASSWORD = "changeit"  # The JDK's default; the store holds only public certificates.
COPY_DEPENDENCIES_GOAL = "org.apache.maven.plugins:maven-dependency-plugin:3.11.0:copy-dependencies"


@functools.cache
def java() -> Path:
    """Return the `java` on PATH if its version is at least JAVA_VERSION, or else the cached one."""
    return _find_on_path("java", r'version "(\d+)') or _get_java_home() / "bin" / "java"


@functools.cache
def maven() -> Path:
    """Return an `mvn` that runs on JAVA_VERSION or later and does not need JAVA_HOME."""
    if executable := _find_on_path("mvn", r"Java version: (\d+)"):
        return executable
    prefix = _fetch_java()
    # The cached JDK trusts only its bundled authorities, so it would fail behind a TLS-intercepting proxy.
    authorities = "".join(map(ssl.DER_cert_to_PEM_cert, ssl.create_default_context().get_ca_certs(binary_form=True)))
    build_command = [_get_java_home() / "bin" / "java", Path(__file__).with_name("TrustStore.java")]
    store, launcher = prefix / "reach-trust-store", prefix / "reach-mvn"
    write_private_file(store, subprocess.check_output([*build_command, JDK_STORE_PASSWORD], input=authorities.encode()))
    trust_options = [f"-Djavax.net.ssl.trustStore={store}", f"-Djavax.net.ssl.trustStorePassword={JDK_STORE_PASSWORD}"]
    command = shlex.join(["env", f"JAVA_HOME={_get_java_home()}", str(prefix / "bin" / "mvn"), *trust_options])
    write_private_file(launcher, f'#!/bin/sh\nexec {command} "$@"\n', mode=0o700)
    return launcher


def get_kafka_archive_path() -> Path:
    """Return the path of the JVM's archive of Kafka's classes. The JVM ignores one that is outdated or damaged."""
    return get_cache_directory() / f"kafka-{KAFKA_VERSION}.jsa"


def get_kafka_classpath() -> str:
    """Return the Java classpath of Apache Kafka."""

    def build_command(directory: Path, downloads: Path) -> list[str | Path]:
        pom = shutil.copy(Path(__file__).with_name("kafka-pom.xml"), downloads)
        settings = {
            "kafka.version": KAFKA_VERSION,
            "maven.repo.local": downloads / "repository",
            "includeScope": "runtime",
            "outputDirectory": directory,
        }
        properties = [f"-D{name}={value}" for name, value in settings.items()]
        return [maven(), "-B", "-q", "-f", pom, *properties, COPY_DEPENDENCIES_GOAL]

    directory = get_cache_directory() / f"kafka-{KAFKA_VERSION}"
    return str(ensure_cached(f"Apache Kafka {KAFKA_VERSION}", directory, build_command) / "*")


def postgres(program: str = "postgres") -> Path:
    """Return the path of a PostgreSQL `program`, such as `psql`, `pg_dump`, `pg_restore` or `initdb`."""
    cache = get_cache_directory()
    if os.geteuid() == 0 and not _is_world_traversable(cache):
        # Root's server runs as `nobody`, who cannot traverse root's home, whose permissions must not be changed.
        cache = platformdirs.site_cache_path("reach")
        with suppress(OSError):  # The fetch reports an unusable directory.
            cache.mkdir(parents=True)
            cache.chmod(0o755)
    directory = cache / f"postgresql-{POSTGRES_VERSION}"
    prefix = fetch_from_conda(f"PostgreSQL {POSTGRES_VERSION}", directory, f"postgresql {POSTGRES_VERSION}.*")
    return prefix / "bin" / program


def redis(program: str = "redis-server") -> Path:
    """Return the path of a Redis `program`, such as `redis-cli`."""
    directory = get_cache_directory() / f"redis-{REDIS_VERSION}"
    return fetch_from_conda(f"Redis {REDIS_VERSION}", directory, f"redis-server {REDIS_VERSION}.*") / "bin" / program


def _fetch_java() -> Path:
    directory = get_cache_directory() / f"java-{JAVA_VERSION}"
    return fetch_from_conda(f"Java {JAVA_VERSION} and Maven", directory, f"openjdk {JAVA_VERSION}.*", "maven 3.*")


def _get_java_home() -> Path:
    return _fetch_java() / "lib" / "jvm"


def _find_on_path(program: str, java_version_pattern: str) -> Path | None:
    executable = shutil.which(program)
    if not executable:
        return None
    completed = subprocess.run([executable, "-version"], capture_output=True, text=True, errors="replace")
    version = re.search(java_version_pattern, completed.stdout + completed.stderr)
    return Path(executable).absolute() if version and int(version[1]) >= JAVA_VERSION else None


def _is_world_traversable(directory: Path) -> bool:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        return all(path.stat().st_mode & stat.S_IXOTH for path in (directory, *directory.parents))
    except OSError:
        return False
