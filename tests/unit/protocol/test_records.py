"""Records and ledger entries as JSON. The text file holds some that release 0.1.0 wrote."""

import json
from pathlib import Path

import pytest

from reach.domain.ledger.entry import Entry
from reach.operations.schema_export import build_pydantic_model
from reach.protocol.call import Command, Invocation
from reach.protocol.errors import Malformed
from reach.protocol.structs import encode

STRUCTS = {struct.__name__: struct for struct in (Invocation, Command, Entry)}
RELEASED_RECORDS = [
    line.split(" ", 1) for line in Path(__file__).with_name("records-0.1.0.txt").read_text("utf-8").splitlines()
]


@pytest.mark.parametrize(("name", "text"), RELEASED_RECORDS, ids=[name for name, _ in RELEASED_RECORDS])
def test_a_released_record_round_trips(name, text):
    struct = STRUCTS[name]
    written = encode(struct.from_json(text))
    if struct is Entry:  # It leaves its defaults out.
        written = encode(build_pydantic_model(Entry).model_validate_json(written))
    released = json.loads(text)
    assert {name: value for name, value in json.loads(written).items() if name in released} == released


@pytest.mark.parametrize(
    "text", [b"", b"null", b'{"call": 7}', b'{"call": {"id": "\xff"}}', b'{"later": ' + b"[" * 100_000]
)
def test_an_invalid_record_is_malformed(text):
    with pytest.raises(Malformed):
        Invocation.from_json(text)


def test_an_invalid_nested_model_is_malformed():
    refused = next(text for _, text in RELEASED_RECORDS if '"refuse"' in text)
    with pytest.raises(Malformed, match="outcome"):
        Command.from_json(refused.replace('"invalid"', '"no such status"'))
