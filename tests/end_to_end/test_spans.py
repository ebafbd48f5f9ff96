import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from support.platform import create_unique_name, find_free_port
from support.waiting import wait_until

AGENT = """
import os, sys
from opentelemetry import propagate, trace
from reach.runtime.tracing import configure_span_export
from reach_agent import ReachClient

configure_span_export("agent")
parent = propagate.extract({"traceparent": sys.argv[2], "tracestate": "vendor=1"})
for address in (os.environ["REACH_URL"], "kafka://" + os.environ["REACH_KAFKA"]):
    with ReachClient(address) as client, trace.get_tracer("test").start_as_current_span("task", parent):
        assert client.begin().invoke(sys.argv[1]).ok
        assert not client.begin().invoke(sys.argv[1], {"unknown": 1}).ok
"""
TRACEPARENT = f"00-{'1' * 32}-{'2' * 16}-01"


def get_attributes(item):
    return {attribute.key: attribute.value.string_value for attribute in item.attributes}


def call_over_mcp(url, key, tool_id):
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool_id}}
    headers = {"Authorization": f"Bearer {key}", "traceparent": TRACEPARENT, "tracestate": "vendor=1"}
    httpx2.post(f"{url}/mcp/direct", json=message, headers=headers, timeout=60, trust_env=False).raise_for_status()


def test_one_trace_runs_from_the_agent_to_the_backend(platform, tmp_path):
    spans, backend_span_ids, service = {}, [], create_unique_name("traced")
    service_names, tracestates, hub_address = set(), set(), f"127.0.0.1:{find_free_port()}"

    class CollectorAndBackend(BaseHTTPRequestHandler):
        def do_POST(self):
            export = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            service_names.update(get_attributes(item.resource)["service.name"] for item in export.resource_spans)
            scopes = (scope for resource in export.resource_spans for scope in resource.scope_spans)
            spans.update({span.span_id.hex(): span for scope in scopes for span in scope.spans})
            self.do_GET()

        def do_GET(self):
            if self.path == "/ping":
                backend_span_ids.append(self.headers["traceparent"].split("-")[2])
                tracestates.add(self.headers["tracestate"])
            self.send_response(200)
            self.send_header("content-length", "0")
            self.end_headers()

    def list_ancestor_names(span_id):
        return (
            [*list_ancestor_names(spans[span_id].parent_span_id.hex()), spans[span_id].name] if span_id in spans else []
        )

    with ThreadingHTTPServer(("127.0.0.1", 0), CollectorAndBackend) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, path = f"http://127.0.0.1:{server.server_port}", tmp_path / "traced.yaml"
        path.write_text(
            f"{{service_name: {service}, version: 1.0.0, base_url: '{url}', "
            f"tools: [{{tool_id: {service}, description: Answers., endpoint: /ping}}]}}"
        )
        key = platform.call_api("POST", "/connector/register", path.read_bytes(), publish=True)["key"]
        otel = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_BSP_SCHEDULE_DELAY": "50"}
        default_router = platform.stack.workers["router"]
        default_router.stop()
        try:
            with (
                platform.create_process("router", **otel),
                platform.create_process("connector", "run", path, key=key, OTEL_SERVICE_NAME="erp", **otel),
                platform.create_process("hub", REACH_HUB__LISTEN=hub_address, **otel),
            ):
                agent_key = platform.create_agent(f"resource:{service}")[1]
                env = platform.build_environment(agent_key, **otel)
                subprocess.run([sys.executable, "-c", AGENT, service, TRACEPARENT], env=env, check=True)
                call_over_mcp(f"http://{hub_address}", agent_key, service)
                expected = [["task", f"execute_tool {service}", "route", f"execute_tool {service}"]] * 2
                expected.append([f"tools/call {service}", "route", f"execute_tool {service}"])
                wait_until(lambda: [list_ancestor_names(span_id) for span_id in backend_span_ids] == expected)
        finally:
            default_router.start()
            server.shutdown()
    assert tracestates == {"vendor=1"}
    assert service_names == {"agent", "reach-hub", "reach-router", "erp"}
    assert {spans[span_id].trace_id.hex() for span_id in backend_span_ids} == {"1" * 32}
    tool_spans = [get_attributes(span) for span in spans.values() if span.name == f"execute_tool {service}"]
    for attributes in tool_spans:
        assert (attributes["gen_ai.operation.name"], attributes["gen_ai.tool.name"]) == ("execute_tool", service)
        assert attributes["gen_ai.tool.call.id"] and attributes["reach.id"]
    assert [attributes["error.type"] for attributes in tool_spans if "error.type" in attributes] == ["invalid"] * 2
