import json

import pytest

from reach.protocol import json_codec
from reach.protocol.structs import encode
from reach.protocol.worker import Heartbeat, Lease, SyncRequest, WorkOffer

TICKET = {"invocation": "{}", "signature": "s"}


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (Lease, {"order": "cancel"}),
        (Heartbeat, {"worker": "w", "version": "1.0.0", "holding": 3, "leaving": True}),
        (WorkOffer, {"doubts": [{"ticket": TICKET, "nonce": "n", "worker": "w", "conclusive": True}]}),
        (SyncRequest, {"worker": "w", "findings": [{"reach_id": "r", "nonce": "n"}]}),
    ],
)
def test_an_aliased_field_keeps_its_name_on_the_wire(model, expected):
    message = json_codec.decode_model(model, json.dumps(expected))
    assert message.model_dump(exclude_unset=True) == expected
    assert json.loads(encode(message)).keys() >= expected.keys()
