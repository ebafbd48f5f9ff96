from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reach.domain.configuration.policy_file import parse_policy
from reach.domain.decision.verdict import DecisionDefaults
from reach.domain.policy.rule import parse_rule
from reach.domain.policy.time_window import parse_window
from reach.protocol.errors import InvalidInput
from support.catalogs import build_catalog, build_tool, decide_fields, summarize_verdict

TOOLS = [build_tool("stock.get", group="stock"), build_tool("refund", "write", "money", {"amount": {"type": "number"}})]
ALLOW_WITHOUT_APPROVAL = "role:clerk;resource:money;approval:none"
OVER_500 = "role:*;tool:refund;when:params.amount > 500"


@pytest.mark.parametrize(
    ("rules", "fields", "expected"),
    [
        ([], {}, "denied"),
        (["role:other;resource:*"], {}, "denied"),
        (["role:clerk;resource:stock"], {}, "denied"),
        (["role:clerk;resource:money;action:read"], {}, "denied"),
        (["role:clerk;resource:money"], {}, "approval"),
        ([ALLOW_WITHOUT_APPROVAL], {}, "allowed"),
        (["agent:b*;tool:ref*;approval:none"], {}, "allowed"),
        ([ALLOW_WITHOUT_APPROVAL, "effect:deny;agent:bot;resource:*"], {}, "denied"),
        ([ALLOW_WITHOUT_APPROVAL, OVER_500 + ";approval:required"], {"params": {"amount": 500}}, "allowed"),
        ([ALLOW_WITHOUT_APPROVAL, OVER_500 + ";approval:required"], {"params": {"amount": 500.01}}, "approval"),
        ([ALLOW_WITHOUT_APPROVAL, OVER_500 + ";approval:required"], {"params": {"amount": "501"}}, "approval"),
        # A condition that fails to evaluate has the more restrictive effect.
        ([ALLOW_WITHOUT_APPROVAL, OVER_500 + ";approval:required"], {}, "approval"),
        ([ALLOW_WITHOUT_APPROVAL, OVER_500 + ";effect:deny"], {}, "denied"),
        ([OVER_500 + ";approval:none"], {}, "denied"),
        ([ALLOW_WITHOUT_APPROVAL + ";when:user.tier == 'gold'"], {"user": {"tier": "gold"}}, "allowed"),
        ([ALLOW_WITHOUT_APPROVAL + ";when:user.tier == 'gold'"], {"user": {"tier": "tin"}}, "denied"),
        ([ALLOW_WITHOUT_APPROVAL + ";when:user == 'a;b'"], {"user": "a;b"}, "allowed"),
        # So does one that reads a missing user without a null check.
        ([ALLOW_WITHOUT_APPROVAL + ";when:user != 'guest'"], {}, "denied"),
        ([ALLOW_WITHOUT_APPROVAL, "effect:deny;role:*;tool:refund;when:user in ['intern']"], {}, "denied"),
        (
            [ALLOW_WITHOUT_APPROVAL, "effect:deny;role:*;tool:refund;when:user != null && user == 'intern'"],
            {},
            "allowed",
        ),
        ([ALLOW_WITHOUT_APPROVAL, OVER_500 + " && user == 'intern';effect:deny"], {"params": {"amount": 1}}, "allowed"),
        ([ALLOW_WITHOUT_APPROVAL + ";when:purpose != 'user'"], {}, "allowed"),
        ([ALLOW_WITHOUT_APPROVAL + ";purpose:goodwill"], {"purpose": "goodwill"}, "allowed"),
        ([ALLOW_WITHOUT_APPROVAL + ";purpose:goodwill"], {}, "denied"),
        ([ALLOW_WITHOUT_APPROVAL], {"purpose": "whim"}, "invalid"),
        ([ALLOW_WITHOUT_APPROVAL + ";window:mon-fri 09:00-18:00 Europe/London"], {}, "allowed"),
        ([ALLOW_WITHOUT_APPROVAL + ";window:mon-fri 09:00-18:00 Asia/Shanghai"], {}, "denied"),
    ],
)
def test_rules_decide_a_write(rules, fields, expected):
    assert summarize_verdict(decide_fields(build_catalog(TOOLS, *rules), tool="refund", **fields)) == expected


