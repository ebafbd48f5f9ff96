"""Numbers keep their value from every interface to a tool and back.

Requests are written as text and replies are read with the standard library, so that Reach's codec checks nothing here.
"""

import html
import json
import re
import subprocess
import sys
import urllib.request
from contextlib import ExitStack
from decimal import Decimal
from pathlib import Path
from urllib.parse import urlencode

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from reach_agent import Plan
from support.platform import create_unique_name, send_http_request
from support.teams import create_connector_team
from support.waiting import wait_until
from support.webhooks import start_webhook_coordinator

SAMPLES = ["89860012345678901234", "1.000000000000000001", "12345678901234567.89", "24.9", "-1E-400"]
NUMBER_TEXTS = st.lists(
    st.from_regex(r"-?(0|[1-9][0-9]{0,40})(\.[0-9]{1,30})?([eE][-+]?[0-9]{1,3})?", fullmatch=True), max_size=20
)
SAMPLES_PATTERN = re.compile(r"89860012345678901234,\s*1\.000000000000000001,")
MCP_META = {"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}}


def parse_json(content):
    return json.loads(content, parse_float=Decimal)


def format_json(document, number_texts):
    """The string "NUMBERS" in `document` stands for the list of numbers."""
    return json.dumps(document).replace('"NUMBERS"', f"[{', '.join(number_texts)}]")


def to_decimals(number_texts):
    return [Decimal(text) for text in number_texts]


@pytest.fixture(scope="module")
def team(platform, tmp_path_factory):
    with create_connector_team(platform, tmp_path_factory.mktemp("numbers")) as team:
        team.path = team.directory / f"{team.name}.py"
        team.path.write_text(Path(__file__).with_name("numbers_connector.py").read_text())
        platform.run_cli("register", team.path, "--publish", key=team.key)
        team.run_workers(team.path)
        yield team


def send_over_http(team, intent, number_texts, key=None):
    body = format_json(intent, number_texts).encode()
    return parse_json(send_http_request("POST", team.platform.url + "/v1/intents", key or team.agent_key, body)[1])


def fetch_sdk_numbers(team, number_texts):
    """Return the numbers as the SDK reads them from a result."""
    call_id = create_unique_name("echo")
    send_over_http(team, {"tool": f"{team.name}.hold", "params": {"values": "NUMBERS"}, "id": call_id}, number_texts)
    return team.client.result(call_id).payload["values"]


def send_over_kafka(team, intent, number_texts):
    numbers, session = fetch_sdk_numbers(team, number_texts), team.client.begin()
    fields = json.loads(json.dumps(intent), object_hook=lambda o: {"values": numbers} if "NUMBERS" in o.values() else o)
    if "steps" in fields:
        return session.run(fields).model_dump()
    payload = session.invoke(fields["tool"], fields["params"]).payload
    values = [Decimal(repr(value)) if isinstance(value, float) else value for value in payload["values"]]
    return {"payload": payload | {"values": values}}


def build_mcp_request(intent, **params):
    name = "run_plan" if "steps" in intent else "call_tool"
    return {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "arguments": intent, **params}}


def read_mcp_result(content):
    result = parse_json(content)["result"]
    assert parse_json(result["content"][0]["text"]) == result["structuredContent"]
    return result["structuredContent"]


def send_over_mcp(team, intent, number_texts, is_modern=True):
    intent = {**intent, "id": create_unique_name("mcp")}
    message = build_mcp_request(intent, _meta=MCP_META) if is_modern else build_mcp_request(intent)
    headers = {
        "Authorization": f"Bearer {team.agent_key}",
        "Content-Type": "application/json",
        "Accept": "application/json, text/event-stream",
        "MCP-Protocol-Version": "2026-07-28" if is_modern else "2025-11-25",
        "Mcp-Method": "tools/call",
        "Mcp-Name": message["params"]["name"],
    }
    request = urllib.request.Request(team.platform.url + "/mcp", format_json(message, number_texts).encode(), headers)
    with urllib.request.urlopen(request, timeout=60) as response:
        return read_mcp_result(response.read())


def send_over_legacy_mcp(team, intent, number_texts):
    return send_over_mcp(team, intent, number_texts, is_modern=False)


@pytest.mark.parametrize("send", [send_over_http, send_over_kafka, send_over_mcp, send_over_legacy_mcp])
@settings(max_examples=5, phases=[Phase.explicit, Phase.generate])
@given(NUMBER_TEXTS)
@example(SAMPLES)
def test_numbers_survive_a_read_a_write_and_a_compensated_plan(team, send, number_texts):
    expected = to_decimals(number_texts)
    for action in ("echo", "hold"):
        payload = send(team, {"tool": f"{team.name}.{action}", "params": {"values": "NUMBERS"}}, number_texts)[
            "payload"
        ]
        assert (payload["values"], to_decimals(payload["texts"])) == (expected, expected)
    steps = [
        {"id": "echo", "tool": f"{team.name}.echo", "params": {"values": "NUMBERS"}},
        {"id": "hold", "tool": f"{team.name}.hold", "params": {"values": "${steps.echo.values}"}},
        {"id": "refuse", "tool": f"{team.name}.refuse", "after": ["hold"]},
    ]
    assert send(team, {"steps": steps}, number_texts)["saga"]["state"] == "compensated"
    assert to_decimals(team.call("last_release").payload["texts"]) == expected


