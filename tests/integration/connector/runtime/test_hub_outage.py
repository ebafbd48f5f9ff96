"""A service's limits hold while its workers start and stop, also when the hub is down."""

import time

import pytest

from support.teams import create_connector_team
from support.waiting import wait_until

pytestmark = pytest.mark.exclusive


def get_max_requests_in_window(window_s, calls):
    times = [request.received_at for request in calls]
    return max(sum(start <= at < start + window_s for at in times) for start in times)


def test_limits_hold_during_scaling_and_a_hub_outage(team, platform, tmp_path):
    """Two services share the outage: one is bound by its concurrency, the other by its rate."""
    hub = platform.stack.workers["hub"]
    with (
        create_connector_team(platform, tmp_path) as rate_limited,
        create_connector_team(platform, tmp_path) as cold_start,
    ):
        team.backend.respond = cold_start.backend.respond = lambda request: time.sleep(0.15)
        old, new = (team.register(version, concurrency_limit=limit) for version, limit in (("1.0.0", 6), ("2.0.0", 8)))
        slow, other = (rate_limited.register(version, rate_limit="10/s") for version in ("1.0.0", "2.0.0"))
        unstarted = cold_start.write_manifest("1.0.0", concurrency_limit=3)
        cold_start.call_api("POST", "/connector/register", unstarted.read_bytes(), publish=True)
        first, _ = team.start_worker(old, "a"), rate_limited.start_worker(slow, "a")
        with team.generate_load(10) as results, rate_limited.generate_load(4) as rate_limited_results:
            team.wait_until_served_by("a")
            team.start_worker(old, "b"), team.start_worker(new, "c"), rate_limited.start_worker(other, "c")
            with team.generate_load(6, version="^2") as newer, rate_limited.generate_load(4, version="^2"):
                team.wait_until_served_by(*"abc")
                rate_limited.wait_until_served_by(*"ac")
                wait_until(lambda: team.get_replica_slots() == [2, 2, 2])
                hub.stop()
                try:
                    cold_start.start_worker(unstarted, "x"), cold_start.start_worker(unstarted, "y")
                    with cold_start.generate_load(8) as cold_start_results:
                        wait_until(lambda: len(cold_start_results) > 10, 60)
                        team.wait_until_served_by(*"abc")
                        first.stop()
                        team.wait_until_served_by(*"bc")
                        rate_limited.wait_until_served_by(*"ac")
                        hub.start()
                        wait_until(lambda: cold_start.get_replica_slots() == [1, 2])
                        cold_start.wait_until_served_by(*"xy")
                finally:
                    hub.start()
                wait_until(lambda: team.get_replica_slots() == [3, 3])
        assert {result.status for result in [*results, *newer, *rate_limited_results, *cold_start_results]} == {"ok"}
        assert max(request.concurrent_count for request in team.backend.requests) == 6
        assert max(request.concurrent_count for request in cold_start.backend.requests) == 3
        # Requests that arrive late bunch up on a busy machine. Two workers with the whole rate would make 100.
        assert 30 <= get_max_requests_in_window(5, rate_limited.backend.requests) <= 56
