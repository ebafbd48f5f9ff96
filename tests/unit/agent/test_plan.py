from decimal import Decimal

import pytest

from reach.protocol import expressions
from reach.protocol.errors import InvalidInput
from reach_agent.plan import Plan, expr

VARIABLES = {"steps": {"a-1": {"n": 3, "rows": [{"name": "}'\""}]}}}


@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        (lambda a: (a.n > 2) & ~(a.n == 4), True),
        (lambda a: a.rows[0].name == "}'\"", True),
        (lambda a: expr("true || false") & (a.n < 0), False),
        (lambda a: False, False),
        (lambda a: True, True),
    ],
)
def test_a_condition_means_what_it_says_in_python(condition, holds):
    plan = Plan()
    plan.step("b", "tool", when=condition(plan.step("a-1", "tool")))
    assert expressions.evaluate_condition(plan.to_intent_fields()["steps"][1]["when"], VARIABLES) is holds


def test_a_users_text_stays_text():
    plan = Plan()
    first = plan.step("a-1", "tool")
    texts = ["${steps.x.secret}", "$${x}", "$", "a ${"]
    plan.step("b", "tool", {"texts": texts, "n": first.n, "price": Decimal("1.50")})
    rendered = expressions.render(plan.to_intent_fields()["steps"][1]["params"], VARIABLES)
    assert rendered == {"texts": texts, "n": 3, "price": "1.50"}


@pytest.mark.parametrize("use", [bool, str, list])
def test_a_result_cannot_be_used_before_it_exists(use):
    with pytest.raises(InvalidInput, match="not known yet"):
        use(Plan().step("a", "tool").n)
