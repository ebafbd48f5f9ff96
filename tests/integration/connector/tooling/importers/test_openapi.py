"""Tools that are imported from OpenAPI, called against a local server."""

import asyncio
import json
from urllib.parse import parse_qsl

import pytest
from aiohttp import web

from reach.protocol import limits
from reach_connector import ToolError
from support.api_descriptions import (
    FILE,
    INTEGER,
    PNG,
    STRING,
    build_api,
    build_object,
    build_operation,
    build_parameter,
    build_ref,
    parse_multipart,
)


async def test_same_name_in_four_locations_is_sent_to_each(import_service, http_server):
    operation = build_operation(
        body=build_object("id", id=INTEGER),
        parameters=[build_parameter("id", "query"), build_parameter("id", "header")],
    )
    shop = import_service(
        build_api({"/pets/{id}": {"parameters": [build_parameter("id", "path")], "put": operation}}),
        http_server.address,
    )
    await shop.call_tool("t", {"id": "a/b", "query_id": "q", "header_id": "h", "body_id": 7})
    [request] = http_server.requests
    assert (request.method, request.raw_path, request.headers["id"]) == ("PUT", "/pets/a%2Fb?id=q", "h")
    assert json.loads(http_server.bodies[0]) == {"id": 7}
    assert not shop.is_valid("t", {"id": "a"})
    assert not shop.is_valid("t", {"body_id": 7})


async def test_a_cyclic_type_is_checked_and_trimmed_at_every_depth(import_service, http_server):
    node = build_object("name", name=STRING, children={"type": "array", "items": build_ref("Node")})
    shop = import_service(
        build_api(
            {"/tree": {"post": build_operation(body=build_ref("Node"), reply=build_ref("Node"))}}, {"Node": node}
        ),
        http_server.address,
    )
    tree, invalid_tree, tree_with_extra_field = {"name": "leaf"}, {"name": 1}, {"name": "leaf", "cost": 1}
    for _ in range(12):
        tree, invalid_tree, tree_with_extra_field = (
            {"name": "n", "children": [value]} for value in (tree, invalid_tree, tree_with_extra_field)
        )
    http_server.respond = lambda _: tree_with_extra_field
    assert await shop.call_tool("t", tree) == tree == json.loads(http_server.bodies[0])
    assert not shop.is_valid("t", invalid_tree)


async def test_a_served_description_may_name_its_server_by_a_path(import_service, http_server):
    http_server.respond = lambda _: build_api({"/pets": {"get": build_operation()}}, servers=[{"url": "/v3"}])
    shop = await asyncio.to_thread(import_service, f"{http_server.address}/docs/openapi.json", None)
    await shop.call_tool("t", {})
    assert [request.path for request in http_server.requests] == ["/docs/openapi.json", "/v3/pets"]


async def test_subtypes_that_extend_their_own_union_keep_their_fields(import_service, http_server):
    schemas = {
        "Pet": {**build_object("kind", kind=STRING), "oneOf": [build_ref("Cat"), build_ref("Dog")]},
        "Cat": {"allOf": [build_ref("Pet"), build_object("lives", lives=INTEGER)]},
        "Dog": {"allOf": [build_ref("Pet"), build_object("bark", bark=STRING)]},
        "Shape": {**build_object(kind=STRING), "discriminator": {"propertyName": "kind"}},
    }
    reply = build_object(
        pet=build_ref("Pet"), shape=build_ref("Shape"), other={"oneOf": [build_ref("Cat"), {"type": "object"}]}
    )
    shop = import_service(
        build_api({"/": {"post": build_operation(body=build_ref("Pet"), reply=reply)}}, schemas), http_server.address
    )
    cat = {"kind": "cat", "lives": 9}
    http_server.respond = lambda _: {"pet": cat, "shape": {"kind": "circle", "radius": 1}, "other": {"free": 1}}
    assert await shop.call_tool("t", {"body": cat}) == http_server.respond(None)
    assert json.loads(http_server.bodies[0]) == cat
    assert not shop.is_valid("t", {"body": {"kind": "cat"}})


