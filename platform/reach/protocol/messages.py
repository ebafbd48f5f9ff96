"""Events as signed Kafka records."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from reach.protocol import keys
from reach.protocol.call import Call, Command, Invocation, Target
from reach.protocol.intent import compute_reach_id
from reach.protocol.keys import Keyring
from reach.protocol.result import Result
from reach.protocol.structs import encode
from reach.protocol.topics import Topics

SIGNATURE = "reach-signature"
KEY_ID = "reach-key-id"
VERSION = "reach-version"
# Set on a step's result or invocation that the ledger has already acted on, so that only the history needs it. The
# value is the time of that transaction, since the record may be published a moment later.
FROM_LEDGER = "reach-from-ledger"
SENT_BY = "reach-sent-by"
# On an intent: the shard that its sender reads, and a shard that it asks the router to create.
RESULT_SHARD = "reach-result-shard"
CREATE_SHARD = "reach-create-shard"


class Message(NamedTuple):
    topic: str
    key: bytes
    value: bytes
    headers: list[tuple[str, bytes]]


def build_event_message(
    event_type: bytes,
    topic: str,
    key: str,
    value: bytes,
    signature: str,
    call: Call | None,
    *extra_headers: tuple[str, bytes],
) -> Message:
    """Return a record with CloudEvents headers. The event id derives from `signature`, so a repeat has the same id.

    The record carries the trace context of `call`.
    """
    signature_bytes = signature.encode()
    headers = [
        (SIGNATURE, signature_bytes),
        ("ce_specversion", b"1.0"),
        ("ce_type", event_type),
        ("ce_source", b"/reach"),
        ("ce_id", signature_bytes[-24:]),
        ("content-type", b"application/json"),
        *extra_headers,
    ]
    if call and call.traceparent:
        headers.append(("traceparent", call.traceparent.encode()))
        if call.tracestate:
            headers.append(("tracestate", call.tracestate.encode()))
    return Message(topic, key.encode(), value, headers)


def build_result_message(topic: str, call: Call, value: bytes, call_key: str) -> Message:
    signature = keys.sign_uncached(call_key, topic, value)
    return build_event_message(b"reach.result", topic, call.id, value, signature, call, (KEY_ID, call.key_id.encode()))


def is_authentic_result(reply_key: str, topic: str, value: bytes, header: bytes | None, result: Result) -> bool:
    return keys.verify_signature(
        keys.sign_uncached(keys.derive_result_key(reply_key, result.id, result.digest), topic, value), header
    )


def derive_sender_key(platform_key: str, sent_by: str) -> str:
    """Return the key that signs an administrator's intent for an agent. It authenticates the `reach-sent-by` header."""
    return keys.compute_mac(platform_key, f"sent by\n{sent_by}".encode())


class MessageSigner:
    """Builds and verifies the records that the platform signs."""

    def __init__(self, keyring: Keyring, topics: Topics) -> None:
        self.keyring = keyring
        self.topics = topics
        self._get_reply_key = lru_cache(maxsize=65_536)(self._derive_reply_key)

    def _derive_reply_key(self, agent: str, key_id: str) -> str:
        # A call can outlive the secret behind its key. Its owner then fetches the result with a new key.
        if self.keyring.has_secret_for(key_id):
            return self.keyring.get_reply_key(agent, key_id)
        # This key is never issued, and is specific to the agent, so a call's key is invalid for any other agent.
        fallback_key = self.keyring.get_key("agent", agent, self.keyring.root_ids[0])
        return self.keyring.platform_key if key_id.endswith(keys.ROOT) else fallback_key

    def _derive_call_key(self, call: Call) -> str:
        return keys.derive_result_key(self._get_reply_key(call.agent, call.key_id), call.id, call.digest)

    def _get_reply_topic(self, call: Call) -> str:
        return self.topics.steps if call.is_step else self.topics.get_results_topic(call.result_shard or call.agent)

    def sign_result(self, call: Call, result: Result) -> Message:
        return build_result_message(self._get_reply_topic(call), call, encode(result), self._derive_call_key(call))

    def sign_event(self, event_type: bytes, topic: str, key: str, value: bytes, call: Call | None = None) -> Message:
        return build_event_message(
            event_type, topic, key, value, keys.sign(self.keyring.platform_key, topic, value), call
        )

    def sign_command(self, command: Command) -> Message:
        call = command.call
        return self.sign_event(b"reach.command", self.topics.commands, call.reach_id, encode(command), call)

    def sign_invocation(self, call: Call, target: Target, connector_keys: Mapping[str, str], *, claim: bool) -> Message:
        invocation = Invocation(call=call, target=target, claim=claim)
        if not claim:
            call_key, context = self._derive_call_key(call), invocation.seal_context
            sealed = {key_id: keys.seal_result_key(key, call_key, context) for key_id, key in connector_keys.items()}
            invocation.reply_to, invocation.sealed_keys = self._get_reply_topic(call), sealed
        topic, value = self.topics.get_invocations_topic(target.service), encode(invocation)
        signature = ",".join(
            [keys.sign(key, topic, value) for key in (*connector_keys.values(), self.keyring.platform_key)]
        )
        version = (VERSION, target.service_version.encode())
        return build_event_message(b"reach.invocation", topic, call.reach_id, value, signature, call, version)

    def is_authentic(self, topic: str, value: bytes, headers: Mapping[str, bytes | None], result: Result) -> bool:
        """Return True if `result` was signed by the platform, or by the connector that received its call."""
        key_id = (headers.get(KEY_ID) or b"").decode(errors="replace")
        is_step = topic == self.topics.steps
        if is_step != key_id.endswith(keys.ROOT):
            return False
        # A result key covers only the id, so the agent, topic and reach_id must be consistent with it.
        if is_step:
            has_consistent_ids = result.reach_id == result.id
        else:
            is_agents_topic = self.topics.carries_results_of(topic, result.agent)
            has_consistent_ids = is_agents_topic and result.reach_id == compute_reach_id(result.agent, result.id)
        reply_key = self._get_reply_key(result.agent, key_id)
        return has_consistent_ids and is_authentic_result(reply_key, topic, value, headers.get(SIGNATURE), result)
