"""Prometheus gauges of the backlog in PostgreSQL. Every coordinator exports the same values: aggregate with `max`."""

import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

from prometheus_client import REGISTRY
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from redis.asyncio import Redis
from redis.exceptions import RedisError

from reach.domain.budgets.budget import Budget
from reach.domain.catalog.active_releases import get_active_releases
from reach.domain.catalog.items import Release
from reach.runtime.tasks import BackgroundTasks, close_quietly, run_periodically
from reach.settings import Settings
from reach.storage.database import Database
from reach.storage.ledger.budget_counters import fetch_counters
from reach.storage.ledger.transaction import STILL_OPEN
from reach.storage.redis_client import build_redis_client

REFRESH_INTERVAL_S = 5.0
STATUSES = ("awaiting_approval", "queued", "dispatched", "running", "unknown", "needs_attention")
COUNT_OPEN_ENTRIES = """
    select status, count(*), extract(epoch from now())::float8 - min(created_at) as age_s
    from ledger where closed_at = %s group by status
"""
SELECT_RELEASES = "select item from catalog where key like 'release/%' and item is not null"
SELECT_BUDGETS = "select item from catalog where key like 'budget/%' and item is not null"
COUNT_REPLICAS = """
    select service || '@' || version as release, count(*) from workers
    where seen_at > now() - %s * interval '1 s' group by 1
"""
COUNT_UNSENT = (
    "select (select count(*) from outbox) as outbox, (select count(*) from webhooks where tries > 1) as webhooks"
)
COUNT_HELD_EVENTS = """
    select name, sum(count)::int8 as count from (
        select substring(cause from ':(.*)') as name, count(*) from firings
        where state = 'held' and reason <> 'paused' group by cause
        union all
        select substring(key from '/(.*)'), 0 from catalog where starts_with(key, 'trigger/') and item is not null
    ) as counts group by name
"""


def _build_gauge(name: str, description: str, label: str, values: dict[str, float]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(name, description, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


class BacklogCollector(Collector):
    """Keeps the last values while PostgreSQL is down, so that missing data does not resolve an alert."""

    def __init__(self, settings: Settings, database: Database, redis: Redis) -> None:
        self._worker_timeout_s = settings.runtime.worker_timeout
        self._database = database
        self._redis = redis
        self._families: list[GaugeMetricFamily] = []
        self._store_availability: dict[str, float] = {}

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield _build_gauge("reach_store_up", "Whether a store answers.", "store", self._store_availability)
        yield from self._families

    async def refresh_metrics(self) -> None:
        try:
            self._store_availability["redis"] = bool(await self._redis.ping())
        except RedisError:
            self._store_availability["redis"] = 0
        try:
            self._families = [
                *await self._read_ledger_metrics(),
                *await self._read_connector_metrics(),
                await self._read_budget_metric(),
            ]
        except Exception:
            self._store_availability["postgres"] = 0
            raise
        self._store_availability["postgres"] = 1

    async def _read_ledger_metrics(self) -> list[GaugeMetricFamily]:
        rows = await self._database.fetch_rows(COUNT_OPEN_ENTRIES, [STILL_OPEN])
        rows_by_status = {row["status"]: row for row in rows}
        counts, ages = (
            {status: rows_by_status[status][column] if status in rows_by_status else 0 for status in STATUSES}
            for column in ("count", "age_s")
        )
        [unsent] = await self._database.fetch_rows(COUNT_UNSENT)
        held = {row["name"]: row["count"] for row in await self._database.fetch_rows(COUNT_HELD_EVENTS)}
        return [
            _build_gauge("reach_held_events", "Events that are held as a possible loop.", "trigger", held),
            _build_gauge("reach_ledger_open", "Calls, jobs and plans that are not closed.", "status", counts),
            _build_gauge("reach_ledger_oldest_seconds", "The age of the oldest of them.", "status", ages),
            _build_gauge("reach_unsent", "Batches waiting for Kafka, and webhooks that have failed.", "queue", unsent),
        ]

    async def _read_budget_metric(self) -> GaugeMetricFamily:
        budgets = [Budget.model_validate_json(row["item"]) for row in await self._database.fetch_rows(SELECT_BUDGETS)]
        use = {row["counter_id"]: row["used"] for row in await fetch_counters(self._database, budgets, time.time(), 1)}
        ratios = {
            budget.name: float(use.get(budget.counter_id, 0) / budget.limit) for budget in budgets if budget.limit
        }
        return _build_gauge(
            "reach_budget_used_ratio", "The used share of a budget's fullest counter.", "budget", ratios
        )

    async def _read_connector_metrics(self) -> list[GaugeMetricFamily]:
        stored = (Release.model_validate_json(row["item"]) for row in await self._database.fetch_rows(SELECT_RELEASES))
        releases = {release.name: release for release in stored}
        names = get_active_releases({name: release.get_traffic_percent() for name, release in releases.items()})
        rows = await self._database.fetch_rows(COUNT_REPLICAS, [self._worker_timeout_s])
        replica_counts = {row["release"]: row["count"] for row in rows}
        replicas = {name: replica_counts.get(name, 0) for name in names}
        degraded = {name: float(releases[name].degraded) for name in names}
        return [
            _build_gauge(
                "reach_connector_replicas", "Live workers of a release that receives calls.", "release", replicas
            ),
            _build_gauge("reach_connector_degraded", "Whether all its workers fail a probe.", "release", degraded),
        ]


@asynccontextmanager
async def export_backlog_metrics(settings: Settings) -> AsyncIterator[None]:
    redis = build_redis_client(settings.get_required("redis"))
    async with Database(settings.get_required("postgres"), pool_size=1) as database:
        collector, tasks = BacklogCollector(settings, database, redis), BackgroundTasks()
        REGISTRY.register(collector)
        tasks.spawn(run_periodically(REFRESH_INTERVAL_S, "refresh the backlog metrics", collector.refresh_metrics))
        try:
            yield
        finally:
            await tasks.cancel()
            REGISTRY.unregister(collector)
            await close_quietly(redis.aclose())
