"""The interface of an auth plugin."""

import ssl
from contextvars import ContextVar
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from pydantic import BaseModel, ConfigDict

from reach.protocol.errors import InvalidInput, ReachError
from reach_connector.errors import NotSent, ToolError
from reach_connector.service.resources import Resources
from reach_connector.transport.request import Request

# The monotonic deadline for obtaining credentials. It precedes the attempt's timeout, which would leave a write
# `unknown`.
SIGN_DEADLINE: ContextVar[float | None] = ContextVar("sign_deadline", default=None)


class Auth(BaseModel):
    """Base class of auth plugins. Its fields are its manifest settings. Construction reads no secret; `open` does."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    async def open(self, resources: Resources) -> None:
        """Read secrets through `resources.secrets`, which masks them from then on."""

    async def sign(self, request: Request) -> None:
        """Add credentials to `request` in place. Called for every attempt."""

    async def renew(self, refused: Request) -> bool:
        """Handle the backend's rejection of the credentials in `refused`. Return True to sign and send it once more."""
        return False

    def secure(self, context: ssl.SSLContext) -> None:
        """Add the plugin's TLS settings to `context`."""


@cache
def find_plugin(name: str) -> type[Auth]:
    """Return the plugin class with the entry point `name`. Raises InvalidInput if none is installed."""
    installed = entry_points(group="reach.auth")
    if name not in installed.names:
        raise InvalidInput(
            f"no auth plugin is called {name!r}; these are installed: {', '.join(sorted(installed.names))}"
        )
    plugin: type[Auth] = installed[name].load()
    return plugin


class Credentials:
    """A tool's plugins, applied in order."""

    def __init__(self, plugins: list[Auth]) -> None:
        self.plugins = plugins
        self.key = tuple(map(id, plugins))

    def find_by_type(self, plugin_class: Any) -> Any:
        return next((plugin for plugin in self.plugins if isinstance(plugin, plugin_class)), None)

    async def sign_request(self, request: Request) -> Request:
        """Return a signed copy of `request`. Raises ToolError, since nothing has been sent yet."""
        request = request.copy()
        for plugin in self.plugins:
            try:
                await plugin.sign(request)
            except ToolError:
                raise
            except Exception as error:
                reason = error.message if isinstance(error, ReachError) else f"{type(error).__name__}: {error}"
                raise NotSent(f"Authentication failed: {reason}", code="backend_auth") from error
        return request

    async def renew(self, refused: Request) -> bool:
        renewed = [await plugin.renew(refused) for plugin in self.plugins]
        return any(renewed)

    def get_tls_context(self, resources: Resources, ca_file: str | None) -> ssl.SSLContext:
        """Return a TLS context that trusts `ca_file`, shared by all tools with the same TLS settings."""

        def create_context() -> ssl.SSLContext:
            try:
                context = ssl.create_default_context(cafile=resources.resolve_path(ca_file) if ca_file else None)
            except OSError as error:
                raise InvalidInput(f"Cannot load the ca_file {ca_file}: {error.strerror}") from None
            for plugin in self.plugins:
                plugin.secure(context)
            return context

        tls_plugin_ids = tuple(id(plugin) for plugin in self.plugins if type(plugin).secure is not Auth.secure)
        return resources.get_or_create(("tls", ca_file, tls_plugin_ids), create_context)
