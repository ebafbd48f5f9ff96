"""Run a manifest's tools: map the parameters, call the protocol's adapter, and select the payload from the reply."""

import asyncio
import inspect
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from reach.manifest import Manifest
from reach.manifest.backend import BackendEntry
from reach.manifest.diagnostics import explain_validation_error, list_model_keys
from reach.manifest.entry import EntryError, ToolEntry
from reach.protocol import json_codec
from reach.protocol.errors import InvalidInput
from reach.protocol.typed_values import normalize_integers
from reach_connector.auth import Auth, Credentials, find_plugin
from reach_connector.auth.user_oauth2 import UserOAuth2
from reach_connector.context import CallContext
from reach_connector.errors import OutcomeUnknown, ToolError
from reach_connector.manifest.adapters import Adapter, Resources, get_adapter_class
from reach_connector.manifest.mapping import Functions, evaluate_mapping, find_optional_names, format_as_of
from reach_connector.service import threads
from reach_connector.service.classification import find_error_field
from reach_connector.service.module_loader import import_file
from reach_connector.service.reply import MISSING, Reply, UnreadableReplyError, get_at_path
from reach_connector.service.secrets import SecretRegistry

SEARCH_RESULT_FIELDS = (
    "data",
    "items",
    "results",
    "result",
    "records",
    "rows",
    "list",
    "content",
    "value",
    "found",
    "exists",
    "count",
    "total",
)


class ManifestRunner:
    """The ToolRunner of one manifest tool."""

    adapter: Adapter[Any]

    def __init__(self, entry: BackendEntry, backend: ManifestBackend) -> None:
        self.entry: ToolEntry = entry
        self.tool = entry
        self._backend = backend
        self._defaults = entry.defaults
        self._schema = entry.parameter_schema
        self._optional_names = find_optional_names(self._schema)

    async def _map_parameters(self, params: dict[str, Any], ctx: CallContext) -> dict[str, Any]:
        """Return the backend's values for the agent's `params`. Raises ToolError if the mapping fails."""
        tool, functions = self.tool, self._backend.functions
        values: dict[str, Any]
        if isinstance(tool.map, str):
            try:
                values = json_codec.to_json_value(await threads.run_function(functions[tool.map], None, dict(params)))
            except ToolError:
                raise
            except Exception as error:
                raise ToolError(f"{tool.map} raised {type(error).__name__}: {error}", code="bad_mapping") from error
            if not isinstance(values, dict):
                raise ToolError(f"{tool.map} must return a dict.", code="bad_mapping")
        else:
            values = (
                params if tool.map is None else evaluate_mapping(tool.map, params, ctx, self._optional_names, functions)
            )
        if tool.snapshot == "as_of" and ctx.as_of:
            return {**values, tool.as_of_param: format_as_of(ctx)}
        return values

    async def run(self, params: dict[str, Any], ctx: CallContext) -> Reply:
        params = normalize_integers(self._defaults | params, self._schema)
        values = await self._map_parameters(params, ctx)
        try:
            reply = await self.adapter.call(values, params, ctx)
        except ToolError as error:
            if error.fields:
                error.fields = {self._get_parameter_name(name): fault for name, fault in error.fields.items()}
            raise
        except OutcomeUnknown, UnreadableReplyError:
            raise
        except Exception as error:  # The request may already have been sent.
            raise OutcomeUnknown(f"The adapter raised {type(error).__name__}: {error}") from error
        return _select_data(reply, self.tool.select)

    def _get_parameter_name(self, field: str) -> str:
        """Return the agent's name for the backend's dotted `field`."""
        wire_name, dot, rest = field.partition(".")
        names = (name for name, placement in self.tool.placements.items() if placement.wire_name == wire_name)
        return next(names, wire_name) + dot + rest

    async def look_up_write(self, params: dict[str, Any], ctx: CallContext) -> Reply | None:
        hook, params = self.tool.reconcile, normalize_integers(self._defaults | params, self._schema)
        assert hook
        try:
            if hook.tool:
                lookup_params = evaluate_mapping(
                    hook.params, params, ctx, self._optional_names, self._backend.functions
                )
                reply = await self._backend.runners[hook.tool].run(lookup_params, ctx)
            else:
                reply = await self.adapter.query_reconcile_endpoint(
                    params | await self._map_parameters(params, ctx), ctx
                )
        except ToolError as error:
            if error.code == "not_found":
                return None
            raise
        # A search with no match returns an empty list.
        if (hook.select and get_at_path(reply.data, hook.select.removesuffix(".0")) in ([], None)) or reply.data == []:
            if reply.incomplete_reason:
                raise UnreadableReplyError(reply.incomplete_reason)
            return None
        selected_reply = _select_data(reply, hook.select)
        if (
            not selected_reply.data or selected_reply.is_file or not isinstance(selected_reply.data, dict | list)
        ):  # Such as a login page.
            raise UnreadableReplyError("it holds no record of the write")
        if isinstance(selected_reply.data, dict):
            _check_record(selected_reply.data, is_selected=bool(hook.select))
        return selected_reply


