"""Store the payloads that are too large for a record at the hub, as streams."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial

from reach.protocol import json_codec, limits
from reach.protocol.call import Call, Invocation
from reach.protocol.errors import ReachError
from reach.protocol.result import Outcome, build_failed_outcome
from reach.runtime.hub_client import HubClient
from reach.runtime.retry import retry_until_success
from reach_connector.errors import ToolError
from reach_connector.runtime.hub_api import request_model
from reach_connector.runtime.outcomes import TOO_LARGE, omit_payload, prepare_outcome
from reach_connector.service.sliced_payload import SlicedPayload

# A call takes many iterations of the event loop. With a pause of 0, each of them would wait for a slice.
SLICE_PAUSE_S = 0.001


async def _iter_chunks(payload: SlicedPayload) -> AsyncIterator[bytes]:
    """Yield the JSON of `payload`, and let other calls run between its slices. Raises ToolError."""
    size = 0
    try:
        for chunk in payload:
            if (size := size + len(chunk)) > limits.PAYLOAD_BYTES:
                raise ToolError(TOO_LARGE, code="too_large")
            yield chunk
            await asyncio.sleep(SLICE_PAUSE_S)
    except ValueError as error:
        raise ToolError(f"The reply cannot be written as JSON: {error}", code="schema_drift") from None


class PayloadStore:
    def __init__(self, hub: HubClient) -> None:
        self._hub = hub

    async def finalize_payload(self, outcome: Outcome, invocation: Invocation) -> Outcome:
        """Return `outcome` with a payload that can be encoded and fits in a record, or with a `payload_url` instead.

        While the hub is down, a call with a claim waits for it, and any other becomes `unavailable`.
        """
        effect = invocation.target.effect
        if isinstance(sliced := outcome.payload, SlicedPayload):
            store = partial(self._store_sliced, outcome, sliced, invocation)
        else:
            outcome, content = prepare_outcome(outcome, effect)
            if len(content) <= limits.INLINE_PAYLOAD_BYTES:
                return outcome
            outcome = outcome.model_copy(update={"payload": None})
            store = partial(self._upload_payload, outcome, content, invocation.call)
        try:
            return await (retry_until_success("store a payload", store, ReachError) if invocation.claim else store())
        except ReachError as error:
            message = f"The reply is too large for a record, and cannot be stored now: {error.message}"
            return build_failed_outcome("unavailable", "payload_store_down", message, retryable=True)

    async def _store_sliced(self, outcome: Outcome, payload: SlicedPayload, invocation: Invocation) -> Outcome:
        chunks, head = _iter_chunks(payload), bytearray()
        try:
            async for chunk in chunks:
                head += chunk
                if len(head) > limits.INLINE_PAYLOAD_BYTES:
                    outcome = await self._upload_stream(outcome, head, chunks, invocation.call)
                    break
            else:
                outcome = outcome.model_copy(update={"payload": json_codec.decode(bytes(head))})
        except ToolError as error:
            return omit_payload(outcome, invocation.target.effect, error.code, error.message)
        outcome.warnings = [*(outcome.warnings or ()), *payload.warnings] or None
        return prepare_outcome(outcome, invocation.target.effect)[0]

    async def _upload_stream(
        self, outcome: Outcome, head: bytearray, tail: AsyncIterator[bytes], call: Call
    ) -> Outcome:
        failures: list[ToolError] = []

        async def iter_body() -> AsyncIterator[bytes]:
            yield bytes(head)
            try:
                async for chunk in tail:
                    yield chunk
            except ToolError as error:
                failures.append(error)  # aiohttp aborts the request, and reports a connection error in its place.
                raise

        try:
            return await self._upload_payload(outcome, iter_body(), call)
        except ReachError as error:
            raise failures[0] if failures else error from None

    async def _upload_payload(self, outcome: Outcome, content: bytes | AsyncIterator[bytes], call: Call) -> Outcome:
        owner = {"agent": call.agent, "key_id": call.key_id, "identity_key": call.identity_key}
        stored = await request_model(
            self._hub, Outcome, "POST", "/connector/payloads", content, query=owner, timeout_s=limits.PAYLOAD_UPLOAD_S
        )
        return outcome.model_copy(update={"payload": None, "payload_url": stored.payload_url})
