"""The HTTP and Kafka transports. Both produce a signed record on `reach.intents`."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Protocol
from urllib.parse import quote

from reach.protocol import json_codec, keys
from reach.protocol.errors import Unavailable
from reach.protocol.intent import compute_reach_id
from reach.protocol.result import Result
from reach.runtime.hub_client import HubClient
from reach.runtime.intents import LOOKUP_TIMEOUT_S, compute_intent_digest, encode_intent
from reach.runtime.retry import retry_until_deadline
from reach.runtime.settings import ConnectionSettings
from reach.runtime.tracing import (
    describe_tool_span,
    get_current_trace_context,
    is_tracing,
    record_span_error,
    start_span,
)

MAX_REQUEST_WAIT_S = 50.0  # Under the idle timeout of common proxies.
RETRY_TIMEOUT_S = 10.0
SendFunction = Callable[[dict[str, str] | None], Awaitable[Result]]


class Transport(Protocol):
    def send_intent(self, intent: dict[str, Any], wait_s: float) -> Awaitable[Result]: ...

    async def fetch_result(self, call_id: str, wait_s: float) -> Result: ...

    async def close(self) -> None: ...


def _send_traced(intent: dict[str, Any], send: SendFunction) -> Awaitable[Result]:
    """Call `send`, within a span of the current trace if the agent uses OpenTelemetry."""
    return _send_in_span(intent, send) if is_tracing() else send(None)


async def _send_in_span(intent: dict[str, Any], send: SendFunction) -> Result:
    call_id = str(intent["id"])
    reach_id = compute_reach_id(intent["agent"], call_id)
    name, attributes = "reach intent", {"reach.id": reach_id}
    if tool_id := intent.get("tool"):
        name, attributes = describe_tool_span(str(tool_id), call_id, reach_id)
    with start_span(name, None, attributes):
        result = await send(get_current_trace_context())
        if result.error and tool_id:
            record_span_error(result.status)
        return result


class KafkaTransport:
    def __init__(self, settings: ConnectionSettings, key: str, model: type[Result]) -> None:
        # An agent that uses HTTP loads no Kafka client.
        from reach.kafka.intent_client import IntentClient
        from reach.kafka.publisher import Publisher

        identity = keys.parse_identity(key)
        self._key = key
        self._publisher = Publisher(settings)
        self._client = IntentClient(settings, self._publisher, identity.name, {identity.key_id: key}.get, model)

    def send_intent(self, intent: dict[str, Any], wait_s: float) -> Awaitable[Result]:
        return _send_traced(intent, partial(self._client.send_intent, intent, self._key, wait_s))

    async def fetch_result(self, call_id: str, wait_s: float) -> Result:
        return await self._client.fetch_result(call_id, self._key, wait_s)

    async def close(self) -> None:
        await self._client.close()
        await self._publisher.close(1)


class HttpTransport:
    def __init__(self, settings: ConnectionSettings, key: str, model: type[Result]) -> None:
        self._hub = HubClient(settings, key)
        self._model = model

    def send_intent(self, intent: dict[str, Any], wait_s: float) -> Awaitable[Result]:
        return _send_traced(intent, partial(self._post_intent, intent, wait_s))

    async def _post_intent(self, intent: dict[str, Any], wait_s: float, headers: dict[str, str] | None) -> Result:
        compute_intent_digest(intent)  # Refuses what JSON cannot hold, as the other transport does.
        deadline, body = time.monotonic() + wait_s, encode_intent(intent)
        try:
            result = await self._request_with_retries(
                deadline, lambda wait: self._request("POST", "", body, wait, headers)
            )
        except Unavailable as error:
            raise Unavailable(
                f"{error.message} Intent {intent['id']} may have arrived; retry under that id."
            ) from error
        if (
            result.final
            or result.status == "awaiting_approval"
            or wait_s <= MAX_REQUEST_WAIT_S
            or intent.get("background")
        ):
            return result
        later = await self.fetch_result(intent["id"], deadline - time.monotonic())
        # A lookup is by id alone, and another user may have sent a read with this one.
        return later if later.digest == result.digest else result

    async def fetch_result(self, call_id: str, wait_s: float) -> Result:
        deadline, query = time.monotonic() + wait_s, f"&id={quote(call_id, safe='')}"
        while True:
            result = await self._request_with_retries(
                deadline, lambda wait: self._request("GET", query, None, wait, None)
            )
            if result.final or time.monotonic() >= deadline:
                return result

    def _request(
        self, method: str, query: str, body: bytes | None, wait_s: float, headers: dict[str, str] | None
    ) -> Awaitable[bytes]:
        path = f"/v1/intents?wait={wait_s:.3f}{query}"
        return self._hub.request(method, path, body, headers=headers, timeout_s=wait_s + 2 * LOOKUP_TIMEOUT_S)

    async def _request_with_retries(self, deadline: float, request: Callable[[float], Awaitable[bytes]]) -> Result:
        """Retry `request` while the hub is unavailable, as during a restart. The id makes a repeat safe."""
        content = await retry_until_deadline(
            lambda: request(min(max(deadline - time.monotonic(), 0), MAX_REQUEST_WAIT_S)),
            Unavailable,
            deadline=deadline,
            max_retry_s=RETRY_TIMEOUT_S,
        )
        return json_codec.decode_model(self._model, content)

    async def close(self) -> None:
        await self._hub.close()
