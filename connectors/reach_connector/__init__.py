"""The connector SDK, which exposes a business system's operations to agents as tools."""

from reach.protocol.identity import Identity
from reach.protocol.json_codec import ExactDecimal
from reach_connector.context import CallContext
from reach_connector.errors import BackendTimeout, NotSent, OutcomeUnknown, Throttled, ToolError
from reach_connector.loader import load_service
from reach_connector.python.class_connector import AuthExpired, BaseConnector
from reach_connector.python.connector import Connector
from reach_connector.service.service import Service

__all__ = [
    "AuthExpired",
    "BackendTimeout",
    "BaseConnector",
    "CallContext",
    "Connector",
    "ExactDecimal",
    "Identity",
    "NotSent",
    "OutcomeUnknown",
    "Service",
    "Throttled",
    "ToolError",
    "load_service",
]
