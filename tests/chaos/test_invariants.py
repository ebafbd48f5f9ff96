import pytest

from chaos import workload
from chaos.clients import ClientHistory
from chaos.invariants import check_invariants
from chaos.leaks import ACCESS_TOKEN, CARD, LeakDetector
from chaos.retrying_clients import RetriedPayment
from reach.protocol.intent import compute_reach_id

BEFORE = {"charged": 10, "voided": 0, "stock_held": 0, "stock_on_hand": 100, "peak_concurrency": 1}
KEY = compute_reach_id("agent", "pay")


def check_run(totals=(), status="ok", happened=True, **changes):
    """Return the violations of a run with one approved charge of 7 and one read."""
    params = {"customer_id": workload.APPROVED, "amount": 7}
    sent = {"pay": ("approved", {"tool": "charge", "params": params}), "look": ("read", {"params": {"sku": "P-1"}})}
    received = {"results": [{"id": "pay", "status": status, "final": True}], "reads": {"look": {("ok", "P-1")}}}
    effects = [{"seq": 1, "operation": "charge_payment", "key": KEY, "params": params, "result": {}}] * happened
    history = ClientHistory("agent", sent, **{**received, "approved": {KEY}, **changes})
    return check_invariants(history, effects, BEFORE, {**BEFORE, "charged": 10 + 7 * happened, **dict(totals)}, 12)


def test_valid_run_passes_and_unknown_write_may_have_zero_or_one_effect():
    assert check_run() == check_run(status="unknown") == check_run(status="unknown", happened=False) == []


@pytest.mark.parametrize(
    ("changes", "violation"),
    [
        ({"reads": {}}, "look: no outcome"),
        ({"reads": {"look": {("ok", "P-2")}}}, "another call's answer"),
        ({"status": "invalid", "happened": False}, "cannot end as invalid"),
        ({"approved": set()}, "not approved"),
        ({"totals": {"voided": 7}}, "money charged"),
        ({"totals": {"stock_held": 1}}, "units held"),
        ({"totals": {"stock_on_hand": 99}}, "units ordered"),
        ({"totals": {"peak_concurrency": 13}}, "13 calls at once"),
        ({"payments": [RetriedPayment("mcp", 1001)]}, "mcp-1001: no outcome"),
        ({"revoked_writes": {"other": ("deny", "unknown")}}, "ended as unknown after 'deny'"),
        ({"unacknowledged": 1}, "never acknowledged"),
        ({"dead_letters": [{"source": "router", "message": "No."}]}, "dead letter"),
    ],
)
def test_invalid_run_reports_violation(changes, violation):
    [message] = check_run(**changes)
    assert violation in message


def test_retried_payment_and_revoked_write_are_compared_with_their_effects():
    received = {"status": "ok", "payload": {"payment_id": "PAY-1"}}
    history = ClientHistory(
        "agent", payments=[RetriedPayment("mcp", 1001, received)], revoked_writes={"third": ("revoke", "denied")}
    )
    effects = [
        {"seq": seq, "operation": "other", "key": key, "params": {"amount": amount}, "result": received["payload"]}
        for seq, (key, amount) in enumerate([("first", 1001), ("second", 1001), ("third", 1)])
    ]
    assert check_invariants(history, effects, BEFORE, {**BEFORE, "charged": 10 + 1001}, 12) == [
        "mcp-1001: it was sent again, is ok, and took effect 2 times",
        "third: it took effect after 'revoke'",
    ]


def test_credentials_leak_anywhere_and_sensitive_values_leak_only_in_views():
    detector = LeakDetector()
    detector.search_content("a topic", f"{CARD} {ACCESS_TOKEN}".encode(), is_masked=False)
    detector.search_content("a view", f'{CARD} "hold_id": "H-1001"'.encode())
    assert set(detector.leaks) == {
        ("the user's access token", "a topic"),
        ("the card", "a view"),
        ("a hold_id", "a view"),
    }


def test_only_a_revoked_agents_intents_may_become_dead_letters():
    letters = [{"source": "router", "message": f"No valid key of {name} gives this signature"} for name in ("a", "b")]
    [violation] = check_run(dead_letters=letters, revoked_agents=["a"])
    assert "No valid key of b" in violation
