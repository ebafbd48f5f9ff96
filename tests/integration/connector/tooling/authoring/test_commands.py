"""`reach connector test` against a live backend, and with only the base dependencies."""

import subprocess
import sys

import pytest
from click.testing import CliRunner

from reach.cli.connectors import connector
from reach_connector.tooling.authoring.cases import read_cases, run_cases
from support.connector_manifests import build_manifest_service


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda command, *args: CliRunner().invoke(connector.commands[command], args, catch_exceptions=False)


async def test_cases_check_requests_and_constraints_and_live_mode_skips_writes(http_server, tmp_path):
    read = {"endpoint": "/x", "parameters": ["min", "max"], "constraints": "params.min <= params.max"}
    write = {"tool_id": "w", "method": "POST", "endpoint": "/x"}
    (tmp_path / "cases.yaml").write_text(
        """
        - {tool: t, params: {min: 1}, sent: {query: {min: "1"}}}
        - {tool: t, params: {min: 1}, sent: {query: {min: "2"}}}
        - {tool: t, params: {min: 2, max: 1}, error: does not hold}
        - {tool: w, reply: {id: 1}, payload: {id: 2}}
        """
    )
    for live, results in ((False, "passed failed passed failed"), (True, "passed passed passed skipped")):
        service = build_manifest_service(tmp_path, http_server.address, read, write)
        case_results = await run_cases(service, read_cases(tmp_path / "cases.yaml", service), live=live)
        assert [case_result.result for case_result in case_results] == results.split()
        assert [request.method for request in http_server.requests] == ["GET", "GET"] * live


def test_an_http_connector_needs_only_the_base_install(run_command):
    run_command("new", "erp")
    optional_modules = "zeep", "lxml", "grpc", "psycopg", "mcp", "httpx2", "fastapi", "numpy", "redis", "platformdirs"
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({optional_modules})); "
        "from reach.cli.authoring import run_connector_tests; run_connector_tests(['erp'])"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0
