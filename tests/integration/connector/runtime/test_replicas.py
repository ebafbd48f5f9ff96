"""Replicas of one service: degradation, network partitions, pauses and rolling updates."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

from support.concurrent_scenarios import run_concurrently
from support.proxy import ProxyNetwork
from support.waiting import wait_until

pytestmark = pytest.mark.exclusive


@contextmanager
def open_proxy(url):
    """Yield the URL of a TCP proxy to `url`. All its connections close when the block exits."""
    with ProxyNetwork() as network:
        yield f"http://127.0.0.1:{network.add_proxy('hub', urlsplit(url).port).port}"


@run_concurrently
def test_a_field_that_changes_type_degrades_one_replica_and_its_traffic_moves(create_team):
    team = create_team()
    path = team.register("1.0.0", team.build_tool("get"), team.build_tool("ping", probe={"every_s": 0.2}))
    for worker_name in "ab":
        team.start_worker(path, worker_name)
    wait_until(lambda: team.get_serving_workers() == {"a", "b"}, 60)
    team.backend.respond = lambda request: (200, {"by": "b", "code": 1}) if request.worker_name == "b" else None
    [alert] = wait_until(lambda: team.get_alerts("replica.degraded"))
    assert "code" in str(alert) and "string" in str(alert)
    wait_until(lambda: team.get_serving_workers() == {"a"})
    assert team.get_serving_workers(40) == {"a"} and team.workers[1].is_ready()
    assert sorted(bool(worker["faults"]) for worker in team.get_release("1.0.0")["replicas"]) == [False, True]
    team.backend.respond = lambda request: None
    wait_until(lambda: team.get_serving_workers() == {"a", "b"})
    assert team.get_alerts("replica.recovered")


@run_concurrently
def test_partitioned_worker_keeps_its_share_and_revoked_worker_stops_serving(create_team, platform):
    team = create_team()
    path = team.register("1.0.0", concurrency_limit=4)
    team.backend.respond = lambda request: time.sleep(0.1)
    new_key = platform.call_api("POST", f"/v1/principals/{team.name}/rotate", {})["key"]
    with open_proxy(platform.url) as url:
        team.start_worker(path, "a", key=new_key, REACH_URL=url)
        old = team.start_worker(path, "b")
        wait_until(lambda: team.get_replica_slots() == [2, 2], 60)
    with team.generate_load(12):
        wait_until(lambda: len(team.get_replica_slots()) == 1)
        for _ in range(2):  # Wait for two heartbeats of the other worker after this one's timeout.
            wait_until(lambda: team.get_release("1.0.0")["replicas"][0]["silent_s"] > 0.5)
            wait_until(lambda: team.get_release("1.0.0")["replicas"][0]["silent_s"] < 0.5)
        assert team.get_replica_slots() == [2]
    assert max(request.concurrent_count for request in team.backend.requests) == 4
    team.backend.respond = lambda request: None
    platform.call_api("POST", f"/v1/principals/{team.name}/revoke", {"key_id": team.key.split(".")[3]})
    wait_until(lambda: not old.is_ready())
    assert team.get_serving_workers() == {"a"}


@run_concurrently
def test_paused_worker_that_resumes_without_the_hub_gives_up_its_share(create_team, platform):
    team = create_team()
    path = team.register("1.0.0", concurrency_limit=4)
    with open_proxy(platform.url) as url:
        paused_worker, _ = team.start_worker(path, "a", REACH_URL=url), team.start_worker(path, "b")
        wait_until(lambda: team.get_replica_slots() == [2, 2] and paused_worker.is_ready(), 60)
        paused_worker.pause()
    wait_until(lambda: team.get_replica_slots() == [4], 60)
    paused_worker.resume()
    wait_until(lambda: "its share has expired" in paused_worker.log.read_text() and not paused_worker.is_ready())
    assert team.get_serving_workers(wait=60) == {"b"}


@run_concurrently
def test_standby_is_ready_stopped_worker_drains_and_retirement_waits_for_open_calls(create_team):
    team = create_team()
    tools = [team.build_tool("get"), team.build_tool("put", method="POST"), team.build_tool("export", job=True)]
    path = team.register("1.0.0", *tools, concurrency_limit=1)
    [first] = team.run_workers(path)
    # A standby must be ready, or a rolling update would never stop the first worker.
    team.start_worker(path, "standby").wait_ready(60)
    gate = threading.Event()
    team.backend.respond = lambda request: gate.wait(30) and None
    with ThreadPoolExecutor() as pool:
        write = pool.submit(team.call, "put")
        wait_until(lambda: team.backend.requests)
        reads = [pool.submit(team.call) for _ in range(3)]
        stopping = pool.submit(first.stop)
        time.sleep(0.5)
        assert first.running
        gate.set()
        stopping.result()
    assert first.returncode == 0 and [call.result().status for call in (write, *reads)] == ["ok"] * 4
    assert (
        len(team.backend.get_requests("put")) == 1
        and max(request.concurrent_count for request in team.backend.requests) == 1
    )
    assert team.get_serving_workers(4) == {"standby"} and len(team.get_replica_slots()) == 1

    gate.clear()
    job = team.client.begin().submit(f"{team.name}.export")
    wait_until(lambda: team.backend.get_requests("export"))
    retiring = team.change_release("retire", "1.0.0")
    assert (retiring["state"], retiring["open"]) == ("retiring", 1) and team.call().status == "no_match"
    gate.set()
    assert job.result().ok
    wait_until(lambda: team.get_release("1.0.0")["state"] == "retired")
