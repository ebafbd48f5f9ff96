"""Two environments on one set of secured servers: the shop in the default environment, and `staging`."""

import asyncio
import json
import os
import secrets
import shlex
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from urllib.parse import urlsplit

import psycopg
import pytest
import redis
import trustme
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic
from redis.backoff import NoBackoff
from redis.retry import Retry

from reach.dev.process import Process, is_http_ready, wait_all_ready
from reach.dev.services import KAFKA_ADMIN_VARIABLES
from reach.dev.stack import PLATFORM_WORKERS, Stack
from reach.kafka import admin_requests, shard_reader
from reach.kafka.admin import open_admin
from reach.kafka.login_errors import find_login_error
from reach.protocol.errors import Forbidden, ReachError, Unauthenticated
from reach.protocol.keys import Keyring, derive_admin_key, parse_identity
from reach.runtime.settings import ConnectionSettings
from reach.settings import Settings
from reach_agent import AsyncReachClient, Plan, ReachClient
from support.automations import apply_sections, preserve_automations
from support.platform import create_unique_name, find_free_port, send_http_request
from support.secured_platform import SecuredPlatform
from support.teams import create_connector_team
from support.waiting import wait_until
from support.webhooks import start_webhook_coordinator

STOCK = ("inventory.stock.query", {"sku": "P-1000"})
NEXT_SECRET = secrets.token_hex(32)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    directory = tmp_path_factory.mktemp("secured") / "a stack"
    unset_env = {"REACH_ENVIRONMENT": "", "REACH_KAFKA": "", "REACH_POSTGRES": "", "REACH_REDIS": ""}
    with Stack(directory, env=unset_env, usual_ports=False, secure=True) as stack:
        yield SecuredPlatform(stack)


@pytest.fixture(scope="module")
def staging(shop, tmp_path_factory):
    """An environment after the first step of a secret rotation: it already accepts NEXT_SECRET."""
    servers = shop.stack.services.env
    with psycopg.connect(servers["REACH_POSTGRES"], autocommit=True, sslrootcert=servers["REACH_CA_FILE"]) as server:
        server.execute("create database staging")
    env = {
        **servers,
        "REACH_POSTGRES": urlsplit(servers["REACH_POSTGRES"])._replace(path="/staging").geturl(),
        "REACH_ENVIRONMENT": "staging",
        "REACH_OTHER_SECRETS": NEXT_SECRET,
        "REACH_RUNTIME__LEASE": "3m",  # A running job must outlast its only hub's restart, however slow.
    }
    with Stack(tmp_path_factory.mktemp("staging"), examples=False, env=env, usual_ports=False) as stack:
        yield SecuredPlatform(stack)


def build_settings(platform, **changes):
    names = ("url", "kafka", "postgres", "redis", "secret")
    return Settings(
        **{**{name: platform.env[f"REACH_{name.upper()}"] for name in names}, **platform.client_settings, **changes}
    )


def send_admin_request(platform, request):
    async def send_request():
        admin = dict(zip(("username", "password"), map(platform.env.get, KAFKA_ADMIN_VARIABLES), strict=True))
        async with open_admin(build_settings(platform, kafka_admin=admin).as_kafka_admin()) as client:
            return await admin_requests.send_request(client, request)

    return asyncio.run(send_request())


def get_quota(platform, key):
    entries = send_admin_request(
        platform, admin_requests.DescribeQuotas([("user", 0, platform.derive_kafka_login(key)[0])], True)
    ).entries
    return {name: value for _, values in entries for name, value in values}


def get_login_error(platform, key, **changes):
    settings = {"kafka": platform.env["REACH_KAFKA"], "key": key, **platform.client_settings, **changes}
    return asyncio.run(find_login_error(ConnectionSettings(**settings)))


def get_platform_key(platform):
    return Keyring(platform.env["REACH_SECRET"]).platform_key


