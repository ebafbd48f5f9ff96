"""Decides what an undo does with each write of a session.

One saga at most may compensate a write: its own plan unless that completed, and otherwise the undo that `undo_step`
names. That saga tries again only after a proven failure, so no write is compensated twice.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from reach.domain.catalog.state import Catalog, ToolVersion
from reach.domain.decision.calls import build_target, check_tool_availability
from reach.domain.decision.plans import find_compensation_version
from reach.domain.decision.verdict import DecisionDefaults
from reach.domain.ledger.action_rules import find_tool_version
from reach.domain.ledger.compensation import build_compensation_target
from reach.domain.ledger.entry import Compensation, Entry
from reach.domain.state_tokens import compute_token
from reach.protocol.call import Target
from reach.protocol.intent import get_root_id
from reach.protocol.result import Outcome

WriteState = Literal[
    "pending",  # A confirmation compensates it.
    "undo_failed",  # A confirmation retries its compensation.
    "undoing",
    "undone",
    "resolved",
    "undo_unknown",
    "unknown",
    "unproven",
    "in_flagged_plan",
    "no_compensation",
]
ACTIONABLE_STATES = ("pending", "undo_failed")


class WritePreview(NamedTuple):
    write: Entry
    plan: Entry | None  # Its own plan, if it is a step.
    state: WriteState
    reason: str | None = None
    compensation: Compensation | None = None
    target: Target | None = None  # The call that a confirmation sends.
    undo: Entry | None = None  # The undo that `write.undo_step` names.

    @property
    def services(self) -> frozenset[str]:
        """The services that a confirmation needs the operator role for."""
        return self.write.services.union(
            [self.target.service] if self.target else (), self.undo.services if self.undo else ()
        )


class SessionPreview(NamedTuple):
    """One page of a session's writes, newest first."""

    agent: str
    session: str
    writes: list[WritePreview]
    open_entries: list[Entry]  # Some of the session's writes and plans that have not ended.
    next_after: str | None  # The cursor of the next page.

    @property
    def state_token(self) -> str:
        """A digest of what a confirmation does.

        It covers the expressions of the parameters and not their values, which a viewer could otherwise guess and test.
        """
        actions = [
            [
                item.write.call.reach_id,
                item.write.created_at,
                item.state,
                item.target and [item.target.tool, item.target.service, item.target.service_version],
                item.compensation and item.compensation.params,
                item.state == "undo_failed" and item.undo and _count_attempts(item.undo, str(item.write.undo_step)),
            ]
            for item in self.writes
        ]
        return compute_token(self.agent, self.session, actions)

    def check_confirmable(self) -> str | None:
        """Return the reason why a confirmation is refused, or None."""
        if any(entry.plan and entry.plan.is_undo for entry in self.open_entries):
            return "An undo of this session is running."
        if self.open_entries:
            return "The session is not finished: it has an open write or plan. Wait for that, or cancel it."
        if not any(item.state in ACTIONABLE_STATES for item in self.writes):
            return "There is no compensation to run."
        return None


def _count_attempts(undo: Entry, undo_step: str) -> int:
    return undo.saga.steps[undo_step.partition(".")[2]].compensation_attempts if undo.saga else 0


def list_related_ids(write: Entry) -> list[str]:
    """Return the reach_ids of the plan and the undo of `write`, if it has them."""
    names = (write.call.reach_id if write.call.is_step else None, write.undo_step)
    return [get_root_id(name) for name in names if name]


def preview_writes(
    writes: Sequence[Entry], plans: Mapping[str, Entry], catalog: Catalog, defaults: DecisionDefaults
) -> list[WritePreview]:
    """Return the preview of each of `writes`. `plans` has the entries that `list_related_ids` names."""
    previews = []
    for write in writes:
        plan = plans.get(get_root_id(write.call.reach_id)) if write.call.is_step else None
        undo = plans.get(get_root_id(write.undo_step)) if write.undo_step else None
        state, reason = _classify_write(write, plan, undo)
        preview = WritePreview(write, plan, state, reason, undo=undo)
        previews.append(_add_compensation(preview, catalog, defaults) if state in ACTIONABLE_STATES else preview)
    return previews


