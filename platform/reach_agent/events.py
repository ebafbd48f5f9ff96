"""An agent's subscription to the events of its triggers."""

import asyncio
import math
import secrets
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from reach.protocol import json_codec
from reach.protocol.errors import ReachError, Unavailable
from reach.protocol.events import MAX_EVENT_WAIT_S, Event, EventReply

if TYPE_CHECKING:
    from reach.runtime.settings import ConnectionSettings

REQUEST_TIMEOUT_S = 10.0
RELEASE_TIMEOUT_S = 2.0


class AsyncEvent(Event):
    __slots__ = ("_acknowledge",)

    if TYPE_CHECKING:
        _acknowledge: Callable[[], Awaitable[Any]]

    async def acknowledge(self) -> None:
        """Mark this event as handled now, as before a `break`. Raises Unavailable; a repeat changes nothing."""
        await self._acknowledge()


class Subscriptions:
    """The loops over `events()` of one client. Each holds the lease of at most one event, and renews it."""

    def __init__(self, settings: ConnectionSettings, key: str) -> None:
        from reach.runtime.hub_client import HubClient  # As in the client, so that `import reach_agent` stays fast.

        self._hub = HubClient(settings, key)
        self._renewals: dict[asyncio.Task[None], dict[str, str]] = {}  # Each task, and the lease that it renews.
        self._releases: set[asyncio.Task[None]] = set()
        self._is_closed = False

    async def close(self) -> None:
        """Release the events that are not acknowledged, so that another process gets them at once."""
        self._is_closed = True
        for renewal in list(self._renewals):
            self._start_release(renewal)
        await asyncio.gather(*self._releases)
        await self._hub.close()

    async def iter_events(self, wait_s: float | None) -> AsyncGenerator[AsyncEvent]:
        handled_id = None
        while True:
            lease = secrets.token_hex(16)
            reply = await self._fetch_event(lease, handled_id, math.inf if wait_s is None else wait_s)
            if reply.event is None:
                return
            event, held = AsyncEvent(**dict(reply.event)), {"id": reply.event.id, "lease": lease}
            object.__setattr__(event, "_acknowledge", partial(self._post, "acknowledge", held))
            renewal = asyncio.create_task(self._renew_lease(held, reply.lease_s))
            self._renewals[renewal] = held
            try:
                yield event
            except BaseException:
                self._start_release(renewal)
                raise
            renewal.cancel()
            self._renewals.pop(renewal, None)
            handled_id = event.id

    async def _post(self, action: str, body: dict[str, Any], timeout_s: float = REQUEST_TIMEOUT_S) -> bytes:
        if self._is_closed and action != "release":
            raise ReachError("The client is closed.")
        return await self._hub.request("POST", f"/v1/events/{action}", body, timeout_s=timeout_s)

    async def _fetch_event(self, lease: str, handled_id: str | None, wait_s: float) -> EventReply:
        """Acknowledge `handled_id`, and wait up to `wait_s` for an event. An outage that lasts as long raises."""
        from reach.runtime.retry import retry_until_deadline

        deadline = time.monotonic() + wait_s

        async def request_event() -> EventReply:
            request_wait_s = min(max(deadline - time.monotonic(), 0), MAX_EVENT_WAIT_S)
            body = {"lease": lease, "acknowledge": handled_id, "wait": request_wait_s}
            return json_codec.decode_model(
                EventReply, await self._post("next", body, request_wait_s + REQUEST_TIMEOUT_S)
            )

        while True:
            reply = await retry_until_deadline(request_event, Unavailable, deadline=deadline, max_retry_s=math.inf)
            if reply.event or time.monotonic() >= deadline:
                return reply
            handled_id = None

    async def _renew_lease(self, held: dict[str, str], lease_s: float) -> None:
        while True:
            await asyncio.sleep(lease_s / 4)
            with suppress(ReachError):  # The loop's next request reports a lasting error.
                await self._post("renew", held, lease_s / 2)

    def _start_release(self, renewal: asyncio.Task[None]) -> None:
        # A task, because an abandoned generator is finalized at a time that `close` cannot await.
        async def release_event(held: dict[str, str]) -> None:
            with suppress(ReachError):  # Its lease expires instead.
                await self._post("release", held, RELEASE_TIMEOUT_S)

        renewal.cancel()
        if held := self._renewals.pop(renewal, None):
            release = asyncio.create_task(release_event(held))
            self._releases.add(release)
            release.add_done_callback(self._releases.discard)
