import pytest

from reach.domain.catalog import principals, releases
from reach.domain.catalog.items import Principal
from reach.protocol.errors import Forbidden
from reach.protocol.tool import ServiceSpec
from support.catalogs import build_catalog, build_tool


def register_tools(catalog, service, *tool_ids, by_admin=False, group=None):
    tools = [build_tool(tool_id, group=group or service) for tool_id in tool_ids]
    spec = ServiceSpec(service_name=service, version=f"{catalog.revision}.0.0", tools=tools)
    catalog.apply_changes(releases.register_release(catalog, spec, by_admin=by_admin), catalog.revision + 1)


@pytest.fixture
def catalog():
    patterns = ("billing.list*", "get_invoice*", "hr.fire", "payroll.*", "crm.*", "*.ping")
    rules = [f"role:clerk;tool:{pattern}" for pattern in patterns]
    return build_catalog([build_tool("billing.listAll"), build_tool("get_invoice")], *rules)


@pytest.mark.parametrize(
    "tool_id", ["billing.listMine", "billing.other", "Billing.other", "billing", "get_invoices", "hr.fire", "payroll.x"]
)
def test_a_service_cannot_take_a_prefix_or_a_rule_of_another(catalog, tool_id):
    with pytest.raises(Forbidden, match="reach service set crm --prefix"):
        register_tools(catalog, "crm", tool_id)


def test_a_service_takes_its_own_name_and_unused_prefixes(catalog):
    register_tools(catalog, "crm", "crm.get", "leads.ping", "billings.list")
    with pytest.raises(Forbidden, match="belongs to crm"):
        register_tools(catalog, "other", "leads.get")


def test_services_that_share_a_prefix_keep_it_but_not_each_others_rules(catalog):
    register_tools(catalog, "crm", "billing.note", by_admin=True)
    register_tools(catalog, "crm", "billing.note", "billing.tag")
    register_tools(catalog, "erp", "billing.listOpen")
    for by_admin in (False, True):
        with pytest.raises(Forbidden, match=r"billing\.list\*"):
            register_tools(catalog, "crm", "billing.listMine", by_admin=by_admin)


def test_an_assigned_prefix_is_open_to_its_service_and_closed_to_others(catalog):
    connector = Principal(kind="connector", name="crm", prefixes=["billing", "leads"])
    catalog.apply_changes(principals.add_principal(catalog, connector, "key"), 5)
    register_tools(catalog, "crm", "billing.listMine")
    with pytest.raises(Forbidden, match="belongs to crm"):
        register_tools(catalog, "other", "leads.get")


def test_a_prefix_outlasts_the_retirement_of_its_tools(catalog):
    catalog.apply_changes(releases.finish_retirement(catalog, catalog.releases["erp@1.0.0"]), 5)
    with pytest.raises(Forbidden, match="belongs to erp"):
        register_tools(catalog, "crm", "billing.listAll")


def test_a_service_cannot_enter_the_group_of_another(catalog):
    for service, group in (("crm", "shop"), ("crm", "shop/leads"), ("shop", "shop")):
        with pytest.raises(Forbidden, match="is in the group"):
            register_tools(catalog, service, "leads.get", group=group)
