"""The credentials of `reach login`, in one private file for each hub."""

import hashlib
import json
import os
import tempfile
import time
from pathlib import Path

from reach.protocol.errors import Unauthenticated
from reach.runtime.settings import get_state_directory


def get_login_path(hub_url: str) -> Path:
    return get_state_directory() / "logins" / f"{hashlib.sha256(hub_url.rstrip('/').encode()).hexdigest()[:32]}.json"


def save_login(hub_url: str, credential: str, expires_at: float) -> None:
    path = get_login_path(hub_url)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, temporary_path = tempfile.mkstemp(dir=path.parent)  # Its mode is 0600.
    with os.fdopen(descriptor, "w") as file:
        json.dump({"url": hub_url, "credential": credential, "expires_at": expires_at}, file)
    Path(temporary_path).replace(path)


def load_login(hub_url: str) -> str | None:
    """Return the credential for `hub_url`, or None if there is none.

    Raises Unauthenticated if it has expired, so that a command never falls back to a key with more authority.
    """
    path = get_login_path(hub_url)
    if not os.access(path, os.R_OK):
        return None
    try:
        login = json.loads(path.read_bytes())
        if login["expires_at"] > time.time():
            return str(login["credential"])
    except ValueError, KeyError, TypeError:
        raise Unauthenticated(f"{path} is damaged. Run `reach login` or `reach logout`.") from None
    raise Unauthenticated(f"Your sign-in to {hub_url} has expired. Run `reach login` or `reach logout`.")
