"""Selection, overlays, and importing over an earlier manifest."""

import json
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from reach.cli.authoring import lint_connector
from reach.cli.importing import import_api
from reach.protocol.errors import InvalidInput
from reach_connector import load_service
from support.api_descriptions import INTEGER, STRING, build_api, build_object, build_operation, build_parameter

OVERLAY = """\
overlay: 1.1.0
info: {title: Our edits, version: 1.0.0}
actions:
  - target: $
    update: {x-reach: {version: 2.10, concurrency_limit: 4}}
  - target: $.paths.*[?@.operationId == 'createOrder']
    update:
      x-reach:
        examples: [帮我下单]
        timeout_s: 2.5
        returns: [{name: id, type: integer}]
        compensate: {tool: shop.deleteOrder, params: {id: result.id}}
  - target: $.paths['/orders/search'].post
    update: {x-reach: {effect: read}}
  - target: $.paths['/orders'].get.parameters[?@.name == 'debug']
    remove: true
"""


def build_paths():
    order = build_object(id=INTEGER, cost=INTEGER)
    page = build_object(items={"type": "array", "items": order}, next_cursor=STRING)
    return {
        "/orders": {
            "get": build_operation(
                "listOrders",
                tags=["Orders"],
                parameters=[build_parameter("debug", "query"), build_parameter("state", "query")],
            ),
            "post": build_operation("createOrder", build_object(sku=STRING), reply=order, tags=["Orders"]),
        },
        "/orders/search": {
            "post": build_operation("searchOrders", build_object(cursor=STRING), reply=page, tags=["Orders", "Search"])
        },
        "/orders/{id}": {"delete": build_operation("deleteOrder", tags=["Orders"])},
        "/ordersets": {"get": build_operation("listSets", tags=["订单 集合"])},
        "/health": {"get": build_operation("getHealth")},
    }


def write_description(paths, **top_level_keys):
    Path("api.json").write_text(
        json.dumps(build_api(paths, servers=[{"url": "https://live.invalid"}], **top_level_keys))
    )


@pytest.fixture(autouse=True)
def description(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_description(build_paths())


def run_import(*arguments, description="api.json"):
    result = CliRunner().invoke(import_api, [description, "-o", "shop.yaml", *arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def load_tools():
    return {tool.tool_id.removeprefix("shop."): tool for tool in load_service(Path("shop.yaml")).manifest.tools}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--tag", "search", "--tag", "订单 集合"], ["searchOrders", "listSets"]),
        (["--path", "/orders", "--exclude-method", "delete"], ["listOrders", "createOrder", "searchOrders"]),
        (["--path", "/orders*", "--method", "GET"], ["listOrders", "listSets"]),
        (["--exclude-tag", "Orders", "--exclude-path", "/health"], ["listSets"]),
    ],
)
def test_operations_are_selected(arguments, expected):
    assert json.loads(run_import(*arguments).stdout)["excluded"] == 6 - len(expected)
    assert list(load_tools()) == expected


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--exclude-tag", "Order"], "The tags are: Orders, Search"),
        (["--tag", "Search", "--method", "GET"], "meets all"),
    ],
)
def test_a_selection_that_matches_nothing_is_refused(arguments, cause):
    with pytest.raises(InvalidInput, match=cause):
        run_import(*arguments)
    assert not Path("shop.yaml").exists()


def test_tags_become_subgroups():
    run_import()
    groups = [tool.group for tool in load_service(Path("shop.yaml")).spec.tools]
    assert groups == [*["shop/orders"] * 4, "shop/订单_集合", "shop"]


def test_an_operation_that_is_a_reference_keeps_its_id(tmp_path):
    (tmp_path / "list.yaml").write_text("operationId: droplets_list\ntags: [Droplets]")
    write_description({"/droplets": {"get": {"$ref": "list.yaml"}}})
    run_import()
    assert list(load_tools()) == ["droplets_list"]


def test_json_is_parsed_as_json():
    Path("api.json").write_text(Path("api.json").read_text().replace('"Shop"', '"Shop", "version": 1.10'))
    run_import()
    assert load_service(Path("shop.yaml")).spec.version == "1.10.0"
    Path("api.json").write_text('{"openapi": "3.0.3",\n "paths": {a: 1}}')
    with pytest.raises(InvalidInput, match="line 2, column 12: not JSON"):
        run_import("--force")


def test_a_large_import_prints_a_few_lines_and_lints_clean():
    parameters = [build_parameter("state", "query", {**STRING, "enum": ["open"], "example": "OPEN"})]
    write_description(
        {
            f"/r{n}": {"post": build_operation(f"act{n}", description="Does it.", parameters=parameters)}
            for n in range(100)
        }
    )
    assert len(run_import().output.splitlines()) < 10
    assert load_service(Path("shop.yaml")).notes == []
    assert CliRunner().invoke(lint_connector, ["shop.yaml", "--strict"]).exit_code == 0
    findings = json.loads(CliRunner().invoke(lint_connector, ["shop.yaml", "--all", "--json"]).stdout)["findings"]
    assert {finding["rule"] for finding in findings} == {"thin_description", "undescribed_parameter", "untrimmed"}
    assert load_tools()["act7"].description == "Act7. Does it."


