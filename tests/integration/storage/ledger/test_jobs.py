"""Long jobs: queued in the ledger, leased, resumed and canceled."""

import json
import os
import signal
import threading
import time
from datetime import UTC, datetime, timedelta

import pytest

from support.concurrent_scenarios import run_concurrently
from support.platform import LEASE_S, create_unique_name, send_http_request
from support.service_fixtures import publish_job_service
from support.waiting import wait_until

pytestmark = pytest.mark.exclusive


def submit_job(job_service, tool, **options):
    """Submit a job whose id is also its `name` parameter."""
    name = create_unique_name("job")
    return job_service.client.begin().submit(job_service(tool), {"name": name}, id=name, **options)


def has_counted_to_three(result):
    return result.progress and result.progress.done == 3


@run_concurrently
def test_a_raw_producer_queues_gets_and_cancels(job_service):
    name, later = create_unique_name("job"), (datetime.now(UTC) + timedelta(hours=1)).isoformat()
    with job_service.create_raw_agent() as agent:
        agent.send_intent(name, tool=job_service("once"), params={"name": name}, not_before=later)
        assert agent.wait_for_status(name, "queued")["final"] is False
        agent.send_intent("get", get=name)
        assert agent.wait_for_status("get", "queued")["about"] == name
        agent.send_intent("cancel", cancel=name)
        agent.wait_for_status("cancel", "canceled")
        assert agent.wait_for_status(name, "canceled")["started"] is False
    assert not job_service.get_job_starts(name)


@run_concurrently
def test_a_call_that_is_canceled_before_it_arrives_never_starts(job_service):
    name = create_unique_name("job")
    assert job_service.client.cancel(name).status == "canceled"
    assert job_service.client.begin().invoke(job_service("note"), {"name": name}, id=name).status == "canceled"
    assert not job_service.get_job_starts(name)


@run_concurrently
def test_scheduled_job_outlives_its_ttl(job_service):
    due = datetime.now(UTC) + timedelta(seconds=12)
    job = submit_job(job_service, "note", not_before=due, ttl_s=9)
    assert job.status == "queued" and job.result(60).ok
    assert job_service.path.with_name(f"{job.id}.starts").stat().st_mtime > due.timestamp() - 0.05


@run_concurrently
def test_canceling_a_running_short_write_lets_it_finish(shop):
    call_id, key = shop.create_call_id()
    shop.erp.faults[key] = gate = threading.Event()
    job = shop.client.begin().submit(shop("stock.reserve"), {"sku": "P-1013", "quantity": 1}, id=call_id)
    wait_until(lambda: key in shop.erp.received_keys)
    job.cancel()
    assert job.result(2 * LEASE_S).status == "running"
    gate.set()
    assert job.result(60).ok and len(shop.erp.get_effects(key)) == 1


@run_concurrently
def test_a_large_result_goes_by_reference_to_its_owner_alone(platform, job_service):
    job = job_service.client.begin().submit(job_service("export"), {"size": 20_000_000})
    job_service.wait_for_result(job.id, "ok")
    with platform.create_client(job_service.agent_key, transport="kafka") as another_process:
        result = another_process.result(job.id, 30)
    assert len(result.payload["text"].encode()) == 20_000_000
    assert [
        send_http_request("GET", result.payload_url, key)[0]
        for key in (platform.create_agent(job_service.rule)[1], None)
    ] == [404, 401]


@run_concurrently
def test_long_job_starts_once_across_rebalances_without_blocking_short_calls(platform):
    with publish_job_service(platform) as job_service:
        job_service.start_worker()
        jobs = [submit_job(job_service, "once") for _ in range(9)]  # More than the service has slots of any kind.
        wait_until(lambda: sum(len(job_service.get_job_starts(job.id)) for job in jobs) == 4)
        ends_at = time.monotonic() + 10 * LEASE_S
        assert job_service.client.begin().invoke(job_service("ping")).ok
        assert job_service.client.begin().invoke(job_service("note"), {"name": create_unique_name("note")}).ok
        waiting = [job for job in jobs if not job_service.get_job_starts(job.id)]
        assert len(waiting) == 5 and waiting[-1].cancel().status == "canceled"
        canceled = waiting.pop()
        for job in waiting:
            job_service.release_job(job.id)
        job_service.start_worker().stop()
        time.sleep(max(ends_at - time.monotonic(), 0))
        jobs.remove(canceled)
        for job in jobs:
            job_service.release_job(job.id)
        assert [
            (job.result(60).status, job.last.revision, len(job_service.get_job_starts(job.id))) for job in jobs
        ] == [("ok", 0, 1)] * 8
        assert not job_service.get_job_starts(canceled.id)


