"""Sends one agent's intents and waits for their results. The agent SDK and the hub's endpoints share it."""

import asyncio
import secrets
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from cachetools import FIFOCache
from pydantic import ValidationError

from reach.kafka.publisher import Publisher
from reach.kafka.shard_reader import ShardReader
from reach.kafka.topic_reader import TopicReader
from reach.protocol import json_codec, keys, limits
from reach.protocol.errors import ReachError, TooLarge, Unavailable
from reach.protocol.identity import parse_assertion
from reach.protocol.intent import compute_reach_id, validate_call_id
from reach.protocol.messages import KEY_ID, SIGNATURE, Message, is_authentic_result
from reach.protocol.result import Result
from reach.protocol.sensitive import sanitize_user
from reach.runtime.intents import (
    LOOKUP_TIMEOUT_S,
    compute_intent_digest,
    encode_intent,
    format_current_time,
    restore_target_id,
)
from reach.runtime.settings import ConnectionSettings

ResultPredicate = Callable[[Result], bool]
RESULT_CACHE_BYTES = 2 * 1024 * 1024
MIN_LOOKUP_INTERVAL_S = 0.1
MAX_LOOKUP_INTERVAL_S = 5.0


def is_final(result: Result) -> bool:
    return result.final


def build_pending_result(agent: str, call_id: str, digest: str = "") -> Result:
    return Result(
        status="pending", final=False, id=call_id, agent=agent, reach_id=compute_reach_id(agent, call_id), digest=digest
    )


class _Waiter:
    __slots__ = ("accepts", "acknowledged", "error", "finished", "is_sufficient", "last_result")

    def __init__(self, accepts: ResultPredicate, is_sufficient: ResultPredicate) -> None:
        self.accepts = accepts
        self.is_sufficient = is_sufficient
        self.last_result: Result | None = None
        self.error: ReachError | None = None
        self.acknowledged = False
        self.finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def finish(self) -> None:
        if not self.finished.done():
            self.finished.set_result(None)

    def offer_result(self, result: Result) -> None:
        if (
            not self.finished.done()
            and self.accepts(result)
            and not (self.last_result and self.last_result.final and not result.final)
        ):
            self.last_result = result
            if self.is_sufficient(result):
                self.finish()

    def handle_ack(self, error: ReachError | None) -> None:
        self.acknowledged = error is None
        if error:
            self.error = error
            self.finish()


