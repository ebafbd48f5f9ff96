"""The inputs and the result of a decision."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from reach.domain.budgets.costs import Cost
from reach.domain.catalog.state import ToolVersion
from reach.domain.policy.rule import Rule
from reach.protocol.call import ApprovalRequirement, Decision, Target, ValidatedPlan
from reach.protocol.identity import Identity
from reach.protocol.intent import Intent, Snapshot
from reach.protocol.result import Outcome


class DecisionDefaults(NamedTuple):
    """The settings that a decision depends on."""

    default_allow: bool = False
    approval_required: bool = True
    tool_timeout_s: float = 8.0
    max_retries: int = 2


@dataclass(slots=True)
class DecisionContext:
    """The caller, user, purpose and version constraints of an intent. A plan's steps inherit them."""

    agent: str
    affinity_key: str  # The snapshot, session or call id. Equal keys fall on the same side of a canary.
    user: str | dict[str, Any] | None = None
    purpose: str | None = None
    version: str | None = None
    snapshot: Snapshot | None = None
    debug: bool = False
    identity: Identity | None = None

    @classmethod
    def from_intent(cls, intent: Intent) -> Self:
        snapshot = intent.snapshot if isinstance(intent.snapshot, Snapshot) else None
        affinity_key = snapshot.id if snapshot else intent.session or intent.id
        identity = intent.identity.to_identity() if intent.identity else None
        return cls(
            intent.agent, affinity_key, intent.user, intent.purpose, intent.version, snapshot, intent.draft, identity
        )

    def build_user_variables(self) -> dict[str, Any]:
        """Return the values of `user` and `identity` in an expression."""
        return {"user": self.user, "identity": self.identity.to_dict() if self.identity else None}

    def build_variables(self, params: dict[str, Any] | None) -> dict[str, Any]:
        """Return the variables of a rule's or a budget's expressions."""
        return {"params": params, "agent": self.agent, "purpose": self.purpose} | self.build_user_variables()


@dataclass(slots=True)
class Verdict:
    """The result of a decision. Exactly one of `rejection`, `target` and `plan` is set."""

    decision: Decision
    rejection: Outcome | None = None
    target: Target | None = None
    plan: ValidatedPlan | None = None
    tool_version: ToolVersion | None = None
    approval: ApprovalRequirement | None = None
    rate_rules: list[Rule] = field(default_factory=list)
    costs: Sequence[Cost] = ()  # Only the ledger knows whether they fit their budgets.
    skipped_rules: dict[str, str] = field(default_factory=dict)
