import json

import pytest

from reach.manifest import parse_manifest
from reach.protocol.errors import InvalidInput
from reach.protocol.tool import compile_schema
from reach.protocol.yaml_loader import load_yaml
from reach_connector import load_service

MANIFEST = r"""service_name: stock_service
version: 1.10
base_url: http://erp.internal:8100
auth: {type: bearer, token_env: STOCK_TOKEN}
timeout_s: 500ms
tools:
  - tool_id: stock.query
    description: 查询库存。
    effect: read
    method: post
    endpoint: /stock/{site}
    parameters:
      - {name: sku, type: string, required: true, pattern: 'P-\d+|Q', example: P-1}
      - {name: site, type: string, enum: [01, 2.50, 3, no]}
      - {name: pin, type: int, sensitive: true, minimum: 0.5}
    returns:
      - {name: available, type: integer, from: available_qty}
    purposes: {quote: {fields: [available]}}
  - tool_id: stock.reserve
    method: POST
    endpoint: /reserve
    reconcile: {endpoint: "/effects/{idempotency_key}"}
    compensate: {tool: stock.release, params: {id: result.id}}
  - tool_id: stock.both
    type: plan
    effect: read
    steps: [{id: a, tool: stock.query, params: {sku: "${params.sku}"}}]
    output: {n: "${steps.a.available}"}
"""


def parse_contract(text=MANIFEST, encoding="utf-8"):
    return parse_manifest(text.encode(encoding), "m.yaml").get_contract()


def test_contract_reflects_the_manifest():
    query, reserve, both = (spec := parse_contract()).tools
    assert (spec.version, query.version, query.group, query.timeout_s) == ("1.10.0", "1.10.0", "stock_service", 0.5)
    assert query.parameters == {
        "type": "object",
        "properties": {
            "sku": {"type": "string", "pattern": r"^(?:P-\d+|Q)$", "examples": ["P-1"]},
            "site": {"type": "string", "enum": ["01", "2.50", "3", "no"]},
            "pin": {"type": "integer", "minimum": 0.5},
        },
        "required": ["sku", "site"],
        "additionalProperties": False,
    }
    assert (query.sensitive, reserve.effect, reserve.reconcile, both.plan.steps[0].id) == (["pin"], "write", True, "a")
    assert not any(word in spec.model_dump_json() for word in ("STOCK_TOKEN", "available_qty", "/effects"))


@pytest.mark.parametrize("sku", ["xP-1", "P-1x", "P-1\n", "xQ"])
def test_a_pattern_must_match_the_whole_value(sku):
    validator = compile_schema(parse_contract().tools[0].parameters)
    assert [validator.is_valid({"sku": item, "site": "3"}) for item in ("P-1", sku)] == [True, False]


def test_only_an_implied_write_is_noted():
    [note] = parse_manifest(MANIFEST.encode(), "m.yaml").notes
    assert note.startswith("stock.reserve has no effect, so it counts as a write")


def test_encoding_and_format_do_not_change_the_contract():
    assert (
        parse_contract(MANIFEST.replace("\n", "\r\n"), "utf-8-sig")
        == parse_contract(encoding="utf-16")
        == parse_contract()
    )
    simple = MANIFEST.replace("1.10", "1.10.0").replace("2.50", "x").replace("查询库存。", "库存 📦")
    for indent in (None, "\t"):
        assert parse_contract(json.dumps(load_yaml(simple.encode(), ""), indent=indent)) == parse_contract(simple)
    assert parse_contract(MANIFEST.replace("minimum: 0.5", "minimum: '0.5'")) == parse_contract()
    with pytest.raises(InvalidInput, match="save it as UTF-8"):
        parse_contract(encoding="gbk")


