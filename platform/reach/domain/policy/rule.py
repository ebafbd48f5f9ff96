"""The rule model, and its parser."""

import hashlib
import re
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator

from reach.domain.policy.time_window import parse_window
from reach.protocol import limits
from reach.protocol.errors import InvalidInput, TooLarge, describe_validation_error
from reach.protocol.expressions import STRING_LITERAL, check_variable_names
from reach.protocol.intent import StrictModel
from reach.protocol.result import Danger
from reach.protocol.units import Name, Rate, Seconds
from reach.protocol.yaml_loader import DOCUMENT_LIMITS_MESSAGE, exceeds_document_limits


def split_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def reject_blank_fields(fields: Any) -> Any:
    for key, value in fields.items() if isinstance(fields, dict) else ():
        if value is None or value == "":
            raise ValueError(f"{key} is empty; give it a value or leave it out")
    return fields


def _convert_to_lowercase(value: Any) -> Any:
    return [_convert_to_lowercase(item) for item in value] if isinstance(value, list) else str(value).lower()


def _validate_window(text: str) -> str:
    parse_window(text)
    return text


def _validate_call_expression(source: str) -> str:
    return check_variable_names(source, ("params", "user", "identity", "agent", "purpose"))


CallExpression = Annotated[str, AfterValidator(_validate_call_expression)]
Pattern = Annotated[str, Field(pattern=r"^[^\s,;\x00-\x1f]+$")]
Patterns = Annotated[list[Pattern], BeforeValidator(split_commas), Field(min_length=1)]
Actions = Annotated[
    list[Literal["read", "write", "*"]],
    BeforeValidator(_convert_to_lowercase),
    BeforeValidator(split_commas),
    Field(min_length=1),
]
Dangers = Annotated[
    list[Danger | Literal["*"]],
    BeforeValidator(_convert_to_lowercase),
    BeforeValidator(split_commas),
    Field(min_length=1),
]


def matches_patterns(patterns: list[str] | None, *values: str) -> bool:
    """Return whether any of `values` matches any glob in `patterns`. None matches everything."""
    return patterns is None or any(fnmatchcase(value, pattern) for pattern in patterns for value in values)


class Rule(StrictModel):
    effect: Annotated[Literal["allow", "deny"], BeforeValidator(_convert_to_lowercase)] = "allow"
    role: Patterns | None = None
    agent: Patterns | None = None
    group: Patterns | None = Field(default=None, description="The verified user must be in one of these groups.")
    resource: Patterns | None = None
    tool: Patterns | None = None
    action: Actions | None = None
    danger: Dangers | None = None
    purpose: Patterns | None = None
    window: Annotated[str, AfterValidator(_validate_window)] | None = None
    approval: Annotated[Literal["none", "required"], BeforeValidator(_convert_to_lowercase)] | None = None
    approver: Name | None = Field(default=None, description="The role that may approve. It implies approval:required.")
    approval_timeout: Seconds | None = None
    rate: Rate | None = None
    when: CallExpression | None = None

    @model_validator(mode="before")
    @classmethod
    def _reject_blank_fields(cls, fields: Any) -> Any:
        # A blank `action:` must not silently match every action.
        return reject_blank_fields(fields)

    @model_validator(mode="after")
    def _check_field_combination(self) -> Self:
        if not (self.role or self.agent or self.group):
            raise ValueError("a rule needs role:, agent: or group: (write role:* for everyone)")
        if not (self.resource or self.tool):
            raise ValueError("a rule needs resource: or tool: (write resource:* for everything)")
        if self.effect == "deny" and (self.approval or self.approver or self.approval_timeout or self.rate):
            raise ValueError("a deny rule takes no approval or rate")
        if self.approval == "none" and (self.approver or self.approval_timeout):
            raise ValueError("approval:none takes no approver or approval_timeout")
        return self

    @cached_property
    def text(self) -> str:
        fields = self.model_dump(exclude_defaults=True)
        if self.approval_timeout:
            fields["approval_timeout"] = f"{self.approval_timeout:.3f}".rstrip("0").rstrip(".") + "s"
        return ";".join(f"{k}:{','.join(v) if isinstance(v, list) else v}" for k, v in fields.items())

    @cached_property
    def id(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()[:12]

    @property
    def is_conditional(self) -> bool:
        return bool(self.group or self.purpose or self.window or self.when)

    @property
    def requires_approval(self) -> bool:
        return self.approval == "required" or self.approver is not None or self.approval_timeout is not None

    @property
    def is_restriction(self) -> bool:
        """Whether calls that the rule fails to match get more access than those that it matches."""
        return self.effect == "deny" or self.requires_approval or self.rate is not None


def parse_rule(definition: Any) -> Rule:
    """Parse text such as `role:assistant;resource:stock;action:read`, or a mapping with the same keys.

    Raise InvalidInput or TooLarge.
    """
    if len(str(definition)) > limits.RULE_CHARS:
        raise TooLarge(f"A rule is limited to {limits.RULE_CHARS} characters; split it, or use patterns with *.")
    fields = definition
    if isinstance(definition, str):
        fields = {}
        for part in re.findall(rf"(?:{STRING_LITERAL}|[^;；])+", definition):
            if part.strip():
                key, value = [*re.split("[:：]", part, maxsplit=1), None][:2]
                if value is None or (key := str(key).strip().lower()) in fields:
                    raise InvalidInput(f"{definition!r}: write each part once, as key:value, with ; between parts.")
                fields[key] = value.strip()
    try:
        return Rule.model_validate(fields)
    except ValidationError as error:
        keys = f" (the keys are {', '.join(Rule.model_fields)})" if "extra_forbidden" in str(error) else ""
        raise InvalidInput(f"{definition!r}: {describe_validation_error(error)}{keys}") from None


def parse_rules(definitions: list[Any], source: str) -> list[Rule]:
    """Parse the rules of a policy file. Raise InvalidInput, naming `source`."""
    if exceeds_document_limits(definitions):
        raise InvalidInput(f"{source}: {DOCUMENT_LIMITS_MESSAGE}.")
    rules = []
    for number, definition in enumerate(definitions, 1):
        try:
            rules.append(parse_rule(definition))
        except InvalidInput as error:
            raise InvalidInput(f"{source}, rule {number}: {error.message}") from None
    return rules