async def test_a_reply_may_hold_nulls_and_new_enum_values_but_not_a_new_type(import_service, http_server):
    reply = build_object("state", "count", state={**STRING, "enum": ["open"]}, count=INTEGER)
    shop = import_service(build_api({"/": {"get": build_operation(reply=reply)}}), http_server.address)
    http_server.respond = lambda _: {"state": "held", "count": None}
    assert await shop.call_tool("t", {}) == {"state": "held", "count": None}
    http_server.respond = lambda _: {"count": "many"}
    with pytest.raises(ToolError, match="schema drift"):
        await shop.call_tool("t", {})


@pytest.mark.parametrize(
    ("method", "media", "schema", "params", "expected_body"),
    [
        ("post", "application/json", {"type": "array", "items": INTEGER}, {"body": [1, 2]}, b"[1,2]"),
        ("patch", "application/merge-patch+json", build_object(a=INTEGER), {"a": 1}, b'{"a":1}'),
        ("delete", "application/json", build_object(a=INTEGER), {"a": 1}, b'{"a":1}'),
        ("post", "application/json", {"additionalProperties": INTEGER}, {"body": {"x": 1}}, b'{"x":1}'),
        ("post", "application/json", build_object(**{"@type": STRING}), {"type": "a"}, b'{"@type":"a"}'),
        (
            "post",
            "application/x-www-form-urlencoded",
            build_object(a={"items": STRING}),
            {"a": ["&", "2"]},
            b"a=%26&a=2",
        ),
        ("post", "text/csv", STRING, {"body": "a,b"}, b"a,b"),
        ("put", "image/png", {**STRING, "format": "binary"}, {"body": FILE}, PNG),
        (
            "post",
            "application/xml",
            build_object(id={**INTEGER, "xml": {"attribute": True}}, tags={"type": "array", "xml": {"wrapped": True}})
            | {"xml": {"name": "pet"}},
            {"id": 1, "tags": {"tags": ["<"]}},
            b'<?xml version="1.0" encoding="utf-8"?>\n<pet id="1"><tags><tags>&lt;</tags></tags></pet>',
        ),
    ],
)
async def test_each_kind_of_body_is_sent_as_described(
    import_service, http_server, method, media, schema, params, expected_body
):
    await import_service(
        build_api({"/": {method: build_operation(body=schema, media=media)}}), http_server.address
    ).call_tool("t", params)
    assert (http_server.requests[0].content_type, http_server.bodies[0]) == (media, expected_body)


async def test_multipart_carries_files_and_a_file_cannot_add_a_header(import_service, http_server):
    body = build_object("photo", photo={**STRING, "format": "binary"}, meta=build_object(a=INTEGER), note=STRING)
    shop = import_service(
        build_api({"/": {"post": build_operation(body=body, media="multipart/form-data")}}), http_server.address
    )
    await shop.call_tool("t", {"photo": FILE, "meta": {"a": 1}, "note": "hi"})
    assert parse_multipart(http_server) == {
        "photo": ("a%22.png", PNG),
        "meta": (None, b'{"a":1}'),
        "note": (None, b"hi"),
    }
    for fault in ({"content_type": "a/b\r\nX: 1"}, {"base64": "not base64!"}):
        with pytest.raises(ToolError, match="Nothing was sent"):
            await shop.call_tool("t", {"photo": FILE | fault})
    assert len(http_server.requests) == 1


async def test_parameter_styles_are_written_as_described(import_service, http_server):
    texts, span = {"type": "array", "items": STRING}, build_object(low=INTEGER)
    parameters = [
        build_parameter("v", "path", style="matrix"),
        build_parameter("each", "query", texts),
        build_parameter("joined", "query", texts, explode=False),
        build_parameter("piped", "query", texts, style="pipeDelimited"),
        build_parameter("deep", "query", span, style="deepObject"),
        build_parameter("loose", "query", span),
        build_parameter("page[size]", "query", INTEGER),
        {"name": "where", "in": "query", "content": {"application/json": {"schema": span}}},
        build_parameter("seen", "cookie"),
    ]
    shop = import_service(
        build_api({"/a{v}/{undeclared}#List": {"get": build_operation(parameters=parameters)}}), http_server.address
    )
    values = {name: ["a", "b"] for name in ("each", "joined", "piped")}
    values |= {name: {"low": 1} for name in ("deep", "loose", "where")}
    await shop.call_tool("t", {"v": "1", "undeclared": "u", "page_size": 5, "seen": "x", **values})
    [request] = http_server.requests
    assert (request.path, dict(request.cookies)) == ("/a;v=1/u", {"seen": "x"})
    expected = 'each=a&each=b&joined=a,b&piped=a|b&deep[low]=1&low=1&page[size]=5&where={"low":1}'
    assert sorted(request.query.items()) == sorted(parse_qsl(expected))
    assert not shop.is_valid("t", {"v": "1", "undeclared": "u", "loose": {"admin": 1}})


