"""The current value of an OAuth refresh token, which the server may replace at each use."""

import asyncio
import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import structlog

from reach.protocol.errors import InvalidInput
from reach.runtime.settings import get_state_directory
from reach_connector.service.resources import Resources
from reach_connector.service.secrets import SecretRegistry

log = structlog.get_logger()


def _read_token(path: Path | None) -> str:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return path.read_text("utf-8-sig").strip() if path else ""
    return ""


def _write_token(path: Path, token: str) -> None:
    # The temporary file has mode 0600.
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete_on_close=False) as file:
        file.write(token)
        file.flush()
        os.fsync(file.fileno())
        file.close()
        os.replace(file.name, path)


class RefreshTokenStore:
    """Hold `lock` from `load` until `save`: a server may revoke the whole grant if it receives one token twice."""

    def __init__(self, secrets: SecretRegistry) -> None:
        self.lock = asyncio.Lock()
        self.environment_token = ""
        self.path: Path | None = None
        self._secrets = secrets
        self._configured_token = ""
        self._current_token = ""

    def _get_state_path(self) -> Path:
        """Return a path derived from the configured token, so that a new one discards the old one's successors."""
        return get_state_directory() / "refresh-tokens" / hashlib.sha256(self._configured_token.encode()).hexdigest()

    def load(self) -> str:
        """Return the current token. The file counts only if it has changed: a read-only file keeps a spent token."""
        configured_token = _read_token(self.path) or self.environment_token
        if configured_token and configured_token != self._configured_token:
            self._configured_token = self._current_token = self._secrets.add(configured_token, expires=True)
            with contextlib.suppress(OSError):
                self._current_token = _read_token(self._get_state_path()) or configured_token
        return self._secrets.add(self._current_token, expires=True)

    def save(self, token: str) -> None:
        """Store `token` in the configured file or, if that is not writable, in the state directory."""
        self._current_token = self._secrets.add(token, expires=True)
        if self.path:
            with contextlib.suppress(OSError):
                _write_token(self.path, token)
                self._configured_token = token
                return
        state_path = self._get_state_path()
        try:
            state_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            _write_token(state_path, token)
        except OSError as error:
            log.error("cannot store the new refresh token, so a restart will lose it", error=str(error))


def open_refresh_token_store(resources: Resources, variable: str | None, file_name: str | None) -> RefreshTokenStore:
    """Return the store for the token in `variable` or `file_name`. Tools that name one file or token share a store."""
    environment_token = resources.secrets.from_env(variable) if variable else ""
    path = resources.resolve_path(file_name).resolve() if file_name else None
    identifiers = [identifier for identifier in (path, _read_token(path), environment_token) if identifier]
    if not (environment_token or _read_token(path)):
        raise InvalidInput(f"Put the refresh token in {file_name}.")
    stores: dict[Path | str, RefreshTokenStore] = resources.get_or_create("refresh tokens", dict)
    store = next(filter(None, map(stores.get, identifiers)), None) or RefreshTokenStore(resources.secrets)
    stores.update(dict.fromkeys(identifiers, store))
    store.environment_token, store.path = store.environment_token or environment_token, store.path or path
    store.load()  # So that the token is masked from the start.
    return store
