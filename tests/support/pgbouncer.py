"""PgBouncer in transaction mode, in front of the test session's PostgreSQL."""

import os
import shutil
import sysconfig
from contextlib import contextmanager
from urllib.parse import urlsplit

from reach.dev.process import Process
from reach.toolchain.cache import ensure_cached, get_cache_directory
from support.platform import find_free_port
from support.ports import is_listening

# conda-forge has no build, so Debian's is unpacked, with the two libraries that a base system lacks.
FETCH_SCRIPT = """
apt-cache show pgbouncer > /dev/null || apt-get update
apt-get download pgbouncer $(apt-cache depends pgbouncer | awk '/Depends: lib(event|c-?ares)/ { print $2 }')
for package in *.deb; do dpkg-deb --extract "$package" "$1"; done
"""


def find_pgbouncer():
    """Return the program and its environment: from PATH, or else from the download cache."""
    if program := shutil.which("pgbouncer"):
        return program, {}
    directory = get_cache_directory() / "pgbouncer"
    root = ensure_cached("PgBouncer", directory, lambda target, _: ["sh", "-ec", FETCH_SCRIPT, "sh", target])
    libraries = root / "usr/lib" / sysconfig.get_config_var("MULTIARCH")
    return root / "usr/sbin/pgbouncer", {"LD_LIBRARY_PATH": str(libraries)}


@contextmanager
def run_pgbouncer(directory, postgres_url, pool_size=8):
    """Yield the URL that reaches the database of `postgres_url` through PgBouncer."""
    server, port, home = urlsplit(postgres_url), find_free_port(), directory / "pgbouncer"
    home.mkdir()
    (home / "users.txt").write_text(f'"{server.username}" "{server.password}"\n')
    settings = {
        "listen_addr": "127.0.0.1",
        "listen_port": port,
        "unix_socket_dir": "",
        "auth_type": "scram-sha-256",
        "auth_file": "users.txt",
        "pool_mode": "transaction",
        "default_pool_size": pool_size,
        "server_round_robin": 1,  # Consecutive transactions of one client get different server sessions.
        "server_login_retry": 1,
    }
    lines = ["[databases]", f"* = host={server.hostname} port={server.port}", "[pgbouncer]"]
    (home / "pgbouncer.ini").write_text("\n".join([*lines, *(f"{name} = {value}" for name, value in settings.items())]))
    program, env = find_pgbouncer()
    if os.geteuid() == 0:  # PgBouncer refuses to run as root.
        for path in (home, home / "users.txt"):
            shutil.chown(path, "nobody")
    command = [program, *(["--user=nobody"] if os.geteuid() == 0 else []), "pgbouncer.ini"]
    with Process("pgbouncer", command, directory, env=env, cwd=home, ready=lambda: is_listening(port), grace_s=0):
        yield postgres_url.replace(f":{server.port}/", f":{port}/")
