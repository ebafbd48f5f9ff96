import json
from pathlib import Path

import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reach.domain.catalog import principals
from reach.domain.catalog.items import GroupMapping, Principal, Release, SharedSetting
from reach.domain.catalog.state import Catalog
from reach.domain.configuration.files import parse_files
from reach.domain.configuration.reconciliation import reconcile_catalog
from reach.domain.configuration.sections import SECTIONS, ApplyOptions, PrincipalSection, export_configuration
from reach.operations.configuration_files import format_configuration
from reach.protocol.errors import InvalidInput
from reach.protocol.yaml_loader import load_yaml

EVERY_FIELD = """
agents:
  - {name: clerk, roles: [support], oauth_clients: [assistant]}
  - {name: auditor}
approvers:
  - {name: finance, roles: [refunds], email: finance@example.com, subject: "1e5"}
administrators:
  - {name: ops, role: operator, services: [shop], approver_roles: [refunds], email: ops@example.com, subject: "007"}
group_mappings:
  - {group: /teams/店 1, role: viewer, services: [shop], approver_roles: [refunds]}
services:
  - {name: shop, groups: [stock], prefixes: [inventory]}
rules:
  - agent:clerk,auditor;resource:stock;action:read
  - {role: "*", tool: "*", approval_timeout: 90s, when: "params.note == 'a;b'\\n"}
"""


def reconcile_text(catalog, text, **options):
    return reconcile_catalog(catalog, parse_files({"a.yaml": text}), ApplyOptions(**options))


def apply_text(catalog, text, **options):
    reconciliation = reconcile_text(catalog, text, **options)
    catalog.apply_changes(reconciliation.changes, catalog.revision + 1)
    return reconciliation


def list_changed_names(reconciliation):
    return [change["name"] for change in reconciliation.diff]


@pytest.fixture
def catalog():
    catalog = Catalog()
    apply_text(catalog, EVERY_FIELD)
    return catalog


def test_export_recreates_the_catalog_and_applies_without_changes(catalog):
    exported, copy = format_configuration(export_configuration(catalog)), Catalog()
    apply_text(copy, exported)
    for table in ("principals", "group_mappings", "rules"):
        assert getattr(copy, table) == getattr(catalog, table)
    assert catalog.principals["admin", "ops"].services == ["shop"]
    for text in (exported, EVERY_FIELD):
        repeated = reconcile_text(catalog, text, prune=True)
        assert (repeated.changes, repeated.diff) == ({}, [])


def test_every_catalog_field_but_keys_is_in_the_format():
    sections = [section for section in SECTIONS.values() if isinstance(section, PrincipalSection)]
    fields = {field for section in sections for field in section.model.model_fields}
    assert set(Principal.model_fields) - fields == {"kind", "keys", "revoked_key_ids"}
    assert SECTIONS["group_mappings"].model.model_fields.keys() == GroupMapping.model_fields.keys()


@settings(max_examples=60)
@given(st.sampled_from(["no", "1e5", "0o7", "1.10", "~", "<<"]) | st.text(st.characters(codec="utf-8"), min_size=1))
def test_any_text_survives_an_export(text):
    document = {"group_mappings": [{"group": text}]}
    assert load_yaml(format_configuration(document).encode(), "a.yaml") == document


def test_published_schema_accepts_an_export_and_rejects_an_unknown_key(catalog):
    schema = json.loads((Path(__file__).parents[4] / "schemas/configuration.json").read_text())
    assert jsonschema_rs.is_valid(schema, export_configuration(catalog))
    assert not jsonschema_rs.is_valid(schema, {"agents": [{"name": "a", "role": "b"}]})


def test_an_update_resets_omitted_fields_and_keeps_keys(catalog):
    assert catalog.principals["agent", "clerk"].keys == {}
    catalog.apply_changes(principals.rotate_key(catalog.principals["agent", "clerk"], "k1", 0, 0), 2)
    result = apply_text(catalog, "agents: [{name: clerk, roles: 'a, b'}, {name: new}]", key_id="k2")
    clerk = catalog.principals["agent", "clerk"]
    assert (clerk.roles, clerk.oauth_clients, clerk.keys) == (["a", "b"], [], {"k1": None})
    assert catalog.principals["agent", "new"].keys == {"k2": None}
    assert result.undeclared == [{"section": "agents", "name": "auditor"}]


def test_prune_touches_only_declared_sections_and_shows_its_effect_on_rules(catalog):
    result = apply_text(catalog, "agents: [{name: clerk, roles: [support], oauth_clients: [assistant]}]", prune=True)
    assert [(change["name"], bool(change["after"])) for change in result.diff] == [
        ("auditor", False),
        ("agent:clerk,auditor;resource:stock;action:read", False),
        ("agent:clerk;resource:stock;action:read", True),
    ]
    assert len(catalog.principals) == 4