def test_a_reimport_keeps_edits_and_options_and_reports_upstream_changes():
    Path("edits.yaml").write_text(OVERLAY)
    run_import("--overlay", "edits.yaml", "--tag", "Orders", "--endpoint", "http://127.0.0.1:1")
    paths = build_paths()
    paths["/orders"]["post"]["requestBody"]["content"]["application/json"]["schema"] = build_object(
        "sku", sku=STRING, note=STRING
    )
    paths["/orders/{id}"] |= {"get": build_operation("getOrder", tags=["Orders"])}
    write_description(paths)
    before = Path("shop.yaml").read_bytes()
    expected = {
        "added": ["shop.getOrder"],
        "changed": {"shop.createOrder": ["parameters.note added", "parameters.required added"]},
    }
    assert json.loads(run_import("--dry-run").stdout)["changes"] == expected
    assert Path("shop.yaml").read_bytes() == before
    assert json.loads(run_import().stdout)["changes"] == expected
    tools, spec = load_tools(), load_service(Path("shop.yaml")).spec
    create = tools["createOrder"]
    assert (create.examples, create.timeout_s, create.compensate.tool) == (["帮我下单"], 2.5, "shop.deleteOrder")
    assert list(create.build_return_schema()["properties"]) == ["id"]
    assert (tools["searchOrders"].effect, tools["searchOrders"].paging.next) == ("read", "next_cursor")
    assert tools["listOrders"].parameter_names == ["state"]
    assert (spec.version, spec.concurrency_limit, spec.base_url, len(tools)) == ("2.10.0", 4, "http://127.0.0.1:1", 5)
    assert "changes" not in json.loads(run_import().stdout)


def test_manual_edits_are_never_lost():
    run_import()
    edited = Path("shop.yaml").read_text().replace("name: List orders", "name: Our orders")
    Path("shop.yaml").write_text(edited)
    with pytest.raises(InvalidInput, match=r"shop\.overlay\.yaml"):
        run_import()
    changes = json.loads(run_import("--force").stdout)["changes"]
    assert changes == {"changed": {"shop.listOrders": ["name: 'Our orders' -> 'List orders'"]}}
    assert Path("shop.yaml.bak").read_text() == edited


def test_an_edit_whose_operation_is_gone_stops_the_import():
    Path("shop.overlay.yaml").write_text(OVERLAY)
    run_import()
    before = Path("shop.yaml").read_bytes()
    write_description({path.replace("/search", "/find"): item for path, item in build_paths().items()})
    with pytest.raises(InvalidInput, match=r"line 13: \$.paths\['/orders/search'\]"):
        run_import()
    assert Path("shop.yaml").read_bytes() == before
    assert "selects nothing" in run_import("--force").stderr


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ({"target": "$.paths[", "remove": True}, "line 2: .*not valid JSONPath"),
        ({"target": "$.paths", "updaet": {}}, "needs `update`"),
        ({"target": "$.info", "update": {"title": ["a"]}}, "another type"),
        ({"target": "$.paths.*.get", "update": {"x-reach": {"exampels": ["a"]}}}, "GET /orders.*did you mean examples"),
        (
            {"target": "$.paths.*.post", "update": {"x-reach": {"cache_ttl_s": 5}}},
            "POST /orders.*cannot have cache_ttl_s",
        ),
        ({"target": "$", "update": {"x-reach": {"rate_limt": "5/s"}}}, "did you mean rate_limit"),
    ],
)
def test_invalid_overlay_is_reported_with_its_cause(action, cause):
    Path("shop.overlay.yaml").write_text(yaml.safe_dump({"actions": [action], "overlay": "1.0.0"}))
    with pytest.raises(InvalidInput, match=cause):
        run_import()
    assert not Path("shop.yaml").exists()


def test_actions_copy_append_and_change_only_their_target():
    Path("api.yaml").write_text(
        "openapi: 3.0.3\ninfo: {title: Shop}\nservers: [{url: 'http://h'}]\npaths:\n"
        "  /a: {get: {operationId: a, parameters: &shared [{name: p, in: query}, {name: q, in: query}]}}\n"
        "  /b: {get: {operationId: b, parameters: *shared, x-reach: {base_url: 'https://other.invalid'}}}\n"
        "  /c: {get: {operationId: c, parameters: [], summary: Old}}\n"
    )
    actions = [
        {"target": "$.paths['/a'].get.parameters", "update": {"name": "r", "in": "query"}},
        {"target": "$.paths['/c'].get.parameters", "copy": "$.paths['/a'].get.parameters"},
        {"target": "$.paths['/a'].get.parameters[0,1]", "remove": True},
        {"target": "$.paths['/c'].get.summary", "update": "New"},
    ]
    Path("shop.overlay.yaml").write_text(json.dumps({"overlay": "1.1.0", "actions": actions}))
    run_import(description="api.yaml")
    tools = load_tools()
    assert [tool.parameter_names for tool in tools.values()] == [["r"], ["p", "q"], ["p", "q", "r"]]
    assert (tools["b"].base_url, tools["c"].description) == (None, "New")


def test_an_overlay_edits_other_formats_by_operation_name():
    Path("tools.json").write_text(json.dumps({"tools": [{"name": "find"}, {"name": "wipe"}]}))
    actions = [
        {"target": "$.operations.find", "update": {"x-reach": {"effect": "read"}}},
        {"target": "$.operations.wipe", "remove": True},
    ]
    Path("shop.overlay.yaml").write_text(json.dumps({"overlay": "1.0.0", "actions": actions}))
    run_import("--service", "shop", "--endpoint", "http://127.0.0.1:1/mcp", description="tools.json")
    assert {name: tool.effect for name, tool in load_tools().items()} == {"find": "read"}