@pytest.fixture
def untrusted_ca(tmp_path):
    """The path of a CA certificate that signed none of the servers' certificates."""
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    return tmp_path / "other.pem"


def test_the_shop_reads_writes_and_runs_plans_with_every_party_under_its_own_user(shop):
    with shop.create_client() as client:
        ctx, plan = client.begin(), Plan()
        plan.step("look", *STOCK)
        plan.step("hold", "stock.reserve", {"sku": "P-1001", "quantity": 1})
        assert ctx.invoke(*STOCK).payload["available"] == 42
        assert ctx.run(plan).status == "ok"
    connector = shop.stack.workers["shop"].env
    assert parse_identity(connector["REACH_KEY"])[:2] == ("connector", "shop")
    private = {shop.env[name] for name in ("REACH_SECRET", "REACH_KAFKA_ADMIN__PASSWORD")}
    assert private.isdisjoint(connector.values())


def test_commands_work_from_the_env_file_and_beside_it(shop, tmp_path):
    reach = shlex.join([sys.executable, "-m", "reach"])
    clean_env = {name: value for name, value in os.environ.items() if not name.startswith("REACH_")}
    clean_env["XDG_STATE_HOME"] = str(tmp_path)
    (tmp_path / ".reach").symlink_to(shop.stack.directory)
    key = shop.stack.workers["shop"].env["REACH_KEY"]
    scripts = [
        f"set -a; . .reach/env; cd /; {reach} migrate",
        f"REACH_KEY={key} {reach} connector verify --json",
        f"REACH_KEY={key} {reach} key kafka-login",
    ]
    run_command = partial(
        subprocess.run, shell=True, cwd=tmp_path, env=clean_env, capture_output=True, text=True, timeout=120
    )
    with ThreadPoolExecutor() as pool:
        _, verified, login = completed = list(pool.map(run_command, scripts))
    assert [item.returncode for item in completed] == [0, 0, 0], [item.stdout + item.stderr for item in completed]
    assert {check["result"] for check in json.loads(verified.stdout)} == {"passed"}
    assert tuple(json.loads(login.stdout).values())[:2] == shop.derive_kafka_login(key)


def test_the_webhook_announces_an_approval_that_can_then_be_decided(shop):
    _, key = shop.create_agent("tool:stock.reserve;approval:required")
    with ExitStack() as cleanup:
        bodies = start_webhook_coordinator(shop, cleanup)
        intent = {"tool": "stock.reserve", "params": {"sku": "P-1001", "quantity": 1}, "background": True}
        pending = shop.call_api("POST", "/v1/intents", intent, key, wait=30)
        event = json.loads(wait_until(lambda: next((body for body in bodies if pending["reach_id"] in body), None)))
    assert (event["type"], event["data"]["params"]) == ("approval.requested", intent["params"])
    decision = {"id": pending["reach_id"], "approved": True, "expected_state": event["data"]["state_token"]}
    assert shop.call_api("POST", "/v1/approvals", decision)["changed"]
    assert shop.call_api("GET", "/v1/intents", key=key, id=pending["id"], wait=30)["status"] == "ok"


def test_an_agent_can_take_a_result_shard_that_no_other_agent_may_read(shop, monkeypatch):
    monkeypatch.setattr(shard_reader, "MOVE_THRESHOLD", 1)

    async def read_until_sharded():
        async with asyncio.timeout(60), shop.create_client(client_class=AsyncReachClient) as client:
            shards = client._transport._client._shards
            while not (name := shards.current.name):
                assert (await client.begin().invoke(*STOCK)).ok
                await asyncio.sleep(0.05)
            assert (await client.begin().invoke(*STOCK)).ok
            return name

    name = asyncio.run(read_until_sharded())
    with shop.open_kafka_connection(shop.create_principal("agent", "shop_a")) as other_agent:
        assert not other_agent.can_read(shop.topics.get_results_topic(name))
    # A connector's user may describe the shard, but not read it. Such a user must never be sent results there.
    settings = ConnectionSettings(
        kafka=shop.env["REACH_KAFKA"], key=shop.create_principal("connector", "describer"), **shop.client_settings
    )
    with pytest.raises(ReachError, match="TopicAuthorizationFailed"):
        asyncio.run(shard_reader.ShardReader(settings, "shop_agent", pytest.fail)._open_shard(name))


