import pytest

from reach.protocol.errors import InvalidInput
from support.raw_kafka import RawAgent

STOCK = {"tool": "inventory.stock.query", "params": {"sku": "VALUE"}}


def test_every_signed_intent_with_an_id_gets_an_outcome(platform):
    values = {
        "NaN": b"NaN",
        "Infinity": b"-Infinity",
        "surrogate": rb'"\ud83d"',
        "surrogate key": rb'{"\udc00": 1}',
        "GBK": '"货号"'.encode("gbk"),
        "raw newline": b'"a\nb"',
        "deep": b"[" * 300 + b"]" * 300,
        "long integer": b"9" * 5000,
        "grows when encoded": b"[" + b",".join([b"1e15"] * 140_000) + b"]",
    }
    with RawAgent(platform, *platform.create_agent("resource:stock,checkout")) as agent:
        for name, value in values.items():
            for tool in (STOCK["tool"], "stock.reserve"):
                agent.produce_intent(
                    agent.encode_intent(f"{name} {tool}", **STOCK | {"tool": tool}).replace(b'"VALUE"', value)
                )
        agent.produce_intent(b"\xef\xbb\xbf" + agent.encode_intent("byte order mark", **STOCK))
        agent.produce_intent(agent.encode_intent("surrogate time", time="\ud83d", **STOCK))
        agent.produce_intent(agent.encode_intent(17, **STOCK))
        agent.produce_intent(
            agent.encode_intent("version range", tool=STOCK["tool"], params={"sku": "P-1000"}, version="a - b")
        )
        agent.produce_intent(
            agent.encode_intent("only a token", tool=STOCK["tool"], params={"sku": "P-1000"}, user={"token": "t"})
        )
        call_ids = [f"{name} {tool}" for name in values for tool in (STOCK["tool"], "stock.reserve")]
        call_ids += ["byte order mark", "surrogate time", "17", "version range", "only a token"]
        assert {call_id: agent.wait_for_final_result(call_id)["status"] for call_id in call_ids} == dict.fromkeys(
            call_ids, "invalid"
        )


@pytest.mark.parametrize("via", ["http", "kafka"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"text": "\ud83d"}, "cannot be written as JSON"),
        ({"user": {"access_token": "t"}}, "and no id"),
        ({"user": {"tenant_id": "acme", "access_token": "t"}}, "and no id"),
    ],
)
def test_the_sdk_refuses_what_it_cannot_send(platform, via, options, expected):
    with platform.create_client(transport=via) as client, pytest.raises(InvalidInput, match=expected):
        client.begin().invoke(STOCK["tool"], {"sku": "P-1000"}, **options)
