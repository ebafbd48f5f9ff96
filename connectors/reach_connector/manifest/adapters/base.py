"""The base class of protocol adapters, and helpers that all of them use."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from reach.manifest.backend import BackendEntry
from reach.manifest.fields import Placement
from reach.protocol import json_codec
from reach.protocol.expressions import format_text
from reach_connector.auth import Credentials, Request
from reach_connector.context import CallContext
from reach_connector.errors import ToolError
from reach_connector.service.classification import Observation, classify_observation
from reach_connector.service.reply import Reply
from reach_connector.service.resources import Resources

CONNECT_TIMEOUT_S = 3.0
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
DEFAULT_PLACEMENT = Placement()


def build_parameter_error(name: str, reason: str) -> ToolError:
    """Return an `invalid_params` error whose message is the parameter's `name` followed by `reason`."""
    return ToolError(f"{name} {reason}. Nothing was sent.", code="invalid_params")


def format_header_value(value: Any) -> str:
    """Format `value` for a header. List items, and the keys and values of an object, are joined with commas."""
    if isinstance(value, dict):
        value = [part for pair in value.items() for part in pair]
    return ",".join(map(format_text, value)) if isinstance(value, list) else format_text(value)


def convert_fractions(data: Any, convert: Callable[[Decimal], Any]) -> Any:
    """Return the JSON `data` with `convert` applied to the exact value of each number that is not an int."""
    if isinstance(data, dict):
        return {key: convert_fractions(item, convert) for key, item in data.items()}
    if isinstance(data, list):
        return [convert_fractions(item, convert) for item in data]
    return convert(json_codec.to_decimal(data)) if isinstance(data, float | Decimal) else data


class Adapter[Entry: BackendEntry](ABC):
    """Calls the backend of one tool over one protocol.

    `call` makes one attempt and never retries a write. It raises NotSent only if the backend provably received nothing,
    and passes every response to `classify_observation`.
    """

    def __init__(self, tool: Entry, address: str | None, credentials: Credentials, resources: Resources) -> None:
        self.tool = tool
        self.address = address or ""
        self.credentials = credentials
        self.resources = resources
        self.is_write = tool.is_write
        self.fixed_headers: dict[str, str] = {}

    def prepare(self) -> None:  # noqa: B027
        """Load local files and validate the tool against them. Raise EntryError on a mismatch."""

    async def open(self) -> None:
        """Resolve secrets and create clients. The backend need not be reachable."""
        self.fixed_headers = self.resources.secrets.resolve_settings(self.tool.headers)

    @abstractmethod
    async def call(self, values: dict[str, Any], params: dict[str, Any], ctx: CallContext) -> Reply:
        """Send `values` to the backend and return its reply. `params` are the agent's parameters before `map`."""

    async def query_reconcile_endpoint(self, values: dict[str, Any], ctx: CallContext) -> Reply:
        """Query the tool's reconcile endpoint for the write with `values`. Raise ToolError if there is none."""
        raise ToolError("This protocol has no reconcile endpoint; name a read with `tool`.", code="no_reconcile")

    def get_connect_timeout_s(self, ctx: CallContext) -> float:
        # This must expire before the call's timeout, or a write that was never sent would end as unknown.
        return self.tool.connect_timeout_s or min(CONNECT_TIMEOUT_S, (ctx.timeout_s or float("inf")) * 0.75)

    def get_read_timeout_s(self, ctx: CallContext) -> float:
        """Return the longest wait for data from the backend. Only a job can lack `ctx.timeout_s`."""
        return ctx.timeout_s or self.tool.idle_timeout_s

    def classify_observation(self, observation: Observation) -> Reply:
        return classify_observation(
            observation, is_write=self.is_write, refusal=self.tool.refusal, success=self.tool.success
        )

    def split_values(self, values: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the body values and the header values in `values`, keyed by their wire names."""
        body: dict[str, Any] = {}
        headers: dict[str, Any] = {}
        placements = self.tool.placements
        # Declared parameters go last, so that an undeclared one with the same wire name cannot overwrite them.
        for name in sorted(values, key=placements.__contains__):
            placement = placements.get(name, DEFAULT_PLACEMENT)
            (headers if placement.location == "header" else body)[placement.wire_name or name] = values[name]
        return body, headers

    def build_base_request(self, method: str, url: str, headers: dict[str, Any], ctx: CallContext) -> Request:
        """Return a request without a body. The headers of the tool and of `ctx` override the agent's `headers`."""
        request = Request(method, url, user_token=ctx.user_token)
        for name, value in headers.items():
            if value is not None:
                request.headers[name] = format_header_value(value)
                if CONTROL_CHARACTERS.search(request.headers[name]):
                    raise build_parameter_error(
                        name, "goes in a header, so it cannot hold line breaks or control characters"
                    )
        for name, value in self.fixed_headers.items():
            request.set_header(name, value)
        if ctx.traceparent:
            request.set_header("traceparent", ctx.traceparent)
        if ctx.tracestate:
            request.set_header("tracestate", ctx.tracestate)
        if self.is_write:
            request.set_header(self.tool.idempotency_header, ctx.reach_id)
        return request
