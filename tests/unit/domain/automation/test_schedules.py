import json
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from reach.domain.automation.cron import find_last_tick, find_next_tick
from reach.domain.automation.schedules import Schedule, decide_tick, is_run_open, reschedule_tick

NEW_YORK = "America/New_York"
HOUR_S = 3600


def parse_time(text):
    return int(datetime.fromisoformat(text).timestamp())


NOON = parse_time("2027-01-08T12:00:00Z")


def build_schedule(**fields):
    return Schedule.model_validate({"name": "s", "cron": "0 * * * *", "agent": "a", "tool": "t.x", **fields})


@pytest.mark.parametrize(
    ("cron", "start", "expected"),
    [
        # 02:30 does not exist on 14 March.
        ("30 2 * * *", "2027-03-13T12:00-05:00", ["14 03:00:00-0400", "15 02:30:00-0400"]),
        ("0,30 2,3 * * *", "2027-03-13T12:00-05:00", ["14 03:00:00-0400", "14 03:30:00-0400", "15 02:00:00-0400"]),
        ("10 30 2 * * *", "2027-03-13T12:00-05:00", ["14 03:00:10-0400", "15 02:30:10-0400"]),
        ("0 * * * *", "2027-03-14T00:30-05:00", ["14 01:00:00-0500", "14 03:00:00-0400"]),
        # 01:30 occurs twice on 7 November.
        ("30 1 * * *", "2027-11-06T12:00-04:00", ["07 01:30:00-0400", "08 01:30:00-0500"]),
        ("10 30 1 * * *", "2027-11-06T12:00-04:00", ["07 01:30:10-0400", "08 01:30:10-0500"]),
        ("30 1 * * *", "2027-11-07T01:10-05:00", ["08 01:30:00-0500"]),
        ("@hourly", "2027-11-07T00:30-04:00", ["07 01:00:00-0400", "07 01:00:00-0500", "07 02:00:00-0500"]),
        ("*/20 * * * * *", "2027-11-07T01:59:30-04:00", ["07 01:59:40-0400", "07 01:00:00-0500", "07 01:00:20-0500"]),
    ],
)
def test_ticks_across_a_daylight_saving_change(cron, start, expected):
    tick, ticks = parse_time(start), []
    for _ in expected:
        tick = find_next_tick(cron, NEW_YORK, tick)
        ticks.append(f"{datetime.fromtimestamp(tick, ZoneInfo(NEW_YORK)):%d %H:%M:%S%z}")
    assert ticks == expected


@pytest.mark.parametrize("zone", [NEW_YORK, "Europe/Berlin", "America/Santiago", "Australia/Lord_Howe"])
@pytest.mark.parametrize("cron", ["0 0 * * *", "15 2 * * *", "45 1 * * *", "30 23 * * *"])
def test_a_daily_schedule_has_one_tick_on_each_day_of_a_year(cron, zone):
    tick, dates = int(datetime(2026, 12, 31, 23, 59, tzinfo=ZoneInfo(zone)).timestamp()), []
    for _ in range(365):
        tick = find_next_tick(cron, zone, tick)
        dates.append(datetime.fromtimestamp(tick, ZoneInfo(zone)).timetuple().tm_yday)
    assert dates == list(range(1, 366))


@settings(max_examples=40)
@given(
    st.sampled_from(["30 1 * * *", "*/7 * * * *", "0,30 1-3 * * *", "5,50 */30 * * * *"]),
    st.sampled_from([parse_time("2027-11-07T03:00Z"), parse_time("2027-03-14T04:00Z")]),
    st.integers(0, 6 * HOUR_S),
)
def test_the_search_for_the_last_tick_agrees_with_iteration(cron, start, outage_s):
    first_tick = expected = find_next_tick(cron, NEW_YORK, start)
    while (tick := find_next_tick(cron, NEW_YORK, expected)) <= first_tick + outage_s:
        expected = tick
    assert find_last_tick(cron, NEW_YORK, first_tick, first_tick + outage_s) == expected


