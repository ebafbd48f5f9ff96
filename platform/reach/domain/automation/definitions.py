"""What schedules and triggers have in common: the call that they make."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from reach.domain.policy.item import PolicyItem
from reach.manifest.values import convert_yaml_numbers
from reach.protocol import expressions, json_codec, limits
from reach.protocol.errors import InvalidInput, TooLarge, describe_validation_error
from reach.protocol.intent import CallId, Intent, Mode, Steps, StrictModel
from reach.protocol.units import Name, Seconds, ToolId

STEP_VARIABLES = ("steps", "params", "user", "identity")
# Leaves room for the time, which is added when the intent is published.
MAX_CONTENT_BYTES = limits.INTENT_BYTES - 1024


class Pause(StrictModel):
    """An operator's pause. It is a catalog item of its own, so that applying a file does not lift it."""

    by: str


def _check_templates(template: Any, variable_names: Collection[str]) -> None:
    for source in expressions.iter_embedded_expressions(template):
        expressions.check_variable_names(source, variable_names)


class Automation(PolicyItem):
    kind: ClassVar[str]  # The prefix of its catalog key and of its call ids.
    variable_name: ClassVar[str]

    agent: Name = Field(description="The agent that the call is made as. Its rules apply.")
    tool: ToolId | None = None
    steps: Steps | None = Field(default=None, description="A plan, instead of `tool`. Its steps can read `params`.")
    mode: Mode | None = None
    params: dict[str, Any] = Field(default={}, description="A string may hold ${CEL}.")
    version: CallId | None = None
    purpose: CallId | None = None
    ttl_s: Seconds = Field(default=limits.DEFAULT_TTL_S, le=limits.MAX_TTL_S, description="Time allowed to start.")

    @field_validator("params", "steps", mode="before")
    @classmethod
    def _keep_numbers_exact(cls, value: Any) -> Any:
        return convert_yaml_numbers(value)

    @model_validator(mode="after")
    def _check_call(self) -> Self:
        if self.tool and self.steps:
            raise ValueError("give `tool` or `steps`, not both")
        if limits.exceeds_depth(self.params, limits.NESTING):
            raise ValueError(f"params nest deeper than the limit of {limits.NESTING} levels")
        _check_templates(self.params, [self.variable_name])
        for step in self.steps or ():
            _check_templates(step.params, STEP_VARIABLES)
        return self

    @property
    def cause(self) -> str:
        return f"{self.kind}:{self.name}"

    @property
    def tool_ids(self) -> list[str]:
        return [self.tool] if self.tool else [step.tool for step in self.steps or ()]

    def encode_intent(self, call_id: str, params: Mapping[str, Any], *, is_read: bool) -> str:
        """Return the intent as JSON, without its `time`. Raise InvalidInput if `params` exceed a limit.

        A read is sent as a job, because only a ledger row makes a republished intent run once.
        """
        fields = {"id": call_id, "agent": self.agent, "session": call_id, "params": params, "ttl_s": self.ttl_s}
        fields |= {name: value for name in ("tool", "mode", "version", "purpose") if (value := getattr(self, name))}
        if self.steps:
            fields["steps"] = [json_codec.to_json_value(step, exclude_none=True) for step in self.steps]
        if is_read:
            fields["background"] = True
        try:
            Intent.model_validate({**fields, "time": 0})
        except ValidationError as error:
            raise InvalidInput(describe_validation_error(error)) from None
        return encode_content(fields)


def encode_content(value: Any) -> str:
    """Return `value` as JSON. Raise TooLarge over MAX_CONTENT_BYTES."""
    content = json_codec.encode(value)
    if len(content) > MAX_CONTENT_BYTES:
        raise TooLarge(f"The parameters are over the limit of {MAX_CONTENT_BYTES} bytes.")
    return content.decode()
