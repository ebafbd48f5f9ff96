"""Function-based connectors: typed Python functions as tools."""

import inspect
import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from reach.manifest.backend import AuthEntry
from reach.manifest.diagnostics import explain_validation_error, list_model_keys
from reach.manifest.document import NESTED_KEYS
from reach.manifest.entry import EntryError, PlanEntry, ToolEntry
from reach.protocol import json_codec
from reach.protocol.errors import InvalidInput
from reach.protocol.tool import ServiceSpec, ToolSpec
from reach_connector.context import CallContext
from reach_connector.python.signatures import ToolSignature, generate_schema, has_alias_opt_out
from reach_connector.service import threads
from reach_connector.service.reply import Reply, UnreadableReplyError, split_large_reply, to_json_data
from reach_connector.service.resources import Resources
from reach_connector.service.secrets import SecretRegistry
from reach_connector.service.service import Service
from reach_connector.service.sliced_payload import iter_lists

if TYPE_CHECKING:
    from reach_connector.auth.user_oauth2 import UserOAuth2

NON_FINITE_NUMBER = re.compile(rb"NaN|Infinity")
LONG_LIST_ITEMS = 1000  # A value with such a list may be large, and its JSON is smaller than a converted copy.
ANY_ADAPTER = TypeAdapter[Any](Any, config=ConfigDict(ser_json_inf_nan="constants", defer_build=True))
type Refusals = tuple[type[Exception], ...]


def parse_refusals(tool_id: str, refusal: Any) -> Refusals:
    """Return the exception classes of a Python tool's `refusal`, which is one class or several."""
    classes = tuple(refusal) if isinstance(refusal, tuple | list) else (refusal,)
    if not all(isinstance(item, type) and issubclass(item, Exception) for item in classes):
        raise InvalidInput(f"{tool_id}: refusal: give the exception classes that mean that nothing was changed.")
    return classes


def build_reply(value: Any, annotation: Any = None) -> Reply:
    """Convert a tool's return `value`, whose declared type is `annotation`, to a Reply.

    Raises UnreadableReplyError if `value` is not JSON-serializable.
    """
    try:
        sample = value[0] if isinstance(value, list | tuple) and value else value
        if has_alias_opt_out(annotation or type(sample)):
            value = ANY_ADAPTER.dump_python(value, mode="json")  # Only this call follows each model's own setting.
        if any(len(items) >= LONG_LIST_ITEMS for _, items in iter_lists(value)):
            content = json_codec.encode(value, by_alias=True, inf_nan_mode="strings")
            return split_large_reply(content) or Reply(json_codec.decode(content))
        data = json_codec.to_json_value(value, by_alias=True)
        return Reply(to_json_data(data) if NON_FINITE_NUMBER.search(json_codec.encode(data)) else data)
    except Exception:  # The tool has already run, so this must not fail a write.
        raise UnreadableReplyError(
            f"the tool returned a {type(value).__name__} that cannot be written as JSON"
        ) from None


class FunctionRunner:
    """The ToolRunner of a function."""

    def __init__(
        self, entry: ToolEntry, function: Callable[..., Any], signature: ToolSignature, refusals: Refusals
    ) -> None:
        self.entry = entry
        self.refusals = refusals
        self._function = function
        self._signature = signature
        self._is_async = inspect.iscoroutinefunction(function)
        self._defaults = entry.defaults
        self.hook: tuple[Callable[..., Any], ToolSignature] | None = None

    async def run(self, params: dict[str, Any], ctx: CallContext) -> Reply:
        arguments = self._signature.bind_arguments(self._defaults | params if self._defaults else params, ctx)
        pending_result = (
            self._function(**arguments) if self._is_async else threads.run_function(self._function, ctx, **arguments)
        )
        return build_reply(await pending_result, self._signature.return_annotation)

    async def look_up_write(self, params: dict[str, Any], ctx: CallContext) -> Reply | None:
        assert self.hook
        function, signature = self.hook
        hook_parameters = signature.parameters["properties"]
        hook_params = {
            name: value for name, value in params.items() if signature.accepts_extra or name in hook_parameters
        }
        hook_result = await threads.run_function(function, ctx, **signature.bind_arguments(hook_params, ctx))
        if hook_result is False:  # As a payload, False would settle a write that never happened as `ok`.
            return None
        return None if hook_result is None else build_reply(hook_result)


