"""Listing, revocation and expiry of grants."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from psycopg.rows import dict_row

from reach.domain.access.actor import Actor
from reach.storage.audit import write_audit_record
from reach.storage.database import Database
from reach.storage.grants.clients import REVOCATION_WINDOW_S

# A null argument does not restrict.
IS_ACCESSIBLE = """
    (%(identity_key)s::text is null or identity_key = %(identity_key)s)
    and (%(services)s::text[] is null or grants.service = any(%(services)s))
"""
EXPIRES_AT = """greatest(
    case when tokens is not null then tokens_expire_at end,
    case when input_token is not null then input_expires_at end)"""
LIST_GRANTS = f"""
    select grants.id, grants.service, agent, subject, email, scope,
        case when authorization_url is null then 'exchange' else 'consent' end as type,
        extract(epoch from granted_at)::float8 as granted_at, extract(epoch from {EXPIRES_AT})::float8 as expires_at
    from grants join grant_clients as clients on (clients.service, clients.id) = (grants.service, grants.client)
    where {IS_ACCESSIBLE} and {EXPIRES_AT} > now() and grants.id > %(after)s
        and (%(service)s::text is null or grants.service = %(service)s)
        and (%(agent)s::text is null or agent = %(agent)s)
        and (%(user)s::text is null or subject = %(user)s or lower(email) = lower(%(user)s))
    order by grants.id limit %(limit)s
"""
LOCK_GRANT = f"""
    select id, service, agent, subject, email from grants
    where {IS_ACCESSIBLE} and id = %(id)s and (tokens is not null or input_token is not null) for update
"""
QUEUE_REVOCATION = """
    insert into token_revocations (service, client, grant_id, tokens)
    select service, client, id, tokens from grants where id = %s and tokens is not null
"""
# Clearing the lease makes a renewal that is under way fail to store its tokens.
REVOKE_GRANT = """
    update grants set
        tokens = null, input_token = null, renew_at = null, lease_nonce = null, version = version + 1,
        revoked_at = now()
    where id = %s
"""
DELETE_EXPIRED = (
    "update grants set input_token = null where input_token is not null and input_expires_at < now()",
    "update grants set tokens = null where tokens is not null and tokens_expire_at < now()",
    f"""delete from grants
    where tokens is null and input_expires_at < now() and coalesce(lease_expires_at, '-infinity') < now()
        and coalesce(revoked_at, '-infinity') < now() - interval '{REVOCATION_WINDOW_S:g} s'""",
    "delete from consent_links where expires_at < now()",
    "delete from token_revocations where created_at < now() - interval '7 days'",
    """delete from grant_clients as clients where seen_at < now() - interval '7 days'
        and not exists (select from grants where (service, client) = (clients.service, clients.id))""",
)


@dataclass(frozen=True)
class GrantAccess:
    """The grants that a caller may reach: those of one user, or of some services. None does not restrict."""

    identity_key: str | None
    services: Collection[str] | None

    def to_arguments(self) -> dict[str, Any]:
        return {"identity_key": self.identity_key, "services": None if self.services is None else list(self.services)}


async def list_grants(
    database: Database,
    access: GrantAccess,
    *,
    service: str | None,
    agent: str | None,
    user: str | None,
    after: str,
    limit: int,
) -> list[dict[str, Any]]:
    """Return the grants that hold a token, in order of id. `user` is a subject or an e-mail address."""
    filters = {"service": service, "agent": agent, "user": user, "after": after, "limit": limit}
    return await database.fetch_rows(LIST_GRANTS, access.to_arguments() | filters)


async def revoke_grant(
    database: Database, access: GrantAccess, grant_id: str, actor: Actor | str
) -> dict[str, Any] | None:
    """Delete the tokens of `grant_id`, and queue them for revocation at the provider. Return None if it has none."""
    async with database.transaction() as connection, connection.cursor(row_factory=dict_row) as cursor:
        grant = await (await cursor.execute(LOCK_GRANT, access.to_arguments() | {"id": grant_id})).fetchone()
        if grant:
            await connection.execute(QUEUE_REVOCATION, [grant_id])
            await connection.execute(REVOKE_GRANT, [grant_id])
            await write_audit_record(connection, actor, "grant.revoke", grant_id, grant, services=[grant["service"]])
        return grant


async def delete_expired_grants(database: Database) -> None:
    for statement in DELETE_EXPIRED:
        await database.execute(statement)
