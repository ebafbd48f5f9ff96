import base64
import json
import random
import re

import pytest

from reach.protocol.tool_export import export_name
from reach_connector import load_service
from reach_connector.tooling.authoring.lint import lint_service
from support.mcp_client import connect_client
from support.platform import create_unique_name, send_http_request
from support.teams import create_connector_team


def get_ids(payload):
    return [product["id"] for product in (payload["results"] if isinstance(payload, dict) else payload)]


def read_all_pages(fetch_page):
    """`fetch_page` takes a cursor, and returns a result as a dict."""
    results = [fetch_page(None)]
    while results[-1].get("partial"):
        results.append(fetch_page(results[-1]["cursor"]))
    assert {result["status"] for result in results} == {"ok"}
    return [id for result in results for id in get_ids(result["payload"])]


def test_a_product_is_created_and_patched(shop):
    name = create_unique_name("陶喆 & co")
    created = shop.invoke_action("create", {"name": name, "quantity": 3}).payload
    patched = shop.invoke_action("patch", {"id": created["id"], "quantity": 4}).payload
    assert (patched["id"], patched["name"], patched["quantity"]) == (created["id"], name, 4)


def test_a_validation_error_names_its_field(shop):
    result = shop.invoke_action("create", {"name": shop.create_product()["name"]})
    assert result.status == "failed"
    assert re.search(r"\bname\b.*already exists", result.error.message)
    assert list(result.error.fields) == ["name"]


def test_the_cli_prints_a_cursor_and_takes_it(platform, django_shop):
    command, key = ["invoke", django_shop.tools["list"]], django_shop.agent_key
    cursor = re.search(r"(?m)^cursor: (.+)", platform.run_cli(*command, key=key).stdout)[1]
    result = json.loads(platform.run_cli(*command, "--cursor", cursor, "--json", key=key).stdout)
    assert get_ids(result["payload"]) == [3, 4]


def test_a_list_is_continued_by_its_cursor_over_the_sdk_and_http(platform, shop):
    expected = list(range(1, shop.create_product()["id"] + 1))
    assert get_ids(shop.invoke_action("list").payload) == [1, 2]
    assert read_all_pages(lambda cursor: shop.invoke_action("list", cursor=cursor).model_dump()) == expected

    def call_over_http(cursor):
        return platform.call_api(
            "POST", "/v1/intents", {"tool": shop.tools["list"], "cursor": cursor}, key=shop.agent_key
        )

    assert read_all_pages(call_over_http) == expected


async def test_a_list_is_continued_over_mcp(platform, django_shop):
    tool = django_shop.tools["list"]
    async with connect_client(platform, django_shop.agent_key) as client:
        cursor = (await client.call_tool("call_tool", {"tool": tool})).structured_content["cursor"]
        second = (await client.call_tool("call_tool", {"tool": tool, "cursor": cursor})).structured_content
    async with connect_client(platform, django_shop.agent_key, "/mcp/direct") as client:
        third = (await client.call_tool(export_name(tool), {"_cursor": second["cursor"]})).structured_content
    assert (get_ids(second["payload"]), get_ids(third["payload"])[0]) == ([3, 4], 5)


def test_cursor_is_bound_to_its_caller_and_parameters(platform, fastapi_shop):
    shop = fastapi_shop
    cursor = shop.invoke_action("list").cursor
    budget, _, signature = cursor.split(".")
    position = base64.urlsafe_b64encode(b'["link",null,"/products/1/manual?",0,2]').decode().rstrip("=")
    with platform.create_client(platform.create_agent(f"resource:{shop.service}")[1]) as other:
        refused = [
            shop.invoke_action("list", {"limit": 3}, cursor=cursor),
            shop.invoke_action("list", cursor=f"{budget}.{position}.{signature}"),
            other.begin().invoke(shop.tools["list"], cursor=cursor),
        ]
    assert [(result.status, result.error.code) for result in refused] == [("invalid", "bad_cursor")] * 3


def test_a_size_budget_and_backend_pages_share_one_cursor(fastapi_shop):
    expected = list(range(1, fastapi_shop.create_product()["id"] + 1))
    sizes = []

    def fetch_page(cursor):
        result = fastapi_shop.invoke_action("list", {"limit": 4}, cursor=cursor, max_bytes=250)
        sizes.append(len(result.payload))
        return result.model_dump()

    assert read_all_pages(fetch_page) == expected
    assert sizes[:2] == [3, 1]


@pytest.mark.parametrize("size", [300, 2_000_000])
def test_a_file_is_uploaded_and_downloaded_byte_for_byte(shop, size):
    content, id = random.Random(size).randbytes(size), shop.create_product()["id"]
    file = {"base64": base64.b64encode(content).decode(), "filename": f"手册{size}.pdf"}
    uploaded = shop.invoke_action("upload", {"id": id, "manual": file})
    assert uploaded.ok, uploaded.error
    assert re.search(f"(手册|%E6%89%8B%E5%86%8C){size}.pdf$", uploaded.payload["manual"])
    assert base64.b64decode(shop.invoke_action("download", {"id": id}).payload["base64"]) == content


