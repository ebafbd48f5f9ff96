"""The effects of worker health on a release: its `degraded` flag, canary rollback and alerts."""

import time
from contextlib import suppress
from typing import Any

import structlog

from reach.domain.catalog import releases
from reach.domain.catalog.items import Release
from reach.domain.catalog.state import Catalog
from reach.protocol.errors import Conflict
from reach.services.hub.shares import WorkerLoad
from reach.storage.audit import write_audit_record
from reach.storage.catalog.store import CatalogStore
from reach.storage.database import Database
from reach.storage.ledger.transaction import add_webhook

log = structlog.get_logger()
MIN_CANARY_CALLS = 20
CANARY_ERROR_RATE_TOLERANCE = 0.2


def find_rollback_reason(version: str, stable_versions: list[str], workers: list[WorkerLoad]) -> str | None:
    """Return why the canary `version` should be rolled back, or None.

    Compares its error rate over the last minute with that of `stable_versions`.
    """

    def count_calls_and_errors(versions: list[str]) -> tuple[int, int]:
        matches = [worker for worker in workers if worker.version in versions]
        return sum(worker.calls for worker in matches), sum(worker.errors for worker in matches)

    calls, errors = count_calls_and_errors([version])
    stable_calls, stable_errors = count_calls_and_errors(stable_versions)
    stable_rate = stable_errors / max(stable_calls, 1)
    if calls >= MIN_CANARY_CALLS and errors / calls > stable_rate + CANARY_ERROR_RATE_TOLERANCE:
        return (
            f"Rolled back: {errors} of its last {calls} calls failed, against {stable_rate:.0%} on the stable version."
        )
    return None


class ReleaseHealthMonitor:
    def __init__(self, catalog: Catalog, store: CatalogStore, database: Database, *, has_webhook: bool) -> None:
        self._catalog = catalog
        self._store = store
        self._database = database
        self._has_webhook = has_webhook

    async def update_release(self, release: Release, workers: list[WorkerLoad]) -> None:
        """Update the `degraded` flag of `release` from its service's `workers`, and roll back a failing canary."""
        name = release.name
        degraded = all(worker.degraded for worker in workers if worker.version == release.version)
        if degraded != release.degraded:
            await self._store.commit_changes(
                "hub", None, name, lambda catalog: releases.update_release(catalog.releases[name], degraded=degraded)
            )
        if 0 < release.get_traffic_percent() < 100:
            siblings = self._catalog.get_releases(release.service)
            stable_versions = [sibling.version for sibling in siblings if sibling.get_traffic_percent() == 100]
            if stable_versions and (reason := find_rollback_reason(release.version, stable_versions, workers)):
                await self.roll_back_canary(name, reason)

    async def roll_back_canary(self, name: str, reason: str) -> None:
        """Roll back the release `name` and send an alert, if it is a canary. A repeat does nothing."""
        release = self._catalog.releases[name]
        if 0 < release.get_traffic_percent() < 100:
            with suppress(Conflict):  # Another heartbeat already rolled it back, or there is no earlier version.
                await self._store.commit_changes(
                    "hub",
                    "rollback",
                    name,
                    lambda catalog: releases.roll_back_release(catalog, catalog.releases[name], time.time(), reason),
                )
                await self.send_alert("canary.rolled_back", release, {"reason": reason})

    async def send_alert(self, kind: str, release: Release, details: dict[str, Any]) -> None:
        """Write an event of `kind` to the log, the audit log and the webhook, if one is configured."""
        log.warning(kind, release=release.name, **details)
        async with self._database.transaction() as connection:
            await write_audit_record(connection, "hub", kind, release.name, details, services=[release.service])
            if self._has_webhook:
                await add_webhook(connection, {"type": kind, "data": {"release": release.name, **details}})
