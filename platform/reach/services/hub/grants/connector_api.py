"""The endpoints with which a connector reads and renews its own service's grants."""

from functools import lru_cache

from fastapi import APIRouter
from joserfc.errors import JoseError
from yarl import URL

from reach.protocol.errors import InvalidInput
from reach.protocol.grants import (
    ConsentLink,
    GrantKey,
    GrantLease,
    GrantSyncReply,
    GrantSyncRequest,
    GrantUpdate,
    GrantVersion,
    StoredGrant,
)
from reach.protocol.token_encryption import encrypt_tokens
from reach.services.hub.auth import Connector
from reach.services.hub.request_bodies import BoundedRoute
from reach.services.hub.state import Hub
from reach.storage.grants import clients, consent_links, tokens

router = APIRouter(prefix="/connector/grants", tags=["workers"], route_class=BoundedRoute)


@lru_cache(maxsize=4096)
def _check_client(public_key: str, authorization_url: str | None) -> None:
    """Raise InvalidInput for a client that cannot be used. Its failure in TokenRelay would affect other services."""
    try:
        encrypt_tokens(public_key, "", {})
        URL(authorization_url or "")
    except ValueError, JoseError:
        raise InvalidInput("A client has an invalid public_key or authorization_url.") from None


@router.post("/sync")
async def sync_grants(body: GrantSyncRequest, hub: Hub, connector: Connector) -> GrantSyncReply:
    """Publish the service's OAuth clients, and return the recent revocations and the grants that are due."""
    for client in body.clients:
        _check_client(client.public_key, client.authorization_url)
    return await clients.sync_clients(hub.database, connector.name, body)


@router.post("/read")
async def read_grant(key: GrantKey, hub: Hub, connector: Connector) -> StoredGrant:
    """Return a grant's encrypted tokens."""
    return await tokens.read_grant(hub.database, key.compute_id(connector.name))


@router.post("/lease")
async def lease_grant(lease: GrantLease, hub: Hub, connector: Connector) -> GrantVersion:
    """Take or release the exclusive right to renew a grant. Safe to repeat."""
    return GrantVersion(version=await tokens.take_lease(hub.database, connector.name, lease))


@router.post("/store")
async def store_grant(update: GrantUpdate, hub: Hub, connector: Connector) -> GrantVersion:
    """Replace a grant's encrypted tokens, and release its lease. Safe to repeat."""
    return GrantVersion(version=await tokens.store_tokens(hub.database, connector.name, update))


@router.post("/consent")
async def create_consent_link(key: GrantKey, hub: Hub, connector: Connector) -> ConsentLink:
    """Return the link with which the user of `key` can give consent."""
    link_id = await consent_links.put_link(hub.database, connector.name, key)
    return ConsentLink(url=f"{hub.settings.url.rstrip('/')}/consent/{link_id}")
