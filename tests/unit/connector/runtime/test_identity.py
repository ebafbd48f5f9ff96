"""The verified user in a connector's mappings and cursors."""

import pytest

from reach.protocol.call import Call, Target
from reach.protocol.result import Outcome
from reach_connector import CallContext, Identity, ToolError
from reach_connector.manifest.mapping import evaluate_mapping
from reach_connector.runtime.cursors import read_position, select_page

IDENTITY = Identity("https://provider.test", "u1", "u1@b.test", ("support",))


def evaluate_source(source, identity):
    return evaluate_mapping(source, {}, CallContext("0" * 32, user={"id": "label"}, identity=identity), {"email"}, {})


def test_a_mapping_reads_the_identity_apart_from_the_label():
    assert evaluate_source("[identity.email, identity.groups[0], user.id]", IDENTITY) == [
        "u1@b.test",
        "support",
        "label",
    ]
    assert evaluate_source("identity == null ? 'anonymous' : identity.subject", None) == "anonymous"


@pytest.mark.parametrize("identity", [None, IDENTITY.replace(email=None)])
def test_a_mapping_that_lacks_the_users_email_sends_nothing(identity):
    with pytest.raises(ToolError) as raised:
        evaluate_source("identity.email", identity)
    assert raised.value.code == "identity_required"


def test_a_cursor_is_valid_only_for_its_user():
    call = Call("0" * 32, "a1", "bot", "key", "digest", 0, 0, 0, "", identity=IDENTITY)
    target = Target("list", "1.0.0", "erp", "1.0.0", "read", {}, repeatable=True)
    target.cursor = select_page(Outcome(status="ok", payload=[], cursor="page 2"), "key", call, target).cursor
    assert read_position("key", call.replace(identity=IDENTITY.replace(groups=())), target) == "page 2"
    for identity in (None, IDENTITY.replace(subject="u2")):
        with pytest.raises(ToolError, match="cursor was not issued"):
            read_position("key", call.replace(identity=identity), target)
