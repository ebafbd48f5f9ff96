"""The verified user of a call, and the assertion in which an intent carries it.

An assertion is base64url JSON, a dot and the platform's signature. It names one agent, so it is useless without that
agent's key. It is signed like any other record of the platform, and holds nothing of the user's access token.
"""

import base64
import hashlib
import re
from functools import lru_cache
from typing import Annotated, Any

from msgspec import Meta

from reach.protocol import keys, limits
from reach.protocol.errors import Malformed, Unauthenticated
from reach.protocol.structs import Struct, encode, serialized_default

ASSERTION_HEADER = "Reach-Assertion"
# It has a space, so it is no topic's name, and no record's signature is valid for an assertion.
_SIGNATURE_DOMAIN = "user assertion"
# It starts with `{"agent":` in base64.
_ASSERTION = re.compile(rb"eyJhZ2VudCI6[\w=-]*+(\.[0-9a-f]{64})?")


class Identity(Struct, frozen=True):  # type: ignore[misc]
    """A user whom the identity provider has authenticated."""

    issuer: str
    subject: str
    email: Annotated[str | None, Meta(description="Absent unless the provider has verified it.")] = None
    groups: tuple[str, ...] = serialized_default(())

    @property
    def key(self) -> str:
        """A digest that is equal for one user, whatever their current e-mail address and groups."""
        return hashlib.sha256(f"{self.issuer}\n{self.subject}".encode()).hexdigest()[:32]

    def to_dict(self) -> dict[str, Any]:
        """Return the value of `identity` in an expression. Without an `email`, reading it is an error."""
        email = {"email": self.email} if self.email else {}
        return {"issuer": self.issuer, "subject": self.subject, **email, "groups": list(self.groups)}


class Assertion(Struct, frozen=True):  # type: ignore[misc]
    """The platform's statement that `agent` may act for `identity` until `expires_at`."""

    agent: str
    identity: Identity
    expires_at: float


def get_identity_key(identity: Identity | None) -> str | None:
    return identity.key if identity else None


def sign_assertion(keyring: keys.Keyring, assertion: Assertion) -> str:
    content = base64.urlsafe_b64encode(encode(assertion))
    return f"{content.decode()}.{keys.sign(keyring.platform_key, _SIGNATURE_DOMAIN, content)}"


def remove_assertions(value: bytes) -> bytes:
    """Return the record `value` with a placeholder for each assertion."""
    return _ASSERTION.sub(lambda match: b"removed" if match[1] else match[0], value)


def _build_assertion_error(reason: str) -> Unauthenticated:
    return Unauthenticated(f"The assertion {reason}; get one from POST /v1/assertions.", code="bad_assertion")


@lru_cache(maxsize=1024)
def _decode_assertion(text: str) -> Assertion:
    try:
        return Assertion.from_json(base64.urlsafe_b64decode(text.partition(".")[0]))
    except ValueError, Malformed:
        raise _build_assertion_error("is malformed") from None


def parse_assertion(text: str) -> Assertion:
    """Return what `text` states, without verifying it. Raises Unauthenticated if it is malformed."""
    if len(text) > limits.ASSERTION_CHARS or not text.isascii():
        raise _build_assertion_error("is malformed")
    return _decode_assertion(text)


@lru_cache(maxsize=1024)
def verify_assertion(keyring: keys.Keyring, text: str, agent: str) -> Assertion:
    """Return the content of `text`. Raises Unauthenticated unless the platform signed it for `agent`.

    The caller checks `expires_at`, against its own clock.
    """
    assertion, (content, _, signature) = parse_assertion(text), text.partition(".")
    if not keyring.is_signed_by_platform(_SIGNATURE_DOMAIN, content.encode(), signature.encode()):
        raise _build_assertion_error("was not signed by this platform")
    if assertion.agent != agent:
        raise _build_assertion_error(f"was issued to another agent than {agent}")
    return assertion
