"""Encryption of a user's tokens to a connector's X25519 key, as a JWE. Needs the `oauth` extra."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from joserfc import jwe
from joserfc.errors import JoseError
from joserfc.jwk import OKPKey

from reach.protocol import json_codec

HEADER = {"alg": "ECDH-ES", "enc": "A256GCM"}
ALGORITHMS = list(HEADER.values())


def derive_private_key(secret: str, salt: str) -> OKPKey:
    """Return the key for `secret`. The derivation is slow, since the public key allows guessing `secret` offline."""
    seed = Scrypt(salt=salt.encode(), length=32, n=2**15, r=8, p=1).derive(secret.encode())
    return OKPKey.import_key(X25519PrivateKey.from_private_bytes(seed))


def export_public_key(private_key: OKPKey) -> str:
    return str(private_key.as_dict(private=False)["x"])


def encrypt_tokens(public_key: str, grant_id: str, tokens: dict[str, Any]) -> str:
    """Return `tokens` as a compact JWE that is valid only for `grant_id`."""
    key = OKPKey.import_key({"kty": "OKP", "crv": "X25519", "x": public_key})
    return jwe.encrypt_compact(dict(HEADER), json_codec.encode([grant_id, tokens]), key, ALGORITHMS)


def decrypt_tokens(private_keys: Sequence[OKPKey], grant_id: str, ciphertext: str) -> dict[str, Any] | None:
    """Return the tokens in `ciphertext`, or None unless it is for `grant_id` and one of `private_keys`."""
    for key in private_keys:
        with suppress(JoseError, ValueError):
            owner_id, tokens = json_codec.decode(jwe.decrypt_compact(ciphertext, key, ALGORITHMS).plaintext or b"")
            return dict(tokens) if owner_id == grant_id else None
    return None
