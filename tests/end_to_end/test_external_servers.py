"""A platform on a Kafka with four kinds of login, a Redis cluster, and PostgreSQL behind PgBouncer."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import parse_qs, urlsplit

import httpx2
import pytest
import trustme

from reach.dev.stack import PLATFORM_WORKERS, Stack
from reach.protocol.errors import InvalidInput, Unauthenticated, Unavailable
from reach_agent import Plan, ReachClient
from support.doctor import run_doctor
from support.kafka_logins import (
    LOGINS,
    TOKEN_LIFETIME_S,
    create_oauth_client,
    format_variables,
    start_login_broker,
    write_client_certificate,
)
from support.pgbouncer import run_pgbouncer
from support.platform import PlatformHarness, create_installation_env, find_free_port
from support.redis_servers import run_redis_cluster
from support.teams import create_connector_team
from support.waiting import wait_until

pytestmark = pytest.mark.slow

LOGIN_BY_WORKER = {"router": "oauth", "hub": "certificate", "coordinator": "plain", "recorder": "scram"}
assert LOGIN_BY_WORKER.keys() == set(PLATFORM_WORKERS)


def build_login_variables(logins, name):
    """Return the variables of the login `name`, with those of the other logins empty."""
    unset = {variable: "" for settings in logins.values() for variable in format_variables(settings)}
    return unset | format_variables(logins[name])


class MixedLoginStack(Stack):
    """Each platform process logs in to Kafka in another way."""

    logins = None

    def _create_worker_process(self, name, arguments, environment):
        variables = build_login_variables(self.logins, LOGIN_BY_WORKER[name])
        return super()._create_worker_process(name, arguments, environment | variables)


class MixedLoginPlatform(PlatformHarness):
    def create_client(self, key=None, transport="kafka", login="oauth", **changes):
        settings = {**self.stack.logins[login], "environment": self.env["REACH_ENVIRONMENT"], **changes}
        return ReachClient(f"kafka://{settings.pop('kafka')}", key=key, **settings)


@pytest.fixture(scope="module")
def installation(services, sso_platform, tmp_path_factory):
    directory, env = tmp_path_factory.mktemp("external"), create_installation_env(services)
    with (
        ExitStack() as servers,
        run_redis_cluster(directory) as (redis_url, _),
        run_pgbouncer(directory, env["REACH_POSTGRES"]) as postgres_url,
    ):
        logins = start_login_broker(servers, directory, sso_platform.stack.platform_environment)
        env |= {"REACH_REDIS": redis_url, "REACH_POSTGRES": postgres_url, **format_variables(logins["oauth"])}
        stack = MixedLoginStack(directory / "stack", examples=False, env=env, usual_ports=False)
        stack.logins = logins
        with stack:
            yield MixedLoginPlatform(stack)


@pytest.fixture(scope="module")
def team(installation, tmp_path_factory):
    """A connector with one replica for each login."""
    with create_connector_team(installation, tmp_path_factory.mktemp("team")) as team:
        writes = [team.build_tool(action, method="POST") for action in ("put", "pay")]
        reads = [team.build_tool("get"), team.build_tool("count"), team.build_tool("job", job=True)]
        team.manifest_path = team.register("1.0.0", *reads, *writes)
        for login in LOGINS:
            team.start_worker(team.manifest_path, login, **build_login_variables(installation.stack.logins, login))
        for worker in team.workers:
            worker.wait_ready()
        yield team


def test_agents_and_connectors_log_in_with_each_mechanism(installation, team):
    for login in LOGINS:
        with installation.create_client(team.agent_key, login=login) as client:
            assert client.begin().invoke(f"{team.name}.get", wait=60).status == "ok", login
    wait_until(lambda: team.get_serving_workers(wait=60) == set(LOGINS), 60)


def test_a_rate_limit_an_approval_a_plan_and_a_job(installation, team):
    for rule in (f"tool:{team.name}.count;rate:3/h", f"tool:{team.name}.pay;approval:required"):
        installation.call_api("POST", "/v1/policy", {"rule": f"agent:{team.agent};{rule}"})
    assert [team.call("count", wait=60).status for _ in range(4)] == ["ok", "ok", "ok", "rate_limited"]

    payment = team.call("pay", wait=0)
    [approval] = wait_until(lambda: installation.call_api("GET", "/v1/approvals"))
    assert not team.backend.get_requests("pay")
    installation.call_api("POST", "/v1/approvals", {"id": approval["reach_id"], "approved": True})
    assert team.client.result(payment.id, wait=60).status == "ok"

    plan = Plan(sequential=True)
    for action in ("get", "put"):
        plan.step(action, f"{team.name}.{action}")
    assert team.client.begin().submit(plan).result(60).status == "ok"
    assert team.client.begin().submit(f"{team.name}.job").result(60).status == "ok"
    assert [len(team.backend.get_requests(action)) for action in ("pay", "put", "job")] == [1, 1, 1]
    wait_until(lambda: installation.call_api("GET", "/v1/calls", status="ok", tool=f"{team.name}.pay"))


def test_a_console_link_works_once(installation):
    link = installation.run_cli("console").stdout.split()[-1]
    [token] = parse_qs(urlsplit(link).query)["link"]
    request = {"data": {"link": token}, "headers": {"Origin": installation.url}, "trust_env": False, "timeout": 60}
    responses = [httpx2.post(link.partition("?")[0], **request) for _ in range(2)]
    assert [(response.is_redirect, bool(response.cookies)) for response in responses] == [(True, True), (False, False)]


def test_no_call_fails_or_repeats_while_tokens_expire(team):
    initial_count, ends_at, statuses = (
        len(team.backend.get_requests("put")),
        time.monotonic() + TOKEN_LIFETIME_S + 0.5,
        [],
    )
    while time.monotonic() < ends_at:
        statuses += [team.call(action, wait=60).status for action in ("get", "put")]
    assert set(statuses) == {"ok"}
    assert len(team.backend.get_requests("put")) - initial_count == len(statuses) // 2


@pytest.mark.parametrize("login", LOGINS)
def test_doctor_finds_no_fault(installation, team, login):
    problems = run_doctor(installation.env, **build_login_variables(installation.stack.logins, login))
    assert problems.keys().isdisjoint({"kafka", "listeners", "topics", "redis", "postgres", "ledger"}), problems


def test_a_wrong_login_raises_an_error_that_names_its_cause(installation, team, sso_platform, tmp_path):
    logins = installation.stack.logins
    oauth, other_audience = (
        logins["oauth"]["kafka_oauth"],
        create_oauth_client(sso_platform.stack.platform_environment, "x"),
    )
    unreachable_url = f"http://127.0.0.1:{find_free_port()}/token"
    no_certificate = {"kafka_cert_file": None, "kafka_key_file": None, "kafka_tls": True}
    cases = [
        ("plain", {"kafka_password": "wrong"}, Unauthenticated, "refuses the user service or its password"),
        ("scram", {"kafka_password": "wrong"}, Unauthenticated, "REACH_KAFKA_PASSWORD"),
        ("scram", {"kafka_mechanism": "PLAIN"}, InvalidInput, "takes no PLAIN login"),
        ("oauth", {"kafka_oauth": oauth | {"client_secret": "wrong"}}, Unauthenticated, "issues no token.*HTTP 401"),
        ("oauth", {"kafka_oauth": other_audience}, Unauthenticated, "refuses the token .* audience"),
        ("oauth", {"kafka_oauth": oauth | {"token_url": unreachable_url}}, Unavailable, "reach the token endpoint"),
        ("certificate", write_client_certificate(tmp_path, trustme.CA()), Unauthenticated, "refuses the client cert"),
        ("certificate", no_certificate, Unauthenticated, "requires a client certificate"),
    ]

    def check_error(login, changes, error_type, cause):
        client = installation.create_client(team.agent_key, login=login, **changes)
        with client, pytest.raises(error_type, match=cause):
            client.begin().invoke(f"{team.name}.get")

    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(check_error, *zip(*cases, strict=True)))


def test_doctor_and_a_connector_report_a_wrong_client_secret(installation, team):
    wrong_secret = {"REACH_KAFKA_OAUTH__CLIENT_SECRET": "hunter2"}
    problem = run_doctor(installation.env, **wrong_secret)["kafka"]
    worker = installation.create_process("connector", "run", team.manifest_path, key=team.key, **wrong_secret)
    completed = subprocess.run(worker.command, env=worker.env, capture_output=True, text=True, timeout=60)
    assert completed.returncode == 1
    for text in (problem, completed.stderr):
        assert "issues no token to the client" in text
        assert "hunter2" not in text
