"""The plan of an undo. Its steps are the earlier writes, and its saga starts by compensating them."""

from collections.abc import Sequence
from datetime import UTC, datetime

from reach.domain.catalog.state import Catalog
from reach.domain.decision.calls import check_tool_availability
from reach.domain.ledger.action_rules import find_tool_version
from reach.domain.ledger.entry import Entry, create_entry
from reach.domain.undo.preview import WritePreview
from reach.domain.undo.views import list_masked_names
from reach.protocol import limits
from reach.protocol.call import Call, Decision, PlannedStep, ValidatedPlan
from reach.protocol.intent import Snapshot, compute_reach_id
from reach.protocol.keys import compute_mac
from reach.protocol.result import Outcome, build_rejected_outcome


def compute_undo_id(state_token: str, platform_key: str) -> str:
    """Return the call id of the undo that confirms `state_token`. It is a MAC, so that no agent can use it first."""
    return f"undo:{compute_mac(platform_key, f'undo\n{state_token}'.encode())[:24]}"


def create_undo_entry(
    call_id: str, previews: Sequence[WritePreview], sent_by: str, catalog: Catalog, now: float
) -> Entry:
    """Return the entry of the undo of `previews`, which are pending and newest first. It awaits its first event."""
    steps: list[PlannedStep] = []
    releases, sensitive_names, compensation_params = set[str](), set[str](), {}
    for number, preview in enumerate(reversed(previews), 1):
        write, compensation = preview.write.target, preview.target
        assert write
        assert compensation
        step = PlannedStep(
            id=f"write_{number}",
            tool=write.tool,
            version=write.version,
            params=write.params,
            after=[step.id for step in steps[-1:]],
            effect="write",
            undoable=True,
            undoes=preview.write.call.reach_id,
        )
        steps.append(step)
        compensation_params[step.id] = compensation.params
        releases |= {f"{target.service}@{target.service_version}" for target in (write, compensation)}
        sensitive_names |= list_masked_names(preview, catalog)
    newest = previews[0].write
    reach_id = compute_reach_id(newest.call.agent, call_id)
    call = Call(
        reach_id=reach_id,
        id=call_id,
        agent=newest.call.agent,
        key_id=newest.plan_key_id or newest.call.key_id,  # It only signs the results, so it may have been revoked.
        digest=reach_id,
        received_at=now,
        routed_at=now,
        deadline=now + limits.DEFAULT_TTL_S,
        traceparent=f"00-{reach_id}-{reach_id[:16]}-01",
        session=newest.call.session,
        sent_by=sent_by,
        decision=Decision(by="undo", catalog=catalog.revision),
        sensitive=sorted(sensitive_names) or None,
    )
    snapshot = Snapshot(id=call_id, time=datetime.fromtimestamp(now, UTC))
    plan = ValidatedPlan(steps=steps, snapshot=snapshot, ttl_s=limits.DEFAULT_TTL_S, releases=sorted(releases))
    entry = create_entry(call, now, plan=plan)
    assert entry.saga
    for step_id, params in compensation_params.items():
        entry.saga.steps[step_id].params = params  # Masking finds them here, when a compensation's error quotes one.
    return entry


def check_undo_step(write: Entry | None, undo_step: str, catalog: Catalog) -> Outcome | None:
    """Return a refusal unless the step `undo_step` may now start the compensation of `write`."""
    if write is None or write.undo_step != undo_step or write.compensation is None:
        return build_rejected_outcome("failed", "write_purged", "The ledger no longer has the write.")
    tool_version = find_tool_version(catalog, write.compensation.target)
    if tool_version is None:
        message = f"{write.compensation.target.tool} has been withdrawn."
        return build_rejected_outcome("unavailable", "version_withdrawn", message)
    return check_tool_availability(tool_version, catalog, is_pinned=True, debug=bool(write.call.debug))
