"""Signing in and out: with a key, with a one-time link, or through the identity provider."""

import time
from typing import Annotated, Any

from fastapi import Query, Request
from fastapi.responses import Response

from reach.domain.access.actor import Actor, Person, build_person_actor
from reach.domain.access.authority import Authority, require_authority
from reach.protocol.errors import Forbidden, ReachError, get_http_status
from reach.protocol.identity import Identity
from reach.services.hub.browser_sign_in import get_browser_sign_in
from reach.services.hub.console.dependencies import Form, Sessions, SignedIn, read_same_origin_form
from reach.services.hub.console.rendering import build_redirect, build_url, create_page_router, render_page
from reach.services.hub.console.sessions import LOGIN_CODE_TTL_S, SESSION_TTL_S, SessionManager
from reach.services.hub.refusal_log import record_refusal
from reach.services.hub.state import Hub, HubState
from reach.storage.audit import write_audit_record

router = create_page_router()
CALLBACK_PATH = "/console/sso/callback"
MAX_NEXT_CHARS = 1000  # A longer path would not fit in the cookie that carries it through the provider.


def _render_sign_in(request: Request, hub: HubState, next_path: str, status: int = 200, **values: Any) -> Response:
    # An absolute URL, because the provider returns to that host, and the flow's cookie must be there.
    sso_url = hub.browser_sign_in and build_url(f"{hub.browser_sign_in.hub_url}/console/sso", next=next_path)
    return render_page(request, "sign_in", status, next=next_path, sso_url=sso_url, **({"token": None} | values))


def _render_failure(request: Request, hub: HubState, next_path: str, error: ReachError) -> Response:
    record_refusal(request, error)
    return _render_sign_in(request, hub, next_path, get_http_status(error), error=error)


def _start_session(sessions: SessionManager, actor: Actor, next_path: str, *, is_secure: bool) -> Response:
    response = build_redirect(next_path if next_path.startswith("/console/") and actor.kind == "admin" else "/")
    cookie = sessions.issue_cookie(actor)
    response.set_cookie(
        sessions.cookie_name, cookie, max_age=SESSION_TTL_S, httponly=True, samesite="lax", secure=is_secure
    )
    return response


@router.get("/sign-in")
async def show_sign_in(request: Request, hub: Hub, link: str = "", next: str = "") -> Response:
    """Render the sign-in form. Only its POST redeems `link`, because browsers and chat clients prefetch links."""
    return _render_sign_in(request, hub, next, token=link)


@router.post("/sign-in")
async def sign_in(request: Request, hub: Hub, sessions: Sessions) -> Response:
    form = await read_same_origin_form(request)
    next_path = form.get("next", "")
    try:
        if "link" in form:
            actor = await sessions.redeem_link(form["link"])
        else:
            actor = request.scope["reach.actor"] = await hub.authenticator.authenticate_key(form.get("key", "").strip())
            require_authority(actor, Authority("viewer", ("approver",)))
    except ReachError as error:
        return _render_failure(request, hub, next_path, error)
    # Behind a proxy that terminates TLS, only the browser knows the scheme.
    is_secure = request.headers.get("origin", str(request.url)).startswith("https:")
    return _start_session(sessions, actor, next_path, is_secure=is_secure)


@router.get("/sso")
async def start_single_sign_on(
    request: Request, next: str = "", challenge: Annotated[str | None, Query(pattern="^[0-9a-f]{64}$")] = None
) -> Response:
    """Redirect to the provider. With the `challenge` of a `reach login`, the flow ends in a code, not in a session."""
    data = {"next": next if len(next.encode()) <= MAX_NEXT_CHARS else "", "challenge": challenge}
    return await get_browser_sign_in(request).start(CALLBACK_PATH, data)


async def _admit_person(request: Request, hub: HubState, identity: Identity) -> Actor:
    """Return the actor of `identity`, and record the sign-in. Raise Forbidden if none of its groups has a role."""
    assert hub.settings.oidc
    await hub.follower.catch_up()
    now = time.time()
    groups = tuple(group for group in identity.groups if group in hub.catalog.group_mappings)
    person = Person(identity.subject, identity.email, groups, int(now + hub.settings.oidc.session_ttl))
    actor = build_person_actor(person, hub.catalog, now)
    if actor is None:
        request.scope["reach.actor"] = f"user:{person.name}"
        raise Forbidden(f"No group of {person.name} has a role in Reach; see `reach admin group set`.")
    async with hub.database.connection() as connection:
        detail, services = {"groups": groups}, actor.get_services() or ()
        await write_audit_record(connection, actor, "sign_in", person.name, detail, services=services)
    return actor


@router.get("/sso/callback")
async def finish_single_sign_on(request: Request, hub: Hub, sessions: Sessions) -> Response:
    browser_sign_in = get_browser_sign_in(request)
    try:
        identity, data = await browser_sign_in.finish(request)
        actor = await _admit_person(request, hub, identity)
    except ReachError as error:
        return _render_failure(request, hub, "", error)
    if data["challenge"]:
        code = await sessions.issue_login_code(actor, data["challenge"])
        return render_page(request, "login_code", code=code, name=actor.name, minutes=LOGIN_CODE_TTL_S // 60)
    return _start_session(sessions, actor, data["next"], is_secure=browser_sign_in.is_secure)


@router.post("/sign-out")
async def sign_out(sessions: Sessions, session: SignedIn, _: Form) -> Response:
    await sessions.revoke_session(session)
    response = build_redirect("/console/sign-in")
    response.delete_cookie(sessions.cookie_name)
    return response
