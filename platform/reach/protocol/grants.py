"""The HTTP bodies with which a connector stores its users' backend tokens at the hub.

Every token in them is a JWE that only the connector can decrypt.
"""

import hashlib
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from reach.protocol import json_codec
from reach.protocol.units import Name

# A worker uses its cached tokens for this long after it last learned of revocations.
MAX_SYNC_AGE_S = 60.0
MAX_TOKEN_LIFETIME_S = 90 * 86_400.0

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
Text = Annotated[str, Field(max_length=2000, pattern=r"^[^\x00]*$")]
EncryptedText = Annotated[str, Field(max_length=100_000, pattern=r"^[A-Za-z0-9_.-]+$")]
Lifetime = Annotated[float, Field(ge=0, le=MAX_TOKEN_LIFETIME_S)]


def compute_digest(*parts: object) -> str:
    return hashlib.sha256(json_codec.encode(parts)).hexdigest()[:32]


class GrantClient(BaseModel):
    """One OAuth client of a service."""

    id: Digest
    public_key: str = Field(pattern=r"^[A-Za-z0-9_-]{43}$", description="The `x` of an X25519 JWK.")
    scope: Text = ""
    authorization_url: str | None = Field(
        default=None,
        max_length=4000,
        pattern=r"^https?://[!-~]+$",
        description="With the client's fixed query parameters. None for token exchange.",
    )


class GrantKey(BaseModel):
    """Identifies a grant within one service."""

    model_config = ConfigDict(frozen=True)

    client: Digest
    agent: Name
    identity_key: Digest

    def compute_id(self, service: str) -> str:
        return compute_digest(service, self.client, self.agent, self.identity_key)


class StoredGrant(BaseModel):
    version: int = 0
    tokens: EncryptedText | None = None
    input_token: EncryptedText | None = Field(
        default=None, description="The user's access token to exchange, or an authorization code to redeem."
    )


class GrantLease(BaseModel):
    """A request for the exclusive right to replace the tokens of `version`."""

    key: GrantKey
    version: int = Field(ge=0, lt=2**63)
    nonce: Digest
    duration_s: float = Field(ge=0, le=60, description="0 releases the lease.")


class GrantUpdate(BaseModel):
    """Replaces a grant's tokens, and releases the lease `nonce`."""

    key: GrantKey
    nonce: Digest
    tokens: EncryptedText | None = None
    expires_in_s: Lifetime = 0
    renew_in_s: Lifetime | None = Field(default=None, description="When to renew them if the user has an open call.")
    is_input_spent: bool = False


class GrantVersion(BaseModel):
    version: int | None = Field(default=None, description="None if the request lost to another, or to a revocation.")


class ConsentLink(BaseModel):
    url: str


class DueGrant(BaseModel):
    key: GrantKey
    version: int


class TokenRevocation(BaseModel):
    """The tokens of a revoked grant, for the connector to revoke at their provider."""

    id: Digest
    client: Digest
    grant_id: Digest
    tokens: EncryptedText


class GrantSyncRequest(BaseModel):
    clients: list[GrantClient] = Field(max_length=100)
    finished_revocations: list[Digest] = Field(default=[], max_length=1000)


class GrantSyncReply(BaseModel):
    revoked_versions: dict[str, int] = Field(description="By grant id. Cached tokens of another version are revoked.")
    due_grants: list[DueGrant]
    revocations: list[TokenRevocation]
