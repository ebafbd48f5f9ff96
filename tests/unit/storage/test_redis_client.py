import pytest
import trustme

from reach.protocol.errors import InvalidInput
from reach.settings import Settings
from reach.storage.redis_client import build_redis_client, parse_redis_url


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("redis://cache/2", ("server", [("cache", 6379)], "", 2)),
        ("unix:///run/redis.sock?db=1", ("server", [], "", 1)),
        ("redis+sentinel://a,b:5000/main", ("sentinel", [("a", 26379), ("b", 5000)], "main", 0)),
        ("redis+sentinel://[::1]:5000,b/main/3", ("sentinel", [("::1", 5000), ("b", 26379)], "main", 3)),
        ("redis+cluster://a:7000,b/", ("cluster", [("a", 7000), ("b", 6379)], "", 0)),
    ],
)
def test_url_gives_the_topology_and_addresses(url, expected):
    location = parse_redis_url(url)
    assert (location.topology, location.addresses, location.master_name, location.options["db"]) == expected


@pytest.mark.parametrize(
    "url",
    [
        "redis+sentinel://:hunter2@a",
        "redis+sentinel://:hunter2@a,/main",
        "redis+sentinel://:12/hunter2@a",
        "redis+cluster://:hunter2@a/1",
        "redis+cluster://:hunter2@a:port",
        "redis+other://:hunter2@a",
        "redis://:hunter2@a:1,b:2",
    ],
)
def test_invalid_url_is_refused_without_its_password(url):
    with pytest.raises(InvalidInput, match="cannot be parsed") as raised:
        parse_redis_url(url)
    assert "hunter2" not in str(raised.value)


def test_unknown_cluster_parameter_is_named():
    with pytest.raises(InvalidInput, match="sentinel_password"):
        build_redis_client("redis+cluster://a?sentinel_password=x")


def test_tls_and_logins_apply_to_sentinels_and_servers(tmp_path):
    trustme.CA().cert_pem.write_to_path(ca_file := tmp_path / "ca.pem")
    url = "rediss+sentinel://user:p%40ss@a/main?sentinel_password=other"
    pool = build_redis_client(
        Settings(url="http://a", redis=url, ca_file=ca_file).get_required("redis")
    ).connection_pool
    server, sentinel = pool.make_connection(), pool.sentinel_manager.sentinels[0].connection_pool.make_connection()
    assert [(item.username, item.password) for item in (server, sentinel)] == [("user", "p@ss"), (None, "other")]
    assert [(item.ca_certs, item.check_hostname) for item in (server, sentinel)] == [(str(ca_file), True)] * 2
