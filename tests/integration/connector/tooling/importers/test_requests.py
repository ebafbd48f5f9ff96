"""The bytes that an imported tool sends."""

import base64
import io
import json
import subprocess
import sys
from pathlib import Path
from urllib.parse import parse_qsl

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from werkzeug.formparser import parse_form_data

from reach_connector import ToolError, load_service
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
from support.backends import servers
from support.connector_manifests import build_context

STRING_ARRAY = {"type": "array", "items": STRING}
COLORS, RGB = ["blue", "bl,ck", "brown"], {"R": 100, "G": 200}
FORM, MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data"
CHECK_SCRIPT = Path(__file__).parents[5] / "ops" / "import_check" / "check.py"


def get_schema(value):
    return (
        STRING_ARRAY
        if isinstance(value, list)
        else build_object(R=INTEGER, G=INTEGER)
        if isinstance(value, dict)
        else STRING
    )


@pytest.mark.parametrize(
    ("location", "style", "explode", "value", "expected"),
    [
        ("path", "simple", False, COLORS, "/blue,bl%2Cck,brown"),
        ("path", "simple", False, RGB, "/R,100,G,200"),
        ("path", "simple", True, RGB, "/R=100,G=200"),
        ("path", "label", False, COLORS, "/.blue,bl%2Cck,brown"),
        ("path", "label", True, COLORS, "/.blue.bl%2Cck.brown"),
        ("path", "label", True, RGB, "/.R=100.G=200"),
        ("path", "matrix", False, "é/;", "/;color=%C3%A9%2F%3B"),
        ("path", "matrix", False, RGB, "/;color=R,100,G,200"),
        ("path", "matrix", True, COLORS, "/;color=blue;color=bl%2Cck;color=brown"),
        ("path", "matrix", True, RGB, "/;R=100;G=200"),
        ("query", "form", False, COLORS, "/?color=blue,bl%2Cck,brown"),
        ("query", "form", False, RGB, "/?color=R,100,G,200"),
        ("query", "form", True, COLORS, "/?color=blue&color=bl%2Cck&color=brown"),
        ("query", "form", True, RGB, "/?R=100&G=200"),
        ("query", "spaceDelimited", False, COLORS, "/?color=blue%20bl%2Cck%20brown"),
        ("query", "pipeDelimited", False, RGB, "/?color=R%7C100%7CG%7C200"),
        ("query", "deepObject", True, RGB, "/?color%5BR%5D=100&color%5BG%5D=200"),
        ("header", "simple", False, RGB, "R,100,G,200"),
        ("header", "simple", True, RGB, "R=100,G=200"),
        ("cookie", "form", False, COLORS, "color=blue,bl%2Cck,brown"),
        ("cookie", "form", True, RGB, "R=100; G=200"),
    ],
)
async def test_a_parameter_follows_the_style_table(
    import_service, http_server, location, style, explode, value, expected
):
    operation = build_operation(
        parameters=[build_parameter("color", location, get_schema(value), style=style, explode=explode)]
    )
    shop = import_service(
        build_api({"/{color}" if location == "path" else "/": {"get": operation}}), http_server.address
    )
    assert not shop.skipped
    await shop.call_tool("t", {"color": value})
    [request] = http_server.requests
    sent = {"header": request.headers.get("color"), "cookie": request.headers.get("Cookie")}
    assert sent.get(location, request.raw_path) == expected


async def test_quoted_flags_and_numbers_are_parsed(import_service, http_server):
    limit = build_parameter("limit", "query", {**INTEGER, "maximum": "50", "default": "20"}, required="false")
    shop = import_service(
        build_api(
            {
                "/": {
                    "get": build_operation(
                        parameters=[build_parameter("ids", "query", STRING_ARRAY, explode="false"), limit]
                    )
                }
            }
        ),
        http_server.address,
    )
    assert shop.tools["t"].parameters["properties"]["limit"] == {**INTEGER, "maximum": 50, "default": 20}
    await shop.call_tool("t", {"ids": ["a", "b"]})
    assert http_server.requests[0].raw_path == "/?ids=a,b"


async def test_reserved_characters_stay_only_where_they_are_allowed(import_service, http_server):
    parameters = [build_parameter("a", "query", allowReserved=True), build_parameter("b", "query")]
    await import_service(
        build_api({"/": {"get": build_operation(parameters=parameters)}}), http_server.address
    ).call_tool("t", dict.fromkeys("ab", "/x:y&z"))
    assert http_server.requests[0].raw_path == "/?a=/x:y%26z&b=%2Fx%3Ay%26z"


