"""Records what this release stores while work is open. Run it in the release's own checkout:

    PYTHONPATH=tests .venv/bin/python -m end_to_end.upgrade.record NAME

It writes snapshots/NAME.json.xz. Copy that file here, and add NAME to RELEASES in test_upgrade.py.
"""

import base64
import json
import lzma
import secrets
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource, ConfigSource

from reach.dev import toolchain
from reach.dev.stack import Stack
from reach.protocol.intent import compute_reach_id
from reach_agent import Plan
from support.platform import PlatformHarness
from support.waiting import wait_until

BANK_CONNECTOR = Path(__file__).with_name("bank.py")
SNAPSHOTS = Path(__file__).with_name("snapshots")
SESSION, USER = "会话-1", {"id": "customer-7"}
CARD = "4111111111111111"


def build_plan(name, tool, **params):
    plan = Plan()
    hold = plan.step("hold", "bank.hold", {"name": name})
    plan.step("last", tool, {"name": name, **params}, after=hold)
    return plan


def wait_for_result(client, call_id, is_expected):
    return wait_until(lambda: is_expected(result := client.result(call_id)) and result, 90, interval_s=0.2)


def create_open_work(platform, effects):
    """Leave one of each kind of work open, and return the ids and keys that the test needs to finish it."""
    platform.run_cli("register", BANK_CONNECTOR, "--publish")
    connector_key = platform.call_api("POST", "/v1/principals/bank/rotate", {"kind": "connector"})["key"]
    agent, key = platform.create_agent("resource:bank;approval:none", "tool:bank.pay;approver:finance")
    with platform.create_client(key, "kafka") as client, platform.create_client() as shop_client:
        ctx = client.begin(SESSION, user=USER)
        with platform.create_process(
            "connector", "run", BANK_CONNECTOR, key=connector_key, BANK_EFFECTS=str(effects), BANK_FAULTY="1"
        ) as worker:
            assert ctx.invoke("bank.hold", {"name": "done"}, id="done").ok
            assert ctx.submit("bank.statement", id="statement").result(wait=60).ok
            ctx.invoke("bank.pay", {"name": "approval", "amount": 20.5, "card": CARD}, id="approval")
            shop_client.begin().invoke("refund.create", {"order_id": "SO-1002", "amount": 599}, id="refund")
            unknown = ctx.invoke("bank.wire", {"name": "unknown"})
            assert unknown.status == ctx.invoke("bank.transfer", {"name": "lookup"}, id="lookup").status == "unknown"
            for name in ("approved_plan", "rejected_plan"):
                ctx.submit(build_plan(name, "bank.pay", amount=3), id=name)
                wait_for_result(client, name, lambda result: result.status == "awaiting_approval")
            ctx.submit(build_plan("flagged_plan", "bank.wire"), id="flagged_plan")
            wait_for_result(client, "flagged_plan", lambda result: result.final)
            ctx.submit(build_plan("running_plan", "bank.settle"), id="running_plan")
            ctx.submit("bank.settle", {"name": "running_job"}, id="running_job")
            wait_until(lambda: effects.read_text().count("first part") == 2)
            for reach_id in (compute_reach_id(agent, "running_job"), compute_reach_id(agent, "running_plan") + ".last"):
                wait_until(lambda id=reach_id: platform.call_api("GET", "/v1/ledger/entry", id=id)["progress"])
            worker.kill()
        ctx.submit("bank.settle", {"name": "queued_job"}, id="queued_job")
    return {
        "agent": agent,
        "agent_key": key,
        "connector_key": connector_key,
        "unknown_id": unknown.id,
        "effects": effects.read_text(),
        "rules": platform.call_api("GET", "/v1/policy"),
    }


def encode_bytes(value):
    return None if value is None else base64.b64encode(value).decode()


def dump_kafka(address, prefix):
    """Return the settings and records of each topic that starts with `prefix`, and each group's offsets."""
    config = {"bootstrap.servers": address, "enable.auto.commit": False}
    admin, topics, partitions = AdminClient({"bootstrap.servers": address}), {}, []
    with closing(Consumer({**config, "group.id": "dump"})) as consumer:
        for name, topic in admin.list_topics(timeout=30).topics.items():
            if not name.startswith(prefix):
                continue
            [entries] = admin.describe_configs([ConfigResource("topic", name)]).values()
            dynamic_source = ConfigSource.DYNAMIC_TOPIC_CONFIG.value
            settings = {key: entry.value for key, entry in entries.result().items() if entry.source == dynamic_source}
            topics[name] = {"settings": settings, "partitions": []}
            for index in sorted(topic.partitions):
                partitions.append(partition := TopicPartition(name, index, 0))
                consumer.assign([partition])
                records = [consumer.poll(30) for _ in range(consumer.get_watermark_offsets(partition)[1])]
                assert [record.offset() for record in records] == list(range(len(records)))
                topics[name]["partitions"].append(
                    [
                        {
                            "key": encode_bytes(record.key()),
                            "value": encode_bytes(record.value()),
                            "headers": [(key, encode_bytes(value)) for key, value in record.headers() or ()],
                        }
                        for record in records
                    ]
                )
    groups = {}
    for group in admin.list_consumer_groups().result().valid:
        with closing(Consumer({**config, "group.id": group.group_id})) as consumer:
            committed = consumer.committed(partitions, 30)
        if offsets := [(item.topic, item.partition, item.offset) for item in committed if item.offset >= 0]:
            groups[group.group_id] = offsets
    return {"topics": topics, "groups": groups}


def record_snapshot(name):
    settings = {
        "REACH_ENVIRONMENT": f"release_{name}",
        "REACH_SECRET": secrets.token_hex(32),
        "REACH_RUNTIME__LEASE": "6",  # The killed worker's jobs are still running when the platform stops.
    }
    with (
        tempfile.TemporaryDirectory() as directory,
        Stack(Path(directory, "stack"), env=settings, usual_ports=False) as stack,
    ):
        effects = Path(directory, "effects")
        effects.touch()
        work = create_open_work(PlatformHarness(stack), effects)
        for process in reversed(stack.workers.values()):
            process.stop()
        dump = [toolchain.postgres("pg_dump"), "--no-owner", "--no-comments", stack.env["REACH_POSTGRES"]]
        snapshot = {
            "settings": {key: settings[key] for key in ("REACH_ENVIRONMENT", "REACH_SECRET")},
            "work": work,
            "postgres": subprocess.check_output(dump, text=True),
            **dump_kafka(stack.env["REACH_KAFKA"], settings["REACH_ENVIRONMENT"]),
        }
    (SNAPSHOTS / f"{name}.json.xz").write_bytes(lzma.compress(json.dumps(snapshot).encode()))


if __name__ == "__main__":
    record_snapshot(sys.argv[1])
