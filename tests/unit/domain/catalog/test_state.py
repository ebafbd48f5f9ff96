from reach.domain.catalog.items import DisabledTool, Lesson, Principal, build_rule_key
from reach.domain.catalog.principal_keys import PrincipalKeys
from reach.domain.policy.evaluation import matches_tool
from reach.domain.policy.rule import parse_rule
from reach.settings import Settings
from support.catalogs import build_catalog, build_tool, decide_fields, summarize_verdict

ALLOW = "role:clerk;resource:shop"


def get_visible_keys(catalog, default_allow=False):
    return catalog.get_visible_keys("bot", None, debug=False, default_allow=default_allow)


def test_a_change_invalidates_memoized_results():
    catalog = build_catalog([build_tool("get")], ALLOW)
    assert summarize_verdict(decide_fields(catalog, tool="get")) == "allowed"
    assert (get_visible_keys(catalog), catalog.get_sensitive_names()) == ({"get@1.0.0"}, set())
    deny = parse_rule(ALLOW + ";effect:deny")
    catalog.apply_changes({build_rule_key(deny): deny, "tool/erp@1.0.0/pay": build_tool("pay", sensitive=["pin"])}, 5)
    assert summarize_verdict(decide_fields(catalog, tool="get")) == "denied"
    assert (get_visible_keys(catalog), catalog.get_sensitive_names()) == (set(), {"pin"})


def test_a_lesson_keeps_memoized_results():
    catalog = build_catalog([build_tool("get")], ALLOW)
    keys = get_visible_keys(catalog)
    catalog.apply_changes({"lesson/0": Lesson(id="1", agent="bot", text="get it")}, 5)
    assert get_visible_keys(catalog) is keys


def test_memoized_results_are_shared_neither_with_a_copy_nor_between_defaults():
    catalog = build_catalog([build_tool("get")])
    assert (get_visible_keys(catalog), get_visible_keys(catalog, default_allow=True)) == (set(), {"get@1.0.0"})
    copy = catalog.copy()
    copy.apply_changes({"disabled/get": DisabledTool(by="admin")}, 5)
    assert get_visible_keys(copy, default_allow=True) == set()
    assert get_visible_keys(catalog, default_allow=True) == {"get@1.0.0"}


def test_valid_keys_follow_rotation_expiry_and_removal():
    catalog = build_catalog([build_tool("get")])
    signer = Settings(secret="s" * 32).build_signer()
    principal_keys = PrincipalKeys(catalog, signer)
    old, new = signer.keyring.generate_key_id(), signer.keyring.generate_key_id()

    def get_key_ids(now):
        return list(principal_keys.get_valid_keys("agent", "bot", now))

    def store_keys(keys):
        catalog.apply_changes({"principal/agent/bot": Principal(kind="agent", name="bot", keys=keys)}, 5)

    store_keys({old: None})
    assert get_key_ids(0) == [old]
    store_keys({old: 10.0, new: None})
    assert (get_key_ids(9), get_key_ids(10)) == ([old, new], [new])
    catalog.apply_changes({"principal/agent/bot": None}, 5)
    assert get_key_ids(9) == []


def test_the_rule_index_matches_a_full_scan():
    names = ["a", "a.b", "a.bc", "ab.c", "b.a"]
    patterns = [*names, "*", "a*", "a.*", "a.b*", "*.a", "a*c", "a.bcd*"]
    tools = [build_tool(name, group=group) for name, group in zip(names, reversed(names), strict=True)]
    catalog = build_catalog(
        tools, *(f"role:clerk;{key}:{pattern}" for key in ("tool", "resource") for pattern in patterns)
    )
    for tool in tools:
        scanned = [rule for _, rule in sorted(catalog.rules.items()) if matches_tool(rule, tool)]
        assert catalog.find_rules("bot", tool) == scanned
        assert 2 < len(scanned) < len(catalog.rules)
