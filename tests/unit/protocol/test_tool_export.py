import json
import re

import jsonschema_rs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reach.protocol.result import ToolCard
from reach.protocol.schema_references import resolve_local_reference
from reach.protocol.tool_export import (
    build_portable_schema,
    export_name,
    export_schema,
    import_arguments,
    parse_export_name,
)

LINE = {"type": "object", "properties": {"数量": {"type": "integer"}, "x" * 70: {"type": ["array", "null"]}}}
PARAMETERS = {
    "type": "object",
    "properties": {
        "订单号": {"type": "string", "default": {"required": ["kept"]}},
        "客户号": {"type": "array"},
        "_cursor": {"type": "integer"},
        "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}},
    },
    "required": ["订单号"],
    "additionalProperties": False,
    "$defs": {"line": LINE},
}


def test_an_exported_schema_has_portable_names_and_its_arguments_map_back():
    card = ToolCard(tool="t", version="1.0.0", name="t", description="", effect="read", parameters=PARAMETERS)
    original = json.dumps(PARAMETERS)
    schema = export_schema(card)
    order, customer, own_cursor, lines, cursor = schema["properties"]
    quantity, long_name = line_fields = schema["$defs"]["line"]["properties"]
    assert all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name) for name in (*schema["properties"], *line_fields))
    assert schema["properties"][customer]["items"] == line_fields[long_name]["items"] == {}
    assert (schema["required"], schema["properties"][order]["description"]) == ([order], "订单号")
    arguments = {order: "A1", own_cursor: 7, lines: [{quantity: 2, long_name: [], "a___b": 1}], cursor: "c"}
    assert jsonschema_rs.is_valid(schema, arguments)
    expected = {"订单号": "A1", "_cursor": 7, "lines": [{"数量": 2, "x" * 70: [], "a___b": 1}]}
    assert import_arguments(arguments, [PARAMETERS]) == (expected, "c")
    assert json.dumps(PARAMETERS) == original


@given(st.sets(st.from_regex(r"a[a_.-]{0,5}(b{60})?[a_.]{0,2}", fullmatch=True), min_size=2))
def test_export_names_are_legal_distinct_and_read_back(tool_ids):
    names = {export_name(tool_id): tool_id for tool_id in tool_ids}
    assert len(names) == len(tool_ids)
    for name, tool_id in names.items():
        assert re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name)
        assert parse_export_name(name) == (None if "___" in name else tool_id)


def test_a_choice_at_the_root_becomes_one_object_that_takes_every_branch():
    by_id = {"properties": {"by": {"const": "id"}, "id": {"type": "integer"}}, "required": ["by", "id"]}
    by_name = {"properties": {"by": {"const": "name"}, "name": {"type": "string"}}, "required": ["by", "name"]}
    schema = build_portable_schema({"oneOf": [{"$ref": "#/$defs/by_id"}, by_name], "$defs": {"by_id": by_id}})
    assert ("oneOf" in schema, schema["type"], schema["required"]) == (False, "object", ["by"])
    calls = [{"by": "id", "id": 1}, {"by": "name", "name": "x"}, {"by": "age"}, {"by": "id", "id": "x"}]
    assert [jsonschema_rs.is_valid(schema, call) for call in calls] == [True, True, False, False]


@pytest.mark.parametrize(
    ("reference", "expected"),
    [("#/$defs/a~1b/0", 7), ("#/$defs/a~1b/x", None), ("#/$defs/a~1b/0/x", None), ("#/none", None), ("b.json", None)],
)
def test_a_local_reference_is_a_json_pointer(reference, expected):
    assert resolve_local_reference({"$ref": reference}, {"$defs": {"a/b": [7]}}) == expected
