"""Evaluates a set of rules for one call.

- A deny that applies wins. Otherwise one allow that applies is enough.
- Among matching allows, `approval:required` beats `approval:none`, which beats the default. Every rate applies.
- A condition that cannot be evaluated has the more restrictive effect. So has `group:` with no verified user.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from reach.domain.policy.rule import Rule, matches_patterns
from reach.domain.policy.time_window import parse_window
from reach.protocol.call import ApprovalRequirement
from reach.protocol.expression_identity import find_missing_identities
from reach.protocol.expressions import ExpressionError, evaluate_condition
from reach.protocol.identity import Identity
from reach.protocol.tool import ToolSpec


class PolicyContext(NamedTuple):
    now: float
    purpose: str | None
    variables: Mapping[str, Any] | None  # None while a plan step has unresolved parameters.
    identity: Identity | None = None


@dataclass(slots=True)
class Permission:
    allowed: bool
    rule: Rule | None = None
    approval: ApprovalRequirement | None = None
    rate_rules: list[Rule] = field(default_factory=list)
    skipped_rules: dict[str, str] = field(default_factory=dict)  # rule id -> why it does not apply


def matches_agent(rule: Rule, agent: str, roles: Sequence[str]) -> bool:
    return matches_patterns(rule.agent, agent) and matches_patterns(rule.role, *(roles or [""]))


def matches_tool(rule: Rule, tool: ToolSpec) -> bool:
    return (
        (rule.action is None or tool.effect in rule.action or "*" in rule.action)
        and matches_patterns(rule.resource, tool.group, tool.parent_group)
        and (rule.danger is None or any("*" in rule.danger or danger in rule.danger for danger in tool.dangers))
        and matches_patterns(rule.tool, tool.tool_id)
    )


def matches_user(rule: Rule, identity: Identity | None) -> bool:
    """Return whether `rule` has no `group:`, or `identity` is in one of its groups. `*` is any verified user."""
    return rule.group is None or (identity is not None and matches_patterns(rule.group, *(identity.groups or [""])))


def hides_tool(rule: Rule, identity: Identity | None) -> bool:
    """Return whether `rule` denies every call that is made for `identity`."""
    if rule.effect != "deny" or rule.purpose or rule.window or rule.when:
        return False
    return identity is None or matches_user(rule, identity)


def is_visible(rules: Sequence[Rule], default_allow: bool, identity: Identity | None = None) -> bool:
    """Return whether `rules`, which all match one agent and tool, could allow some call for `identity`."""
    visible = default_allow
    for rule in rules:
        if rule.effect == "allow":
            visible = visible or matches_user(rule, identity)
        elif hides_tool(rule, identity):
            return False
    return visible


def evaluate_call_condition(source: str, variables: Mapping[str, Any]) -> bool:
    """Evaluate `source` without missing identities, so that `user != 'guest'` raises for no user."""
    missing = find_missing_identities(source, variables)
    return evaluate_condition(source, {name: value for name, value in variables.items() if name not in missing})


def _find_skip_reason(rule: Rule, context: PolicyContext) -> str | None:
    """Return why `rule` does not apply in `context`, or None. Raise ExpressionError if that cannot be evaluated."""
    if rule.group and context.identity and not matches_user(rule, context.identity):
        return f"it is for the group {' or '.join(rule.group)}"
    if rule.purpose and not (context.purpose and matches_patterns(rule.purpose, context.purpose)):
        return f"it is for the purpose {' or '.join(rule.purpose)}"
    if rule.window and not parse_window(rule.window).contains(context.now):
        return f"it holds only {rule.window}"
    if rule.when and context.variables is None and rule.effect == "deny":
        return "its condition is checked when the step runs"
    if rule.when and context.variables is not None and not evaluate_call_condition(rule.when, context.variables):
        return f"it holds only when {rule.when}"
    if rule.group and not context.identity:
        raise ExpressionError(f"it is for the group {' or '.join(rule.group)}, and the call has no verified user")
    return None


def evaluate_rules(
    rules: Sequence[Rule], context: PolicyContext, *, default_allow: bool, default_approval: bool
) -> Permission:
    """Combine `rules`, which all match the call's agent and tool, into the permission for one call."""
    permission = Permission(allowed=False)
    allow_rules: list[Rule] = []
    restricting_rules: list[Rule] = []
    for rule in rules:
        try:
            skip_reason = _find_skip_reason(rule, context) if rule.is_conditional else None
            restricts = skip_reason is None
        except ExpressionError as error:
            skip_reason, restricts = error.message, True
        if restricts and rule.effect == "deny":
            return Permission(allowed=False, rule=rule)
        if restricts:
            restricting_rules.append(rule)
        if skip_reason is None:
            allow_rules.append(rule)
        else:
            permission.skipped_rules[rule.id] = skip_reason
    if not (allow_rules or default_allow):
        return permission
    permission.allowed = True
    permission.rate_rules = [rule for rule in restricting_rules if rule.rate]
    approval_rules = [rule for rule in restricting_rules if rule.requires_approval]
    waiver_rules = [rule for rule in allow_rules if rule.approval == "none"]
    permission.rule = next(iter(approval_rules or waiver_rules or allow_rules), None)
    if approval_rules or (default_approval and not waiver_rules):
        permission.approval = ApprovalRequirement(
            roles=sorted({rule.approver for rule in approval_rules if rule.approver}),
            timeout_s=min((rule.approval_timeout for rule in approval_rules if rule.approval_timeout), default=None),
        )
    return permission