def test_an_agent_may_only_send_intents_and_read_its_own_results(shop):
    topics, key = shop.topics, shop.create_principal("agent", "shop")  # Its name is a prefix of shop_agent.
    others = [
        topics.get_results_topic("shop_agent"),
        topics.get_invocations_topic("shop"),
        topics.catalog,
        topics.commands,
        topics.steps,
    ]
    all_topics = [topics.intents, topics.get_results_topic("shop"), *others, topics.dead_letters]
    with shop.open_kafka_connection(key) as agent:
        assert list(filter(agent.can_read, all_topics)) == [topics.get_results_topic("shop")]
        assert list(filter(agent.can_write, all_topics)) == [topics.intents]
        assert agent.list_topics() == {topics.intents, topics.get_results_topic("shop")}
        assert not agent.can_use_group(topics.get_group_id("router"))
    assert get_quota(shop, key) == {"producer_byte_rate": 4 * 2**20, "consumer_byte_rate": 64 * 2**20}


def test_a_first_registration_makes_a_user_that_reads_only_its_own_invocations(shop):
    tool = {"tool_id": "sho.get", "description": "Gets.", "method": "GET", "endpoint": "/"}
    manifest = {"service_name": "sho", "version": "1.0.0", "base_url": shop.env["SHOP_URL"], "tools": [tool]}
    topics, key = shop.topics, shop.call_api("POST", "/connector/register", manifest)["key"]
    own = topics.list_service_topics("sho")  # `sho` is a prefix of `shop`.
    replies = [topics.get_results_topic("shop_agent"), topics.steps, topics.dead_letters]
    all_topics = [*own, *replies, *topics.list_service_topics("shop"), topics.intents, topics.commands, topics.catalog]
    groups = [
        *(topics.get_connector_group_id(name, "1.0.0") for name in ("sho", "shop")),
        topics.get_group_id("router"),
    ]
    with shop.open_kafka_connection(key) as connector:
        assert list(filter(connector.can_read, all_topics)) == own
        assert list(filter(connector.can_write, all_topics)) == [*own, *replies]
        assert list(filter(connector.can_use_group, groups)) == groups[:1]
        assert get_quota(shop, key)["producer_byte_rate"] == 32 * 2**20
        shop.call_api("POST", "/v1/principals/sho/revoke", {})
        assert not any([*map(connector.can_read, own), *map(connector.can_write, replies)])
        assert not connector.can_use_group(groups[0])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda shop, _: {"key": shop.env["SHOP_AGENT_KEY"][:-4] + "zzzz"}, "refuses the user reach.agent.shop_agent"),
        (lambda shop, _: {"environment": "other"}, "REACH_ENVIRONMENT"),
        (lambda _, untrusted_ca: {"ca_file": untrusted_ca}, "certificate .* is not trusted"),
        (lambda shop, _: {"kafka": shop.env["REACH_KAFKA"].replace("127.0.0.1", "localhost")}, "Hostname mismatch"),
        (lambda *_: {"kafka_scram": False}, "set REACH_KAFKA_SCRAM=true"),
    ],
)
def test_agent_login_error_names_its_cause(shop, untrusted_ca, change, cause):
    settings = {"key": shop.env["SHOP_AGENT_KEY"], "kafka": shop.env["REACH_KAFKA"], **shop.client_settings}
    settings |= change(shop, untrusted_ca)
    with ReachClient(f"kafka://{settings.pop('kafka')}", **settings) as client, pytest.raises(ReachError, match=cause):
        client.begin().invoke(*STOCK)


