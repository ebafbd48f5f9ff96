import pytest

from reach.domain.catalog import principals, releases
from reach.domain.catalog.items import Principal
from reach.protocol.errors import Conflict, InvalidInput
from support.catalogs import build_catalog, build_tool


def test_removing_an_agent_takes_its_name_out_of_rules_and_revokes_its_keys_for_good():
    rules = ("agent:bot;tool:a", "agent:bot,other;tool:b;approval_timeout:90s", "agent:bo*;tool:c", "role:bot;tool:d")
    catalog = build_catalog([build_tool("a")], *rules)
    agent = Principal(kind="agent", name="bot", keys={"old": None})
    catalog.apply_changes(principals.remove_principal(catalog, agent, 1), 5)
    assert {rule.text for rule in catalog.rules.values()} == {"agent:other;tool:b;approval_timeout:90s", *rules[2:]}

    with pytest.raises(Conflict, match="was removed"):
        principals.add_principal(catalog, agent, "new")
    catalog.apply_changes(principals.add_principal(catalog, agent, "new", restore=True), 6)
    restored = catalog.principals["agent", "bot"]
    assert (list(restored.keys), restored.revoked_key_ids, catalog.removed_principals) == (["new"], ["old"], {})


def test_a_connector_is_removed_only_after_its_releases_are_retired():
    catalog, connector = build_catalog([build_tool("a")]), Principal(kind="connector", name="erp")
    with pytest.raises(Conflict, match=r"erp@1\.0\.0"):
        principals.remove_principal(catalog, connector, 1)
    catalog.apply_changes(releases.finish_retirement(catalog, catalog.releases["erp@1.0.0"]), 5)
    assert principals.remove_principal(catalog, connector, 1)["principal/connector/erp"] is None


@pytest.mark.parametrize(
    "fields",
    [
        {"kind": "admin", "name": "Admin", "admin_role": "viewer"},
        {"kind": "admin", "name": "x"},
        {"kind": "agent", "name": "x", "admin_role": "admin"},
        {"kind": "approver", "name": "x", "services": ["erp"]},
    ],
)
def test_a_principal_with_attributes_that_do_not_fit_is_refused(fields):
    with pytest.raises(InvalidInput):
        principals.add_principal(build_catalog([build_tool("a")]), Principal(**fields), "key")


def test_an_empty_list_of_services_does_not_mean_all_services():
    with pytest.raises(InvalidInput, match="services"):
        principals.set_attributes(Principal(kind="admin", name="x", admin_role="admin", services=["erp"]), services=[])
