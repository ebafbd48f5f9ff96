import pytest

from reach.domain.access.actor import Actor
from reach.domain.ledger.entry import Entry
from reach.protocol.call import Call
from reach.protocol.identity import Identity
from reach.protocol.result import Outcome, SagaReport, build_failed_outcome
from reach.services.hub.mcp.identity import McpCaller, format_principal, is_own_call
from reach.services.hub.mcp.tasks import build_task
from reach.services.hub.user_auth import UserCaller

CALL = Call(
    reach_id="r", id="1", agent="a", key_id="k", digest="d", received_at=0, routed_at=0, deadline=1, traceparent=""
)
FLAGGED = SagaReport(state="needs_attention", steps={"pay": "done"}, attention={"pay": "It cannot be undone."})


@pytest.mark.parametrize(
    ("outcome", "status", "is_error"),
    [
        (None, "working", None),
        (build_failed_outcome("failed", "refused", "No."), "completed", True),
        (build_failed_outcome("unknown", "lost", "Lost."), "completed", False),
        (build_failed_outcome("canceled", "canceled", "Canceled."), "cancelled", None),
        (Outcome(status="canceled", saga=FLAGGED), "completed", False),
    ],
)
def test_an_outcome_decides_the_tasks_status(outcome, status, is_error):
    entry = Entry(call=CALL, state="ended" if outcome else "queued", created_at=0, outcome=outcome)
    task = build_task(entry, now=5, retention_s=60)
    assert (task.status, task.result and task.result["isError"], task.ttl_ms) == (status, is_error, 65_000)
    assert build_task(entry, now=5, retention_s=60, is_new=True).result is None


def test_a_verified_user_owns_only_their_own_calls_and_states():
    ann, bob = (Identity(issuer="https://idp.example", subject=subject) for subject in ("ann", "bob"))
    callers = [McpCaller(UserCaller(Actor("agent", "a", "k"), user, "", 0, False), None, None) for user in (ann, bob)]
    assert [is_own_call(caller, CALL.replace(identity=ann)) for caller in callers] == [True, False]
    assert not is_own_call(callers[0], CALL)
    assert format_principal(callers[0]) != format_principal(callers[1])
