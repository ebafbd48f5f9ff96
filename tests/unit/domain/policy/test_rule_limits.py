import pytest

from reach.domain.policy.rule import parse_rule
from reach.protocol import limits
from reach.protocol.errors import InvalidInput, TooLarge


def test_a_rule_and_a_duration_have_limits():
    with pytest.raises(TooLarge, match=str(limits.RULE_CHARS)):
        parse_rule("role:a;tool:" + "b" * limits.RULE_CHARS)
    for part in ("rate:1/999999d", "approval_timeout:999999d"):
        with pytest.raises(InvalidInput, match="1000 years"):
            parse_rule(f"role:a;tool:b;{part}")