@pytest.mark.parametrize(
    ("location", "style", "value"),
    [
        ("query", "pipeDelimited", ["a|b"]),
        ("query", "spaceDelimited", ["a b"]),
        ("header", "simple", ["a,b"]),
        ("query", "form", ["a", None]),
    ],
)
async def test_a_list_that_would_arrive_changed_is_refused(import_service, http_server, location, style, value):
    shop = import_service(
        build_api(
            {"/": {"get": build_operation(parameters=[build_parameter("v", location, {"type": "array"}, style=style)])}}
        ),
        http_server.address,
    )
    with pytest.raises(ToolError, match="Nothing was sent"):
        await shop.call_tool("t", {"v": value})
    assert not http_server.requests


async def test_numbers_keep_their_digits_in_every_part_of_a_request(import_service, http_server):
    from reach.protocol.json_codec import decode

    number, digits = {"type": "number"}, "1.000000000000000001"
    parameters = [build_parameter(name, name, number) for name in ("path", "query", "header")]
    operations = {
        "post": build_operation("json", build_object(n=number)),
        "put": build_operation("form", build_object(n=number, o=build_object(n=number)), FORM),
    }
    shop = import_service(build_api({"/{path}": {"parameters": parameters, **operations}}), http_server.address)
    values = dict.fromkeys(("path", "query", "header", "n"), decode(digits))
    await shop.call_tool("json", values)
    await shop.call_tool("form", values | {"o": {"n": 89860012345678901234}})
    assert (http_server.requests[0].raw_path, http_server.requests[0].headers["header"]) == (
        f"/{digits}?query={digits}",
        digits,
    )
    assert http_server.bodies[0].decode() == f'{{"n":{digits}}}'
    assert parse_qsl(http_server.bodies[1].decode()) == [("n", digits), ("o", '{"n":89860012345678901234}')]


async def test_an_integer_is_sent_without_a_fraction_or_an_exponent(import_service, http_server):
    integer, number = {"type": "integer"}, {"type": "number"}
    parameters = [build_parameter("id", "path", integer), build_parameter("offset", "query", integer)]
    operation = build_operation(
        body=build_object(counts={"type": "array", "items": integer}, ratio=number), parameters=parameters
    )
    shop = import_service(build_api({"/{id}": {"post": operation}}), http_server.address)
    await shop.call_tool("t", {"id": 5.0, "offset": 1e23, "counts": [2.0], "ratio": 3.0})
    assert (http_server.requests[0].raw_path, http_server.bodies[0]) == (
        f"/5?offset={10**23}",
        b'{"counts":[2],"ratio":3.0}',
    )


async def test_a_number_given_as_text_keeps_its_zeros(import_service, http_server):
    parameters = [build_parameter(name, name, STRING) for name in ("path", "query")]
    operations = {
        "post": build_operation("form", build_object(n=STRING), FORM),
        "put": build_operation("xml", build_ref("Fee"), "application/xml"),
    }
    description = build_api({"/{path}": {"parameters": parameters, **operations}})
    description["components"] = {"schemas": {"Fee": build_object(n=STRING)}}
    shop = import_service(description, http_server.address)
    for name in ("form", "xml"):
        await shop.call_tool(name, {"path": "007", "query": "1.10", "n": "2.50"})
    assert {request.raw_path for request in http_server.requests} == {"/007?query=1.10"}
    assert (http_server.bodies[0], http_server.bodies[1].splitlines()[-1]) == (b"n=2.50", b"<Fee><n>2.50</n></Fee>")


async def test_a_nested_value_is_refused_where_a_file_makes_a_json_body_multipart(import_service, http_server):
    schema = build_object(
        scan={**STRING, "format": "binary"}, lines={"type": "array", "items": build_object(count=INTEGER)}
    )
    operation = build_operation(body=schema)
    operation["requestBody"]["content"][MULTIPART] = {"schema": schema}
    shop = import_service(build_api({"/": {"post": operation}}), http_server.address)
    for lines in ([{"count": 1}], []):
        with pytest.raises(ToolError, match=r"lines is .* needs a call that has no file"):
            await shop.call_tool("t", {"scan": {"base64": "aGk="}, "lines": lines})
    await shop.call_tool("t", {"lines": []})
    assert http_server.bodies == [b'{"lines":[]}']


async def test_an_object_in_a_form_is_json_unless_its_encoding_has_a_style(import_service, http_server):
    address = build_object(city=STRING)
    operation = build_operation(
        body=build_object(address=address, lines={"type": "array", "items": address}, deep=address), media=FORM
    )
    operation["requestBody"]["content"][FORM]["encoding"] = {"deep": {"style": "deepObject", "explode": True}}
    value = {"city": "X"}
    await import_service(build_api({"/": {"post": operation}}), http_server.address).call_tool(
        "t", {"address": value, "lines": [value] * 2, "deep": value}
    )
    expected = [("address", '{"city":"X"}'), *[("lines", '{"city":"X"}')] * 2, ("deep[city]", "X")]
    assert parse_qsl(http_server.bodies[0].decode()) == expected


