"""File helpers for the local stack."""

import json
import os
import secrets
import tempfile
from pathlib import Path
from typing import Any

from reach.protocol.errors import InvalidInput


def write_private_file(path: Path, content: str | bytes, mode: int = 0o600) -> None:
    """Atomically replace `path` with a file that has `content` and the permissions `mode`."""
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as temporary_file:
        os.fchmod(temporary_file.fileno(), mode)
        temporary_file.write(content.encode() if isinstance(content, str) else content)
        temporary_file.flush()
        os.fsync(temporary_file.fileno())
    os.replace(temporary_file.name, path)


class JsonStore:
    """A dictionary persisted in one JSON file. Raises `InvalidInput` if the file is corrupt."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self.values: dict[str, Any] = json.loads(path.read_bytes()) if path.exists() else {}
        except ValueError as error:
            raise InvalidInput(f"{path} is damaged ({error}). Restore it, or start in a new directory.") from error

    def set_value(self, name: str, value: object) -> None:
        if self.values.get(name) != value:
            self.values[name] = value
            write_private_file(self._path, json.dumps(self.values, indent=2))

    def ensure_secret(self, name: str) -> str:
        """Return the secret `name`, generating it on first use. It needs no quoting in URLs, shells or SQL."""
        self.set_value(name, self.values.get(name) or secrets.token_hex(32))
        return str(self.values[name])
