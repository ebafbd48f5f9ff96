import pytest

from reach.domain.catalog import releases
from reach.domain.catalog.state import Catalog
from reach.protocol.errors import Conflict
from reach.protocol.tool import ServiceSpec
from support.catalogs import build_tool


def build_service(limits=None, **changes):
    keys = {"idempotent": True, "sensitive": ["pin"], "compensate": {"tool": "void", "params": {"title": "result.id"}}}
    tools = [build_tool("pay", "write", **keys | changes), build_tool("void", "write")]
    limits = {"concurrency_limit": 8, "rate_limit": "10/s", **(limits or {})}
    return ServiceSpec(service_name="erp", version="1.0.0", tools=tools, **limits)


def publish_service(service):
    catalog = Catalog()
    catalog.apply_changes(releases.register_release(catalog, service, by_admin=True), 1)
    catalog.apply_changes(releases.publish_release(catalog, catalog.releases["erp@1.0.0"], 1.0), 2)
    return catalog


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"idempotent": False}, "idempotent: True -> False"),
        ({"sensitive": ["pin", "card"]}, "sensitive: added card"),
        ({"compensate": None}, "compensate: removed"),
        ({"compensate": {"tool": "void", "params": {"title": "result.key"}}}, "compensate.params.title"),
        ({"constraints": [{"rule": "params.amount < 100"}]}, "constraints"),
        ({"purposes": {"audit": {"fields": ["id"]}}}, "purposes.audit: added"),
        ({"group": "refunds"}, "group: 'shop' -> 'refunds'"),
        ({"job": True}, "job"),
        ({"strict": True}, "strict"),
        ({"reconcile": True}, "reconcile"),
        ({"limits": {"concurrency_limit": 2}}, "concurrency_limit: 8 -> 2"),
        ({"limits": {"rate_limit": "100/m"}}, "rate_limit: '10/s' -> '100/m'"),
    ],
)
def test_a_worker_is_refused_until_its_changed_file_is_registered(changes, expected):
    catalog, changed_service = publish_service(build_service()), build_service(**changes)
    with pytest.raises(Conflict, match=expected):
        releases.check_registered(catalog, changed_service)
    catalog.apply_changes(releases.register_release(catalog, changed_service, by_admin=True), 3)
    releases.check_registered(catalog, changed_service)


def test_an_older_replica_restarts_after_a_tuning_or_a_stricter_registration():
    registered = build_service({"concurrency_limit": 2}, sensitive=["card", "pin"], timeout_s=3, examples=["pay it"])
    assert releases.check_registered(publish_service(registered), build_service()) is None


def test_a_published_write_cannot_become_idempotent_in_place():
    with pytest.raises(Conflict, match="idempotent: false"):
        releases.register_release(publish_service(build_service(idempotent=False)), build_service(), by_admin=True)
