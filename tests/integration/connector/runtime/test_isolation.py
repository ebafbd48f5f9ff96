"""One call, one session or one failing backend does not affect the others."""

import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from reach_agent import Plan
from support.concurrent_scenarios import run_concurrently
from support.platform import LEASE_S
from support.proxy import ProxyNetwork
from support.waiting import wait_until

pytestmark = pytest.mark.exclusive

# Runs the CLI with a lease-renewal loop that raises on its first start.
FAILING_RENEWAL = """
from reach.cli.main import main
from reach_connector.runtime.leases import LeaseManager

run_renewal_loop, errors = LeaseManager.run_renewal_loop, [RuntimeError("injected")]

async def fail_once(self):
    if errors:
        raise errors.pop()
    await run_renewal_loop(self)

LeaseManager.run_renewal_loop = fail_once
main()
"""


def register_python_connector(team):
    path = team.directory / f"{team.name}.py"
    path.write_text(Path(__file__).with_name("isolation_connector.py").read_text())
    team.platform.run_cli("register", path, "--publish", key=team.key)
    return path


@pytest.fixture(scope="module")
def python_team(create_team):
    team = create_team()
    team.run_workers(register_python_connector(team))
    return team


@pytest.fixture(scope="module")
def http_team(create_team):
    team = create_team()
    rows = [{"name": "rows", "type": "array"}]
    path = team.register(
        "1.0.0",
        team.build_tool("cart", cache_ttl_s=60, map={"cart": "session"}),
        team.build_tool("price", cache_ttl_s=60, map={"currency": "'USD'"}),
        team.build_tool("stock", cache_ttl_s=60, snapshot={"recheck": ["code"]}),
        team.build_tool("invoices", returns=rows, paging={"style": "link", "items": "rows", "max_pages": 1}),
        team.build_tool("put", method="POST", parameters=[{"name": "count", "type": "integer"}]),
    )
    team.run_workers(path)
    return team


def call_concurrently(team, action, parameter_sets):
    with ThreadPoolExecutor(len(parameter_sets)) as pool:
        return list(pool.map(lambda params: team.call(action, params, wait=20), parameter_sets))


def test_a_cached_reply_is_shared_between_sessions_only_if_the_tool_ignores_the_session(python_team, http_team):
    sessions = ["ann", "bob", "ann"]
    carts = [python_team.call("cart", session=session) for session in sessions]
    assert [(cart.payload["session"], cart.cached) for cart in carts] == [("ann", None), ("bob", None), ("ann", True)]
    for team in (python_team, http_team):
        assert [team.call("price", session=session).cached for session in sessions] == [None, True, True]


def test_a_mapped_session_is_part_of_the_cache_key(http_team):
    http_team.backend.respond = lambda request: (200, {"by": request.query["cart"], "code": ""})
    assert [http_team.call("cart", session=name).payload["by"] for name in ("ann", "bob")] == ["ann", "bob"]


def test_a_recheck_reaches_the_backend_of_a_cached_tool(http_team):
    backend = http_team.backend
    backend.respond = lambda request: (200, {"by": "", "code": str(len(backend.requests))})
    backend.requests.clear()
    assert http_team.call("stock").ok and http_team.call("stock").cached
    plan = Plan()
    plan.step("put", f"{http_team.name}.put", after=plan.step("stock", f"{http_team.name}.stock"))
    result = http_team.client.begin().run(plan)
    assert (result.status, backend.get_requests("put")) == ("failed", [])
    assert result.error.code == "snapshot_drift"


def test_a_plan_reports_a_partial_read_and_does_not_write_from_it(http_team):
    next_page = ("Link", f'<{http_team.backend.build_url("1.0.0")}/invoices?page=2>; rel="next"')
    http_team.backend.respond = lambda request: (200, {"rows": [1, 2, 3, 4]}, next_page)
    http_team.backend.requests.clear()
    steps = [{"id": "invoices", "tool": f"{http_team.name}.invoices"}]
    write = {"id": "put", "tool": f"{http_team.name}.put", "params": {"count": "${size(steps.invoices.rows)}"}}
    read_only, writing = [
        http_team.platform.call_api("POST", "/v1/intents", {"steps": plan}, key=http_team.agent_key)
        for plan in (steps, [*steps, write])
    ]
    assert (writing["status"], http_team.backend.get_requests("put")) == ("failed", [])
    assert (writing["error"]["code"], writing["error"]["step"]) == ("partial_step", "put")
    assert (read_only["status"], read_only["partial"]) == ("ok", True)
    assert [result["warnings"][0].split(":")[0] for result in (read_only, writing)] == ["Step invoices"] * 2


@pytest.mark.parametrize(("action", "worker_error_status"), [("write", "unknown"), ("read", "failed")])
def test_unserializable_error_affects_only_its_call(python_team, action, worker_error_status):
    faults = ["surrogate_error", "numeric_code", "a", "b", "c"]
    results = call_concurrently(python_team, action, [{"fault": fault} for fault in faults])
    assert [result.status for result in results] == ["failed", worker_error_status, "ok", "ok", "ok"]
    assert results[0].error.message == "no file \\udcff"


def test_a_read_whose_reply_nests_too_deep_to_parse_has_an_outcome(python_team):
    result = python_team.call("read", {"fault": "deep_reply"}, wait=5)
    assert result.status == "failed" and "160 levels" in result.error.message


