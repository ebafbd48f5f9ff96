"""Endpoints of `reach login` and `reach logout`.

The command sends the browser to the console's single sign-on with the digest of a secret verifier. The browser shows a
one-time code, which is valid only with that verifier. The browser can therefore be on another machine.
"""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from pydantic import ValidationError

from reach.protocol.errors import InvalidInput, describe_validation_error
from reach.protocol.intent import StrictModel
from reach.services.hub.api.principals import describe_actor_roles
from reach.services.hub.auth import ViewerOrApprover
from reach.services.hub.browser_sign_in import get_browser_sign_in
from reach.services.hub.console.dependencies import Sessions
from reach.services.hub.request_bodies import read_body

router = APIRouter(prefix="/v1", tags=["principals"])
MAX_BODY_BYTES = 1024


class LoginCode(StrictModel):
    code: str
    verifier: str


@router.get("/login")
async def get_login_url(request: Request, challenge: Annotated[str, Query(pattern="^[0-9a-f]{64}$")]) -> dict[str, str]:
    """Return the address at which a person signs in. `challenge` is the hex SHA-256 of a verifier. Needs no key."""
    return {"url": f"{get_browser_sign_in(request).hub_url}/console/sso?challenge={challenge}"}


@router.post("/login")
async def redeem_login_code(request: Request, sessions: Sessions) -> dict[str, Any]:
    """Exchange the `code` and the `verifier` in the body for a short-lived credential. Needs no key."""
    try:
        login = LoginCode.model_validate_json(await read_body(request, MAX_BODY_BYTES))
    except ValidationError as error:
        raise InvalidInput(describe_validation_error(error)) from None
    actor, credential = await sessions.redeem_login_code(login.code.strip(), login.verifier)
    assert actor.person
    expires_at = actor.person.expires_at
    return {"credential": credential, "expires_at": expires_at, "name": actor.name, **describe_actor_roles(actor)}


@router.delete("/login")
async def end_login(request: Request, sessions: Sessions, actor: ViewerOrApprover) -> dict[str, str]:
    """Invalidate the credential of this request."""
    if actor.person is None:
        raise InvalidInput("This is a key, not a credential from `reach login`; see `reach key revoke`.")
    credential = request.headers["authorization"].partition(" ")[2].strip()
    await sessions.revoke_session(await sessions.authenticate_login(credential))
    return {"signed_out": actor.name}
