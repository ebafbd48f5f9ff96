"""Class-based connectors: one tool, defined by the methods `auth`, `invoke` and `transform`."""

import asyncio
import inspect
import re
from collections.abc import Callable
from typing import Any

from reach.manifest.entry import ToolEntry
from reach.protocol.errors import InvalidInput
from reach_connector.context import CallContext
from reach_connector.errors import NotSent, ToolError
from reach_connector.python.connector import Connector, build_reply, parse_refusals
from reach_connector.python.signatures import ToolSignature, get_docstring_summary
from reach_connector.service import threads
from reach_connector.service.reply import Reply, UnreadableReplyError
from reach_connector.service.secrets import SECRET_NAME_PATTERN

SERVICE_KEYS = ("version", "concurrency_limit", "job_slots", "rate_limit", "endpoint")
AUTH_NAME_PATTERN = re.compile("auth|cookie|session", re.IGNORECASE)


class AuthExpired(ToolError):
    """Raised by `invoke` when the backend rejects its credentials. `auth` runs again and `invoke` is retried once."""

    code = "backend_auth"


class BaseConnector:
    """Base class of a one-tool connector. Manifest keys (`tool_id`, `effect`, `returns`...) are class attributes.

    Each method may be sync or async. `invoke` takes `params`, or `params` and `ctx`, or typed parameters.
    """

    credentials: Any = None
    """The return value of `auth`."""
    endpoint: str | None = None
    invoke: Callable[..., Any]

    def auth(self) -> Any:
        """Authenticate before the first call. The return value becomes `credentials`, and is masked in all output."""

    def transform(self, raw: Any) -> Any:
        """Convert `raw`, the return value of `invoke`, to the payload."""
        return raw


class ClassRunner:
    """The ToolRunner of a BaseConnector instance."""

    def __init__(self, instance: BaseConnector, connector: Connector, tool_id: str) -> None:
        self._instance = instance
        self._connector = connector
        self._auth_lock = asyncio.Lock()
        self._auth_count = 0
        parameter_names = list(inspect.signature(instance.invoke).parameters)
        self._signature = None if parameter_names[:1] == ["params"] else ToolSignature(instance.invoke)
        self._takes_context = len(parameter_names) > 1
        self._has_transform = type(instance).transform is not BaseConnector.transform
        last_step = instance.transform if self._has_transform else instance.invoke
        return_annotation = inspect.signature(last_step, eval_str=True).return_annotation
        self._return_annotation = None if return_annotation is inspect.Signature.empty else return_annotation
        keys = {
            "description": get_docstring_summary(type(instance).__doc__ or instance.invoke.__doc__),
            "parameters": self._signature.parameters if self._signature else {"type": "object"},
            "returns": self._return_annotation,
            **{key: getattr(instance, key) for key in ToolEntry.model_fields if hasattr(instance, key)},
            "tool_id": tool_id,
        }
        self.entry = connector.add_tool_entry(tool_id, keys)
        self.refusals = parse_refusals(tool_id, getattr(instance, "refusal", ()))
        self.hook: Any = None

    async def _authenticate(self, expected_auth_count: int) -> None:
        """Run `auth`, unless another call has done so since the caller read `expected_auth_count`."""
        async with self._auth_lock:
            if self._auth_count != expected_auth_count:
                return
            self._instance.endpoint = self._connector.endpoint
            try:
                self._instance.credentials = await threads.run_function(self._instance.auth, None)
            except ToolError:
                raise
            except Exception as error:
                raise NotSent(f"Authentication failed: {type(error).__name__}: {error}", code="backend_auth") from error
            self._register_secrets(self._instance.credentials)
            self._auth_count += 1

    def _register_secrets(self, credentials: Any) -> None:
        """Register the secret parts of `credentials` for masking."""
        if isinstance(credentials, str):
            self._connector.mask(credentials.rpartition(" ")[2])  # Skips a scheme such as "Bearer ".
        elif isinstance(credentials, tuple | list) and credentials:
            self._register_secrets(credentials[-1])  # Skips the user name of a pair.
        elif isinstance(credentials, dict):
            for name, value in credentials.items():
                if SECRET_NAME_PATTERN.search(str(name).replace("-", "_")) or AUTH_NAME_PATTERN.search(str(name)):
                    self._register_secrets(value)

    async def _invoke(self, params: dict[str, Any], ctx: CallContext) -> Any:
        if self._signature:
            return await threads.run_function(self._instance.invoke, ctx, **self._signature.bind_arguments(params, ctx))
        return await threads.run_function(self._instance.invoke, ctx, params, *[ctx] * self._takes_context)

    async def _transform_reply(self, raw: Any, ctx: CallContext) -> Reply:
        try:
            value = await threads.run_function(self._instance.transform, ctx, raw) if self._has_transform else raw
            return build_reply(value, self._return_annotation)
        except ToolError, UnreadableReplyError:
            raise
        except Exception as error:  # `invoke` has succeeded, so this must not fail a write.
            raise UnreadableReplyError(f"transform raised {type(error).__name__}: {error}") from error

    async def run(self, params: dict[str, Any], ctx: CallContext) -> Reply:
        if not self._auth_count:
            await self._authenticate(0)
        auth_count, params = self._auth_count, self.entry.defaults | params
        try:
            raw = await self._invoke(params, ctx)
        except AuthExpired:
            if ctx.canceled:
                raise
            await self._authenticate(auth_count)
            raw = await self._invoke(params, ctx)
        return await self._transform_reply(raw, ctx)

    async def look_up_write(self, params: dict[str, Any], ctx: CallContext) -> Reply | None:
        await self._authenticate(0)
        raw = await threads.run_function(self.hook[0], ctx, params, ctx)
        return None if raw is None or raw is False else await self._transform_reply(raw, ctx)


def build_class_connector(connector_class: type[BaseConnector], tool_id: str | None = None) -> Connector:
    """Instantiate `connector_class` and wrap it in a Connector. `tool_id` overrides the class's own."""
    if not hasattr(connector_class, "invoke"):
        raise InvalidInput(f"{connector_class.__name__} needs a method `invoke(self, params)`.")
    instance = connector_class()
    snake_name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", connector_class.__name__).lower()
    settings = {key: getattr(instance, key) for key in SERVICE_KEYS if hasattr(instance, key)}
    connector = Connector(getattr(instance, "service_name", snake_name), **settings)
    tool_id = tool_id or str(getattr(instance, "tool_id", snake_name))
    connector.runners[tool_id] = ClassRunner(instance, connector, tool_id)
    if hook := getattr(instance, "reconcile", None):
        connector.reconcile(tool_id, max_processing_s=getattr(instance, "max_processing_s", None))(hook)
    return connector
