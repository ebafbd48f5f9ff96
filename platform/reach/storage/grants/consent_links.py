"""Consent links. A link names the user who may follow it, and holds the state of their authorization request."""

import secrets
from dataclasses import dataclass
from typing import Any

from reach.protocol.grants import GrantKey
from reach.protocol.identity import Identity
from reach.storage.database import Database

LINK_TTL_S = 900.0

# Each denied call gets the same link while it is valid, so that a repeated call does not interrupt the user.
PUT_LINK = """
    insert into consent_links as links (id, service, client, agent, identity_key, expires_at)
    values (%(id)s, %(service)s, %(client)s, %(agent)s, %(identity_key)s, now() + %(ttl_s)s * interval '1 s')
    on conflict (service, client, agent, identity_key) do update set
        expires_at = excluded.expires_at, id = case when links.expires_at > now() then links.id else excluded.id end,
        state = case when links.expires_at > now() then links.state end
    returning id
"""
COLUMNS = "links.id, links.service, client, agent, identity_key, subject, email, public_key, scope, authorization_url"
IS_VALID = """
    (clients.service, clients.id) = (links.service, links.client) and authorization_url is not null
    and expires_at > now()
"""
FIND_LINK = f"select {COLUMNS} from consent_links as links, grant_clients as clients where {IS_VALID} and links.id = %s"
START_AUTHORIZATION = "update consent_links set subject = %s, email = %s, state = %s, code_challenge = %s where id = %s"
CONSUME_LINK = f"""
    delete from consent_links as links using grant_clients as clients
    where {IS_VALID} and links.service = %s and state = %s and code_challenge = %s returning {COLUMNS}
"""


@dataclass(frozen=True)
class StoredLink:
    id: str
    service: str
    key: GrantKey
    public_key: str
    scope: str
    authorization_url: str
    subject: str | None  # Like `email`, set once the user has signed in.
    email: str | None


def _parse_link(rows: list[dict[str, Any]]) -> StoredLink | None:
    if not rows:
        return None
    key = GrantKey.model_validate(rows[0])
    return StoredLink(key=key, **{name: value for name, value in rows[0].items() if name not in GrantKey.model_fields})


async def put_link(database: Database, service: str, key: GrantKey) -> str:
    """Return the id of the link for `key`, which is valid for LINK_TTL_S from now."""
    row = {"id": secrets.token_hex(16), "service": service, "ttl_s": LINK_TTL_S, **key.model_dump()}
    return str((await database.fetch_rows(PUT_LINK, row))[0]["id"])


async def find_link(database: Database, link_id: str) -> StoredLink | None:
    return _parse_link(await database.fetch_rows(FIND_LINK, [link_id]))


async def start_authorization(database: Database, link_id: str, user: Identity, state: str, challenge: str) -> None:
    """Record the authorization request of `user`, which replaces any earlier one for the link."""
    await database.execute(START_AUTHORIZATION, [user.subject, user.email, state, challenge, link_id])


async def consume_link(database: Database, service: str, state: str, challenge: str) -> StoredLink | None:
    """Delete and return the valid link of `service` whose authorization request has `state` and `challenge`."""
    return _parse_link(await database.fetch_rows(CONSUME_LINK, [service, state, challenge]))
