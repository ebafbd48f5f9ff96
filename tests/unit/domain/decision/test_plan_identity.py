from support.catalogs import build_catalog, build_tool, decide_fields


def test_a_plan_that_reads_a_missing_user_is_refused():
    catalog = build_catalog([build_tool("profile", properties={"login": {"type": "string"}})], "role:clerk;resource:*")
    steps = [{"id": "a", "tool": "profile", "params": {"login": "u-${user}"}}]
    rejection = decide_fields(catalog, steps=steps).rejection
    assert rejection and rejection.error.code == "user_required"
    assert decide_fields(catalog, steps=steps, user="ann").plan
