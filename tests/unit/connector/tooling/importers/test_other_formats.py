"""The schemas of tools that are imported from WSDL and MCP tool lists."""

from pathlib import Path

from support import backends


def test_a_nillable_element_takes_null(import_service):
    shop = import_service(Path(backends.__file__).with_name("values.wsdl"))
    assert shop.is_valid("Order", {"Phone": None, "Home": None})
    assert not shop.is_valid("Order", {"Fee": None})


def test_a_list_of_flags_names_its_values(import_service):
    shop = import_service(Path(backends.__file__).with_name("values.wsdl"))
    assert shop.tools["Order"].parameters["properties"]["Flags"]["items"].get("enum") == ["Gift", "Fragile"]


def test_mcp_tool_is_a_read_only_with_the_read_only_hint(import_service):
    union_schema = {"anyOf": [{"properties": {"a": {"$ref": "#/definitions/N"}}}, {"properties": {"b": {}}}]}
    tools = [
        {"name": "find", "annotations": {"readOnlyHint": True}, "inputSchema": {"type": "object"}},
        {"name": "get_next", "inputSchema": union_schema | {"definitions": {"N": {"type": "integer"}}}},
        {"name": "broken", "inputSchema": {"$ref": "#/gone"}},
    ]
    shop = import_service({"tools": tools})
    assert {name: tool.effect for name, tool in shop.tools.items()} == {"find": "read", "get_next": "write"}
    assert shop.tools["get_next"].parameters["properties"] == {"a": {"type": "integer"}, "b": {}}
    assert list(shop.skipped) == ["broken"]
