"""Access tokens for Kafka's OAUTHBEARER login, from the client credentials grant (RFC 6749, section 4.4).

aiokafka cannot re-authenticate an open connection. The broker closes one whose token has expired, and the client then
opens another with the current token.
"""

import base64
import ssl
import time
from urllib.parse import quote_plus

import aiohttp
import msgspec
from aiokafka.abc import AbstractTokenProvider

from reach.runtime.kafka_oauth_settings import KafkaOAuthSettings

REQUEST_TIMEOUT_S = 5.0
# A new connection gets a token with at least this fraction of its lifetime left, unless the provider is down.
MIN_LIFETIME_FRACTION = 0.75


class TokenRequestError(ConnectionError):
    """No token was issued. It is an OSError, so that aiokafka retries it as it does any failed connection."""

    def __init__(self, message: str, *, is_refusal: bool = False) -> None:
        super().__init__(message)
        self.is_refusal = is_refusal


class _TokenResponse(msgspec.Struct):
    access_token: str = ""
    expires_in: float = 60
    error: str = ""


class KafkaTokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    """Caches one token for all the Kafka clients of a process, on any event loop."""

    def __init__(self, settings: KafkaOAuthSettings, ssl_context: ssl.SSLContext) -> None:
        self._settings = settings
        self._ssl_context = ssl_context
        self._token = ""
        self._refresh_at = self._expires_at = float("-inf")

    def extensions(self) -> dict[str, str]:
        return self._settings.get_extensions()

    async def token(self) -> str:
        """Return a valid access token. Raise TokenRequestError if there is none and the provider issues none."""
        requested_at = time.time()  # The monotonic clock stops while the machine is suspended.
        if requested_at >= self._refresh_at:
            try:
                response = await self._request_token()
            except TokenRequestError:
                if time.time() >= self._expires_at:
                    raise
            else:
                self._token, self._expires_at = response.access_token, requested_at + response.expires_in
                self._refresh_at = self._expires_at - response.expires_in * MIN_LIFETIME_FRACTION
        return self._token

    async def _request_token(self) -> _TokenResponse:
        settings, url = self._settings, self._settings.token_url
        login = f"{quote_plus(settings.client_id)}:{quote_plus(settings.client_secret.get_secret_value())}"
        form = {"grant_type": "client_credentials", "scope": settings.scope, "audience": settings.audience}
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=REQUEST_TIMEOUT_S)) as session,
                session.post(
                    url,
                    data={name: value for name, value in form.items() if value},
                    headers={"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"},
                    ssl=self._ssl_context,
                    allow_redirects=False,
                ) as reply,
            ):
                content = await reply.read()
        except (aiohttp.ClientError, OSError) as error:
            raise TokenRequestError(
                f"Cannot reach the token endpoint {url} ({str(error) or type(error).__name__}). "
                "Check REACH_KAFKA_OAUTH__TOKEN_URL."
            ) from error
        try:
            response = msgspec.json.decode(content, type=_TokenResponse, strict=False)
        except msgspec.DecodeError:
            response = _TokenResponse()
        if reply.status == 200 and response.access_token:
            return response
        raise TokenRequestError(
            f"{url} issues no token to the client {settings.client_id} "
            f"({f'HTTP {reply.status} {response.error[:100]}'.strip()}). Check REACH_KAFKA_OAUTH__CLIENT_ID, "
            "__CLIENT_SECRET, __SCOPE and __TOKEN_URL.",
            is_refusal=reply.status < 500 and reply.status != 429,
        )
