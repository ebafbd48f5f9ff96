"""A service's contract: what the platform stores about its tools. Backend details stay in the connector."""

from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from functools import partial
from typing import Annotated, Any, Literal, Self

import jsonschema_rs
from pydantic import AfterValidator, Field, model_validator
from semantic_version import Version

from reach.protocol import json_codec, limits
from reach.protocol.expressions import Expression
from reach.protocol.intent import Mode, Steps, StrictModel
from reach.protocol.result import Danger, ToolCard
from reach.protocol.units import Group, Name, Rate, Seconds, ToolId

MASK = "***"
DANGER_NOTICES = {"deletes": "Caution: it deletes data.", "credentials": "Caution: it returns credentials."}


def normalize_version(text: str) -> str:
    """Return `text` as a three-part semantic version. Raises ValueError if it is not a version."""
    core = text.removeprefix("v")
    if core.replace(".", "").isdigit():
        core += ".0" * (2 - core.count("."))
    try:
        return str(Version(core))
    except ValueError:
        raise ValueError(f"{text!r} is not a version; write it like 1.2.0") from None


class SchemaValidator:
    """It fetches nothing, matches patterns in bounded time, and never quotes the value that it refuses.

    jsonschema-rs compares a `Decimal` exactly, but does not take its subclass ExactDecimal for a number.
    """

    def __init__(self, schema: dict[str, Any], *, validate_formats: bool) -> None:
        self._schema, self._validate_formats = schema, validate_formats
        self._validator = jsonschema_rs.validator_for(
            json_codec.replace_decimals(schema, Decimal),
            offline=True,
            mask="the value",
            validate_formats=validate_formats,
            pattern_options=jsonschema_rs.FancyRegexOptions(backtrack_limit=100_000),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(SchemaValidator, validate_formats=self._validate_formats), (self._schema,)

    def is_valid(self, data: Any) -> bool:
        return self._validator.is_valid(json_codec.replace_decimals(data, Decimal))

    def iter_errors(self, data: Any) -> Iterator[Any]:
        return self._validator.iter_errors(json_codec.replace_decimals(data, Decimal))


def compile_schema(schema: dict[str, Any], *, validate_formats: bool = True) -> SchemaValidator:
    return SchemaValidator(schema, validate_formats=validate_formats)


def _validate_schema(schema: dict[str, Any]) -> dict[str, Any]:
    try:
        compile_schema(schema)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise ValueError(f"not a valid JSON Schema: {str(error).splitlines()[0]}") from None
    return schema


SemVer = Annotated[str, Field(max_length=64, pattern=r"^[\w.-]+$"), AfterValidator(normalize_version)]
JsonSchema = Annotated[dict[str, Any], AfterValidator(_validate_schema)]
Effect = Literal["read", "write"]


class Constraint(StrictModel):
    rule: Expression = Field(description="CEL over `params`. It is skipped when it names a parameter that is absent.")
    message: str | None = None


class Purpose(StrictModel):
    fields: list[str] | None = None
    cache_ttl_s: float | None = Field(default=None, ge=0)
    tool: ToolId | None = Field(default=None, description="Another tool, of any service, that serves this purpose.")


class Compensation(StrictModel):
    tool: ToolId
    params: dict[str, Expression] = Field(default={}, description="CEL over the step's `params` and `result`.")


class Recheck(StrictModel):
    recheck: list[str] = Field(min_length=1)


class Probe(StrictModel):
    params: dict[str, Any] = {}
    every_s: Seconds = 60.0


class NamedPlan(StrictModel):
    steps: Steps
    mode: Mode | None = None
    output: dict[str, Any] | None = Field(default=None, description="The payload, with ${CEL}; else every step's.")


class ToolSpec(StrictModel):
    tool_id: ToolId
    version: SemVer
    name: str
    description: str
    group: Group
    effect: Effect
    dangers: list[Danger] = []
    examples: list[str] = []
    exclude_keywords: list[str] = []
    method: str | None = Field(default=None, description="Of an HTTP tool. Only routing reads it.")
    path: str | None = Field(default=None, description="The words of an HTTP tool's path. Only routing reads it.")
    parameters: JsonSchema = {"type": "object", "additionalProperties": False}
    returns: JsonSchema | None = Field(default=None, description="Of the payload, after trimming.")
    constraints: list[Constraint] = []
    purposes: dict[str, Purpose] = {}
    sensitive: list[str] = Field(default=[], description="Names of parameters and fields to mask, at any depth.")
    timeout_s: Seconds | None = None
    retries: int | None = Field(default=None, ge=0, le=10)
    cache_ttl_s: float = Field(default=0, ge=0)
    max_bytes: int | None = Field(default=None, ge=200)
    idempotent: bool = False
    job: bool = False
    strict: bool = Field(default=False, description="In a plan, nothing runs beside it.")
    fallback: str | None = None
    reconcile: bool = Field(default=False, description="The connector can find out whether a write happened.")
    max_processing_s: Seconds | None = Field(
        default=None, description="With `reconcile`: the longest delay until its lookup shows a committed write."
    )
    snapshot: Literal["as_of"] | Recheck | None = None
    compensate: Compensation | None = None
    probe: Probe | None = None
    plan: NamedPlan | None = None
    on_behalf_of: Literal["user"] | None = Field(
        default=None, description="The backend is called with the verified user's own token."
    )

    @model_validator(mode="after")
    def _check_keys_match_effect(self) -> Self:
        misplaced_by_effect: dict[str, dict[str, object]] = {
            "read": {"compensate": self.compensate, "reconcile": self.reconcile},
            "write": {
                "probe": self.probe,
                "snapshot": self.snapshot,
                "max_bytes": self.max_bytes,
                "cache_ttl_s": self.cache_ttl_s or any(purpose.cache_ttl_s for purpose in self.purposes.values()),
            },
        }
        for key, value in misplaced_by_effect[self.effect].items():
            if value:
                raise ValueError(f"{self.tool_id} is a {self.effect}, which cannot have {key}; check its effect")
        if self.max_processing_s and not self.reconcile:
            raise ValueError(f"{self.tool_id} has max_processing_s but no reconcile hook")
        if self.probe and self.on_behalf_of:
            raise ValueError(f"{self.tool_id} is called with a user's token, and a probe has no user; remove the probe")
        return self

    @property
    def repeatable(self) -> bool:
        return self.effect == "read" or self.idempotent

    @property
    def parent_group(self) -> str:
        """The part of `group` before a slash, or all of it."""
        return self.group.partition("/")[0]

    def build_card(self, score: float | None = None) -> ToolCard:
        fields = (self.returns or {}).get("properties", {})
        return ToolCard(
            tool=self.tool_id,
            version=self.version,
            name=self.name,
            description=" ".join([self.description, *map(DANGER_NOTICES.__getitem__, self.dangers)]),
            effect=self.effect,
            dangers=self.dangers or None,
            parameters=self.parameters,
            returns={
                name: field.get("description", "") if isinstance(field, dict) else "" for name, field in fields.items()
            }
            or None,
            purposes=list(self.purposes) or None,
            job=self.job,
            score=score,
        )


class ServiceSpec(StrictModel):
    service_name: Name
    version: SemVer
    tools: list[ToolSpec] = Field(min_length=1, max_length=limits.TOOLS_PER_SERVICE)
    concurrency_limit: int | None = Field(default=None, ge=1, le=10_000)
    job_slots: int | None = Field(default=None, ge=1, description="How much of the limit jobs may take; else half.")
    rate_limit: Rate | None = None
    base_url: str | None = Field(default=None, description="The manifest's own, without any credentials.")
    endpoint: str | None = Field(default=None, description="Given at registration, in place of base_url.")

    @model_validator(mode="after")
    def _check_unique_tool_ids(self) -> Self:
        tool_id, count = Counter(tool.tool_id for tool in self.tools).most_common(1)[0]
        if count > 1:
            raise ValueError(f"the tool_id {tool_id} appears {count} times; give each tool its own")
        return self
