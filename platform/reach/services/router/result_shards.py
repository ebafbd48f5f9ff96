"""Creates the result shards that intents ask for, and accepts only those that exist."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping

import structlog

from reach.protocol.errors import Unavailable
from reach.protocol.messages import CREATE_SHARD, RESULT_SHARD
from reach.protocol.topics import is_shard_of
from reach.runtime.tasks import BackgroundTasks

log = structlog.get_logger()
# A shard in use is checked again after this time, which restores one that was deleted.
CHECK_INTERVAL_S = 60.0


class ShardRegistry:
    def __init__(self, create_shard: Callable[[str], Awaitable[None]]) -> None:
        """`create_shard` creates the topic of a shard name unless it exists, or raises Unavailable."""
        self._create_shard = create_shard
        self._existing: set[str] = set()
        self._check_due_at: dict[str, float] = {}
        self._lock = asyncio.Lock()  # Bounds the connections that requests for many shards can open.
        self._tasks = BackgroundTasks()

    async def close(self) -> None:
        await self._tasks.cancel()

    def select_shard(self, agent: str, headers: Mapping[str, bytes | None]) -> str | None:
        """Return the shard for the results of an intent of `agent`, or None for the shared topic. Never blocks.

        `headers` are not signed, so a name that is not one of the agent's or the hubs' shards is ignored.
        """
        if CREATE_SHARD in headers:
            self._request_shard(agent, headers[CREATE_SHARD])
        name = self._request_shard(agent, headers.get(RESULT_SHARD))
        return name if name in self._existing else None

    def _request_shard(self, agent: str, header: bytes | None) -> str | None:
        if not header or not is_shard_of(name := header.decode("latin-1"), agent):
            return None
        if self._check_due_at.get(name, 0) <= (now := time.monotonic()):
            self._check_due_at[name] = now + CHECK_INTERVAL_S
            self._tasks.spawn(self._ensure_shard(name))
        return name

    async def _ensure_shard(self, name: str) -> None:
        try:
            async with self._lock:
                await self._create_shard(name)
            self._existing.add(name)
        except Unavailable as error:
            self._existing.discard(name)
            log.warning("cannot create a result shard; using the shared topic", shard=name, error=error.message)
