import pytest

from reach.protocol.call import Invocation
from reach_connector.runtime.invocation_executor import build_context
from support.history_events import build_call, build_target


@pytest.mark.parametrize(
    ("fields", "expected"), [({"debug": True}, True), ({"debug": True, "sent_by": "admin"}, False), ({}, False)]
)
def test_only_connector_verify_counts_as_a_probe(fields, expected):
    assert build_context(Invocation(call=build_call("a", **fields), target=build_target())).is_probe is expected