def test_another_kafka_library_needs_only_the_login_and_the_authority(shop):
    user, password = shop.derive_kafka_login(shop.env["SHOP_AGENT_KEY"])
    tls = {"security.protocol": "SASL_SSL", "ssl.ca.location": shop.env["REACH_CA_FILE"]}
    login = {"sasl.mechanism": "SCRAM-SHA-512", "sasl.username": user, "sasl.password": password}
    producer = Producer({"bootstrap.servers": shop.env["REACH_KAFKA"], "enable.idempotence": True, **tls, **login})
    errors = []
    producer.produce(shop.topics.intents, b"{}", on_delivery=lambda error, _: errors.append(error))
    assert (producer.flush(30), errors) == (0, [None])


def test_agent_with_wrong_kafka_user_gets_error_naming_the_topic(shop):
    user, password = shop.derive_kafka_login(shop.create_agent()[1])
    with (
        shop.create_client(kafka_username=user, kafka_password=password) as client,
        pytest.raises(Forbidden, match=r"may not read reach\.results\.shop_agent"),
    ):
        client.begin().invoke(*STOCK)


def test_connector_refused_by_kafka_exits_with_the_cause(shop):
    worker, (user, password) = shop.stack.workers["shop"], shop.derive_kafka_login(shop.env["SHOP_AGENT_KEY"])

    def run_command(password):
        env = {**worker.env, "REACH_KAFKA_USERNAME": user, "REACH_KAFKA_PASSWORD": password}
        completed = subprocess.run(worker.command, env=env, capture_output=True, text=True, timeout=60)
        assert completed.returncode == 1
        return completed.stderr

    with ThreadPoolExecutor() as pool:
        wrong_password, no_acl = pool.map(run_command, ["wrong", password])
    assert f"refuses the user {user} or its password" in wrong_password
    assert "may not read reach.invocations.shop" in no_acl


def test_postgres_and_redis_take_only_tls_and_their_certificates_are_checked(shop, untrusted_ca):
    def connect_postgres(url):
        with psycopg.connect(url) as connection:
            return connection.pgconn.ssl_in_use

    def ping_redis(url):
        with redis.Redis.from_url(url, retry=Retry(NoBackoff(), 0)) as client:
            return client.ping()

    for name, connect, plaintext_replacement in [
        ("postgres", connect_postgres, ("verify-full", "disable")),
        ("redis", ping_redis, ("ss:", "s:")),
    ]:
        url, errors = shop.env[f"REACH_{name.upper()}"], (psycopg.OperationalError, redis.ConnectionError)
        assert connect(build_settings(shop).get_required(name)) is True
        with pytest.raises(errors, match="certificate verify failed"):
            connect(build_settings(shop, ca_file=untrusted_ca).get_required(name))
        with pytest.raises(errors, match=r"not match host name|Hostname mismatch"):
            connect(build_settings(shop, **{name: url.replace("127.0.0.1", "localhost")}).get_required(name))
        with pytest.raises(errors, match=r"no encryption|reset by peer|closed by server"):
            connect(url.replace(*plaintext_replacement))


def test_revocation_applies_to_open_connections(shop):
    name, key = shop.create_agent("resource:stock")
    with (
        shop.open_kafka_connection(key) as agent,
        shop.create_client(key) as client,
        shop.create_client(key, "http") as over_http,
    ):
        assert [item.begin().invoke(*STOCK).status for item in (client, over_http)] == ["ok", "ok"]
        assert agent.can_write(shop.topics.intents)
        assert agent.can_read(shop.topics.get_results_topic(name))
        shop.call_api("POST", f"/v1/principals/{name}/revoke", {})
        assert not agent.can_write(shop.topics.intents)
        assert not agent.can_read(shop.topics.get_results_topic(name))
        with pytest.raises(ReachError, match="TopicAuthorizationFailed"):
            client.begin().invoke(*STOCK)
        with pytest.raises(Unauthenticated, match="revoked"):
            over_http.begin().invoke(*STOCK)
    assert isinstance(get_login_error(shop, key), Unauthenticated)
    assert get_quota(shop, key) == {}


