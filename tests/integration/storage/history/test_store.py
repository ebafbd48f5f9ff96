"""The history store gives the same summaries and statistics for any order of events."""

import asyncio
import random
import time

import pytest

from reach.domain.catalog.state import Catalog
from reach.domain.history.events import parse_stored_event
from reach.domain.history.filters import Filters
from reach.protocol.call import Command, DeadLetter, Invocation
from reach.protocol.errors import NotFound
from reach.protocol.result import (
    JobProgress,
    Outcome,
    build_expired_outcome,
    build_failed_outcome,
    build_rejected_outcome,
)
from reach.protocol.structs import encode
from reach.storage.history import store
from reach.storage.history.listing import list_calls
from reach.storage.history.lookup import find_recorded_result
from reach.storage.history.retention import purge_history
from reach.storage.history.statistics import compute_statistics
from reach.storage.history.store import store_events
from reach.storage.history.trace import find_traces
from support.history_events import OK, build_answered_events, build_call, build_events, build_target

DAY_S = 86_400


def build_edge_case_events(now):
    """Return the expected status of each call by id, and the events of all the calls."""
    twice, settled, reopened, reused, job, lookup = (
        build_call(name, at=now, session="chat") for name in ("twice", "settled", "reopened", "reused", "job", "asking")
    )
    second_attempt = build_call("reopened", at=now + 1, attempt=2, session="chat")
    conflicting = build_call("reused", at=now - 0.001, digest="e" * 32, session="chat")
    lookup.other_fields = {"get": "twice"}
    write = build_target(effect="write")
    lost = build_failed_outcome("unknown", "worker_lost", "Lost.")
    reports = [job.build_result(Outcome(status="running", progress=JobProgress(done=done))) for done in range(5)]
    histories = [
        [
            Invocation(call=twice, target=build_target()),
            twice.build_result(OK),
            twice.build_result(build_failed_outcome("failed", "x", "Late.")),
        ],
        [Invocation(call=settled, target=write), settled.build_result(lost), settled.build_result(OK, revision=1)],
        [
            Invocation(call=reopened, target=write),
            reopened.build_result(build_expired_outcome()),
            Invocation(call=second_attempt, target=write),
            second_attempt.build_result(OK),
            reopened.build_result(build_expired_outcome()),
        ],
        [
            Invocation(call=conflicting, target=write),
            Invocation(call=reused, target=write),
            conflicting.build_result(build_rejected_outcome("invalid", "id_reused", "Use a new id.")),
            reused.build_result(OK),
        ],
        [Command(kind="admit", call=job, target=write), job.build_result(Outcome(status="queued")), *reports],
        [Command(kind="get", call=lookup), lookup.build_result(OK, about="twice")],
    ]
    expected = {"twice": "ok", "settled": "ok", "reopened": "ok", "reused": "ok", "job": "running"}
    return expected, [event for history in histories for event in build_events(*history)]


async def test_order_duplicates_and_concurrent_writers_change_nothing(database, monkeypatch):
    monkeypatch.setattr(store, "MAX_CALLS_PER_TRANSACTION", 3)
    now = round(time.time() - 60, 3)
    expected, events = build_edge_case_events(now)
    observations = []
    for seed in range(6):
        await database.execute("truncate events, calls, call_statistics")
        shuffled = random.Random(seed).sample(events * 2, len(events) * 2)
        batches = [shuffled[start : start + seed + 1] for start in range(0, len(shuffled), seed + 1)]
        stored = await asyncio.gather(*(store_events(database, batch) for batch in (batches if seed else [events])))
        assert sum(stored) == len(events)
        traces = await find_traces(database, Catalog(), "chat")
        observations.append(
            (await list_calls(database, Filters()), traces, await compute_statistics(database, now - 60))
        )
    assert all(item == observations[0] for item in observations)
    calls, traces, totals = observations[0]
    assert {call["id"]: call["status"] for call in calls} == expected
    assert [totals["total"][name] for name in ("calls", "ended", "successes")] == [5, 4, 4]
    by_id = {trace["id"]: trace for trace in traces}
    assert [(item["attempt"], item["status"]) for item in by_id["reopened"]["attempts"]] == [(1, "timeout"), (2, "ok")]
    assert (await find_recorded_result(database, by_id["job"]["reach_id"])).progress.done == 4
    assert await database.fetch_rows("select id from calls where overdue_at is not null") == []


async def test_concurrent_writers_store_each_event_once_and_never_deadlock(database):
    """A deadlock would raise Unavailable. Each writer has its own order of calls, tools and days."""
    now = round(time.time(), 3)
    calls = [build_call(str(index), at=now - index % 3 * DAY_S, tool=f"tool{index % 7}") for index in range(300)]
    letter = DeadLetter(reason="malformed", message="", source="group", topic="topic", partition=0, offset=0)
    events = [event for call in calls for event in build_answered_events(call)]
    events.append(parse_stored_event("dl-1", now, "dead_letter", 0, 0, False, encode(letter)))
    batches = [events[::2], events[1::2], events, events, events[:300], events[300:]]
    shuffled = [random.Random(seed).sample(batch, len(batch)) for seed, batch in enumerate(batches)]
    assert sum(await asyncio.gather(*(store_events(database, batch) for batch in shuffled))) == len(events)
    assert await database.fetch_rows("select count(*) from events") == [{"count": len(events)}]
    assert await database.fetch_rows("select status, overdue_at, count(*) from calls group by 1, 2") == [
        {"status": "ok", "overdue_at": None, "count": 300}
    ]
    totals = (await compute_statistics(database, now - 3 * DAY_S))["total"]
    assert [totals[name] for name in ("calls", "ended", "successes")] == [300] * 3