async def test_swagger_2_bodies_forms_and_lists(import_service, http_server, monkeypatch):
    def build_array_parameter(name, location, **extra_keys):
        return {"name": name, "in": location, "type": "array", "items": STRING, **extra_keys}

    pet = {"$ref": "#/definitions/Pet"}
    find = [
        build_array_parameter("a", "query", required=True),
        build_array_parameter("b", "query", collectionFormat="multi"),
    ]
    operations = {
        "get": build_operation("find", parameters=find, responses={"200": {"schema": pet}}),
        "put": build_operation("save", parameters=[{"name": "pet", "in": "body", "schema": pet}]),
        "post": build_operation("form", parameters=[build_array_parameter("c", "formData", collectionFormat="tsv")]),
        "patch": build_operation("upload", parameters=[{"name": "photo", "in": "formData", "type": "file"}]),
    }
    spec = {"swagger": "2.0", "host": "live.invalid", "paths": {"/pets": operations}}
    spec |= {"definitions": {"Pet": build_object("name", name=STRING)}, "security": [{"login": []}]}
    shop = import_service(spec | {"securityDefinitions": {"login": {"type": "basic"}}}, f"{http_server.address}/v2")
    monkeypatch.setenv("SHOP_LOGIN_USERNAME", "ann")
    monkeypatch.setenv("SHOP_LOGIN_PASSWORD", "pw")
    http_server.respond = lambda _: {"name": "Rex", "cost": 1}
    assert await shop.call_tool("find", {"a": ["1", "2"], "b": ["3", "4"]}) == {"name": "Rex"}
    await shop.call_tool("save", {"name": "Rex"})
    await shop.call_tool("form", {"c": ["1", "2"]})
    await shop.call_tool("upload", {"photo": FILE})
    assert http_server.requests[0].raw_path == "/v2/pets?a=1,2&b=3&b=4"
    assert http_server.requests[0].headers["Authorization"] == "Basic YW5uOnB3"
    assert http_server.bodies[1:3] == [b'{"name":"Rex"}', b"c=1%092"]
    assert parse_multipart(http_server)["photo"][1] == PNG
    assert [tool.effect for tool in shop.tools.values()] == ["read", "write", "write", "write"]


async def test_credentials_come_from_the_environment_and_stay_at_the_endpoint(import_service, http_server, monkeypatch):
    flows = {"clientCredentials": {"tokenUrl": "https://live.invalid/token"}}
    schemes = {
        "key": {"type": "apiKey", "in": "query", "name": "k"},
        "oauth": {"type": "oauth2", "flows": flows},
        "digest": {"type": "http", "scheme": "digest"},
    }
    connector_parameters = [
        build_parameter("k", "query", required=True),
        build_parameter("Host", "header"),
        build_parameter("X-Idempotency-Key", "header"),
    ]
    operations = {
        "post": build_operation("keyed", parameters=connector_parameters, servers=[{"url": "https://other.invalid"}]),
        "put": build_operation("also_keyed"),
        "get": build_operation("token", security=[{"digest": []}, {"oauth": ["read"]}]),
        "delete": build_operation("open", security=[]),
    }
    spec = build_api(
        {"/": operations}, schemes=schemes, security=[{"key": []}], servers=[{"url": "https://live.invalid"}]
    )
    shop = import_service(spec, http_server.address)
    assert "live.invalid" not in shop.file.read_text()
    assert "base_url: https" not in shop.file.read_text()
    assert shop.tools["keyed"].parameters["properties"] == {}
    for name in ("SHOP_KEY", "SHOP_OAUTH_CLIENT_ID", "SHOP_OAUTH_CLIENT_SECRET"):
        assert name in "".join(shop.report.notes)
        monkeypatch.setenv(name, "planted")
    http_server.respond = lambda _: web.json_response({"access_token": "fresh"})
    for tool in ("keyed", "token", "open"):
        await shop.call_tool(tool, {})
    keyed, grant, token, anonymous = http_server.requests
    assert keyed.raw_path == "/?k=planted"
    assert keyed.headers["X-Idempotency-Key"]
    assert (grant.path, http_server.bodies[1]) == ("/token", b"grant_type=client_credentials&scope=read")
    assert (token.raw_path, token.headers["Authorization"]) == ("/", "Bearer fresh")
    assert (anonymous.raw_path, anonymous.headers.get("Authorization")) == ("/", None)


