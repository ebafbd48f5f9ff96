"""Checks that Redis accepts the login and runs scripts, as one server, a Sentinel group or a cluster."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing

from redis import exceptions as redis_errors

from reach.operations.doctor.findings import UNTRUSTED_CERTIFICATE_FIX, DoctorFinding
from reach.operations.doctor.network import check_reachable
from reach.protocol.errors import InvalidInput
from reach.settings import Settings
from reach.storage.redis_client import URL_FORMATS, build_redis_client, parse_redis_url

FIX_BY_ERROR_TEXT = {
    "certificate": UNTRUSTED_CERTIFICATE_FIX,
    "AuthenticationError": "If the Sentinels have a password, add ?sentinel_password=PASSWORD to REACH_REDIS.",
    "No master found": "Check the master's name in REACH_REDIS, and that the Sentinels see it running.",
    "Cluster mode is not enabled": "This server is not a cluster node: begin REACH_REDIS with redis://.",
    "same slot": "This server is a cluster node: begin REACH_REDIS with redis+cluster://.",
    "unknown command": "If this server is a Sentinel, write redis+sentinel://HOST:26379/MASTER_NAME in REACH_REDIS.",
}
DEFAULT_FIX = "Point REACH_REDIS at a primary that runs scripts, with rediss:// if it uses TLS."


async def check_redis(settings: Settings) -> AsyncIterator[DoctorFinding]:
    url = settings.get_required("redis")
    try:
        location = parse_redis_url(url)
    except InvalidInput:
        yield DoctorFinding("fault", "redis", "REACH_REDIS cannot be parsed.", URL_FORMATS)
        return
    results = await asyncio.gather(
        *(check_reachable("redis", "Redis", host, port, "REACH_REDIS") for host, port in location.addresses)
    )
    is_unreachable = bool(results) and all(results)
    for finding in filter(None, results):
        yield finding if is_unreachable else finding._replace(status="warning")
    if is_unreachable:
        return
    # Two keys, as the rate limiter has. They have different slots unless the URL is a cluster's.
    tag = "{doctor}" if location.topology == "cluster" else "doctor"
    keys = [f"{settings.topics.prefix}{tag}:{index}" for index in range(2)]
    async with aclosing(build_redis_client(url, timeout_s=4, retry_count=0)) as client:
        try:
            await client.eval("return redis.call('DEL', unpack(KEYS))", len(keys), *keys)
        except redis_errors.AuthenticationError:
            yield DoctorFinding("fault", "redis", "Redis refuses the password.", "Correct it in REACH_REDIS.")
        except redis_errors.RedisError as error:
            fix = next((fix for text, fix in FIX_BY_ERROR_TEXT.items() if text in str(error)), DEFAULT_FIX)
            yield DoctorFinding("fault", "redis", f"Redis failed a test script: {error}", fix)
        else:
            yield DoctorFinding("ok", "redis", "Redis accepts the login, and runs scripts.")
