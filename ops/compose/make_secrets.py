"""`make_secrets.py DIRECTORY POSTGRES REDIS` generates missing secrets, and the settings files that use them."""

import json
import secrets
import sys
from pathlib import Path

from reach.dev.files import write_private_file
from reach.protocol.keys import derive_admin_key

# Each image runs as a different user. A secret is protected by mounting its volume only where it is needed.
WORLD_READABLE_MODE = 0o644


def ensure_secret(path: Path, mode: int = WORLD_READABLE_MODE) -> str:
    """Return the secret stored at `path`, generating it with `mode` if the file does not exist."""
    if not path.exists():
        write_private_file(path, secrets.token_hex(32), mode)
    if not (secret := path.read_text().strip()):
        sys.exit(f"{path} is empty. Put the secret back, or delete the file to have a new one made.")
    return secret


def create_secrets(directory: Path, postgres: str, redis: str) -> None:
    ensure_secret(directory / "grafana/password")
    ensure_secret(directory / "erp/token")
    secret = ensure_secret(directory / "platform/secret", 0o600)
    redis_password = ensure_secret(directory / "redis/password")
    write_private_file(directory / "redis/redis.conf", f"requirepass {redis_password}\n", WORLD_READABLE_MODE)
    settings = {
        "secret": secret,
        "admin_key": derive_admin_key(secret),
        "postgres": f"postgresql://reach:{ensure_secret(directory / 'postgres/password')}@{postgres}/reach",
        "redis": f"redis://:{redis_password}@{redis}/0",
    }
    write_private_file(directory / "platform/settings.yaml", json.dumps(settings))


if __name__ == "__main__":
    create_secrets(Path(sys.argv[1]), *sys.argv[2:])
