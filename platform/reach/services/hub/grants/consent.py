"""The pages on which a user lets a connector call its backend for them.

A link passes through the agent and its model, so it authorizes nothing. Whoever opens it signs in, and must be the user
that it names. That browser then gets the PKCE verifier as a cookie, without which the callback is refused: a victim who
is sent the provider's URL cannot connect their account to someone else's grant.
"""

import asyncio
import secrets
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Annotated, Any
from urllib.parse import urlsplit

from authlib.oauth2.rfc7636 import create_s256_code_challenge
from fastapi import APIRouter, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, Response
from fastapi.routing import APIRoute
from jinja2 import Environment, PackageLoader, StrictUndefined
from yarl import URL

from reach.protocol.errors import Forbidden, InvalidInput, NotFound, ReachError, Unavailable, get_http_status
from reach.protocol.grants import Digest, Text
from reach.protocol.units import Name
from reach.services.hub.browser_sign_in import get_browser_sign_in
from reach.services.hub.state import Hub, HubState
from reach.storage.audit import write_audit_record
from reach.storage.database import Database
from reach.storage.grants import consent_links, tokens
from reach.storage.grants.consent_links import StoredLink

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; form-action 'none'; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
SIGNED_IN_PATH = "/consent/signed-in"
CODE_TTL_S = 600.0
REDEMPTION_TIMEOUT_S = 10.0
POLL_INTERVAL_S = 0.1
RETRY_HINT = "Ask the agent to try again, which gives you a new link."

_templates = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)


def _render_page(title: str, message: str, status: int = 200, **confirmation: Any) -> Response:
    content = _templates.get_template("consent.html").render(title=title, message=message, confirmation=confirmation)
    return HTMLResponse(content, status, HEADERS)


class _ConsentRoute(APIRoute):
    """A route whose errors are pages."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_page_request(request: Request) -> Response:
            try:
                return await handle(request)
            except RequestValidationError:
                return _render_page("Access was not granted", f"This link is malformed. {RETRY_HINT}", 400)
            except ReachError as error:
                return _render_page("Access was not granted", error.message, get_http_status(error))

        return handle_page_request


router = APIRouter(route_class=_ConsentRoute, include_in_schema=False)


def _build_redirect_uri(hub: HubState, service: str) -> str:
    # One for each service, so that a service's provider cannot pass off another provider's code as its own.
    return f"{hub.settings.url.rstrip('/')}/consent/callback/{service}"


def _get_cookie_name(state: str) -> str:
    return f"reach_consent_{state[:8]}"


async def _get_link(database: Database, link_id: str) -> StoredLink:
    link = await consent_links.find_link(database, link_id)
    if link is None:
        raise NotFound(f"This link has expired or has been used. {RETRY_HINT}")
    return link


@router.get(SIGNED_IN_PATH)
async def confirm_consent(request: Request, hub: Hub) -> Response:
    """Show the signed-in user what the link asks for, with a link to the backend's provider."""
    user, data = await get_browser_sign_in(request).finish(request)
    link = await _get_link(hub.database, data["link"])
    user_name = user.email or user.subject
    if user.key != link.key.identity_key:
        async with hub.database.connection() as connection:
            grant_id, services = link.key.compute_id(link.service), [link.service]
            await write_audit_record(
                connection, f"user:{user_name}", "grant.consent", grant_id, services=services, outcome="refused"
            )
        raise Forbidden(f"This link is for another user, and you are signed in as {user_name}.")
    state, verifier = secrets.token_hex(16), secrets.token_urlsafe(48)
    challenge, redirect_uri = create_s256_code_challenge(verifier), _build_redirect_uri(hub, link.service)
    await consent_links.start_authorization(hub.database, link.id, user, state, challenge)
    url = URL(link.authorization_url).update_query(
        response_type="code",
        redirect_uri=redirect_uri,
        state=state,
        code_challenge=challenge,
        code_challenge_method="S256",
    )
    message = f"The agent {link.key.agent} asks to use {link.service} as you, {user_name}."
    response = _render_page("Allow access?", message, url=str(url), host=url.host, scope=link.scope)
    response.set_cookie(
        _get_cookie_name(state),
        verifier,
        max_age=int(consent_links.LINK_TTL_S),
        path=urlsplit(redirect_uri).path,
        secure=redirect_uri.startswith("https:"),
        httponly=True,
        samesite="lax",
    )
    return response


@router.get("/consent/callback/{service}")
async def finish_consent(
    request: Request,
    hub: Hub,
    service: Name,
    state: Digest,
    code: Annotated[str, Query(max_length=8000)] = "",
    error: Text = "no code",
) -> Response:
    """Pass the provider's authorization code to the connector, and show whether it could redeem it."""
    verifier = request.cookies.get(_get_cookie_name(state), "")
    challenge = create_s256_code_challenge(verifier if verifier.isascii() else "")
    link = await consent_links.consume_link(hub.database, service, state, challenge)
    if link is None or link.subject is None:
        raise Forbidden(f"This request has expired, or was started in another browser. {RETRY_HINT}")
    if not code:
        raise InvalidInput(f"The provider answered: {error[:100]}. {RETRY_HINT}")
    await tokens.put_input_token(
        hub.database,
        service,
        link.key,
        link.public_key,
        {"code": code, "code_verifier": verifier, "redirect_uri": _build_redirect_uri(hub, service)},
        subject=link.subject,
        email=link.email,
        expires_at=time.time() + CODE_TTL_S,
    )
    grant_id = link.key.compute_id(service)
    async with hub.database.connection() as connection:
        detail = {"agent": link.key.agent, "subject": link.subject, "scope": link.scope}
        actor = f"user:{link.email or link.subject}"
        await write_audit_record(connection, actor, "grant.consent", grant_id, detail, services=[service])
    await _wait_for_redemption(hub.database, service, grant_id)
    return _render_page("Access granted", f"{link.key.agent} can now use {service} as you. You can close this page.")


async def _wait_for_redemption(database: Database, service: str, grant_id: str) -> None:
    """Return once the connector has stored tokens for the grant's code. Raise ReachError if it does not."""
    with suppress(TimeoutError):
        async with asyncio.timeout(REDEMPTION_TIMEOUT_S):
            while (grant := await tokens.read_grant(database, grant_id)).input_token:
                await asyncio.sleep(POLL_INTERVAL_S)
        if grant.tokens:
            return
        raise InvalidInput(f"The provider refused to give {service} a token. {RETRY_HINT}")
    raise Unavailable(f"The connector of {service} has not yet obtained a token. Ask the agent to try again.")


@router.get("/consent/{link_id}")
async def open_consent_link(request: Request, hub: Hub, link_id: Digest) -> Response:
    await _get_link(hub.database, link_id)
    return await get_browser_sign_in(request).start(SIGNED_IN_PATH, {"link": link_id})
