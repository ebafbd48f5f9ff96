import json
import time

import psycopg
import pytest
from confluent_kafka.admin import AdminClient, NewTopic
from structlog.testing import capture_logs

from reach.kafka.publisher import Publisher
from reach.protocol.errors import Unavailable
from reach.protocol.keys import Keyring
from reach.protocol.messages import MessageSigner
from reach.settings import Settings
from reach.storage.catalog.follower import CatalogFollower
from support.platform import create_unique_name, send_http_request
from support.raw_kafka import RawAgent
from support.waiting import wait_until

RESERVE = {"tool": "stock.reserve", "params": {"sku": "P-1018", "quantity": 1}}
DENY = {"effect": "deny", "role": ["*"], "resource": ["*"]}


def store_catalog_item(platform, key, item):
    """Store an item as a hub of another version would. The running hub publishes it."""
    with psycopg.connect(platform.env["REACH_POSTGRES"]) as connection:
        connection.execute("select pg_advisory_xact_lock(1, 1)")
        [revision] = connection.execute(
            "update catalog set revision = revision + 1 where key = 'head' returning revision"
        ).fetchone()
        connection.execute(
            "insert into catalog (key, revision, item) values (%s, %s, %s)", [key, revision, json.dumps(item)]
        )


def test_an_unreadable_rule_stops_decisions_and_readiness_until_it_is_removed(platform):
    def get_readiness():
        processes = [platform.stack.workers[name].is_ready() for name in ("hub", "router", "coordinator")]
        return [*processes, send_http_request("GET", platform.url + "/readyz")[0] == 200]

    with RawAgent(platform, *platform.create_agent("tool:stock.reserve;approval:none")) as agent:
        store_catalog_item(
            platform, "rule/0123456789ab", DENY | {"agent": [agent.name], "window": "mon-sun Mars/Olympus"}
        )
        try:
            wait_until(lambda: not any(get_readiness()), 10)
            agent.produce_intent(agent.encode_intent("held", **RESERVE))
            time.sleep(1)
            assert agent.results.poll_records(10) == []
            assert "Mars/Olympus" in platform.call_api("GET", "/v1/policy")[0]["rule"]
        finally:
            send_http_request(
                "POST", platform.url + "/v1/policy/remove", platform.env["REACH_ADMIN_KEY"], {"rule": "0123456789ab"}
            )
        wait_until(lambda: all(get_readiness()))
        assert agent.wait_for_final_result("held")["status"] == "ok"


class CatalogTopic:
    """A catalog topic without a platform."""

    def __init__(self, settings):
        self.settings, self.signer, self.revision = settings, settings.build_signer(), 0

    async def publish(self, items, signer=None):
        self.revision += 1
        signer, publisher = signer or self.signer, Publisher(self.settings)
        values = {
            key: json.dumps({"key": key, "revision": self.revision, "item": item}).encode()
            for key, item in (items | {"head": None}).items()
        }
        try:
            await publisher.publish_messages(
                signer.sign_event(b"reach.catalog", signer.topics.catalog, *pair) for pair in values.items()
            )
        finally:
            await publisher.close()


@pytest.fixture
def topic(services):
    settings = Settings(kafka=services.env["REACH_KAFKA"], secret="s" * 32, environment=create_unique_name("catalog"))
    admin = AdminClient({"bootstrap.servers": settings.kafka})
    admin.create_topics([NewTopic(settings.topics.catalog, 1)])[settings.topics.catalog].result()
    return CatalogTopic(settings)


async def test_each_kind_of_unreadable_record_fails_closed_until_it_is_replaced(topic):
    agent = {"kind": "agent", "name": "bot", "keys": {"k1": None}}
    await topic.publish({"principal/agent/bot": agent, "lesson/1": {"id": 1}})
    async with CatalogFollower(topic.settings, topic.signer) as follower:
        for key, unreadable, replacement in [
            ("rule/1", DENY | {"region": ["eu"]}, DENY),
            ("principal/agent/bot", agent | {"suspended": True}, agent),
            ("future/item", {"limit": 5000}, None),
            ("budget/refunds", {"limit": 5000}, None),
        ]:
            await topic.publish({key: unreadable})
            with pytest.raises(Unavailable, match=key):
                await follower.catch_up()
            assert (("agent", "bot") in follower.catalog.principals) == (not key.startswith("principal"))
            await topic.publish({key: replacement})
            await follower.catch_up()
        assert list(follower.catalog.rules) == ["1"]


async def test_records_of_a_dropped_secret_cause_no_warning_once_they_are_signed_again(topic):
    old_signer = MessageSigner(Keyring("o" * 32), topic.settings.topics)
    await topic.publish({f"rule/{index}": DENY for index in range(5)}, old_signer)
    await topic.publish({f"rule/{index}": DENY for index in range(5)})
    with capture_logs() as logs:
        assert len((await CatalogFollower(topic.settings, topic.signer).read_once()).rules) == 5
    assert logs == []
    await topic.publish({"rule/5": DENY, "rule/6": DENY}, old_signer)
    with capture_logs() as logs:
        assert len((await CatalogFollower(topic.settings, topic.signer).read_once()).rules) == 5
    assert [entry["log_level"] for entry in logs] == ["warning"]