def _get_step_status(plan: Entry | None, step_reach_id: str) -> str | None:
    """Return the step's status in the saga of `plan`, or None if the plan was purged or lost in a restore."""
    report = plan and plan.get_listed_outcome().saga
    return report.steps.get(step_reach_id.partition(".")[2].partition("~")[0]) if report else None


def _classify_write(write: Entry, plan: Entry | None, undo: Entry | None) -> tuple[WriteState, str | None]:
    reach_id, outcome = write.call.reach_id, write.get_outcome()
    if write.undo_step:
        return _classify_assigned_write(write, write.undo_step, undo)
    status = _get_step_status(plan, reach_id)
    if write.is_compensated or status == "undone":
        return "undone", "Its plan compensated it."
    if status == "resolved":
        return "resolved", "An operator resolved it manually."
    if write.is_unknown:
        return "unknown", f"It may have happened. Settle it with `reach settle {reach_id}`."
    if write.call.is_step:
        report = plan and plan.get_listed_outcome().saga
        if report is None:
            return "undo_unknown", "Its plan was purged, or lost in a restore, and may have compensated it."
        if report.state != "completed":
            return "in_flagged_plan", f"Its plan is responsible for it: see `reach plans show {get_root_id(reach_id)}`."
    if outcome.status == "canceled":
        return "unproven", "It was stopped while it ran, and may be partly done."
    if outcome.accepted or outcome.partly_failed or outcome.partial:
        return "unproven", "Its reply was incomplete, and does not prove what it changed."
    return "pending", None


def _classify_assigned_write(write: Entry, undo_step: str, undo: Entry | None) -> tuple[WriteState, str | None]:
    status, undo_id = _get_step_status(undo, undo_step), get_root_id(undo_step)
    if write.is_compensated or status == "undone":
        return "undone", None
    match status:
        case "resolved":
            return "resolved", "An operator resolved it manually."
        case "done" | "undoing":
            return "undoing", None
        case "undo_failed":
            return "undo_failed", "Its compensation provably failed, so it can be tried again."
        case "undo_unknown":
            return "undo_unknown", f"Its compensation may have happened: see `reach plans show {undo_id}`."
    return "undo_unknown", "Its undo was lost in a restore, and may have compensated it."


def _select_compensating_version(tool_version: ToolVersion, catalog: Catalog, *, debug: bool) -> ToolVersion | None:
    """Return the version that a plan would use or, if that was withdrawn, a published one that is compatible."""
    preferred = find_compensation_version(tool_version, catalog)
    if preferred is None or not check_tool_availability(preferred, catalog, is_pinned=False, debug=debug):
        return preferred
    return catalog.select_tool_version(preferred.spec.tool_id, f"^{preferred.spec.version}") or preferred


def _find_compensation(write: Entry, catalog: Catalog, defaults: DecisionDefaults) -> Compensation | str:
    """Return the compensation that the tool of `write` declares, or the reason why there is none.

    The declaration is that of the release that ran or, if that was retired, of a compatible version.
    """
    target, debug = write.target, bool(write.call.debug)
    assert target
    tool_version = find_tool_version(catalog, target) or catalog.select_tool_version(target.tool, f"^{target.version}")
    if tool_version is None or tool_version.service != target.service:
        return f"{target.tool} {target.version} was retired, and no compatible version is published."
    if (declaration := tool_version.spec.compensate) is None:
        return f"{target.tool} {tool_version.spec.version} declares no compensation."
    version = _select_compensating_version(tool_version, catalog, debug=debug)
    if version is None or version.spec.plan:
        return f"Its compensation, {declaration.tool}, is not a published tool."
    refusal = check_tool_availability(version, catalog, is_pinned=False, debug=debug)
    if refusal and refusal.error:
        return refusal.error.message
    return Compensation(build_target(version, {}, defaults), declaration.params, version.spec.sensitive or None)


def _add_compensation(preview: WritePreview, catalog: Catalog, defaults: DecisionDefaults) -> WritePreview:
    write = preview.write
    compensation = write.compensation if write.undo_step else _find_compensation(write, catalog, defaults)
    if isinstance(compensation, str):
        return preview._replace(state="no_compensation", reason=compensation)
    target = build_compensation_target(write, compensation, catalog)
    if isinstance(target, Outcome):
        reason = f"Its compensation cannot be built: {target.error and target.error.message}"
        return preview._replace(state="no_compensation", reason=reason)
    return preview._replace(compensation=compensation, target=target)
