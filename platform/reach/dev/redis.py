"""Redis, which saves its data when it stops."""

from pathlib import Path
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from reach.dev import toolchain
from reach.dev.certificates import Certificates
from reach.dev.files import write_private_file
from reach.dev.ports import LOOPBACK
from reach.dev.process import Process


def build_url(port: int, password: str, tls: Certificates | None = None) -> str:
    return f"{'rediss' if tls else 'redis'}://:{password}@{LOOPBACK}:{port}/0"


def create_server(directory: Path, port: int, password: str, tls: Certificates | None = None) -> Process:
    """Return the server's process, not yet started. With `tls`, it accepts only TLS."""
    data_directory = directory / "redis"
    data_directory.mkdir(mode=0o700, exist_ok=True)
    settings: dict[str, object] = {"bind": LOOPBACK, "port": port, "requirepass": password, "locale-collate": "C"}
    settings["hz"] = 2  # The frequency of the scan for expired keys.
    options: dict[str, Any] = {"socket_timeout": 2, "retry": Retry(NoBackoff(), 0)}
    if tls:
        pem = f"../{tls.SERVER}"
        settings |= {"port": 0, "tls-port": port, "tls-cert-file": pem, "tls-key-file": pem, "tls-auth-clients": "no"}
        options["ssl_ca_certs"] = str(tls.authority)
    # Use a config file: any user can read a command line.
    write_private_file(data_directory / "redis.conf", "".join(f"{name} {value}\n" for name, value in settings.items()))

    def responds_to_ping() -> bool:
        try:
            with redis.Redis.from_url(build_url(port, password, tls), **options) as client:
                return bool(client.ping())
        except redis.RedisError:
            return False

    return Process("redis", [toolchain.redis(), "redis.conf"], directory, cwd=data_directory, ready=responds_to_ping)
