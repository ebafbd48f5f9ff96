"""The entries of a configuration file. Their field names are those of the catalog's items; aliases are the keys."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from reach.domain.catalog.items import AdminRole, Email, ProviderGroup, ToolPrefix
from reach.domain.policy.rule import reject_blank_fields, split_commas
from reach.protocol.intent import CallId, StrictModel
from reach.protocol.units import Name, ToolId

Names = Annotated[list[Name], BeforeValidator(split_commas)]
ServiceScope = Annotated[
    Annotated[Names, Field(min_length=1)] | None, Field(description="The services to which `role` applies; else all.")
]


class ConfigurationEntry(StrictModel):
    @model_validator(mode="before")
    @classmethod
    def _reject_blank_fields(cls, fields: Any) -> Any:
        # A blank `services:` must not silently grant every service.
        return reject_blank_fields(fields)


class AgentEntry(ConfigurationEntry):
    name: Name
    roles: Names = []
    oauth_clients: Annotated[list[CallId], BeforeValidator(split_commas)] = []


class ApproverEntry(ConfigurationEntry):
    name: Name
    roles: Names = []
    email: Email | None = None
    subject: CallId | None = None


class AdministratorEntry(ConfigurationEntry):
    name: Name
    admin_role: AdminRole = Field(alias="role")
    services: ServiceScope = None
    roles: Names = Field(default=[], alias="approver_roles")
    email: Email | None = None
    subject: CallId | None = None


class GroupMappingEntry(ConfigurationEntry):
    group: ProviderGroup
    admin_role: AdminRole | None = Field(default=None, alias="role")
    services: ServiceScope = None
    roles: Names = Field(default=[], alias="approver_roles")

    @model_validator(mode="after")
    def _require_role(self) -> Self:
        if not self.admin_role and (self.services or not self.roles):
            raise ValueError("give `role`, or `approver_roles` and no `services`")
        return self


class ServiceEntry(ConfigurationEntry):
    name: Name
    groups: Annotated[list[ToolId], BeforeValidator(split_commas)] = []
    prefixes: Annotated[list[ToolPrefix], BeforeValidator(split_commas)] = []