@pytest.mark.parametrize(
    ("fields", "delay_s", "has_open_run", "expected_firings", "next_hour"),
    [
        ({}, 0.2, False, [(0, None)], 1),
        ({}, 3.5 * HOUR_S, False, [(0, "missed"), (3, None)], 4),
        ({"max_delay": "10m"}, 3.5 * HOUR_S, False, [(0, "missed")], 4),
        ({"missed": "skip"}, 59, False, [(0, None)], 1),
        ({"missed": "skip"}, 62, False, [(0, "missed")], 1),
        ({"missed": "all", "overlap": "allow"}, 3.5 * HOUR_S, True, [(0, None)], 1),
        ({"missed": "all", "overlap": "wait", "max_delay": "2h"}, 3.5 * HOUR_S, False, [(0, "missed"), (2, None)], 3),
        ({"missed": "all", "overlap": "wait", "max_delay": "1m"}, 0.5 * HOUR_S, False, [(0, "missed")], 1),
        ({}, 0, True, [(0, "overlap")], 1),
        ({"overlap": "wait"}, 0, True, [], 0),
    ],
)
def test_policies_for_missed_ticks_and_overlap(fields, delay_s, has_open_run, expected_firings, next_hour):
    now = NOON + delay_s
    decision = decide_tick(build_schedule(**fields), NOON, now, has_open_run=has_open_run, is_read=False)
    assert [((firing.at - NOON) / HOUR_S, firing.reason) for firing in decision.firings] == expected_firings
    assert all(
        (firing.state == "pending") == bool(firing.content) != bool(firing.reason) for firing in decision.firings
    )
    assert decision.next_tick == NOON + next_hour * HOUR_S
    assert decision.check_at == (decision.next_tick if expected_firings else now + 1)


def test_a_new_or_edited_schedule_never_fires_for_the_past():
    schedule, edited = build_schedule(), build_schedule(params={"x": 1})
    assert reschedule_tick(None, schedule, None, NOON + 1) == NOON + HOUR_S
    assert reschedule_tick(schedule, build_schedule(cron="0,30 * * * *"), NOON, NOON + 1) == NOON + 1800
    assert reschedule_tick(schedule, edited, NOON, NOON + 600) == NOON + HOUR_S
    assert reschedule_tick(schedule, edited, NOON, NOON + 1) == NOON  # The edit does not lose a tick that is due.


def test_a_run_is_open_until_its_outcome_or_until_it_can_no_longer_start():
    assert is_run_open("awaiting_approval", NOON, NOON + 99 * HOUR_S)
    assert not is_run_open("unknown", NOON + HOUR_S, NOON)
    assert is_run_open(None, None, NOON) and is_run_open(None, NOON + 1, NOON)
    assert not is_run_open(None, NOON, NOON + 61)


def test_the_intent_has_the_ticks_id_and_local_time():
    params = {"day": "${tick.date}", "at": "${tick.time}", "since": "${tick.timestamp - 3600}"}
    firing = build_schedule(time_zone="Asia/Shanghai", params=params).build_firing(NOON + 6 * HOUR_S, is_read=True)
    call_id = "schedule:s:2027-01-08T18:00:00Z"
    assert json.loads(firing.content) == {
        "id": call_id,
        "session": call_id,
        "agent": "a",
        "tool": "t.x",
        "ttl_s": 3600,
        "background": True,
        "params": {"day": "2027-01-09", "at": "2027-01-09T02:00:00+08:00", "since": NOON + 5 * HOUR_S},
    }


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"cron": "0 25 * * *"}, "bad hour"),
        ({"cron": "daily"}, "wrong number of fields"),
        ({"cron": "0 0 30 2 *"}, "bad day-of-month"),
        ({"cron": "0 0 */31 2 5#5"}, "no date matches"),
        ({"time_zone": "Mars/Olympus"}, "not a time zone"),
        ({"missed": "all"}, "needs `overlap: wait`"),
        ({"params": {"x": "${tick.day}"}}, "which is missing"),
        ({"params": {"x": "${event.id}"}}, "it can use tick"),
        ({"steps": [{"id": "a", "tool": "t.x"}]}, "not both"),
    ],
)
def test_an_invalid_schedule_names_its_error(fields, message):
    with pytest.raises(ValidationError, match=message):
        build_schedule(**fields)
