"""Pure functions that build invocations with a connector's own key and validate their replies.

No trial can cause a write: each names a read, and none has the platform's signature, which the hub requires for a
claim.
"""

import secrets
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from reach.protocol import json_codec, keys
from reach.protocol.call import Call, Invocation, Target
from reach.protocol.errors import describe_validation_error
from reach.protocol.intent import compute_reach_id
from reach.protocol.messages import KEY_ID, SIGNATURE, VERSION
from reach.protocol.result import Outcome, Result
from reach.protocol.structs import to_json_data
from reach.protocol.tool import compile_schema
from reach_connector.tooling.conformance.target import SampleRead, TargetService

AGENT = "reach-verify"
ECHOED_FIELDS = ("id", "reach_id", "agent", "digest", "tool", "version", "session", "attempt", "intent_time")
Headers = list[tuple[str, bytes | None]]


@dataclass
class Trial:
    read: SampleRead
    invocation: Invocation
    result_key: str
    value: bytes
    headers: Headers


@dataclass
class TrialFactory:
    target_service: TargetService
    key: str
    topic: str
    reply_to: str

    def build_headers(self, value: bytes, version: str | None = None, topic: str | None = None) -> Headers:
        """Return the headers for `value`. The valid signature is one of several, as during a key rotation."""
        own_signature = keys.sign(self.key, topic or self.topic, value)
        signature = ",".join([secrets.token_hex(32), own_signature, secrets.token_hex(32)])
        return [(SIGNATURE, signature.encode()), (VERSION, (version or self.target_service.version).encode())]

    def build_trial(self, read: SampleRead, now: float, ttl_s: float, *, claim: bool = False, **changes: Any) -> Trial:
        """Return a valid invocation of `read`, with `changes` applied to its target."""
        spec, call_id = read.spec, f"验证-📦-{secrets.token_hex(8)}"
        reach_id = compute_reach_id(AGENT, call_id)
        valid_target = Target(
            tool=spec.tool_id,
            version=spec.version,
            service=self.target_service.service,
            service_version=self.target_service.version,
            effect="read",
            params=read.params,
            repeatable=True,
            timeout_s=spec.timeout_s or 8,
        )
        target = valid_target.replace(**changes)
        call = Call(
            reach_id=reach_id,
            id=call_id,
            agent=AGENT,
            key_id=secrets.token_hex(7),
            digest=secrets.token_hex(16),
            received_at=now,
            routed_at=now,
            deadline=now + ttl_s,
            traceparent=f"00-{reach_id}-{reach_id[:16]}-00",
            time="2027-01-02T10:00:00.000000+00:00",
            attempt=2,
            session="verify",
            debug=True,
            tool=target.tool,
            version=target.version,
        )
        invocation = Invocation(call=call, target=target, claim=claim, reply_to=self.reply_to)
        result_key = "00" + secrets.token_hex(31)  # Detects implementations that drop leading zeros.
        sealed = keys.seal_result_key(self.key, result_key, invocation.seal_context)
        invocation.sealed_keys = {"another": secrets.token_hex(32), keys.parse_identity(self.key).key_id: sealed}
        # A later platform version may add fields, and may format its JSON differently.
        fields = {**to_json_data(invocation), "added_later": [1]}
        value = json_codec.encode(fields)
        return Trial(read, invocation, result_key, value, self.build_headers(value, target.service_version))

    def build_malformed_records(self) -> list[tuple[bytes | None, Headers]]:
        signed_values = (b"", b"\xff\xfe not JSON", b"null", b"[]", b'{"call": 7, "target": {}}')
        version = (VERSION, self.target_service.version.encode())
        return [
            *((value, self.build_headers(value)) for value in signed_values),
            (None, self.build_headers(b"")),
            (b"{}", []),
            (b"{}", [version, (SIGNATURE, None)]),
            (b"{}", [version, (SIGNATURE, b"\xff\x00")]),
            (b"{}", [(VERSION, None)]),
        ]


def find_signature_fault(trial: Trial, record: Any) -> str | None:
    headers = dict(record.headers)
    if not keys.verify_signature(
        keys.sign_uncached(trial.result_key, record.topic, record.value), headers.get(SIGNATURE)
    ):
        return f"{SIGNATURE} is not the HMAC of the topic and the value under the opened result key"
    if headers.get(KEY_ID) != trial.invocation.call.key_id.encode():
        return f"{KEY_ID} is not call.key_id"
    return None


def find_correlation_fault(trial: Trial, record: Any) -> str | None:
    try:
        result = Result.model_validate_json(record.value, strict=True)
    except ValidationError as error:
        return f"it does not fit result.json: {describe_validation_error(error)}"
    if record.key != trial.invocation.call.id.encode():
        return "the record's key is not call.id"
    expected = trial.invocation.call.build_result(Outcome(status=result.status))
    mismatched = [name for name in (*ECHOED_FIELDS, "final") if getattr(result, name) != getattr(expected, name)]
    return f"{', '.join(mismatched)} must match the call" if mismatched else None


def find_payload_fault(trial: Trial, reply: dict[str, Any]) -> str | None:
    spec = trial.read.spec
    if reply.get("status") != "ok":
        return f"{spec.tool_id} ended {reply.get('status')}: {reply.get('error')}"
    if spec.returns is None or reply.get("payload_url") or reply.get("partial"):
        return None
    fault = next(compile_schema(spec.returns).iter_errors(reply.get("payload")), None)
    return f"{spec.tool_id}, at /{'/'.join(map(str, fault.instance_path))}: {fault.message}" if fault else None
