"""Opens the Kafka and Redis clients that the router, the coordinator and the hub each start with."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from redis.asyncio import Redis

from reach.domain.catalog.principal_keys import PrincipalKeys
from reach.kafka.publisher import Publisher
from reach.protocol.messages import MessageSigner
from reach.settings import Settings
from reach.storage.catalog.follower import CatalogFollower
from reach.storage.rate_limiter import RateLimiter


@dataclass(frozen=True)
class ProcessContext:
    """For start-up functions only, which pass each component the members that it uses."""

    signer: MessageSigner
    publisher: Publisher
    follower: CatalogFollower
    principal_keys: PrincipalKeys
    rate_limiter: RateLimiter
    redis: Redis


@asynccontextmanager
async def open_process_context(settings: Settings) -> AsyncIterator[ProcessContext]:
    """Yield the clients once the catalog has been read from Kafka. It does not wait for Redis or PostgreSQL."""
    signer = settings.build_signer()
    async with AsyncExitStack() as stack:
        publisher = Publisher(settings)
        stack.push_async_callback(publisher.close)
        rate_limiter = RateLimiter(settings.get_required("redis"), settings.topics.prefix)
        await stack.enter_async_context(rate_limiter)
        follower = await stack.enter_async_context(CatalogFollower(settings, signer))
        principal_keys = PrincipalKeys(follower.catalog, signer)
        yield ProcessContext(signer, publisher, follower, principal_keys, rate_limiter, rate_limiter.redis)
