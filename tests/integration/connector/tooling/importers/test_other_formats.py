"""Tools that are imported from WSDL, proto and MCP, called against local servers."""

import asyncio
import shlex
import sys

import pytest
import xmltodict
from aiohttp import web

from reach.protocol.errors import InvalidInput
from support.backends import servers

ORDERS_WSDL = servers.BACKENDS_DIRECTORY / "orders.wsdl"
PLACED_RESPONSE = """<e:Envelope xmlns:e="http://schemas.xmlsoap.org/soap/envelope/"><e:Body><Placed xmlns="urn:orders">
<Id>7</Id><Due>2027-01-31</Due><Line sku="A"><Price>1.5</Price></Line></Placed></e:Body></e:Envelope>"""


def parse_envelope(body):
    def strip_prefix(_, key, value):
        return None if key.startswith("@xmlns") else (key.rpartition(":")[2], value)

    return xmltodict.parse(body, postprocessor=strip_prefix)["Envelope"]


async def test_wsdl_call_is_well_formed_and_reads_credentials_from_the_environment(
    import_service, http_server, monkeypatch
):
    monkeypatch.setenv("SHOP_LOGIN_USER", "ann")
    monkeypatch.setenv("SHOP_LOGIN_PASSWORD", "pw")
    shop = import_service(ORDERS_WSDL, http_server.address)
    assert list(shop.tools) == ["Place", "Count"]
    assert list(shop.skipped) == ["Raw", "Tag", "Unbound"]
    assert "xs:any" in shop.skipped["Raw"]
    assert "encoded array" in shop.skipped["Tag"]
    place = shop.tools["Place"]
    assert (place.description, place.effect) == ("Places an order for a customer.", "write")
    assert list(place.parameters["properties"]) == ["Speed", "Email", "Phone", "Line", "Locale"]
    assert place.parameters["properties"]["Speed"]["description"] == "How soon it ships."
    order = {
        "Speed": "Fast",
        "Phone": "<1>",
        "Line": [{"sku": "A", "Price": "1.10", "Part": [{"sku": "B", "Price": 2}]}],
    }
    assert not shop.is_valid("Place", order | {"Speed": "Warp"})
    assert not shop.is_valid("Place", order | {"Line": [{"Price": 1}]})

    http_server.respond = lambda _: web.Response(text=PLACED_RESPONSE, content_type="text/xml")
    placed = await shop.call_tool("Place", order | {"Locale": "de"})
    assert placed == {"Id": 7, "Due": "2027-01-31", "Line": [{"sku": "A", "Price": 1.5, "Part": []}]}
    sent = parse_envelope(http_server.bodies[0])
    assert http_server.requests[0].path == "/orders.svc"
    assert sent["Header"] == {"Login": {"User": "ann", "Password": "pw"}, "Locale": "de"}
    line = {"@sku": "A", "Price": "1.10", "Part": {"@sku": "B", "Price": "2"}}
    assert sent["Body"] == {"Place": {"Speed": "Fast", "Phone": "<1>", "Line": line}}

    http_server.respond = lambda _: web.Response(status=200)
    await shop.call_tool("Count", {"shelf": 3})
    assert parse_envelope(http_server.bodies[1])["Body"] == {"Count": {"shelf": "3"}}


async def test_a_wsdl_file_never_fetches_its_imports(import_service, http_server, tmp_path):
    remote = f'<xs:import namespace="urn:x" schemaLocation="{http_server.address}/x.xsd"/><xs:simpleType'
    (tmp_path / "a.wsdl").write_text(ORDERS_WSDL.read_text().replace("<xs:simpleType", remote, 1))
    with pytest.raises(InvalidInput, match=r"x\.xsd, which is not fetched"):
        await asyncio.to_thread(import_service, tmp_path / "a.wsdl")
    assert http_server.requests == []


async def test_a_served_wsdl_with_two_bindings_gives_each_operation_once(import_service, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "planted-0123456789")
    async with servers.serve_soap("Soap11", "text/xml") as backend:
        shop = await asyncio.to_thread(import_service, f"{backend.address}/soap?wsdl", backend.address)
        assert list(shop.tools) == ["Lookup"]
        assert (await shop.call_tool("Lookup", {"sku": "P-1"}))["sku"] == "P-1"


