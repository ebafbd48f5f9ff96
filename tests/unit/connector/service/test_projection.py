import pytest

from reach_connector.service.projection import Projection

LINE = {"type": "object", "properties": {"sku": {"type": "string"}}}


@pytest.mark.parametrize(
    ("name", "reference"),
    [("Line", "#/$defs/Line"), ("a/b~", "#/$defs/a~1b~0"), ("Order Line", "#/$defs/Order%20Line"), ("Line", "#")],
)
def test_undeclared_field_is_dropped_behind_a_reference(name, reference):
    schema = {"properties": {"sku": {"type": "string"}, "line": {"$ref": reference}}, "$defs": {name: LINE}}
    payload = Projection([schema], schema).project({"line": {"sku": "P", "cost": 1}}, is_untyped=False)
    assert payload == {"line": {"sku": "P"}}