async def test_multipart_names_are_utf8_and_parts_have_their_declared_types(import_service, http_server):
    operation = build_operation(
        body=build_object(**{"附件 (1)": {**STRING, "format": "binary"}, "note": STRING}), media=MULTIPART
    )
    encoding = {"附件 (1)": {"contentType": "image/png, image/jpeg"}, "note": {"contentType": "text/markdown"}}
    operation["requestBody"]["content"][MULTIPART]["encoding"] = encoding
    shop = import_service(build_api({"/": {"post": operation}}), http_server.address)
    name = next(iter(shop.tools["t"].parameters["properties"]))
    await shop.call_tool("t", {name: {"base64": "aGk=", "filename": '报告 "a"+b\r\n.png'}, "note": "*"})
    assert (
        'name="附件 (1)"; filename="报告 %22a%22+b%0D%0A.png"\r\nContent-Type: image/png\r\n'
        in http_server.bodies[0].decode()
    )
    assert 'name="note"\r\nContent-Type: text/markdown\r\n\r\n*\r\n' in http_server.bodies[0].decode()


async def test_generated_text_and_bytes_arrive_unchanged(import_service, http_server):
    body = build_object(note=STRING, file={**STRING, "format": "binary"})
    parameters = [build_parameter("id", "path"), build_parameter("q", "query", STRING_ARRAY)]
    shop = import_service(
        build_api({"/{id}": {"post": build_operation(body=body, media=MULTIPART, parameters=parameters)}}),
        http_server.address,
    )
    samples = []

    @given(
        st.text(min_size=1),
        st.text(st.characters(codec="utf-8", exclude_categories=["Cc"], exclude_characters="%"), min_size=1),
        st.binary(),
    )
    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    def collect_sample(text, filename, content):
        samples.append((text, filename, content))

    collect_sample()
    async with load_service(shop.file) as service:
        for text, filename, content in samples:
            file = {"base64": base64.b64encode(content).decode(), "filename": filename}
            await service.call(
                "shop.t", {"id": f"x{text}x", "q": [text] * 2, "note": text, "file": file}, build_context()
            )
            request, sent = http_server.requests[-1], http_server.bodies[-1]
            environ = {"wsgi.input": io.BytesIO(sent), "CONTENT_LENGTH": str(len(sent)), "REQUEST_METHOD": "POST"}
            _, form, files = parse_form_data(environ | {"CONTENT_TYPE": request.headers["Content-Type"]})
            assert (request.rel_url.parts[1], request.query.getall("q"), form["note"]) == (
                f"x{text}x",
                [text] * 2,
                text,
            )
            assert (files["file"].filename, files["file"].read()) == (filename, content)
            files["file"].close()


@pytest.mark.parametrize(
    "schema",
    [
        {"anyOf": [{**STRING, "format": "binary"}, {"type": "null"}]},
        {"anyOf": [{**STRING, "contentMediaType": "application/octet-stream"}, {"type": "null"}]},
        {**STRING, "contentEncoding": "binary"},
    ],
)
async def test_a_file_field_is_a_file_part(import_service, http_server, schema):
    shop = import_service(
        build_api({"/": {"post": build_operation(body=build_object(photo=schema), media=MULTIPART)}}, version="3.1.0"),
        http_server.address,
    )
    await shop.call_tool("t", {"photo": FILE})
    assert parse_multipart(http_server)["photo"][1] == PNG


@pytest.mark.parametrize(
    ("patch_formats", "body", "expected"),
    [
        (["json-patch", "merge-patch"], {"spec": None}, "merge-patch"),
        (["json-patch"], [{"op": "remove", "path": "/a"}], "json-patch"),
    ],
)
async def test_a_patch_is_sent_in_a_format_that_fits_its_body(
    import_service, http_server, patch_formats, body, expected
):
    parameters = [{"name": "body", "in": "body", "required": True, "schema": {"type": "object"}}]
    operation = build_operation(parameters=parameters, consumes=[f"application/{name}+json" for name in patch_formats])
    await import_service({"swagger": "2.0", "paths": {"/": {"patch": operation}}}, http_server.address).call_tool(
        "t", {"body": body}
    )
    assert (http_server.requests[0].content_type, json.loads(http_server.bodies[0])) == (
        f"application/{expected}+json",
        body,
    )


