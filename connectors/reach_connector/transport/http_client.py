"""The HTTP client for backends and token endpoints: signing, redirects and classification of network errors."""

import asyncio
import contextlib
import io
import ssl
from collections.abc import Mapping
from dataclasses import dataclass

import aiohttp
from yarl import URL

from reach.protocol import limits
from reach.runtime.hub_client import MAX_UNCHUNKED_BYTES
from reach_connector.errors import BackendTimeout, NotSent, OutcomeUnknown, ToolError
from reach_connector.service.resources import Resources
from reach_connector.transport.query import encode_query
from reach_connector.transport.request import Request, RequestSigner

MAX_REDIRECTS = 5


@dataclass(slots=True)
class HttpResponse:
    status: int
    headers: Mapping[str, str]
    body: bytes
    content_type: str
    charset: str | None
    is_truncated: bool = False
    """The body is over the payload limit, and was not read to its end."""


async def _prevent_resend(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    """Hide connection errors from aiohttp, which would otherwise resend a PUT, DELETE or GET."""
    try:
        return await send(request)
    except aiohttp.ClientConnectorError:
        raise
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise _build_connection_lost_error(error) from error


def _build_connection_lost_error(error: Exception) -> OutcomeUnknown:
    return OutcomeUnknown(f"The connection broke before the backend had answered ({type(error).__name__}).")


def resolve_same_origin_url(url: URL, location: str) -> URL | None:
    """Return `location` resolved against `url`, or None if it has another scheme, host or port, or has userinfo."""
    with contextlib.suppress(ValueError):
        target = url.join(URL(location))
        if (target.scheme, target.host, target.port, target.user) == (url.scheme, url.host, url.port, None):
            return target
    return None


def copy_request_with_url(request: Request, target: URL) -> Request:
    """Return a copy of `request` with the URL and query of `target`."""
    request = request.copy()
    request.url, request.query = str(target.with_query(None).with_fragment(None)), list(target.query.items())
    return request


class HttpTransport:
    def __init__(self, resources: Resources, credentials: RequestSigner, tls: ssl.SSLContext | bool = True) -> None:
        self._credentials = credentials
        self._tls = tls
        self._read_session = resources.get_or_create(
            "http reads", lambda: _create_session(resources, force_close=False)
        )
        self._write_session = resources.get_or_create(
            "http writes", lambda: _create_session(resources, force_close=True)
        )

    async def send_request(
        self,
        request: Request,
        *,
        is_write: bool,
        connect_timeout_s: float,
        read_timeout_s: float,
        can_resend: bool = True,
    ) -> HttpResponse:
        """Sign and send `request`. `read_timeout_s` bounds each wait for data.

        If `can_resend` is set, the request is sent again after a 401, or a redirect that proves that it was not
        applied. Raise NotSent if no connection was made, and OutcomeUnknown if it failed after that.
        """
        timeout = aiohttp.ClientTimeout(total=None, connect=connect_timeout_s, sock_read=read_timeout_s)
        is_renewed = False
        for _ in range(MAX_REDIRECTS + 1):
            signed = await self._credentials.sign_request(request)
            response = await self._send_once(signed, is_write, timeout, connect_timeout_s + read_timeout_s)
            if response.status == 401 and not is_renewed and await self._credentials.renew(signed) and can_resend:
                is_renewed = True
            elif can_resend and _can_follow_redirect(request, response, is_write=is_write):
                request = _follow_redirect(request, response)
            else:
                return response
        raise ToolError(f"The backend redirected more than {MAX_REDIRECTS} times.", code="bad_redirect")

    async def _send_once(
        self, request: Request, is_write: bool, timeout: aiohttp.ClientTimeout, headers_timeout_s: float
    ) -> HttpResponse:
        query = f"?{encode_query(request.query)}" if request.query else ""
        url, body = URL(request.url + query, encoded=True), request.body
        try:
            # aiohttp starts its read timeout after the body is sent, so it would not end a stalled upload.
            async with asyncio.timeout(headers_timeout_s):
                reply = await (self._write_session if is_write else self._read_session).request(
                    request.method,
                    url,
                    headers=request.headers,
                    data=io.BytesIO(body) if body and len(body) > MAX_UNCHUNKED_BYTES else body,
                    timeout=timeout,
                    ssl=self._tls,
                    allow_redirects=False,
                    skip_auto_headers=("Content-Type",),
                )
            async with reply:
                buffer = io.BytesIO()  # Unlike a join, it never holds the body twice.
                async for chunk in reply.content.iter_any():
                    buffer.write(chunk)
                    if buffer.tell() > limits.PAYLOAD_BYTES:
                        break
                content, is_truncated = buffer.getvalue(), buffer.tell() > limits.PAYLOAD_BYTES
                content_type = reply.content_type.lower()
                return HttpResponse(reply.status, reply.headers, content, content_type, reply.charset, is_truncated)
        except aiohttp.ConnectionTimeoutError as error:
            raise NotSent(f"No connection to {url.host}:{url.port} within {timeout.connect:g} s.") from error
        except aiohttp.ClientConnectorError as error:
            raise NotSent(f"Cannot connect to {url.host}:{url.port}: {error.os_error}") from error
        except TimeoutError as error:
            raise BackendTimeout(f"The backend did not answer within {timeout.sock_read} s.") from error
        except (aiohttp.ClientError, OSError) as error:
            raise _build_connection_lost_error(error) from error


def _can_follow_redirect(request: Request, response: HttpResponse, *, is_write: bool) -> bool:
    if "Location" not in response.headers:
        return False
    if not is_write:
        return response.status in (301, 302, 303, 307, 308)
    if response.status == 307:
        # Starlette and Next.js redirect with 307 by default, also to a login page, or after a handler has committed.
        # Only a router's correction of a trailing slash is known to come before the handler.
        url = URL(request.url, encoded=True)
        target = resolve_same_origin_url(url, response.headers["Location"])
        return target is not None and target.path != url.path and target.path.rstrip("/") == url.path.rstrip("/")
    return response.status == 308


def _follow_redirect(request: Request, response: HttpResponse) -> Request:
    target = resolve_same_origin_url(URL(request.url, encoded=True), response.headers["Location"])
    if target is None:
        raise ToolError("The backend redirected to another origin, which is refused.", code="bad_redirect")
    request = copy_request_with_url(request, target)
    if response.status == 303:
        request.method, request.body = "GET", None
    return request


def _create_session(resources: Resources, *, force_close: bool) -> aiohttp.ClientSession:
    # Writes use `force_close`: a server that closes an idle connection as it is reused would leave a write unknown.
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=force_close),
        cookie_jar=aiohttp.DummyCookieJar(),  # A cookie set for one agent's call must not go out with another's.
        middlewares=(_prevent_resend,) if force_close else (),
    )
    resources.stack.push_async_callback(session.close)
    return session
