"""Common deployment mistakes, on real servers. Those that need dedicated servers are with the Compose tests."""

import asyncio
import socket
import time
from types import SimpleNamespace
from urllib.parse import urlsplit

import psycopg
import pytest
from aiokafka.admin import NewTopic

from reach.kafka.admin import open_admin
from reach.operations.doctor import hub, network, storage
from reach.settings import Settings
from reach.storage.migrations.migrate import ensure_topics, migrate_tables
from support.doctor import run_doctor
from support.platform import create_installation_env, create_unique_name
from support.waiting import wait_until

SETTINGS = ("URL", "KAFKA", "ENVIRONMENT", "SECRET", "POSTGRES", "REDIS")


@pytest.fixture
def platform_env(platform):
    return {f"REACH_{name}": platform.env[f"REACH_{name}"] for name in SETTINGS}


@pytest.fixture
def client_env(platform_env):
    return {name: platform_env[name] for name in ("REACH_URL", "REACH_KAFKA", "REACH_ENVIRONMENT")}


@pytest.fixture
def closed_port():
    """A bound port on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.fixture
def unmigrated_env(platform_env, services):
    """The variables of an installation on which `reach migrate` has never run."""
    return platform_env | create_installation_env(services)


def test_reports_pending_migration_and_missing_topics(unmigrated_env):
    problems = run_doctor(unmigrated_env)
    assert "no tables. Run `reach migrate`" in problems["migrations"]
    assert f"no topic {unmigrated_env['REACH_ENVIRONMENT']}.reach.intents" in problems["topics"]
    migrate_tables(unmigrated_env["REACH_POSTGRES"])
    with psycopg.connect(unmigrated_env["REACH_POSTGRES"], autocommit=True) as connection:
        connection.execute("update alembic_version set version_num = '0001'")
        connection.execute(f"alter database {unmigrated_env['REACH_ENVIRONMENT']} set synchronous_commit = off")
    problems = run_doctor(unmigrated_env)
    assert "at migration 0001" in problems["migrations"]
    assert "synchronous_commit" in problems["postgres"]


def test_reports_misconfigured_topics(unmigrated_env):
    settings = Settings(kafka=unmigrated_env["REACH_KAFKA"], environment=unmigrated_env["REACH_ENVIRONMENT"])
    topics = settings.topics

    async def create_topics():
        async with open_admin(settings) as admin:
            unlimited_retention = NewTopic(topics.intents, 1, 1, topic_configs={"retention.ms": "-1"})
            await admin.create_topics([unlimited_retention, NewTopic(topics.catalog, 1, 1)])
        await ensure_topics(settings, [topics.intents, topics.catalog, topics.commands])

    asyncio.run(create_topics())
    problem_text = run_doctor(unmigrated_env)["topics"]
    for remedy in ("message.timestamp.type=LogAppendTime", "cleanup.policy=compact", "max.message.bytes="):
        assert remedy in problem_text
    assert f"fault: {topics.intents}: records outlast retention.ledger" in problem_text


def test_reports_wrong_secret_and_passwords(platform_env):
    def replace_password(name, password):
        return platform_env[name].replace(urlsplit(platform_env[name]).password, password)

    wrong = {name: replace_password(name, "hunter2") for name in ("REACH_POSTGRES", "REACH_REDIS")}
    problems = run_doctor(platform_env, **wrong, REACH_SECRET="another installation's secret, long enough")
    assert "Correct the user or password in REACH_POSTGRES" in problems["postgres"]
    assert "Redis refuses the password" in problems["redis"]
    assert "not the secret that signed the catalog" in problems["secret"]
    assert "the same REACH_SECRET" in problems["key"]
    assert "hunter2" not in str(problems)


@pytest.mark.parametrize("in_container", [True, False])
def test_localhost_hint_appears_only_in_a_container(platform_env, closed_port, monkeypatch, tmp_path, in_container):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setattr(network, "CONTAINER_FILES", [tmp_path if in_container else tmp_path / "absent"])
    address = f"127.0.0.1:{closed_port}"
    urls = {"URL": f"http://{address}", "POSTGRES": f"postgresql://{address}/x", "REDIS": f"redis://{address}"}
    problems = run_doctor(
        platform_env, f"http://{address}", REACH_KAFKA=address, **{f"REACH_{name}": url for name, url in urls.items()}
    )
    assert problems.keys() == {"backend", "hub", "kafka", "postgres", "redis"}
    for text in problems.values():
        assert "nothing listens there" in text
        assert ("host.docker.internal" in text) == in_container


def test_reports_connector_without_worker_and_backend_at_localhost(platform, client_env, closed_port):
    name = create_unique_name("lonely")
    key = platform.call_api("POST", "/v1/principals", {"kind": "connector", "name": name})["key"]
    tool = {"tool_id": f"{name}.get", "description": "Nothing at all.", "method": "GET", "endpoint": "/"}
    manifest = {
        "service_name": name,
        "version": "1.0.0",
        "base_url": f"http://127.0.0.1:{closed_port}",
        "tools": [tool],
    }
    platform.call_api("POST", "/connector/register", manifest, key)
    assert "reach publish" in run_doctor(client_env, REACH_KEY=key)["connector"]
    platform.call_api("POST", f"/v1/releases/{name}@1.0.0/publish", {})
    heartbeat = {"worker": "w", "version": "1.0.0", "holding": 0, "faults": {tool["tool_id"]: "Connection refused."}}

    def reports_probe_failure():
        platform.call_api("POST", "/connector/heartbeat", heartbeat, key)
        return "is the container itself. Run it with --endpoint" in run_doctor(client_env, REACH_KEY=key)["connector"]

    try:
        problems = run_doctor(client_env, REACH_KEY=key, KUBERNETES_SERVICE_HOST="set")
        wait_until(reports_probe_failure)
    finally:
        platform.call_api("POST", "/connector/heartbeat", heartbeat | {"leaving": True}, key)
        platform.call_api("POST", f"/v1/releases/{name}@1.0.0/retire", {})
    assert "no worker runs it" in problems["connector"]
    assert "In the connector's --endpoint, use its service's name" in problems["backend"]


def test_reports_agent_key_rule_and_setting_problems(platform, client_env):
    name, key = platform.create_agent()
    assert f"no rule allows {name}" in run_doctor({"REACH_URL": client_env["REACH_URL"], "REACH_KEY": key})["calls"]
    client_env["REACH_KEY"] = platform.env["SHOP_AGENT_KEY"]
    assert run_doctor(client_env) == {}
    assert "The key is wrong" in run_doctor(client_env, REACH_KEY=key[:-1])["key"]
    assert "There is no key" in run_doctor(client_env, REACH_KEY="")["key"]
    problems = run_doctor(client_env, REACH_ENVIRONMENT="elsewhere", REACH_ENVIROMENT="x")
    assert "REACH_ENVIRONMENT is 'elsewhere', and this cluster holds" in problems["topics"]
    assert "Did you mean REACH_ENVIRONMENT?" in problems["settings"]
    assert "Bad setting" in run_doctor(client_env, REACH_KAFKA_TLS="perhaps")["settings"]


def test_reports_wrong_protocol(platform, client_env):
    client_env["REACH_KEY"] = platform.env["SHOP_AGENT_KEY"]
    problems = run_doctor(
        client_env, REACH_URL=client_env["REACH_URL"].replace("http", "https"), REACH_KAFKA_TLS="true"
    )
    assert "does not speak HTTPS" in problems["hub"]
    assert "sends no Kafka response (TLS on, SASL off)" in problems["kafka"]
    assert "not a hub's response" in run_doctor(client_env, REACH_URL=platform.env["SHOP_URL"])["hub"]


def test_reports_clock_skew(platform_env, monkeypatch):
    for module in (hub, storage):
        monkeypatch.setattr(module, "time", SimpleNamespace(time=lambda: time.time() + 600))
    problem_text = run_doctor(platform_env)["clock"]
    assert all(
        f"fault: The clock of {server_name} is" in problem_text for server_name in ("the hub", "PostgreSQL", "Kafka")
    )
