"""The hub's start-up: it builds the components, starts the maintenance tasks and serves HTTP."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

from reach.protocol.errors import Unavailable
from reach.runtime.process import HealthChecks
from reach.runtime.retry import retry_until_success
from reach.runtime.tasks import BackgroundTasks, close_quietly, run_periodically
from reach.services.hub.api.releases import finish_retirement
from reach.services.hub.app import create_app
from reach.services.hub.auth import Authenticator
from reach.services.hub.browser_sign_in import BrowserSignIn
from reach.services.hub.console.consumer_lag import LagMonitor
from reach.services.hub.console.sessions import SessionManager
from reach.services.hub.grants.token_relay import TokenRelay
from reach.services.hub.http_server import serve_http
from reach.services.hub.intent_gateway import IntentGateway
from reach.services.hub.kafka_user_sync import KafkaUserSync
from reach.services.hub.oidc import REFRESH_INTERVAL_S, OidcProvider
from reach.services.hub.refusal_log import RefusalLog
from reach.services.hub.release_health import ReleaseHealthMonitor
from reach.services.hub.state import HubState
from reach.services.hub.user_auth import UserAuthenticator
from reach.services.hub.worker_registry import WorkerRegistry
from reach.settings import Settings
from reach.storage.automation.subscriptions import EventQueue
from reach.storage.catalog.store import CatalogStore
from reach.storage.data_loss.detector import open_verified_database
from reach.storage.database import Database
from reach.storage.grants.administration import delete_expired_grants
from reach.storage.ledger.hub_liveness import RECORD_HEARTBEAT
from reach.storage.ledger.ledger import Ledger
from reach.storage.process_context import ProcessContext, open_process_context

INITIAL_USER_SYNC_TIMEOUT_S = 10.0


def _build_state(settings: Settings, context: ProcessContext, database: Database) -> HubState:
    signer, follower, publisher = context.signer, context.follower, context.publisher
    catalog, store = follower.catalog, CatalogStore(database, follower, publisher, signer)
    health_monitor = ReleaseHealthMonitor(catalog, store, database, has_webhook=bool(settings.webhook.url))
    oidc = browser_sign_in = None
    if settings.oidc:
        ssl_context = settings.build_ssl_context()
        oidc = OidcProvider(settings.oidc, ssl_context, signer.keyring, context.redis, settings.topics.prefix)
        if settings.oidc.client_id:
            browser_sign_in = BrowserSignIn(oidc, ssl_context, signer.keyring, settings.url)
    return HubState(
        settings=settings,
        signer=signer,
        database=database,
        redis=context.redis,
        follower=follower,
        catalog=catalog,
        store=store,
        ledger=Ledger(settings, database, signer, follower, publisher, context.rate_limiter),
        authenticator=Authenticator(signer.keyring, follower),
        oidc=oidc,
        users=UserAuthenticator(oidc, signer.keyring, follower, context.principal_keys) if oidc else None,
        browser_sign_in=browser_sign_in,
        refusal_log=RefusalLog(database),
        gateway=IntentGateway(settings, signer.keyring, context.principal_keys, publisher, catalog),
        workers=WorkerRegistry(settings, catalog, database, health_monitor),
        kafka_users=KafkaUserSync(settings, follower, context.principal_keys),
        publisher=publisher,
        event_queue=EventQueue(database, settings.runtime.lease),
    )


async def _sync_catalog(hub: HubState) -> None:
    """Publish pending catalog changes to Kafka, and retire the releases that have no open calls left."""
    await hub.store.publish_pending()
    for release in list(hub.catalog.releases.values()):
        if release.state == "retiring":
            await finish_retirement(hub, release.name)


async def _start_maintenance_tasks(hub: HubState, tasks: BackgroundTasks) -> None:
    if hub.settings.other_secrets:
        republish = partial(hub.store.publish_pending, republish_all=True)
        tasks.spawn(retry_until_success("re-sign the catalog", republish, Unavailable))
    tasks.spawn(run_periodically(1, "record the hub's heartbeat", partial(hub.database.execute, RECORD_HEARTBEAT)))
    tasks.spawn(run_periodically(1, "delete sent outbox messages", hub.ledger.outbox.delete_sent))
    tasks.spawn(run_periodically(1, "listen for queued jobs", hub.ledger.job_notifier.listen))
    tasks.spawn(run_periodically(2, "sync the catalog", partial(_sync_catalog, hub)))
    tasks.spawn(run_periodically(1, "record refused requests", hub.refusal_log.flush_records))
    tasks.spawn(run_periodically(1, "close idle intent clients", hub.gateway.close_idle_clients))
    if hub.oidc:
        tasks.spawn(run_periodically(REFRESH_INTERVAL_S, "refresh the identity provider's keys", hub.oidc.refresh_keys))
    if hub.users:
        relay = TokenRelay(hub.catalog, hub.database, tasks, default_allow=hub.settings.policy.default_allow)
        hub.users.token_listeners.append(relay.relay_token)
    tasks.spawn(run_periodically(60, "delete expired grants", partial(delete_expired_grants, hub.database)))
    # The first sync precedes readiness. The periodic one covers keys that expire or change through another hub, and
    # logs the cause of a failure.
    with suppress(Unavailable, TimeoutError):
        await asyncio.wait_for(hub.kafka_users.sync_users(), INITIAL_USER_SYNC_TIMEOUT_S)
    tasks.spawn(run_periodically(1, "sync the Kafka users", hub.kafka_users.sync_users))


@asynccontextmanager
async def run_hub(settings: Settings) -> AsyncIterator[HealthChecks]:
    """Run the hub's HTTP server and maintenance tasks until the context exits."""
    async with (
        open_process_context(settings) as context,
        open_verified_database(settings, context.signer, context.publisher, pool_size=16) as database,
        AsyncExitStack() as cleanup,
    ):
        hub, tasks = _build_state(settings, context, database), BackgroundTasks()
        cleanup.push_async_callback(hub.gateway.close)
        if hub.oidc:
            cleanup.push_async_callback(hub.oidc.close)
        cleanup.push_async_callback(lambda: close_quietly(hub.refusal_log.flush_records(ends_window=True)))
        cleanup.push_async_callback(tasks.cancel)
        await _start_maintenance_tasks(hub, tasks)
        sessions = SessionManager(context.signer.keyring, hub.authenticator, context.redis, settings.topics.prefix)
        app = create_app(hub, sessions, LagMonitor(settings, hub.catalog))
        async with serve_http(app, settings.hub.listen) as server:
            yield HealthChecks(
                lambda: server.ready() and not (database.is_stalled or hub.follower.unreadable_records), server.alive
            )
