"""Schedules and events against PostgreSQL, with a clock that the test sets."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from reach.domain.automation.triggers import Trigger, build_event
from reach.kafka.publisher import Publisher
from reach.operations.recovery.events import restore_events
from reach.protocol.events import EventLease
from reach.protocol.intent import compute_digest
from reach.storage.automation import firings, schedules, subscriptions
from reach.storage.automation.events import admit_events, sign_event_record
from reach.storage.automation.schedules import Scheduler
from reach.storage.automation.subscriptions import EventQueue
from reach.storage.migrations.migrate import ensure_topics
from support.database_fixtures import database, settings

__all__ = ["database", "settings"]
START = 1_800_000_000  # The start of a minute.
TRIGGER = Trigger(name="t", agent="a", source={"topic": "x"}, event_id="event.id")
STORE_ITEMS = """
    insert into catalog select key, (select coalesce(max(revision), 0) + 1 from catalog), item
    from unnest(%s::text[], %s::text[]) as items (key, item)
    on conflict (key) do update set revision = excluded.revision, item = excluded.item
"""


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=START + 1)
    for module in (firings, schedules, subscriptions):
        monkeypatch.setattr(module, "time", SimpleNamespace(time=lambda: clock.now))
    return clock


async def store_schedules(database, *names, **fields):
    items = [json.dumps({"name": name, "cron": "* * * * *", "agent": "a", "tool": "t.x", **fields}) for name in names]
    await database.execute(STORE_ITEMS, [[f"schedule/{name}" for name in names], items])


async def run_schedulers(database, count=1):
    """Run `count` newly started schedulers at once, until none has work."""

    async def run_until_idle(scheduler):
        while await scheduler.run_pass() == 0:
            pass

    await asyncio.gather(*(run_until_idle(Scheduler(database, lambda _: False)) for _ in range(count)))


async def list_ticks(database):
    rows = await database.fetch_rows("select at, reason from firings order by sequence")
    return [((row["at"] - START) / 60, row["reason"]) for row in rows]


def create_event(event_id, **data):
    return build_event(TRIGGER, json.dumps({"id": event_id, **data}).encode(), "", {}, START, is_read=False)


async def test_concurrent_schedulers_decide_each_tick_once(database, clock, monkeypatch):
    monkeypatch.setattr(schedules, "BATCH_SIZE", 7)
    await store_schedules(database, *(f"s{index}" for index in range(20)), missed="all", overlap="allow")
    await run_schedulers(database, 3)
    assert await list_ticks(database) == []
    clock.now += 180
    await run_schedulers(database, 3)
    assert sorted(await list_ticks(database)) == sorted([(1, None), (2, None), (3, None)] * 20)


async def test_overlap_pause_and_removal(database, clock):
    async def advance_minutes(count):
        await run_schedulers(database)
        clock.now += 60 * count
        await run_schedulers(database)

    await store_schedules(database, "s", ttl_s=120)
    await advance_minutes(1)
    await advance_minutes(1)  # The first intent is not yet in Kafka.
    await database.execute("update firings set state = 'sent', sent_at = %s where state = 'pending'", [clock.now])
    await advance_minutes(1)  # It can still start.
    await advance_minutes(3)
    expected = [(1, None), (2, "overlap"), (3, "overlap"), (4, "missed"), (6, None)]
    assert await list_ticks(database) == expected
    await database.execute(STORE_ITEMS, [["paused/schedule/s"], ['{"by": "x"}']])
    await advance_minutes(5)
    await database.execute(STORE_ITEMS, [["paused/schedule/s"], [None]])
    await advance_minutes(1)
    await database.execute(STORE_ITEMS, [["schedule/s"], [None]])
    await advance_minutes(1)
    assert await list_ticks(database) == [*expected, (12, "overlap")]


async def test_an_intent_that_is_published_again_has_its_digest_after_an_edit(database, settings, clock):
    digests = []

    async def publish_and_crash(messages):
        digests.extend((message.key, compute_digest(json.loads(message.value))) for message in messages)
        raise ConnectionError

    await store_schedules(database, "s", params={"n": 1})
    await run_schedulers(database)
    clock.now += 60
    for edit in ({"n": 2}, {"n": 3}):
        await run_schedulers(database)
        with pytest.raises(ConnectionError):
            publisher = SimpleNamespace(publish_messages=publish_and_crash)
            await firings.publish_pending_intents(database, settings.build_signer(), publisher)
        await store_schedules(database, "s", params=edit)
        clock.now += firings.REPUBLISH_AFTER_S
    assert len(digests) == 2 and digests[0] == digests[1]


async def test_an_event_is_leased_to_one_process_until_it_is_acknowledged(database, clock):
    await admit_events(database, [create_event("1", n=1), create_event("1", n=2), create_event("2")])
    assert await admit_events(database, [create_event("1", n=3)]) == []
    queue = EventQueue(database, 10)

    async def claim_event(lease, agent="a"):
        event = await queue.claim_event(agent, lease * 32)
        return event and (event.data, event.attempt)

    first = {"id": "1", "n": 1}
    assert await claim_event("a", "other") is None
    assert [await claim_event(lease) for lease in "aabc"] == [(first, 1), (first, 1), ({"id": "2"}, 1), None]
    clock.now += 9
    assert await queue.update_lease("a", EventLease(id="trigger:t:2", lease="b" * 32), release=False)
    await queue.acknowledge_event("other", "trigger:t:1")
    clock.now += 9
    assert [await claim_event(lease) for lease in "cd"] == [(first, 2), None]
    assert not await queue.update_lease("a", EventLease(id="trigger:t:1", lease="a" * 32), release=True)
    await queue.acknowledge_event("a", "trigger:t:2")
    for lease, expected in (("cd", (first, 3)), ("de", None)):  # After its third delivery, it has a backoff.
        assert await queue.update_lease("a", EventLease(id="trigger:t:1", lease=lease[0] * 32), release=True)
        assert await claim_event(lease[1]) == expected
    clock.now += 8
    assert [await claim_event(lease) for lease in "ef"] == [(first, 4), None]


async def test_recovery_restores_the_events_since_the_backup(database, settings):
    await ensure_topics(settings, [settings.topics.events])
    messages = [sign_event_record(settings.build_signer(), create_event(event_id)) for event_id in "123"]
    publisher = Publisher(settings)
    await publisher.publish_messages([*messages[:2], messages[2]._replace(headers=[])])
    await publisher.close()
    await admit_events(database, [create_event("1")])
    await EventQueue(database, 10).acknowledge_event("a", "trigger:t:1")
    await restore_events(settings, database)
    await firings.purge_firings(database, 3600)
    rows = await database.fetch_rows("select id, state from firings order by sequence")
    assert [tuple(row.values()) for row in rows] == [("trigger:t:1", "acknowledged"), ("trigger:t:2", "waiting")]
    await firings.purge_firings(database, -1)
    assert await list_ticks(database) == []
