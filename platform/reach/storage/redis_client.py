"""Builds the Redis client for a URL that names one server, a Sentinel group or a cluster.

For code to work on all three, each command names one key, and the keys of a script share a hash tag.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, Self, cast
from urllib.parse import unquote, urlsplit

from redis.asyncio import Redis
from redis.asyncio.cluster import ClusterNode, RedisCluster
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import RedisClusterException

from reach.protocol.errors import InvalidInput

Topology = Literal["server", "sentinel", "cluster"]
URL_FORMATS = (
    "Write redis://:PASSWORD@HOST:6379/0, redis+sentinel://:PASSWORD@HOST:26379,HOST:26379/MASTER_NAME or "
    "redis+cluster://:PASSWORD@HOST:6379,HOST:6379. Percent-encode any of @ : / # in the password."
)


@dataclass(frozen=True)
class RedisLocation:
    topology: Topology
    addresses: list[tuple[str, int]]  # Empty for a Unix socket.
    options: dict[str, Any]
    master_name: str = ""


def parse_redis_url(url: str) -> RedisLocation:
    """Parse `url`. Raise InvalidInput, whose message omits the URL because it has a password."""
    try:
        scheme, _, topology = url.partition("://")[0].partition("+")
        if topology in ("sentinel", "cluster") and scheme in ("redis", "rediss"):
            return _parse_multi_host_url(url, scheme, cast(Topology, topology))
        options = dict[str, Any](parse_url(url))
        addresses = [(options["host"], options.get("port", 6379))] if "host" in options else []
        return RedisLocation("server", addresses, options)
    except ValueError:
        raise InvalidInput(f"REACH_REDIS cannot be parsed. {URL_FORMATS}") from None


def _parse_multi_host_url(url: str, scheme: str, topology: Topology) -> RedisLocation:
    rest, _, query = url.partition("://")[2].partition("?")
    authority, _, path = rest.partition("/")
    login, _, hosts = authority.rpartition("@")
    master_name, _, database = path.partition("/") if topology == "sentinel" else ("", "", path)
    default_port = 26379 if topology == "sentinel" else 6379
    parsed_hosts = [urlsplit(f"//{host.strip()}") for host in hosts.split(",")]
    addresses = [(host.hostname or "", host.port or default_port) for host in parsed_hosts]
    options = dict[str, Any](parse_url(f"redis://{login}@/{int(database or 0)}?{query}"))
    is_path_valid = bool(master_name) if topology == "sentinel" else options["db"] == 0
    if not is_path_valid or "@" in path or not all(host for host, _ in addresses):
        raise ValueError
    return RedisLocation(topology, addresses, options | {"ssl": scheme == "rediss"}, unquote(master_name))


def build_redis_client(url: str, *, timeout_s: float = 1, retry_count: int = 1) -> Redis:
    """Return a client that connects on first use, follows a failover, and raises only RedisError and OSError.

    A command whose connection fails is sent up to `retry_count` more times; one retry covers a restarted server.
    """
    location = parse_redis_url(url)
    retry = Retry(NoBackoff(), retry_count, supported_errors=(RedisConnectionError,))
    defaults: dict[str, Any] = {"socket_timeout": timeout_s, "socket_connect_timeout": timeout_s}
    if location.topology == "server":
        return Redis.from_url(url, retry=retry, **defaults)
    options = defaults | location.options
    if location.topology == "cluster":
        nodes = [ClusterNode(*address) for address in location.addresses]
        try:
            # The startup nodes are kept, because their host names outlast the addresses that the cluster reports.
            cluster = _ClusterClient(
                startup_nodes=nodes, dynamic_startup_nodes=False, require_full_coverage=False, retry=retry, **options
            )
        except TypeError as error:
            raise InvalidInput(f"REACH_REDIS has a query parameter that a cluster does not take: {error}") from None
        return cast(Redis, cluster)
    sentinel_options = {name: value for name, value in options.items() if name.startswith(("socket_", "ssl"))}
    sentinel_options |= {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    sentinel = Sentinel(location.addresses, sentinel_kwargs=sentinel_options, retry=retry, **options)
    return cast(Redis, sentinel.master_for(location.master_name, _SentinelClient))


def is_cluster_client(redis: Redis) -> bool:
    return isinstance(redis, RedisCluster)


class _SentinelClient(Redis):
    async def aclose(self, close_connection_pool: bool | None = None) -> None:
        await super().aclose(close_connection_pool)
        await cast(SentinelConnectionPool, self.connection_pool).sentinel_manager.aclose()


@contextmanager
def _translate_cluster_errors() -> Iterator[None]:
    """Raise RedisClusterException, which is not a RedisError, as its cause or as a connection error."""
    try:
        yield
    except RedisClusterException as error:
        if isinstance(error.__cause__, RedisConnectionError):
            raise error.__cause__ from None
        raise RedisConnectionError(str(error)) from error


class _ClusterClient(RedisCluster):
    async def initialize(self, *args: Any, **kwargs: Any) -> Self:
        with _translate_cluster_errors():
            await super().initialize(*args, **kwargs)
        return self

    async def execute_command(self, *args: Any, **kwargs: Any) -> Any:
        with _translate_cluster_errors():
            return await super().execute_command(*args, **kwargs)
