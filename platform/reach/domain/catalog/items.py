"""The catalog's item types, and the keys under which they are stored and published.

Items that affect authorization are strict: a field from a newer version makes them unreadable instead of being ignored.
"""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from reach.domain.automation.definitions import Pause
from reach.domain.automation.schedules import Schedule
from reach.domain.automation.triggers import StoredTrigger
from reach.domain.budgets.budget import Budget
from reach.domain.policy.item import PolicyItem
from reach.domain.policy.rule import Rule
from reach.protocol.intent import StrictModel
from reach.protocol.keys import KeyKind
from reach.protocol.tool import ToolSpec
from reach.protocol.units import Name

# The commit marker: published after the items of each change, which readers then apply atomically.
HEAD_KEY = "head"

AdminRole = Literal["viewer", "operator", "admin"]
Email = Annotated[str, Field(pattern=r"^[^@\s\x00-\x1f]+@[^@\s\x00-\x1f]+$", max_length=254)]
ProviderGroup = Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$", max_length=256)]
ServiceNames = Annotated[list[Name], Field(min_length=1)]
ToolPrefix = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,127}$")]


class Principal(StrictModel):
    kind: KeyKind
    name: Name
    roles: list[Name] = []
    groups: list[str] = Field(default=[], description="Those in which a connector may register tools by itself.")
    prefixes: list[ToolPrefix] = Field(default=[], description="The tool-id prefixes assigned to a connector.")
    admin_role: AdminRole | None = None
    services: ServiceNames | None = Field(default=None, description="Those to which `admin_role` applies; None is all.")
    keys: dict[str, float | None] = Field(default={}, description="Each key id, and when it expires. Newest last.")
    revoked_key_ids: list[str] = Field(default=[], description="Calls that these signed may no longer start.")
    oauth_clients: list[str] = Field(default=[], description="A user's token from one of these acts as this agent.")
    email: Email | None = Field(default=None, description="The person's, so that they approve no call of theirs.")
    subject: str | None = Field(default=None, description="The person's subject at the identity provider, likewise.")

    @property
    def is_keyless(self) -> bool:
        """Whether it has never had a key. An agent that only schedules and triggers use needs none."""
        return not (self.keys or self.revoked_key_ids)

    def get_valid_key_ids(self, now: float) -> list[str]:
        return [key_id for key_id, expires_at in self.keys.items() if expires_at is None or now < expires_at]


class RemovedPrincipal(StrictModel):
    """Reserves the name of a removed agent or connector, to which the ledger and the history still refer."""

    at: float
    revoked_key_ids: list[str] = []


class GroupMapping(StrictModel):
    """The roles of the people who sign in as members of one of the identity provider's groups."""

    group: ProviderGroup
    admin_role: AdminRole | None = None
    services: ServiceNames | None = Field(default=None, description="Those to which `admin_role` applies; None is all.")
    roles: list[Name] = Field(default=[], description="Approver roles.")

    @model_validator(mode="after")
    def _require_role(self) -> Self:
        if not self.admin_role and (self.services or not self.roles):
            raise ValueError("give an administrator role, or approver roles and no services")
        return self


class Release(StrictModel):
    """One version of a service."""

    service: str
    version: str
    state: Literal["draft", "published", "retiring", "retired"] = "draft"
    rollout: list[tuple[float, int]] = Field(default=[], description="When each share of traffic, in percent, began.")
    default_at: float | None = Field(default=None, description="When its major became the one for unpinned callers.")
    degraded: bool = Field(default=False, description="Every live replica fails a probe.")
    note: str | None = None
    concurrency_limit: int | None = None
    job_slots: int | None = None
    rate_limit: str | None = None
    base_url: str | None = None
    endpoint: str | None = None

    @property
    def name(self) -> str:
        return f"{self.service}@{self.version}"

    @property
    def major(self) -> int:
        return int(self.version.partition(".")[0])

    def get_traffic_percent(self, at: float | None = None) -> int:
        """Return the share of traffic at the timestamp `at`, or the latest share if `at` is None."""
        for since, percent in reversed(self.rollout):
            if at is None or since <= at:
                return percent
        return 0


class RetiredTool(StrictModel):
    """Records the service of a tool id that has no version left, which keeps its prefix and its history."""

    service: str


class DisabledTool(StrictModel):
    by: str


class Lesson(BaseModel):
    """One piece of routing feedback. With empty `text`, it holds a tool's outcome score for one agent."""

    id: str
    agent: str
    text: str
    tool_id: str | None = None
    useful: bool = True
    weight: float = 1.0
    trusted: bool = False
    at: float = 0
    source: str = ""
    call: str | None = Field(default=None, description="The reach_id of the call that taught it.")

    @property
    def signed_weight(self) -> float:
        return self.weight if self.useful else -self.weight


class SharedSetting(BaseModel):
    """A value that all routers share, such as the promoted model. `earlier` lists its previous values."""

    value: str
    earlier: list[str] = []


CatalogItem = (
    Principal
    | RemovedPrincipal
    | GroupMapping
    | Release
    | ToolSpec
    | Rule
    | PolicyItem
    | Pause
    | RetiredTool
    | DisabledTool
    | Lesson
    | SharedSetting
)
CatalogChanges = dict[str, CatalogItem | None]  # None removes the item.

# Each kind is stored under `KIND/NAME`, and is the section `KINDs` of policy and configuration files.
POLICY_ITEM_TYPES: dict[str, type[PolicyItem]] = {
    "budget": Budget,
    "schedule": Schedule,
    "trigger": StoredTrigger,
}
ITEM_TYPES: dict[str, type[CatalogItem]] = {
    "principal": Principal,
    "removed": RemovedPrincipal,
    "group": GroupMapping,
    "release": Release,
    "tool": ToolSpec,
    "retired": RetiredTool,
    "rule": Rule,
    "disabled": DisabledTool,
    "lesson": Lesson,
    "setting": SharedSetting,
    "paused": Pause,
    **POLICY_ITEM_TYPES,
}


def build_principal_key(kind: str, name: str) -> str:
    return f"principal/{kind}/{name}"


def build_removed_key(kind: str, name: str) -> str:
    return f"removed/{kind}/{name}"


def build_group_key(group: str) -> str:
    return f"group/{group}"


def build_release_key(release: Release) -> str:
    return f"release/{release.name}"


def build_tool_key(release: Release, tool_id: str) -> str:
    return f"tool/{release.name}/{tool_id}"


def build_policy_item_key(kind: str, name: str) -> str:
    return f"{kind}/{name}"


def build_rule_key(rule: Rule) -> str:
    return f"rule/{rule.id}"
