"""Passes users' access tokens, encrypted, to the connectors that exchange them."""

import time
from functools import partial

from cachetools import LRUCache, TTLCache

from reach.domain.catalog.state import Catalog
from reach.domain.catalog.user_services import find_user_services
from reach.protocol.errors import Unavailable
from reach.protocol.grants import MAX_TOKEN_LIFETIME_S, GrantKey
from reach.protocol.identity import Identity
from reach.runtime.retry import retry_until_deadline
from reach.runtime.tasks import BackgroundTasks
from reach.storage.database import Database
from reach.storage.grants.clients import list_exchange_clients
from reach.storage.grants.tokens import put_input_token

# A token in use is stored again after this time, for a connector that has published its key since.
REPEAT_INTERVAL_S = 10.0
MAX_TRACKED_TOKENS = 100_000
MAX_PENDING_TOKENS = 1000


class TokenRelay:
    def __init__(self, catalog: Catalog, database: Database, tasks: BackgroundTasks, *, default_allow: bool) -> None:
        self._tasks = tasks
        self._catalog = catalog
        self._database = database
        self._default_allow = default_allow
        self._services: LRUCache[tuple[str, int], frozenset[str]] = LRUCache(10_000)
        self._recent_tokens: TTLCache[tuple[int, frozenset[str]], None] = TTLCache(
            MAX_TRACKED_TOKENS, REPEAT_INTERVAL_S
        )

    def relay_token(self, agent: str, identity: Identity, token: str, expires_at: float) -> None:
        """Store `token` for the services that `agent` may use, in the background, so that no request waits for it."""
        cache_key = agent, self._catalog.revision
        if (services := self._services.get(cache_key)) is None:
            services = find_user_services(self._catalog, agent, default_allow=self._default_allow)
            self._services[cache_key] = services
        if services and (hash(token), services) not in self._recent_tokens and len(self._tasks) < MAX_PENDING_TOKENS:
            self._recent_tokens[hash(token), services] = None
            store = partial(self._store_token, services, agent, identity, token, expires_at)
            deadline = time.monotonic() + REPEAT_INTERVAL_S
            self._tasks.spawn(
                retry_until_deadline(store, Unavailable, deadline=deadline, max_retry_s=REPEAT_INTERVAL_S)
            )

    async def _store_token(
        self, services: frozenset[str], agent: str, identity: Identity, token: str, expires_at: float
    ) -> None:
        for client in await list_exchange_clients(self._database, services):
            await put_input_token(
                self._database,
                client["service"],
                GrantKey(client=client["id"], agent=agent, identity_key=identity.key),
                client["public_key"],
                {"access_token": token},
                subject=identity.subject,
                email=identity.email,
                expires_at=min(expires_at, time.time() + MAX_TOKEN_LIFETIME_S),
            )
