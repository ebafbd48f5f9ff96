import json

import jsonschema_rs
import pytest

from reach.protocol.result import Result
from reach.services.hub.mcp.content import build_tool_result
from reach.services.hub.mcp.output_schemas import build_output_schema

FILE_ID = "file_" + "0" * 32


def build_result(payload):
    return Result(status="ok", payload=payload, id="1", reach_id="r", agent="a", final=True, digest="d")


@pytest.mark.parametrize(
    ("file", "block_type"),
    [
        ({"content_type": "image/PNG; name=a", "base64": "aGk="}, "image"),
        ({"type": "image", "mimeType": "image/png", "data": "aGk="}, "image"),
        ({"content_type": "audio/wav", "base64": "aGk="}, "audio"),
        ({"content_type": "image/tiff", "base64": "aGk="}, "resource"),
        ({"content_type": "text/csv", "base64": "/w=="}, "resource"),
        ({"content_type": "image/png", "file_id": FILE_ID}, "resource_link"),
    ],
)
def test_a_file_becomes_a_block_and_its_base64_leaves_the_text(file, block_type):
    result = build_tool_result(build_result({"files": [file]}))
    text, block = result.content
    assert block.type == block_type and "=" not in text.text.replace("name=a", "")
    assert result.structured_content["payload"] == {"files": [file]}


@pytest.mark.parametrize(
    "payload",
    [{"content_type": "image/png", "base64": "not base64"}, {"base64": "aGk="}, {"file_id": "7"}, {"file_id": None}],
)
def test_a_value_that_only_resembles_a_file_is_unchanged(payload):
    [text] = build_tool_result(build_result(payload)).content
    assert json.loads(text.text)["payload"] == payload


@pytest.mark.parametrize("payload", [{"total": "many"}, [1], None])
def test_a_payload_that_breaks_its_declaration_matches_the_output_schema(payload):
    returns = {
        "type": "object",
        "required": ["id"],
        "properties": {"total": {"type": "integer"}, "id": {"$ref": "#/x"}},
    }
    assert jsonschema_rs.is_valid(
        build_output_schema(returns), build_tool_result(build_result(payload)).structured_content
    )
