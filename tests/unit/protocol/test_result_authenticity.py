import re

import pytest

from reach.protocol.call import Call
from reach.protocol.intent import compute_reach_id
from reach.protocol.keys import Keyring
from reach.protocol.messages import MessageSigner, build_result_message
from reach.protocol.result import Outcome
from reach.protocol.structs import encode
from reach.protocol.topics import Topics
from support import history_events


def test_a_result_that_outlives_its_secret_is_authentic_only_for_its_own_agent():
    signer = MessageSigner(Keyring("s" * 32), Topics())

    def build_call(agent):
        times = dict.fromkeys(["received_at", "routed_at", "deadline"], 0)
        ids = {"reach_id": compute_reach_id(agent, "1"), "id": "1", "key_id": "dropped0123abc", "digest": "d"}
        return Call(agent=agent, traceparent="", **ids, **times)

    def is_authentic(call, signed_for):
        result = call.build_result(Outcome(status="ok"))
        message = build_result_message(
            Topics().get_results_topic(call.agent), call, encode(result), signer._derive_call_key(signed_for)
        )
        return signer.is_authentic(message.topic, message.value, dict(message.headers), result)

    assert [is_authentic(build_call(agent), build_call("bot")) for agent in ("bot", "other")] == [True, False]


@pytest.mark.parametrize(
    ("shard", "expected"),
    [("bot.shard-0", True), ("_hub.shard-31", True), ("other.shard-0", False), ("other", False), ("_hub", False)],
)
def test_a_result_is_authentic_only_on_a_shard_of_its_agent_or_of_the_hubs(shard, expected):
    signer = MessageSigner(Keyring("s" * 32), Topics())
    call = history_events.build_call("1", agent="bot", result_shard=shard)
    message = signer.sign_result(call, result := call.build_result(Outcome(status="ok")))
    assert message.topic == f"reach.results.{shard}"
    assert re.fullmatch(signer.topics.recorded_pattern, message.topic)
    assert signer.is_authentic(message.topic, message.value, dict(message.headers), result) is expected
