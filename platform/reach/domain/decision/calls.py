"""Decides one call to a tool by id: its version, purpose, parameters and authorization."""

from dataclasses import replace
from typing import Any

from reach.domain.budgets.costs import compute_costs
from reach.domain.catalog.state import Catalog, ToolVersion, parse_version_range
from reach.domain.decision.parameters import check_parameters
from reach.domain.decision.verdict import DecisionContext, DecisionDefaults, Verdict
from reach.domain.policy.evaluation import PolicyContext, evaluate_rules, hides_tool, is_visible
from reach.domain.policy.rule import matches_patterns
from reach.protocol.call import Decision, Target
from reach.protocol.expression_identity import SIGN_IN_HINT
from reach.protocol.identity import Identity
from reach.protocol.result import Outcome, build_rejected_outcome
from reach.protocol.tool import Recheck


def is_tool_visible(
    agent: str, identity: Identity | None, tool_version: ToolVersion, catalog: Catalog, defaults: DecisionDefaults
) -> bool:
    return is_visible(catalog.get_rules(agent, tool_version), defaults.default_allow, identity)


def resolve_tool_version(
    tool_id: str, context: DecisionContext, catalog: Catalog, defaults: DecisionDefaults
) -> Verdict:
    """Resolve the version of `tool_id` for `context`. The verdict has a rejection, or only `tool_version`."""
    verdict = Verdict(Decision(by="id", catalog=catalog.revision))
    at = context.snapshot.time.timestamp() if context.snapshot else None
    if context.version:
        try:
            parse_version_range(context.version)
        except ValueError:
            message = f"{context.version!r} is not a version range; write it like 1.2.0, ^1.2 or >=1.0.0 <3.0.0."
            return _reject_call(verdict, build_rejected_outcome("invalid", "bad_version_range", message))
    tool_version = catalog.select_tool_version(tool_id, context.version, context.affinity_key, at, context.debug)
    any_version = tool_version or catalog.select_tool_version(tool_id, debug=context.debug)
    if any_version is None:
        message = f"There is no published tool {tool_id!r}. Describe the task as text, or search the tools."
        return _reject_call(verdict, build_rejected_outcome("no_match", "unknown_tool", message))
    verdict.tool_version = tool_version
    if not is_tool_visible(context.agent, context.identity, any_version, catalog, defaults):
        # Checked first, so that the rejection discloses nothing about the tool.
        rules = catalog.get_rules(context.agent, any_version)
        verdict.decision.rule = next((rule.text for rule in rules if hides_tool(rule, context.identity)), None)
        message = f"No rule lets {context.agent} use {tool_id}"
        if any(rule.group for rule in rules):
            message += " for this user" if context.identity else " without a verified user"
        message += "."
        return _reject_call(verdict, build_rejected_outcome("denied", "not_allowed", message))
    if tool_version is None:
        live_versions = [
            version.spec.version
            for version in catalog.tool_versions[tool_id]
            if catalog.releases[version.release_name].get_traffic_percent()
        ]
        message = f"{tool_id} has no version in {context.version}; it has {', '.join(dict.fromkeys(live_versions))}."
        return _reject_call(verdict, build_rejected_outcome("no_match", "no_such_version", message))
    verdict.rejection = check_tool_availability(tool_version, catalog, is_pinned=at is not None, debug=context.debug)
    return verdict


def check_tool_availability(
    tool_version: ToolVersion, catalog: Catalog, *, is_pinned: bool, debug: bool
) -> Outcome | None:
    """Return a rejection if `tool_version` is disabled or not published, else None.

    A retiring version is available if the call `is_pinned` to it, and a draft is with `debug`.
    """
    tool_id, state = tool_version.spec.tool_id, catalog.releases[tool_version.release_name].state
    if tool_id in catalog.disabled:
        return build_rejected_outcome("unavailable", "tool_disabled", f"An administrator has disabled {tool_id}.")
    if state == "published" or (state == "retiring" and is_pinned) or (state == "draft" and debug):
        return None
    message = f"{tool_id} {tool_version.spec.version} has been withdrawn."
    return build_rejected_outcome("unavailable", "version_withdrawn", message)


