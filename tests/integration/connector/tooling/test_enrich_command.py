"""`reach connector enrich` against a scripted endpoint on loopback, and with the real routing model."""

import json
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from click.testing import CliRunner

from reach.cli.enrich import enrich_connector
from reach.cli.importing import import_api
from reach.embedding import encoder as encoder_module
from reach.protocol.errors import InvalidInput, Unavailable
from reach_connector import load_service
from reach_connector.tooling.enrichment import generation
from reach_connector.tooling.importers.overlays import read_examples
from support.api_descriptions import build_api, build_operation
from support.embedding_fixtures import encoder
from support.ports import find_free_port

__all__ = ["encoder"]

OVERLAY_FILE = Path("connector.overlay.yaml")
OWN_OVERLAY = """\
overlay: 1.1.0
actions:
  # Reviewed by the shop team.
  - target: $.paths['/getStock'].get
    update: {x-reach: {examples: [any left?]}}
"""
SUMMARIES = {
    "getStock": "How many units of a product are in stock",
    "trackParcel": "Where a parcel is and when it will arrive",
    "getRefund": "Whether a refund has been paid out",
}
ANSWERS = {
    "shop.getStock": {"en": ["is this in stock", "how many units are left"], "zh": ["查一下库存"]},
    "shop.trackParcel": {"en": ["where is my parcel", "when will the parcel arrive"], "zh": ["我的快递到哪了"]},
    "shop.getRefund": {"en": ["has my refund been paid", "track the delivery of my package"], "zh": ["退款到账了吗"]},
}


def build_completion(content, finish_reason="stop", **message):
    return 200, {"choices": [{"message": {"content": content, **message}, "finish_reason": finish_reason}]}, {}


class ChatHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        tool_id = json.loads(body["messages"][1]["content"])["tool"]["id"]
        self.server.requests.append({"tool": tool_id, "body": body, "headers": self.headers, "time": time.monotonic()})
        self.server.before_reply()
        script = self.server.scripts.get(tool_id)
        status, reply, headers = script.pop(0) if script else build_completion(json.dumps(ANSWERS[tool_id]))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *arguments):
        pass


def run_import(*names):
    paths = {f"/{name}": {"get": build_operation(name, summary=SUMMARIES[name])} for name in names or SUMMARIES}
    Path("api.json").write_text(json.dumps(build_api(paths, servers=[{"url": "http://127.0.0.1:1"}])))
    result = CliRunner().invoke(import_api, ["api.json", "-o", "connector.yaml"], catch_exceptions=False)
    return result.stderr, {tool.tool_id: tool.examples for tool in load_service(Path("connector.yaml")).spec.tools}


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(generation, "compute_backoff_s", lambda failure_count: 0)
    run_import()
    with ThreadingHTTPServer(("127.0.0.1", 0), ChatHandler) as server:
        server.requests, server.scripts, server.before_reply = [], {}, lambda: None
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        yield server
        server.shutdown()


def run_enrich(server, *options, report=False):
    arguments = ["--url", f"http://127.0.0.1:{server.server_port}/v1", "--model", "small", *options]
    server.requests.clear()
    return CliRunner().invoke(enrich_connector, arguments + ["--no-report"] * (not report))


def list_requested_tools(server):
    return [request["tool"] for request in server.requests]


def test_examples_join_the_teams_own_and_survive_imports(server):
    OVERLAY_FILE.write_text(OWN_OVERLAY)
    manifest = Path("connector.yaml").read_bytes()
    result = run_enrich(server)
    assert result.exit_code == 0 and "added examples: 9, tools: 3 of 3" in result.stdout
    assert OVERLAY_FILE.read_text().startswith(OWN_OVERLAY)
    assert Path("connector.yaml").read_bytes() == manifest
    expected = ["any left?", "is this in stock", "how many units are left", "查一下库存"]
    assert run_import()[1]["shop.getStock"] == expected
    notes, examples = run_import("getStock", "trackParcel")
    assert examples["shop.getStock"] == expected
    assert "that the manifest does not have: 1 (shop.getRefund)" in notes


def test_a_second_run_keeps_the_review_and_requests_only_missing_languages(server):
    assert run_enrich(server, "--language", "en", "--count", "1", "--tool", "*Stock").exit_code == 0
    assert read_examples([OVERLAY_FILE]) == {"shop.getStock": {"en": ["is this in stock"]}}
    OVERLAY_FILE.write_text(OVERLAY_FILE.read_text().replace("- is this in stock", "# all rejected"))
    assert run_enrich(server, "--concurrency", "1").exit_code == 0
    instructions = server.requests[0]["body"]["messages"][0]["content"]
    assert '"zh", a list of 5 strings in Chinese' in instructions and '"en"' not in instructions
    assert read_examples([OVERLAY_FILE]) == ANSWERS | {"shop.getStock": {"en": [], "zh": ["查一下库存"]}}
    assert "already lists" in run_enrich(server).stdout and not server.requests


def test_a_failure_halfway_keeps_earlier_examples_and_hides_the_key(server, monkeypatch):
    monkeypatch.setenv("MODEL_KEY", "sk-planted")
    server.scripts["shop.trackParcel"] = [(401, {"error": "Incorrect key: sk-planted"}, {})]
    result = run_enrich(server, "--concurrency", "1", "--key-env", "MODEL_KEY")
    assert server.requests[0]["headers"]["Authorization"] == "Bearer sk-planted"
    assert 'answered 401. Its reply: {"error": "Incorrect key: ***"} Check --key-env.' in result.exception.message
    assert list(read_examples([OVERLAY_FILE])) == ["shop.getStock"]
    assert run_enrich(server, "--concurrency", "1").exit_code == 0
    assert list_requested_tools(server) == ["shop.trackParcel", "shop.getRefund"]
    assert read_examples([OVERLAY_FILE]) == ANSWERS


