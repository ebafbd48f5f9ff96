"""Verifies and parses the records of the intents topic."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic import ValidationError

from reach.domain.catalog.principal_keys import PrincipalKeys
from reach.domain.catalog.state import Catalog
from reach.protocol import json_codec, keys, limits
from reach.protocol.call import CALL_FIELD_BY_INTENT_FIELD, IDENTITY_FIELDS, Call
from reach.protocol.errors import InvalidInput, ReachError, Unauthenticated, describe_validation_error
from reach.protocol.identity import verify_assertion
from reach.protocol.intent import Intent, StatedIdentity, compute_digest, compute_reach_id, validate_call_id
from reach.protocol.messages import SENT_BY, SIGNATURE, MessageSigner, derive_sender_key
from reach.protocol.result import Outcome, build_rejected_outcome
from reach.protocol.sensitive import sanitize_user
from reach.protocol.trace_context import build_trace_context

COPIED_FIELDS = frozenset([*CALL_FIELD_BY_INTENT_FIELD, *IDENTITY_FIELDS])
JSON_HINT = "JSON has no NaN, Infinity, unpaired surrogate or byte order mark."


class UnverifiableRecordError(ReachError):
    """The record has no valid signature or no usable id, so no result can be addressed to its sender."""


class SignedRecord(Protocol):
    topic: str
    value: bytes
    headers: dict[str, bytes | None]
    appended_at: float


@dataclass(slots=True)
class VerifiedIntent[Record: SignedRecord]:
    """An authenticated record. It has either a well-formed `intent` or a `rejection`."""

    record: Record
    call: Call
    intent: Intent | None = None
    rejection: Outcome | None = None


class IntentVerifier:
    def __init__(self, catalog: Catalog, signer: MessageSigner) -> None:
        self._catalog = catalog
        self._keyring = signer.keyring
        self._principal_keys = PrincipalKeys(catalog, signer)

    def verify_record[Record: SignedRecord](self, record: Record, now: float) -> VerifiedIntent[Record]:
        """Authenticate and parse `record`. Raise UnverifiableRecordError if no result can be sent for it."""
        fields, syntax_error = _decode_fields(record.value)
        if not isinstance(fields, dict) or not isinstance(agent := fields.get("agent"), str):
            raise UnverifiableRecordError("The value is not a JSON object with an agent.", code="malformed")
        key_id, sent_by = self._identify_signer(record, agent)
        if None in fields.values():
            fields = {name: value for name, value in fields.items() if value is not None}
        parsed: Intent | Outcome
        try:
            if syntax_error:
                raise syntax_error
            digest = compute_digest(fields)
            parsed = _parse_intent(fields, record, sent_by)
        except ValueError as error:
            digest = hashlib.sha256(record.value).hexdigest()[:32]
            message = f"The intent is not valid JSON in UTF-8: {error}. {JSON_HINT}"
            parsed = build_rejected_outcome("invalid", "bad_intent", message)
        call_id = parsed.id if isinstance(parsed, Intent) else _extract_call_id(fields)
        reach_id = compute_reach_id(agent, call_id)
        trace_context = _read_trace_context(record.headers)
        call = Call(
            reach_id=reach_id,
            id=call_id,
            agent=agent,
            key_id=key_id,
            digest=digest,
            received_at=record.appended_at,
            routed_at=now,
            deadline=record.appended_at,
            traceparent=trace_context.get("traceparent") or f"00-{reach_id}-{digest[:16]}-01",
            tracestate=trace_context.get("tracestate"),
            attempt=1,
            sent_by=sent_by,
        )
        if "assertion" in fields or "identity" in fields:
            parsed = self._verify_identity(call, parsed, fields)
        if isinstance(parsed, Intent):
            _copy_intent_fields(call, parsed, fields)
            return VerifiedIntent(record, call, parsed)
        _copy_unvalidated_fields(call, fields)
        return VerifiedIntent(record, call, rejection=parsed)

    def _verify_identity(self, call: Call, parsed: Intent | Outcome, fields: dict[str, Any]) -> Intent | Outcome:
        """Set `call.identity`, and return `parsed` with that identity in place of its assertion, or a rejection.

        A rejected call has its identity too, if the signature is valid, so that its user can fetch the rejection.
        """
        if "assertion" in fields:
            try:
                assertion = verify_assertion(self._keyring, str(fields["assertion"]), call.agent)
            except Unauthenticated as error:
                return build_rejected_outcome("denied", error.code, error.message)
            call.identity = assertion.identity
            # The append time is the same for a redelivery and a replay, so all of them agree.
            if assertion.expires_at < call.received_at:
                message = "The assertion had expired when the intent arrived; get another from POST /v1/assertions."
                return build_rejected_outcome("denied", "assertion_expired", message)
        if not isinstance(parsed, Intent):
            return parsed
        if call.identity:
            parsed.assertion, parsed.identity = None, StatedIdentity.model_construct(**call.identity.to_dict())
        elif parsed.identity and call.sent_by:
            call.identity = parsed.identity.to_identity()
        else:
            message = "An agent cannot state an identity. Pass user_token, or an assertion from POST /v1/assertions."
            return build_rejected_outcome("denied", "unverified_identity", message)
        return parsed

    def _identify_signer(self, record: SignedRecord, agent: str) -> tuple[str, str | None]:
        """Return the id of the agent's key, and the administrator, schedule or trigger that sent it, if any."""
        signature = record.headers.get(SIGNATURE)
        if not signature:
            raise UnverifiableRecordError(f"The record has no {SIGNATURE} header.", code="unsigned")
        valid_keys = self._principal_keys.get_valid_keys("agent", agent, record.appended_at)
        for key_id, key in valid_keys.items():
            if keys.verify_signature(keys.sign(key, record.topic, record.value), signature):
                return key_id, None
        if ("agent", agent) not in self._catalog.principals:
            message = f"There is no agent {agent[:64]!r}; see `reach agent add`."
            raise UnverifiableRecordError(message, code="unknown_agent")
        sent_by = (record.headers.get(SENT_BY) or b"").decode(errors="replace")
        if sent_by:  # If the agent's keys are all revoked, the ledger denies the call.
            for platform_key in self._keyring.platform_keys:
                expected = keys.sign_uncached(derive_sender_key(platform_key, sent_by), record.topic, record.value)
                if keys.verify_signature(expected, signature):
                    return next(reversed(valid_keys), self._keyring.unissued_key_id), sent_by
        raise UnverifiableRecordError(
            f"No valid key of {agent} gives this signature: "
            f"hex HMAC-SHA256 of {record.topic}, a newline and the value.",
            code="bad_signature",
        )