def test_pruning_an_agent_that_a_declared_rule_names_is_idempotent(catalog):
    text = EVERY_FIELD.replace("  - {name: auditor}\n", "")
    assert list_changed_names(apply_text(catalog, text, prune=True)) == ["auditor"]
    assert apply_text(catalog, text, prune=True).diff == []
    with pytest.raises(InvalidInput, match=r"a\.yaml, line 4: agents: The agent auditor was removed.*--restore"):
        apply_text(catalog, EVERY_FIELD)
    assert list_changed_names(apply_text(catalog, EVERY_FIELD, restore=True)) == ["auditor"]


def test_prune_refuses_to_remove_most_of_a_section(catalog):
    with pytest.raises(InvalidInput, match="would remove 2 of the 2 agents"):
        reconcile_text(catalog, "agents: [{name: other}]", prune=True)
    apply_text(catalog, "agents: []", prune=True, allow_mass_removal=True)
    assert export_configuration(catalog)["agents"] == []


def test_prune_refuses_a_service_that_has_a_release(catalog):
    catalog.apply_changes({"release/shop@1.0.0": Release(service="shop", version="1.0.0")}, 2)
    with pytest.raises(InvalidInput, match=r"Cannot prune: services: shop has releases"):
        reconcile_text(catalog, "services: []", prune=True)


def test_an_oauth_client_moves_between_agents_but_is_never_shared(catalog):
    with pytest.raises(
        InvalidInput, match="line 1: agents: the OAuth client assistant is also bound to the agent clerk"
    ):
        reconcile_text(catalog, "agents: [{name: auditor, oauth_clients: [assistant]}]")
    apply_text(catalog, "agents: [{name: new, oauth_clients: [assistant]}, {name: clerk}]")
    assert principals.find_oauth_client_agent(catalog, "assistant") == "new"


def test_a_restriction_must_match_an_agent_in_the_catalog_or_the_files(catalog):
    rules = "rules:\n  - effect:deny;agent:newcomer;resource:*\n"
    with pytest.raises(InvalidInput, match="line 2: rules: agent:newcomer matches no agent"):
        reconcile_text(catalog, rules)
    assert reconcile_text(catalog, rules, allow_unmatched=True).diff
    assert reconcile_text(catalog, rules + "agents: [{name: newcomer}]").diff


def test_digest_follows_the_configuration_and_the_files_but_not_other_items(catalog):
    text = "agents: [{name: new}]"
    digest = reconcile_text(catalog, text).digest
    catalog.apply_changes({"setting/model": SharedSetting(value="m")}, 9)
    assert reconcile_text(catalog, text).digest == digest
    assert reconcile_text(catalog, "agents: [{name: new, roles: [a]}]").digest != digest
    apply_text(catalog, "approvers: [{name: other}]")
    assert reconcile_text(catalog, text).digest != digest


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Nothing is declared in a.yaml"),
        ("# only a comment\n{}", "Nothing is declared"),
        ("- name: a", "line 1: put each list under"),
        ("agents:\n  - name: two words", "line 2: agents.name: start with a letter"),
        ("agents:\n", "line 1: agents: should be a list"),
        ("rules: []\nagent: []", "line 2: agent: unknown key; did you mean agents?"),
        ("agents:\n  - name: a\n    role: b", "line 3: agents.role: unknown key; did you mean roles?"),
        (
            "agents:\n  - name: a\n  - name: a\n    roles: [b]",
            "line 3: agents: a is declared differently in a.yaml, line 2",
        ),
        ("administrators:\n  - name: a", "line 2: administrators.role: missing"),
        ("administrators:\n  - {name: a, role: admin, services: }", "line 2: administrators: services is empty"),
        ("administrators:\n  - {name: a, role: admin, services: []}", "line 2: administrators.services"),
        ("administrators:\n  - {name: admin, role: admin}", "line 2: administrators: The name admin belongs"),
        ("group_mappings:\n  - group: a", "line 2: group_mappings: give `role`"),
        ("rules:\n  - role:a;resource:b\n  - role:a", "line 3: rules: 'role:a': a rule needs resource"),
        ("agents:\n\t- name: a", "line 2: "),
    ],
)
def test_an_error_names_its_file_and_line(text, message):
    with pytest.raises(InvalidInput) as raised:
        reconcile_text(Catalog(), text, prune=True)
    assert "a.yaml" in raised.value.message
    assert message in raised.value.message