@run_concurrently
def test_a_killed_job_resumes_from_its_checkpoint_only_if_it_is_idempotent(platform):
    with publish_job_service(platform) as job_service:
        first = job_service.start_worker()
        resumable, single = submit_job(job_service, "count"), submit_job(job_service, "once")
        job_service.wait_for_result(resumable.id, has_counted_to_three)
        [(pid, _)] = wait_until(lambda: job_service.get_job_starts(single.id))
        first.kill()
        second = job_service.start_worker()
        wait_until(lambda: len(job_service.get_job_starts(resumable.id)) == 2)
        second_pid = second.pid
        os.kill(second_pid, signal.SIGTERM)  # A graceful shutdown also requeues the job.
        third = job_service.start_worker()
        job_service.release_job(resumable.id)
        assert resumable.result(60).payload == {"counted": 5}
        assert job_service.get_job_starts(resumable.id) == [(pid, 0), (second_pid, 3), (third.pid, 3)]
        assert (single.result(60).status, len(job_service.get_job_starts(single.id))) == ("unknown", 1)


@run_concurrently
def test_a_frozen_workers_late_outcome_settles_its_write(platform):
    with publish_job_service(platform) as job_service:
        worker = job_service.start_worker()
        job = submit_job(job_service, "once")
        wait_until(lambda: job_service.get_job_starts(job.id))
        worker.pause()
        assert job.result(60).status == "unknown"
        worker.resume()
        job_service.release_job(job.id)
        assert (job_service.wait_for_result(job.id, "ok").revision, len(job_service.get_job_starts(job.id))) == (1, 1)


@run_concurrently
def test_a_job_that_keeps_killing_its_worker_is_quarantined(platform):
    with publish_job_service(platform) as job_service:
        job_service.start_worker(crash_points=[])
        job = submit_job(job_service, "poison")
        result = job.result(120)
        assert (result.status, result.error.code, len(job_service.get_job_starts(job.id))) == (
            "failed",
            "quarantined",
            3,
        )


@run_concurrently
def test_queued_job_is_authorized_when_it_starts(platform):
    with publish_job_service(platform) as job_service:
        job = submit_job(job_service, "once")
        platform.call_api("POST", "/v1/policy/remove", {"rule": f"agent:{job_service.agent};{job_service.rule}"})
        job_service.start_worker()
        assert (job.result(60).status, job_service.get_job_starts(job.id)) == ("denied", [])


@run_concurrently
def test_jobs_that_fill_a_reduced_concurrency_share_do_not_block_short_calls(platform):
    with publish_job_service(platform) as job_service:
        job_service.start_worker()
        jobs = [submit_job(job_service, "once") for _ in range(4)]
        wait_until(lambda: all(job_service.get_job_starts(job.id) for job in jobs))
        job_service.start_worker()  # Each now has four slots, and jobs hold all of the first's.
        assert all(job_service.client.begin().invoke(job_service("ping")).ok for _ in range(30))
        for job in jobs:
            job_service.release_job(job.id)
        assert all(job.result(60).ok for job in jobs)


# These run last and alone: while the scenarios above start their workers, a starved one can lose a job's lease.
def test_a_running_job_shows_progress_and_can_be_canceled(job_service):
    job = submit_job(job_service, "count")
    assert job_service.wait_for_result(job.id, has_counted_to_three).progress.total == 5
    job.cancel()
    result = job.result(60)
    assert (result.status, result.started, len(job_service.get_job_starts(job.id))) == ("canceled", None, 1)


def test_watch_follows_a_job_to_its_end(platform, job_service):
    job = submit_job(job_service, "count")
    job_service.wait_for_result(job.id, has_counted_to_three)
    listed = json.loads(
        platform.run_cli("jobs", "list", "--status", "running", "--json", key=job_service.agent_key).stdout
    )
    assert job.id in [entry["id"] for entry in listed]
    release = threading.Timer(3, job_service.release_job, [job.id])
    release.start()
    watched = platform.run_cli("jobs", "watch", job.id, key=job_service.agent_key)
    release.join()
    assert "100%" in watched.stderr and "is ok" in watched.stdout
