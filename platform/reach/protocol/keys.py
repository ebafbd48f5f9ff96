"""Keys and signatures.

Every key derives from a platform secret, so no key is stored. A key has the form `reach.<kind>.<name>.<key
id>.<proof>`; the key id begins with the fingerprint of that secret.
"""

import hashlib
import hmac
import secrets
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple, cast, get_args

from reach.protocol.errors import Unauthenticated

KeyKind = Literal["agent", "connector", "approver", "admin", "platform"]
ROOT = "root"
LOGIN_PREFIX = "reach.login."  # Of a credential from `reach login`, which is not a key.


class KeyIdentity(NamedTuple):
    kind: KeyKind
    name: str
    key_id: str


@lru_cache(maxsize=4096)
def _get_keyed_hmac(key: str) -> hmac.HMAC:
    # Copying a keyed state is about twice as quick as keying a new one.
    return hmac.new(key.encode(), digestmod="sha256")


def compute_mac(key: str, message: bytes) -> str:
    state = _get_keyed_hmac(key).copy()
    state.update(message)
    return state.hexdigest()


def sign(key: str, topic: str, value: bytes) -> str:
    """Return the hex HMAC-SHA256 of `topic`, a newline and `value`."""
    return compute_mac(key, b"%s\n%s" % (topic.encode(), value))


def sign_uncached(key: str, topic: str, value: bytes) -> str:
    """Return the same signature as `sign`, without caching `key`. For keys that sign one call."""
    return hmac.digest(key.encode(), b"%s\n%s" % (topic.encode(), value), "sha256").hex()


def verify_signature(expected: str, header: bytes | None) -> bool:
    """Return True if `header`, a comma-separated list of signatures, contains `expected`."""
    expected_bytes = expected.encode()
    for part in (header or b"").strip().lower().split(b",", 16):  # noqa: SIM110 (a generator would double its cost)
        if hmac.compare_digest(expected_bytes, part):
            return True
    return False


def parse_identity(key: str) -> KeyIdentity:
    """Return the identity that `key` claims, without verifying it. Raises Unauthenticated if it is malformed."""
    parts = key.split(".")
    if len(parts) != 5 or parts[0] != "reach" or parts[1] not in get_args(KeyKind) or not key.isascii():
        raise Unauthenticated("That is not a Reach key; keys look like reach.agent.NAME.… (see `reach agent add`).")
    return KeyIdentity(cast(KeyKind, parts[1]), parts[2], parts[3])


def derive_result_key(agent_key: str, call_id: str, digest: str) -> str:
    """Return the key that signs the results of one call and no other."""
    return compute_mac(agent_key, f"result\n{call_id}\n{digest}".encode())


def seal_result_key(connector_key: str, call_key: str, context: str) -> str:
    """Encrypt `call_key` for the holder of `connector_key`. The same function decrypts.

    `context` must be unique to the call, since it selects the pad.
    """
    pad = compute_mac(connector_key, b"seal\n" + context.encode())
    return f"{int(pad, 16) ^ int(call_key, 16):064x}"


def sign_url(agent_key: str, url: str) -> str:
    """Return `url` with a proof that it is the hub's, so that an agent never sends its key to another host."""
    return f"{url}?proof={compute_mac(agent_key, b'url ' + url.encode())}"


def compute_fingerprint(secret: str) -> str:
    return hashlib.sha256(b"fingerprint\n" + secret.encode()).hexdigest()[:6]


class Keyring:
    """The platform's secrets. New keys derive from `secret`; `other_secrets` stay valid during a rotation."""

    def __init__(self, secret: str, other_secrets: Sequence[str] = ()) -> None:
        self._secrets = {compute_fingerprint(known_secret): known_secret for known_secret in (secret, *other_secrets)}
        self.root_ids = [fingerprint + ROOT for fingerprint in self._secrets]
        self.get_key = lru_cache(maxsize=65_536)(self._derive_key)
        self.platform_keys = [self.get_key("platform", "platform", key_id) for key_id in self.root_ids]
        self.platform_key = self.platform_keys[0]
        self.unissued_key_id = self.root_ids[0][:6] + "0" * 8  # For the results of an agent that has no key.

    def _derive_key(self, kind: KeyKind, name: str, key_id: str) -> str:
        secret = self._secrets.get(key_id[:6])
        if secret is None:
            raise Unauthenticated("The key comes from a platform secret that is not in use here.")
        label = f"reach.{kind}.{name}.{key_id}"
        return f"{label}.{compute_mac(secret, label.encode())[:40]}"

    def generate_key_id(self) -> str:
        return self.root_ids[0][:6] + secrets.token_hex(4)

    def has_secret_for(self, key_id: str) -> bool:
        return key_id[:6] in self._secrets

    def get_keys(self, kind: KeyKind, name: str, key_ids: Iterable[str]) -> dict[str, str]:
        return {key_id: self.get_key(kind, name, key_id) for key_id in key_ids if self.has_secret_for(key_id)}

    def get_reply_key(self, agent: str, key_id: str) -> str:
        """Return the key from which a call's result key derives: the agent's, or the platform's for a plan step."""
        if key_id.endswith(ROOT):
            return self.get_key("platform", "platform", key_id)
        return self.get_key("agent", agent, key_id)

    def authenticate(self, key: str) -> KeyIdentity:
        """Return the identity of `key`. Raises Unauthenticated unless it derives from one of the secrets.

        Revocation is checked separately, against the catalog.
        """
        identity = parse_identity(key)
        if not hmac.compare_digest(key, self._derive_key(*identity)):
            raise Unauthenticated("The key is wrong.")
        return identity

    def is_signed_by_platform(self, topic: str, value: bytes, header: bytes | None) -> bool:
        return any(verify_signature(sign(key, topic, value), header) for key in self.platform_keys)


def derive_admin_key(secret: str) -> str:
    keyring = Keyring(secret)
    return keyring.get_key("admin", "admin", keyring.root_ids[0])
