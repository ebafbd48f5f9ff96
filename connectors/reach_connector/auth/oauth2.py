"""OAuth 2: client credentials and refresh tokens."""

import asyncio
import math
import time
from typing import Annotated, Any, Literal, Self
from urllib.parse import quote_plus, urlencode

from pydantic import model_validator
from yarl import URL

from reach.manifest.values import Address, EnvName, HeaderName, Lower, Text, Texts
from reach_connector.auth.plugin import SIGN_DEADLINE, Auth, Credentials
from reach_connector.auth.refresh_tokens import RefreshTokenStore, open_refresh_token_store
from reach_connector.auth.static import MutualTls, build_basic_header
from reach_connector.errors import NotSent, Throttled
from reach_connector.service.error_details import describe_error
from reach_connector.service.resources import Resources
from reach_connector.service.secrets import read_env
from reach_connector.transport.http_client import HttpTransport, copy_request_with_url
from reach_connector.transport.http_observation import observe_response
from reach_connector.transport.request import Request

RENEWAL_MARGIN_S = 60.0
# An abandoned reply can hold the only copy of a rotated refresh token, so the read timeout exceeds a call's.
CONNECT_TIMEOUT_S, READ_TIMEOUT_S = 2.0, 30.0


class OAuthClient(Auth):
    """The settings of an OAuth 2 client, and its authenticated requests to the provider."""

    token_url: Address
    client_id: Text | None = None
    client_id_env: EnvName | None = None
    client_secret_env: EnvName | None = None
    client_auth: Annotated[Literal["basic", "body"], Lower] = "basic"
    scope: Texts = []
    params: dict[str, Text] = {}
    header: HeaderName = "Authorization"
    prefix: str = "Bearer"
    ca_file: str | None = None
    client_certificate: MutualTls | None = None

    _resources: Resources
    _transport: HttpTransport
    _client_credentials: tuple[str, str] = ("", "")

    @model_validator(mode="after")
    def _check_client_id(self) -> Self:
        if (self.client_id is None) == (self.client_id_env is None):
            raise ValueError("give either client_id or client_id_env")
        return self

    async def open(self, resources: Resources) -> None:
        self._resources = resources
        secret = resources.secrets.from_env(self.client_secret_env) if self.client_secret_env else ""
        self._client_credentials = read_env(self.client_id_env) if self.client_id_env else self.client_id or "", secret
        if self.client_certificate:
            await self.client_certificate.open(resources)
        credentials = Credentials([self.client_certificate] if self.client_certificate else [])
        needs_own_tls = self.ca_file or self.client_certificate
        self._transport = HttpTransport(
            resources, credentials, credentials.get_tls_context(resources, self.ca_file) if needs_own_tls else True
        )

    async def _post_form(self, url: str, form: dict[str, str], read_timeout_s: float) -> tuple[int, Any]:
        """Send the non-empty fields of `form` as this client, and return the reply's status and JSON data.

        Raises Throttled for a rate limit, and TimeoutError or an error of HttpTransport if there is no reply.
        """
        headers = {"Content-Type": "application/x-www-form-urlencoded", "Accept": "application/json"}
        client_id, secret = self._client_credentials
        if secret and self.client_auth == "basic":
            headers["Authorization"] = build_basic_header(self._resources, quote_plus(client_id), quote_plus(secret))
        else:
            form = {"client_id": client_id, "client_secret": secret} | form
        body = urlencode({name: value for name, value in form.items() if value})
        request = copy_request_with_url(Request("POST", "", headers=headers, body=body.encode()), URL(url))
        async with asyncio.timeout(CONNECT_TIMEOUT_S + 2 * read_timeout_s):
            response = await self._transport.send_request(
                request, is_write=True, connect_timeout_s=CONNECT_TIMEOUT_S, read_timeout_s=read_timeout_s
            )
        observation = observe_response(response, "json")
        if observation.retry_after_s is not None:
            raise Throttled(f"The token endpoint answered {response.status}.", observation.retry_after_s)
        return response.status, observation.reply.data


