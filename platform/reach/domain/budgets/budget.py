"""The budget model."""

import hashlib
from collections.abc import Sequence
from decimal import Decimal
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, WithJsonSchema, model_validator
from pydantic.json_schema import SkipJsonSchema

from reach.domain.budgets.amounts import format_amount, parse_amount
from reach.domain.budgets.periods import parse_period_length
from reach.domain.policy.item import PolicyItem, TimeZone
from reach.domain.policy.rule import CallExpression, Patterns, matches_patterns
from reach.protocol import json_codec
from reach.protocol.units import Name, Seconds
from reach.protocol.yaml_loader import YamlFloat


def _parse_limit(value: Any) -> Decimal:
    return parse_amount(value.text if isinstance(value, YamlFloat) else value)


def _serialize_limit(limit: Decimal) -> int | str:
    """A fraction is written as a string, which no reader rounds."""
    text = format_amount(limit)
    return int(text) if text.isdecimal() else text


def _validate_period(text: str) -> str:
    parse_period_length(text)
    return text


Limit = Annotated[
    Decimal,
    BeforeValidator(_parse_limit),
    PlainSerializer(_serialize_limit),
    WithJsonSchema({"type": ["number", "string"], "minimum": 0}),
]


class Budget(PolicyItem):
    tool: Patterns
    agent: Patterns | None = Field(default=None, description="The agents whose writes it counts; by default, all.")
    role: Patterns | None = None
    when: CallExpression | None = Field(default=None, description="CEL; it counts only the writes where this is true.")
    amount: CallExpression | None = Field(default=None, description="CEL; by default, each write counts as 1.")
    per: CallExpression | None = Field(default=None, description="CEL; each value has a limit of its own.")
    limit: Limit
    period: Annotated[str, AfterValidator(_validate_period)] = Field(description="Such as 1h, 1d, 1w or 1mo.")
    time_zone: TimeZone = "UTC"
    on_exceed: Literal["deny", "approval"] = "deny"
    approver: Name | None = Field(default=None, description="The role that may approve a write past the limit.")
    approval_timeout: Seconds | None = None
    # Set by an apply, never by a file: the name under which a renamed budget's use is recorded.
    counter_name: SkipJsonSchema[str | None] = None

    @model_validator(mode="after")
    def _check_field_combination(self) -> Self:
        if self.on_exceed == "deny" and (self.approver or self.approval_timeout):
            raise ValueError("approver and approval_timeout need on_exceed: approval")
        return self

    @cached_property
    def sum_definition(self) -> tuple[Any, ...]:
        """What a counter sums. An edit that keeps it, such as a new limit or another tool, keeps the recorded use."""
        expressions = ("".join(source.split()) if source else None for source in (self.amount, self.per))
        return *expressions, parse_period_length(self.period), self.time_zone

    @cached_property
    def counter_id(self) -> str:
        content = json_codec.encode([self.counter_name or self.name, *self.sum_definition])
        return hashlib.sha256(content).hexdigest()[:16]

    def replace_counter_name(self, counter_name: str) -> Self:
        # Not `model_copy`, which would keep the cached `counter_id`.
        return self.model_validate(self.model_dump(exclude_none=True) | {"counter_name": counter_name})

    def matches_agent(self, agent: str, roles: Sequence[str]) -> bool:
        return matches_patterns(self.agent, agent) and matches_patterns(self.role, *(roles or [""]))
