"""The users' tokens for one OAuth client: cached in this worker, and stored encrypted at the hub.

A provider may accept a refresh token only once. A worker therefore sends one only while it holds the grant's lease for
the version that it read, and uses the new tokens only after the hub has stored them. If the worker dies in between, the
next one finds that the provider rejects the stored token, and the user is asked again.
"""

import asyncio
import secrets
import time
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

import structlog
from cachetools import LRUCache
from pydantic import BaseModel

from reach.protocol.errors import ReachError, Unavailable
from reach.protocol.grants import (
    MAX_SYNC_AGE_S,
    ConsentLink,
    DueGrant,
    GrantKey,
    GrantLease,
    GrantUpdate,
    GrantVersion,
    StoredGrant,
    TokenRevocation,
)
from reach.protocol.structs import encode
from reach.protocol.token_encryption import decrypt_tokens, encrypt_tokens
from reach.runtime.hub_client import HubClient
from reach.runtime.retry import retry_until_deadline
from reach_connector.auth.token_replies import UserTokens
from reach_connector.auth.user_oauth2 import GrantRejectedError, UserOAuth2
from reach_connector.errors import NotSent, ToolError, UserNotAuthorized
from reach_connector.runtime.hub_api import request_model
from reach_connector.service.secrets import list_token_encodings

log = structlog.get_logger()
MAX_CACHED_TOKENS = 10_000
# Longer than a request to the provider can take.
LEASE_S = 30.0
STORE_RETRY_S = 300.0
# The hub stores a user's access token in the background, so the user's first call can arrive before it.
INPUT_TOKEN_WAIT_S = 2.0
POLL_INTERVAL_S = 0.02
MAX_RENEWAL_INTERVAL_S = 86_400.0


class CachedToken(NamedTuple):
    access_token: str
    usable_until: float
    version: int
    encodings: set[str]


