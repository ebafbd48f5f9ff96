"""The schemas, ids and marks of tools that are imported from OpenAPI."""

import re

import pytest

from support.api_descriptions import (
    INTEGER,
    STRING,
    build_api,
    build_object,
    build_operation,
    build_parameter,
    build_ref,
)

INTEGER_ARRAY, BOOLEAN = {"type": "array", "items": INTEGER}, {"type": "boolean"}


@pytest.mark.parametrize(
    ("version", "schema"),
    [
        ("3.0.3", {"type": "string", "enum": ["no", "1e3"], "nullable": True}),
        ("3.0.3", {"allOf": [build_ref("Answer")], "nullable": True}),
        ("3.0.3", {**build_ref("Answer"), "nullable": True}),
        ("3.1.0", {"type": ["string", "null"], "enum": ["no", "1e3"]}),
        ("3.1.0", {"oneOf": [build_ref("Answer"), {"type": "null"}]}),
    ],
)
def test_a_nullable_enum_takes_null_and_its_values_alone(import_service, version, schema):
    schemas = {"Answer": {"type": "string", "enum": ["no", "1e3"]}}
    shop = import_service(build_api({"/": {"post": build_operation(body=build_object(a=schema))}}, schemas, version))
    assert [shop.is_valid("t", {"a": value}) for value in (None, "no", "1e3", "yes", 1000)] == [True] * 3 + [False] * 2


@pytest.mark.parametrize(("type_name", "declared_value", "expected"), [("string", 1.5, "1.5"), ("integer", "2", 2)])
def test_enum_values_are_coerced_to_the_declared_type(import_service, type_name, declared_value, expected):
    shop = import_service(
        build_api({"/": {"post": build_operation(body=build_object(a={"type": type_name, "enum": [declared_value]}))}})
    )
    assert shop.is_valid("t", {"a": expected})


def test_all_of_gives_flat_parameters_with_every_parts_limits(import_service):
    base = build_object("id", "sku", id={**INTEGER, "readOnly": True}, sku=STRING, count={**INTEGER, "maximum": 9})
    count = {"minimum": 0, "exclusiveMinimum": True, "maximum": 99}
    body = {"allOf": [{"required": ["id", "note"]}, build_ref("Base"), build_object(count=count, note=STRING)]}
    shop = import_service(
        build_api({"/": {"post": build_operation(body=body)}}, {"Base": {**base, "additionalProperties": False}})
    )
    assert list(shop.tools["t"].parameters["properties"]) == ["sku", "count", "note"]
    assert sorted(shop.tools["t"].parameters["required"]) == ["note", "sku"]
    assert [shop.is_valid("t", {"sku": "a", "note": "b", "count": n}) for n in (0, 1, 9, 10)] == [0, 1, 1, 0]


def test_ids_are_short_distinct_and_do_not_depend_on_order(import_service):
    names = ["get_pet", "get.pet", "get_pet", "x" * 200 + "a", "x" * 200 + "b", "查询", "", "9 lives/list"]
    paths = [
        (f"/p{n}", {"get": build_operation(name, parameters=[build_parameter("y" * 90, "query")])})
        for n, name in enumerate(names)
    ]

    def import_tool_ids(paths):
        manifest = import_service(build_api(dict(paths))).service.manifest
        assert all(len(name) <= 64 for tool in manifest.tools for name in tool.parameter_names)
        return {tool.endpoint: tool.tool_id for tool in manifest.tools}

    ids_by_endpoint = import_tool_ids(paths)
    assert len(set(ids_by_endpoint.values())) == len(names)
    assert all(re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", value) for value in ids_by_endpoint.values())
    assert ids_by_endpoint == import_tool_ids(reversed(paths))


def test_passwords_and_cards_are_marked_sensitive(import_service):
    body = build_object(
        pin={**STRING, "format": "password"}, card=build_object(number=STRING, cvc=STRING), nextToken=STRING
    )
    assert import_service(build_api({"/": {"post": build_operation(body=body)}})).tools["t"].sensitive == [
        "cvc",
        "number",
        "pin",
    ]


def test_a_closed_schema_beside_alternatives_takes_the_fields_of_both(import_service):
    branch = {**build_object("id", id=INTEGER), "additionalProperties": False}
    body = {
        **build_object(options=STRING),
        "additionalProperties": False,
        "oneOf": [branch, build_object("name", name=STRING)],
    }
    assert import_service(build_api({"/": {"post": build_operation(body=body)}})).is_valid(
        "t", {"body": {"options": "a", "id": 1}}
    )


def test_deletes_and_credentials_are_marked(import_service):
    paths = {
        "/a": {
            "delete": build_operation("drop"),
            "post": build_operation("bulkRemove"),
            "get": build_operation("listRemoved", reply=build_object(nextToken=STRING)),
        },
        "/b": {
            "get": build_operation("getApp", reply=build_object(app=build_object(client_secret=STRING))),
            "post": build_operation("login", reply=STRING),
        },
        "/c": {"get": build_operation("getUser", reply=build_object(has_password=BOOLEAN))},
    }
    tools = import_service(build_api(paths)).tools
    assert {name: tool.model_dump().get("dangers") for name, tool in tools.items()} == {
        "drop": ["deletes"],
        "bulkRemove": ["deletes"],
        "listRemoved": [],
        "getApp": ["credentials"],
        "login": ["credentials"],
        "getUser": [],
    }