def _check_record(record: dict[str, Any], *, is_selected: bool) -> None:
    """Raise UnreadableReplyError if `record` may be an error or an empty search result.

    Accepting it would settle the write as `ok`.
    """
    if name := find_error_field(record):
        raise UnreadableReplyError(f"its `{name}` reports an error")
    empty_names = [name for name in SEARCH_RESULT_FIELDS if record.get(name, True) in (None, False, [], {})]
    if empty_names and not is_selected:
        raise UnreadableReplyError(
            f"its `{empty_names[0]}` is empty, as in a search with no match; set `reconcile.select`"
        )


def _select_data(reply: Reply, path: str | None) -> Reply:
    """Replace `reply.data` by its value at `path`. Raises UnreadableReplyError if there is none."""
    reply.data = get_at_path(reply.data, path)
    if reply.data is MISSING:
        raise UnreadableReplyError(f"the reply has no {path}", reply)
    return reply


class ManifestBackend:
    """The ToolProvider of a manifest. File names in `manifest` are relative to `directory`."""

    def __init__(self, manifest: Manifest, directory: Path) -> None:
        self._manifest = manifest
        self._directory = directory
        self.functions: Functions = {}
        self.runners = {
            tool.tool_id: ManifestRunner(tool, self) for tool in manifest.tools if isinstance(tool, BackendEntry)
        }
        self._tool_indexes = {tool.tool_id: index for index, tool in enumerate(manifest.tools)}
        # Tools with the same settings share one plugin, and so one token.
        self._plugins: dict[str, Auth] = {}
        self.user_auth: dict[str, UserOAuth2] = {}
        for runner in self.runners.values():
            self._load_plugins(runner.tool)
            self._add_user_auth(runner.tool)

    def _build_manifest_error(self, tool: BackendEntry, *faults: tuple[Any, str]) -> InvalidInput:
        tool_path = ("tools", self._tool_indexes[tool.tool_id])
        return self._manifest.source.build_error([((*tool_path, *path), fix) for path, fix in faults])

    def _load_plugins(self, tool: BackendEntry) -> None:
        for index, entry in enumerate(tool.auth):
            if repr(entry) in self._plugins:
                continue
            try:
                plugin = UserOAuth2 if entry.is_per_user else find_plugin(entry.type)
                self._plugins[repr(entry)] = plugin.model_validate(entry.model_extra)
            except InvalidInput as error:
                raise self._build_manifest_error(tool, (("auth", index, "type"), error.message)) from None
            except ValidationError as error:
                faults = [
                    (("auth", index, *path), fix)
                    for path, fix in explain_validation_error(error, list_model_keys(plugin))
                ]
                raise self._build_manifest_error(tool, *faults) from None

    def _add_user_auth(self, tool: BackendEntry) -> None:
        """Add the per-user plugin of `tool` to `user_auth`. Raise InvalidInput if another could replace its token."""
        plugins = [self._plugins[repr(entry)] for entry in tool.auth]
        for index, plugin in enumerate(plugins):
            if isinstance(plugin, UserOAuth2):
                if any(map(plugin.conflicts_with, [*plugins[:index], *plugins[index + 1 :]])):
                    fix = f"another method would replace the user's token in {plugin.header}; remove that method"
                    raise self._build_manifest_error(tool, (("auth", index), fix))
                self.user_auth[tool.tool_id] = plugin

    def prepare(self) -> None:
        """Load the files that the manifest names and validate it against them. Needs no secret and no server."""
        if self._manifest.head.functions:
            module = import_file(self._directory / self._manifest.head.functions)
            module_functions = inspect.getmembers(module, inspect.isfunction)
            self.functions = {name: function for name, function in module_functions if not name.startswith("_")}
        self._resources = Resources(self._directory)
        for runner in self.runners.values():
            tool = runner.tool
            try:
                if isinstance(tool.map, str) and tool.map not in self.functions:
                    raise EntryError(f"{self._manifest.head.functions} has no function {tool.map}", "map")
                credentials = Credentials([self._plugins[repr(entry)] for entry in tool.auth])
                runner.adapter = get_adapter_class(tool)(
                    tool, self._manifest.resolve_address(tool), credentials, self._resources
                )
                runner.adapter.prepare()
            except EntryError as fault:
                raise self._build_manifest_error(tool, (fault.path, str(fault))) from None

    async def open(self, stack: AsyncExitStack, secrets: SecretRegistry) -> None:
        await asyncio.to_thread(self.prepare)
        self._resources.stack, self._resources.secrets = stack, secrets
        for plugin in self._plugins.values():
            await plugin.open(self._resources)
        for runner in self.runners.values():
            if runner.tool.needs_address and not runner.adapter.address:
                raise self._build_manifest_error(
                    runner.tool, ((), "the tool has no address; set base_url, or give --endpoint")
                )
            await runner.adapter.open()
