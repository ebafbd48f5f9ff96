"""Endpoints for end users: the exchange of a token for an assertion, and OAuth discovery (RFC 9728)."""

import re
import time
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from reach.protocol.errors import InvalidInput, NotFound, Unauthenticated
from reach.protocol.intent import StrictModel
from reach.services.hub.auth import Agent
from reach.services.hub.request_bodies import BoundedRoute
from reach.services.hub.responses import handle_error
from reach.services.hub.state import Hub, get_hub

router = APIRouter(tags=["identity"], route_class=BoundedRoute)
METADATA_PATH = "/.well-known/oauth-protected-resource"
# Besides the hub as a whole. An MCP client compares the resource with the URL that it was given.
RESOURCE_PATHS = ("/mcp", "/mcp/direct")
NO_PROVIDER_MESSAGE = "The hub has no identity provider; set oidc.issuer and oidc.audience."


class TokenExchange(StrictModel):
    token: str = Field(repr=False, description="The user's access token, from an OAuth client bound to this agent.")


@router.post("/v1/assertions")
async def create_assertion(hub: Hub, agent: Agent, exchange: TokenExchange) -> dict[str, Any]:
    """Verify a user's access token, and return the assertion with which this agent's intents act for that user."""
    if hub.users is None:
        raise InvalidInput(NO_PROVIDER_MESSAGE, code="no_provider")
    caller = await hub.users.authenticate_token(exchange.token, agent.name)
    return {
        "assertion": caller.assertion,
        "expires_in": round(caller.expires_at - time.time(), 3),
        "identity": caller.identity.to_dict(),
        "identity_key": caller.identity.key,
    }


@router.get(METADATA_PATH + "{path:path}", include_in_schema=False)
async def get_resource_metadata(hub: Hub, response: Response, path: str) -> dict[str, Any]:
    """Tell an OAuth client which provider issues tokens for the resource at `path`."""
    if hub.oidc is None:
        raise NotFound(NO_PROVIDER_MESSAGE)
    if path not in ("", *RESOURCE_PATHS):
        raise NotFound(f"The protected resources are the hub itself, {' and '.join(RESOURCE_PATHS)}.")
    response.headers["Access-Control-Allow-Origin"] = "*"
    return {
        "resource": hub.settings.url.rstrip("/") + path,
        "resource_name": "Reach",
        # A client compares this with the provider's own spelling, trailing slash included.
        "authorization_servers": [(await hub.oidc.get_metadata())["issuer"]],
        "bearer_methods_supported": ["header"],
        "scopes_supported": hub.oidc.settings.scope.split(),
    }


async def handle_unauthenticated(request: Request, error: Exception) -> Response:
    """Return the 401 response for `error`, with the challenge of RFC 6750 that starts an OAuth client's sign-in."""
    assert isinstance(error, Unauthenticated)
    settings, response = (await get_hub(request)).settings, await handle_error(request, error)
    parameters = {"realm": "reach"}
    if "authorization" in request.headers:
        parameters |= {"error": "invalid_token", "error_description": error.message}
    if settings.oidc:
        # From the settings, since a proxy changes the scheme and the host, and a caller controls the Host header.
        path = request.url.path if request.url.path in RESOURCE_PATHS else ""
        parameters["resource_metadata"] = settings.url.rstrip("/") + METADATA_PATH + path
        parameters["scope"] = settings.oidc.scope
    quoted = (f'{name}="{re.sub(r"[^ !#-\[\]-~]", "", value)}"' for name, value in parameters.items())
    response.headers["WWW-Authenticate"] = f"Bearer {', '.join(quoted)}"
    return response
