"""Short-lived JWTs that any hub of one installation can verify. They are signed, not encrypted."""

import time
from contextlib import suppress
from typing import Any

from joserfc import jwt
from joserfc.errors import JoseError
from joserfc.jwk import OctKey

from reach.protocol.errors import Unauthenticated
from reach.protocol.keys import Keyring, compute_mac

ALGORITHM = "HS256"


def _derive_key(platform_key: str, purpose: str) -> OctKey:
    return OctKey.import_key(compute_mac(platform_key, f"signed token\n{purpose}".encode()))


def issue_token(keyring: Keyring, purpose: str, claims: dict[str, Any], expires_at: float) -> str:
    """Return a token with `claims` that is valid only for `purpose`."""
    key = _derive_key(keyring.platform_key, purpose)
    return jwt.encode({"alg": ALGORITHM}, claims | {"exp": int(expires_at)}, key)


def verify_token(keyring: Keyring, purpose: str, token: str) -> dict[str, Any]:
    """Return the claims of `token`. Raise Unauthenticated, naming `purpose`, if it is invalid or has expired."""
    for platform_key in keyring.platform_keys:
        with suppress(JoseError, ValueError, TypeError, RecursionError):
            claims = jwt.decode(token, _derive_key(platform_key, purpose), [ALGORITHM]).claims
            if claims["exp"] <= time.time():
                raise Unauthenticated(f"That {purpose} has expired.")
            return claims
    raise Unauthenticated(f"That {purpose} is not valid here.")