def test_the_stdio_bridge_keeps_numbers(team):
    intent = {"tool": f"{team.name}.echo", "params": {"values": "NUMBERS"}}
    command, environment = [sys.executable, "-m", "reach", "mcp"], team.platform.build_environment(team.agent_key)
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as bridge:
        print(format_json(build_mcp_request(intent, _meta=MCP_META), SAMPLES), file=bridge.stdin, flush=True)
        reply = bridge.stdout.readline()
    assert read_mcp_result(reply)["payload"]["values"] == to_decimals(SAMPLES)


def find_values(data, key):
    """Return every value that `key` has in `data`, at any depth."""
    if isinstance(data, list):
        return [value for item in data for value in find_values(item, key)]
    if not isinstance(data, dict):
        return []
    return [data[key]] if key in data else find_values(list(data.values()), key)


def test_the_cli_the_ledger_history_an_export_and_the_console_keep_numbers(team):
    platform, call_id = team.platform, create_unique_name("call")
    params = format_json({"values": "NUMBERS"}, SAMPLES)
    invoke = platform.run_cli(
        "invoke", f"{team.name}.hold", "--params", params, "--id", call_id, "--json", key=team.agent_key
    ).stdout
    reach_id, admin_key = parse_json(invoke)["reach_id"], platform.env["REACH_ADMIN_KEY"]
    platform.wait_for_recorder()
    export = platform.run_cli("replay", "export", "--agent", team.agent).stdout
    views = {
        "invoke": invoke,
        "ledger": send_http_request("GET", platform.url + "/v1/ledger/entry", admin_key, id=reach_id)[1],
        "trace": send_http_request("GET", platform.url + "/v1/traces", admin_key, id=reach_id)[1],
        "export": next(line for line in export.splitlines() if call_id in line),
    }
    for name, content in views.items():
        value_lists = find_values(parse_json(content), "values")
        assert value_lists and all(values == to_decimals(SAMPLES) for values in value_lists), name
    assert SAMPLES_PATTERN.search(fetch_console_page(platform, f"trace?id={reach_id}"))


def fetch_console_page(platform, path, form=None):
    browser = urllib.request.build_opener(urllib.request.HTTPCookieProcessor())
    browser.open(
        platform.url + "/console/sign-in", urlencode({"key": platform.env["REACH_ADMIN_KEY"]}).encode()
    ).close()
    url = f"{platform.url}/console/{path}"
    with browser.open(url) as page:
        text = page.read().decode()
    if form is None:
        return text
    for fields in (form, {"action": "confirm"}):
        hidden_fields = re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', text)
        body = urlencode({name: html.unescape(value) for name, value in hidden_fields} | fields)
        with browser.open(url, body.encode()) as page:
            text = page.read().decode()
        if "Run the write" not in text:
            break
    return text


def test_the_playground_keeps_numbers(team):
    form = {"tool": f"{team.name}.release", "agent": team.agent, "action": "run"}
    fetch_console_page(team.platform, "playground", form | {"params": format_json({"values": "NUMBERS"}, SAMPLES[:3])})
    assert team.call("last_release").payload["texts"] == SAMPLES[:3]


def test_an_approval_shows_and_runs_the_same_numbers(team):
    platform = team.platform
    _, key = platform.create_agent(f"tool:{team.name}.hold;approval:required")
    with ExitStack() as cleanup:
        webhooks = start_webhook_coordinator(platform, cleanup)
        intent = {"tool": f"{team.name}.hold", "params": {"values": "NUMBERS"}, "id": "approved", "background": True}
        reach_id = send_over_http(team, intent, SAMPLES, key)["reach_id"]
        wait_until(lambda: any(reach_id in body for body in webhooks))
    views = [
        next(body for body in webhooks if reach_id in body),
        platform.run_cli("approvals", "--json").stdout,
        fetch_console_page(platform, f"approvals/review?id={reach_id}"),
    ]
    assert all(map(SAMPLES_PATTERN.search, views))
    platform.call_api("POST", "/v1/approvals", {"id": reach_id, "approved": True})
    with platform.create_client(key) as client:
        payload = wait_until(lambda: client.result("approved").payload)
    assert to_decimals(payload["texts"]) == to_decimals(SAMPLES)


