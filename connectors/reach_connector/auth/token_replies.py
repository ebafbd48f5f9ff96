"""Interpret a token endpoint's replies for one user."""

from dataclasses import dataclass, field
from typing import Any

from reach.protocol.grants import MAX_TOKEN_LIFETIME_S
from reach_connector.auth.oauth2 import compute_usable_s

# These errors describe the client or the provider, so the user's stored tokens may still be valid.
CLIENT_ERRORS = (
    *("invalid_client", "unauthorized_client", "unsupported_grant_type", "invalid_scope", "invalid_target"),
    *("incorrect_client_credentials", "server_error", "temporarily_unavailable"),
)


@dataclass(frozen=True, slots=True)
class UserTokens:
    """Times are seconds since the epoch. The field names are stored."""

    access_token: str = field(repr=False)
    usable_until: float
    refresh_token: str | None = field(repr=False)
    expires_at: float
    """When neither token is valid any longer."""


def _parse_lifetime_s(value: Any) -> float:
    """Return `value` as seconds, or the maximum if it is absent or 0, which is how Keycloak says "never"."""
    try:
        lifetime_s = float(value)
    except TypeError, ValueError, OverflowError:
        return MAX_TOKEN_LIFETIME_S
    return lifetime_s if 0 < lifetime_s < MAX_TOKEN_LIFETIME_S else MAX_TOKEN_LIFETIME_S


def parse_token_reply(data: dict[str, Any], requested_at: float, sent_refresh_token: str | None) -> UserTokens:
    """Return the tokens in `data`. `sent_refresh_token` stays in use unless the reply replaces it."""
    lifetime_s = access_lifetime_s = _parse_lifetime_s(data.get("expires_in"))
    refresh_token = data.get("refresh_token") or sent_refresh_token
    if refresh_token:
        refresh_lifetime = data.get("refresh_expires_in", data.get("refresh_token_expires_in"))
        lifetime_s = max(lifetime_s, _parse_lifetime_s(refresh_lifetime))
    usable_until = requested_at + compute_usable_s(access_lifetime_s)
    return UserTokens(data["access_token"], usable_until, refresh_token, requested_at + lifetime_s)


def is_grant_rejected(status: int, data: Any) -> bool:
    """Return True if an error reply is about the user's token or code. GitHub sends errors with the status 200."""
    error = data.get("error") if isinstance(data, dict) else None
    return status in (200, 400, 403) and isinstance(error, str) and error not in CLIENT_ERRORS
