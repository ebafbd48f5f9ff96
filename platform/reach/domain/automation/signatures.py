"""Verifies webhook requests: Standard Webhooks, or a header with the HMAC of the body."""

import base64
import hashlib
import hmac
import re
from collections.abc import Mapping
from contextlib import suppress

from reach.domain.automation.triggers import HmacHeader, WebhookSource
from reach.protocol.errors import Unauthenticated, Unavailable
from reach.protocol.standard_webhooks import decode_secret, sign_content, sign_webhook

TIMESTAMP_TOLERANCE_S = 300
MIN_SECRET_CHARS = 16
STANDARD_HEADERS = ("webhook-id", "webhook-timestamp", "webhook-signature")


def read_secrets(source: WebhookSource, environment: Mapping[str, str]) -> list[str]:
    """Return the secret of `source`, and the previous one during a rotation. Raise Unavailable if there is none."""
    secrets = [environment.get(source.secret_env + suffix, "").strip() for suffix in ("", "_PREVIOUS")]
    if len(secrets[0]) < MIN_SECRET_CHARS:
        raise Unavailable(
            f"Set {source.secret_env} in the hub's environment, to at least {MIN_SECRET_CHARS} characters.",
            code="missing_secret",
        )
    return [secret for secret in secrets if len(secret) >= MIN_SECRET_CHARS]


def verify_request(
    source: WebhookSource, secrets: list[str], headers: Mapping[str, str], body: bytes, now: float
) -> str:
    """Return an event id that the signature covers. Raise Unauthenticated. The names in `headers` are in lower case."""
    if source.hmac:
        _verify_hmac_header(source.hmac, secrets, headers, body)
        # A delivery id in a header is not signed, so whoever saw one request could repeat it under any number of ids.
        return hashlib.sha256(body).hexdigest()[:32]
    event_id, timestamp, signatures = (_require_header(headers, name) for name in STANDARD_HEADERS)
    if not re.fullmatch(r"[0-9]{1,12}", timestamp) or abs(int(timestamp) - now) > TIMESTAMP_TOLERANCE_S:
        message = f"webhook-timestamp must be in seconds, and within {TIMESTAMP_TOLERANCE_S} s of the hub's clock."
        raise Unauthenticated(message, code="bad_timestamp")
    keys = [key for secret in secrets for key in _derive_standard_keys(secret)]
    expected = [sign_webhook(key, event_id, timestamp, body).encode() for key in keys]
    _require_match(expected, signatures.split(), "webhook-signature")
    return event_id


def answer_challenge(secret: str, challenge: str) -> str:
    """Return the `webhook-challenge-response` with which a sender checks that this endpoint has `secret`."""
    verification_key = hmac.digest(_derive_standard_keys(secret)[-1], b"wev-v1", "sha256")
    return sign_content(verification_key, challenge.encode("latin-1"))


def _derive_standard_keys(secret: str) -> list[bytes]:
    """Senders differ: some use the text of `secret`, and the official libraries decode it as base64."""
    keys = [secret.encode()]
    with suppress(ValueError):
        keys.append(decode_secret(secret))
    return keys


def _verify_hmac_header(layout: HmacHeader, secrets: list[str], headers: Mapping[str, str], body: bytes) -> None:
    value = _require_header(headers, layout.header.lower())
    digests = [hmac.digest(secret.encode(), body, layout.algorithm) for secret in secrets]
    if layout.encoding == "hex":
        value, expected = value.lower(), [(layout.prefix.lower() + digest.hex()).encode() for digest in digests]
    else:
        expected = [layout.prefix.encode() + base64.b64encode(digest) for digest in digests]
    _require_match(expected, [value], layout.header)


def _require_header(headers: Mapping[str, str], name: str) -> str:
    if not (value := headers.get(name, "").strip()):
        raise Unauthenticated(f"The request has no {name} header.", code="unsigned")
    return value


def _require_match(expected: list[bytes], received: list[str], header_name: str) -> None:
    if not any(hmac.compare_digest(signature, text.encode()) for signature in expected for text in received):
        raise Unauthenticated(f"{header_name} does not match the body and the trigger's secret.", code="bad_signature")
