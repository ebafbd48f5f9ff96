"""The OAuth clients that connectors publish, and the work that the hub hands back to them."""

from collections.abc import Collection
from typing import Any

from reach.protocol.grants import (
    MAX_SYNC_AGE_S,
    DueGrant,
    GrantKey,
    GrantSyncReply,
    GrantSyncRequest,
    TokenRevocation,
)
from reach.storage.database import Database
from reach.storage.ledger.transaction import STILL_OPEN

# Longer than a worker trusts its cache, so that it sees every revocation or else clears the cache.
REVOCATION_WINDOW_S = 2 * MAX_SYNC_AGE_S
BATCH_SIZE = 20

# The guard avoids the row lock that even a skipped `on conflict` update would take, and log, every second.
PUT_CLIENT = """
    insert into grant_clients (service, id, public_key, scope, authorization_url)
    select %(service)s, %(id)s, %(public_key)s, %(scope)s, %(authorization_url)s
    where not exists (
        select from grant_clients
        where (service, id, public_key) = (%(service)s, %(id)s, %(public_key)s)
            and authorization_url is not distinct from %(authorization_url)s and seen_at > now() - interval '10 min')
    on conflict (service, id) do update set
        public_key = excluded.public_key, authorization_url = excluded.authorization_url, seen_at = now()
"""
LIST_EXCHANGE_CLIENTS = """
    select service, id, public_key from grant_clients
    where service = any(%s) and authorization_url is null and seen_at > now() - interval '1 day'
"""
LIST_REVOKED_VERSIONS = """
    select id, version from grants where service = %s and revoked_at > now() - %s * interval '1 s'
"""
CLAIM_GRANTS = """
    update grants set renew_at = now() + interval '10 s' where id in (
        select id from grants where service = %(service)s and renew_at <= now() and {condition}
        limit %(limit)s for update skip locked)
    returning client, agent, identity_key, version
"""
CLAIM_CODES = CLAIM_GRANTS.format(
    condition="client = any(%(consent_clients)s) and input_token is not null and input_expires_at > now()"
)
# Tokens are renewed only while a call may still need them. Otherwise the user's session would never end.
CLAIM_RENEWALS = CLAIM_GRANTS.format(
    condition=f"""client = any(%(clients)s)
        and (tokens_expire_at > now() or (input_token is not null and input_expires_at > now()))
        and (agent, identity_key) in (
            select agent, identity_key from ledger where closed_at = {STILL_OPEN}::float8 and identity_key is not null
                and exists (select from unnest(holds) as held where split_part(held, '@', 1) = %(service)s))"""
)
CLAIM_REVOCATIONS = """
    update token_revocations set retry_at = now() + interval '30 s' where id in (
        select id from token_revocations where service = %(service)s and client = any(%(clients)s) and retry_at <= now()
        order by retry_at limit %(limit)s for update skip locked)
    returning id, client, grant_id, tokens
"""
DELETE_REVOCATIONS = "delete from token_revocations where service = %s and id = any(%s)"


async def list_exchange_clients(database: Database, services: Collection[str]) -> list[dict[str, Any]]:
    """Return the clients of `services` that use token exchange, and that a worker has recently published."""
    return await database.fetch_rows(LIST_EXCHANGE_CLIENTS, [list(services)])


async def sync_clients(database: Database, service: str, request: GrantSyncRequest) -> GrantSyncReply:
    """Store the clients of `request`, and return their recent revocations and due work. One worker gets each."""
    for client in request.clients:
        await database.execute(PUT_CLIENT, {"service": service, **client.model_dump()})
    if request.finished_revocations:
        await database.execute(DELETE_REVOCATIONS, [service, request.finished_revocations])
    arguments = {
        "service": service,
        "clients": [client.id for client in request.clients],
        "consent_clients": [client.id for client in request.clients if client.authorization_url],
        "limit": BATCH_SIZE,
    }
    revoked_rows = await database.fetch_rows(LIST_REVOKED_VERSIONS, [service, REVOCATION_WINDOW_S])
    due_rows = await database.fetch_rows(CLAIM_CODES, arguments) if arguments["consent_clients"] else []
    due_rows += await database.fetch_rows(CLAIM_RENEWALS, arguments)
    return GrantSyncReply(
        revoked_versions={row["id"]: row["version"] for row in revoked_rows},
        due_grants=[DueGrant(key=GrantKey.model_validate(row), version=row["version"]) for row in due_rows],
        revocations=[TokenRevocation(**row) for row in await database.fetch_rows(CLAIM_REVOCATIONS, arguments)],
    )
