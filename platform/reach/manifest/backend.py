"""The keys that all protocols share: the backend's address, authentication, and request and reply mapping."""

from functools import cached_property
from typing import Annotated, Any, ClassVar, Self

import webencodings
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from reach.manifest.entry import EntryError, ToolEntry
from reach.manifest.fields import Placement
from reach.manifest.values import Address, HeaderName, Lower, Setting, Text, convert_yaml_numbers, wrap_in_list
from reach.protocol import expressions
from reach.protocol.expressions import Expression
from reach.protocol.intent import StrictModel
from reach.protocol.units import Seconds, ToolId

SECRET_KEYS = ("token", "key", "secret", "password", "client_secret", "refresh_token")


class AuthEntry(BaseModel):
    """A plugin's name and settings. The plugin validates them, since only the connector has it installed."""

    model_config = ConfigDict(extra="allow")

    type: Annotated[str, Lower]

    @model_validator(mode="after")
    def _reject_inline_secrets(self) -> Self:
        for key in SECRET_KEYS:
            if key in (self.model_extra or {}):
                raise ValueError(f"a manifest is shared, so it may not hold the {key}; write {key}_env: VARIABLE")
        return self

    @property
    def is_per_user(self) -> bool:
        return self.type == "oauth2" and "on_behalf_of" in (self.model_extra or {})


class ReplyCondition(StrictModel):
    """A condition on a reply. A bare expression is short for `{when: expression}`."""

    when: Expression = Field(description="CEL over `reply`, and over `status` where the protocol has one.")

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, condition: Any) -> Any:
        return {"when": condition} if isinstance(condition, str) else condition

    @field_validator("when")
    @classmethod
    def _check_variables(cls, source: str) -> str:
        return expressions.check_variable_names(source, ("reply", "status"))


class RefusalCondition(ReplyCondition):
    """Matches the replies that prove that the backend changed nothing."""

    message: Expression | None = None


def _check_encoding_label(label: str) -> str:
    if webencodings.lookup(label) is None:
        raise ValueError(f"{label!r} is not a WHATWG encoding label; write one like utf-8, gbk or windows-1252")
    return label


class ReconcileLookup(StrictModel):
    endpoint: Text | None = Field(default=None, description="Read with GET; 404 means that there is no trace.")
    tool: ToolId | None = Field(default=None, description="Or a read of this manifest.")
    params: dict[str, Expression] = {}
    select: Text | None = None
    max_processing_s: Seconds | None = Field(
        default=None, description="The longest delay until the lookup shows a write. Without it, a miss proves nothing."
    )

    @model_validator(mode="after")
    def _check_single_lookup(self) -> Self:
        if (self.endpoint is None) == (self.tool is None):
            raise ValueError("give either an endpoint, like /effects/{idempotency_key}, or a tool and its params")
        return self


def _check_expressions(mapping: Any) -> None:
    if isinstance(mapping, str):
        expressions.check_syntax(mapping)
    elif isinstance(mapping, dict | list):
        for item in mapping.values() if isinstance(mapping, dict) else mapping:
            _check_expressions(item)


class BackendEntry(ToolEntry):
    LOCATIONS: ClassVar[tuple[str, ...]] = ("header", "body")
    SCHEMES: ClassVar[tuple[str, ...]] = ("http", "https")
    ALLOWS_QUERY: ClassVar[bool] = False
    """True if the address may have a query, which requires that no path is appended to it."""

    base_url: Address | None = None
    auth: Annotated[list[AuthEntry], BeforeValidator(wrap_in_list)] = []
    ca_file: Text | None = None
    connect_timeout_s: Seconds | None = None
    idle_timeout_s: Seconds = Field(default=600.0, description="How long the backend of a job may be silent.")
    headers: dict[HeaderName, Setting] = {}
    idempotency_header: HeaderName = "Idempotency-Key"
    as_of_param: Text = "as_of"
    map: Annotated[Any, BeforeValidator(convert_yaml_numbers)] = Field(
        default=None, description="CEL by key, or a function's name."
    )
    send: dict[str, Placement] = {}
    select: Text | None = Field(default=None, description="The dotted path of the reply's useful part.")
    refusal: RefusalCondition | None = None
    success: ReplyCondition | None = Field(default=None, description="If set, a reply is `ok` only when it matches.")
    reply_encoding: Annotated[str, AfterValidator(_check_encoding_label)] | None = Field(
        default=None, description="The character encoding of replies, in place of the one that they declare."
    )
    reconcile: ReconcileLookup | None = None

    @field_validator("auth", mode="before")
    @classmethod
    def _expand_none_auth(cls, auth: Any) -> Any:
        return [] if auth in ("none", {"type": "none"}) else auth

    @field_validator("map")
    @classmethod
    def _check_mapping(cls, mapping: Any) -> Any:
        if isinstance(mapping, dict):
            _check_expressions(mapping)
        elif mapping is not None and not (isinstance(mapping, str) and mapping.isidentifier()):
            raise ValueError("write the backend's fields, like {skuId: params.sku}, or the name of a function")
        return mapping

    @property
    def needs_address(self) -> bool:
        return True

    @property
    def user_auth(self) -> AuthEntry | None:
        """The method that sends the user's own token, if the tool has one."""
        return next((entry for entry in self.auth if entry.is_per_user), None)

    @cached_property
    def placements(self) -> dict[str, Placement]:
        """The placement of each request value, by parameter name or, with `map`, by map key."""
        members = self.parameters if isinstance(self.parameters, list) else []
        member_placements = {member.name: member for member in members if member.is_placed}
        return {**member_placements, **self.send}

    def can_send(self, name: str) -> bool:
        """Return True if the request may contain a value called `name`."""
        if isinstance(self.map, str) or (self.snapshot == "as_of" and name == self.as_of_param):
            return True
        return name in (self.parameter_names if self.map is None else self.map)

    def check_consistency(self) -> None:
        super().check_consistency()
        for name, placement in self.placements.items():
            key = "send" if name in self.send else "parameters"
            if not self.can_send(name):
                requirement = "a parameter" if self.map is None else "a key of map, which is all that is sent"
                raise EntryError(f"{name!r} has a location in the request, but is not {requirement}", key, name)
            if placement.location and placement.location not in self.LOCATIONS:
                raise EntryError(f"with this type of tool, `in` is one of {', '.join(self.LOCATIONS)}", key, name)
        if self.reconcile and self.reconcile.endpoint and "http" not in self.SCHEMES:
            raise EntryError("only HTTP has endpoints; name a read with `tool` and `params`", "reconcile")

    def get_contract_extras(self) -> dict[str, Any]:
        max_processing_s = self.reconcile.max_processing_s if self.reconcile else None
        return {
            "reconcile": self.reconcile is not None,
            "max_processing_s": max_processing_s,
            "on_behalf_of": self.user_auth and "user",
        }