def test_throttling_server_errors_and_incomplete_answers_are_retried(server):
    answer = ANSWERS["shop.getStock"]
    server.scripts["shop.getStock"] = [
        (429, {}, {"Retry-After": "0.1"}),
        *[(429, {}, {"Retry-After": "0"})] * generation.MAX_ATTEMPTS,
        (503, {}, {"Retry-After": "0"}),
        build_completion(f"<think>{{}}</think>Sure!\n```json\n{json.dumps({'en': answer['en']})}\n```"),
        build_completion(json.dumps({"zh": answer["zh"], "en": ["not requested"]})),
    ]
    assert run_enrich(server, "--concurrency", "1").exit_code == 0
    assert server.requests[1]["time"] - server.requests[0]["time"] >= 0.1
    assert read_examples([OVERLAY_FILE]) == ANSWERS


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (build_completion(None, refusal="Not allowed."), "refused to answer. Its reply: Not allowed."),
        (build_completion("I am sorry.\x1b"), "did not answer in JSON. Its reply: I am sorry.\n"),
        (build_completion('{"en": ["a', "length"), "reached its token limit"),
        (build_completion('{"en": 3, "zh": ["English"]}'), "no usable example in en, zh"),
        (build_completion("x" * 2**20), "is over 1048576 bytes"),
        ((200, {"choices": []}, {}), "did not answer with a chat completion"),
        ((400, {"error": "context too long"}, {}), "context too long"),
    ],
)
def test_a_failure_of_one_tool_is_reported_and_the_others_continue(server, reply, cause):
    server.scripts["shop.getStock"] = [reply] * generation.MAX_ATTEMPTS
    result = run_enrich(server)
    assert isinstance(result.exception, Unavailable) and "shop.getStock: " in result.stderr and cause in result.stderr
    assert set(read_examples([OVERLAY_FILE])) == {"shop.trackParcel", "shop.getRefund"}


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((429, {}, {"Retry-After": "3000"}), "answered 429"),
        ((429, {"error": {"code": "insufficient_quota"}}, {}), "insufficient_quota"),
        ((404, {}, {}), "Check --url and --model."),
        ((307, {}, {"Location": "/other"}), "answered 307"),
        ((400, {}, {}), "1 tools in a row failed"),
    ],
)
def test_an_unusable_endpoint_stops_the_run(server, monkeypatch, reply, cause):
    monkeypatch.setattr(generation, "MAX_CONSECUTIVE_FAILURES", 1)
    server.scripts["shop.getStock"] = [reply]
    assert cause in run_enrich(server, "--concurrency", "1").exception.message
    assert len(server.requests) == 1 and not OVERLAY_FILE.exists()


def test_an_unreachable_endpoint_is_named(server):
    result = run_enrich(server, "--url", f"http://127.0.0.1:{find_free_port()}/v1")
    assert "Cannot reach the model small" in result.exception.message


def test_concurrency_is_bounded(server):
    barrier, in_flight_counts, completed = threading.Barrier(2, timeout=20), [], []

    def wait_for_second_request():
        in_flight_counts.append(len(server.requests) - len(completed))
        if not completed:
            barrier.wait()
        completed.append(None)

    server.before_reply = wait_for_second_request
    assert run_enrich(server, "--concurrency", "2").exit_code == 0
    assert max(in_flight_counts) == 2


def test_a_dry_run_prints_exactly_what_is_sent(server):
    printed = json.loads(run_enrich(server, "--dry-run").stdout)
    assert not server.requests and not OVERLAY_FILE.exists()
    run_enrich(server, "--concurrency", "1")
    sent = [request["body"]["messages"] for request in server.requests]
    assert printed == [{message["role"]: message["content"] for message in messages} for messages in sent]


def test_the_report_names_the_tool_that_wins_a_held_out_example(server, encoder, monkeypatch):
    monkeypatch.setattr(encoder_module, "load_encoder", lambda: encoder)
    report = json.loads(run_enrich(server, "--json", report=True).stdout)["report"]
    misrouted = {text: (row["tool"], row["ranked_first"]) for row in report["confusions"] for text in row["examples"]}
    # If this example stayed in the index, its own tool would match it exactly.
    assert misrouted["track the delivery of my package"] == ("shop.getRefund", "shop.trackParcel")
    assert "where is my parcel" not in misrouted
    assert (report["examples"], report["top1"]) == (9, round(1 - len(misrouted) / 9, 4))
    run_import()
    table = CliRunner().invoke(enrich_connector, ["--report-only"]).stdout
    assert "Held-out examples: 9," in table and "track the delivery of my package" in table


def test_without_the_server_extra_examples_are_written_and_the_extra_is_named(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "reach.embedding.encoder", None)
    result = run_enrich(server, report=True)
    assert result.exit_code == 0 and "pip install 'reach-bus[server]'" in result.stderr
    assert read_examples([OVERLAY_FILE]) == ANSWERS


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--tool", "getStock"], "matches no tool"), (["--key-env", "sk-planted"], "the name of an environment variable")],
)
def test_invalid_options_send_nothing(server, options, message):
    error = run_enrich(server, *options).exception
    assert isinstance(error, InvalidInput) and message in error.message and "planted" not in error.message
    assert not server.requests


def test_a_manifest_that_was_not_imported_is_refused(server):
    manifest_file = Path("connector.yaml")
    manifest_file.write_text(manifest_file.read_text().partition("\n")[2])
    assert "has no overlay" in run_enrich(server).exception.message
