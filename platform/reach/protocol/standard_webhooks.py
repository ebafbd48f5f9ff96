"""The keys and signatures of Standard Webhooks, for the requests that Reach sends and those that it receives."""

import base64
import hmac

SECRET_PREFIX = "whsec_"


def decode_secret(secret: str) -> bytes:
    """Return the key that `secret` encodes. Its prefix and padding are optional. Raises ValueError."""
    encoded_key = secret.strip().removeprefix(SECRET_PREFIX).rstrip("=")
    if not encoded_key:
        raise ValueError("the key is empty")
    return base64.b64decode(encoded_key + "=" * (-len(encoded_key) % 4), validate=True)


def sign_content(key: bytes, content: bytes) -> str:
    return "v1," + base64.b64encode(hmac.digest(key, content, "sha256")).decode()


def sign_webhook(key: bytes, event_id: str, timestamp: str, body: bytes) -> str:
    """Return the value of `webhook-signature`. `event_id` and `timestamp` are headers, decoded as Latin-1."""
    return sign_content(key, f"{event_id}.{timestamp}.".encode("latin-1") + body)
