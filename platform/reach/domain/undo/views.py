"""What an administrator may see of an undo's preview, with sensitive values masked, and who may confirm it."""

from typing import Any

from reach.domain.access.actor import Actor
from reach.domain.access.authority import describe_actor
from reach.domain.catalog.state import Catalog
from reach.domain.history.filters import format_time
from reach.domain.ledger.views import describe_entry, mask_compensation, mask_text
from reach.domain.undo.preview import SessionPreview, WritePreview
from reach.protocol.errors import Forbidden
from reach.protocol.intent import get_root_id


def _mask_params(preview: WritePreview, catalog: Catalog) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the masked parameters of the write and of its compensation, which are empty if it has none."""
    if preview.target is None or preview.compensation is None:
        return describe_entry(preview.write, preview.plan, catalog)["params"], {}
    return mask_compensation(preview.write, preview.plan, preview.target, preview.compensation.sensitive, catalog)


def list_masked_names(preview: WritePreview, catalog: Catalog) -> set[str]:
    """Return the names that an undo must mask, since its records lack the context in which `preview` is masked."""
    write = preview.write
    names = {*(write.call.sensitive or ()), *((preview.compensation and preview.compensation.sensitive) or ())}
    originals = (write.params or {}, preview.target.params if preview.target else {})
    for params, masked in zip(originals, _mask_params(preview, catalog), strict=True):
        names.update(name for name, value in params.items() if name not in masked or masked[name] != value)
    return names


def mask_reason(reason: str, preview: SessionPreview, catalog: Catalog) -> str:
    for item in preview.writes:
        reason = mask_text(reason, item.write, item.plan, catalog)
    return reason


def _check_access(actor: Actor, preview: SessionPreview) -> str | None:
    # A team may not undo only its own writes, because another team's later write may depend on one.
    if actor.has_role("operator", *{service for item in preview.writes for service in item.services}):
        return None
    return (
        "An undo requires the role operator for every service of the session's writes and compensations; "
        f"{describe_actor(actor)}."
    )


def require_undo_access(actor: Actor, preview: SessionPreview) -> None:
    """Raise Forbidden unless `actor` may confirm `preview`."""
    if denial := _check_access(actor, preview):
        raise Forbidden(denial)


def describe_preview(preview: SessionPreview, viewer: Actor, catalog: Catalog) -> dict[str, Any]:
    """Return the part of `preview` that is in the scope of `viewer`."""
    writes = [item for item in preview.writes if viewer.has_role("viewer", *item.write.services)]
    return {
        "agent": preview.agent,
        "session": preview.session,
        "writes": [_describe_write(item, catalog) for item in writes],
        "hidden_count": len(preview.writes) - len(writes),
        "open": [
            {
                "reach_id": entry.call.reach_id,
                "id": entry.call.id,
                "tool": entry.call.tool,
                "status": entry.get_listed_outcome().status,
            }
            for entry in preview.open_entries
            if viewer.has_role("viewer", *entry.services)
        ],
        "refusal": preview.check_confirmable() or _check_access(viewer, preview),
        "state_token": preview.state_token,
        "next_after": preview.next_after,
    }


def _describe_write(preview: WritePreview, catalog: Catalog) -> dict[str, Any]:
    write, call, target = preview.write, preview.write.call, preview.target
    params, compensation_params = _mask_params(preview, catalog)
    # Only this reason can quote the write's values.
    is_reason_masked = preview.state == "no_compensation" and preview.reason
    return {
        "reach_id": call.reach_id,
        "id": call.id,
        "plan": get_root_id(call.reach_id) if call.is_step else None,
        "at": format_time(write.started_at or write.created_at),
        "identity": call.identity.to_dict() if call.identity else None,
        "tool": call.tool,
        "version": call.version,
        "params": params,
        "status": write.status,
        "state": preview.state,
        "reason": mask_text(str(preview.reason), write, preview.plan, catalog) if is_reason_masked else preview.reason,
        "compensation": target and {"tool": target.tool, "version": target.version, "params": compensation_params},
        "undo": write.undo_step and get_root_id(write.undo_step),
    }
