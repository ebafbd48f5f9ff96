"""The keys that every tool declares, in a manifest or in Python, and their conversion to a contract."""

from functools import cached_property
from typing import Annotated, Any

from pydantic import BeforeValidator, Discriminator, Field, Tag, field_validator

from reach.manifest.fields import FieldEntries, SchemaUse, build_object_schema, walk_fields
from reach.manifest.values import Lower, Text, Texts, convert_yaml_numbers, get_source_text, wrap_in_list
from reach.protocol.intent import Mode, Steps, StrictModel
from reach.protocol.result import Danger
from reach.protocol.tool import Compensation, Constraint, Effect, NamedPlan, Probe, Purpose, SemVer, ToolSpec
from reach.protocol.units import Group, Seconds, ToolId, parse_seconds

Fields = Annotated[
    Annotated[FieldEntries, Tag("(list)")]
    | Annotated[dict[str, Any], BeforeValidator(convert_yaml_numbers), Tag("(schema)")],
    Discriminator(lambda value: "(schema)" if isinstance(value, dict) else "(list)"),
]
Version = Annotated[SemVer, BeforeValidator(get_source_text)]
SCHEMA_KEYS = {"type", "properties", "$ref", "allOf", "anyOf", "oneOf", "items", "enum", "const"}
CONTRACT_KEYS = (
    *("examples", "exclude_keywords", "constraints", "purposes", "timeout_s", "retries", "cache_ttl_s", "max_bytes"),
    *("idempotent", "job", "strict", "fallback", "snapshot", "compensate", "probe", "dangers"),
)


class EntryError(ValueError):
    """An error at the key path `path` within one tool."""

    def __init__(self, message: str, *path: str | int) -> None:
        super().__init__(message)
        self.path = path


class ToolEntry(StrictModel):
    tool_id: ToolId
    version: Version | None = None
    name: Text | None = None
    description: Text = ""
    group: Group | None = None
    effect: Annotated[Effect, Lower] | None = None
    dangers: Annotated[list[Annotated[Danger, Lower]], BeforeValidator(wrap_in_list)] = []
    examples: Texts = []
    exclude_keywords: Texts = []
    parameters: Fields = []
    returns: Fields | None = None
    constraints: Annotated[list[Constraint], BeforeValidator(wrap_in_list)] = []
    purposes: dict[str, Purpose] = {}
    sensitive: Texts = []
    timeout_s: Seconds | None = None
    retries: int | None = None
    cache_ttl_s: Annotated[float, BeforeValidator(parse_seconds)] = 0
    max_bytes: int | None = None
    idempotent: bool = False
    job: bool = False
    strict: bool = False
    fallback: Text | None = None
    snapshot: Any = None
    compensate: Compensation | None = None
    probe: Annotated[Probe, BeforeValidator(convert_yaml_numbers)] | None = None

    @field_validator("constraints", mode="before")
    @classmethod
    def _expand_rule_shorthand(cls, rules: Any) -> Any:
        return [{"rule": rule} if isinstance(rule, str) else rule for rule in wrap_in_list(rules)]

    @field_validator("parameters", "returns")
    @classmethod
    def _check_schema_form(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields and not fields.keys() & SCHEMA_KEYS:
            raise ValueError("write a list, like `- {name: sku, type: string}`, or a JSON Schema with a `type`")
        return fields

    @property
    def implied_effect(self) -> Effect:
        return "write"

    @property
    def is_write(self) -> bool:
        return (self.effect or self.implied_effect) == "write"

    @cached_property
    def parameter_schema(self) -> dict[str, Any]:
        if isinstance(self.parameters, dict) and self.parameters:
            return self.parameters
        return build_object_schema(list(self.parameters or ()), "parameters")  # type: ignore[arg-type]

    @property
    def parameter_names(self) -> list[str]:
        properties = self.parameter_schema.get("properties")
        return list(properties) if isinstance(properties, dict) else []

    @property
    def defaults(self) -> dict[str, Any]:
        """The values sent for omitted parameters. A JSON Schema's `default` is only documentation, and is not sent."""
        members = self.parameters if isinstance(self.parameters, list) else []
        return {member.name: member.default for member in members if member.default is not None}

    def build_return_schema(self, use: SchemaUse = "returns") -> dict[str, Any] | None:
        return (build_object_schema(self.returns, use) if isinstance(self.returns, list) else self.returns) or None

    def check_consistency(self) -> None:
        """Raise EntryError if two keys contradict each other."""
        if self.parameter_schema.get("type", "object") != "object":
            raise EntryError("parameters are named, so their schema's type must be object", "parameters")
        for index, member in enumerate(self.parameters if isinstance(self.parameters, list) else []):
            if member.source:
                raise EntryError(
                    "`from` belongs in returns; a parameter's backend name is its `as`", "parameters", index
                )
        for index, member in enumerate(self.returns if isinstance(self.returns, list) else []):
            if member.wire_name or member.location:
                raise EntryError(
                    "`in` and `as` belong in parameters; a field's backend name is its `from`", "returns", index
                )
        returned_fields = (self.build_return_schema() or {}).get("properties")
        referenced_fields: dict[tuple[str, ...], Any] = {
            ("purposes", name): purpose.fields for name, purpose in self.purposes.items()
        }
        if isinstance(self.snapshot, dict) and isinstance(self.snapshot.get("recheck"), list):
            referenced_fields["snapshot",] = self.snapshot["recheck"]
        for path, names in referenced_fields.items():
            for name in names or ():
                if isinstance(returned_fields, dict) and str(name).split(".")[0] not in returned_fields:
                    raise EntryError(f"{name!r} is not in returns, which has {', '.join(returned_fields)}", *path)
        if self.probe:
            missing = set(self.parameter_schema.get("required", ())) - self.probe.params.keys()
            if missing:
                raise EntryError(f"the probe's params lack the required {', '.join(sorted(missing))}", "probe")

    def get_contract_extras(self) -> dict[str, Any]:
        return {}

    def build_contract(self, service_name: str, version: str) -> ToolSpec:
        members = [
            member for fields in (self.parameters, self.returns) if isinstance(fields, list) for member in fields
        ]
        sensitive_names = [member.name for member in walk_fields(members) if member.sensitive]
        return ToolSpec.model_validate(
            {
                **{key: getattr(self, key) for key in CONTRACT_KEYS},
                "tool_id": self.tool_id,
                "version": self.version or version,
                "name": self.name or self.tool_id,
                "description": self.description.strip(),
                "group": self.group or service_name,
                "effect": self.effect or self.implied_effect,
                "parameters": self.parameter_schema,
                "returns": self.build_return_schema(),
                "sensitive": list(dict.fromkeys([*self.sensitive, *sensitive_names])),
                **self.get_contract_extras(),
            }
        )

    @property
    def notes(self) -> list[str]:
        if self.effect is None and self.is_write:
            return [f"{self.tool_id} has no effect, so it counts as a write; set effect: read if it changes nothing."]
        return []


class PlanEntry(ToolEntry):
    """A named plan. The coordinator runs it, never the connector."""

    steps: Annotated[Steps, BeforeValidator(convert_yaml_numbers)]
    mode: Annotated[Mode, Lower] | None = None
    output: Annotated[dict[str, Any], BeforeValidator(convert_yaml_numbers)] | None = Field(default=None)

    def get_contract_extras(self) -> dict[str, Any]:
        return {"plan": NamedPlan(steps=self.steps, mode=self.mode, output=self.output)}