def test_a_settled_payload_keeps_numbers(team):
    reach_id, payload = team.call("crash", id="settled").reach_id, format_json({"values": "NUMBERS"}, SAMPLES)
    team.platform.run_cli("settle", reach_id, "--happened", "--payload", payload)
    result = send_http_request("GET", team.platform.url + "/v1/intents", team.agent_key, id="settled")[1]
    assert parse_json(result)["payload"] == {"values": to_decimals(SAMPLES)}


def test_replay_compares_and_redrives_the_same_numbers(team):
    platform, tool = team.platform, f"{team.name}.fail_once"
    agent, key = platform.create_agent(f"tool:{tool};when:params.values[1] > 1")
    intent = {"tool": tool, "params": {"values": "NUMBERS"}, "id": "redriven"}
    assert send_over_http(team, intent, SAMPLES, key)["status"] == "failed"
    platform.wait_for_recorder()
    report = json.loads(platform.run_cli("replay", "diff", "--agent", agent, "--json").stdout)
    assert (report["compared"], report["changed"]) == (1, 0)
    platform.run_cli("replay", "redrive", "--agent", agent, "--yes")
    platform.wait_for_recorder()
    result = send_http_request("GET", platform.url + "/v1/intents", key, id="redriven")[1]
    assert to_decimals(parse_json(result)["payload"]["texts"]) == to_decimals(SAMPLES)


def test_a_policy_condition_and_an_id_tell_apart_numbers_that_share_a_float(team):
    _, key = team.platform.create_agent(f"tool:{team.name}.hold;approval:none;when:params.values[0] <= 500")
    intent = {"tool": f"{team.name}.hold", "params": {"values": "NUMBERS"}}
    assert send_over_http(team, intent, ["500.000000000000000001"], key)["status"] == "denied"
    intent["id"] = "one-id"
    assert send_over_http(team, intent, ["1.000000000000000001"], key)["status"] == "ok"
    assert send_over_http(team, intent, ["1.000000000000000002"], key)["error"]["code"] == "id_reused"


def test_typed_parameters_are_exact_or_refused(team):
    params = {"amount": Decimal("12345678901234567.890"), "id": "1917043659912705297", "ratio": 24.9}
    expected = {"amount": "12345678901234567.890", "id": 1917043659912705297, "ratio": 24.9}
    assert team.call("typed", params).payload == expected
    assert team.call("typed", {"ratio": Decimal("0.10000000000000001")}).payload["ratio"] == 0.1
    refused = team.call("typed", {"ratio": Decimal("1.000000000000000001")})
    assert refused.error.fields == {"ratio": "has more digits than this tool's float can hold"}


def test_the_plan_builder_passes_and_compares_long_numbers(team):
    numbers, plan = fetch_sdk_numbers(team, SAMPLES), Plan()
    echo = plan.step("echo", f"{team.name}.echo", {"values": numbers})
    is_exact = (echo["values"][0] == numbers[0]) & (echo["values"][1] == numbers[1]) & (echo["values"][1] > 1)
    plan.step("hold", f"{team.name}.hold", {"values": echo["values"]}, when=is_exact)
    assert to_decimals(team.client.begin().run(plan).payload["hold"]["texts"]) == to_decimals(SAMPLES)


def test_a_checkpoint_keeps_numbers_for_another_worker(team):
    intent = {"tool": f"{team.name}.resume", "params": {"values": "NUMBERS"}, "id": "job", "background": True}
    send_over_http(team, intent, SAMPLES)
    wait_until(lambda: team.client.result("job", 0).progress)
    team.stop_workers()
    team.run_workers(team.path)
    result = send_http_request("GET", team.platform.url + "/v1/intents", team.agent_key, id="job", wait=30)[1]
    assert parse_json(result)["payload"]["values"] == to_decimals(SAMPLES)


def test_a_manifest_keeps_the_numbers_in_its_yaml_and_its_map(platform, tmp_path):
    with create_connector_team(platform, tmp_path) as team:
        parameters = [{"name": "id", "type": "integer"}, {"name": "fee", "type": "number", "default": "FEE"}]
        mapping = {"id": "params.id", "total": "params.fee * 2"}
        tool = team.build_tool("get", parameters=parameters, map=mapping, constraints=["params.id % 10 == 4"])
        path = team.write_manifest("1.0.0", tool)
        path.write_text(path.read_text().replace('"FEE"', "1.000000000000000001"))
        team.call_api("POST", "/connector/register", path.read_bytes(), publish=True)
        team.run_workers(path)
        assert team.call("get", {"id": 89860012345678901234}).ok
        assert team.backend.requests[-1].query == {"id": "89860012345678901234", "total": "2.000000000000000002"}
        assert team.call("get", {"id": 89860012345678901235}).status == "invalid"
        shown = send_http_request("GET", f"{platform.url}/v1/tools/{team.name}.get", team.key)[1]
        assert find_values(parse_json(shown), "default") == [Decimal("1.000000000000000001")]
