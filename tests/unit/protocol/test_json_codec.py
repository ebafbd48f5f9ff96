import json
from decimal import Decimal

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ValidationError, field_serializer

from reach.protocol import json_codec, structs
from reach.protocol.call import Target
from reach.protocol.intent import compute_digest
from reach.protocol.json_codec import ExactDecimal
from reach.protocol.result import Outcome
from reach.protocol.tool import compile_schema
from reach_agent import Plan

NUMBER_TEXTS = st.from_regex(r"-?(0|[1-9][0-9]{0,24})(\.[0-9]{1,24})?([eE][-+]?[0-9]{1,3})?", fullmatch=True)


def parse_reference(content):
    return json.loads(content, parse_float=Decimal)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(NUMBER_TEXTS, st.sampled_from(["%s", "[%s]", '{"a": %s\n}', "[%s, 1]", "%s" + " " * 400]))
@example("1.000000000000000001", "%s")
@example("9007199254740993e0", "%s")
@example("4.9e-324", "%s")
@example("1e-400", "[%s]")
@example("1E400", "[%s]")
def test_a_number_keeps_its_value_through_every_function(number_text, template):
    content = template % number_text
    expected = parse_reference(content)
    value = json_codec.decode(content)
    assert parse_reference(json_codec.encode(value)) == expected
    assert parse_reference(json_codec.encode(json_codec.to_json_value(value))) == expected
    assert parse_reference(json_codec.build_formatter(sort_keys=True)(value)) == expected
    outcome = json_codec.decode_model(Outcome, f'{{"status": "ok", "payload": {content}}}')
    assert parse_reference(structs.encode(outcome))["payload"] == expected
    target = Target("t", "1", "s", "1", "read", {"value": value}, True)
    assert parse_reference(structs.encode(Target.from_json(structs.encode(target))))["params"]["value"] == expected


@pytest.mark.parametrize(
    ("text", "expected_type"),
    [
        ("24.9", float),
        ("24.90000000000000000000", float),
        ("0.30000000000000004", float),
        ("1e22", float),
        ("89860012345678901234", int),
        ("12345678901234567.89", ExactDecimal),
    ],
)
def test_only_a_number_that_a_float_would_round_is_a_decimal(text, expected_type):
    assert type(json_codec.decode(text)) is type(json_codec.parse_number(text)) is expected_type


@pytest.mark.parametrize("text", ["1e4300", "1e-4301", "1e99999999999999999999999", "0." + "1" * 4300])
def test_a_number_past_the_digit_limit_is_refused(text):
    with pytest.raises(ValueError, match="limit of 4300 digits"):
        json_codec.decode(text)
    with pytest.raises(ValidationError, match="limit of 4300 digits"):
        json_codec.decode_model(Outcome, f'{{"status": "ok", "payload": {text}}}')


@pytest.mark.parametrize("text", ["nan", "inf", "-Infinity"])
def test_a_non_finite_number_is_refused(text):
    with pytest.raises(ValueError, match="not a finite number"):
        json_codec.parse_number(text)


@pytest.mark.parametrize("padding", ["", " " * 400])
@pytest.mark.parametrize("text", ["NaN", r'"\ud83d"', '"\ud83d"', "[1,]", "\ufeff1", "[" * 202 + "]" * 202])
def test_invalid_json_is_rejected_at_any_length(text, padding):
    with pytest.raises(ValueError, match=r"line 1|surrogates not allowed"):
        json_codec.decode(text + padding)


def test_a_plain_decimal_is_a_string_with_its_trailing_zeros():
    assert json_codec.encode([Decimal("24.90")]) == b'["24.90"]'


def test_a_serializer_that_reads_its_context_finds_it_empty():
    class Invoice(BaseModel):
        note: str

        @field_serializer("note")
        def serialize_note(self, note, info):
            return (info.context or {}).get("note", note)

    value = {"invoice": Invoice(note="n"), "total": ExactDecimal("1.000000000000000001")}
    assert json_codec.encode(value) == b'{"invoice":{"note":"n"},"total":1.000000000000000001}'


@pytest.mark.parametrize(
    ("schema", "value", "is_valid"),
    [
        ('{"type": "number"}', "1.000000000000000001", True),
        ('{"not": {"type": "number"}}', "1.000000000000000001", False),
        ('{"maximum": 500}', "500.000000000000000001", False),
        ('{"minimum": 1.000000000000000001}', "1.0", False),
        ('{"multipleOf": 0.01}', "12345678901234567.89", True),
        ('{"multipleOf": 0.01}', "12345678901234567.891", False),
        ('{"enum": [89860012345678901234]}', "89860012345678901235", False),
    ],
)
def test_schema_validation_is_exact(schema, value, is_valid):
    validator = compile_schema({"items": json_codec.decode(schema)})
    data = [json_codec.decode(value)]
    assert validator.is_valid(data) is is_valid
    assert len(list(validator.iter_errors(data))) == (0 if is_valid else 1)


def test_the_digests_of_stored_intents_have_not_changed():
    plan = Plan()
    first = plan.step("a", "tool", {"amount": Decimal("24.90"), "id": 89860012345678901234, "ratio": 0.1 + 0.2})
    plan.step("b", "tool", {"名": 1e22}, when=(first.rate > 1e-7) & (first.ids == [1, "é"]))
    assert (
        compute_digest(plan.to_intent_fields())
        == compute_digest(json_codec.decode(json_codec.encode(plan.to_intent_fields())))
        == "0fa8a6dbcd37dbfbe4777f7fb224171e"
    )