def find_token_error(status: int, data: Any) -> str | None:
    """Return a description of a token endpoint's reply, unless it contains an access token."""
    if status < 300 and isinstance(data, dict) and isinstance(data.get("access_token"), str):
        return None
    reason = describe_error(data)[0] if status >= 300 else "its reply has no access_token"
    return f"The token endpoint answered {status}: {reason}"


def compute_usable_s(lifetime_s: float) -> float:
    """Return for how long to send a token that expires in `lifetime_s`."""
    return lifetime_s - min(RENEWAL_MARGIN_S, lifetime_s / 10)


class OAuth2(OAuthClient):
    """Sends an OAuth 2 access token. Concurrent calls that find it missing, expired or rejected share one refresh."""

    refresh_token_env: EnvName | None = None
    refresh_token_file: str | None = None

    _refresh_tokens: RefreshTokenStore | None = None
    _header_value: str = ""
    _valid_until: float = 0.0
    _fetch_task: asyncio.Task[str] | None = None

    @model_validator(mode="after")
    def _check_required_settings(self) -> Self:
        if not (self.client_secret_env or self.refresh_token_env or self.refresh_token_file or self.client_certificate):
            raise ValueError("give client_secret_env, or a refresh token with refresh_token_env or refresh_token_file")
        return self

    async def open(self, resources: Resources) -> None:
        await super().open(resources)
        if self.refresh_token_env or self.refresh_token_file:
            self._refresh_tokens = open_refresh_token_store(resources, self.refresh_token_env, self.refresh_token_file)
        resources.stack.push_async_callback(self._wait_for_fetch)

    async def _wait_for_fetch(self) -> None:
        if self._fetch_task:  # Its reply may hold the only copy of the next refresh token.
            await asyncio.gather(self._fetch_task, return_exceptions=True)

    async def sign(self, request: Request) -> None:
        if time.monotonic() < self._valid_until:
            request.set_header(self.header, self._header_value)
            return
        if self._fetch_task is None or self._fetch_task.done():
            self._fetch_task = asyncio.create_task(self._fetch_token())
            self._fetch_task.add_done_callback(lambda task: task.cancelled() or task.exception())
        fetch_task, deadline = self._fetch_task, SIGN_DEADLINE.get()
        await asyncio.wait([fetch_task], timeout=deadline and max(deadline - time.monotonic(), 0))
        if not fetch_task.done():
            raise NotSent("The token endpoint has not answered yet.", code="backend_auth")
        request.set_header(self.header, fetch_task.result())

    async def renew(self, refused: Request) -> bool:
        if refused.headers.get(self.header) == self._header_value:
            self._valid_until = 0.0
        return True

    async def _fetch_token(self) -> str:
        if self._refresh_tokens is None:
            return await self._request_token(None)
        async with self._refresh_tokens.lock:
            return await self._request_token(self._refresh_tokens.load())

    async def _request_token(self, refresh_token: str | None) -> str:
        requested_at, form = time.monotonic(), {"grant_type": "client_credentials", "scope": " ".join(self.scope)}
        if refresh_token:
            form |= {"grant_type": "refresh_token", "refresh_token": refresh_token}
        status, grant = await self._post_form(self.token_url, form | self.params, READ_TIMEOUT_S)
        if message := find_token_error(status, grant):
            raise NotSent(message, code="backend_auth")
        if self._refresh_tokens and grant.get("refresh_token") not in (None, "", refresh_token):
            self._refresh_tokens.save(grant["refresh_token"])
        secrets = self._resources.secrets
        self._header_value = f"{self.prefix} {secrets.add(grant['access_token'], expires=True)}".lstrip()
        self._valid_until = requested_at + compute_usable_s(float(grant.get("expires_in") or math.inf))
        return self._header_value