@run_concurrently
def test_invalid_progress_or_checkpoint_does_not_lose_the_lease(create_team):
    team = create_team()
    team.run_workers(register_python_connector(team))
    faults = ["nan_progress", "surrogate_progress", "assigned_checkpoint", "none", "nan_checkpoint"]
    results = call_concurrently(team, "job", [{"fault": fault, "duration_s": 3 * LEASE_S} for fault in faults])
    assert [result.status for result in results] == ["ok"] * 4 + ["unknown"]
    assert [result.revision for result in results] == [0] * 5  # None was `unknown` before its outcome arrived.
    assert "checkpoint is not JSON data" in results[-1].error.message


@run_concurrently
def test_a_lease_renewal_task_that_fails_is_restarted(create_team):
    team = create_team()
    command = (sys.executable, "-c", FAILING_RENEWAL)
    with team.platform.create_process(
        "connector", "run", register_python_connector(team), key=team.key, command=command
    ):
        result = team.call("job", {"fault": "none", "duration_s": 3 * LEASE_S}, wait=30)
    assert (result.status, result.revision) == ("ok", 0)


@run_concurrently
def test_background_writes_wait_behind_the_circuit_breaker(create_team):
    team = create_team()
    parameters = [{"name": "index", "type": "integer"}]
    tools = [team.build_tool(name, method="POST", parameters=parameters) for name in ("put", "other")]
    team.backend.respond = lambda request: (503, {}) if request.action == "put" else None
    team.run_workers(team.register("1.0.0", *tools, job_slots=2))
    session = team.client.begin()
    handles = [session.submit(f"{team.name}.put", {"index": index}) for index in range(60)]
    assert session.submit(f"{team.name}.other").result(wait=30).ok  # It was queued behind all of them.
    failed_count = len(team.backend.get_requests("put"))
    assert failed_count < 15
    team.backend.respond = lambda request: None
    statuses = [handle.result(wait=90).status for handle in handles]
    assert statuses.count("ok") >= 60 - failed_count - 1 and len(team.backend.get_requests("put")) == 60


@run_concurrently
def test_a_write_that_times_out_waiting_for_a_token_is_not_unknown(create_team):
    team = create_team()
    auth = {
        "type": "oauth2",
        "token_url": team.backend.build_url("idp/token"),
        "client_id": "app",
        "client_secret_env": "PW",
    }
    team.backend.respond = lambda request: time.sleep(3) or (200, {"access_token": "issued-token-1"})
    team.run_workers(
        team.register("1.0.0", team.build_tool("put", method="POST", timeout_s=1), auth=auth), PW="client-secret-1"
    )
    result = team.call("put")
    assert (result.status, result.started, team.backend.get_requests("put")) == ("failed", False, [])


@run_concurrently
def test_timed_out_attempts_count_against_the_concurrency_limit(create_team):
    team = create_team()
    team.backend.respond = lambda request: time.sleep(3)
    team.run_workers(team.register("1.0.0", team.build_tool("get", timeout_s=0.3), concurrency_limit=4))
    results = call_concurrently(team, "get", [None] * 4)
    assert [result.status for result in results] == ["timeout"] * 4
    team.backend.respond = lambda request: None
    wait_until(lambda: team.call().ok)
    assert max(request.concurrent_count for request in team.backend.requests) == 4


@run_concurrently
def test_timed_out_probes_count_against_the_concurrency_limit(create_team):
    team = create_team()
    team.backend.respond = lambda request: time.sleep(2)
    tool = team.build_tool("get", timeout_s=0.3, probe={"every_s": 1})
    team.start_worker(team.register("1.0.0", tool, concurrency_limit=1))
    wait_until(lambda: len(team.backend.requests) >= 2, 60)
    assert max(request.concurrent_count for request in team.backend.requests) == 1


@run_concurrently
def test_timed_out_lookups_count_against_the_concurrency_limit(create_team):
    team = create_team()
    team.backend.respond = lambda request: (500, {}) if request.action == "put" else time.sleep(4)
    tool = team.build_tool("put", method="POST", timeout_s=1, reconcile={"endpoint": "/find"})
    team.run_workers(team.register("1.0.0", tool, concurrency_limit=1))
    assert team.call("put").status == "unknown"
    wait_until(lambda: len(team.backend.get_requests("find")) >= 2, 60)
    assert max(request.concurrent_count for request in team.backend.requests) == 1


@run_concurrently
def test_a_worker_that_started_without_the_hub_claims_nothing_with_a_changed_file(create_team):
    team = create_team()
    team.register("1.0.0", team.build_tool("get"), team.build_tool("put", method="POST"))
    changed_path = team.write_manifest(
        "1.0.0", team.build_tool("get"), team.build_tool("put", method="POST", idempotent=True)
    )
    with ProxyNetwork() as network, socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        proxy = network.add_proxy("hub", closed_port.getsockname()[1])
        [worker] = team.run_workers(changed_path, REACH_URL=f"http://127.0.0.1:{proxy.port}")
        assert team.call().ok
        assert team.call("put", wait=1).status == "pending"
        proxy.server_port = urlsplit(team.platform.url).port
        wait_until(lambda: "refuses this worker" in worker.log.read_text() or team.backend.get_requests("put"))
        assert (team.backend.get_requests("put"), worker.is_ready()) == ([], False)
        worker.kill()