class Connector:
    """A service and its tools. Construction has no side effects, so registering and linting need no secrets."""

    def __init__(
        self,
        service_name: str,
        version: str = "1.0.0",
        *,
        concurrency_limit: int | None = None,
        job_slots: int | None = None,
        rate_limit: str | None = None,
        group: str | None = None,
        endpoint: str | None = None,
    ) -> None:
        self.service_name = service_name
        self.version = version
        self.endpoint = endpoint
        """The backend's address, for the tools' own use; `--endpoint` replaces it."""
        self.runners: dict[str, Any] = {}
        self.user_auth: dict[str, UserOAuth2] = {}
        self._group = group
        self._limits = {"concurrency_limit": concurrency_limit, "job_slots": job_slots, "rate_limit": rate_limit}
        self._entries: dict[str, ToolEntry] = {}
        self._specs: dict[str, ToolSpec] = {}
        self._lifespans: list[Callable[[], Any]] = []
        self._secrets: SecretRegistry | None = None

    def tool[Function: Callable[..., Any]](
        self, tool_id: str, *, refusal: type[Exception] | Refusals = (), auth: dict[str, Any] | None = None, **keys: Any
    ) -> Callable[[Function], Function]:
        """Return a decorator that registers a function as the tool `tool_id`.

        `keys` are the keys of a manifest tool; without `effect="read"` the tool is a write. `refusal` names the
        exceptions that mean that nothing changed. Any other exception leaves a write `unknown`. `auth` is a manifest's
        `oauth2` method with `on_behalf_of`; the function then finds the user's token in `ctx.backend_token`.
        """
        if not isinstance(tool_id, str):
            raise InvalidInput('Give the tool its id: @connector.tool("inventory.stock.query", effect="read").')

        def register_function(function: Function) -> Function:
            signature = ToolSignature(function)
            derived_keys = {"description": signature.description, "parameters": signature.parameters}
            entry = self.add_tool_entry(tool_id, {**derived_keys, "returns": signature.return_annotation, **keys})
            self.runners[tool_id] = FunctionRunner(entry, function, signature, parse_refusals(tool_id, refusal))
            if auth is not None:
                self._add_user_auth(tool_id, auth)
            return function

        return register_function

    def _add_user_auth(self, tool_id: str, auth: dict[str, Any]) -> None:
        # Imported here, so that other Python connectors do not load the auth plugins.
        from reach_connector.auth.user_oauth2 import UserOAuth2

        try:
            entry = AuthEntry.model_validate(auth)
            if not entry.is_per_user:
                raise InvalidInput(
                    f"{tool_id}: auth: a Python tool takes only `type: oauth2` with `on_behalf_of: user`."
                )
            self.user_auth[tool_id] = UserOAuth2.model_validate(entry.model_extra)
            self._specs[tool_id] = ToolSpec.model_validate({**dict(self._specs[tool_id]), "on_behalf_of": "user"})
        except ValidationError as error:
            raise _build_invalid_input(f"{tool_id}: auth", error, list_model_keys(UserOAuth2)) from None

    def reconcile[Function: Callable[..., Any]](
        self, tool_id: str, *, max_processing_s: float | None = None
    ) -> Callable[[Function], Function]:
        """Return a decorator that registers the reconcile hook of the write `tool_id`.

        The hook takes any of the write's parameters, and a CallContext with the write's `reach_id`. It returns the
        write's result, or None if the backend has no record of it. `max_processing_s` is the longest delay until the
        hook can see a write; without it, None never settles the write as failed.
        """

        def register_hook(function: Function) -> Function:
            if tool_id not in self.runners or self._specs[tool_id].effect != "write":
                raise InvalidInput(f"A reconcile hook follows its write, and {tool_id} is not a write defined above.")
            self.runners[tool_id].hook = function, ToolSignature(function)
            fields = {**dict(self._specs[tool_id]), "reconcile": True, "max_processing_s": max_processing_s}
            try:
                self._specs[tool_id] = ToolSpec.model_validate(fields)
            except ValidationError as error:
                raise _build_invalid_input(tool_id, error, []) from None
            return function

        return register_hook

    def plan(self, tool_id: str, steps: Sequence[Any], **keys: Any) -> None:
        """Register the plan `steps` as the tool `tool_id`. `keys` are `mode`, `output` and the keys of any tool."""
        self.add_tool_entry(tool_id, {"steps": list(steps), **keys}, PlanEntry)

    def lifespan[Lifespan: Callable[[], AsyncIterator[None]]](self, function: Lifespan) -> Lifespan:
        """Register an async generator that runs up to its `yield` before the first call, and to its end at shutdown."""
        self._lifespans.append(asynccontextmanager(function))
        return function

    def secret(self, variable: str) -> str:
        """Return the value of the environment `variable`, and mask it in all later results and errors."""
        return self._get_secrets().from_env(variable)

    def mask(self, value: str) -> str:
        """Mask `value`, such as a session token, in all later results and errors, and return it."""
        return self._get_secrets().add(value, expires=True)

    def _get_secrets(self) -> SecretRegistry:
        if self._secrets is None:
            raise InvalidInput("Read secrets inside a tool or @connector.lifespan, so that registering needs none.")
        return self._secrets

    def add_tool_entry(self, tool_id: str, keys: dict[str, Any], model: type[ToolEntry] = ToolEntry) -> ToolEntry:
        """Validate `keys` as `model` and add the tool to the contract. Raises InvalidInput, also for a duplicate id."""
        if tool_id in self._entries:
            raise InvalidInput(f"{tool_id} appears twice; give each tool its own id.")
        try:
            for key, mode in (("parameters", "validation"), ("returns", "serialization")):
                if not isinstance(keys.get(key), dict | list | None):
                    keys[key] = generate_schema(keys[key], mode) or None
            entry = model.model_validate({"tool_id": tool_id, "group": self._group, **keys})
            self._specs[tool_id] = entry.build_contract(self.service_name, self.version)
            entry.check_consistency()
        except ValidationError as error:
            raise _build_invalid_input(tool_id, error, [*list_model_keys(model), *NESTED_KEYS]) from None
        except EntryError as fault:
            raise InvalidInput(f"{tool_id}: {fault.path[0]}: {fault}") from None
        except PydanticUserError as error:
            reason = error.message.split(". ")[0]
            raise InvalidInput(f"{tool_id}: its return type gives no JSON Schema; set `returns=`. {reason}") from None
        self._entries[tool_id] = entry
        return entry

    def service(self) -> Service:
        """Build the Service that a worker runs and that a unit test can call."""
        if not self._specs:
            raise InvalidInput(f"{self.service_name} has no tools; add one with @connector.tool(...).")
        fields = {"service_name": self.service_name, "version": self.version, "tools": list(self._specs.values())}
        try:
            spec = ServiceSpec.model_validate(fields | self._limits)
        except ValidationError as error:
            raise _build_invalid_input(self.service_name, error, []) from None
        return Service(spec, [note for entry in self._entries.values() for note in entry.notes], self)

    async def open(self, stack: AsyncExitStack, secrets: SecretRegistry) -> None:
        self._secrets = secrets
        resources = Resources(Path.cwd())
        resources.stack, resources.secrets = stack, secrets
        for plugin in self.user_auth.values():
            await plugin.open(resources)
        for lifespan in self._lifespans:
            await stack.enter_async_context(lifespan())


def _build_invalid_input(subject: str, error: ValidationError, known_keys: list[str]) -> InvalidInput:
    faults = [
        ": ".join(filter(None, [".".join(map(str, path)), fix]))
        for path, fix in explain_validation_error(error, known_keys)
    ]
    return InvalidInput(f"{subject}: {'; '.join(faults)}")
