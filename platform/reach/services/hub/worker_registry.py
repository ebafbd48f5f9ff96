"""The registry of connector workers: heartbeats, and the share of its service's limits that each worker gets."""

import asyncio
import time
from typing import Any

from pydantic_core import from_json, to_json

from reach.domain.catalog.items import Release
from reach.domain.catalog.state import Catalog
from reach.kafka.admin import list_group_members
from reach.protocol.errors import Unavailable
from reach.protocol.worker import CapacityShare, Heartbeat
from reach.services.hub import shares
from reach.services.hub.release_health import ReleaseHealthMonitor
from reach.settings import Settings
from reach.storage.database import Database
from reach.storage.ledger.hub_liveness import get_hub_uptime_s

# After a hub outage, no share grows for this long, so that running workers can report the slots they hold.
RECOVERY_GRACE_S = 2.0
# Shorter than the 3 s for which a worker waits for its heartbeat, so a stalled broker does not fail heartbeats.
GROUP_LOOKUP_TIMEOUT_S = 2.0

LOCK_SERVICE = "select pg_advisory_xact_lock(3, hashtext(%s))"
LIST_TIMED_OUT_WORKERS = "select id from workers where seen_at < now() - %s * interval '1 s' and service = %s"
DELETE_TIMED_OUT_WORKERS = (
    f"delete from workers where service = %s and id = any(%s) and id in ({LIST_TIMED_OUT_WORKERS}) returning version"
)
LIST_SERVICE_WORKERS = (
    "select id, version, held, faults, calls, errors from workers where service = %s order by joined_at, id"
)
UPSERT_WORKER = """
    insert into workers (service, id, version, held, faults, calls, errors) values (%s, %s, %s, %s, %s, %s, %s)
    on conflict (service, id) do update set
        held = excluded.held, faults = excluded.faults, calls = excluded.calls, errors = excluded.errors,
        seen_at = now()
"""
LIST_LIVE_WORKERS = """
    select service, version, id, held as slots, faults, calls, errors,
        extract(epoch from now() - seen_at)::float8 as silent_s
    from workers where seen_at > now() - %s * interval '1 s' order by service, version, joined_at
"""


class WorkerRegistry:
    def __init__(
        self, settings: Settings, catalog: Catalog, database: Database, health_monitor: ReleaseHealthMonitor
    ) -> None:
        self._settings = settings
        self._catalog = catalog
        self._database = database
        self._health_monitor = health_monitor
        self._timeout_s = settings.runtime.worker_timeout

    async def list_live_workers(self) -> list[dict[str, Any]]:
        """Return the workers whose last heartbeat is within `runtime.worker_timeout`."""
        rows = await self._database.fetch_rows(LIST_LIVE_WORKERS, [self._timeout_s])
        return [{**row, "faults": from_json(row["faults"])} for row in rows]

    async def record_heartbeat(self, release: Release, heartbeat: Heartbeat) -> CapacityShare:
        """Store `heartbeat` from a worker of `release`, and return the worker's share. Safe to repeat."""
        service = release.service
        sender = shares.WorkerLoad(
            heartbeat.worker,
            heartbeat.version,
            heartbeat.held_slots,
            bool(heartbeat.faults),
            heartbeat.calls,
            heartbeat.errors,
        )
        dead_worker_ids, lost_versions = await self._find_dead_workers(service), set()
        async with self._database.transaction() as connection:
            await connection.execute(LOCK_SERVICE, [service])
            uptime_s = await get_hub_uptime_s(connection)
            if dead_worker_ids and uptime_s > self._timeout_s:
                deleted = await connection.execute(
                    DELETE_TIMED_OUT_WORKERS, [service, dead_worker_ids, self._timeout_s, service]
                )
                lost_versions = {version for (version,) in await deleted.fetchall()}
            rows = await (await connection.execute(LIST_SERVICE_WORKERS, [service])).fetchall()
            stored_workers = {row[0]: shares.WorkerLoad._make([*row[:3], row[3] != "{}", *row[4:]]) for row in rows}
            workers = list((stored_workers | {sender.id: sender}).values())
            if heartbeat.is_stopping:
                await connection.execute("delete from workers where service = %s and id = %s", [service, sender.id])
                return CapacityShare(slots=0, job_slots=0)
            releases, may_grow = self._catalog.get_releases(service), uptime_s > RECOVERY_GRACE_S
            share = shares.compute_share(
                sender, workers, releases, self._settings.runtime, time.time(), may_grow=may_grow
            )
            faults = to_json(heartbeat.faults).decode()
            held = max(share.slots, heartbeat.held_slots)
            await connection.execute(
                UPSERT_WORKER, [service, sender.id, sender.version, held, faults, sender.calls, sender.errors]
            )
        if sender.degraded != (sender.id in stored_workers and stored_workers[sender.id].degraded):
            kind = "replica.degraded" if sender.degraded else "replica.recovered"
            await self._health_monitor.send_alert(kind, release, {"worker": sender.id, "faults": heartbeat.faults})
        await self._health_monitor.update_release(release, workers)
        for version in lost_versions - {worker.version for worker in workers}:
            await self._health_monitor.roll_back_canary(f"{service}@{version}", "Rolled back: its last worker died.")
        return share

    async def _find_dead_workers(self, service: str) -> list[str]:
        """Return the ids of the workers that timed out and also left the consumer group of `service`.

        A worker that has lost only its connection to the hub still uses its share.
        """
        timed_out_ids = {
            row["id"] for row in await self._database.fetch_rows(LIST_TIMED_OUT_WORKERS, [self._timeout_s, service])
        }
        if not timed_out_ids:
            return []
        settings = self._settings
        try:
            async with asyncio.timeout(GROUP_LOOKUP_TIMEOUT_S):
                members = await list_group_members(settings, settings.topics.get_connector_group_id(service, ""))
        except Unavailable, TimeoutError:
            return []
        return list(timed_out_ids - set(members))
