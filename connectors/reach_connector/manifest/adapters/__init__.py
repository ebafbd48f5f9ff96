"""One adapter for each backend protocol. An adapter is imported only when a manifest uses it."""

import pkgutil
from typing import Any

from reach.manifest.backend import BackendEntry
from reach.manifest.entry import EntryError
from reach.manifest.tool_types import TOOL_TYPES
from reach_connector.manifest.adapters.base import Adapter
from reach_connector.service.resources import Resources

__all__ = ["Adapter", "Resources", "get_adapter_class"]

ADAPTER_PATHS = {
    "http": "http.adapter:HttpAdapter",
    "soap": "soap.adapter:SoapAdapter",
    "grpc": "grpc.adapter:GrpcAdapter",
    "mcp": "mcp.adapter:McpAdapter",
    "dubbo": "dubbo:DubboAdapter",
    "kafka": "kafka:KafkaAdapter",
    "sql": "sql:SqlAdapter",
}
OPTIONAL_PROTOCOLS = ("soap", "grpc", "sql", "mcp")


def get_adapter_class(tool: BackendEntry) -> type[Adapter[Any]]:
    """Import and return the adapter class for `tool`'s protocol. Raise EntryError if its extra is missing."""
    protocol = next(name for name, model in TOOL_TYPES.items() if type(tool) is model)
    try:
        adapter_class: type[Adapter[Any]] = pkgutil.resolve_name(f"{__name__}.{ADAPTER_PATHS[protocol]}")
    except ModuleNotFoundError as error:
        if protocol not in OPTIONAL_PROTOCOLS:
            raise
        raise EntryError(f"{protocol} needs {error.name}: pip install 'reach-bus[{protocol}]'", "type") from None
    return adapter_class
