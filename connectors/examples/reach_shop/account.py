"""A Python connector that calls the ERP with each user's own token. Only `reach dev --sso` runs it."""

import os

import aiohttp
from pydantic import BaseModel, Field

from reach_connector import AuthExpired, CallContext, Connector

connector = Connector("shop_account", version="1.0.0", endpoint="http://127.0.0.1:8100")
ISSUER = os.environ.get("REACH_OIDC__ISSUER", "http://127.0.0.1:8180/realms/reach")
USER_AUTH = {
    "type": "oauth2",
    "on_behalf_of": "user",
    "token_url": f"{ISSUER}/protocol/openid-connect/token",
    "revocation_url": f"{ISSUER}/protocol/openid-connect/revoke",
    "client_id": "shop-connector",
    "client_secret_env": "SHOP_CLIENT_SECRET",
    "params": {"audience": "shop-erp", "requested_token_type": "urn:ietf:params:oauth:token-type:refresh_token"},
}


class Account(BaseModel):
    username: str = Field(description="The user whose token the ERP received.")
    client: str = Field(description="The OAuth client to which that token was issued.")


@connector.tool("account.query", effect="read", group="account", auth=USER_AUTH, examples=["who am I in the ERP"])
async def get_account(ctx: CallContext) -> Account:
    """Show the signed-in user's own account in the ERP."""
    headers = {"Authorization": f"Bearer {ctx.backend_token}"}
    async with aiohttp.request("GET", f"{connector.endpoint}/me", headers=headers) as reply:
        if reply.status == 401:
            raise AuthExpired("The ERP rejected the user's token.")
        reply.raise_for_status()
        return Account.model_validate(await reply.json())
