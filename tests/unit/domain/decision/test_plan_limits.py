from reach.protocol import limits
from support.catalogs import build_catalog, build_tool, decide_fields


def test_the_steps_of_one_plan_share_the_expression_limits():
    catalog = build_catalog([build_tool("check", properties={"ok": {"type": "boolean"}})], "role:clerk;resource:shop")
    step = {"tool": "check", "params": {"ok": "${params.long.exists(n, true)}"}}
    short, long = (
        decide_fields(
            catalog, steps=[{"id": f"s{index}", **step} for index in range(count)], params={"long": list(range(20_000))}
        )
        for count in (2, 51)
    )
    assert short.plan and f"{limits.EXPRESSION_STEPS} steps" in long.rejection.error.message
