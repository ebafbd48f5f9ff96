"""Endpoints that preview and confirm the undo of a session."""

import asyncio
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import Field

from reach.domain.access.actor import Actor
from reach.domain.undo.preview import SessionPreview
from reach.domain.undo.views import describe_preview, mask_reason, require_undo_access
from reach.protocol.errors import NotFound
from reach.protocol.intent import CallId
from reach.protocol.units import Name
from reach.services.hub.api.actions import Action
from reach.services.hub.auth import Operator, Viewer
from reach.services.hub.request_bodies import BoundedRoute
from reach.services.hub.state import Hub, HubState
from reach.storage.ledger.undo import SessionUndo

router = APIRouter(tags=["ledger"], route_class=BoundedRoute)
AFTER_DESCRIPTION = "The `next_after` of the previous page, which has the newer writes."


class UndoConfirmation(Action):
    agent: Name
    session: CallId
    after: CallId | None = Field(default=None, description=AFTER_DESCRIPTION)
    expected_state: CallId = Field(
        description="The `state_token` of the preview. If it is outdated, the response is 409."
    )


def _create_session_undo(hub: HubState) -> SessionUndo:
    defaults = hub.settings.build_decision_defaults()
    return SessionUndo(hub.ledger, hub.catalog, defaults, hub.signer.keyring.platform_key)


async def _load_preview(hub: HubState, actor: Actor, agent: str, session: str, after: str | None) -> SessionPreview:
    """Raise NotFound if the session has no write that `actor` may see."""
    preview = await _create_session_undo(hub).load_preview(agent, session, after)
    entries = [*(item.write for item in preview.writes), *preview.open_entries]
    if not (after or any(actor.has_role("viewer", *entry.services) for entry in entries)):
        raise NotFound(
            f"The ledger has no write of {agent} in the session {session!r} that may be in effect. "
            f"It keeps a write for {hub.settings.retention.ledger / 86_400:g} days."
        )
    return preview


@router.get("/v1/undo")
async def preview_undo(
    hub: Hub,
    viewer: Viewer,
    agent: Name,
    session: CallId,
    after: Annotated[CallId | None, Query(description=AFTER_DESCRIPTION)] = None,
) -> dict[str, Any]:
    """List a session's writes, newest first, each with its compensation or the reason why it has none."""
    preview = await _load_preview(hub, viewer, agent, session, after)
    # Masking large payloads is slow, and must not delay the hub's claims and leases.
    view = await asyncio.to_thread(describe_preview, preview, viewer, hub.catalog.copy())
    return view | {"retention_s": hub.settings.retention.ledger}


@router.post("/v1/undo")
async def confirm_undo(hub: Hub, operator: Operator, confirmation: UndoConfirmation) -> dict[str, Any]:
    """Start the compensations of one previewed page. `plans` has the reach_ids of the plans that run them."""
    preview = await _load_preview(hub, operator, confirmation.agent, confirmation.session, confirmation.after)
    check_access = partial(require_undo_access, operator)
    check_access(preview)
    reason = confirmation.reason and await asyncio.to_thread(
        mask_reason, confirmation.reason, preview, hub.catalog.copy()
    )
    result = await _create_session_undo(hub).confirm_preview(
        preview, confirmation.expected_state, operator, reason, check_access
    )
    return {"plans": result.plan_ids, "changed": result.changed}
