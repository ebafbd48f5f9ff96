import pytest

from reach.protocol import limits
from reach.protocol.expression_cost import estimate_steps
from reach.protocol.expressions import ExpressionError, evaluate, render

ORDERS = [{"id": n, "note": "x" * 200, "lines": [{"sku": "a", "qty": 1}] * 5} for n in range(500)]
DATA = {"orders": ORDERS, "long": list(range(20_000)), "text": "x" * 100_000, "steps": {"a-b": {"ids": [1, 2]}}}


@pytest.mark.parametrize(
    "source",
    [
        "orders.filter(o, o.id > 490).map(o, {'id': o.id, 'skus': o.lines.map(l, l.sku)})",
        "orders.all(o, o.lines.exists(l, l.qty > 0))",
        "long.exists(n, n == 5)",
        "steps['a-b'].ids.map(a, orders[0].lines.map(b, a))",
        "size('long.map(a, a)') + size(long)",
    ],
)
def test_unreferenced_data_does_not_count_toward_the_step_limit(source):
    assert evaluate(source, DATA)


@pytest.mark.parametrize(
    "source",
    [
        "long.map(n, n)",
        "long.filter(n, true)",
        "long.map // a comment\n(n, n)",
        "[r'\\', long][1].map(n, n) + ['']",
        "dyn(long).map(n, n)",
        "{'a': long}.a.map(n, n)",
        "long.all(n, n in long)",
        "orders.map(o, text)",
        "[text]" + ".map(a, a + a + a + a + a + a)" * 8,
    ],
)
def test_expensive_expressions_exceed_the_step_limit(source):
    assert estimate_steps(source, DATA) > limits.EXPRESSION_STEPS


def test_the_expressions_of_one_template_share_their_limits():
    once = "${long.exists(n, true)}"
    assert render([once] * 2, DATA) == [True, True]
    with pytest.raises(ExpressionError, match=f"{limits.EXPRESSION_STEPS} steps"):
        render([once] * 51, DATA)
    with pytest.raises(ExpressionError, match=f"{limits.PAYLOAD_BYTES} bytes"):
        render(["${text}"] * 100, {"text": "x" * 2**20})