@pytest.mark.parametrize(
    ("original", "replacement", "line", "fix"),
    [
        ("description:", "descripton:", 8, "did you mean description"),
        ("required: true", "requierd: true", 13, "did you mean required"),
        ("example: P-1", "description: The code, like P-1", 13, "a comma ends a value"),
        ("version: 1.10", "version: latest", 2, "like 1.2.0"),
        ("stock_service", "stock service", 1, "like stock_service"),
        ("type: int,", "type: money,", 15, "'integer'"),
        ("minimum: 0.5", "default: many", 15, "default does not meet"),
        ("minimum: 0.5", "minimum: low", 15, "minimum: Input should be a valid number"),
        ("service_name: stock_service", "```yaml", 1, "remove the ```"),
        ("name: pin", "name: sku", 12, "appears twice"),
        ("'P-\\d+|Q'", '"P-\\d+"', 13, "single quotes"),
        ("'P-\\d+|Q'", "'P-(\\d+'", 13, "not a regular expression"),
        ("{site}", "{sight}", 11, "not a parameter"),
        ("    endpoint: /reserve\n", "", 19, "add `endpoint:`"),
        ('"/effects/{idempotency_key}"', "/effects/{idempotency_key}", 22, "put quotes around"),
        ("fields: [available]", "fields: [bin]", 18, "not in returns, which has available"),
        ("id: result.id", "id: result..id", 23, "not valid CEL"),
        ("    method: POST", "    method: POST\n    cache_ttl_s: 5", 19, "cannot have cache_ttl_s"),
        ("    method: POST", "\tmethod: POST", 20, "spaces, not tabs"),
        ("tool_id: stock.reserve", "tool_id: stock.query", 19, "appears twice"),
        ("type: plan", "type: corba", 25, "one of http, soap"),
        ("timeout_s: 500ms", "timeout_s: soon", 5, "like 500ms"),
        ("timeout_s: 500ms", "wsdl: a.wsdl", 5, "no tool here"),
        ("timeout_s: 500ms", "concurrency_limit: 0", 5, "greater than or equal to 1"),
        ("http://erp.internal:8100", "erp.internal:8100", 3, "like http://"),
        ("http://erp.internal:8100", "kafka://erp.internal", 3, "starts http://"),
        ("http://erp.internal", "http://ann:hunter2@erp.internal", 3, "may not hold credentials"),
        ("token_env: STOCK_TOKEN", "token: hunter2", 4, "write token_env"),
        ("token_env: STOCK_TOKEN", "token_env: hunter2-x", 4, "name of an environment variable"),
        ("token_env:", "tokenenv:", 4, "did you mean token_env"),
        ("type: bearer", "type: magic", 4, "these are installed: api_key, basic"),
    ],
)
def test_an_error_names_the_file_the_line_and_the_fix(tmp_path, original, replacement, line, fix):
    (tmp_path / "m.yaml").write_text(MANIFEST.replace(original, replacement, 1), "utf-8")
    with pytest.raises(InvalidInput) as raised:
        load_service(tmp_path / "m.yaml")
    assert any(f"m.yaml, line {line}: " in item and fix in item for item in raised.value.message.splitlines())
    assert "hunter2" not in raised.value.message


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "a manifest has the keys"),
        ("openapi: 3.0.0", "reach import"),
        ("tools: &loop [*loop]", "nests over"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 200}]\n" for n in range(5)), "aliases expand"),
        (MANIFEST + "  - {tool_id: q, type: sql, query: 'SELECT 1; COMMIT'}", "one statement"),
        (MANIFEST + "  - {tool_id: q, type: sql, query: 'SELECT :x'}", ":x is neither"),
        (MANIFEST + "  - {tool_id: q, type: sql, query: 'SELECT 1', effect: write}", "read-only"),
    ],
    ids=lambda item: item[-30:],
)
def test_invalid_document_is_rejected_with_its_reason(text, reason):
    with pytest.raises(InvalidInput, match=reason):
        parse_contract(text)


def test_an_endpoint_replaces_the_address_and_is_checked():
    manifest = parse_manifest(MANIFEST.encode(), "m.yaml", endpoint="http://127.0.0.1:9")
    assert manifest.resolve_address(manifest.tools[0]) == manifest.get_contract().endpoint == "http://127.0.0.1:9"
    with pytest.raises(InvalidInput, match="credentials"):
        parse_manifest(MANIFEST.encode(), "m.yaml", endpoint="http://a:b@host")
