import pytest

from reach.domain.catalog.user_services import find_user_services
from support.catalogs import build_catalog, build_tool

TOOLS = [
    build_tool("stock.get"),
    build_tool("mail.get", on_behalf_of="user"),
    build_tool("order.create", "write", compensate={"tool": "order.cancel"}),
    build_tool("order.cancel", "write", on_behalf_of="user"),
]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("agent:bot;tool:mail.get", {"erp"}),
        ("agent:bot;tool:order.create", {"erp"}),
        ("agent:bot;tool:stock.get", set()),
        ("agent:other;tool:mail.get", set()),
    ],
)
def test_service_receives_tokens_only_if_the_agent_can_reach_a_per_user_tool(rule, expected):
    assert find_user_services(build_catalog(TOOLS, rule), "bot", default_allow=False) == expected