def test_records_are_processed_after_a_temporary_acl_denial(shop):
    """An ACL temporarily denies the router's reads of the intents topic."""
    user = shop.derive_kafka_login(get_platform_key(shop))[0]
    topic, literal, read, deny = 2, 3, 3, 2
    acl = (topic, shop.topics.intents, literal, f"User:{user}", "*", read, deny)
    with shop.create_client() as client, shop.open_kafka_connection(get_platform_key(shop)) as router:
        send_admin_request(shop, admin_requests.CreateAcls([acl]))
        try:
            wait_until(lambda: not router.can_read(shop.topics.intents))
            time.sleep(3)  # Wait for the router's last long poll to end.
            calls = [client.begin().invoke(*STOCK, wait=0.1, ttl_s=120) for _ in range(12)]
            assert {call.status for call in calls} == {"pending"}
        finally:
            send_admin_request(shop, admin_requests.DeleteAcls([acl]))
        assert {client.result(call.id, wait=30).status for call in calls} == {"ok"}


def test_a_trigger_reads_its_topic_once_the_owner_grants_it(shop):
    (agent, key), topic = shop.create_agent(), create_unique_name("erp.orders")
    config = {"bootstrap.servers": shop.env["REACH_KAFKA"], "ssl.ca.location": shop.env["REACH_CA_FILE"]}
    config |= {"security.protocol": "SASL_SSL", "sasl.mechanism": "SCRAM-SHA-512"}
    config |= zip(("sasl.username", "sasl.password"), map(shop.env.get, KAFKA_ADMIN_VARIABLES), strict=True)
    admin, producer = AdminClient(config), Producer(config)
    admin.create_topics([NewTopic(topic, 1, 1)])[topic].result(20)
    with preserve_automations(shop), shop.create_client(key, url=shop.url) as client:
        apply_sections(shop, {"triggers": [{"name": agent, "agent": agent, "source": {"topic": topic}}]})
        error = f"Grant the platform's Kafka user Read on the topic {topic}."
        wait_until(lambda: error in [row["error"] for row in shop.call_api("GET", "/v1/triggers")])
        producer.produce(topic, b'{"order": 1}')
        assert producer.flush(30) == 0
        user, resource_type, literal, read, allow = shop.derive_kafka_login(get_platform_key(shop))[0], 2, 3, 3, 3
        acl = (resource_type, topic, literal, f"User:{user}", "*", read, allow)
        send_admin_request(shop, admin_requests.CreateAcls([acl]))
        assert next(client.events(wait=60)).data == {"order": 1}
    admin.delete_topics([topic])[topic].result(20)  # Another test lists the topics that the platform's user sees.


def test_an_old_key_loses_its_kafka_user_when_its_grace_ends(shop):
    name, old = shop.create_agent()
    new = shop.call_api("POST", f"/v1/principals/{name}/rotate", {"grace_s": 0.5})["key"]
    wait_until(lambda: get_login_error(shop, old), interval_s=0.2)
    assert get_login_error(shop, new) is None