async def test_the_connector_supplies_a_token_parameter_beside_bearer_auth(import_service, http_server, monkeypatch):
    paths = {
        "/a": {"get": build_operation("query", parameters=[build_parameter("token", "query", required=True)])},
        "/b": {"post": build_operation("form", build_object("token", token=STRING, text=STRING), FORM)},
        "/c": {
            "post": build_operation(
                "revoke", build_object("token", token={**STRING, "description": "The token to revoke."}), FORM
            )
        },
    }
    shop = import_service(
        build_api(paths, schemes={"bot": {"type": "http", "scheme": "bearer"}}, security=[{"bot": []}]),
        http_server.address,
    )
    monkeypatch.setenv("SHOP_BOT_TOKEN", "xoxb-1")
    assert [list(tool.parameters["properties"]) for tool in shop.tools.values()] == [[], ["text"], ["token"]]
    await shop.call_tool("query", {})
    await shop.call_tool("form", {"text": "hi"})
    assert (http_server.requests[0].raw_path, http_server.bodies[1]) == ("/a?token=xoxb-1", b"text=hi&token=xoxb-1")
    assert shop.tools["revoke"].sensitive == ["token"]


async def test_a_discriminator_parent_takes_its_subtypes_fields(import_service, http_server):
    schemas = {
        "Pet": {**build_object("kind", kind=STRING), "discriminator": {"propertyName": "kind"}},
        "Cat": {"allOf": [build_ref("Pet"), build_object("lives", lives=INTEGER)]},
        "Kitten": {"allOf": [build_ref("Cat"), build_object(weeks=INTEGER)]},
    }
    shop = import_service(
        build_api({"/": {"post": build_operation(body=build_ref("Pet"))}}, schemas), http_server.address
    )
    kitten = {"kind": "Kitten", "lives": 9, "weeks": 3}
    await shop.call_tool("t", kitten)
    assert json.loads(http_server.bodies[0]) == kitten
    assert [shop.is_valid("t", params) for params in ({"kind": "Pet"}, {"kind": "Cat", "lives": "x"})] == [True, False]


def test_an_independent_validator_accepts_imported_requests_and_can_refuse_one(tmp_path):
    span = build_object("low", low={**INTEGER, "minimum": 5})
    parameters = [
        build_parameter("id", "path", {**STRING, "pattern": r"^P-\d{4}$"}, required=True),
        build_parameter("tags", "query", STRING_ARRAY, explode=False),
        build_parameter("span", "query", span, style="deepObject", explode=True),
        build_parameter("X-Day", "header", {**STRING, "format": "date"}),
    ]
    operations = {
        "post": build_operation("json", build_object("span", span=span, id={**INTEGER, "readOnly": True})),
        "put": build_operation(
            "upload", build_object("file", file={**STRING, "format": "binary"}, note=STRING), MULTIPART
        ),
        "patch": build_operation("form", build_object("note", note=STRING, count=INTEGER), FORM),
    }
    swagger_parameters = [
        {"name": "ids", "in": "query", "type": "array", "items": INTEGER, "collectionFormat": "pipes"},
        {"name": "body", "in": "body", "schema": span},
    ]
    # Only the second branch has a request that the first does not also match.
    choice = {"oneOf": [build_object() | {"additionalProperties": False}, build_object(note=STRING)]}
    descriptions = {
        "choice": build_api({"/spans": {"post": build_operation(body=choice)}}),
        "openapi": build_api({"/products/{id}": {"parameters": parameters, **operations}}),
        "swagger": {"swagger": "2.0", "paths": {"/spans": {"post": build_operation(parameters=swagger_parameters)}}},
        # The importer leaves `not` for the backend to check.
        "refused": build_api({"/spans": {"post": build_operation(body={**span, "not": {"required": ["low"]}})}}),
    }
    for name, description in descriptions.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(description))
    command = [sys.executable, CHECK_SCRIPT, *(f"{name}.json" for name in descriptions), servers.WSDL]
    completed_process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert [line for line in completed_process.stdout.splitlines() if "valid once relaxed" in line] == [
        "choice.json: valid: 0, partly valid: 1, valid once relaxed: 0, invalid: 0",
        "openapi.json: valid: 3, partly valid: 0, valid once relaxed: 0, invalid: 0",
        "swagger.json: valid: 1, partly valid: 0, valid once relaxed: 0, invalid: 0",
        "refused.json: valid: 0, partly valid: 0, valid once relaxed: 0, invalid: 1",
        "stock.wsdl: valid: 1, partly valid: 0, valid once relaxed: 0, invalid: 0",
    ], completed_process.stdout + completed_process.stderr
    assert completed_process.returncode == 1
