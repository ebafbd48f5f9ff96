import pytest

from reach.protocol.expressions import ExpressionError, evaluate, render


def test_a_filled_in_value_is_never_evaluated():
    assert render({"a": "${x}", "b": "$${x} is ${n}"}, {"x": "${n}", "n": 1}) == {"a": "${n}", "b": "${x} is 1"}


def test_a_costly_expression_is_refused_before_it_runs():
    with pytest.raises(ExpressionError, match="limit of 1000000 steps"):
        evaluate("l.map(a, l.map(b, l.map(c, a)))", {"l": list(range(1000))})