def test_a_file_belongs_to_the_agent_that_uploaded_it(platform, fastapi_shop):
    shop, content = fastapi_shop, b"\xff\x00private"
    file, id = shop.client.upload(content, filename="a.pdf"), shop.create_product()["id"]
    url = f"{platform.url}/v1/files/{file['file_id']}"
    assert shop.client.download(file) == content
    assert (
        json.loads(send_http_request("POST", f"{platform.url}/v1/files", shop.agent_key, content)[1])["file_id"]
        == file["file_id"]
    )
    other_key = platform.create_agent(f"resource:{shop.service};approval:none")[1]
    with platform.create_client(other_key) as other:
        foreign_file_result = other.begin().invoke(shop.tools["upload"], {"id": id, "manual": file})
        assert other.upload(content)["file_id"] != file["file_id"]
    assert (foreign_file_result.status, "has no file" in foreign_file_result.error.message) == ("failed", True)
    assert [send_http_request(method, url, other_key)[0] for method in ("GET", "DELETE")] == [404, 404]
    assert send_http_request("GET", url.replace("/v1/", "/connector/"), other_key, agent=shop.client.agent_id)[0] == 403
    assert shop.invoke_action("upload", {"id": id, "manual": file}).payload["manual"] == "a.pdf"
    assert [send_http_request(method, url, shop.agent_key)[0] for method in ("DELETE", "GET")] == [200, 404]


def test_a_download_by_reference_feeds_the_next_step_of_a_plan(platform, fastapi_shop, tmp_path):
    shop, content = fastapi_shop, random.Random(1).randbytes(1_000_000)
    source, copy = shop.create_product()["id"], shop.create_product()["id"]
    assert shop.invoke_action("upload", {"id": source, "manual": shop.client.upload(content)}).ok
    with create_connector_team(platform, tmp_path) as team:
        tool = team.build_tool("get", endpoint=f"/products/{source}/manual", reply="file", returns=None, timeout_s=60)
        team.run_workers(team.register("1.0.0", tool, base_url=shop.base_url))
        steps = [
            {"id": "file", "tool": tool["tool_id"]},
            {"id": "put", "tool": shop.tools["upload"], "params": {"id": copy, "manual": "${steps.file}"}},
        ]
        with platform.create_client(
            platform.create_agent(f"resource:{shop.service},{team.name};approval:none")[1]
        ) as client:
            result = client.begin().run(steps)
            assert result.ok, result.error
            assert list(result.payload["file"]) == ["file_id", "content_type"]
            assert client.download(result.payload["file"]) == content
    assert shop.client.download(shop.invoke_action("download", {"id": copy}).payload) == content


def test_rules_select_by_tag_and_by_danger(platform, fastapi_shop):
    shop, service = fastapi_shop, fastapi_shop.service
    key = platform.create_agent(f"resource:{service}/products", f"effect:deny;resource:{service};danger:*")[1]
    with platform.create_client(key) as client:
        visible = {card.tool for card in client.begin().find(limit=50)}
        assert client.begin().invoke(shop.tools["delete"], {"id": 1}).status == "denied"
    assert visible == {shop.tools[action] for action in ("create", "list", "patch")}
    [card] = shop.client.begin().find(tool=shop.tools["delete"])
    assert (card.dangers, card.description.endswith("Caution: it deletes data.")) == (["deletes"], True)


async def test_a_property_name_is_exported_for_models_and_mapped_back(platform, fastapi_shop):
    shop = fastapi_shop
    async with connect_client(platform, shop.agent_key, "/mcp/direct") as client:
        [tool] = [tool for tool in (await client.list_tools()).tools if tool.name == export_name(shop.tools["create"])]
        [name] = [name for name, field in tool.input_schema["properties"].items() if "备注" in str(field)]
        assert re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name)
        created = await client.call_tool(tool.name, {"name": create_unique_name("product"), name: "urgent"})
    assert created.structured_content["payload"]["note"] == "urgent"
    async with platform.create_async_client(shop.agent_key) as client:
        toolbox = await client.begin().tools("create or list products", max_tokens=5000)

        async def run_tool(action, arguments):
            use = {"id": "toolu_1", "name": export_name(shop.tools[action]), "input": arguments}
            return json.loads((await toolbox.run(use)).message["content"])

        assert name in json.dumps(toolbox.anthropic)
        assert (await run_tool("create", {"name": create_unique_name("product"), name: "later"}))["payload"][
            "note"
        ] == "later"
        cursor = (await run_tool("list", {}))["cursor"]
        assert get_ids((await run_tool("list", {"_cursor": cursor}))["payload"]) == [3, 4]


def test_an_import_passes_lint_and_verify(platform, django_shop):
    assert lint_service(load_service(django_shop.manifest)) == []
    checks = json.loads(platform.run_cli("connector", "verify", "--json", key=django_shop.connector_key).stdout)
    assert {check["result"] for check in checks} == {"passed"}


def test_verify_checks_a_service_that_has_only_writes_without_calling_it(platform, tmp_path):
    with create_connector_team(platform, tmp_path) as team:
        team.run_workers(team.register("1.0.0", team.build_tool("create", method="POST")))
        checks = json.loads(platform.run_cli("connector", "verify", "--json", key=team.key).stdout)
        results = {check["check"]: check["result"] for check in checks}
        assert (results.pop("fits returns"), set(results.values()), team.backend.requests) == (
            "skipped",
            {"passed"},
            [],
        )
        assert "ignores a bad signature" in results


@pytest.mark.parametrize("attributes", [[1, 2, 3], "1.10", {"sizes": [1, None]}])
def test_a_json_field_keeps_its_value_beside_a_file(django_shop, attributes):
    params = {"name": create_unique_name("product"), "manual": {"base64": "aGk="}, "attributes": attributes}
    assert django_shop.invoke_action("create", params).payload["attributes"] == attributes


def test_a_null_beside_a_file_is_refused_instead_of_dropped(django_shop):
    params = {"id": django_shop.create_product()["id"], "manual": {"base64": "aGk="}, "attributes": None}
    assert django_shop.invoke_action("patch", params).error.message.startswith("attributes is null")