def test_default_allow_still_requires_approval_and_applies_deny_rules():
    catalog, defaults = (
        build_catalog(TOOLS, "effect:deny;role:clerk;resource:stock"),
        DecisionDefaults(default_allow=True),
    )
    assert summarize_verdict(decide_fields(catalog, tool="refund", defaults=defaults)) == "approval"
    assert summarize_verdict(decide_fields(catalog, tool="stock.get", defaults=defaults)) == "denied"


def test_a_denial_omits_the_schema():
    refusal = decide_fields(build_catalog(TOOLS), tool="refund", params={"nonsense": 1}).rejection
    assert (refusal.status, refusal.error.parameters, refusal.error.fields) == ("denied", None, None)


@pytest.mark.parametrize(
    ("window", "timestamp", "expected"),
    [
        ("fri 22:00-06:00 UTC", "2027-01-09T05:59:00Z", True),
        ("fri 22:00-06:00 UTC", "2027-01-08T05:00:00Z", False),
        ("sat-mon UTC", "2027-01-03T00:00:00Z", True),
        ("sat,sun UTC", "2027-01-04T00:00:00Z", False),
        ("09:00-17:00 America/New_York", "2027-07-01T13:00:00Z", True),
        ("09:00-17:00 America/New_York", "2027-01-04T13:00:00Z", False),
    ],
)
def test_windows_follow_their_zone_and_cross_midnight(window, timestamp, expected):
    assert parse_window(window).contains(datetime.fromisoformat(timestamp).timestamp()) is expected


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        ("resource:stock", "needs role"),
        ("role:a", "needs resource"),
        ("role:a;resource:b;action:", "action is empty"),
        ("role:a;resource:b;acton:read", "the keys are"),
        ("role:a;resource:b;rate:fast", "not a rate"),
        ("role:a;resource:b;window:09:00-18:00", "time zone"),
        ("role:a;resource:b;when:params.x >", "not valid CEL"),
        ("role:a;resource:b;when:param.x > 1", "param"),
        ("role:a;role:b;resource:c", "each part once"),
    ],
)
def test_an_invalid_rule_reports_the_cause(definition, cause):
    with pytest.raises(InvalidInput, match=cause):
        parse_rule(definition)


def test_a_policy_file_may_have_a_bom_crlf_and_comments():
    clean = parse_policy(b"rules:\n- role:a;resource:b,c;action:read\n", "p.yaml").rules
    saved = "\ufeff# 规则\r\nrules:\r\n  - role: a\r\n    resource: [b, c]\r\n    action: READ\r\n"
    assert [rule.id for rule in parse_policy(saved.encode(), "p.yaml").rules] == [rule.id for rule in clean]
    with pytest.raises(InvalidInput, match="rules: \\[\\]"):
        parse_policy(b"", "p.yaml")


@pytest.mark.parametrize("line", ["when: ! has(params.ticket)", "when: !has(params.ticket)", "role: *"])
def test_an_unquoted_yaml_indicator_is_rejected_with_a_hint(line):
    with pytest.raises(InvalidInput, match=r"line 3: .*put quotes around a value that starts with"):
        parse_policy(f"- agent: a\n  tool: b\n  {line}\n".encode(), "p.yaml")


def test_a_quoted_negation_is_kept():
    assert (
        parse_policy(b"- {role: a, tool: b, when: 'true && ! has(params.x)'}", "p.yaml").rules[0].when.count("!") == 1
    )


PARTS = ["role:a", "resource:*", "tool:x.*", "rate:3/m", "approval_timeout:90", "when:user == ';'", "action:Read,write"]


@given(st.lists(st.sampled_from(PARTS) | st.text(max_size=12), max_size=6, unique=True))
def test_any_text_round_trips_or_raises_invalid_input(parts):
    try:
        rule = parse_rule(";".join(parts))
    except InvalidInput as error:
        assert error.message
    else:
        assert parse_rule(rule.text).id == rule.id
