import json
from decimal import Decimal
from fractions import Fraction

import cel
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reach.protocol import json_codec
from reach.protocol.expressions import ExpressionError, evaluate, evaluate_condition, render

DATA = json_codec.decode("""{
    "id": 89860012345678901234, "odd": 9007199254740993, "amount": 500.000000000000000001, "price": 19.99,
    "rows": [{"amount": 12345678901234567.89}, {"amount": 1}], "text": "a - b"
}""")
DECIMAL_TEXTS = st.from_regex(r"-?(0|[1-9][0-9]{0,24})\.[0-9]{1,24}", fullmatch=True)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("id", "89860012345678901234"),
        ("{'ids': [id, id + 1, -id]}", '{"ids":[89860012345678901234,89860012345678901235,-89860012345678901234]}'),
        ("amount > 500 && amount != 500.0 && !(amount in [500])", "true"),
        ("id == 89860012345678901234 && id != 89860012345678901235", "true"),
        ("odd == 9007199254740992.0", "false"),
        ("1.000000000000000001", "1.000000000000000001"),
        ("rows.filter(row, row.amount > 1).map(row, row.amount)", "[12345678901234567.89]"),
        ("0.1 + 0.2", "0.3"),
        ("int(price * 100.0)", "1999"),
        ("price * 3", "59.97"),
        ("9223372036854775807 + 1", "9223372036854775808"),
        ("10.0 / 3.0 * 3.0 == 10 && 10.0 / 3.0 > 3.3", "true"),
        ("[round(10.0 / 3.0, 2), round(-2.5), round(1.005, 2)]", "[3.33,-3,1.01]"),
        ("[string(id), concat('#', amount)]", '["89860012345678901234","#500.000000000000000001"]'),
        (
            "[int('89860012345678901234'), double('0.1000000000000000001')]",
            "[89860012345678901234,0.1000000000000000001]",
        ),
        ("double(odd) == odd", "true"),
        ("type(id) == int && type(amount) == double", "true"),
        ("text + ' - 1.000000000000000001' // 1 + 1", '"a - b - 1.000000000000000001"'),
        ("timestamp('2027-01-01T00:00:00Z') + duration('1h') > timestamp('2027-01-01T00:30:00Z')", "true"),
    ],
)
def test_an_expression_is_exact(source, expected):
    assert json_codec.encode(evaluate(source, DATA)).decode() == expected


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("10.0 / 3.0", r"no exact decimal result; use round\(number, digits\)$"),
        ("concat(price / 3.0)", "no exact decimal result"),
        ("price / 0.0", "evaluated: division by zero$"),
        ("1e4000 * 1e4000", "limit of 4300 digits"),
        ("1e5000", "limit of 4300 digits"),
        ("id > text", "overload|Unsupported"),
        ("id + b'a'", "overload|Unsupported"),
    ],
)
def test_an_operation_that_cannot_be_exact_is_refused_with_the_reason(source, reason):
    with pytest.raises(ExpressionError, match=reason):
        evaluate(source, DATA)


def test_a_long_int_is_compared_exactly_with_a_float_in_the_data():
    assert not evaluate_condition("a == b", {"a": 9007199254740993, "b": 9007199254740992.0})


@pytest.mark.parametrize(
    ("source", "length"), [("l.all(x, x * 1.5 >= 0)", 200_000), ("l.all(x, 1e4000 / 7.0 > x || true)", 2000)]
)
def test_exact_arithmetic_counts_against_the_step_limit(source, length):
    assert evaluate_condition(source, {"l": list(range(10))})
    with pytest.raises(ExpressionError, match="limit of 1000000 steps"):
        evaluate_condition(source, {"l": list(range(length))})


def test_a_missing_key_is_still_named():
    with pytest.raises(ExpressionError) as raised:
        evaluate("rows[0].fee + 1", DATA)
    assert raised.value.missing_key == "fee"


def test_a_template_and_a_custom_function_keep_the_digits():
    assert render({"id": "${id}", "note": "#${id}"}, DATA) == {"id": DATA["id"], "note": "#89860012345678901234"}
    assert evaluate("square(10000000000) > 1 ? square(id) : 0", DATA, {"square": lambda n: n * n}) == DATA["id"] ** 2


@settings(max_examples=60)
@given(DECIMAL_TEXTS, DECIMAL_TEXTS)
def test_arithmetic_agrees_with_fractions(a_text, b_text):
    a, b, variables = Fraction(a_text), Fraction(b_text), {"a": json_codec.decode(a_text)}
    content = json_codec.encode(evaluate(f"a * {b_text} - a + {b_text}", variables))
    assert json.loads(content, parse_float=Decimal) == a * b - a + b
    assert evaluate_condition(f"a < {b_text}", variables) is (a < b)


def combine_expressions(operands):
    operators = st.sampled_from(["+", "-", "*", "/", "%", "<", "<=", ">", ">=", "==", "!=", "in", "&&", "||"])
    templates = ["({})", "[{}]", "-({})", "!({})", "size([{}])", "{{'k': {}}}.k", "[1, 2].map(x, {})", "string({})"]
    return (
        st.tuples(operands, operators, operands).map(" ".join)
        | st.builds(str.format, st.sampled_from(templates), operands)
        | st.builds("{} ? {} : ({})".format, st.sampled_from(["n > 2", "!true"]), operands.map("({})".format), operands)
    )


@settings(max_examples=200)
@given(
    st.recursive(st.sampled_from(["1", "2", "-7", "n", "0x10", "true", "null", "'a+'", "b'a'"]), combine_expressions)
)
def test_rewritten_operators_agree_with_the_library_where_it_is_exact(source):
    try:
        expected = json_codec.encode(cel.evaluate(source, {"n": 3}))
    except Exception:
        expected = None
    try:
        actual = json_codec.encode(evaluate(source, {"n": 3, "long_number": 10**30}))
    except ExpressionError:
        actual = None
    assert actual == expected
