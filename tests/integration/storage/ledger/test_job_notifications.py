import asyncio

from redis.asyncio import Redis

from reach.runtime.tasks import BackgroundTasks
from reach.storage.ledger.job_notifications import JobNotifier
from support.platform import create_unique_name


async def test_a_notification_reaches_another_process_for_its_release_alone(services):
    prefix, tasks = create_unique_name("jobs"), BackgroundTasks()
    async with Redis.from_url(services.env["REACH_REDIS"]) as redis, asyncio.timeout(60):
        hub, coordinator = JobNotifier(redis, prefix), JobNotifier(redis, prefix)
        tasks.spawn(hub.listen())
        while not (await redis.pubsub_channels(f"{prefix}*")):
            await asyncio.sleep(0.01)
        subscribed, other = hub.get_next_notification("shop@1.0.0"), hub.get_next_notification("shop@2.0.0")
        coordinator.notify_releases(["shop@1.0.0"])
        await subscribed.wait()
        assert not other.is_set()
        assert not hub.get_next_notification("shop@1.0.0").is_set()
        await tasks.cancel()