class IntentClient:
    def __init__(
        self,
        settings: ConnectionSettings,
        publisher: Publisher,
        agent: str,
        get_reply_key: Callable[[str], str | None],
        model: type[Result] = Result,
        shards: ShardReader | None = None,
    ) -> None:
        """`get_reply_key` returns the agent's key for a key id, or None. Results are decoded as `model`.

        Clients can share `shards`, whose owner then closes it, and passes its records to `handle_record`.
        """
        self.agent = agent
        self.unmatched_result_count = 0  # Results on the shared topic with no waiter, since the last call.
        self._settings = settings
        self._publisher = publisher
        self._get_reply_key = get_reply_key
        self._decode_result = partial(json_codec.decode_model, model)
        self._intents_topic = settings.topics.intents
        self._reader = TopicReader(settings, settings.topics.get_results_topic(agent), self._handle_shared_record)
        self._owns_shards = shards is None
        self._shards = shards or ShardReader(settings, agent, self.handle_record)
        self._start_lock = asyncio.Lock()
        self._is_started = False
        self._waiters: dict[str, list[_Waiter]] = {}
        self._result_cache: FIFOCache[str, bytes] = FIFOCache(RESULT_CACHE_BYTES, getsizeof=len)

    @property
    def is_idle(self) -> bool:
        return not self._waiters and not self._start_lock.locked()

    async def close(self) -> None:
        await self._reader.stop()
        if self._owns_shards:
            await self._shards.close()

    async def _start_reader(self, timeout_s: float) -> None:
        try:
            async with asyncio.timeout(timeout_s), self._start_lock:
                if not self._is_started:
                    await self._reader.start()
                    self._is_started = True
        except TimeoutError:
            raise Unavailable(f"Kafka at {self._settings.kafka} did not answer. Nothing was sent.") from None

    async def send_and_wait(
        self,
        intent: Mapping[str, Any],
        key: str,
        wait_s: float,
        is_sufficient: ResultPredicate = is_final,
        headers: Mapping[str, str] | None = None,
    ) -> Result:
        """Send `intent`, and return the first result for which `is_sufficient` is true, or the latest after `wait_s`.

        Raises Unavailable if Kafka does not acknowledge the intent, and InvalidInput if it cannot be encoded.
        """
        if (user := intent.get("user")) and not limits.exceeds_depth(user, limits.NESTING):  # Deeper is `invalid`.
            intent = {**intent, "user": sanitize_user(user)}
        call_id, digest, attempt = validate_call_id(intent["id"]), compute_intent_digest(intent), intent.get("attempt")
        attempt = attempt if type(attempt) is int and 0 < attempt <= 1_000_000 else 1
        value = encode_intent(intent)
        if len(value) > limits.INTENT_BYTES:
            raise TooLarge(f"The intent is over the limit of {limits.INTENT_BYTES} bytes.")
        ack_timeout_s = max(wait_s, LOOKUP_TIMEOUT_S)
        if not self._is_started:
            await self._start_reader(ack_timeout_s)
        wire_headers = [(SIGNATURE, keys.sign(key, self._intents_topic, value).encode())]
        if headers:
            wire_headers += [(name, text.encode()) for name, text in headers.items()]
        shard = self._shards.current
        # Without a waiter here, any of the agent's processes may be the one that waits for the result.
        if wait_s > 0 and not intent.get("background"):
            wire_headers += shard.headers
        # Ignore a redelivered result of an earlier attempt, unless that attempt started and so cannot be reopened.
        waiter = _Waiter(
            lambda r: r.digest == digest and (r.attempt >= attempt or r.started is not False), is_sufficient
        )
        self._waiters.setdefault(call_id, []).append(waiter)
        self._result_cache.pop(call_id, None)
        self.unmatched_result_count = 0
        started_at = time.monotonic()
        timer = asyncio.get_running_loop().call_later(wait_s, waiter.finish)
        shard.waiter_count += 1
        try:
            message = Message(self._intents_topic, call_id.encode(), value, wire_headers)
            self._publisher.enqueue_message(message, waiter.handle_ack, started_at + ack_timeout_s)
            await waiter.finished
            while not (waiter.last_result or waiter.acknowledged or waiter.error):
                if time.monotonic() > started_at + ack_timeout_s:
                    raise Unavailable(
                        f"Kafka at {self._settings.kafka} has not acknowledged intent {call_id}. "
                        "It may still arrive: send it again under the same id, or look that id up."
                    )
                await asyncio.sleep(0.001)
        finally:
            timer.cancel()
            shard.waiter_count -= 1
            self._remove_waiter(call_id, waiter)
        if waiter.error and not waiter.last_result:
            raise waiter.error
        return waiter.last_result or build_pending_result(self.agent, call_id, digest)

    async def send_intent(
        self,
        intent: Mapping[str, Any],
        key: str,
        wait_s: float,
        headers: Mapping[str, str] | None = None,
        on_result: Callable[[Result], None] | None = None,
    ) -> Result:
        """Send `intent` and wait until it is final or awaits approval. `on_result` receives each result before that.

        For a lookup, a cancellation, feedback or a background call, return the first result.
        """
        if any(map(intent.get, ("get", "cancel", "feedback", "background"))):
            return await self.send_and_wait(intent, key, max(wait_s, LOOKUP_TIMEOUT_S), lambda _: True, headers)

        def is_sufficient(result: Result) -> bool:
            if result.final or result.status == "awaiting_approval":
                return True
            if on_result:
                on_result(result)
            return False

        return await self.send_and_wait(intent, key, wait_s, is_sufficient, headers)

    async def fetch_result(
        self,
        call_id: str,
        key: str,
        wait_s: float,
        headers: Mapping[str, str] | None = None,
        assertion: str | None = None,
    ) -> Result:
        """Return the result of the earlier call `call_id`, as soon as it is final or after `wait_s`.

        With a verified `assertion`, a call that was not made for its user is `pending`, like an unknown one.
        """
        identity_key = parse_assertion(assertion).identity.key if assertion else None

        def is_answer(result: Result) -> bool:
            is_id_reused = result.error is not None and result.error.code == "id_reused"
            return not is_id_reused and identity_key in (None, result.identity_key)

        if validate_call_id(call_id) in self._result_cache:
            cached: Result = self._decode_result(self._result_cache[call_id])
            if is_answer(cached):
                return cached
        deadline, pending_interval_s = time.monotonic() + wait_s, MIN_LOOKUP_INTERVAL_S
        waiter = _Waiter(is_answer, is_final)
        self._waiters.setdefault(call_id, []).append(waiter)
        try:
            while True:
                lookup = {
                    "id": secrets.token_hex(12),
                    "agent": self.agent,
                    "time": format_current_time(),
                    "get": call_id,
                    **({"assertion": assertion} if assertion else {}),
                }
                stored = await self.send_intent(lookup, key, LOOKUP_TIMEOUT_S, headers)
                # Without `about`, the lookup itself was refused: the assertion has expired during the wait.
                if stored.status != "pending" and (stored.about or not assertion):
                    waiter.offer_result(restore_target_id(stored))
                # Repeating the lookup finds a result that was signed for another of the agent's keys. The result of a
                # call that is not in the ledger may also go to another process's shard, so that is looked up sooner.
                interval_s = pending_interval_s if stored.status == "pending" else MAX_LOOKUP_INTERVAL_S
                pending_interval_s = min(pending_interval_s * 2, MAX_LOOKUP_INTERVAL_S)
                await asyncio.wait([waiter.finished], timeout=min(max(deadline - time.monotonic(), 0), interval_s))
                if waiter.finished.done() or time.monotonic() >= deadline:
                    return waiter.last_result or build_pending_result(self.agent, call_id)
        finally:
            self._remove_waiter(call_id, waiter)

    def _remove_waiter(self, call_id: str, waiter: _Waiter) -> None:
        self._waiters[call_id].remove(waiter)
        if not self._waiters[call_id]:
            del self._waiters[call_id]

    def _handle_shared_record(self, record: Any) -> None:
        self._shards.count_shared_record()
        if not self.handle_record(record):
            self.unmatched_result_count += 1

    def handle_record(self, record: Any) -> bool:
        """Pass the result in `record` to its waiters, if it is authentic. Return False if its id has none."""
        waiters = self._waiters.get((record.key or b"").decode(errors="replace"))
        if waiters:
            self._offer_record(record, waiters)
        return bool(waiters)

    def _offer_record(self, record: Any, waiters: list[_Waiter]) -> None:
        headers = dict(record.headers)
        key = self._get_reply_key((headers.get(KEY_ID) or b"").decode(errors="replace"))
        try:
            result: Result = self._decode_result(record.value or b"")
        except ValidationError:
            return
        if not key or result.id.encode() != record.key:
            return
        if not is_authentic_result(key, record.topic, record.value, headers.get(SIGNATURE), result):
            return
        for waiter in waiters:
            waiter.offer_result(result if len(waiters) == 1 else result.model_copy())
        # Only `ok` can be cached: any other final status may be reopened or settled.
        if result.status == "ok" and result.about is None and len(record.value) <= RESULT_CACHE_BYTES:
            self._result_cache.setdefault(result.id, record.value)
