"""Authenticates end users: by the provider's access token, or by an agent's key with an assertion.

Only the endpoints that keep users apart call `authenticate_caller`. All others accept nothing but keys.
"""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from cachetools import TLRUCache
from fastapi import Depends, Request

from reach.domain import token_claims
from reach.domain.access.actor import Actor
from reach.domain.access.authority import Authority, require_authority
from reach.domain.catalog.items import AdminRole
from reach.domain.catalog.principal_keys import PrincipalKeys
from reach.domain.catalog.principals import find_oauth_client_agent
from reach.protocol import limits
from reach.protocol.errors import Forbidden, Unauthenticated
from reach.protocol.identity import ASSERTION_HEADER, Assertion, Identity, sign_assertion, verify_assertion
from reach.protocol.keys import Keyring
from reach.services.hub.auth import authenticate_request
from reach.services.hub.oidc import OidcProvider
from reach.storage.catalog.follower import CatalogFollower

ASSERTION_TTL_S = 300.0
# An assertion outlasts its token by this, so that an intent accepted at the last moment reaches Kafka in time.
ASSERTION_GRACE_S = 30.0
TOKEN_CACHE_TTL_S = 240.0
TOKEN_CACHE_CHARS = 16 * 1024 * 1024


@dataclass(frozen=True, slots=True)
class UserCaller:
    """An agent that acts for a verified user, and may reach only that user's calls."""

    kind: ClassVar[Literal["user"]] = "user"
    agent: Actor  # The key with which the hub signs the intents.
    identity: Identity
    assertion: str = field(repr=False)
    expires_at: float
    has_key: bool  # False if the caller presented only the user's token.

    @property
    def name(self) -> str:
        return self.agent.name


Caller = Actor | UserCaller
# Receives the agent, the user, the access token and the time at which the token expires.
TokenListener = Callable[[str, Identity, str, float], None]


@dataclass(frozen=True, slots=True)
class _CachedToken:
    client_id: str
    content: Assertion
    assertion: str
    token_expires_at: float


def get_identity(caller: Caller) -> Identity | None:
    return caller.identity if isinstance(caller, UserCaller) else None


class UserAuthenticator:
    """Turns access tokens into assertions. A token is verified once in each TOKEN_CACHE_TTL_S."""

    def __init__(
        self, provider: OidcProvider, keyring: Keyring, follower: CatalogFollower, principal_keys: PrincipalKeys
    ) -> None:
        self.token_listeners: list[TokenListener] = []  # Called for each request whose token is accepted.
        self._provider = provider
        self._keyring = keyring
        self._follower = follower
        self._principal_keys = principal_keys
        self._cache: TLRUCache[bytes, _CachedToken] = TLRUCache(
            TOKEN_CACHE_CHARS,
            ttu=lambda _, cached, now: min(cached.token_expires_at, now + TOKEN_CACHE_TTL_S),
            timer=time.time,
            getsizeof=lambda cached: len(cached.assertion),
        )

    async def authenticate_token(self, token: str, expected_agent: str | None = None) -> UserCaller:
        """Return the caller of the access token `token`.

        Raises Unauthenticated for an invalid token, and Forbidden unless its OAuth client is bound to an agent that
        has a valid key, and that is `expected_agent` if one is given.
        """
        digest = hashlib.sha256(token.encode(errors="replace")).digest()
        cached = self._cache.get(digest)
        if not (cached and expected_agent in (None, cached.content.agent) and self._is_still_bound(cached)):
            cached = self._cache[digest] = await self._verify_token(token, expected_agent)
        content = cached.content
        key_ids = list(self._principal_keys.get_valid_keys("agent", content.agent, time.time()))
        if not key_ids:
            raise Forbidden(f"The agent {content.agent} has no valid key; see `reach key rotate`.")
        for listener in self.token_listeners:
            listener(content.agent, content.identity, token, cached.token_expires_at)
        agent = Actor("agent", content.agent, key_ids[-1], subject=content.identity.subject)
        return UserCaller(agent, content.identity, cached.assertion, content.expires_at, has_key=False)

    def _is_still_bound(self, cached: _CachedToken) -> bool:
        principal = self._follower.catalog.principals.get(("agent", cached.content.agent))
        return principal is not None and cached.client_id in principal.oauth_clients

    async def _verify_token(self, token: str, expected_agent: str | None) -> _CachedToken:
        claims = await self._provider.verify_token(token, self._provider.settings.audience)
        token_claims.check_access_token(claims)
        client_id, identity = token_claims.read_client_id(claims), self._provider.read_identity(claims)
        agent = await self._find_agent(client_id, expected_agent)
        now, token_expires_at = time.time(), float(claims["exp"])
        content = Assertion(agent, identity, min(token_expires_at + ASSERTION_GRACE_S, now + ASSERTION_TTL_S))
        assertion = sign_assertion(self._keyring, content)
        if len(assertion) > limits.ASSERTION_CHARS:
            raise Unauthenticated("The token's groups are too large to carry.", code="token_too_large")
        return _CachedToken(client_id, content, assertion, token_expires_at)

    async def _find_agent(self, client_id: str, expected_agent: str | None) -> str:
        agent = find_oauth_client_agent(self._follower.catalog, client_id)
        if agent is None or expected_agent not in (None, agent):
            await self._follower.catch_up()  # Another hub may have just bound the client.
            agent = find_oauth_client_agent(self._follower.catalog, client_id)
        if agent is None or expected_agent not in (None, agent):
            raise Forbidden(
                f"The token's OAuth client {client_id} is not bound to {expected_agent or 'an agent'}; "
                "see `reach agent set --oauth-client`.",
                code="unknown_client",
            )
        return agent


async def authenticate_caller(request: Request) -> Caller:
    """Return the user or the key that sent `request`. Raises Unauthenticated or Forbidden."""
    hub = request.app.state.hub
    users: UserAuthenticator | None = hub.users
    if users:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and (token := token.strip()) and not token.startswith("reach."):
            caller = await users.authenticate_token(token)
            request.scope["reach.actor"] = caller.agent  # For the audit record of a refusal.
            return caller
    key = await authenticate_request(request)
    if (assertion := request.headers.get(ASSERTION_HEADER)) is None:
        return key
    if key.kind != "agent":
        raise Forbidden(f"The header {ASSERTION_HEADER} requires an agent's key.")
    content = verify_assertion(hub.signer.keyring, assertion, key.name)
    if content.expires_at < time.time():
        raise Unauthenticated("The assertion has expired.", code="assertion_expired")
    return UserCaller(key, content.identity, assertion, content.expires_at, has_key=True)


async def _authorize_caller(request: Request, authority: Authority) -> Caller:
    caller = await authenticate_caller(request)
    return caller if isinstance(caller, UserCaller) else require_authority(caller, authority)


async def authorize_agent_caller(request: Request) -> Caller:
    """Return the caller of `request`. Raises Forbidden unless it is an agent, with or without a user."""
    return await _authorize_caller(request, Authority(None, ("agent",)))


def require_caller(role: AdminRole | None, *, platform_wide: bool = False) -> Any:
    """Like `require(role, "agent")`, but it also admits a user, whose data the endpoint must keep apart."""
    authority = Authority(role, ("agent",), platform_wide)

    async def check_authority(request: Request) -> Caller:
        return await _authorize_caller(request, authority)

    return Depends(check_authority)


AgentCaller = Annotated[Caller, require_caller(None)]
AdminOrAgentCaller = Annotated[Caller, require_caller("admin", platform_wide=True)]
