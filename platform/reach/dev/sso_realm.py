"""The Keycloak realm of `reach dev --sso`: OAuth clients for the console and the shop, and a user for each role."""

from typing import Any

import httpx2

from reach.dev import keycloak

REALM = "reach"
AUDIENCE = "reach"
CONSOLE_CLIENT = "reach-console"
AGENT_CLIENT = "shop-assistant"
CONNECTOR_CLIENT = "shop-connector"
BACKEND_CLIENT = "shop-erp"
# Keycloak ignores the port of a loopback redirect URI, so the realm does not depend on the stack's ports.
LOOPBACK_REDIRECT_URIS = ["http://127.0.0.1/*", "http://localhost/*"]
GROUPS_BY_USERNAME = {
    "support-1": ["support"],
    "support-2": ["support"],
    "guest": [],
    "finance": ["finance"],
    "viewer": ["reach-viewers"],
    "shop-operator": ["shop-operators"],
    "admin": ["reach-admins"],
}
GROUP_MAPPINGS = [
    {"group": "reach-admins", "admin_role": "admin"},
    {"group": "reach-viewers", "admin_role": "viewer"},
    {"group": "shop-operators", "admin_role": "operator", "services": ["shop"]},
    {"group": "finance", "roles": ["finance"]},
]


def _build_mapper(name: str, mapper_type: str, config: dict[str, str]) -> dict[str, Any]:
    config = {"access.token.claim": "true", **config}
    return {"name": name, "protocol": "openid-connect", "protocolMapper": mapper_type, "config": config}


def build_client(client_id: str, audiences: list[str], **fields: Any) -> dict[str, Any]:
    groups = {"claim.name": "groups", "full.path": "false", "id.token.claim": "true"}
    mappers = [_build_mapper("groups", "oidc-group-membership-mapper", groups)]
    for audience in audiences:
        key = "included.custom.audience" if audience == AUDIENCE else "included.client.audience"
        mappers.append(_build_mapper(f"audience {audience}", "oidc-audience-mapper", {key: audience}))
    return {"clientId": client_id, "redirectUris": LOOPBACK_REDIRECT_URIS, "protocolMappers": mappers, **fields}


def _build_user(username: str, groups: list[str], password: str) -> dict[str, Any]:
    return {
        "username": username,
        "enabled": True,
        "email": f"{username}@example.com",
        "emailVerified": True,
        "firstName": username,
        "lastName": "example",
        "groups": groups,
        "realmRoles": ["offline_access"],
        "credentials": [{"type": "password", "value": password}],
    }


def build_realm(user_password: str, console_secret: str, connector_secret: str) -> dict[str, Any]:
    """Return the realm in the representation of Keycloak's admin API."""
    groups = sorted({group for groups in GROUPS_BY_USERNAME.values() for group in groups})
    return {
        "realm": REALM,
        "enabled": True,
        "groups": [{"name": group} for group in groups],
        "users": [_build_user(username, groups, user_password) for username, groups in GROUPS_BY_USERNAME.items()],
        "clients": [
            build_client(CONSOLE_CLIENT, [], secret=console_secret),
            # Keycloak exchanges a token only for a client that is in the token's audience.
            build_client(AGENT_CLIENT, [AUDIENCE, CONNECTOR_CLIENT], publicClient=True, directAccessGrantsEnabled=True),
            build_client(
                CONNECTOR_CLIENT,
                [BACKEND_CLIENT],
                secret=connector_secret,
                attributes={
                    "standard.token.exchange.enabled": "true",
                    "standard.token.exchange.enableRefreshRequestedTokenType": "SAME_SESSION",
                },
            ),
            {"clientId": BACKEND_CLIENT, "standardFlowEnabled": False},
        ],
    }


def open_admin_client(keycloak_url: str, admin_password: str) -> httpx2.Client:
    """Return a client of Keycloak's admin API, whose paths start at `/admin/realms`. Its token lasts one minute."""
    form = {
        "grant_type": "password",
        "client_id": "admin-cli",
        "username": keycloak.ADMIN_USERNAME,
        "password": admin_password,
    }
    token_url = f"{keycloak_url}/realms/master/protocol/openid-connect/token"
    token = httpx2.post(token_url, data=form, timeout=60, trust_env=False).raise_for_status().json()["access_token"]
    headers = {"Authorization": f"Bearer {token}"}
    return httpx2.Client(base_url=f"{keycloak_url}/admin/realms", headers=headers, timeout=120, trust_env=False)


def ensure_realm(keycloak_url: str, admin_password: str, realm: dict[str, Any]) -> str:
    """Create `realm` unless it exists, and return its issuer URL."""
    with open_admin_client(keycloak_url, admin_password) as admin:
        response = admin.post("", json=realm)
        if response.status_code != httpx2.codes.CONFLICT:
            response.raise_for_status()
    return f"{keycloak_url}/realms/{REALM}"


def _open_hub_client(hub_url: str, admin_key: str) -> httpx2.Client:
    headers = {"Authorization": f"Bearer {admin_key}"}
    return httpx2.Client(base_url=hub_url, headers=headers, timeout=60, trust_env=False)


def bind_agent_client(hub_url: str, admin_key: str, agent: str) -> None:
    """Let the tokens of AGENT_CLIENT act as `agent`, unless some agent has an OAuth client already."""
    with _open_hub_client(hub_url, admin_key) as hub:
        agents = hub.get("/v1/principals", params={"kind": "agent"}).raise_for_status().json()
        if not any(principal["oauth_clients"] for principal in agents):
            hub.patch(f"/v1/principals/{agent}", json={"oauth_clients": [AGENT_CLIENT]}).raise_for_status()


def install_group_mappings(hub_url: str, admin_key: str) -> None:
    """Give the realm's groups their roles in Reach, unless some group has roles already."""
    with _open_hub_client(hub_url, admin_key) as hub:
        if not hub.get("/v1/groups").raise_for_status().json():
            for mapping in GROUP_MAPPINGS:
                hub.put("/v1/groups", json=mapping).raise_for_status()