def test_environments_are_isolated_even_with_the_same_agent_name(shop, staging):
    keys = {platform: platform.create_principal("agent", "twin") for platform in (shop, staging)}
    shop.call_api("POST", "/v1/policy", {"rule": "agent:twin;resource:stock;rate:9/m"})
    with shop.create_client(keys[shop]) as shop_client, staging.create_client(keys[staging]) as staging_client:
        assert shop_client.begin().invoke(*STOCK, id="same").status == "ok"
        assert staging_client.begin().invoke(*STOCK, id="same").status == "no_match"
    for one, other in [(shop, staging), (staging, shop)]:
        for key in (keys[one], get_platform_key(one)):
            with one.open_kafka_connection(key) as client:
                assert {topic.partition("reach.")[0] for topic in client.list_topics()} == {one.topics.prefix[:-6]}
                assert not client.can_read(other.topics.get_results_topic("twin"))
                assert not client.can_write(other.topics.intents)
                assert not client.can_use_group(other.topics.get_group_id("router"))
        assert send_http_request("GET", other.url + "/v1/whoami", keys[one])[0] == 401
    staging.call_api("POST", "/v1/principals/twin/revoke", {})
    assert [get_login_error(item, keys[item]) is None for item in (shop, staging)] == [True, False]
    staging.run_cli("console")
    with redis.Redis.from_url(build_settings(shop).get_required("redis"), decode_responses=True) as shared:
        stored = shared.keys()
    assert {name.partition("reach.")[0] for name in stored} == {"", "staging."}
    assert [name.partition("rate:")[0] for name in stored if name.endswith(":twin")] == ["reach."]


def test_hub_without_kafka_admin_returns_the_commands_to_run(shop):
    port, name = find_free_port(), create_unique_name("agent")
    env = {key: value for key, value in shop.build_environment().items() if key not in KAFKA_ADMIN_VARIABLES}
    env["REACH_HUB__LISTEN"] = f"127.0.0.1:{port}"

    def post_principal(path, **body):
        return json.loads(
            send_http_request("POST", f"http://127.0.0.1:{port}/v1/principals{path}", env["REACH_ADMIN_KEY"], body)[1]
        )

    command = shop.stack.workers["hub"].command
    with Process("second-hub", command, shop.stack.directory, env=env, ready=partial(is_http_ready, port)):
        added = post_principal("", kind="agent", name=name)
        instructions = added["kafka_create"]
        assert (instructions["user"], instructions["password"]) == shop.derive_kafka_login(added["key"])
        assert shop.run_cli("key", "kafka-users", name).stdout.splitlines() == [
            f"# {instructions['user']}",
            *instructions["commands"],
        ]
        wait_until(lambda: not get_login_error(shop, added["key"]), interval_s=0.2)  # The first hub has seen the key.
        rotated = post_principal(f"/{name}/rotate")
        assert rotated["kafka_create"]["user"] == shop.derive_kafka_login(rotated["key"])[0]
        assert [item["user"] for item in rotated["kafka_remove_after_grace"]] == [instructions["user"]]
        revoked = post_principal(f"/{name}/revoke", key_id=parse_identity(added["key"]).key_id)
        assert revoked["kafka_remove"] == rotated["kafka_remove_after_grace"]


@contextmanager
def generate_traffic(team):
    """Alternate reads and writes during the block, for at most three minutes. Yields the list of their results."""
    results, stop, deadline = [], threading.Event(), time.monotonic() + 180

    def send_calls():
        while not stop.wait(0.05) and time.monotonic() < deadline:
            results.extend(team.call(action, wait=60) for action in ("get", "put"))

    with ThreadPoolExecutor(1) as pool:
        calling = pool.submit(send_calls)
        try:
            yield results
        finally:
            stop.set()
    calling.result()


def restart_with_secret(platform, secret, *others):
    """Restart the workers with `secret` and `others`. Each has one replica, so calls wait for the restart."""
    changed = {
        "REACH_SECRET": secret,
        "REACH_OTHER_SECRETS": ",".join(others),
        "REACH_ADMIN_KEY": derive_admin_key(secret),
    }
    platform.env.update(changed)
    workers = [platform.stack.workers[name] for name in PLATFORM_WORKERS]

    def restart_worker(worker):
        worker.env.update(changed)
        worker.stop()
        worker.start(wait=False)

    with ThreadPoolExecutor(len(workers)) as pool:
        list(pool.map(restart_worker, workers))
    wait_all_ready(workers)


