"""`reach connector new`, `lint` and `test`, with a stubbed backend."""

import json

import pytest
from click.testing import CliRunner

from reach.cli.connectors import connector
from reach.protocol.errors import Conflict, InvalidInput
from reach_connector.tooling.authoring.cases import ConnectorCase, run_cases
from support.connector_manifests import build_manifest_service


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda command, *args: CliRunner().invoke(connector.commands[command], args, catch_exceptions=False)


@pytest.mark.parametrize(("flags", "file"), [((), "connector.yaml"), (("--python",), "connector.py")])
def test_the_scaffold_passes_as_generated_and_fails_once_broken(run_command, tmp_path, flags, file):
    run_command("new", "my-erp", *flags)
    assert run_command("lint", "my-erp", "--strict").exit_code == 0
    assert [row["result"] for row in json.loads(run_command("test", "my-erp", "--json").stdout)] == ["passed"] * 3
    path = tmp_path / "my-erp" / file
    path.write_text(broken := path.read_text().replace("from: available_qty", "from: qty").replace(": 42", ": 41"))
    assert run_command("test", str(path)).exit_code == 1
    with pytest.raises(Conflict):
        run_command("new", "my-erp", *flags)
    assert path.read_text() == broken


def test_a_name_that_cannot_be_a_service_is_refused(run_command):
    with pytest.raises(InvalidInput, match="cannot name a service"):
        run_command("new", "../up")


def test_lint_reports_each_rule_with_its_line(run_command, tmp_path):
    valid_keys = {"endpoint": "/x", "returns": ["n"]}
    build_manifest_service(
        tmp_path,
        "http://erp",
        {**valid_keys, "tool_id": "a", "description": "Look up the stock level of a product by its code."},
        {**valid_keys, "tool_id": "b", "description": "Look up the current stock level of a product by its code"},
        {
            **valid_keys,
            "tool_id": "c",
            "description": "Stock.",
            "parameters": [{"name": "n", "type": "int", "example": "x"}],
        },
        {**valid_keys, "tool_id": "d", "description": "查询某个商品的当前库存数量"},
        {
            **valid_keys,
            "tool_id": "e",
            "description": "查询某个商品的当前库存数量。",
            "method": "POST",
            "returns": None,
        },
    )
    findings = json.loads(run_command("lint", "--json").stdout)["findings"]
    assert [(finding["tool"], finding["rule"]) for finding in findings] == [
        *[("b", "near_duplicate"), ("c", "thin_description"), ("c", "undescribed_parameter"), ("c", "bad_example")],
        *[("e", "untrimmed"), ("e", "near_duplicate"), ("e", "implied_write")],
    ]
    assert "Stock." in (tmp_path / "connector.yaml").read_text().splitlines()[findings[1]["line"] - 1]
    assert (run_command("lint").exit_code, run_command("lint", "--strict").exit_code) == (0, 1)


@pytest.mark.parametrize(
    ("code", "result"), [("bad_parameters", "passed"), ("invalid_params", "failed"), ("unknown_purpose", "failed")]
)
async def test_case_expects_the_error_code_that_an_agent_gets(tmp_path, code, result):
    service = build_manifest_service(tmp_path, "http://erp", {"endpoint": "/x", "parameters": ["sku"]})
    [case_result] = await run_cases(service, [ConnectorCase(tool="t", params={"other": 1}, error=code)], live=False)
    assert (case_result.result, case_result.detail.partition(":")[0]) == (result, "bad_parameters")
