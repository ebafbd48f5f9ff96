"""The one ERP endpoint that takes a user's own access token instead of the shared one."""

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler
from joserfc import jwt
from joserfc.errors import JoseError
from joserfc.jwk import KeySet

AUDIENCE = "shop-erp"


def build_account_handler(issuer: str) -> Handler:
    """Return a handler that names the user of the request's token, which the realm `issuer` must have signed."""
    required_claims = jwt.JWTClaimsRegistry(
        iss={"essential": True, "value": issuer}, aud={"essential": True, "value": AUDIENCE}, exp={"essential": True}
    )

    async def get_account(request: web.Request) -> web.Response:
        timeout = aiohttp.ClientTimeout(total=5)
        async with aiohttp.request("GET", f"{issuer}/protocol/openid-connect/certs", timeout=timeout) as reply:
            keys = KeySet.import_key_set(await reply.json())
        try:
            claims = jwt.decode(request.headers.get("Authorization", "").removeprefix("Bearer "), keys).claims
            required_claims.validate(claims)
        except JoseError, ValueError:
            return web.json_response({"error": f"This needs a user's access token for {AUDIENCE}."}, status=401)
        return web.json_response({"username": claims["preferred_username"], "client": claims["azp"]})

    return get_account
