"""Restores the database and topics that each release left with open work, migrates them, and finishes that work."""

import base64
import json
import lzma
import subprocess
from collections import Counter
from contextlib import closing
from urllib.parse import urlsplit

import psycopg
import pytest
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from end_to_end.upgrade.record import BANK_CONNECTOR, CARD, SESSION, SNAPSHOTS, USER, wait_for_result
from reach.dev import toolchain
from reach.dev.stack import Stack
from reach.protocol.intent import compute_reach_id
from support.platform import PlatformHarness
from support.waiting import wait_until

pytestmark = pytest.mark.exclusive

RELEASES = ("4ab69ce", "dc26cae", "cf70edc")
# A snapshot eventually outlives any default retention.
RETENTION = {"REACH_RETENTION__HISTORY": "20000d", "REACH_RETENTION__LEDGER": "20000d"}
NEW_EFFECTS = [
    "pay approval 20.5",
    "pay approved_plan 3.0",
    "release rejected_plan",
    "release flagged_plan",
    "second part running_plan",
    "second part running_job",
    "first part queued_job",
    "second part queued_job",
]


def decode_bytes(text):
    return None if text is None else base64.b64decode(text)


def restore_kafka(address, snapshot):
    config = {"bootstrap.servers": address}
    admin, producer = AdminClient(config), Producer({**config, "enable.idempotence": True})
    topics = snapshot["topics"]
    new_topics = [NewTopic(name, len(topic["partitions"]), config=topic["settings"]) for name, topic in topics.items()]
    for creation in admin.create_topics(new_topics).values():
        creation.result()
    for name, topic in topics.items():
        for index, records in enumerate(topic["partitions"]):
            for record in records:
                headers = [(key, decode_bytes(value)) for key, value in record["headers"]]
                producer.produce(
                    name, decode_bytes(record["value"]), decode_bytes(record["key"]), index, headers=headers
                )
    assert producer.flush(60) == 0
    for group, offsets in snapshot["groups"].items():
        with closing(Consumer({**config, "group.id": group})) as consumer:
            consumer.commit(offsets=[TopicPartition(*offset) for offset in offsets], asynchronous=False)


def restore_postgres(server, snapshot):
    name = snapshot["settings"]["REACH_ENVIRONMENT"]
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"create database {name}")
    url = urlsplit(server)._replace(path=f"/{name}").geturl()
    command = [toolchain.postgres("psql"), "--quiet", "--set=ON_ERROR_STOP=1", url]
    subprocess.run(command, input=snapshot["postgres"].encode(), stdout=subprocess.DEVNULL, check=True)
    return url


@pytest.mark.parametrize("release", RELEASES)
def test_open_work_is_finished_after_an_upgrade(services, tmp_path, release):
    snapshot = json.loads(lzma.decompress((SNAPSHOTS / f"{release}.json.xz").read_bytes()))
    work, effects = snapshot["work"], tmp_path / "effects"
    effects.write_text(work["effects"])
    restore_kafka(services.env["REACH_KAFKA"], snapshot)
    url = restore_postgres(services.env["REACH_POSTGRES"], snapshot)
    env = {**services.env, **snapshot["settings"], **RETENTION, "REACH_POSTGRES": url, "REACH_RUNTIME__LEASE": "2"}

    with Stack(tmp_path / "stack", env=env, usual_ports=False) as stack:  # It runs `reach migrate` first.
        platform = PlatformHarness(stack)
        worker = platform.create_process(
            "connector", "run", BANK_CONNECTOR, key=work["connector_key"], BANK_EFFECTS=str(effects)
        )
        with (
            worker,
            platform.create_client(work["agent_key"], "kafka") as client,
            platform.create_client() as shop_client,
        ):
            check_stored_data(platform, client, work)
            finish_open_work(platform, client, shop_client, work)
        assert len(platform.call_erp("GET", "/effects")) == 1
        assert platform.call_api("GET", "/v1/dead-letters") == []

    assert Counter(effects.read_text().splitlines()) == Counter([*work["effects"].splitlines(), *NEW_EFFECTS])


def check_stored_data(platform, client, work):
    ctx = client.begin(SESSION, user=USER)
    assert ctx.invoke("bank.hold", {"name": "done"}, id="done").payload == {"effect": "hold done"}
    assert ctx.invoke("bank.hold", {"name": "other"}, id="done").error.code == "id_reused"
    repeated = ctx.invoke("bank.wire", {"name": "unknown"})
    assert (repeated.status, repeated.joined) == ("unknown", work["unknown_id"])

    # Use only the path, since this hub's port differs from the recorded one.
    payload_url = platform.call_api("GET", "/v1/intents/statement", key=work["agent_key"])["payload_url"]
    assert platform.call_api("GET", urlsplit(payload_url).path, key=work["agent_key"]) == {"text": "账" * 300_000}

    assert platform.call_api("GET", "/v1/policy") == work["rules"]
    assert "publish" in [record["action"] for record in platform.call_api("GET", "/v1/audit", service="bank")]
    platform.wait_for_recorder()
    trace = platform.run_cli("trace", compute_reach_id(work["agent"], "approval"), "--json").stdout
    assert "bank.pay" in trace
    assert CARD not in trace + json.dumps(platform.call_api("GET", "/v1/approvals"))


def finish_open_work(platform, client, shop_client, work):
    def get_id(call_id):
        return compute_reach_id(work["agent"], call_id)

    approver_key = platform.env["SHOP_APPROVER_KEY"]
    for reach_id in (get_id("approval"), get_id("approved_plan") + ".last", compute_reach_id("shop_agent", "refund")):
        platform.call_api("POST", "/v1/approvals", {"id": reach_id, "approved": True}, approver_key)
    platform.call_api(
        "POST", "/v1/approvals", {"id": get_id("rejected_plan") + ".last", "approved": False}, approver_key
    )
    for reach_id in (get_id(work["unknown_id"]), get_id("flagged_plan") + ".last"):
        platform.call_api("POST", "/v1/ledger/settle", {"id": reach_id, "happened": False})

    for call_id in ("approval", "lookup", "running_job", "queued_job", "approved_plan", "running_plan"):
        wait_for_result(client, call_id, lambda result: result.ok)
    for call_id in ("rejected_plan", "flagged_plan"):
        wait_for_result(client, call_id, lambda result: result.saga.state == "compensated")
    assert client.result(work["unknown_id"]).error.code == "did_not_happen"
    assert wait_until(lambda: shop_client.result("refund").payload)["amount"] == 599
