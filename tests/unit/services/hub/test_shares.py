"""The division of a service's limits between its workers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reach.services.hub import shares
from reach.services.hub.release_health import find_rollback_reason
from reach.services.hub.shares import WorkerLoad


def parse_workers(text):
    """Parse `text` such as 'a1 b1! c2': each worker's name and version, and ! if it is degraded."""
    return [WorkerLoad(word[0], word[1], 0, "!" in word) for word in text.split()]


@pytest.mark.parametrize(
    ("replicas", "limit", "now", "expected"),
    [
        ("a1", 12, 0, {"a": 12}),
        ("a1 b1 c1", 8, 0, {"a": 3, "b": 3, "c": 2}),
        ("a1 b1 c2", 2, 0, {"a": 1, "c": 1, "b": 0}),
        ("a1 b1!", 12, 0, {"a": 11, "b": 1}),
        ("a1 b1!", 1, 0, {"a": 1}),
        ("a1! b1!", 4, 0, {"a": 2, "b": 2}),
        ("a1! b2", 4, 0, {"a": 2, "b": 2}),
        ("a1 b2", 1, 0, {"a": 1, "b": 0}),
        ("a1 b2", 1, shares.ROTATION_INTERVAL_S, {"a": 0, "b": 1}),
    ],
)
def test_shares_are_even_and_every_version_gets_one_first(replicas, limit, now, expected):
    assert shares.compute_fair_shares(parse_workers(replicas), limit, now) == expected


@pytest.mark.parametrize(
    ("slots", "limit", "rate", "expected"),
    [(12, 12, (20, 1), 20), (4, 12, (10, 1), 3), (6, 12, (1, 60), 1 / 120), (0, 12, (24, 1), 2)],
)
def test_a_rate_is_shared_in_whole_calls_and_is_never_unlimited(slots, limit, rate, expected):
    assert shares.compute_rate_share(slots, limit, *rate) == expected


@pytest.mark.parametrize(
    ("replicas", "limit", "job_slots", "expected"),
    [(1, 12, None, [6]), (1, 1, None, [1]), (4, 4, None, [1, 1, 0, 0]), (3, 12, 1, [1, 0, 0])],
)
def test_job_shares_sum_to_the_job_slots(replicas, limit, job_slots, expected):
    workers = [shares.WorkerLoad(str(number), "1.0.0", 0) for number in range(replicas)]
    assert [shares.compute_job_slots(worker, workers, limit, job_slots, 0) for worker in workers] == expected


@pytest.mark.parametrize(
    ("canary", "stable", "fails"),
    [((19, 19), (100, 0), False), ((20, 5), (100, 0), True), ((20, 4), (0, 0), False), ((50, 30), (100, 50), False)],
)
def test_a_canary_fails_only_on_enough_calls_and_against_the_stable_version(canary, stable, fails):
    replicas = [WorkerLoad("a", "2", 1, False, *canary), WorkerLoad("b", "1", 1, False, *stable)]
    assert bool(find_rollback_reason("2", ["1"], replicas)) == fails


EVENTS = st.tuples(
    st.sampled_from(["heartbeat", "heartbeat", "lost reply", "leave", "toggle degraded"]), st.sampled_from("abcde")
)


@given(st.integers(1, 13), st.lists(EVENTS, max_size=60), st.lists(st.sampled_from("123"), min_size=5, max_size=5))
def test_granted_slots_never_exceed_the_limit_and_converge_to_it(limit, events, versions):
    hub_view, slots_in_use, degraded = {}, {}, set()

    def send_heartbeat(name, now, is_reply_received=True):
        hub_view[name] = worker = WorkerLoad(
            name, versions["abcde".index(name)], slots_in_use.get(name, 0), name in degraded
        )
        slots = shares.grant_slots(worker, list(hub_view.values()), limit, now)
        hub_view[name] = worker._replace(held=max(slots, worker.held))
        if is_reply_received:
            slots_in_use[name] = slots
        assert sum(slots_in_use.values()) <= limit

    for now, (event, name) in enumerate(events):
        if event == "leave":
            hub_view.pop(name, None), slots_in_use.pop(name, None)
        else:
            degraded ^= {name} if event == "toggle degraded" else set()
            send_heartbeat(name, now, is_reply_received=event != "lost reply")
    for name in list(hub_view) * 3:
        send_heartbeat(name, 0)
    assert sum(slots_in_use.values()) == (limit if hub_view else 0)
