"""Execute the reads that need no claim. Their results go directly to the caller's Kafka topic."""

import asyncio
import time
from contextlib import nullcontext, suppress

from reach.kafka.consumer import ConsumeLoop
from reach.kafka.offsets import ConsumedRecord
from reach.kafka.publisher import Publisher
from reach.protocol import keys, limits
from reach.protocol.call import Invocation
from reach.protocol.messages import Message, build_result_message
from reach.protocol.result import Outcome
from reach.protocol.structs import encode
from reach_connector.runtime.circuit_breaker import OPEN_INTERVAL_S
from reach_connector.runtime.guarded_service import GuardedService
from reach_connector.runtime.invocation_executor import InvocationExecutor
from reach_connector.service.sliced_payload import SlicedPayload


class ReadExecutor:
    def __init__(self, guarded_service: GuardedService, publisher: Publisher, key: str) -> None:
        self._guarded_service = guarded_service
        self._publisher = publisher
        self._key, self._key_id = key, keys.parse_identity(key).key_id

    def can_reply(self, invocation: Invocation) -> bool:
        """Return True if `invocation` has a reply topic, and a result key sealed for this worker's key."""
        return bool(invocation.reply_to) and self._key_id in (invocation.sealed_keys or ())

    async def execute_read(self, loop: ConsumeLoop, record: ConsumedRecord, invocation: Invocation) -> None:
        """Execute `invocation` once a slot is free, publish its result through `loop`, and acknowledge `record`."""
        is_answered = False

        def answer_early(outcome: Outcome) -> None:
            nonlocal is_answered
            is_answered = True
            loop.publish_and_acknowledge(record, [self._build_reply(invocation, outcome)])

        # The breaker will reject this read, so it need not wait for the slots that timed-out attempts occupy.
        breaker = self._guarded_service.breakers[invocation.target.tool]
        is_refused = breaker.retry_after_s > OPEN_INTERVAL_S and not invocation.target.job
        async with nullcontext() if is_refused else self._guarded_service.slots.acquire_for(invocation.call.agent):
            remaining_s = invocation.call.deadline - time.time()
            if record.revoked or remaining_s < 0:
                record.mark_done()
                return
            # A read that started in time may end after its deadline; the platform must know not to time it out.
            running_notice = None
            if remaining_s < invocation.target.max_duration_s:
                running_notice = asyncio.get_running_loop().call_later(
                    max(remaining_s - 0.2, 0), self._publish_running, invocation
                )
            outcome = await InvocationExecutor(self._guarded_service, invocation, answer_early).execute()
            if running_notice:
                running_notice.cancel()
        if not is_answered:
            loop.publish_and_acknowledge(record, [await self._build_final_reply(invocation, outcome)])

    async def _build_final_reply(self, invocation: Invocation, outcome: Outcome) -> Message:
        if not isinstance(outcome.payload, SlicedPayload):
            with suppress(ValueError):  # Most replies are small and valid, and are then encoded only once.
                reply = self._build_reply(invocation, outcome)
                is_small = len(reply.value) <= limits.INLINE_PAYLOAD_BYTES
                if is_small and not limits.is_nested_too_deep(outcome.payload, reply.value):
                    return reply
        return self._build_reply(invocation, await self._guarded_service.payloads.finalize_payload(outcome, invocation))

    def _publish_running(self, invocation: Invocation) -> None:
        self._publisher.enqueue_message(self._build_reply(invocation, Outcome(status="running")), lambda _: None)

    def _build_reply(self, invocation: Invocation, outcome: Outcome) -> Message:
        assert invocation.sealed_keys and invocation.reply_to
        call_key = keys.seal_result_key(self._key, invocation.sealed_keys[self._key_id], invocation.seal_context)
        return build_result_message(
            invocation.reply_to, invocation.call, encode(invocation.call.build_result(outcome)), call_key
        )