class GrantManager:
    def __init__(self, service_name: str, plugin: UserOAuth2, hub: HubClient) -> None:
        self.client = plugin.grant_client
        self._service_name = service_name
        self._plugin = plugin
        self._hub = hub
        self._cache: LRUCache[str, CachedToken] = LRUCache(MAX_CACHED_TOKENS)
        self._synced_at = float("-inf")

    def apply_revocations(self, revoked_versions: dict[str, int], requested_at: float) -> None:
        """Evict the revoked tokens that the hub listed in its reply to a request at the monotonic `requested_at`."""
        if requested_at - self._synced_at > MAX_SYNC_AGE_S:  # The hub lists only recent revocations.
            self._cache.clear()
        self._synced_at = requested_at
        for grant_id, version in revoked_versions.items():
            if (cached := self._cache.get(grant_id)) and cached.version != version:
                del self._cache[grant_id]

    def get_cached_token(self, grant_id: str) -> CachedToken | None:
        cached = self._cache.get(grant_id)
        is_synced = time.monotonic() - self._synced_at <= MAX_SYNC_AGE_S
        return cached if cached and is_synced and time.time() < cached.usable_until else None

    async def load_token(self, key: GrantKey, rejected_token: str | None) -> CachedToken:
        """Return the stored access token, after renewing it if it has expired or equals `rejected_token`.

        Raises UserNotAuthorized if the user must act, and NotSent if the hub or the provider fails.
        """
        try:
            try:
                return await self._load_or_renew(key, rejected_token)
            except GrantRejectedError as error:
                raise await self._build_denial(key, str(error)) from None
        except ToolError:
            raise
        except ReachError as error:
            raise NotSent(f"The user's token cannot be loaded: {error.message}", code="backend_auth") from None

    async def renew_grant(self, due: DueGrant) -> None:
        """Renew a grant before any call needs it, unless another worker does. A failure is logged."""
        try:
            stored = await self._request_hub(StoredGrant, "read", due.key)
            if stored.version == due.version:
                await self._renew_tokens(due.key, stored)
        except (GrantRejectedError, ReachError) as error:
            log.warning("cannot renew a user's token", grant=due.key.compute_id(self._service_name), error=str(error))

    async def revoke_at_provider(self, revocation: TokenRevocation) -> bool:
        """Return True if the provider has revoked the tokens of `revocation`, or has no revocation endpoint."""
        fields = self._decrypt(revocation.grant_id, revocation.tokens)
        try:
            if fields:
                await self._plugin.revoke_tokens(UserTokens(**fields))
        except NotSent as error:
            log.warning("cannot revoke a token at its provider", grant=revocation.grant_id, error=error.message)
            return False
        return fields is not None

    async def _request_hub[M: BaseModel](self, model: type[M], action: str, body: BaseModel) -> M:
        return await request_model(self._hub, model, "POST", f"/connector/grants/{action}", encode(body))

    def _decrypt(self, grant_id: str, ciphertext: str | None) -> dict[str, Any] | None:
        fields = decrypt_tokens(self._plugin.private_keys, grant_id, ciphertext) if ciphertext else None
        if ciphertext and fields is None:
            log.warning("a stored token is encrypted with a key that this worker lacks", grant=grant_id)
        return fields

    def _cache_tokens(self, grant_id: str, tokens: UserTokens, version: int) -> CachedToken:
        cached = CachedToken(
            tokens.access_token, tokens.usable_until, version, list_token_encodings(tokens.access_token)
        )
        self._cache[grant_id] = cached
        return cached

    async def _load_or_renew(self, key: GrantKey, rejected_token: str | None) -> CachedToken:
        grant_id, started_at = key.compute_id(self._service_name), time.monotonic()
        self._cache.pop(grant_id, None)
        while (waited_s := time.monotonic() - started_at) < 2 * LEASE_S:
            stored = await self._request_hub(StoredGrant, "read", key)
            if fields := self._decrypt(grant_id, stored.tokens):
                tokens = UserTokens(**fields)
                if time.time() < tokens.usable_until and tokens.access_token != rejected_token:
                    return self._cache_tokens(grant_id, tokens, stored.version)
            may_arrive = not (self.client.authorization_url or stored.input_token) and waited_s < INPUT_TOKEN_WAIT_S
            try:
                if cached := await self._renew_tokens(key, stored):
                    return cached
            except GrantRejectedError:
                if not may_arrive:
                    raise
            await asyncio.sleep(min(POLL_INTERVAL_S + waited_s / 2, 1))
        raise NotSent("Another worker is still renewing the user's token.", code="backend_auth")

    async def _renew_tokens(self, key: GrantKey, stored: StoredGrant) -> CachedToken | None:
        """Replace the tokens of `stored`. Return None if another worker or a revocation came first."""
        grant_id = key.compute_id(self._service_name)
        input_token = self._decrypt(grant_id, stored.input_token)
        refresh_token = (self._decrypt(grant_id, stored.tokens) or {}).get("refresh_token")
        if not (input_token or refresh_token):
            raise GrantRejectedError("")
        lease = GrantLease(key=key, version=stored.version, nonce=secrets.token_hex(16), duration_s=LEASE_S)
        if (await self._request_hub(GrantVersion, "lease", lease)).version is None:
            return None
        is_input_spent = bool(input_token and self.client.authorization_url)
        update = GrantUpdate(key=key, nonce=lease.nonce, is_input_spent=is_input_spent)
        try:
            tokens = await self._plugin.fetch_tokens(input_token, refresh_token)
        except GrantRejectedError:
            if await self._store_update(update) is None:
                return None
            raise
        except ToolError:
            await self._request_hub(GrantVersion, "lease", lease.model_copy(update={"duration_s": 0}))
            raise
        update.tokens = encrypt_tokens(self.client.public_key, grant_id, asdict(tokens))
        update.expires_in_s = max(tokens.expires_at - time.time(), 0)
        update.renew_in_s = min(update.expires_in_s / 2, MAX_RENEWAL_INTERVAL_S) if tokens.refresh_token else None
        version = await self._store_update(update)
        return None if version is None else self._cache_tokens(grant_id, tokens, version)

    async def _store_update(self, update: GrantUpdate) -> int | None:
        # This worker may hold the only copy of the refresh token, so it keeps trying through an outage of the hub.
        store = partial(self._request_hub, GrantVersion, "store", update)
        deadline = time.monotonic() + STORE_RETRY_S
        return (await retry_until_deadline(store, Unavailable, deadline=deadline, max_retry_s=STORE_RETRY_S)).version

    async def _build_denial(self, key: GrantKey, reason: str) -> UserNotAuthorized:
        service, reason = self._service_name, reason and f" {reason[:300]}"
        if not self.client.authorization_url:
            message = f"{service} has no valid token for this user. Send the call again with a new access token."
            return UserNotAuthorized(message + reason, code="sign_in_required")
        url = (await self._request_hub(ConsentLink, "consent", key)).url
        message = f"The user must allow access to {service}. Ask them to open {url} and then send the call again."
        return UserNotAuthorized(message + reason, code="consent_required", url=url)
