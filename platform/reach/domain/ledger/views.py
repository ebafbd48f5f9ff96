"""Masked views of a ledger entry, for operators, approvers and webhooks."""

from typing import Any

from reach.domain.catalog.state import Catalog
from reach.domain.history.masking import Document, mask_documents
from reach.domain.ledger.action_rules import compute_state_token
from reach.domain.ledger.entry import Entry
from reach.protocol.call import Target
from reach.protocol.intent import get_root_id
from reach.protocol.structs import to_json_data


def _build_context(entry: Entry) -> list[Document]:
    """Return what `entry` and its steps have sent and received, in the layout of `mask_documents`."""
    call: Document = {"call": to_json_data(entry.call), "target": {"params": entry.params}}
    documents = [call, {"reach_id": entry.call.reach_id, "payload": entry.outcome and entry.outcome.payload}]
    if saga := entry.saga:
        call["plan"] = to_json_data(saga.plan)
        for step in saga.plan.steps:
            state, step_call = saga.steps[step.id], {"reach_id": f"{entry.call.reach_id}.{step.id}", "tool": step.tool}
            documents.append({"call": step_call, "target": {"params": state.params}, "payload": state.payload})
    return documents


def mask_text(text: str, entry: Entry, plan: Entry | None, catalog: Catalog) -> str:
    """Return `text`, such as the reason for an approval, with the sensitive values of `entry` and `plan` masked."""
    document = {"approval": {"reason": text}}
    mask_documents([document], catalog, [*_build_context(entry), *(_build_context(plan) if plan else ())])
    return document["approval"]["reason"]


def mask_request(entry: Entry, plan: Entry | None, catalog: Catalog) -> tuple[Any, Any]:
    """Return the masked parameters and `user` of `entry`."""
    document: Document = {"user": entry.call.user, "target": {"params": entry.params}}
    mask_documents([document], catalog, [*_build_context(entry), *(_build_context(plan) if plan else ())])
    return document["target"]["params"], document["user"]


def mask_payload(entry: Entry, payload: Any, plan: Entry | None, catalog: Catalog) -> Any:
    """Return `payload`, a result of `entry`, with sensitive values masked."""
    document = {"reach_id": entry.call.reach_id, "payload": payload}
    mask_documents([document], catalog, [*_build_context(entry), *(_build_context(plan) if plan else ())])
    return document["payload"]


def mask_compensation(
    entry: Entry, plan: Entry | None, target: Target, sensitive: list[str] | None, catalog: Catalog
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the masked parameters of the write `entry`, and of `target`, which compensates it."""
    # Masking tracks derived values through a plan, so the write is described as a step. No real step has this id.
    step_plan = {"call": {"reach_id": "undo"}, "plan": {"steps": [{"id": "-", "tool": entry.call.tool}]}}
    call = {"reach_id": "undo.-", "tool": target.tool, "sensitive": sensitive, "decision": {"by": "compensation"}}
    documents: list[Document] = [
        {"target": {"params": entry.params}},
        {"call": call, "target": {"params": target.params}},
    ]
    mask_documents(documents, catalog, [*_build_context(entry), *(_build_context(plan) if plan else ()), step_plan])
    return documents[0]["target"]["params"], documents[1]["target"]["params"]


def describe_steps(plan: Entry, catalog: Catalog) -> list[dict[str, Any]]:
    """Return the masked steps of `plan`. A step that has not started has its parameters' templates."""
    assert plan.saga
    steps = [(step, plan.saga.steps[step.id]) for step in plan.saga.plan.steps]
    documents: list[Document] = [
        {
            "call": {"reach_id": f"{plan.call.reach_id}.{step.id}", "tool": step.tool},
            "target": {"params": state.params or step.params},
        }
        for step, state in steps
    ]
    mask_documents(documents, catalog, _build_context(plan))
    return [
        {"id": step.id, "tool": step.tool, "effect": step.effect, "status": state.status, **document["target"]}
        for (step, state), document in zip(steps, documents, strict=True)
    ]


def describe_entry(entry: Entry, plan: Entry | None, catalog: Catalog) -> dict[str, Any]:
    """Return `entry` with sensitive values masked. `plan` is the entry of its plan if it is a step, and else None."""
    call, outcome = entry.call, entry.get_listed_outcome()
    progress = outcome.progress or (None if outcome.status == "ok" else entry.progress)
    masked: Document = {
        "user": call.user,
        "target": {"params": entry.params},
        "error": {"message": outcome.error and outcome.error.message},
        "progress": progress and progress.model_dump(),
        "saga": outcome.saga and outcome.saga.model_dump(),
        "approval": entry.approval and entry.approval.model_dump(),
    }
    # The plan may be purged a moment before its steps. Without it, no value of a step is known to be safe.
    withheld = [0] if call.is_step and plan is None else []
    mask_documents([masked], catalog, [*_build_context(entry), *(_build_context(plan) if plan else ())], withheld)
    return {
        "reach_id": call.reach_id,
        "id": call.id,
        "plan": get_root_id(call.reach_id) if call.is_step else None,
        "kind": entry.kind,
        "agent": call.agent,
        "user": masked["user"],
        "identity": call.identity.to_dict() if call.identity else None,
        "session": call.session,
        "purpose": call.purpose,
        "tool": call.tool,
        "version": call.version,
        "params": masked["target"]["params"],
        "rule": call.decision and call.decision.rule,
        "status": outcome.status,
        "error": masked["error"]["message"],
        "progress": masked["progress"],
        "saga": masked["saga"],
        "after": entry.saga and {step.id: step.after for step in entry.saga.plan.steps},
        "approvers": entry.approval_requirement and entry.approval_requirement.roles,
        "budgets": [budget.model_dump() for budget in entry.exceeded_budgets],
        "approval": masked["approval"],
        "undoes": call.undoes,
        "compensated": entry.is_compensated,
        "starts": entry.start_count,
        "created_at": entry.created_at,
        "not_before": entry.not_before,
        "expires_at": entry.timer_at if entry.state == "awaiting_approval" else None,
        "state_token": compute_state_token(entry),
    }
