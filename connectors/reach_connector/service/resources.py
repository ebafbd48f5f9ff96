"""The directory, secrets and clients that the tools and auth plugins of one manifest share."""

from collections.abc import Callable, Hashable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from reach_connector.service.secrets import SecretRegistry


class Resources:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        """The base of the relative file names in the manifest."""
        self.secrets = SecretRegistry()
        self.stack = AsyncExitStack()
        """Unwound when the service closes."""
        self._instances: dict[Hashable, Any] = {}

    def resolve_path(self, name: str) -> Path:
        return self.directory / Path(name).expanduser()

    def get_or_create[Made](self, key: Hashable, factory: Callable[[], Made]) -> Made:
        """Return the instance stored under `key`. The first call creates it with `factory`."""
        if key not in self._instances:
            self._instances[key] = factory()
        instance: Made = self._instances[key]
        return instance