async def test_a_stalled_writer_delays_neither_other_calls_nor_the_purge(database, monkeypatch):
    await store_events(database, build_answered_events(build_call("first")))
    stalled_call, is_stalled, is_released = build_call("stalled"), asyncio.Event(), asyncio.Event()
    copy_events = store._copy_events

    async def copy_and_stall(connection, events):
        await copy_events(connection, events)
        if events[0].reach_id == stalled_call.reach_id:
            is_stalled.set()
            await is_released.wait()

    monkeypatch.setattr(store, "_copy_events", copy_and_stall)
    async with asyncio.timeout(10), asyncio.TaskGroup() as tasks:
        tasks.create_task(store_events(database, build_answered_events(stalled_call)))
        await is_stalled.wait()
        await store_events(database, build_answered_events(build_call("other", at=stalled_call.received_at)))
        await purge_history(database, 0)
        assert {call["id"] for call in await list_calls(database, Filters())} == {"first", "other"}
        is_released.set()
    assert (await compute_statistics(database, time.time() - 600))["total"]["calls"] == 3


async def test_a_read_that_is_sent_again_needs_an_answer_of_its_own(database):
    first = build_call("a")
    await store_events(database, build_answered_events(first))
    second = build_call("a", at=first.received_at + 5)
    await store_events(database, build_events(Invocation(call=second, target=build_target())))
    assert await database.fetch_rows("select status, overdue_at from calls") == [
        {"status": "ok", "overdue_at": second.deadline + 0.5}
    ]


async def test_restored_events_never_open_a_call(database):
    events = build_events(Invocation(call=build_call("a"), target=build_target()))
    await store_events(database, events, live=False)
    assert await database.fetch_rows("select id from calls where overdue_at is not null") == []
    await store_events(database, events)
    assert await database.fetch_rows("select id from calls where overdue_at is not null") == [{"id": "a"}]


async def test_statistics_agree_with_the_calls_over_any_period(database):
    now, generator = time.time(), random.Random(1)
    calls = []
    for number in range(600):
        at, tool, agent = now - 10 ** generator.uniform(0, 6.3), generator.choice("abc"), generator.choice("xy")
        outcome = generator.choice([OK, OK, build_expired_outcome()])
        calls.append((build_call(str(number), at=at, tool=tool, agent=agent), outcome))
    await store_events(database, [event for call, outcome in calls for event in build_answered_events(call, outcome)])
    for period_s, step_s in ((3600, 60), (3 * DAY_S, 3600), (30 * DAY_S, DAY_S)):
        for filters in ({}, {"agent": "x"}, {"tool": "b"}):
            totals = await compute_statistics(database, now - period_s, **filters)
            matching = [
                (call, outcome)
                for call, outcome in calls
                if call.received_at >= (now - period_s) // step_s * step_s
                and all(getattr(call, name) == value for name, value in filters.items())
            ]
            assert totals["step_s"] == step_s
            assert totals["total"]["calls"] == sum(point["calls"] for point in totals["timeline"]) == len(matching)
            assert totals["total"]["successes"] == sum(outcome is OK for _, outcome in matching)
            assert 3 <= totals["total"]["p50_ms"] <= 5
            for name in ("tool", "agent"):
                values = [getattr(call, name) for call, _ in matching]
                assert {row[name]: row["calls"] for row in totals[f"{name}s"]} == {
                    value: values.count(value) for value in values
                }


async def test_pagination_omits_no_call(database):
    now = time.time()
    await store_events(
        database,
        [event for index in range(25) for event in build_answered_events(build_call(str(index), at=now - index // 10))],
    )
    listed = []
    while page := await list_calls(database, Filters(agent="clerk"), 7, listed[-1]["reach_id"] if listed else None):
        listed += page
    assert sorted(int(call["id"]) for call in listed) == list(range(25))
    assert len(await list_calls(database, Filters(since=now - 1.5, until=now - 0.5))) == 10


async def test_retention_drops_old_days_and_keeps_the_rest(database):
    now = time.time()
    old, new = build_call("old", at=now - 40 * DAY_S), build_call("new", at=now - 20 * DAY_S)
    await store_events(database, build_answered_events(old) + build_answered_events(new))
    await purge_history(database, now - 30 * DAY_S)
    assert await database.fetch_rows("select distinct reach_id from events") == [{"reach_id": new.reach_id}]
    assert (await compute_statistics(database, 0))["total"]["calls"] == 1
    assert (await find_traces(database, Catalog(), "new"))[0]["status"] == "ok"
    with pytest.raises(NotFound):
        await find_traces(database, Catalog(), "old")