def test_the_secret_and_every_key_rotate_under_traffic_with_work_left_open(staging, tmp_path):
    old_secret, old_platform_key = staging.env["REACH_SECRET"], get_platform_key(staging)
    job_may_end = threading.Event()
    with create_connector_team(staging, tmp_path) as team, ExitStack() as clients:
        team.backend.respond = lambda request: request.action == "job" and not job_may_end.wait(120)
        writes = [team.build_tool(action, method="POST") for action in ("put", "pay")]
        path = team.register("1.0.0", team.build_tool("get"), team.build_tool("job", job=True, timeout_s=150), *writes)
        staging.call_api("POST", "/v1/policy", {"rule": f"agent:{team.agent};tool:{team.name}.pay;approval:required"})
        [old_worker], old_client, old_keys = team.run_workers(path), team.client, [team.key, team.agent_key]
        plan = Plan(sequential=True)
        for action in ("pay", "get"):
            plan.step(action, f"{team.name}.{action}")
        pending, job = team.call("pay"), old_client.begin().submit(f"{team.name}.job")
        planned = old_client.begin().submit(plan)
        wait_until(lambda: team.backend.get_requests("job") and len(staging.call_api("GET", "/v1/approvals")) == 2)

        with generate_traffic(team) as results:

            def wait_for_more_results():
                initial_count = len(results)
                wait_until(lambda: len(results) >= initial_count + 4, 60)

            wait_for_more_results()
            restart_with_secret(staging, NEXT_SECRET, old_secret)
            wait_for_more_results()
            job_may_end.set()
            assert job.result(60).status == "ok"

            refused = staging.run_cli("key", "check-secret", "--json", check=False)
            outdated_names = {item["name"] for item in json.loads(refused.stdout)}
            assert (refused.returncode, outdated_names >= {team.name, team.agent}) == (1, True)
            new = {
                name: staging.call_api("POST", f"/v1/principals/{name}/rotate", {})["key"] for name in outdated_names
            }
            wait_for_more_results()
            team.key = new[team.name]
            team.run_workers(path)
            old_worker.stop()
            team.client = clients.enter_context(staging.create_client(new[team.agent]))
            wait_for_more_results()
            assert staging.call_api("POST", "/v1/secret/check") == []
            restart_with_secret(staging, NEXT_SECRET)
            wait_for_more_results()

        for approval in staging.call_api("GET", "/v1/approvals"):
            staging.call_api("POST", "/v1/approvals", {"id": approval["reach_id"], "approved": True})
        wait_until(lambda: len(team.backend.get_requests("pay")) == 2)
        for item in (pending, planned, job):
            wait_until(lambda item=item: team.client.result(item.id).status == "ok")
        wait_until(
            lambda: pending.reach_id in json.dumps(staging.call_api("GET", "/v1/calls", status="ok", tool=pending.tool))
        )
    assert {result.status for result in results} == {"ok"}
    assert [len(team.backend.get_requests(action)) for action in ("put", "pay", "job")] == [len(results) // 2, 2, 1]
    for key in (*old_keys, old_platform_key):
        assert isinstance(wait_until(partial(get_login_error, staging, key), interval_s=0.2), Unauthenticated)
    for key in (*old_keys, derive_admin_key(old_secret)):
        assert send_http_request("GET", staging.url + "/v1/whoami", key)[0] == 401


def test_apply_creates_and_removes_the_kafka_user_of_an_issued_key(shop):
    def apply_files(**files):
        return shop.call_api("POST", "/v1/configuration", {"files": files, "prune": True, "issue_keys": True})

    exported = json.dumps(shop.call_api("GET", "/v1/configuration"))
    [added] = apply_files(exported=exported, new="agents: [{name: declared}]")["added"]
    with shop.open_kafka_connection(added["key"]) as agent:
        assert agent.can_read(shop.topics.get_results_topic("declared"))
        assert [change["name"] for change in apply_files(exported=exported)["diff"]] == ["declared"]
        assert not agent.can_write(shop.topics.intents)
