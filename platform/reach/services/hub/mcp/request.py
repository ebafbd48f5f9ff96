"""What the handlers know about the HTTP request that carries an MCP message."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mcp.server import ServerRequestContext
from starlette.requests import Request

from reach.services.hub.mcp.exact_numbers import ExactExchange
from reach.services.hub.mcp.identity import McpCaller

SCOPE_KEY = "reach.mcp"
McpContext = ServerRequestContext[Any, Any]


class McpRequest(NamedTuple):
    caller: McpCaller
    is_direct: bool
    is_streamed: bool  # The response can carry notifications.
    exchange: ExactExchange
    headers: Mapping[str, str]


def get_request(context: McpContext) -> McpRequest:
    assert isinstance(context.request, Request)
    request: McpRequest = context.request.scope[SCOPE_KEY]
    return request
