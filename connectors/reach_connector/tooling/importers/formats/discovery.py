"""Query a running server for its operations, through the adapter that the imported tools will use."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from reach.manifest.backend import BackendEntry
from reach.manifest.values import validate_endpoint
from reach.protocol.errors import InvalidInput, ReachError
from reach_connector.auth import Credentials
from reach_connector.auth.static import Bearer
from reach_connector.context import CallContext
from reach_connector.manifest.adapters import Adapter, Resources
from reach_connector.tooling.importers.models import ImportOptions

DISCOVERY_TIMEOUT_S = 60.0


def query_server[AdapterType: Adapter[Any], Result](
    options: ImportOptions,
    adapter_class: type[AdapterType],
    entry: BackendEntry,
    address: str | None,
    query: Callable[[AdapterType, CallContext], Awaitable[Result]],
) -> Result:
    """Run `query` on an `adapter_class` for `entry` at `address`. Raise InvalidInput on failure."""
    resources = Resources(options.output.resolve().parent)
    plugins = [Bearer(token_env=options.token_env)] if options.token_env and address else []
    adapter = adapter_class(entry, validate_endpoint(address), Credentials([*plugins]), resources)

    async def run_query() -> Result:
        async with resources.stack, asyncio.timeout(DISCOVERY_TIMEOUT_S):
            for plugin in plugins:
                await plugin.open(resources)
            await adapter.open()
            return await query(adapter, CallContext("import", timeout_s=DISCOVERY_TIMEOUT_S))

    try:
        return asyncio.run(run_query())
    except Exception as error:
        reason = error.message if isinstance(error, ReachError) else f"{type(error).__name__}: {error}"
        raise InvalidInput(
            resources.secrets.mask_text(f"Cannot list the operations of {options.spec}. {reason}")
        ) from None
