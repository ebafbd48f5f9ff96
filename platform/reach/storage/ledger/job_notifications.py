"""Notifies every hub that a release has queued jobs. This only reduces latency: each listener also polls."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from redis.asyncio import Redis
from redis.exceptions import RedisError

from reach.runtime.tasks import BackgroundTasks

IDLE_TIMEOUT_S = 60.0


class JobNotifier:
    def __init__(self, redis: Redis, prefix: str) -> None:
        self._redis = redis
        self._channel = prefix + "jobs"
        self._events: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._publishing = BackgroundTasks()

    def notify_releases(self, releases: Iterable[str]) -> None:
        """Publish `releases` in the background, so that the ledger does not depend on Redis."""
        for release in releases:
            self._publishing.spawn(self._publish(release))

    async def _publish(self, release: str) -> None:
        with suppress(RedisError, OSError):
            await self._redis.publish(self._channel, release)

    def get_next_notification(self, release: str) -> asyncio.Event:
        return self._events[release]

    async def listen(self) -> None:
        """Run until Redis fails or is silent for IDLE_TIMEOUT_S, which is how a half-open connection appears."""
        async with self._redis.pubsub() as subscription:
            await subscription.subscribe(self._channel)
            while message := await subscription.get_message(timeout=IDLE_TIMEOUT_S):
                if message["type"] == "message" and (event := self._events.pop(message["data"].decode(), None)):
                    event.set()
