"""The identity provider: its discovery document, its signing keys, and the verification of its tokens.

Verification waits for the provider only when a token names an unknown key. Otherwise it uses the keys last fetched,
however long the provider has been down. A signed copy in Redis serves a hub that starts during an outage.
"""

import asyncio
import json
import ssl
import time
from contextlib import suppress
from typing import Any, NamedTuple

import httpx2
from joserfc import jws
from joserfc.errors import JoseError
from joserfc.jwk import Key, KeySet
from redis.asyncio import Redis
from redis.exceptions import RedisError

from reach.domain import token_claims
from reach.protocol import json_codec, keys, limits
from reach.protocol.errors import Unauthenticated, Unavailable
from reach.protocol.identity import Identity
from reach.runtime.tasks import Batcher
from reach.settings import OidcSettings, check_provider_url

# No HMAC algorithm: its key would be one of the provider's public keys.
ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "Ed25519")
PROVIDER_TIMEOUT_S = 5.0
REFRESH_INTERVAL_S = 60.0
# Tokens with unknown key ids cause at most one fetch in this time, and all wait for it.
MIN_FETCH_INTERVAL_S = 2.0
BACKUP_TTL_S = 86_400
BACKUP_TIMEOUT_S = 1.0


class _Registry(jws.JWSRegistry):
    max_header_length = limits.TOKEN_CHARS  # A header may hold a certificate chain.


class _ProviderState(NamedTuple):
    metadata: dict[str, Any]
    key_set: KeySet


class OidcProvider:
    def __init__(
        self, settings: OidcSettings, ssl_context: ssl.SSLContext, keyring: keys.Keyring, redis: Redis, prefix: str
    ) -> None:
        self.settings = settings
        self.http = httpx2.AsyncClient(verify=ssl_context, timeout=PROVIDER_TIMEOUT_S)
        self._keyring = keyring
        self._redis = redis
        self._backup_name = f"{prefix}:oidc:{settings.issuer}"
        self._registry = _Registry(algorithms=ALGORITHMS, strict_check_header=False)
        self._state: _ProviderState | None = None
        self._next_fetch_at = 0.0
        self._fetch_requests: Batcher[None, None] = Batcher(self._fetch_state, max_batch_size=2**31)

    async def close(self) -> None:
        self._fetch_requests.close()
        await self.http.aclose()

    async def refresh_keys(self) -> None:
        """Fetch the discovery document and the keys again. Concurrent callers share a fetch. Raises Unavailable."""
        await self._fetch_requests.submit(None)

    async def get_metadata(self) -> dict[str, Any]:
        """Return the provider's discovery document. Raises Unavailable if it has never been fetched."""
        return (await self._get_state()).metadata

    def read_identity(self, claims: token_claims.Claims) -> Identity:
        return token_claims.read_identity(claims, self.settings.groups_claim)

    async def verify_token(self, token: str, audience: str) -> dict[str, Any]:
        """Return the claims of `token`, a JWT that the provider issued for `audience` and that has not expired.

        Raises Unauthenticated with the reason, or Unavailable if the token's key is unknown and the provider is down.
        """
        signed, claims = self._parse_token(token)
        state = await self._get_state()
        # Checked first, so that another issuer's token causes no fetch.
        token_claims.check_claims(claims, state.metadata["issuer"], audience, time.time())
        key_id = signed.protected.get("kid")
        if not _find_keys(state.key_set, key_id):
            await self.refresh_keys()
            state = await self._get_state()
        for key in _find_keys(state.key_set, key_id):
            with suppress(JoseError, ValueError):  # The key is for another algorithm or use.
                if jws.validate_compact(signed, key, registry=self._registry):
                    return claims
        raise Unauthenticated("The token's signature is not from a key of the provider.", code="bad_signature")

    def _parse_token(self, token: str) -> tuple[jws.CompactSignature, dict[str, Any]]:
        if len(token) > limits.TOKEN_CHARS:
            message = f"The token is over the limit of {limits.TOKEN_CHARS} characters."
            raise Unauthenticated(message, code="token_too_large")
        try:
            signed = jws.extract_compact(token.encode(), registry=self._registry)
            self._registry.check_header(signed.protected)
            claims = json_codec.decode(signed.payload)
        except JoseError, ValueError, TypeError, RecursionError:
            claims = None
        if not isinstance(claims, dict):
            raise Unauthenticated("The token is neither a Reach key nor a signed JWT.", code="malformed_token")
        if signed.protected["alg"] not in ALGORITHMS:
            message = f"The token's algorithm is not one of {', '.join(ALGORITHMS)}."
            raise Unauthenticated(message, code="wrong_algorithm")
        return signed, claims

    async def _get_state(self) -> _ProviderState:
        if self._state is None:
            await self._load_backup()
        if self._state is None:
            await self.refresh_keys()
        assert self._state
        return self._state

    async def _fetch_state(self, _: list[None]) -> None:
        await asyncio.sleep(max(0.0, self._next_fetch_at - time.monotonic()))
        issuer = self.settings.issuer.rstrip("/")
        try:
            async with asyncio.timeout(PROVIDER_TIMEOUT_S):
                metadata = await self._fetch_document(f"{issuer}/.well-known/openid-configuration")
                if metadata["issuer"].rstrip("/") != issuer:
                    raise ValueError(f"its discovery document names the issuer {metadata['issuer']}")
                jwks = await self._fetch_document(check_provider_url(metadata["jwks_uri"]))
            self._state = _ProviderState(metadata, KeySet.import_key_set(jwks))
        except (httpx2.HTTPError, TimeoutError, JoseError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise Unavailable(f"Cannot fetch the keys of the identity provider {issuer}: {error!r}") from error
        finally:
            self._next_fetch_at = time.monotonic() + MIN_FETCH_INTERVAL_S
        await self._save_backup(json.dumps([metadata, jwks]).encode())

    async def _fetch_document(self, url: str) -> Any:
        return (await self.http.get(url)).raise_for_status().json()

    async def _save_backup(self, content: bytes) -> None:
        signature = keys.sign(self._keyring.platform_key, self._backup_name, content).encode()
        with suppress(RedisError, OSError, TimeoutError):
            async with asyncio.timeout(BACKUP_TIMEOUT_S):
                await self._redis.set(self._backup_name, b"%s %s" % (signature, content), ex=BACKUP_TTL_S)

    async def _load_backup(self) -> None:
        """Take the keys that a hub last saved, unless this one has fetched its own."""
        with suppress(RedisError, OSError, TimeoutError):
            async with asyncio.timeout(BACKUP_TIMEOUT_S):
                backup: Any = await self._redis.get(self._backup_name)
            signature, _, content = (backup or b"").partition(b" ")
            if self._state is None and self._keyring.is_signed_by_platform(self._backup_name, content, signature):
                metadata, jwks = json.loads(content)
                self._state = _ProviderState(metadata, KeySet.import_key_set(jwks))


def _find_keys(key_set: KeySet, key_id: str | None) -> list[Key]:
    return [key for key in key_set if key_id in (None, key.kid)]
