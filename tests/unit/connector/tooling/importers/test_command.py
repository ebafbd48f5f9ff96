"""`reach import`: its output, and its errors for invalid input."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from reach.cli.importing import import_api
from reach.protocol.errors import InvalidInput
from reach_connector import load_service

SPEC = """\
openapi: 3.0.3
info: {title: Acme Stock API, version: 1.10}
servers: [{url: "https://{region}.live.invalid/v1", variables: {region: {default: eu}}}]
paths:
  /stock:
    get:
      summary: 查库存
      parameters: [{name: size, in: query, schema: {type: string, enum: [1.10, no, 007]}}]
      responses: {200: {description: ok}}
    trace: {}
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("spec.yaml").write_text(SPEC)


def run_import(*arguments):
    return CliRunner().invoke(import_api, [*arguments], catch_exceptions=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_import_prints_the_counts_and_writes_a_manifest(encoding):
    Path("spec.yaml").write_text(SPEC, encoding, newline="\r\n")
    assert json.loads(run_import("spec.yaml", "-o", "out.yaml").stdout) == {
        "imported": 1,
        "skipped": [{"operation": "TRACE /stock", "reason": "a tool cannot send TRACE"}],
    }
    spec = load_service(Path("out.yaml")).spec
    assert (spec.version, spec.base_url) == ("1.10.0", "https://eu.live.invalid/v1")
    [tool] = spec.tools
    assert (tool.tool_id, tool.description) == ("acme_stock.get_stock", "查库存")
    assert tool.parameters["properties"]["size"]["enum"] == ["1.10", "no", "007"]


def test_a_file_is_replaced_only_with_force():
    Path("out.yaml").write_text("my edits")
    with pytest.raises(InvalidInput, match="--force"):
        run_import("spec.yaml", "-o", "out.yaml")
    assert Path("out.yaml").read_text() == "my edits"
    run_import("spec.yaml", "-o", "out.yaml", "--force", "--service", "stock")
    assert load_service(Path("out.yaml")).spec.service_name == "stock"


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("", [], "is not OpenAPI"),
        ("openapi: 3.0.0\npaths: [\n", [], "line 3"),
        ("openapi: 3.0.0\npaths: {}", [], "--endpoint"),
        ("openapi: 3.0.0\npaths: {}", ["--endpoint", "http://h"], "no operations"),
        ("openapi: 3.0.0\npaths: {/: {trace: {}}}", ["--endpoint", "http://h"], "was not written"),
        ("<html><body>Sign in</body></html>", [], "WSDL"),
        (SPEC, ["--endpoint", "localhost:80"], "not a full address"),
        (SPEC, ["--endpoint", "grpc://h:1"], "http://"),
        (SPEC, ["--service", "a.b"], "--service"),
        (SPEC, ["--token-env", "sk-123"], "not its value"),
        (SPEC, ["-o", "spec.yaml"], "the description itself"),
    ],
)
def test_invalid_input_is_reported_and_changes_no_file(content, options, cause):
    Path("spec.yaml").write_text(content)
    Path("out.yaml").write_text("my edits")
    with pytest.raises(InvalidInput, match=cause):
        run_import("spec.yaml", "-o", "out.yaml", "--force", *options)
    assert {file.name: file.read_text() for file in Path().iterdir()} == {"spec.yaml": content, "out.yaml": "my edits"}
