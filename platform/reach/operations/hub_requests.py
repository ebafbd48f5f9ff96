"""Blocking HTTP requests to the hub. They use urllib, which imports much faster than an async client."""

import os
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from reach.protocol import json_codec
from reach.protocol.errors import InvalidInput, Unauthenticated, Unavailable, parse_error_reply

if TYPE_CHECKING:
    from reach.runtime.settings import CliSettings


def choose_key(settings: CliSettings, *kinds: str) -> str:
    """Return the first that is set of these credentials.

    They are: REACH_KEY if it is an administrator's or of one of `kinds`; the variable REACH_ADMIN_KEY; the credential
    of `reach login`; the admin key of reach-hub.yaml or `reach dev`; REACH_KEY of any kind.
    """
    from reach.operations.login_store import load_login

    own_key, admin_key = (key and key.get_secret_value() for key in (settings.key, settings.admin_key))
    if own_key and own_key.startswith(tuple(f"reach.{kind}." for kind in (*kinds, "admin"))):
        return str(own_key)
    key = os.environ.get("REACH_ADMIN_KEY") or load_login(settings.url) or admin_key or own_key
    if not key:
        raise Unauthenticated("Set REACH_KEY or REACH_ADMIN_KEY, run `reach login`, or run this beside `reach dev`.")
    return str(key)


def request_hub(method: str, path: str, body: Any = None, query: dict[str, Any] | None = None, **options: Any) -> Any:
    """Send a request as `open_hub_response` does, and return the decoded JSON response."""
    with open_hub_response(method, path, body, query, **options) as response:
        return json_codec.decode(response.read())


@contextmanager
def open_hub_response(
    method: str,
    path: str,
    body: Any = None,
    query: dict[str, Any] | None = None,
    *,
    prefer: tuple[str, ...] = (),
    key: str | None = None,
    timeout_s: float = 120,
) -> Iterator[HTTPResponse]:
    """Send a request, and yield the response before its body is read.

    `body` is sent as JSON unless it is bytes. `prefer` lists the kinds of REACH_KEY to use instead of the admin key.
    `key` overrides that choice, and "" sends none. Raises the hub's error as a ReachError, or Unavailable if the hub
    cannot be reached or the response is cut short.
    """
    from reach.runtime.settings import CliSettings

    settings = CliSettings.load()
    parameters = {name: value for name, value in (query or {}).items() if value is not None}
    url = settings.url.rstrip("/") + path + (f"?{urlencode(parameters, doseq=True)}" if parameters else "")
    if not url.startswith(("http://", "https://")):
        raise InvalidInput(f"REACH_URL is {settings.url!r}; write it like http://127.0.0.1:9090.")
    data = body if body is None or isinstance(body, bytes) else json_codec.encode(body)
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"}, method=method)
    if key := choose_key(settings, *prefer) if key is None else key:
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    # No proxies, as in the SDKs: a key must not pass through one by accident.
    handlers: list[urllib.request.BaseHandler] = [urllib.request.ProxyHandler({})]
    if url.startswith("https"):
        handlers.append(urllib.request.HTTPSHandler(context=settings.build_ssl_context()))
    try:
        with urllib.request.build_opener(*handlers).open(request, timeout=timeout_s) as response:
            yield response
    except urllib.error.HTTPError as error:
        with error:
            raise parse_error_reply(error.code, error.read(), url) from None
    except (OSError, HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise Unavailable(
            f"Cannot reach the hub at {settings.url} ({reason}). Start `reach dev`, or set REACH_URL."
        ) from None
