"""Decides which web pages may send MCP requests. It defends against DNS rebinding."""

from urllib.parse import urlsplit

LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
DEFAULT_PORTS = {"http": 80, "https": 443}


def parse_origin(url: str) -> tuple[str, str, int | None] | None:
    """Return the scheme, host and port of `url`, or None if it has none, as the origin `null` does."""
    try:
        parts = urlsplit(url)
        port = parts.port or DEFAULT_PORTS.get(parts.scheme)
    except ValueError:
        return None
    return (parts.scheme, parts.hostname, port) if parts.hostname else None


def is_origin_allowed(origin: str, host: str, hub_url: str) -> bool:
    """Return True if `origin` is that of `hub_url`, or is the loopback address in the header `host`.

    Matching `host` alone proves nothing: after DNS rebinding, the attacker's name is in both headers.
    """
    parsed = parse_origin(origin)
    if parsed is None:
        return False
    is_same_loopback = parsed[1] in LOOPBACK_HOSTS and parsed == parse_origin(f"{parsed[0]}://{host}")
    return is_same_loopback or parsed == parse_origin(hub_url)
