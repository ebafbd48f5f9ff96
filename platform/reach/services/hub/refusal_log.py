"""Writes refused requests to the audit log, at a bounded rate and off the path of the request.

The first refusal of an actor on an endpoint is written by the next flush. Its repeats are counted, and written as one
record at the end of the window.
"""

import time
from dataclasses import dataclass
from typing import Any

from fastapi import Request

from reach.domain.access.actor import Actor
from reach.protocol.errors import Forbidden, ReachError, Unauthenticated
from reach.services.hub.auth import RevokedKeyError
from reach.storage.audit import ANONYMOUS, trim_anonymous_records, write_audit_record
from reach.storage.database import Database

WINDOW_S = 60.0
# For each actor and window. Further endpoints are counted together, so one actor's flood hides nobody else's attempts.
MAX_ENDPOINTS = 10
OTHER_ENDPOINTS = "other endpoints"
MAX_ANONYMOUS_RECORDS = 10_000
MAX_TEXT_CHARS = 300


@dataclass(slots=True)
class _Refusals:
    actor: Actor | str
    detail: dict[str, Any]  # Of the latest one.
    unwritten_count: int = 0
    has_record: bool = False


class RefusalLog:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._refusals: dict[str, dict[str, _Refusals]] = {}  # By actor label and endpoint.
        self._window_ends_at = time.monotonic() + WINDOW_S

    def record_error(self, request: Request, error: ReachError) -> None:
        """Count `error` if it is a refusal of `request`. Performs no I/O."""
        if not isinstance(error, Unauthenticated | Forbidden):
            return
        actor = error.actor if isinstance(error, RevokedKeyError) else request.scope.get("reach.actor", ANONYMOUS)
        path = request.scope["path"]
        # Anonymous input is never stored: it could be anything, such as a mistyped key.
        method = request.scope.get("method", "GET")  # A WebSocket's handshake has none in its scope.
        endpoint = f"{method} {getattr(request.scope.get('route'), 'path', path)}"
        detail = {"code": error.code, "address": request.client and request.client.host}
        if actor != ANONYMOUS:
            detail |= {"reason": error.message[:MAX_TEXT_CHARS], "path": path[:MAX_TEXT_CHARS]}
        by_endpoint = self._refusals.setdefault(actor if isinstance(actor, str) else actor.label, {})
        if endpoint not in by_endpoint and len(by_endpoint) >= MAX_ENDPOINTS:
            endpoint = OTHER_ENDPOINTS
        refusals = by_endpoint.setdefault(endpoint, _Refusals(actor, detail))
        refusals.detail = detail
        refusals.unwritten_count += 1

    async def flush_records(self, *, ends_window: bool = False) -> None:
        """Write the records that are due. If PostgreSQL is unavailable, they stay due."""
        ends_window = ends_window or time.monotonic() >= self._window_ends_at
        due = [
            (endpoint, refusals, refusals.unwritten_count)
            for by_endpoint in self._refusals.values()
            for endpoint, refusals in by_endpoint.items()
            if refusals.unwritten_count and (ends_window or not refusals.has_record)
        ]
        if due:
            await self._write_records(due)
        for _, refusals, count in due:
            refusals.unwritten_count -= count
            refusals.has_record = True
        if ends_window:
            self._window_ends_at = time.monotonic() + WINDOW_S
            for label, by_endpoint in list(self._refusals.items()):
                self._refusals[label] = {name: item for name, item in by_endpoint.items() if item.unwritten_count}
                if not self._refusals[label]:
                    del self._refusals[label]

    async def _write_records(self, due: list[tuple[str, _Refusals, int]]) -> None:
        async with self._database.transaction() as connection:
            for endpoint, refusals, count in due:
                actor, detail = refusals.actor, refusals.detail | {"count": count}
                services = None if isinstance(actor, str) else actor.get_services()
                await write_audit_record(
                    connection, actor, "request", endpoint, detail, services=services or (), outcome="refused"
                )
            if any(refusals.actor == ANONYMOUS for _, refusals, _ in due):
                await trim_anonymous_records(connection, MAX_ANONYMOUS_RECORDS)


def record_refusal(request: Request, error: ReachError) -> None:
    refusal_log: RefusalLog = request.app.state.hub.refusal_log
    refusal_log.record_error(request, error)