def _reject_call(verdict: Verdict, outcome: Outcome) -> Verdict:
    verdict.rejection, verdict.target = outcome, None
    return verdict


def authorize_call(
    verdict: Verdict,
    params: dict[str, Any] | None,
    context: DecisionContext,
    catalog: Catalog,
    defaults: DecisionDefaults,
    now: float,
) -> Verdict:
    """Apply policy to `verdict.tool_version`, and return the updated `verdict`.

    If `params` is None, `when` conditions are deferred until the parameters are known.
    """
    assert verdict.tool_version
    spec, default_allow = verdict.tool_version.spec, defaults.default_allow
    # A named plan's writes are approved individually, as steps.
    default_approval = defaults.approval_required and spec.effect == "write" and not spec.plan
    permission = catalog.get_unconditional_permission(
        context.agent, verdict.tool_version, default_allow, default_approval
    )
    if permission is None:
        variables = None if params is None else context.build_variables(params)
        permission = evaluate_rules(
            catalog.get_rules(context.agent, verdict.tool_version),
            PolicyContext(now, context.purpose, variables, context.identity),
            default_allow=default_allow,
            default_approval=default_approval,
        )
    verdict.decision.rule = permission.rule.text if permission.rule else None
    verdict.approval = permission.approval
    verdict.rate_rules = permission.rate_rules
    verdict.skipped_rules = permission.skipped_rules
    if permission.allowed and spec.on_behalf_of and not context.identity:
        message = f"{spec.tool_id} calls its backend as the user, and the call has no verified user. {SIGN_IN_HINT}"
        return _reject_call(verdict, build_rejected_outcome("denied", "identity_required", message))
    if permission.allowed:
        return verdict
    if permission.rule:
        message = f"A rule forbids this call to {spec.tool_id}: {permission.rule.text}"
        return _reject_call(verdict, build_rejected_outcome("denied", "denied_by_rule", message))
    reasons = "; ".join(list(dict.fromkeys(permission.skipped_rules.values()))[:3])
    message = f"No rule allows this call to {spec.tool_id}." + (f" One comes close, but {reasons}." if reasons else "")
    return _reject_call(verdict, build_rejected_outcome("denied", "not_allowed", message))


def is_purpose_known(purpose: str, agent: str, tool_version: ToolVersion, catalog: Catalog) -> bool:
    if tool_version.spec.purposes:
        return purpose in tool_version.spec.purposes
    return any(
        rule.purpose and matches_patterns(rule.purpose, purpose) for rule in catalog.get_rules(agent, tool_version)
    )


def build_invalid_parameters_outcome(tool_version: ToolVersion, errors: dict[str, str]) -> Outcome:
    description = "; ".join(f"{name} {error}" for name, error in errors.items())
    return build_rejected_outcome(
        "invalid",
        "bad_parameters",
        f"Fix the parameters of {tool_version.spec.tool_id}: {description}.",
        fields=errors,
        parameters=tool_version.spec.parameters,
        fallback=tool_version.spec.fallback,
    )


def build_target(
    tool_version: ToolVersion, params: dict[str, Any], defaults: DecisionDefaults, as_of: str | None = None
) -> Target:
    spec = tool_version.spec
    retries = defaults.max_retries if spec.retries is None else spec.retries
    return Target(
        tool=spec.tool_id,
        version=spec.version,
        service=tool_version.service,
        service_version=tool_version.service_version,
        effect=spec.effect,
        params=params,
        repeatable=spec.repeatable,
        timeout_s=spec.timeout_s or (None if spec.job else defaults.tool_timeout_s),
        retries=retries if spec.repeatable else 0,
        job=spec.job or None,
        reconcile=spec.reconcile or None,
        max_processing_s=spec.max_processing_s,
        max_bytes=spec.max_bytes,
        as_of=as_of if spec.snapshot == "as_of" else None,
        recheck=spec.snapshot.recheck if as_of and isinstance(spec.snapshot, Recheck) else None,
        unchecked=bool(as_of and spec.effect == "read" and not spec.snapshot) or None,
    )


