"""A worker claims a plan's next step together with its report of the previous one. The tests act as the worker."""

import json

import pytest

from support.manual_worker import claim_ticket, read_ticket, sync_worker
from support.platform import create_unique_name, start_platform
from support.service_fixtures import publish_job_service

DONE = {"status": "ok", "payload": {}}


@pytest.fixture(scope="module")
def long_lease_platform(services, tmp_path_factory):
    """A platform whose leases outlast the tests."""
    directory = tmp_path_factory.mktemp("long_lease")
    with start_platform(services, directory, examples=False, REACH_RUNTIME__LEASE="600") as platform:
        yield platform


def claim_first_step(job_service, second_tool):
    """Start a plan and claim its first step. Return the plan's job, and the report that ends that step."""
    steps = [{"id": "a", "tool": job_service("note")}, {"id": "b", "tool": second_tool, "after": ["a"]}]
    steps = [{**step, "params": {"name": create_unique_name("step")}} for step in steps]
    job = job_service.client.begin().run(steps, wait=0)
    ticket = read_ticket(job_service, f"{job.reach_id}.a")
    assert claim_ticket(job_service, ticket, "first") == "run"
    return job, {"reach_id": f"{job.reach_id}.a", "nonce": "first", "outcome": DONE, "next_nonce": "second"}


def test_next_step_stays_with_one_worker_when_the_reply_is_lost(long_lease_platform):
    with publish_job_service(long_lease_platform) as job_service:
        job, report = claim_first_step(job_service, job_service("note"))
        reply = sync_worker(job_service, reports=[report])
        assert reply["leases"]["second"]["order"] == "run"
        assert json.loads(reply["steps"]["second"]["invocation"])["call"]["reach_id"] == f"{job.reach_id}.b"

        repeated_reply = sync_worker(job_service, reports=[report])
        assert repeated_reply == {"leases": {}, "steps": reply["steps"]}
        assert sync_worker(job_service, reports=[{**report, "next_nonce": "another"}])["steps"] == {}
        assert [
            claim_ticket(job_service, repeated_reply["steps"]["second"], nonce) for nonce in ("another", "second")
        ] == ["drop", "run"]

        last = {"reach_id": f"{job.reach_id}.b", "nonce": "second", "outcome": DONE, "next_nonce": "third"}
        assert sync_worker(job_service, reports=[last]) == {"leases": {}, "steps": {}}
        assert job_service.client.result(job.id, 60).saga.state == "completed"


@pytest.mark.parametrize("second", ["another service's", "a job", "held for approval"])
def test_step_that_the_worker_cannot_start_is_not_claimed(long_lease_platform, second):
    with publish_job_service(long_lease_platform) as job_service, publish_job_service(long_lease_platform) as other:
        long_lease_platform.call_api("POST", "/v1/policy", {"rule": f"agent:{job_service.agent};{other.rule}"})
        tool = {
            "another service's": other("note"),
            "a job": job_service("once"),
            "held for approval": job_service("note"),
        }[second]
        job, report = claim_first_step(job_service, tool)
        if second == "held for approval":
            long_lease_platform.call_api(
                "POST", "/v1/policy", {"rule": f"agent:{job_service.agent};tool:{tool};approval:required"}
            )
        assert sync_worker(job_service, reports=[report]) == {"leases": {}, "steps": {}}
        assert job_service.client.result(job.id).saga.steps["a"] == "done"
