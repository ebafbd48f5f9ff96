from reach.domain.catalog import releases
from reach.domain.catalog.items import build_rule_key
from reach.domain.routing.types import Candidate, Route
from reach.protocol.tool import ServiceSpec
from support.catalogs import MONDAY_NOON_UTC, build_catalog, build_tool, decide_fields, summarize_verdict

FIELDS = {
    "sku": {"type": "string", "pattern": "^B\\d+$"},
    "count": {"type": "integer", "minimum": 1},
    "most": {"anyOf": [{"type": "number"}, {"type": "null"}]},
    "note": {"type": "string"},
    "rush": {"type": "boolean"},
}
CATALOG = build_catalog(
    [
        build_tool("get", properties=FIELDS, required=["sku"], constraints=[{"rule": "params.count <= params.most"}]),
        build_tool("put", "write", properties=FIELDS),
    ],
    "role:clerk;resource:shop;approval:none",
)


def build_route(tool_id, outcome="auto"):
    return Route(outcome, (Candidate(f"{tool_id}@1.0.0", tool_id, 0.9, 0.8, 0.1),), 0.99, "clear")


def test_each_invalid_field_has_an_error_that_omits_its_value():
    error = decide_fields(CATALOG, tool="get", params={"count": 0, "rush": "hunter2", "colour": 1}).rejection.error
    assert error.fields.keys() == {"sku", "count", "rush", "colour"}
    assert (error.fields["sku"], error.fields["colour"]) == ("is required", "is not a parameter")
    assert error.parameters["properties"] == FIELDS
    assert "hunter2" not in error.message


def test_an_error_inside_an_optional_field_names_the_nested_field():
    address = {"type": "object", "properties": {"zip": {"type": "string", "minLength": 5}}, "required": ["city"]}
    properties = {"address": {"anyOf": [address, {"type": "null"}]}}
    catalog = build_catalog([build_tool("get", properties=properties)], "role:clerk;resource:shop")
    fields = decide_fields(catalog, tool="get", params={"address": {"zip": "123"}}).rejection.error.fields
    assert fields == {"address.city": "is required", "address.zip": "is shorter than 5 characters"}
    assert list(decide_fields(catalog, tool="get", params={"address": 1}).rejection.error.fields) == ["address"]


def test_only_lossless_coercions_are_applied():
    params = {"sku": "B1", "count": "3", "most": "4.5", "note": 7, "rush": "false"}
    coerced = {"sku": "B1", "count": 3, "most": 4.5, "note": "7", "rush": False}
    assert decide_fields(CATALOG, tool="get", params=params).target.params == coerced
    for ambiguous_params in ({"count": "007"}, {"count": "3.5"}, {"count": "1,000"}, {"count": True}, {"rush": "no"}):
        assert (
            summarize_verdict(decide_fields(CATALOG, tool="get", params={"sku": "B1", **ambiguous_params})) == "invalid"
        )


def test_a_constraint_checks_across_fields_that_are_present():
    assert summarize_verdict(decide_fields(CATALOG, tool="get", params={"sku": "B1", "count": 5})) == "allowed"
    rejection = decide_fields(CATALOG, tool="get", params={"sku": "B1", "count": 5, "most": 2}).rejection
    assert list(rejection.error.fields) == ["count, most"]


def test_text_fills_a_read_but_never_runs_a_write():
    assert decide_fields(CATALOG, text="这个B20417还有没有货", route=build_route("get")).target.params == {
        "sku": "B20417"
    }
    rejection = decide_fields(CATALOG, text="order B1", route=build_route("put")).rejection
    assert (rejection.status, [card.tool for card in rejection.candidates]) == ("confirm", ["put"])


def test_text_beside_a_tool_is_only_context():
    assert summarize_verdict(decide_fields(CATALOG, tool="get", text="B20417")) == "invalid"


def test_a_snapshot_binds_versions_but_never_policy():
    catalog = build_catalog([build_tool("get")], "role:clerk;resource:shop")
    snapshot = {"id": "task", "time": "2027-01-04T11:00:00Z"}
    newer = ServiceSpec(
        service_name="erp", version="1.1.0", tools=[build_tool("get").model_copy(update={"version": "1.1.0"})]
    )
    catalog.apply_changes(releases.register_release(catalog, newer, by_admin=True), 5)
    catalog.apply_changes(releases.publish_release(catalog, catalog.releases["erp@1.1.0"], MONDAY_NOON_UTC - 60), 6)
    assert decide_fields(catalog, tool="get").target.version == "1.1.0"
    assert decide_fields(catalog, tool="get", snapshot=snapshot).target.version == "1.0.0"
    catalog.apply_changes({build_rule_key(rule): None for rule in catalog.rules.values()}, 7)
    assert summarize_verdict(decide_fields(catalog, tool="get", snapshot=snapshot)) == "denied"
