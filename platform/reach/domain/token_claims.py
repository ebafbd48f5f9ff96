"""Checks and reads the claims of an identity provider's token, once its signature is verified.

Every function raises Unauthenticated with the reason, which quotes nothing from the token.
"""

from collections.abc import Mapping
from typing import Any

from reach.protocol.errors import Unauthenticated
from reach.protocol.identity import Identity

Claims = Mapping[str, Any]
# How far the provider's clock may be ahead of the hub's.
CLOCK_SKEW_S = 60.0
MAX_SUBJECT_CHARS = 255  # OpenID Connect's limit.
# RFC 9068 and Cognito; Keycloak, Auth0 and Entra ID 2.0; Entra ID 1.0; Okta.
CLIENT_CLAIMS = ("client_id", "azp", "appid", "cid")


def _is_timestamp(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 2**53


def _is_printable_text(value: Any) -> bool:
    return isinstance(value, str) and value.isprintable() and bool(value)


def check_claims(claims: Claims, issuer: str, audience: str, now: float) -> None:
    """Check that `claims` are from `issuer`, for `audience`, and valid at `now`."""
    if claims.get("iss") != issuer:
        raise Unauthenticated(f"The token's issuer is not {issuer}.", code="wrong_issuer")
    audiences = claims.get("aud")
    if audience not in (audiences if isinstance(audiences, list) else [audiences]):
        raise Unauthenticated(f"The token's audience does not include {audience}.", code="wrong_audience")
    if not _is_timestamp(claims.get("exp")) or not _is_timestamp(claims.get("nbf", 0)):
        raise Unauthenticated("The token has no valid exp or nbf claim.", code="malformed_token")
    if claims["exp"] <= now:
        raise Unauthenticated("The token has expired.", code="token_expired")
    if claims.get("nbf", 0) > now + CLOCK_SKEW_S:
        raise Unauthenticated("The token is not valid yet.", code="token_not_yet_valid")


def check_access_token(claims: Claims) -> None:
    """Refuse an ID, refresh or logout token, and a token that is valid only with a proof of possession."""
    # Keycloak states the kind in `typ`, and Cognito in `token_use`. Elsewhere only an ID token has a nonce or an
    # access token's hash, and no scope.
    kind = str(claims.get("typ") or claims.get("token_use") or "").lower()
    has_id_claims = ("nonce" in claims or "at_hash" in claims) and not ("scope" in claims or "scp" in claims)
    if kind in ("id", "refresh", "offline", "logout") or "events" in claims or has_id_claims:
        raise Unauthenticated("The token is not an access token, but an ID token or the like.", code="wrong_token_type")
    if "cnf" in claims:
        raise Unauthenticated("The token is bound to a client's key; send a bearer token.", code="wrong_token_type")


def read_client_id(claims: Claims) -> str:
    """Return the OAuth client to which the token was issued."""
    client_id = next((claims[name] for name in CLIENT_CLAIMS if name in claims), None)
    if not _is_printable_text(client_id):
        message = f"The token names no OAuth client in any of {', '.join(CLIENT_CLAIMS)}."
        raise Unauthenticated(message, code="malformed_token")
    return str(client_id)


def read_identity(claims: Claims, groups_claim: str) -> Identity:
    """Return the user of checked `claims`. `groups_claim` is a claim's name, or else a dotted path."""
    subject, email = claims.get("sub"), claims.get("email")
    if not _is_printable_text(subject) or len(str(subject)) > MAX_SUBJECT_CHARS:
        raise Unauthenticated("The token has no valid sub claim.", code="malformed_token")
    is_verified = claims.get("email_verified") in (True, "true") and _is_printable_text(email)
    return Identity(claims["iss"], str(subject), email if is_verified else None, _read_groups(claims, groups_claim))


def _read_groups(claims: Claims, groups_claim: str) -> tuple[str, ...]:
    # An incomplete list is an error, since its user would escape the deny rules of the omitted groups.
    references = claims.get("_claim_names")
    if (isinstance(references, dict) and groups_claim in references) or claims.get("hasgroups"):
        message = f"The provider left {groups_claim} out of the token; have it send only this application's groups."
        raise Unauthenticated(message, code="groups_omitted")
    value: Any = claims
    for name in [groups_claim] if groups_claim in claims else groups_claim.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    groups = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(group, str) and "\0" not in group for group in groups):
        raise Unauthenticated(f"The token's {groups_claim} claim is not a list of names.", code="malformed_token")
    return tuple(sorted(set(groups)))
