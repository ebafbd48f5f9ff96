import json

import pytest

from reach.protocol.errors import InvalidInput
from support.platform import create_unique_name

FULL_WIDTH_COMMA = "\uff0c"


@pytest.fixture
def stored_rules(platform):
    """The rules of the shared platform, which are restored afterwards."""
    rules = platform.call_api("GET", "/v1/policy")
    yield [rule["rule"] for rule in rules]
    for rule in platform.call_api("GET", "/v1/policy"):
        if rule not in rules:
            platform.call_api("POST", "/v1/policy/remove", {"rule": rule["id"]})


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (f"effect:deny;role:*;resource:refunds{FULL_WIDTH_COMMA}orders", "nearest is refunds,orders"),
        ("effect:deny;role:*;resource:Refunds", "nearest is refunds"),
        ("effect:deny;role:*;resource:orders,refnds", "resource:refnds matches no group .the nearest is refunds"),
        ("effect:deny;role:*;tool:refund.craete", "nearest is refund.create"),
        ("effect:deny;role:*;tool:refnd.*", "matches no tool"),
        ("effect:deny;role:shop_asistant;tool:refund.create", "nearest is shop_assistant"),
        ("effect:deny;agent:shop-agent;tool:refund.create", "nearest is shop_agent"),
        ("effect:deny;role:*;tool:refund.create;action:read", "no tool matches all of its tool, action"),
        ("effect:deny;role:*;tool:refund.create;resource:stock", "no tool matches all of its resource, tool"),
        ("role:shop_assistant;tool:refunds.create;approver:finance", "nearest is refund.create"),
        ("role:shop_assistant;resource:stok;rate:1/h", "nearest is stock"),
    ],
)
def test_a_restriction_that_matches_nothing_is_refused(platform, stored_rules, rule, expected):
    with pytest.raises(InvalidInput, match=expected):
        platform.call_api("POST", "/v1/policy", {"rule": rule})
    with pytest.raises(InvalidInput, match=expected):
        platform.call_api("PUT", "/v1/policy", {"rules": [*stored_rules, rule]}, dry_run=True)
    assert [item["rule"] for item in platform.call_api("GET", "/v1/policy")] == stored_rules


def test_register_checks_its_rules_against_the_new_tools(platform, stored_rules):
    service = create_unique_name("svc")
    tools = [{"tool_id": f"{service}.pay", "description": "Pay.", "endpoint": "/"}]
    manifest = {"service_name": service, "version": "1.0.0", "base_url": "http://127.0.0.1:1", "tools": tools}
    with pytest.raises(InvalidInput, match=f"nearest is {service}.pay"):
        platform.call_api("POST", "/connector/register", manifest, policy=f"effect:deny;role:*;tool:{service}.pya")
    assert "key" in platform.call_api(
        "POST", "/connector/register", manifest, policy=f"effect:deny;role:*;resource:{service}"
    )


def test_an_option_accepts_the_rule_and_doctor_lists_it(platform, stored_rules):
    rule = "effect:deny;role:*;resource:refundz"
    assert "--allow-unmatched" in platform.run_cli("policy", "add", rule, check=False).stderr
    platform.run_cli("policy", "add", rule, "--allow-unmatched")
    budgets = platform.call_api("GET", "/v1/configuration")["budgets"]
    budget = {"name": "misspelt", "tool": "refund.craete", "limit": 1, "period": "1d"}
    platform.call_api("PUT", "/v1/policy", {"budgets": [*budgets, budget]}, allow_unmatched=True)
    report = platform.run_cli("doctor", "--json", key=platform.env["REACH_ADMIN_KEY"], check=False).stdout
    platform.call_api("PUT", "/v1/policy", {"budgets": budgets})
    assert "in misspelt, tool:refund.craete matches no tool" in report
    [finding] = [item for item in json.loads(report) if rule in item["detail"]]
    assert finding["status"] == "warning" and "nearest is refunds" in finding["detail"]
    assert platform.call_api("PUT", "/v1/policy", {"rules": [*stored_rules, rule]})["added"] == []
