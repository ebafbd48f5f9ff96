"""The lag of each consumer group, computed from its committed offsets."""

import asyncio
import re
import time
from typing import NamedTuple

from reach.domain.catalog.state import Catalog
from reach.kafka.offset_inspector import open_offset_inspector
from reach.protocol.errors import Unavailable
from reach.settings import Settings

MAX_READING_AGE_S = 3.0
PAGE_WAIT_S = 0.15
MEASUREMENT_TIMEOUT_S = 10.0


class LagReading(NamedTuple):
    at: float
    lag_by_group: dict[str, int]
    error: str | None = None


async def measure_lag(settings: Settings, catalog: Catalog) -> dict[str, int]:
    """Return the number of uncommitted records of each consumer group, largest first."""
    topics = settings.topics
    async with open_offset_inspector(settings) as inspector:
        recorded_topics = [
            name for name in await inspector.admin.list_topics() if re.match(topics.recorded_pattern, name)
        ]
        roles = {
            "router": [topics.intents],
            "coordinator": [topics.commands, topics.steps],
            "recorder": recorded_topics,
        }
        groups = {role: (topics.get_group_id(role), names) for role, names in roles.items()}
        for release in list(catalog.releases.values()):
            if release.state in ("published", "retiring"):
                group = topics.get_connector_group_id(release.service, release.version)
                groups[release.name] = (group, [topics.get_invocations_topic(release.service)])
        offset_ranges = await inspector.fetch_offset_ranges([topics.intents, *recorded_topics])
        lag_by_group = {}
        for label, (group, names) in groups.items():
            group_ranges = {
                partition: offsets for partition, offsets in offset_ranges.items() if partition.topic in names
            }
            committed = await inspector.fetch_committed_offsets(group) if group_ranges else {}
            lag_by_group[label] = sum(
                len(range(max(committed.get(partition, 0), offsets.start), offsets.stop))
                for partition, offsets in group_ranges.items()
            )
    return dict(sorted(lag_by_group.items(), key=lambda item: -item[1]))


class LagMonitor:
    """Caches the last lag reading and refreshes it in the background, so that a page never waits long for Kafka."""

    def __init__(self, settings: Settings, catalog: Catalog) -> None:
        self._settings = settings
        self._catalog = catalog
        self._last_reading: LagReading | None = None
        self._refresh_task: asyncio.Task[None] | None = None

    async def get_reading(self) -> LagReading | None:
        is_stale = self._last_reading is None or time.time() - self._last_reading.at > MAX_READING_AGE_S
        if is_stale and (self._refresh_task is None or self._refresh_task.done()):
            self._refresh_task = asyncio.create_task(self._refresh_reading())
            await asyncio.wait([self._refresh_task], timeout=PAGE_WAIT_S)
        return self._last_reading

    async def _refresh_reading(self) -> None:
        try:
            async with asyncio.timeout(MEASUREMENT_TIMEOUT_S):
                lag_by_group = await measure_lag(self._settings, self._catalog)
            self._last_reading = LagReading(time.time(), lag_by_group)
        except Unavailable, TimeoutError:
            self._last_reading = LagReading(time.time(), {}, "Kafka did not answer.")
