"""What a model is sent about a tool, and which of its answers become examples."""

import json

import pytest

from reach.manifest import parse_manifest
from reach_connector.tooling.enrichment.prompts import PromptBuilder, select_examples
from reach_connector.tooling.enrichment.siblings import SiblingIndex
from support.catalogs import build_tool

MANIFEST = """\
service_name: shop
version: 1.0.0
base_url: https://erp.PLANTED.example/PLANTED
auth: {type: bearer, token_env: PLANTED_TOKEN}
headers: {X-Tenant: PLANTED}
tools:
  - tool_id: shop.getOrder
    endpoint: /PLANTED/{id}
    examples: [PLANTED]
    sensitive: [PLANTED_card]
    description: >
      Show one order and/or its lines, as in GET /PLANTED/{id}. See [the guide](https://wiki.example/PLANTED) or
      erp.planted.example:8443/docs at 10.0.0.7. Try api_key=PLANTED1, "password": "PLANTED2",
      Authorization: Basic PLANTED3 or Bearer PLANTED4567890123. Token: one of ours. Default: newest.
    parameters:
      - {name: id, type: string, required: true, example: PLANTED, description: 'The number, from http://PLANTED/a'}
      - {name: region, type: string, default: PLANTED, enum: [PLANTED]}
      - {name: PLANTED_card, type: string}
  - {tool_id: shop.deleteOrder, method: DELETE, endpoint: /PLANTED, description: 'Remove an order at https://PLANTED'}
"""


def test_a_prompt_has_descriptions_and_siblings_but_no_address_credential_or_value():
    manifest = parse_manifest(MANIFEST.encode(), "connector.yaml")
    text = PromptBuilder(manifest).build_prompt(manifest.spec.tools[0])
    assert "planted" not in text.lower() and "10.0.0.7" not in text
    prompt = json.loads(text)
    assert prompt["tool"]["description"].startswith("Show one order and/or its lines")
    assert prompt["tool"]["description"].endswith("Default: newest.")
    assert prompt["tool"]["parameters"] == {"id": "The number, from", "region": ""}
    assert prompt["similar_tools"] == [
        {"id": "shop.deleteOrder", "effect": "write", "description": "Remove an order at"}
    ]


def test_the_closest_siblings_share_the_resource():
    verbs = ("get", "create", "delete")
    resources = ("Invoice", "Contact", "Payment", "Account", "Quote", "Item")
    tools = [build_tool(f"erp.{verb}{resource}") for resource in resources for verb in verbs]
    tools.append(build_tool("erp.getQuotes"))
    siblings = [tool.tool_id for tool in SiblingIndex(tools).find_siblings(tools[-1])]
    assert set(siblings[:3]) == {"erp.getQuote", "erp.createQuote", "erp.deleteQuote"}
    assert len(siblings) == 8 and "erp.getQuotes" not in siblings


@pytest.mark.parametrize(
    ("candidates", "language", "expected"),
    [
        (["a", "b", "c"], "en", ["a", "b"]),
        (["Where is it", "where  is\nit ", "\x1b[2Jred\u202e\ud800"], "en", ["Where is it", "[2Jred"]),
        (["x" * 201, "", "...", 7, None, {"text": "a"}], "en", []),
        (["call Shop.Get", "open https://example.com/a", "use Bearer abcdef1234567890"], "en", []),
        (["where is it", "订单 SO-1 到哪了"], "zh-hans", ["订单 SO-1 到哪了"]),
        ("not a list", "en", []),
    ],
)
def test_only_usable_answers_become_examples(candidates, language, expected):
    assert select_examples(candidates, language, "shop.get", 2) == expected
