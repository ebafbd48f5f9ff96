"""Streams past calls from Kafka or from an export, in constant memory."""

from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from re import fullmatch

from reach.domain.catalog.state import Catalog
from reach.domain.history.aggregate import FAILURE_STATUSES, RequestRecord, aggregate_events
from reach.domain.history.events import HistoryEvent
from reach.domain.history.filters import Filters
from reach.kafka.offset_inspector import OffsetInspector, open_offset_inspector
from reach.kafka.offset_ranges import read_offset_ranges
from reach.operations.replay.export_format import read_lines
from reach.operations.replay.record_sorter import NeedsResults, RecordSorter
from reach.protocol.intent import get_root_id
from reach.settings import Settings
from reach.storage.catalog.follower import CatalogFollower

# Called with the name of the stage, the amount completed and the total.
ProgressCallback = Callable[[str, int, int], None]


async def iter_past_calls(
    settings: Settings,
    file: Path | None,
    filters: Filters,
    report_progress: ProgressCallback,
    needs_results: NeedsResults | None = None,
) -> AsyncGenerator[list[HistoryEvent]]:
    """Yield, oldest first, the events of each matching call and its steps, or of one dead letter.

    They are read from the export `file`, or from Kafka if it is None.
    """
    with ExitStack() as stack:
        if file:
            groups = read_lines(file, report_progress)
        else:
            sorter = stack.enter_context(closing(RecordSorter(settings.build_signer())))
            async with open_offset_inspector(settings) as inspector:
                await _copy_log(settings, inspector, filters, sorter, report_progress)
            groups = _iter_sorted_calls(
                sorter, needs_results if needs_results and not filters.status else lambda _: True, report_progress
            )
        for events in groups:
            if matches_filters(events, filters):
                yield events


def list_failures(file: Path, filters: Filters, *, dead_letters: bool, limit: int) -> list[str]:
    """Return the ids of the last `limit` failed calls, or dead letters, in the export `file`."""
    reach_ids: deque[str] = deque(maxlen=limit)
    for events in read_lines(file, lambda *_: None):
        reach_id = get_root_id(events[0].reach_id)
        if dead_letters:
            if events[0].kind == "dead_letter" and matches_filters(
                events, Filters(since=filters.since, until=filters.until)
            ):
                reach_ids.append(reach_id)
        elif events[0].kind != "dead_letter" and matches_filters(events, filters):
            aggregate = aggregate_events(events).get(reach_id)
            if aggregate and (filters.status or aggregate.build_summary().status in FAILURE_STATUSES):
                reach_ids.append(reach_id)
    return list(reach_ids)


def matches_filters(events: list[HistoryEvent], filters: Filters) -> bool:
    """Return True if the call of `events` matches `filters`. A plan also matches the tool of any of its steps."""
    since, until = filters.period
    exact_matches = filters.exact_matches
    if not exact_matches and filters.since is None and filters.until is None:
        return True
    if events[0].kind == "dead_letter":
        return not exact_matches and since <= events[0].at < until
    reach_id = get_root_id(events[0].reach_id)
    received_times = [
        event.content.call.received_at
        for event in events
        if event.reach_id == reach_id and isinstance(event.content, RequestRecord)
    ]
    if len(received_times) == 1 and not exact_matches:
        return since <= received_times[0] < until
    aggregates = aggregate_events(events)
    aggregate = aggregates.get(reach_id)
    if aggregate is None or aggregate.call is None or not since <= aggregate.call.received_at < until:
        return False
    if filters.tool and all(member.build_summary().tool != filters.tool for member in aggregates.values()):
        return False
    call = aggregate.build_summary()
    return all(getattr(call, name) == value for name, value in exact_matches.items() if name != "tool")


def _iter_sorted_calls(
    sorter: RecordSorter, needs_results: NeedsResults, report_progress: ProgressCallback
) -> Iterator[list[HistoryEvent]]:
    for events in sorter.iter_calls(needs_results):
        report_progress("Replaying", sorter.yielded_count, sorter.record_count)
        yield events


async def _copy_log(
    settings: Settings,
    inspector: OffsetInspector,
    filters: Filters,
    sorter: RecordSorter,
    report_progress: ProgressCallback,
) -> None:
    topics, consumer = settings.topics, inspector.consumer
    names = [name for name in await inspector.admin.list_topics() if fullmatch(topics.recorded_pattern, name)]
    if filters.agent:
        names = [
            name
            for name in names
            if not name.startswith(topics.get_results_topic("")) or topics.carries_results_of(name, filters.agent)
        ]
    # One second earlier, because the clock of a result's broker may be behind that of the intent's.
    offset_ranges = await inspector.fetch_offset_ranges(names, max(filters.since - 1, 0) if filters.since else None)
    total, read_count = sum(map(len, offset_ranges.values())), 0
    if offset_ranges:
        consumer.assign(list(offset_ranges))
        async for raw_records in read_offset_ranges(consumer, offset_ranges):
            sorter.add_records(raw_records)
            read_count += len(raw_records)
            report_progress("Reading Kafka", read_count, total)


async def read_current_catalog(settings: Settings) -> Catalog:
    follower = CatalogFollower(settings, settings.build_signer())
    catalog = await follower.read_once()
    follower.check_readable()  # A missing rule would change decisions, and a missing tool its masking.
    return catalog
