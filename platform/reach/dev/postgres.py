"""PostgreSQL with production durability, and one superuser and one database, both named `reach`."""

import os
import pwd
import shutil
import signal
import sys
from collections.abc import Callable
from pathlib import Path

import psycopg

from reach.dev import toolchain
from reach.dev.certificates import Certificates
from reach.dev.files import write_private_file
from reach.dev.ports import LOOPBACK
from reach.dev.process import Process

SETTINGS = {
    "listen_addresses": LOOPBACK,
    "unix_socket_directories": "",
    "max_connections": 200,
    "timezone": "UTC",
    # Unlike the default, this leaves nothing in /dev/shm after a kill.
    "dynamic_shared_memory_type": "mmap",
}


def build_url(port: int, password: str, tls: Certificates | None = None) -> str:
    return f"postgresql://reach:{password}@{LOOPBACK}:{port}/reach" + ("?sslmode=verify-full" if tls else "")


def create_server(directory: Path, port: int, password: str, tls: Certificates | None = None) -> Process:
    """Return the server's process, not yet started, initializing the cluster if needed. With `tls`, it accepts only
    TLS.
    """
    data_directory = directory / "postgres"
    if not data_directory.exists():
        _initialize_cluster(directory, data_directory, password)
    # The directory is locked, but after a kill this file may name a PID that has been reused.
    (data_directory / "postmaster.pid").unlink(missing_ok=True)
    _write_server_file(
        data_directory / "pg_hba.conf", f"{'hostssl' if tls else 'host'} all all {LOOPBACK}/32 scram-sha-256\n"
    )
    settings = {**SETTINGS, "port": port}
    if tls:
        _write_server_file(data_directory / "server.pem", tls.server.read_text())
        settings |= {"ssl": "on", "ssl_cert_file": "server.pem", "ssl_key_file": "server.pem"}
    ca_file = str(tls.authority) if tls else None

    def accepts_connections() -> bool:
        try:
            psycopg.connect(build_url(port, password, tls), connect_timeout=2, sslrootcert=ca_file).close()
        except psycopg.OperationalError:
            return False
        return True

    options = [f"--{name}={value}" for name, value in settings.items()]
    return _build_process(directory, data_directory, "postgres", options, accepts_connections)


def _write_server_file(path: Path, content: str) -> None:
    """Write `content` to `path`, readable only by the server's user."""
    write_private_file(path, content)
    _chown_to_server_user(path)


def _chown_to_server_user(path: Path) -> None:
    if owner := _get_unprivileged_user():
        os.chown(path, owner.pw_uid, owner.pw_gid, follow_symlinks=False)


def _initialize_cluster(directory: Path, data_directory: Path, password: str) -> None:
    # Renamed when complete, so an interrupted first start leaves no partial cluster.
    temporary_directory = directory / "postgres.new"
    shutil.rmtree(temporary_directory, ignore_errors=True)
    temporary_directory.mkdir(mode=0o700)
    _chown_to_server_user(temporary_directory)
    _build_process(
        directory, temporary_directory, "initdb", ["--username=reach", "--encoding=UTF8", "--locale=C", "--auth=reject"]
    ).run()
    single_user = _build_process(directory, temporary_directory, "postgres", ["--exit_on_error=on", "postgres"])
    single_user.command.insert(1, "--single")
    single_user.run(f"ALTER ROLE reach PASSWORD '{password}'\nCREATE DATABASE reach\n")
    temporary_directory.rename(data_directory)


def _build_process(
    directory: Path, data_directory: Path, program: str, arguments: list[str], ready: Callable[[], bool] = lambda: True
) -> Process:
    user = _get_unprivileged_user()
    # That user cannot traverse root's directories, so the server starts in the data directory and uses its cwd.
    location = "/proc/self/cwd" if user and sys.platform == "linux" else str(data_directory)
    return Process(
        "postgres",
        [toolchain.postgres(program), *arguments],
        directory,
        env={"PGDATA": location, "PATH": os.defpath, "LC_ALL": "C"},
        cwd=data_directory,
        user=user,
        ready=ready,
        stop_signal=signal.SIGINT,  # SIGTERM would wait for every client to disconnect.
    )


def _get_unprivileged_user() -> pwd.struct_passwd | None:
    """Return `nobody` when running as root, which PostgreSQL refuses; otherwise None."""
    return pwd.getpwnam("nobody") if os.geteuid() == 0 else None
