"""Every interface accepts input at a limit, and rejects input over it with a message that names the limit."""

import json

import httpx2
import pytest

from reach.protocol import limits
from reach.protocol.errors import InvalidInput, TooLarge
from reach.protocol.structs import encode
from reach.protocol.tool import ServiceSpec
from support.catalogs import build_tool
from support.platform import create_unique_name, send_http_request
from support.raw_kafka import RawAgent

PRICE = {"tool": "price.query", "params": {"sku": "P-1013"}}


def build_nested_object(levels):
    return {"x": build_nested_object(levels - 1)} if levels else 1


def build_plan(count=1, **keys):
    return {"steps": [{"id": f"s{index}", **PRICE, **keys} for index in range(count)]}


# The limit, an intent at it, and an intent over it. The first intent may be rejected for another reason.
CASES = {
    "size": (
        limits.INTENT_BYTES,
        *(PRICE | {"params": {"x": "y" * (limits.INTENT_BYTES - offset)}} for offset in (1000, 0)),
    ),
    "nesting": (
        f"{limits.NESTING} levels",
        *(PRICE | {"params": build_nested_object(limits.NESTING + offset)} for offset in (0, 1)),
    ),
    "text": (limits.TEXT_CHARS, *({"find": {"text": "价" * (limits.TEXT_CHARS + offset)}} for offset in (0, 1))),
    "steps": (
        f"{limits.PLAN_STEPS} items",
        *(build_plan(limits.PLAN_STEPS + offset, tool="none") for offset in (0, 1)),
    ),
    "expression": (
        f"{limits.EXPRESSION_CHARS} characters",
        *(build_plan(when="1 ==" + "2".rjust(limits.EXPRESSION_CHARS - 4 + offset)) for offset in (0, 1)),
    ),
    "cost": (
        f"{limits.EXPRESSION_STEPS} steps",
        *(
            build_plan(
                params={"sku": "${[[1,2,3,4,5,6,7,8,9,10]].all(l, " + "l.all(x, " * depth + "true" + ")" * depth + ")}"}
            )
            for depth in (3, 7)
        ),
    ),
}


@pytest.fixture(params=["kafka", "http", "mcp"])
def send_intent(request, platform):
    """Sends an intent as a new agent and returns the response text. Stock queries are limited to 2/h."""
    name, key = platform.create_agent("resource:prices;action:read", "resource:stock;action:read;rate:2/h")

    def send_over_http(intent):
        status, response = send_http_request("POST", f"{platform.url}/v1/intents", key, intent, wait=60)
        assert status in (200, 413)
        return response.decode()

    def send_over_mcp(intent):
        if "find" in intent:
            call = {"name": "search_tools", "arguments": {"query": intent["find"]["text"]}}
        else:
            call = {"name": "run_plan" if "steps" in intent else "call_tool", "arguments": intent}
        headers = {"Authorization": f"Bearer {key}", "Accept": "application/json, text/event-stream"}
        message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}
        response = httpx2.post(f"{platform.url}/mcp", json=message, headers=headers, timeout=60, trust_env=False)
        return json.dumps(response.json()["result"]["structuredContent"])

    def send_over_kafka(intent):
        agent.produce_intent(agent.encode_intent(call_id := create_unique_name("call"), **intent))
        return json.dumps(agent.wait_for_final_result(call_id))

    with RawAgent(platform, name, key) as agent:
        yield {"kafka": send_over_kafka, "http": send_over_http, "mcp": send_over_mcp}[request.param]


def get_error_message(response):
    return (json.loads(response).get("error") or {}).get("message", "")


def test_every_interface_names_the_limit_that_an_intent_exceeds(send_intent):
    for name, (limit, at_limit, over_limit) in CASES.items():
        assert str(limit) not in get_error_message(send_intent(at_limit)), name
        assert str(limit) in get_error_message(send_intent(over_limit)), name
    first, second, third = (get_error_message(send_intent(PRICE | {"tool": "inventory.stock.query"})) for _ in range(3))
    assert (first, second) == ("", "") and "limit of 2/h" in third


def test_the_registry_names_its_limits_and_stores_no_rejected_contract(platform):
    name = create_unique_name("svc")
    key = platform.call_api("POST", "/v1/principals", {"kind": "connector", "name": name})["key"]
    spec = json.loads(
        encode(ServiceSpec(service_name=name, version="1.0.0", tools=[build_tool(f"{name}.get", group=name)]))
    )
    [tool], too_many = spec["tools"], [{}] * (limits.TOOLS_PER_SERVICE + 1)
    large_tool = tool | {"parameters": tool["parameters"] | {"description": "x" * limits.TOOL_BYTES}}
    for limit, method, path, body in [
        (limits.TOOLS_PER_SERVICE, "PUT", "/v1/services", spec | {"tools": [tool] * len(too_many)}),
        (limits.TOOLS_PER_SERVICE, "POST", "/connector/register", spec | {"tools": too_many}),
        (limits.TOOL_BYTES, "PUT", "/v1/services", spec | {"tools": [large_tool]}),
        (limits.CATALOG_ITEM_BYTES, "PUT", "/v1/services", spec | {"endpoint": "x" * limits.RECORD_BYTES}),
    ]:
        with pytest.raises(InvalidInput, match=str(limit)):
            platform.call_api(method, path, body, key=key)
    assert platform.call_api("GET", "/v1/releases", key=key) == []
    assert platform.call_api("PUT", "/v1/services", spec, key=key)["state"] == "draft"


@pytest.mark.parametrize("path", ["/v1/policy", "/v1/principals", "/v1/releases/shop@1.0.0/publish", "/v1/redrive"])
def test_a_body_is_read_only_with_a_key_and_only_up_to_its_limit(platform, path):
    assert send_http_request("POST", platform.url + path, None, b"not JSON")[0] == 401
    with pytest.raises(TooLarge, match=str(limits.REQUEST_BYTES)):
        platform.call_api("POST", path, b" " * (limits.REQUEST_BYTES + 1))
