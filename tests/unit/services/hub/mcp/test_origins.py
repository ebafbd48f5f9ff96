import pytest

from reach.services.hub.mcp.origins import is_origin_allowed


@pytest.mark.parametrize(
    ("origin", "host", "expected"),
    [
        ("https://reach.example.com", "10.0.0.1:9090", True),
        ("https://REACH.example.com:443", "10.0.0.1:9090", True),
        ("http://reach.example.com", "reach.example.com", False),
        ("https://reach.example.com.evil.example", "reach.example.com", False),
        ("http://evil.example:9090", "evil.example:9090", False),
        ("http://localhost:9090", "localhost:9090", True),
        ("http://[::1]:9090", "[::1]:9090", True),
        ("http://localhost:3000", "localhost:9090", False),
        ("http://localhost:port", "localhost:port", False),
        ("null", "localhost", False),
        ("", "", False),
    ],
)
def test_only_the_hubs_own_origin_is_allowed(origin, host, expected):
    assert is_origin_allowed(origin, host, "https://reach.example.com/base") is expected
