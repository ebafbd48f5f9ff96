import base64
import json

import psycopg
import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.record.default_records import _DefaultRecordBatchBuilderPy

from support.platform import send_http_request
from support.raw_kafka import RawAgent
from support.waiting import wait_until

STOCK = {"tool": "inventory.stock.query", "params": {"sku": "B20417"}}
READS = "resource:stock;action:read"


@pytest.fixture
def agent(platform):
    with RawAgent(platform, *platform.create_agent(READS)) as raw:
        yield raw


def test_a_signed_intent_from_another_client_comes_back_trimmed(platform, agent):
    value, traceparent = agent.encode_intent("a1", session="chat-17", **STOCK), f"00-{'a' * 32}-{'b' * 16}-01"
    agent.produce_intent(value, [("reach-signature", agent.compute_signature(value)), ("traceparent", traceparent)])
    result, record = agent.results.wait_for_record(lambda result: result["id"] == "a1")

    full_reply = platform.call_erp("POST", "/stock/lookup", {"sku": "B20417"})
    assert len(full_reply) == 40
    assert result["payload"] == {
        "available": full_reply["available_qty"],
        **{k: full_reply[k] for k in ("sku", "warehouse", "bin")},
    }
    assert (result["status"], result["final"], result["version"], record.key()) == ("ok", True, "1.0.0", b"a1")
    assert result["timings"].keys() == {"to_router_ms", "platform_ms", "tool_ms"}
    headers = dict(record.headers())
    assert (headers["ce_specversion"], headers["traceparent"][:35]) == (b"1.0", traceparent[:35].encode())

    status, fetched = send_http_request("GET", f"{platform.url}/v1/intents/a1", agent.key, wait=20)
    assert (status, json.loads(fetched)["payload"]) == (200, result["payload"])
    wait_until(lambda: "inventory.stock.query" in platform.run_cli("trace", result["reach_id"], check=False).stdout)


def test_a_record_that_cannot_be_attributed_is_a_dead_letter_and_its_neighbours_are_served(platform, agent):
    good = agent.encode_intent("forged", **STOCK)
    unknown_agent_value = good.replace(agent.name.encode(), b"nobody")
    bad = {
        "not json": (b'{"id": ', None, "malformed"),
        "not utf-8": (b"\xff\xfe", None, "malformed"),
        "null": (None, [], "malformed"),
        "a list": (b"[1]", None, "malformed"),
        "deep": (b"[" * 5000, None, "malformed"),
        "no header": (good, [], "unsigned"),
        "null header": (good, [("reach-signature", None)], "unsigned"),
        "binary header": (good, [("reach-signature", b"\xff\x00")], "bad_signature"),
        "another's key": (
            good,
            [("reach-signature", agent.compute_signature(good, platform.create_agent()[1]))],
            "bad_signature",
        ),
        "claims an admin": (good, [("reach-signature", "0" * 64), ("reach-sent-by", "admin")], "bad_signature"),
        "unknown agent": (unknown_agent_value, None, "unknown_agent"),
        "no id": (agent.encode_intent(None, **STOCK), None, "bad_id"),
    }
    offsets = {}
    for name, (value, headers, _) in bad.items():
        offsets[name] = agent.produce_intent(value, headers)
        agent.produce_intent(agent.encode_intent(f"after {name}", **STOCK))
    assert {name: agent.wait_for_dead_letter(at)["reason"] for name, at in offsets.items()} == {
        k: v[2] for k, v in bad.items()
    }
    assert {agent.wait_for_final_result(f"after {name}")["status"] for name in bad} == {"ok"}
    assert base64.b64decode(agent.wait_for_dead_letter(offsets["no header"])["value"]) == good
    assert all(result["id"] != "forged" for result, _ in agent.results.records)


