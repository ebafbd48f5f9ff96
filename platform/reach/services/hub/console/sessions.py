"""One-time sign-in links, session cookies, and the credentials of `reach login`.

Each is a signed token that names a key by its id, or a person who signed in at the identity provider. It holds neither
the key nor a token of the provider, and its roles are read from the catalog on every request.
"""

import hashlib
import secrets
import time
from contextlib import suppress
from typing import Literal, NamedTuple

from redis.asyncio import Redis
from redis.exceptions import RedisError

from reach.domain.access.actor import Actor, Person
from reach.protocol.errors import Unauthenticated, Unavailable
from reach.protocol.keys import LOGIN_PREFIX, Keyring, compute_mac
from reach.services.hub.auth import Authenticator
from reach.services.hub.signed_tokens import issue_token, verify_token

LINK_TTL_S = 30 * 60
LOGIN_CODE_TTL_S = 5 * 60
SESSION_TTL_S = 12 * 3600
REDIS_UNAVAILABLE_MESSAGE = "Redis cannot be reached, and one-time links and codes need it. Use a key instead."
type TokenPurpose = Literal["link", "session", "code", "login"]


class ConsoleSession(NamedTuple):
    identity: Actor
    nonce: str
    form_token: str


class SessionManager:
    """Issues and verifies tokens. `prefix` identifies the installation in Redis keys and in the cookie's name."""

    def __init__(self, keyring: Keyring, authenticator: Authenticator, redis: Redis, prefix: str) -> None:
        self._keyring = keyring
        self._authenticator = authenticator
        self._redis = redis
        self._prefix = prefix
        # Cookies are shared by all ports of a host, so each installation needs its own name.
        self.cookie_name = f"reach_{self._compute_signature('cookie', prefix)[:8]}"

    async def issue_link(self, actor: Actor) -> str:
        """Return a code that `redeem_link` accepts once. Raise Unavailable if Redis cannot be reached."""
        return await self._issue_code("link", actor, "", LINK_TTL_S)

    async def redeem_link(self, link: str) -> Actor:
        """Invalidate `link` and return its actor. Raise Unauthenticated if it is invalid or already used."""
        if actor := await self._redeem_code("link", link, ""):
            return actor
        raise Unauthenticated("That link has been used, or has expired. Run `reach console` for another.")

    async def issue_login_code(self, actor: Actor, challenge: str) -> str:
        """Return a one-time code for the `reach login` that has the verifier of `challenge`."""
        return await self._issue_code("code", actor, challenge, LOGIN_CODE_TTL_S)

    async def redeem_login_code(self, code: str, verifier: str) -> tuple[Actor, str]:
        """Invalidate `code`, and return its actor and a bearer credential. Raise Unauthenticated for a wrong code."""
        if actor := await self._redeem_code("code", code, hashlib.sha256(verifier.encode()).hexdigest()):
            return actor, LOGIN_PREFIX + self._issue_token("login", actor, SESSION_TTL_S)
        raise Unauthenticated("That code is wrong, used or expired, or is for another `reach login`.")

    def issue_cookie(self, actor: Actor) -> str:
        return self._issue_token("session", actor, SESSION_TTL_S)

    async def authenticate_cookie(self, cookie: str) -> ConsoleSession:
        """Return the session of `cookie`. Raise Unauthenticated if it is invalid, expired or revoked."""
        return await self._authenticate_session("session", cookie)

    async def authenticate_login(self, credential: str) -> ConsoleSession:
        """Like `authenticate_cookie`, for a credential from `redeem_login_code`."""
        return await self._authenticate_session("login", credential.removeprefix(LOGIN_PREFIX))

    async def revoke_session(self, session: ConsoleSession) -> None:
        """Invalidate every copy of the token of `session`. Does nothing while Redis is unavailable."""
        with suppress(RedisError):
            await self._redis.set(self._build_redis_key("ended", session.nonce), 1, ex=SESSION_TTL_S)

    async def _authenticate_session(self, purpose: TokenPurpose, token: str) -> ConsoleSession:
        actor, nonce = await self._verify_token(purpose, token)
        with suppress(RedisError):  # The console must stay usable during a Redis outage.
            if await self._redis.exists(self._build_redis_key("ended", nonce)):
                raise Unauthenticated(f"That {purpose} has ended.")
        return ConsoleSession(actor, nonce, self._compute_signature("form", nonce))

    async def _issue_code(self, purpose: TokenPurpose, actor: Actor, challenge: str, ttl_s: int) -> str:
        # Redis stores the unused codes rather than the used ones, so data loss cannot make a used one valid again.
        code = secrets.token_hex(16)
        code_id = self._compute_signature(purpose, f"{code}\n{challenge}")
        token = self._issue_token(purpose, actor, ttl_s, code_id)
        try:
            await self._redis.set(self._build_redis_key(purpose, code_id), token, ex=ttl_s)
        except RedisError as error:
            raise Unavailable(REDIS_UNAVAILABLE_MESSAGE) from error
        return code

    async def _redeem_code(self, purpose: TokenPurpose, code: str, challenge: str) -> Actor | None:
        code_id = self._compute_signature(purpose, f"{code}\n{challenge}")
        try:
            token = await self._redis.getdel(self._build_redis_key(purpose, code_id))
        except RedisError as error:
            raise Unavailable(REDIS_UNAVAILABLE_MESSAGE) from error
        if not isinstance(token, bytes):
            return None
        actor, nonce = await self._verify_token(purpose, token.decode(errors="replace"))
        return actor if nonce == code_id else None  # Write access to Redis must not move a token to another code.

    def _issue_token(self, purpose: TokenPurpose, actor: Actor, ttl_s: int, nonce: str | None = None) -> str:
        holder = {"person": actor.person} if actor.person else {"key": (actor.kind, actor.name, actor.key_id)}
        expires_at = time.time() + ttl_s
        if actor.person:  # A link or a cookie made from another token does not extend the sign-in.
            expires_at = min(expires_at, actor.person.expires_at)
        return issue_token(self._keyring, purpose, {**holder, "nonce": nonce or secrets.token_hex(12)}, expires_at)

    async def _verify_token(self, purpose: TokenPurpose, token: str) -> tuple[Actor, str]:
        """Return the actor and the nonce of `token`, or raise Unauthenticated."""
        claims = verify_token(self._keyring, purpose, token)
        if "key" in claims:
            return await self._authenticator.authenticate_key(self._keyring.get_key(*claims["key"])), claims["nonce"]
        subject, email, groups, expires_at = claims["person"]
        person = Person(subject, email, tuple(groups), expires_at)
        return self._authenticator.authenticate_person(person), claims["nonce"]

    def _compute_signature(self, purpose: str, text: str) -> str:
        return compute_mac(self._keyring.platform_key, f"console {purpose}\n{text}".encode())[:32]

    def _build_redis_key(self, purpose: str, nonce: str) -> str:
        return f"{self._prefix}console.{purpose}.{nonce}"
