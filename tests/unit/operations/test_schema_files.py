import hashlib
import hmac
import json
from pathlib import Path

import jsonschema_rs
import pytest
import yaml

from reach.operations.schema_export import render_files

ROOT = Path(__file__).parents[3]
SCHEMA_DIRECTORY = ROOT / "schemas"


def load_schema(name):
    return json.loads((SCHEMA_DIRECTORY / f"{name}.json").read_bytes())


def compute_hmac(key, *lines):
    return hmac.new(key.encode(), "\n".join(lines).encode(), "sha256").hexdigest()


def test_the_schemas_are_current():
    stored = {
        path.relative_to(SCHEMA_DIRECTORY).as_posix(): path.read_text("utf-8")
        for path in SCHEMA_DIRECTORY.rglob("*.json")
    }
    assert stored == render_files(), "Run `make schemas`."


@pytest.mark.parametrize("case", load_schema("vectors")["cases"], ids=lambda case: case["reach_id"][:6])
def test_the_vectors_follow_from_the_documented_rules_alone(case):
    intent, invocation, result = (case[name] for name in ("intent", "invocation", "result"))
    fields, call = json.loads(intent["value"]), json.loads(invocation["value"])["call"]
    assert compute_hmac(case["agent_key"], intent["topic"], intent["value"]) == intent["signature"]
    content = {name: value for name, value in fields.items() if name not in ("id", "agent", "time")}
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    assert hashlib.sha256(text.encode()).hexdigest()[:32] == case["digest"] == call["digest"]
    signatures = invocation["headers"]["reach-signature"].split(",")
    assert compute_hmac(case["connector_key"], invocation["topic"], invocation["value"]) in signatures
    pad = compute_hmac(case["connector_key"], "seal", call["reach_id"], call["digest"], call["key_id"])
    opened = f"{int(pad, 16) ^ int(case['sealed_key'], 16):064x}"
    assert opened == case["result_key"] == compute_hmac(case["agent_key"], "result", fields["id"], case["digest"])
    assert compute_hmac(opened, result["topic"], result["value"]) == result["headers"]["reach-signature"]
    for name in ("intent", "invocation", "result"):
        jsonschema_rs.validate(load_schema(name), json.loads(case[name]["value"]))


def test_manifest_schema_accepts_the_example_and_rejects_an_unknown_key():
    manifest = yaml.safe_load((ROOT / "connectors/examples/reach_shop/shop.yaml").read_bytes())
    jsonschema_rs.validate(load_schema("manifest"), manifest)
    manifest["tools"][0]["endpont"] = "/stock"
    assert not jsonschema_rs.is_valid(load_schema("manifest"), manifest)


def test_asyncapi_names_each_topic_and_none_of_its_references_dangles():
    document = load_schema("asyncapi")
    addresses = {channel["address"] for channel in document["channels"].values()}
    assert {"reach.intents", "reach.invocations.SERVICE", "reach.results.AGENT", "reach.dead-letters"} <= addresses
    references = []
    json.loads(json.dumps(document), object_hook=lambda node: references.append(node.get("$ref")) or node)
    assert any(references)
    for reference in filter(None, references):
        node = document
        for part in reference.split("/")[1:]:
            node = node[part]


def test_asyncapi_lists_the_headers_of_real_records():
    messages = load_schema("asyncapi")["components"]["messages"]
    assert not any("correlationId" in message for message in messages.values())
    records = []
    json.loads(json.dumps(load_schema("vectors")), object_hook=lambda node: records.append(node) or node)
    records = [record for record in records if {"topic", "headers"} <= record.keys()]
    assert len(records) > 1
    for record in records:
        prefix = ".".join(record["topic"].removeprefix("staging.").split(".")[:2])
        [headers] = [message["headers"] for name, message in messages.items() if name.startswith(prefix)]
        assert set(headers["required"]) <= record["headers"].keys() <= headers["properties"].keys()
