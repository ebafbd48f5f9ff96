import asyncio
import socket
import subprocess
import time
import uuid
from urllib.parse import urlsplit

import psutil
import psycopg
import pytest
import redis
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from confluent_kafka.admin import AdminClient, ConfigResource

from reach.dev import orphans, toolchain
from reach.dev.services import Services
from reach.kafka.admin import create_topics
from reach.protocol.errors import Conflict, InvalidInput
from reach.runtime.settings import ConnectionSettings

pytestmark = pytest.mark.usefixtures("fetched_servers")


@pytest.fixture(scope="module")
def local_services(tmp_path_factory):
    with Services(tmp_path_factory.mktemp("with space"), usual_ports=False, environ={}) as services:
        yield services


async def create_topic(services, replicas=1, **config):
    topic = uuid.uuid4().hex
    admin = AIOKafkaAdminClient(bootstrap_servers=services.env["REACH_KAFKA"])
    await admin.start()
    await admin.create_topics([NewTopic(topic, 1, replicas, topic_configs=config)])
    await admin.close()
    return topic


async def produce_record(services, topic, value, **options):
    async with AIOKafkaProducer(bootstrap_servers=services.env["REACH_KAFKA"], enable_idempotence=True) as producer:
        await producer.send_and_wait(topic, value, **options)


async def consume_records(services, topic, count=1):
    group = {"group_id": uuid.uuid4().hex, "auto_offset_reset": "earliest", "fetch_max_wait_ms": 20}
    async with AIOKafkaConsumer(topic, bootstrap_servers=services.env["REACH_KAFKA"], **group) as consumer:
        return [await asyncio.wait_for(consumer.getone(), 60) for _ in range(count)]


def execute_sql(services, statement):
    with psycopg.connect(services.env["REACH_POSTGRES"], autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchone()[0] if cursor.description else None


def run_redis_command(url, *arguments, **options):
    with redis.Redis.from_url(url, **options) as client:
        return client.execute_command(*arguments)


async def test_a_group_reads_a_record_stamped_by_the_broker(local_services):
    topic = await create_topic(local_services, **{"message.timestamp.type": "LogAppendTime"})
    before_ms = int(time.time() * 1000)
    await produce_record(local_services, topic, b"hello", timestamp_ms=1)
    [record] = await consume_records(local_services, topic)
    assert (record.value, record.timestamp_type) == (b"hello", 1)
    assert record.timestamp >= before_ms


def test_passwords_are_required(local_services):
    for password in ("", "wrong"):
        with pytest.raises(psycopg.OperationalError, match="password"):
            psycopg.connect(local_services.env["REACH_POSTGRES"], password=password)
    with pytest.raises(redis.AuthenticationError):
        run_redis_command(f"redis://127.0.0.1:{urlsplit(local_services.env['REACH_REDIS']).port}", "PING")


def test_servers_listen_on_loopback_only_and_show_no_password(local_services):
    for server in local_services.servers.values():
        process = psutil.Process(server.pid)
        assert {connection.laddr.ip for connection in process.net_connections() if connection.status == "LISTEN"} == {
            "127.0.0.1"
        }
        for password in local_services.secrets.values.values():
            assert password not in " ".join(process.cmdline()) + server.log.read_text()


def test_postgres_is_durable_and_its_tools_work(local_services):
    assert [
        execute_sql(local_services, f"SHOW {name}") for name in ("fsync", "synchronous_commit", "max_connections")
    ] == [
        "on",
        "on",
        "200",
    ]
    execute_sql(local_services, "CREATE DATABASE another")
    dump = subprocess.check_output(
        [toolchain.postgres("pg_dump"), "--create", local_services.env["REACH_POSTGRES"]], text=True
    )
    assert "CREATE DATABASE reach" in dump


def test_a_paused_server_answers_only_once_resumed(local_services):
    local_services.redis.pause()
    try:
        with pytest.raises(redis.TimeoutError):
            run_redis_command(local_services.env["REACH_REDIS"], "PING", socket_timeout=0.2, retry=None)
    finally:
        local_services.redis.resume()
    assert run_redis_command(local_services.env["REACH_REDIS"], "PING")


def test_killed_postgres_restarts_with_its_committed_data(local_services):
    execute_sql(local_services, "CREATE TABLE killed AS SELECT 7")
    process_tree = orphans.get_process_tree(local_services.postgres.pid)
    local_services.postgres.kill()
    assert len(process_tree) > 1
    assert not any(map(orphans.is_alive, process_tree))
    local_services.postgres.start()
    assert execute_sql(local_services, "SELECT * FROM killed") == 7


async def test_a_restart_keeps_data_and_moves_only_the_port_that_was_taken(local_services):
    topic = await create_topic(local_services)
    await produce_record(local_services, topic, b"kept")
    execute_sql(local_services, "CREATE TABLE kept AS SELECT 8")
    run_redis_command(local_services.env["REACH_REDIS"], "SET", "kept", "9")
    before = dict(local_services.env)
    local_services.stop()
    with socket.create_server(("127.0.0.1", int(before["REACH_KAFKA"].split(":")[1]))):
        local_services.start()
    assert [name for name in before if local_services.env[name] != before[name]] == ["REACH_KAFKA"]
    assert (await consume_records(local_services, topic))[0].value == b"kept"
    assert execute_sql(local_services, "SELECT * FROM kept") == 8
    assert run_redis_command(local_services.env["REACH_REDIS"], "GET", "kept") == b"9"


def test_existing_addresses_are_used(local_services, tmp_path, monkeypatch):
    for name, address in local_services.env.items():
        monkeypatch.setenv(name, address)
    with Services(tmp_path) as external:
        assert (external.env, external.servers) == (local_services.env, {})
        with pytest.raises(InvalidInput, match="REACH_POSTGRES"):
            external.postgres.kill()
    assert execute_sql(local_services, "SELECT 1") == 1


def test_own_stale_address_is_not_treated_as_an_external_server(local_services, tmp_path):
    with Services(tmp_path, usual_ports=False, environ={**local_services.env, "REACH_REDIS": ""}) as first:
        exported_env = dict(first.env)
    with Services(tmp_path, usual_ports=False, environ=exported_env) as second:
        assert list(second.servers) == ["redis"]
        assert run_redis_command(exported_env["REACH_REDIS"], "PING")


@pytest.mark.slow
async def test_three_brokers_serve_with_one_killed(local_services, tmp_path):
    environ = {**local_services.env, "REACH_KAFKA": ""}
    with Services(tmp_path, brokers=3, usual_ports=False, environ=environ) as cluster:
        topic = await create_topic(cluster, replicas=3)
        await produce_record(cluster, topic, b"before")
        cluster.kafka[0].kill()
        await produce_record(cluster, topic, b"after")
        assert [record.value for record in await consume_records(cluster, topic, 2)] == [b"before", b"after"]

        # A topic that Reach creates meanwhile gets the replication of the whole cluster.
        live_brokers = cluster.env["REACH_KAFKA"].partition(",")[2]
        await create_topics(ConnectionSettings(kafka=live_brokers), ["created"], partitions=3, retention_s=60)
        admin = AdminClient({"bootstrap.servers": live_brokers, "log_level": 0})
        metadata = admin.list_topics(timeout=30)
        assert len(metadata.brokers) == 2
        assert [len(partition.replicas) for partition in metadata.topics["created"].partitions.values()] == [3] * 3
        [config] = admin.describe_configs([ConfigResource("topic", "created")]).values()
        assert config.result()["min.insync.replicas"].value == "2"
    with pytest.raises(Conflict, match="3 broker"):
        Services(tmp_path, environ=environ).start()
