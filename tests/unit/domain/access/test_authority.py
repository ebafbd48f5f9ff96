from types import SimpleNamespace

import pytest

from reach.domain.access.actor import Actor, Person, RoleGrant, build_person_actor
from reach.domain.access.authority import Authority, require_entry_access, require_intent_access
from reach.domain.access.scope import ServiceScope, resolve_scope, restrict_trace
from reach.domain.catalog import releases
from reach.domain.catalog.items import GroupMapping, build_group_key
from reach.protocol.errors import Forbidden
from reach.protocol.tool import ServiceSpec
from reach.storage.ledger.operator_actions import check_approver
from support.catalogs import build_catalog, build_tool

MAPPINGS = [
    GroupMapping(group="/all/viewers", admin_role="viewer"),
    GroupMapping(group="erp-team", admin_role="admin", services=["erp"]),
    GroupMapping(group="finance", roles=["finance"]),
]


@pytest.fixture
def catalog():
    tools = [build_tool("erp.get"), build_tool("erp.audit", purposes={"audit": {"tool": "crm.get"}})]
    catalog = build_catalog(tools)
    spec = ServiceSpec(service_name="crm", version="1.0.0", tools=[build_tool("crm.get")])
    catalog.apply_changes(releases.register_release(catalog, spec, by_admin=True), 5)
    catalog.apply_changes({build_group_key(mapping.group): mapping for mapping in MAPPINGS}, 6)
    return catalog


def sign_in(catalog, *groups, email="a@example.com", now=0):
    return build_person_actor(Person("admin", email, groups, expires_at=10), catalog, now)


def build_admin(role, *services, **fields):
    return Actor("admin", "someone", "key", (RoleGrant(role, frozenset(services) or None),), **fields)


def test_roles_of_several_groups_do_not_combine_into_a_wider_one(catalog):
    actor = sign_in(catalog, "/all/viewers", "erp-team")
    assert (actor.role, actor.is_platform_admin, actor.is_approver) == ("admin", False, False)
    assert (actor.get_services("viewer"), actor.get_services("operator")) == (None, {"erp"})
    assert not Authority("operator", platform_wide=True).accepts(actor)
    assert not actor.has_role("operator", "erp", "crm")


def test_a_person_needs_a_mapped_group_and_an_unexpired_sign_in(catalog):
    assert sign_in(catalog, "other") is None
    assert sign_in(catalog, "erp-team", now=10) is None
    approver = sign_in(catalog, "finance")
    assert (approver.kind, approver.approver_roles) == ("approver", {"finance"})
    assert resolve_scope(approver, catalog) == ServiceScope(frozenset(), frozenset())


@pytest.mark.parametrize("email", [None, "admin"])
def test_a_person_cannot_have_the_name_of_a_key_holder(catalog, email):
    assert sign_in(catalog, "erp-team", email=email).label == "admin:sub:admin"


@pytest.mark.parametrize(("services", "is_allowed"), [(["erp"], True), (["erp", "crm"], False), ([], False)])
def test_an_entry_needs_the_role_for_all_of_its_services(services, is_allowed):
    entry = SimpleNamespace(services=frozenset(services), call=SimpleNamespace(agent="someone"))
    require_entry_access(build_admin("operator"), "operator", entry)
    if is_allowed:
        require_entry_access(build_admin("operator", "erp"), "operator", entry)
    else:
        with pytest.raises(Forbidden):
            require_entry_access(build_admin("operator", "erp"), "operator", entry)


@pytest.mark.parametrize(
    "intent",
    [
        {"tool": "crm.get"},
        {"tool": "erp.audit"},
        {"tool": "missing"},
        {"tool": ["erp.get"]},
        {"text": "erp.get"},
        {"tool": "erp.get", "confirms": "a1"},
        {"steps": [{"id": "a", "tool": "erp.get"}]},
        {"cancel": "a1"},
    ],
)
def test_a_team_acts_as_an_agent_only_on_one_tool_of_its_own(catalog, intent):
    require_intent_access(build_admin("admin"), "admin", intent, catalog)
    require_intent_access(build_admin("admin", "erp"), "admin", {"tool": "erp.get"}, catalog)
    with pytest.raises(Forbidden):
        require_intent_access(build_admin("admin", "erp"), "admin", intent, catalog)


@pytest.mark.parametrize(
    ("actor", "required_roles", "is_allowed"),
    [
        (build_admin("admin"), ["finance"], True),
        (build_admin("admin", "erp"), [], False),
        (build_admin("operator"), [], False),
        (build_admin("viewer", "erp", approver_roles=frozenset(["finance"])), ["finance"], True),
        (build_admin("admin", "erp", approver_roles=frozenset(["legal"])), ["finance"], False),
        (build_admin("admin", email="Payee@example.com"), [], False),
    ],
)
def test_only_an_administrator_of_all_services_has_every_approver_role(actor, required_roles, is_allowed):
    call = SimpleNamespace(agent="bot", sent_by=None, user="payee@example.com", identity=None)
    entry = SimpleNamespace(call=call, approval_requirement=SimpleNamespace(roles=required_roles))
    assert (check_approver(actor, entry) is None) == is_allowed


def test_a_team_keeps_the_history_of_its_retired_tools(catalog):
    catalog.apply_changes(releases.finish_retirement(catalog, catalog.releases["erp@1.0.0"]), 7)
    assert resolve_scope(build_admin("viewer", "erp"), catalog).tool_ids == {"erp.get", "erp.audit"}


def test_a_trace_hides_the_planned_steps_and_routing_candidates_of_other_services():
    scope = ServiceScope(frozenset(["erp"]), frozenset(["erp.get"]))
    trace = {"reach_id": "a", "tool": None, "plan": None, "intent": None, "decision": None, "steps": []}
    assert restrict_trace(trace, scope) is None

    unfinished_plan = trace | {"intent": {"steps": [{"tool": "erp.get"}, {"tool": "crm.get"}]}}
    restricted = restrict_trace(unfinished_plan | {"steps": [{"tool": "erp.get"}]}, scope)
    assert (restricted["intent"], restricted["steps"]) == (None, [{"tool": "erp.get"}])

    routed = trace | {"tool": "erp.get", "decision": {"candidates": [{"tool_id": "erp.get"}, {"tool_id": "crm.get"}]}}
    assert restrict_trace(routed, scope)["decision"] == {"candidates": [{"tool_id": "erp.get"}]}
