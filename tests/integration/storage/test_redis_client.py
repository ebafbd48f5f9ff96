"""The platform's uses of Redis on a cluster, and on a Sentinel group through a failover."""

import asyncio

import pytest
from redis.exceptions import RedisError

from reach.domain.policy.rule import parse_rule
from reach.operations.doctor.redis import check_redis
from reach.runtime.tasks import BackgroundTasks, run_periodically
from reach.settings import Settings
from reach.storage.ledger.job_notifications import JobNotifier
from reach.storage.rate_limiter import RateLimiter
from reach.storage.redis_client import build_redis_client
from support.platform import find_free_port
from support.redis_servers import PASSWORD, SENTINEL_PASSWORD, run_redis_cluster, run_redis_sentinel

STRICT, LOOSE = (parse_rule(f"role:*;resource:*;rate:{limit}/h") for limit in (3, 5))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with run_redis_cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


async def list_statuses(limiter, calls):
    return [rejection.status if rejection else "ok" for rejection in await limiter.acquire_permits(calls)]


async def list_doctor_faults(url):
    findings = [finding async for finding in check_redis(Settings(url="http://127.0.0.1:1", redis=url))]
    return " ".join(f"{finding.detail} {finding.fix}" for finding in findings if finding.status == "fault")


async def wait_for_notification(notifier):
    notification = notifier.get_next_notification("shop@1.0.0")
    async with asyncio.timeout(60):
        while not notification.is_set():
            notifier.notify_releases(["shop@1.0.0"])
            await asyncio.sleep(0.05)


async def test_cluster_checks_several_rules_and_agents_atomically(cluster):
    async with RateLimiter(cluster[0], "reach.") as limiter:
        calls = [(agent, [STRICT, LOOSE]) for agent in ("a", "b", "c") for _ in range(4)]
        assert await list_statuses(limiter, calls) == ["ok", "ok", "ok", "rate_limited"] * 3
        # The call that STRICT rejected used no permit of LOOSE.
        assert await list_statuses(limiter, [("a", [LOOSE])] * 3) == ["ok", "ok", "rate_limited"]


async def test_cluster_releases_reserved_permits(cluster):
    rules = [parse_rule(f"role:*;resource:*;rate:{limit}/h") for limit in (1000, 2000)]
    async with RateLimiter(cluster[0], "reach.") as limiter:
        assert await list_statuses(limiter, [("a", rules)]) == ["ok"]
        await limiter._release_tasks.wait(60)
        assert (await list_statuses(limiter, [("a", rules)] * 1001)).count("ok") == 999


async def test_cluster_delivers_notifications_and_holds_locks(cluster):
    tasks = BackgroundTasks()
    async with build_redis_client(cluster[0]) as redis:
        notifier = JobNotifier(redis, "reach.")
        tasks.spawn(notifier.listen())
        await wait_for_notification(notifier)
        await tasks.cancel()
        async with redis.lock("reach.lock", timeout=15, thread_local=False):
            assert not await redis.lock("reach.lock", blocking=False).acquire()


async def test_an_unreachable_cluster_raises_redis_error_and_rejects_limited_calls():
    async with RateLimiter(f"redis+cluster://127.0.0.1:{find_free_port()}", "reach.") as limiter:
        assert await list_statuses(limiter, [("a", [STRICT])]) == ["unavailable"]
        with pytest.raises(RedisError):
            await limiter.redis.exists("key")
        with pytest.raises(RedisError):
            await JobNotifier(limiter.redis, "reach.").listen()


async def test_doctor_names_the_scheme_that_a_cluster_needs(cluster):
    url, nodes = cluster
    assert await list_doctor_faults(url) == ""
    assert "refuses the password" in await list_doctor_faults(url.replace(PASSWORD, "wrong"))
    assert "redis+cluster://" in await list_doctor_faults(f"redis://:{PASSWORD}@127.0.0.1:{nodes[0].port}")


async def test_counters_and_notifications_survive_a_sentinel_failover(tmp_path):
    tasks = BackgroundTasks()
    with run_redis_sentinel(tmp_path) as (url, primary, replica):
        assert await list_doctor_faults(url) == ""
        assert "master's name" in await list_doctor_faults(url.replace("/reach?", "/other?"))
        assert "sentinel_password" in await list_doctor_faults(url.replace(SENTINEL_PASSWORD, "wrong"))
        async with RateLimiter(url, "reach.") as limiter, asyncio.timeout(90):
            notifier = JobNotifier(limiter.redis, "reach.")
            tasks.spawn(run_periodically(0.1, "listen", notifier.listen))
            await wait_for_notification(notifier)
            assert await list_statuses(limiter, [("a", [STRICT])] * 2) == ["ok", "ok"]
            while not replica.client.keys():
                await asyncio.sleep(0.01)

            primary.process.kill()
            while (statuses := await list_statuses(limiter, [("a", [STRICT])] * 2)) == ["unavailable"] * 2:
                await asyncio.sleep(0.1)
            assert statuses == ["ok", "rate_limited"]
            await wait_for_notification(notifier)
            await tasks.cancel()
