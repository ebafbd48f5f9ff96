"""FastAPI dependencies through which a page requires a session, an administrator or a CSRF-checked form."""

from hmac import compare_digest
from typing import Annotated, Any
from urllib.parse import parse_qsl

from fastapi import Depends, Request

from reach.domain.access.actor import Actor
from reach.domain.access.authority import Authority, require_authority
from reach.protocol import limits
from reach.protocol.errors import Forbidden
from reach.services.hub.console.sessions import ConsoleSession, SessionManager
from reach.services.hub.request_bodies import read_body

CROSS_SITE_MESSAGE = "That form did not come from this console, so nothing was done. Reload the page and try again."


async def _get_session_manager(request: Request) -> SessionManager:
    sessions: SessionManager = request.app.state.console_sessions
    return sessions


Sessions = Annotated[SessionManager, Depends(_get_session_manager)]


async def _authenticate_session(request: Request, sessions: Sessions) -> ConsoleSession:
    request.state.session = session = await sessions.authenticate_cookie(request.cookies.get(sessions.cookie_name, ""))
    request.scope["reach.actor"] = session.identity
    return session


SignedIn = Annotated[ConsoleSession, Depends(_authenticate_session)]


def _require_signed_in(authority: Authority) -> Any:
    async def check_authority(session: SignedIn) -> Actor:
        if session.identity.kind != "admin":
            raise Forbidden("This page is for administrators. An approver has access to the approvals page only.")
        return require_authority(session.identity, authority)

    return Depends(check_authority)


async def read_same_origin_form(request: Request) -> dict[str, str]:
    """Return the non-empty form fields of `request`. Raise Forbidden if it comes from another origin.

    SameSite cookies are not enough: another port or subdomain counts as the same site.
    """
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site not in (None, "same-origin"):
        raise Forbidden(CROSS_SITE_MESSAGE)
    # Over plain HTTP, browsers send Sec-Fetch-Site only to loopback addresses.
    if site is None and origin is not None and origin.partition("://")[2] != request.headers.get("host"):
        raise Forbidden(CROSS_SITE_MESSAGE)
    return dict(parse_qsl((await read_body(request, limits.INTENT_BYTES)).decode(errors="replace")))


async def _read_session_form(request: Request, session: SignedIn) -> dict[str, str]:
    fields = await read_same_origin_form(request)
    if not compare_digest(fields.pop("form_token", "").encode(), session.form_token.encode()):
        raise Forbidden(CROSS_SITE_MESSAGE)
    return fields


# A role for any one service passes these three, so the page must apply the actor's scope.
SignedInViewer = Annotated[Actor, _require_signed_in(Authority("viewer"))]
SignedInOperator = Annotated[Actor, _require_signed_in(Authority("operator"))]
SignedInTeamAdmin = Annotated[Actor, _require_signed_in(Authority("admin"))]
SignedInPlatformViewer = Annotated[Actor, _require_signed_in(Authority("viewer", platform_wide=True))]
SignedInPlatformOperator = Annotated[Actor, _require_signed_in(Authority("operator", platform_wide=True))]
SignedInAdmin = Annotated[Actor, _require_signed_in(Authority("admin", platform_wide=True))]
Form = Annotated[dict[str, str], Depends(_read_session_form)]
