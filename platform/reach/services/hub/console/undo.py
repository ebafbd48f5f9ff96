"""The page that previews and confirms the undo of a session."""

from fastapi import Request
from fastapi.responses import Response

from reach.protocol.intent import CallId
from reach.protocol.units import Name
from reach.services.hub.api import undo
from reach.services.hub.console.actions import ActionReport, render_confirmation, submit_action
from reach.services.hub.console.dependencies import Form, SignedInOperator, SignedInViewer
from reach.services.hub.console.rendering import build_url, create_page_router
from reach.services.hub.state import Hub

router = create_page_router()


@router.get("/undo")
async def show_undo(
    request: Request, hub: Hub, viewer: SignedInViewer, agent: Name, session: CallId, after: CallId | None = None
) -> Response:
    preview = await undo.preview_undo(hub, viewer, agent, session, after)
    return render_confirmation(
        request, "confirm_undo", build_url("/console/trace", id=session), preview=preview, refusal=preview["refusal"]
    )


@router.post("/undo")
async def confirm_undo(
    request: Request,
    hub: Hub,
    operator: SignedInOperator,
    form: Form,
    agent: Name,
    session: CallId,
    after: CallId | None = None,
) -> Response:
    async def perform_action() -> ActionReport:
        fields = {"agent": agent, "session": session, "after": after}
        reply = await undo.confirm_undo(hub, operator, undo.UndoConfirmation.model_validate(form | fields))
        return ActionReport(f"Started the undo of the session {session}.", reply["changed"])

    # The page of the undo then shows each write's progress, and links to the older writes.
    return await submit_action(
        request,
        form,
        build_url("/console/undo", agent=agent, session=session, after=after),
        perform_action,
        lambda: show_undo(request, hub, operator, agent, session, after),
    )
