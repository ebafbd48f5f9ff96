"""A grant's tokens: what the hub passes to a connector, and what the connector stores under a lease."""

from typing import Any

from reach.protocol.grants import GrantKey, GrantLease, GrantUpdate, StoredGrant, compute_digest
from reach.protocol.token_encryption import encrypt_tokens
from reach.storage.database import Database

# The expiry stays after a revocation, so the revoked access token, or an older one, is not accepted again.
PUT_INPUT_TOKEN = """
    insert into grants (
        id, service, client, agent, identity_key, subject, email, input_token, input_digest, input_expires_at, renew_at)
    values (
        %(id)s, %(service)s, %(client)s, %(agent)s, %(identity_key)s, %(subject)s, %(email)s, %(input_token)s,
        %(digest)s, to_timestamp(%(expires_at)s), now())
    on conflict (id) do update set
        email = excluded.email, input_token = excluded.input_token, input_digest = excluded.input_digest,
        input_expires_at = excluded.input_expires_at, renew_at = now(),
        granted_at = case when grants.tokens is null then now() else grants.granted_at end
    where grants.input_digest <> excluded.input_digest and grants.input_expires_at <= excluded.input_expires_at
"""
READ_GRANT = """
    select version, case when tokens_expire_at > now() then tokens end as tokens,
        case when input_expires_at > now() then input_token end as input_token
    from grants where id = %s
"""
TAKE_LEASE = """
    update grants set lease_nonce = %(nonce)s, lease_expires_at = now() + %(duration_s)s * interval '1 s'
    where id = %(id)s and version = %(version)s
        and (lease_nonce is null or lease_nonce = %(nonce)s or lease_expires_at <= now())
    returning version
"""
# The nonce stays, so that a repeat of the request succeeds. An expired lease counts until another worker takes it.
# Tokens that the provider has rejected count as revoked, so that the other replicas drop their copies.
STORE_TOKENS = """
    update grants set
        tokens = %(tokens)s, tokens_expire_at = now() + %(expires_in_s)s * interval '1 s',
        renew_at = now() + %(renew_in_s)s::float8 * interval '1 s', version = version + 1, lease_expires_at = now(),
        input_token = case when not %(is_input_spent)s then input_token end,
        revoked_at = case when %(tokens)s::text is null and tokens is not null then now() else revoked_at end
    where id = %(id)s and lease_nonce = %(nonce)s
    returning version
"""
REVOKE_UNSTORED_TOKENS = """
    insert into token_revocations (service, client, grant_id, tokens)
    select %(service)s, %(client)s, %(id)s, %(tokens)s
    where not exists (select from grants where id = %(id)s and tokens is not null)
"""


async def put_input_token(
    database: Database,
    service: str,
    key: GrantKey,
    public_key: str,
    input_token: dict[str, str],
    *,
    subject: str,
    email: str | None,
    expires_at: float,
) -> None:
    """Store `input_token` for the connector to redeem, unless the grant has had it or one that expires later."""
    grant_id = key.compute_id(service)
    row = {"id": grant_id, "service": service, "subject": subject, "email": email, "expires_at": expires_at}
    ciphertext = encrypt_tokens(public_key, grant_id, input_token)
    row |= {"input_token": ciphertext, "digest": compute_digest(input_token)}
    await database.execute(PUT_INPUT_TOKEN, row | key.model_dump())


async def read_grant(database: Database, grant_id: str) -> StoredGrant:
    """Return the unexpired tokens of `grant_id`. A grant that does not exist has none."""
    rows = await database.fetch_rows(READ_GRANT, [grant_id])
    return StoredGrant(**rows[0]) if rows else StoredGrant()


async def take_lease(database: Database, service: str, lease: GrantLease) -> int | None:
    """Return the grant's version, or None if it is not `lease.version` or another worker holds the lease."""
    rows = await database.fetch_rows(TAKE_LEASE, {"id": lease.key.compute_id(service), **lease.model_dump()})
    return rows[0]["version"] if rows else None


async def store_tokens(database: Database, service: str, update: GrantUpdate) -> int | None:
    """Apply `update` and return the new version, or None if its lease is lost.

    Tokens that arrive after their grant was revoked are queued for revocation at the provider.
    """
    arguments: dict[str, Any] = {"id": update.key.compute_id(service), "service": service, "client": update.key.client}
    arguments |= update.model_dump()
    rows = await database.fetch_rows(STORE_TOKENS, arguments)
    if update.tokens and not rows:
        await database.execute(REVOKE_UNSTORED_TOKENS, arguments)
    return rows[0]["version"] if rows else None