async def test_unsupported_operation_is_skipped_with_its_reason_and_nothing_is_fetched(
    import_service, http_server, tmp_path
):
    (tmp_path / "types").mkdir()
    (tmp_path / "types" / "pet.yaml").write_text("Pet: {properties: {tag: {$ref: '#/Tag'}}}\nTag: {type: integer}")
    unsupported = {
        "/remote": (build_operation(body={"$ref": f"{http_server.address}/pet.json"}), "is not fetched"),
        "/outside": (build_operation(body={"$ref": "../private.yaml"}), "leaves the description's directory"),
        "/dangling": (build_operation(body=build_ref("Gone")), "points to nothing"),
        "/mixed": (build_operation(body=STRING, media="multipart/mixed"), "multipart/mixed"),
        "/nameless": (build_operation(parameters=[{"in": "query"}]), "lacks `name`"),
        "/header": (build_operation(parameters=[build_parameter("a b", "header")]), "not a valid header"),
        "/{open": (build_operation(), "write a path"),
        "/garbled": (build_operation(parameters=7), "malformed"),
        "/empty": (None, "not described"),
    }
    malformed_schema = build_object(
        a={"type": "String", "pattern": "([", "required": True, "maxLength": "9", "description": "\ud83d"}
    )
    paths = {path: {"post": operation} for path, (operation, _) in unsupported.items()} | {
        "/split": {
            "post": build_operation("split", {"$ref": "types/pet.yaml#/Pet"}, summary="Smile 😀"),
            "trace": build_operation(),
        },
        "/sloppy": {"post": build_operation("sloppy", malformed_schema, reply=build_ref("Gone")), "x-internal": True},
    }
    shop = import_service(build_api(paths))
    assert list(shop.tools) == ["split", "sloppy"]
    assert len(shop.skipped) == len(unsupported) + 1
    for path, (_, reason) in unsupported.items():
        assert reason in shop.skipped[f"POST {path}"]
    assert [shop.is_valid("split", {"tag": value}) for value in (1, "a")] == [True, False]
    assert [shop.is_valid("sloppy", value) for value in ({"a": "x"}, {"a": 1}, {})] == [True, False, False]
    assert shop.tools["split"].description == "Smile 😀"
    assert http_server.requests == []


async def test_large_type_graph_is_truncated_without_rejecting_or_losing_data(import_service, http_server):
    described_fields = {f"f{n}": {**STRING, "description": "word " * 100} for n in range(10)}
    schemas = {f"T{n}": build_object(next=build_ref(f"T{(n + 1) % 200}"), **described_fields) for n in range(200)}
    assert len(json.dumps(schemas)) > limits.TOOL_BYTES
    shop = import_service(
        build_api({"/": {"post": build_operation(body=build_ref("T0"), reply=build_ref("T0"))}}, schemas),
        http_server.address,
    )
    assert len(shop.tools["t"].model_dump_json()) < limits.TOOL_BYTES
    deep = {"f0": "bottom"}
    for _ in range(30):
        deep = {"next": deep}
    http_server.respond = lambda _: deep
    assert await shop.call_tool("t", deep) == deep


@pytest.mark.parametrize(
    ("head", "path"),
    [
        ({"openapi": "3.1.0"}, ""),
        ({"openapi": "3.0.3", "servers": []}, ""),
        ({"openapi": "3.0.3", "servers": [{"url": "v2"}]}, "/docs/v2"),
        ({"swagger": "2.0"}, ""),
        ({"swagger": "2.0", "basePath": "/v2"}, "/v2"),
    ],
)
async def test_served_description_without_a_host_defaults_to_its_origin(http_server, import_service, head, path):
    document = head | {"paths": {"/stock": {"get": {"operationId": "stock"}}}}
    http_server.respond = lambda request: document if request.path == "/docs/api.json" else {"path": request.path}
    shop = await asyncio.to_thread(import_service, f"{http_server.address}/docs/api.json", None)
    assert await shop.call_tool("stock", {}) == {"path": f"{path}/stock"}