def decide_call(
    tool_id: str,
    params: dict[str, Any],
    context: DecisionContext,
    catalog: Catalog,
    defaults: DecisionDefaults,
    now: float,
) -> Verdict:
    """Decide a call to `tool_id`. Return a verdict with either a target or a rejection."""
    verdict = resolve_tool_version(tool_id, context, catalog, defaults)
    tool_version = verdict.tool_version
    if verdict.rejection or tool_version is None:
        return verdict
    purposes = tool_version.spec.purposes
    if context.purpose and not is_purpose_known(context.purpose, context.agent, tool_version, catalog):
        message = f"{tool_id} has no purpose {context.purpose!r}; it has {', '.join(purposes) or 'none'}."
        return _reject_call(
            verdict, build_rejected_outcome("invalid", "unknown_purpose", message, fields={"purpose": "is unknown"})
        )
    verdict = _validate_and_authorize(verdict, tool_version, params, context, catalog, defaults, now)
    delegate_tool_id = purposes[context.purpose].tool if context.purpose in purposes else None
    if not verdict.rejection and delegate_tool_id not in (None, tool_id):
        verdict = _decide_delegated_call(verdict, str(delegate_tool_id), params, context, catalog, defaults, now)
    target = verdict.target
    if target is None or target.effect == "read" or (verdict.tool_version and verdict.tool_version.spec.plan):
        return verdict  # A plan's writes are counted as its steps.
    if budgets := catalog.get_budgets(context.agent, target.tool, tool_id):
        costs = compute_costs(budgets, context.build_variables(target.params))
        if isinstance(costs, Outcome):
            return _reject_call(verdict, costs)
        verdict.costs = costs
    return verdict


def _validate_and_authorize(
    verdict: Verdict,
    tool_version: ToolVersion,
    params: dict[str, Any],
    context: DecisionContext,
    catalog: Catalog,
    defaults: DecisionDefaults,
    now: float,
) -> Verdict:
    params, errors = check_parameters(tool_version, params)
    if errors:
        return _reject_call(verdict, build_invalid_parameters_outcome(tool_version, errors))
    as_of = context.snapshot.time.isoformat() if context.snapshot else None
    verdict.target = build_target(tool_version, params, defaults, as_of)
    return authorize_call(verdict, params, context, catalog, defaults, now)


def _decide_delegated_call(
    original: Verdict,
    tool_id: str,
    params: dict[str, Any],
    context: DecisionContext,
    catalog: Catalog,
    defaults: DecisionDefaults,
    now: float,
) -> Verdict:
    """Decide a call whose purpose delegates to `tool_id`. The rate limits and approvals of both tools apply."""
    context = replace(context, version=None)
    verdict = resolve_tool_version(tool_id, context, catalog, defaults)
    if verdict.rejection or verdict.tool_version is None or original.tool_version is None:
        return verdict
    if verdict.tool_version.spec.effect != original.tool_version.spec.effect:
        message = (
            f"{original.tool_version.spec.tool_id} hands the purpose {context.purpose} to a tool with another effect."
        )
        return _reject_call(original, build_rejected_outcome("unavailable", "bad_purpose", message))
    verdict = _validate_and_authorize(verdict, verdict.tool_version, params, context, catalog, defaults, now)
    verdict.rate_rules = list({rule.id: rule for rule in original.rate_rules + verdict.rate_rules}.values())
    if original.approval and verdict.approval:
        verdict.approval = verdict.approval.replace(roles=sorted({*original.approval.roles, *verdict.approval.roles}))
    verdict.approval = verdict.approval or original.approval
    return verdict
