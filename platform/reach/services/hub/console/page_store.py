"""Keeps the values of a page that a form produced, so that the browser can load it again with a GET."""

import base64
import hashlib
import secrets
from typing import Any

from cryptography.fernet import Fernet, InvalidToken
from redis.asyncio import Redis
from redis.exceptions import RedisError

from reach.protocol import json_codec
from reach.services.hub.console.sessions import ConsoleSession

PAGE_TTL_S = 3600


class PageStore:
    """Values may be sensitive, so they are encrypted in Redis with a key that only `session` has."""

    def __init__(self, redis: Redis, prefix: str, session: ConsoleSession) -> None:
        self._redis = redis
        self._prefix = f"{prefix}console.page."
        self._cipher = Fernet(base64.urlsafe_b64encode(hashlib.sha256(f"page\n{session.form_token}".encode()).digest()))

    async def save_page(self, values: dict[str, Any]) -> str | None:
        """Return the id under which `values` are stored, or None if Redis cannot be reached."""
        page_id = secrets.token_hex(12)
        try:
            await self._redis.set(
                self._prefix + page_id, self._cipher.encrypt(json_codec.encode(values)), ex=PAGE_TTL_S
            )
        except RedisError:
            return None
        return page_id

    async def load_page(self, page_id: str) -> dict[str, Any] | None:
        """Return the values of `page_id`, or None if they have expired or belong to another session."""
        try:
            encrypted = await self._redis.get(self._prefix + page_id)
            values: dict[str, Any] = json_codec.decode(self._cipher.decrypt(encrypted or b""))
        except RedisError, InvalidToken:
            return None
        return values
