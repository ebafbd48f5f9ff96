import pytest

from reach.protocol.intent import compute_reach_id
from support.consistency_checker import find_violations


def build_result(status, **fields):
    return {"id": "x", "status": status, "final": True, **fields}


def build_plan_results(state, a, b):
    return [build_result("failed", saga={"state": state, "steps": {"a": a, "b": b}})]


def check_history(steps, results, suffixes):
    key = compute_reach_id("agent", "x")
    effects = [{"seq": seq, "key": key + suffix, "result": {"n": 1}} for seq, suffix in enumerate(suffixes)]
    return find_violations("agent", {"x": steps}, results, effects)


def test_consistent_history_passes():
    assert not check_history(
        None, [build_result("unknown"), build_result("ok", revision=1, payload={"n": 1}), build_result("unknown")], [""]
    )
    assert not check_history(
        "ab", build_plan_results("compensated", "undone", "undone"), [".a", ".b", ".b~undo1", ".a~undo1"]
    )


@pytest.mark.parametrize(
    ("steps", "results", "suffixes", "expected"),
    [
        (None, [], [], "no outcome"),
        (None, [build_result("ok")], [], "took effect 0 times"),
        (None, [build_result("ok")], ["", ""], "took effect 2 times"),
        (None, [build_result("timeout")], [""], "took effect 1 times"),
        (None, [build_result("ok", payload={"n": 2})], [""], "not the ERP's"),
        (None, [build_result("ok"), build_result("denied")], [""], "repeats differ"),
        (None, [build_result("failed"), build_result("ok", revision=1)], [""], "was revised"),
        (None, [build_result("unknown"), build_result("ok", attempt=2)], [""], "reopened"),
        (None, [build_result("denied")], ["0"], "no one sent it"),
        ("ab", build_plan_results("compensated", "undone", "failed"), [".a"], "undone 0 times"),
        ("ab", build_plan_results("compensated", "done", "failed"), [".a"], "a stands"),
        ("ab", build_plan_results("needs_attention", "done", "unknown"), [".a"], "may stand"),
        ("ab", build_plan_results("completed", "done", "failed"), [".a"], "b is failed"),
        ("ab", build_plan_results("compensated", "undone", "failed"), [".a~undo1", ".a"], "before it was done"),
        (
            "ab",
            build_plan_results("compensated", "undone", "undone"),
            [".a", ".b", ".a~undo1", ".b~undo1"],
            "out of order",
        ),
    ],
)
def test_inconsistent_history_fails(steps, results, suffixes, expected):
    [violation] = check_history(steps, results, suffixes)
    assert expected in violation