@pytest.mark.parametrize("by_reflection", [False, True])
async def test_grpc_methods_are_callable_but_for_client_streams(import_service, by_reflection):
    async with servers.serve_grpc() as backend:
        source = (backend.address, None) if by_reflection else (servers.PROTO, backend.address)
        shop = await asyncio.to_thread(import_service, *source)
        assert list(shop.skipped) == ["shop.Stock/Upload"]
        assert (await shop.call_tool("Lookup", {"sku": "P-1", "as_of": "2027-01-31T09:30:00Z"}))["sku"] == "P-1"
        assert [item["sku"] for item in await shop.call_tool("Watch", {"sku": "P-2"})] == ["P-2"] * 3


def test_a_proto_gives_comments_effects_and_types_from_its_imports(import_service, tmp_path):
    proto_directory = tmp_path / "shop" / "v1"
    proto_directory.mkdir(parents=True)
    (proto_directory / "tree.proto").write_text("""syntax = "proto3"; package shop.v1;
        enum Colour { RED = 0; BLUE = 1; }
        message Tree {
          int64 id = 1;  // The tree's number.
          map<string, Tree> branches = 2;
          repeated Colour colours = 3;
        }""")
    (proto_directory / "http.proto").write_text("""syntax = "proto3"; package google.api;
        import "google/protobuf/descriptor.proto";
        message Rule { string get = 2; string post = 4; }
        extend google.protobuf.MethodOptions { Rule http = 72295728; }""")
    (proto_directory / "api.proto").write_text("""syntax = "proto3"; package shop.v1;
        import "shop/v1/tree.proto"; import "google/protobuf/empty.proto"; import "google/protobuf/wrappers.proto";
        import "shop/v1/http.proto";
        service Trees {
          rpc List(Tree) returns (Tree) { option (google.api.http).get = "/trees"; }
          rpc Plant(Tree) returns (Tree) { option (google.api.http).post = "/trees"; }
          // Finds one tree.
          rpc Get(Tree) returns (Tree) { option idempotency_level = NO_SIDE_EFFECTS; }
        }
        service Logs {
          rpc Get(google.protobuf.Empty) returns (google.protobuf.Empty);
          rpc Say(google.protobuf.StringValue) returns (google.protobuf.StringValue);
        }""")
    shop = import_service(proto_directory / "api.proto", "grpc://127.0.0.1:1")
    assert {name: tool.effect for name, tool in shop.tools.items()} == {
        "List": "read",
        "Plant": "write",
        "Trees.Get": "read",
        "Logs.Get": "write",
        "Say": "write",
    }
    tool = shop.tools["Trees.Get"]
    assert (tool.description, tool.parameters["properties"]["id"]["description"]) == (
        "Finds one tree.",
        "The tree's number.",
    )
    assert shop.is_valid("Trees.Get", {"id": "9007199254740993", "branches": {"a": {"colours": ["BLUE"]}}})
    assert not shop.is_valid("Trees.Get", {"branches": {"a": {"colours": ["PINK"]}}})
    assert shop.is_valid("Say", {"value": "hi"})


async def test_an_mcp_process_is_listed_and_called(import_service, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(servers.BACKENDS_DIRECTORY.parents[1]))
    spec = f"stdio:{shlex.quote(sys.executable)} -m support.backends.mcp_server"
    shop = await asyncio.to_thread(import_service, spec, None, env=("PYTHONPATH",))
    assert list(shop.tools) == ["lookup", "add_to_basket", "export", "environment"]
    assert not shop.is_valid("lookup", {})
    assert (await shop.call_tool("lookup", {"sku": "P-1"}))["sku"] == "P-1"


async def test_an_mcp_address_is_listed_and_called_with_its_token(import_service, monkeypatch):
    monkeypatch.setenv("STOCK_TOKEN", "planted-0123456789")
    async with servers.serve_mcp_http() as backend:
        shop = await asyncio.to_thread(import_service, backend.address, None, token_env="STOCK_TOKEN")
        assert "Bearer ***" in str(await shop.call_tool("lookup", {"sku": "P-1"}))
    assert "planted" not in shop.file.read_text()
