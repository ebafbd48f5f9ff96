"""Exchanges a user's access token for the assertion that intents carry, and renews it."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable

from reach.protocol import json_codec
from reach.protocol.errors import InvalidInput, Unauthenticated, Unavailable

# An access token, or a function that returns a current one. A synchronous function runs in a thread.
UserToken = str | Callable[[], str] | Callable[[], Awaitable[str]]
# An assertion is renewed after this part of its life, and is used up to the second part while the hub is down.
RENEWAL_FRACTION, USABLE_FRACTION = 0.75, 0.95


class AssertionSource:
    """The assertions of one user. `exchange` posts a request body to `/v1/assertions`."""

    def __init__(self, token: UserToken, exchange: Callable[[bytes], Awaitable[bytes]]) -> None:
        self._token = token
        self._exchange = exchange
        self._lock = asyncio.Lock()
        self._assertion = ""
        self._identity_key = ""
        self._renew_at = self._usable_until = 0.0

    async def get_identity_key(self) -> str:
        """Return the user's identity key. Once it is known, this needs no valid token."""
        if not self._identity_key:
            await self.get_assertion()
        return self._identity_key

    async def get_assertion(self) -> str:
        """Return a valid assertion. Raises Unauthenticated or Forbidden if the hub refuses the token."""
        async with self._lock:
            # Not the monotonic clock, which stops while the machine is suspended.
            if time.time() >= self._renew_at:
                try:
                    await self._renew_assertion()
                except Unavailable:
                    if time.time() >= self._usable_until:
                        raise
            return self._assertion

    async def _fetch_token(self) -> str:
        token = await asyncio.to_thread(self._token) if callable(self._token) else self._token
        token = await token if inspect.isawaitable(token) else token
        if not isinstance(token, str) or not token.strip():
            raise InvalidInput("user_token must be an access token, or a function that returns one.")
        return token.strip()

    async def _renew_assertion(self) -> None:
        body = json_codec.encode({"token": await self._fetch_token()})
        requested_at = time.time()
        reply = json_codec.decode(await self._exchange(body))
        if self._identity_key not in ("", reply["identity_key"]):
            raise Unauthenticated("user_token returned another user's token; begin a new session for that user.")
        self._assertion, self._identity_key = reply["assertion"], reply["identity_key"]
        self._renew_at = requested_at + reply["expires_in"] * RENEWAL_FRACTION
        self._usable_until = requested_at + reply["expires_in"] * USABLE_FRACTION