def test_an_authentic_but_invalid_intent_gets_a_result_that_names_the_cause(agent):
    nested = json.loads("[" * 40 + "]" * 40)
    cases = {
        "unknown_tool": ("no_match", agent.encode_intent("unknown_tool", tool="no.such.tool")),
        "bad_intent": ("invalid", agent.encode_intent("bad_intent", tol="x")),
        "too_large": ("invalid", agent.encode_intent("too_large", tool="x", params={"x": "y" * 2_000_000})),
        "stale_time": ("invalid", agent.encode_intent("stale_time", time="2020-01-01T00:00:00Z", **STOCK)),
        "debug_only": ("denied", agent.encode_intent("debug_only", draft=True, **STOCK)),
        "not_allowed": ("denied", agent.encode_intent("not_allowed", tool="price.query")),
        "bad_parameters": ("invalid", agent.encode_intent("bad_parameters", tool=STOCK["tool"], params={"sku": None})),
    }
    for _, value in cases.values():
        agent.produce_intent(value)
    agent.produce_intent(agent.encode_intent("nested", tool="x", params={"x": nested}))
    agent.produce_intent(
        agent.encode_intent("huge number", tool="x", params={"x": 0.5}).replace(b": 0.5}", b": 1e99999}")
    )
    results = {code: agent.wait_for_final_result(code) for code in cases}
    assert {r["error"]["code"]: r["status"] for r in results.values()} == {
        code: case[0] for code, case in cases.items()
    }
    assert "32 levels" in agent.wait_for_final_result("nested")["error"]["message"]
    assert agent.wait_for_final_result("huge number")["status"] == "invalid"


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
def test_any_compression_and_odd_headers_are_served(platform, codec):
    with RawAgent(platform, *platform.create_agent(READS), **{"compression.type": codec}) as agent:
        value = agent.encode_intent("a1", text="padding " * 200, purpose=None, **STOCK)
        unusual_headers = [("reply_to", "elsewhere"), ("traceparent", b"\xff"), ("empty", None)]
        agent.produce_intent(value, [*unusual_headers, ("reach-signature", agent.compute_signature(value).upper())])
        assert agent.wait_for_final_result("a1")["status"] == "ok"


async def test_an_undecodable_batch_loses_no_other_record(platform, agent):
    class NotUtf8(str):
        def encode(self, *_):
            return b"\xff\xfe"

    producer = AIOKafkaProducer(bootstrap_servers=platform.env["REACH_KAFKA"])
    await producer.start()
    try:
        for number in range(12):
            if number == 4:
                batch = producer.create_batch()
                batch._builder = _DefaultRecordBatchBuilderPy(2, 0, 0, -1, -1, 0, 16_384)
                batch.append(key=None, value=b"{}", timestamp=None, headers=[(NotUtf8("x"), b"")])
                offset = (await (await producer.send_batch(batch, agent.topic, partition=0))).offset
            value = agent.encode_intent(f"n{number}", **STOCK)
            headers = [("reach-signature", agent.compute_signature(value).encode())]
            await producer.send(agent.topic, value, partition=number % 4, headers=headers)
    finally:
        await producer.stop()
    assert agent.wait_for_dead_letter(offset)["reason"] == "undecodable"
    assert {agent.wait_for_final_result(f"n{number}")["status"] for number in range(12)} == {"ok"}


def test_a_forged_result_is_ignored(platform, agent):
    with platform.create_client(agent.key, "kafka") as client:
        assert client.begin().invoke(**STOCK, id="real").ok
        _, record = agent.results.wait_for_record(lambda result: result["id"] == "real")
        forged = record.value().replace(b'"real"', b'"fake"')
        for _ in range(3):
            agent.producer.produce(record.topic(), forged, b"fake", headers=record.headers())
        agent.producer.flush(20)
        assert client.result("fake", wait=0.5).status == "pending"


def test_an_invocation_holds_its_parameters_once(platform, agent):
    agent.produce_intent(agent.encode_intent("once", **STOCK))
    reach_id = agent.results.wait_for_record(lambda result: result["id"] == "once")[0]["reach_id"]
    query = "select body from events where reach_id = %s and kind = 'invocation'"
    with psycopg.connect(platform.env["REACH_POSTGRES"], autocommit=True) as connection:
        [body] = wait_until(lambda: connection.execute(query, [reach_id]).fetchone())
    assert body.count(b"B20417") == 1
