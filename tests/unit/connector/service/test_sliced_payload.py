"""A reply that is processed in slices gives the same payload as one that is decoded whole."""

import json
from types import SimpleNamespace

import pytest

from reach.protocol import json_codec
from reach.protocol.result import Outcome
from reach_connector import Connector
from reach_connector.context import CallContext
from reach_connector.runtime.payload_store import PayloadStore
from reach_connector.service import reply, sliced_payload
from reach_connector.service.sliced_payload import SlicedPayload, decode_items, split_document

SECRET = "s3cret-t0ken-value"
EXACT = json_codec.parse_number("12345678901234567890.123")
ROWS = [{"id": index, "name": f"行 {index}", "amount": EXACT, "tags": [SECRET]} for index in range(1000)]
ROW_SCHEMA = {"type": "object", "properties": {"id": {"type": "integer"}, "amount": {}, "tags": {}}}
ROWS_SCHEMA = {"type": "array", "items": ROW_SCHEMA}


@pytest.fixture(autouse=True)
def lower_thresholds(monkeypatch):
    monkeypatch.setattr(reply, "MIN_DOCUMENT_BYTES", 1000)
    monkeypatch.setattr(sliced_payload, "SLICE_BYTES", 4000)


async def call_tool(value, returns, *, effect="read", accepts_slices=True):
    """Return the final outcome of a tool that returns `value`, and whether its payload was sliced."""
    connector = Connector("rows")

    @connector.tool("rows.list", effect=effect, returns=returns, description="List rows.")
    async def list_rows():
        return value

    async with connector.service() as service:
        connector.mask(SECRET)
        outcome = await service.call("rows.list", {}, CallContext("id", accepts_sliced_payload=accepts_slices))
    invocation = SimpleNamespace(target=SimpleNamespace(effect=effect), claim=False)
    return await PayloadStore(None).finalize_payload(outcome, invocation), isinstance(outcome.payload, SlicedPayload)


def build_object_schema(**properties):
    return {"type": "object", "properties": properties}


@pytest.mark.parametrize(
    ("value", "returns", "expects_slices"),
    [
        (ROWS, None, True),
        (ROWS, ROWS_SCHEMA, True),
        (ROWS, [{"name": "id", "type": "integer"}], True),
        ({"a": [1], "page": {"rows": ROWS, "z": "]"}, "b": SECRET}, None, True),
        ({"rows": ROWS, "total": 3}, build_object_schema(rows=ROWS_SCHEMA), True),
        ({"rows": ROWS, "total": 3}, build_object_schema(total={"type": "integer"}), True),
        ({"rows": ROWS}, build_object_schema(renamed=ROWS_SCHEMA | {"from": "rows"}), True),
        ({"rows": ROWS}, build_object_schema(rows=ROWS_SCHEMA, copy=ROWS_SCHEMA | {"from": "rows"}), False),
        ({"rows": ROWS}, build_object_schema(last={"from": "rows.999.id"}), False),
        (ROWS, ROWS_SCHEMA | {"minItems": 1000}, False),
        (list(range(1000)), None, False),
    ],
)
async def test_slices_give_the_same_payload(value, returns, expects_slices):
    expected, _ = await call_tool(value, returns, accepts_slices=False)
    outcome, is_sliced = await call_tool(value, returns)
    assert (outcome, is_sliced) == (expected, expects_slices)
    assert outcome.status == "ok" and outcome.payload and SECRET.encode() not in json_codec.encode(outcome.payload)


async def test_drift_in_the_last_slice_fails_a_read_and_warns_of_a_write():
    rows = [*ROWS, {"id": "text"}]
    read, _ = await call_tool(rows, ROWS_SCHEMA)
    assert (read.status, read.error.code) == ("failed", "schema_drift")
    write, _ = await call_tool(rows, ROWS_SCHEMA, effect="write")
    assert (write.status, len(write.payload)) == ("ok", 1001)
    assert "schema drift" in write.warnings[0]


async def test_an_item_that_nests_too_deep_fails_a_read():
    outcome, _ = await call_tool([*ROWS, json.loads("[" * 170 + "]" * 170)], None)
    assert outcome.status == "failed" and "nests deeper" in outcome.error.message


def test_a_split_list_has_its_length_and_readable_items():
    content = json_codec.encode({"data": ROWS, "next": "b"}, indent=2)
    data = split_document(content)
    assert (len(data["data"]), data["next"], reply.get_at_path(data, "data.999.id")) == (1000, "b", 999)
    assert decode_items(data) == json_codec.decode(content)


def test_an_undecodable_item_is_an_error():
    data = split_document(b'[{"a": 1}, {"a": 1e99999}]')
    payload = SlicedPayload.create(data, lambda document: Outcome(status="ok", payload=decode_items(document)))
    with pytest.raises(ValueError, match="digits"):
        list(payload)
