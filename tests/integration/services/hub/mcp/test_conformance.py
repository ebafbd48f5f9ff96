"""The official conformance suite, against the hub's `/mcp/direct` and the tools of fixture_connector.py."""

import json
import re
import subprocess
from fnmatch import fnmatch
from pathlib import Path

from support.node import get_node_directory, install_npm_package, run_node_script
from support.platform import create_unique_name

PACKAGE = "@modelcontextprotocol/conformance@0.2.0-alpha.12"
VERSIONS = ("2025-11-25", "2026-07-28")
# docs/mcp.md gives the reason for each of these scenarios and checks.
EXCLUDED_SCENARIOS = """
    prompts-* completion-* logging-* tools-call-with-logging sep-2640-* resources-read-* resources-templates-read
    resources-*subscribe tools-call-sampling tools-call-elicitation elicitation-* input-required-result-* tasks-mrtr-*
    tasks-required-task-error tasks-status-notifications server-session-lifecycle server-sse-polling
    http-custom-header-server-validation 2025-11-25/server-sse-multiple-streams
""".split()  # noqa: SIM905
INCLUDED_SCENARIOS = ("input-required-result-unsupported-methods", "input-required-result-validate-input")
EXPECTED_FAILURES = {
    "sep-2549-prompts-list-caching-hints",
    "sep-2575-server-rejects-undeclared-capability",
    "sep-2575-missing-capability-http-400",
    "sep-2663-tasks-get-status-failed",
    "tasks-headers-tolerate-mcp-method-on-tools-call",
    "sep-2106-composition-keywords-preserved",
    "sep-2106-conditional-keywords-preserved",
}
SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {"address": {"$anchor": "addressDef", "type": "object"}},
    "properties": {"address": {"$ref": "#/$defs/address"}, "phone": {"type": "string"}},
    "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["address"]}]}],
    "if": {"required": ["address"]},
    "then": {"required": ["phone"]},
    "else": {},
    "additionalProperties": False,
}


def list_scenarios():
    """Return each server scenario of the suite that is not excluded, as VERSION/NAME."""
    program = install_npm_package(PACKAGE) / "node_modules/@modelcontextprotocol/conformance/dist/index.js"
    listing = subprocess.check_output([get_node_directory() / "node", program, "list", "--server"], text=True)
    return [
        f"{version}/{name}"
        for name, versions in re.findall(r"- (\S+) \[(.*)\]", listing)
        for version in VERSIONS
        if version in versions.replace("extension", VERSIONS[-1])
        and (name in INCLUDED_SCENARIOS or not is_excluded(version, name))
    ]


def is_excluded(version, name):
    return any(fnmatch(name, pattern) or pattern == f"{version}/{name}" for pattern in EXCLUDED_SCENARIOS)


def test_every_applicable_scenario_passes(platform, service, tmp_path):
    name, scenarios = create_unique_name("schemas"), list_scenarios()
    tool = {"tool_id": "json_schema_2020_12_tool", "version": "1.0.0", "name": "Schema", "description": "Only listed."}
    tool |= {"group": name, "effect": "read", "parameters": SCHEMA}
    platform.call_api("PUT", "/v1/services", {"service_name": name, "version": "1.0.0", "tools": [tool]}, publish=True)
    try:
        key = platform.create_agent(f"resource:{service.name},{name};action:read")[1]
        script, url = Path(__file__).with_name("run_conformance.mjs"), platform.url + "/mcp/direct"
        run_node_script(script, PACKAGE, tmp_path, url, *scenarios, REACH_KEY=key)
    finally:
        platform.call_api("POST", f"/v1/releases/{name}/retire")
    reports = [json.loads(path.read_text()) for path in tmp_path.glob("results/*/*/checks.json")]
    assert len(reports) == len(scenarios) > 30
    assert all(any(check["status"] == "SUCCESS" for check in checks) for checks in reports)
    failures = {
        check["id"]: check.get("errorMessage")
        for checks in reports
        for check in checks
        if check["status"] in ("FAILURE", "WARNING")
    }
    assert failures.keys() == EXPECTED_FAILURES, failures
