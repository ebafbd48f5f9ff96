"""No request generated from the hub's OpenAPI document, valid or not, gets a 5xx response."""

import json
from urllib.parse import quote

import pytest
import schemathesis
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from reach.protocol import worker
from reach.protocol.intent import Intent
from reach.protocol.structs import encode
from reach.protocol.tool import ServiceSpec
from support.catalogs import build_tool
from support.fuzzing import FUZZ, build_fuzz_settings
from support.platform import send_http_request, start_platform

SERVICE = ServiceSpec(service_name="erp", version="1.0.0", tools=[build_tool("get"), build_tool("put", "write")])
# These handlers read their own bodies, so the document does not describe them.
BODIES = {
    ("post", "/v1/intents"): Intent,
    ("put", "/v1/services"): ServiceSpec,
    ("post", "/connector/hello"): ServiceSpec,
    ("post", "/connector/heartbeat"): worker.Heartbeat,
    ("post", "/connector/sync"): worker.SyncRequest,
}
# Names that exist, so that requests get past the 404 checks.
KNOWN_VALUES = {"version": "1.0.0", "tool_id": "get", "tool": "get", "name": "erp", "agent": "bot", "id": "seen"}
MODES = list(GenerationMode) if FUZZ else [GenerationMode.POSITIVE]
BOUNDARY_VALUES = ["a\0b", "\ud800", "é" * 3000, "9" * 400 + "d", 2**31, 2**63, 1e308, float("nan")]


@pytest.fixture(scope="module")
def hub(services, tmp_path_factory):
    """A separate platform, since these requests replace rules and revoke keys."""
    with start_platform(services, tmp_path_factory.mktemp("fuzzed"), examples=False, HF_HUB_OFFLINE="1") as platform:
        connector_key = platform.call_api("PUT", "/v1/services", encode(SERVICE), publish=True)["key"]
        agent_key = platform.call_api("POST", "/v1/principals", {"kind": "agent", "name": "bot"})["key"]
        platform.call_api("POST", "/v1/principals", {"kind": "agent", "name": "spare"})
        platform.call_api("POST", "/v1/policy", {"rule": "agent:bot;resource:*"})
        assert not platform.call_api("POST", "/v1/intents", {"id": "seen", "tool": "put"}, key=agent_key, wait=0)[
            "final"
        ]
        platform.keys = {"admin": platform.env["REACH_ADMIN_KEY"], "agent": agent_key, "connector": connector_key}
        yield platform


def list_operations(hub):
    document = hub.call_api("GET", "/openapi.json")
    for (method, path), model in BODIES.items():
        schema = model.model_json_schema(ref_template="#/components/schemas/Body{model}")
        document["components"]["schemas"] |= {f"Body{name}": value for name, value in schema.pop("$defs", {}).items()}
        document["paths"][path][method]["requestBody"] = {"content": {"application/json": {"schema": schema}}}
    return [result.ok() for result in schemathesis.openapi.from_dict(document).get_all_operations()]


def remove_side_effects(path, parts):
    """Change `parts` so that the request does not wait, promote a model or revoke a key that the test uses."""
    if "wait" in parts["query"] or path.startswith("/v1/intents"):
        parts["query"]["wait"] = 0
    if path == "/v1/model" and isinstance(parts["body"], dict):
        parts["body"]["replaces"] = "not the current model"
    if path.startswith("/v1/principals/") and parts["path"].get("name") in ("erp", "bot"):
        parts["path"]["name"] = "spare"


def get_response_status(hub, key, operation, parts):
    remove_side_effects(operation.path, parts)

    def quote_value(value):
        return quote(str(value), safe="", errors="surrogatepass")

    path = operation.path.format_map({name: quote_value(value) for name, value in parts["path"].items()})
    query = "&".join(f"{quote_value(name)}={quote_value(value)}" for name, value in parts["query"].items())
    body = parts["body"] if isinstance(parts["body"], bytes | None) else json.dumps(parts["body"], default=str).encode()
    return send_http_request(operation.method.upper(), f"{hub.url}{path}?{query}", key, body)[0]


def split_case(case):
    body = case.body if case.media_type and type(case.body).__name__ != "NotSet" else None
    return {"path": dict(case.path_parameters or {}), "query": dict(case.query or {}), "body": body}


def generate_mutations(operation, parts):
    """Yield the request with known names, and then one variant for each field and each boundary value."""
    parts = parts | {"query": {parameter.name: parts["query"].get(parameter.name) for parameter in operation.query}}
    locations = {location: fields for location, fields in parts.items() if isinstance(fields, dict)}
    known = {
        location: {
            name: KNOWN_VALUES.get(name, value)
            for name, value in fields.items()
            if KNOWN_VALUES.get(name, value) is not None
        }
        for location, fields in locations.items()
    }
    yield parts | known
    for location, fields in locations.items():
        for name in fields:
            for value in BOUNDARY_VALUES:
                copy = {key: dict(values) for key, values in known.items()}
                copy[location][name] = value
                yield parts | copy


def generate_cases(operation):
    cases = []

    @settings(build_fuzz_settings(3), phases=[Phase.generate])
    @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in MODES]))
    def collect_case(case):
        cases.append(split_case(case))

    collect_case()
    return cases


def find_failures(hub, operation):
    cases = generate_cases(operation)
    largest_case = max(cases, key=lambda case: len(case["body"]) if isinstance(case["body"], dict) else 0)
    baseline, *mutations = generate_mutations(operation, largest_case)
    for kind, key in hub.keys.items():
        is_allowed = get_response_status(hub, key, operation, baseline) != 403
        for parts in (baseline, *cases, *(mutations if is_allowed else ())):
            status = get_response_status(hub, key, operation, parts)
            # A loaded machine can cause a 503. A 401 means that the requests no longer reach the handlers.
            if status == 401 or (status >= 500 and (status != 503 or FUZZ)):
                yield f"{status} for the {kind}: {operation.label} {parts!a:.600}"
        if is_allowed and not FUZZ:
            mutations = []  # One key is enough for the short run.


@pytest.mark.timeout(3600 if FUZZ else 180)
def test_no_request_is_a_server_error(hub):
    operations = list_operations(hub)
    assert len(operations) > 40
    failures = [failure for operation in operations for failure in list(find_failures(hub, operation))[:4]]
    assert not failures, "\n".join(failures)
    assert hub.call_api("GET", "/v1/model")["earlier"] == []
    assert all(process.running for process in hub.stack.workers.values())