def _parse_intent(fields: dict[str, Any], record: SignedRecord, sent_by: str | None) -> Intent | Outcome:
    if len(record.value) > limits.INTENT_BYTES:
        message = f"The intent is over the limit of {limits.INTENT_BYTES} bytes."
        return build_rejected_outcome("invalid", "too_large", message)
    try:
        intent = Intent.model_validate(fields)
    except ValidationError as error:
        message = f"Fix the intent: {describe_validation_error(error)[:2000]}."
        return build_rejected_outcome("invalid", "bad_intent", message)
    if abs(intent.time.timestamp() - record.appended_at) > limits.SIGNATURE_WINDOW_S:
        message = "The intent's time is more than 24 hours from the broker's clock."
        return build_rejected_outcome("invalid", "stale_time", message)
    if intent.draft and not sent_by:
        return build_rejected_outcome("denied", "debug_only", "Only an administrator can call a draft.")
    if intent.user:
        try:
            intent.user = sanitize_user(intent.user)  # Producers other than the SDK and the hub may not sanitize it.
        except InvalidInput as error:
            return build_rejected_outcome("invalid", error.code, error.message)
    return intent


def _decode_fields(value: bytes) -> tuple[Any, ValueError | None]:
    """Return the fields and None; or, for invalid JSON whose sender and id can still be read, also the error."""
    try:
        return json_codec.decode(value), None
    except ValueError as error:
        try:
            text = value.decode("utf-8-sig", errors="surrogateescape")
            return json.loads(text, strict=False, parse_int=lambda digits: int(digits[:20])), error
        except ValueError, RecursionError:
            raise UnverifiableRecordError(f"The value is not JSON: {error}", code="malformed") from None


def _read_trace_context(headers: Mapping[str, bytes | None]) -> dict[str, str]:
    if not (traceparent := headers.get("traceparent")):
        return {}
    return build_trace_context(traceparent.decode("latin-1"), (headers.get("tracestate") or b"").decode("latin-1"))


def _extract_call_id(fields: dict[str, Any]) -> str:
    """Return the id of an invalid intent. A numeric id is invalid, but its text is enough to address the rejection."""
    call_id = fields.get("id")
    try:
        return validate_call_id(str(call_id) if type(call_id) is int else call_id)
    except InvalidInput as error:
        raise UnverifiableRecordError(error.message, code="bad_id") from None


def _copy_unvalidated_fields(call: Call, fields: dict[str, Any]) -> None:
    """Copy the fields by which the sender of an invalid intent recognizes its result, if they are usable."""
    if isinstance(sent_time := fields.get("time"), str) and sent_time.isascii():
        call.time = sent_time[:40]
    if type(attempt := fields.get("attempt")) is int and 0 < attempt <= 1_000_000:
        call.attempt = attempt


def _copy_intent_fields(call: Call, intent: Intent, fields: dict[str, Any]) -> None:
    call.deadline += intent.ttl_s
    call.time, call.attempt = str(fields["time"]), intent.attempt
    call.session, call.user, call.purpose = intent.session, intent.user, intent.purpose
    call.joinable, call.join_succeeded = intent.joinable or None, intent.join_succeeded or None
    call.debug = intent.draft or None
    call.other_fields = {name: value for name, value in fields.items() if name not in COPIED_FIELDS}
