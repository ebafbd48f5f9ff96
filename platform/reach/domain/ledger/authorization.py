"""Evaluates policy against the current catalog for an entry or a plan's step that is about to start."""

from reach.domain.catalog.principal_keys import PrincipalKeys
from reach.domain.catalog.state import Catalog, ToolVersion
from reach.domain.decision.calls import authorize_call, build_target, check_tool_availability, decide_call
from reach.domain.decision.plans import build_step_context, find_compensation_version
from reach.domain.decision.verdict import DecisionContext, DecisionDefaults, Verdict
from reach.domain.ledger.entry import Compensation, Entry
from reach.domain.ledger.events import Authorization
from reach.domain.saga.model import RunStep
from reach.protocol import limits
from reach.protocol.call import ApprovalRequirement, Decision
from reach.protocol.result import Outcome, build_rejected_outcome
from reach.protocol.structs import encode


def is_exempt(entry: Entry) -> bool:
    """Return True for a compensation, and for a write that may have begun: stopping either would leave work undone."""
    return entry.is_compensation or (entry.start_count > 0 and entry.is_write)


class EntryAuthorizer:
    def __init__(self, catalog: Catalog, principal_keys: PrincipalKeys, defaults: DecisionDefaults) -> None:
        self._catalog = catalog
        self._principal_keys = principal_keys
        self._defaults = defaults

    def authorize_entry(self, entry: Entry, now: float) -> Authorization:
        """Return a refusal, the approval that `entry` requires, or None if it may start."""
        call, catalog = entry.call, self._catalog
        if denial := self._check_key(call.agent, entry.plan_key_id or call.key_id, now):
            return denial
        requirement: ApprovalRequirement | None = None
        for tool_version in self._list_tool_versions(entry):
            if tool_version is None:
                return build_rejected_outcome("unavailable", "version_withdrawn", f"{call.tool} has been withdrawn.")
            if denial := check_tool_availability(tool_version, catalog, is_pinned=True, debug=bool(call.debug)):
                return denial
            context = DecisionContext(call.agent, "", call.user, call.purpose, identity=call.identity)
            verdict = Verdict(Decision(), tool_version=tool_version)
            verdict = authorize_call(verdict, entry.params, context, catalog, self._defaults, now)
            if verdict.rejection:
                return verdict.rejection
            if requirement and verdict.approval:
                requirement = requirement.replace(roles=sorted({*requirement.roles, *verdict.approval.roles}))
            requirement = requirement or verdict.approval
        return requirement

    def decide_step(self, plan: Entry, run: RunStep, now: float) -> tuple[Verdict, str | None]:
        """Return the verdict on the step `run` of `plan`, and the step's purpose."""
        assert plan.saga
        call, snapshot = plan.call, plan.saga.plan.snapshot
        context = DecisionContext(
            call.agent, snapshot.id, call.user, call.purpose, None, snapshot, bool(call.debug), call.identity
        )
        context = build_step_context(context, run.step, self._catalog, self._defaults)
        verdict = decide_call(run.step.tool, run.params, context, self._catalog, self._defaults, now)
        if target := verdict.target:
            target.as_of = target.as_of and plan.saga.as_of  # A restart changes the time, and keeps the versions.
            target.max_bytes = None
            if denial := self._check_key(call.agent, call.key_id, now):
                verdict.rejection = denial
            elif target.effect != run.step.effect:
                message = "The effect of its tool changed while the plan ran."
                verdict.rejection = build_rejected_outcome("denied", "plan_outdated", message)
            elif len(encode(target)) > limits.INTENT_BYTES:
                message = f"Its parameters are over {limits.INTENT_BYTES} bytes."
                verdict.rejection = build_rejected_outcome("invalid", "too_large", message)
        return verdict, context.purpose

    def authorize_compensation(self, tool_version: ToolVersion) -> Compensation | None:
        """Return the compensation of a step that runs `tool_version`, or None if it has no published one."""
        declaration = tool_version.spec.compensate
        if not (declaration and (compensating_tool := find_compensation_version(tool_version, self._catalog))):
            return None
        target = build_target(compensating_tool, {}, self._defaults)
        return Compensation(target, declaration.params, compensating_tool.spec.sensitive or None)

    def _check_key(self, agent: str, key_id: str, now: float) -> Outcome | None:
        """Return a refusal if `key_id` was revoked or `agent` has no valid key. A key that was only rotated passes."""
        principal = self._catalog.principals.get(("agent", agent))
        if not (principal and (self._principal_keys.get_valid_keys("agent", agent, now) or principal.is_keyless)):
            return build_rejected_outcome("denied", "key_revoked", f"{agent} has no valid key any more.")
        if key_id in principal.revoked_key_ids:
            message = f"The key {key_id} of {agent}, which signed this call, was revoked."
            return build_rejected_outcome("denied", "key_revoked", message)
        return None

    def _list_tool_versions(self, entry: Entry) -> list[ToolVersion | None]:
        """Return the tool versions that policy must allow, with None for one that has been withdrawn.

        The list is empty for an unnamed plan, whose steps are authorized one by one.
        """
        call, catalog, debug = entry.call, self._catalog, bool(entry.call.debug)
        versions: list[ToolVersion | None] = []
        if entry.target:
            versions.append(catalog.tools.get(str(entry.release), {}).get(entry.target.tool))
        elif call.tool:
            matches = (
                match for match in catalog.tool_versions.get(call.tool, ()) if match.spec.version == call.version
            )
            versions.append(catalog.select_tool_version(call.tool, call.version, debug=debug) or next(matches, None))
        if entry.requested_tool and (requested := catalog.select_tool_version(entry.requested_tool, debug=debug)):
            versions.append(requested)
        return versions
