"""Parse `Link` headers (RFC 8288) and resolve links to further pages."""

import re
from collections.abc import Callable, Mapping
from urllib.parse import quote, unquote_plus, urljoin, urlsplit

from yarl import URL

from reach_connector.manifest.adapters.http.request_encoding import PATH_SAFE
from reach_connector.transport.http_client import resolve_same_origin_url
from reach_connector.transport.query import NO_VALUE, PreEncodedText, QueryPairs

QUOTED = r'"(?:[^"\\]|\\.)*+"'
LINK_VALUE = re.compile(rf'<([^<>]*+)>((?:{QUOTED}|[^,"<])*+)')
LINK_PARAMETER = re.compile(rf";\s*+([^\s=;]++)\s*+(?:=\s*+({QUOTED}|[^;]*+))?")


def parse_link_header(headers: Mapping[str, str]) -> dict[str, str]:
    """Return the first target of each relation type, over all the `Link` fields in `headers`."""
    targets: dict[str, str] = {}
    if "Link" not in headers:
        return targets
    for target, text in LINK_VALUE.findall(
        ",".join(value for name, value in headers.items() if name.lower() == "link")
    ):
        # Of repeated parameters the first counts. With `anchor`, the link is about another resource.
        parameters = {name.lower(): value.strip('" ') for name, value in reversed(LINK_PARAMETER.findall(text))}
        if not parameters.get("anchor"):
            for relation in parameters.get("rel", "").lower().split():
                targets.setdefault(relation, target.strip())
    return targets


def resolve_link(request_url: str, link: str, is_secret: Callable[[str], bool]) -> str | None:
    """Return the path and query of `link`, or None if it is not at the origin of `request_url`.

    Query values for which `is_secret` returns True are omitted, because the result reaches the agent in a cursor.
    Signing adds them again.
    """
    try:
        target = urlsplit(urljoin(request_url, quote(link, safe=PATH_SAFE + "?#[]")))
    except ValueError:
        return None
    # A backend behind a proxy often writes its internal scheme or host, so a link with the same path is also accepted.
    if target.path != urlsplit(request_url).path and not resolve_same_origin_url(
        URL(request_url, encoded=True), target.geturl()
    ):
        return None
    pairs = [pair for pair in target.query.split("&") if pair and not is_secret(unquote_plus(pair.partition("=")[2]))]
    return f"{target.path}?{'&'.join(pairs)}"


def split_link(request_url: str, path_and_query: str) -> tuple[str, QueryPairs]:
    """Return the URL and the query for a result of `resolve_link`. Values keep the backend's own encoding."""
    path, _, query = path_and_query.partition("?")
    pairs = [pair.partition("=") for pair in query.split("&") if pair]
    url = urlsplit(request_url)._replace(path=path).geturl()
    return url, [
        (unquote_plus(name), PreEncodedText(unquote_plus(value), value) if separator else NO_VALUE)
        for name, separator, value in pairs
    ]
