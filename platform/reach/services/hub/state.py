"""The application state that endpoints receive. `run_hub` builds it once."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends
from fastapi.requests import HTTPConnection
from redis.asyncio import Redis

from reach.domain.catalog.state import Catalog
from reach.kafka.publisher import Publisher
from reach.protocol.messages import MessageSigner
from reach.services.hub.auth import Authenticator
from reach.services.hub.browser_sign_in import BrowserSignIn
from reach.services.hub.intent_gateway import IntentGateway
from reach.services.hub.kafka_user_sync import KafkaUserSync
from reach.services.hub.oidc import OidcProvider
from reach.services.hub.refusal_log import RefusalLog
from reach.services.hub.user_auth import UserAuthenticator
from reach.services.hub.worker_registry import WorkerRegistry
from reach.settings import Settings
from reach.storage.automation.subscriptions import EventQueue
from reach.storage.catalog.follower import CatalogFollower
from reach.storage.catalog.store import CatalogStore
from reach.storage.database import Database
from reach.storage.ledger.ledger import Ledger


@dataclass(frozen=True, kw_only=True)
class HubState:
    settings: Settings
    signer: MessageSigner
    database: Database
    redis: Redis
    follower: CatalogFollower
    catalog: Catalog  # Updated in place by `follower`.
    store: CatalogStore
    ledger: Ledger
    authenticator: Authenticator
    oidc: OidcProvider | None
    users: UserAuthenticator | None  # Like `oidc`, None without an identity provider.
    browser_sign_in: BrowserSignIn | None  # None without `oidc.client_id`.
    refusal_log: RefusalLog
    gateway: IntentGateway
    workers: WorkerRegistry
    kafka_users: KafkaUserSync
    publisher: Publisher
    event_queue: EventQueue


# Async because FastAPI runs a synchronous dependency in a thread.
async def get_hub(request: HTTPConnection) -> HubState:
    hub: HubState = request.app.state.hub
    return hub


Hub = Annotated[HubState, Depends(get_hub)]
