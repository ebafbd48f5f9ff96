import pytest

from reach.protocol import keys
from reach.protocol.call import Invocation
from reach.protocol.errors import Malformed
from reach.protocol.structs import encode
from reach.protocol.worker import SignedInvocation
from reach_connector.runtime.verification import InvocationVerifier
from support.history_events import build_call, build_target

KEY, TOPIC = "connector-key", "reach.invocations.shop"
INVOCATION = Invocation(call=build_call("a"), target=build_target())
VALUE = encode(INVOCATION)
VERIFIER = InvocationVerifier(KEY, TOPIC)


def test_invocation_is_accepted_if_one_of_its_signatures_is_valid():
    signature = f"{keys.sign('old-key', TOPIC, VALUE)},{keys.sign(KEY, TOPIC, VALUE)}".encode()
    assert VERIFIER.verify_invocation(VALUE, signature) == INVOCATION
    assert VERIFIER.verify_ticket(SignedInvocation.from_record(VALUE, signature)) == INVOCATION


@pytest.mark.parametrize(
    ("value", "signature", "expected_code"),
    [
        pytest.param(VALUE, "", "bad_signature", id="unsigned"),
        pytest.param(VALUE, keys.sign("other-key", TOPIC, VALUE), "bad_signature", id="other key"),
        pytest.param(VALUE, keys.sign(KEY, "other-topic", VALUE), "bad_signature", id="other topic"),
        pytest.param(VALUE + b" ", keys.sign(KEY, TOPIC, VALUE), "bad_signature", id="modified"),
        pytest.param(b"[]", "", "bad_signature", id="signature is checked before parsing"),
        pytest.param(b"[]", keys.sign(KEY, TOPIC, b"[]"), "bad_invocation", id="not an invocation"),
    ],
)
def test_invalid_invocation_is_rejected(value, signature, expected_code):
    with pytest.raises(Malformed) as raised:
        VERIFIER.verify_invocation(value, signature.encode())
    assert raised.value.code == expected_code
    assert VERIFIER.verify_ticket(SignedInvocation.from_record(value, signature.encode())) is None
