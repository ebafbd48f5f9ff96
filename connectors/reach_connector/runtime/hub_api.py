"""The worker's requests to the hub."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from pydantic import BaseModel, ValidationError

from reach.protocol import json_codec
from reach.protocol.errors import Unavailable
from reach.protocol.structs import encode
from reach.protocol.tool import ServiceSpec
from reach.runtime.hub_client import HubClient


async def request_model[M: BaseModel](
    hub: HubClient,
    model: type[M],
    method: str,
    path: str,
    body: bytes | AsyncIterator[bytes] | None = None,
    **options: Any,
) -> M:
    """Return the reply as `model`. Any other content, such as a proxy's error page, raises Unavailable."""
    return parse_reply(model, await hub.request(method, path, body, **options), hub, path)


def parse_reply[M: BaseModel](model: type[M], content: bytes, hub: HubClient, path: str) -> M:
    try:
        return json_codec.decode_model(model, content)
    except ValidationError:
        raise Unavailable(f"The reply from {hub.url}{path} is not a valid {model.__name__}.") from None


class HelloReply(BaseModel):
    endpoint: str | None = None
    calls_since: float


async def send_hello(hub: HubClient, spec: ServiceSpec) -> HelloReply:
    """Send `spec` to the hub. Raises Conflict if it differs from the registered version."""
    contract = encode(spec.model_copy(update={"endpoint": None}))
    return await request_model(hub, HelloReply, "POST", "/connector/hello", contract, timeout_s=30)


class ContractCheck:
    """A worker can start while the hub is down, but must claim nothing until the hub has verified its contract."""

    def __init__(self, hub: HubClient, spec: ServiceSpec) -> None:
        self._hub = hub
        self._spec = spec
        self._lock = asyncio.Lock()
        self.has_passed = False

    async def verify_contract(self) -> None:
        """Have the hub verify the contract, unless it has already. Raises Conflict on a mismatch."""
        async with self._lock:
            if not self.has_passed:
                await send_hello(self._hub, self._spec)
                self.has_passed = True
