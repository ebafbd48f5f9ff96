"""Budgets in policy files, and what an edit does to their recorded use."""

import json

import pytest

from reach.domain.budgets.budget import Budget
from reach.domain.configuration.policy_file import build_item_changes, parse_policy
from reach.domain.configuration.sections import export_configuration
from reach.operations.configuration_files import format_configuration
from reach.protocol.errors import InvalidInput
from support.catalogs import build_catalog, build_tool, decide_fields

PROPERTIES = {"amount": {}, "customer_id": {}}
REFUNDS = {"name": "refunds", "tool": "refund", "amount": "params.amount", "limit": 5000, "period": "1d"}


@pytest.fixture
def catalog():
    tools = [build_tool(name, "write", properties=PROPERTIES) for name in ("refund", "credit")]
    return build_catalog([*tools, build_tool("note", "write"), build_tool("get")], "agent:bot;resource:shop")


def apply_policy(catalog, content):
    policy = parse_policy(content.encode(), "p.yaml")
    changes, diff = build_item_changes(catalog, policy, allow_unmatched=False, unreadable_keys=[], now=0)
    catalog.apply_changes(changes, catalog.revision + 1)
    return diff


def apply_budgets(catalog, *budgets):
    """Replace the budgets, and return the counter id of each."""
    apply_policy(catalog, json.dumps({"budgets": budgets}))
    return [catalog.get_policy_items(Budget)[budget["name"]].counter_id for budget in budgets]


def test_a_limit_is_exact_from_the_file_to_the_export_and_back(catalog):
    limit = "12345678901234567890.123456789"
    apply_policy(catalog, f"budgets:\n- {{name: a, tool: refund, limit: {limit}, period: 1d}}")
    exported = export_configuration(catalog)["budgets"]
    assert exported == [{"name": "a", "tool": ["refund"], "limit": limit, "period": "1d"}]
    assert apply_policy(catalog, format_configuration({"budgets": exported})) == []


def test_a_policy_file_replaces_only_the_sections_that_it_has(catalog):
    apply_budgets(catalog, REFUNDS)
    assert apply_policy(catalog, "rules: []") == []
    assert parse_policy(b"budgets: []", "p.yaml").rules is None
    assert [change["after"] for change in apply_policy(catalog, "budgets: []")] == [None]
    with pytest.raises(InvalidInput, match="line 2: budget: unknown key; did you mean budgets"):
        apply_policy(catalog, "rules: []\nbudget: []")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tool": "refnud"}, "matches no tool .the nearest is refund"),
        ({"tool": "refund,get"}, "tool:get matches only reads"),
        ({"agent": "bott"}, "agent:bott matches no agent"),
        ({"amount": "params.total"}, "amount reads params.total, which is not a parameter of refund"),
        ({"tool": "*"}, "params.amount, which is not a parameter of note"),
        ({"per": "customer_id"}, "refers to customer_id"),
        ({"per": None}, "per is empty"),
        ({"limit": -1}, "must not be negative"),
        ({"limit": "5,000"}, "must be a decimal number"),
        ({"limit": True}, "must be a decimal number"),
        ({"period": "7h"}, "does not divide a day"),
        ({"time_zone": "Mars/Olympus"}, "is not a time zone"),
        ({"approver": "finance"}, "need on_exceed: approval"),
        ({"counter_name": "other"}, "unknown key"),
    ],
)
def test_a_budget_that_would_not_work_is_refused_with_its_line(catalog, fields, message):
    with pytest.raises(InvalidInput, match=f"p.yaml, line 1: budgets.*{message}"):
        apply_budgets(catalog, REFUNDS | fields)


def test_use_is_kept_unless_an_edit_changes_what_is_summed(catalog):
    original = apply_budgets(catalog, REFUNDS)
    for fields in ({"limit": 1}, {"tool": "refund,credit"}, {"on_exceed": "approval"}, {"period": "24h"}):
        assert apply_budgets(catalog, REFUNDS | fields) == original
    for fields in ({"per": "params.customer_id"}, {"amount": "params.amount * 100"}, {"time_zone": "Asia/Tokyo"}):
        assert apply_budgets(catalog, REFUNDS | fields) != original
    apply_budgets(catalog)
    assert apply_budgets(catalog, REFUNDS) == original


def test_a_renamed_budget_keeps_its_use_and_shares_it_with_no_other(catalog):
    original, renamed = apply_budgets(catalog, REFUNDS), REFUNDS | {"name": "daily"}
    assert apply_budgets(catalog, renamed) == original
    assert apply_budgets(catalog, renamed | {"limit": 1}) == original
    assert "counter_name" not in export_configuration(catalog)["budgets"][0]
    kept, added = apply_budgets(catalog, renamed, REFUNDS)
    assert [kept] == original != [added]


@pytest.mark.parametrize(
    ("params", "fields"),
    [
        ({"customer_id": "c"}, {"amount": "is missing"}),
        ({"customer_id": "c", "amount": -7777}, {"amount": "must not be negative"}),
        ({"customer_id": "c", "amount": "7777 EUR"}, {"amount": "must be a decimal number"}),
        ({"amount": 7777}, {"customer_id": "is missing"}),
    ],
)
def test_the_decision_refuses_a_write_that_a_budget_cannot_count(catalog, params, fields):
    apply_budgets(catalog, REFUNDS | {"per": "params.customer_id"})
    rejection = decide_fields(catalog, tool="refund", params=params).rejection
    assert (rejection.status, rejection.error.code, rejection.error.fields) == ("invalid", "bad_budget_value", fields)
    assert "7777" not in rejection.error.message


def test_a_budget_counts_the_writes_that_match_it(catalog):
    count = {"tool": "*", "limit": 5, "period": "1h"}
    apply_budgets(
        catalog,
        count | {"name": "all"},
        count | {"name": "clerks", "role": "clerk", "tool": "ref*"},
        count | {"name": "large", "when": "params.amount > 10"},
    )

    def list_costs(tool, **params):
        return {cost.budget.name: cost.amount for cost in decide_fields(catalog, tool=tool, params=params).costs}

    assert list_costs("refund", amount=1) == {"all": 1, "clerks": 1}
    assert list_costs("credit", amount=11) == list_costs("note") == {"all": 1, "large": 1}  # `when` fails closed.
    assert list_costs("get") == {}
    assert [budget.name for budget in catalog.get_budgets("stranger", "refund")] == ["all", "large"]
