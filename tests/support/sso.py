"""Tokens from the Keycloak of `sso_platform`."""

import httpx2

from reach.dev.sso_realm import AGENT_CLIENT


def fetch_user_token(platform, username, client_id=AGENT_CLIENT, kind="access_token"):
    """Return a token for one of the realm's users."""
    env = platform.stack.platform_environment
    form = {
        "grant_type": "password",
        "client_id": client_id,
        "scope": "openid",
        "username": username,
        "password": env["SSO_USER_PASSWORD"],
    }
    response = httpx2.post(f"{env['REACH_OIDC__ISSUER']}/protocol/openid-connect/token", data=form, timeout=60)
    return response.raise_for_status().json()[kind]
