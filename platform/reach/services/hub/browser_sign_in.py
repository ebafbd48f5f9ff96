"""Signs a browser in at the identity provider: OpenID Connect's authorization code flow, with PKCE, state and nonce.

The flow's state is in a signed cookie, so any hub can finish what another started.
"""

import secrets
import ssl
import time
from hmac import compare_digest
from typing import Any

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.httpx_client import AsyncOAuth2Client
from authlib.oidc.core import CodeIDToken
from fastapi import Request
from fastapi.responses import RedirectResponse, Response
from joserfc.errors import JoseError

from reach.domain.token_claims import CLOCK_SKEW_S
from reach.protocol.errors import NotFound, Unauthenticated, Unavailable
from reach.protocol.identity import Identity
from reach.protocol.keys import Keyring
from reach.services.hub.oidc import PROVIDER_TIMEOUT_S, OidcProvider
from reach.services.hub.signed_tokens import issue_token, verify_token
from reach.settings import check_provider_url

FLOW_TTL_S = 600
COOKIE_NAME = "reach_sign_in"
TOKEN_PURPOSE = "sign-in attempt"


class BrowserSignIn:
    def __init__(self, provider: OidcProvider, ssl_context: ssl.SSLContext, keyring: Keyring, hub_url: str) -> None:
        """`hub_url` is the hub's address for browsers. No request header replaces it, since a proxy may alter those."""
        self.hub_url = hub_url.rstrip("/")
        self.is_secure = hub_url.startswith("https:")
        self._provider = provider
        self._ssl_context = ssl_context
        self._keyring = keyring

    def _create_client(self, callback_path: str) -> AsyncOAuth2Client:
        settings = self._provider.settings
        return AsyncOAuth2Client(
            settings.client_id,
            settings.client_secret.get_secret_value() if settings.client_secret else None,
            scope=settings.sign_in_scope,
            redirect_uri=self.hub_url + callback_path,
            code_challenge_method="S256",
            verify=self._ssl_context,
            timeout=PROVIDER_TIMEOUT_S,
        )

    async def _get_endpoint(self, name: str) -> str:
        try:
            return check_provider_url((await self._provider.get_metadata())[name])
        except KeyError, ValueError:
            raise Unavailable(f"The identity provider's discovery document has no usable {name}.") from None

    async def start(self, callback_path: str, data: dict[str, Any]) -> Response:
        """Return a redirect to the provider, which returns the browser to `callback_path`.

        `finish` returns `data`, which the browser can read but not change.
        """
        endpoint = await self._get_endpoint("authorization_endpoint")
        nonce, verifier = secrets.token_urlsafe(24), secrets.token_urlsafe(48)
        async with self._create_client(callback_path) as client:
            url, state = client.create_authorization_url(endpoint, nonce=nonce, code_verifier=verifier)
        flow = {"state": state, "nonce": nonce, "verifier": verifier, "path": callback_path, "data": data}
        response = RedirectResponse(url, 303, {"Cache-Control": "no-store", "Referrer-Policy": "no-referrer"})
        response.set_cookie(
            COOKIE_NAME,
            issue_token(self._keyring, TOKEN_PURPOSE, flow, time.time() + FLOW_TTL_S),
            max_age=FLOW_TTL_S,
            path=callback_path,
            httponly=True,
            samesite="lax",
            secure=self.is_secure,
        )
        return response

    async def finish(self, request: Request) -> tuple[Identity, dict[str, Any]]:
        """Return the user of the provider's callback `request`, and the `data` that `start` was given.

        Raises Unauthenticated, or Unavailable if the provider cannot be reached.
        """
        query, cookie = request.query_params, request.cookies.get(COOKIE_NAME)
        flow = verify_token(self._keyring, TOKEN_PURPOSE, cookie) if cookie else None
        is_same_state = flow and compare_digest(flow["state"].encode(), query.get("state", "").encode())
        if not (flow and is_same_state and request.url.path == flow["path"]):
            raise Unauthenticated(f"That sign-in did not start in this browser, at {self.hub_url}. Start again.")
        if not query.get("code"):
            raise Unauthenticated(f"The identity provider refused the sign-in: {query.get('error', 'no code')[:100]}.")
        token = await self._exchange_code(query["code"], flow)
        client_id = str(self._provider.settings.client_id)
        claims = await self._provider.verify_token(str(token.get("id_token")), client_id)
        expected = {"nonce": flow["nonce"], "client_id": client_id}
        try:
            CodeIDToken(claims, {}, params=expected).validate(leeway=int(CLOCK_SKEW_S))
        except JoseError as error:
            raise Unauthenticated(f"The provider's ID token is invalid: {error.description}.") from None
        return self._provider.read_identity(claims), flow["data"]

    async def _exchange_code(self, code: str, flow: dict[str, Any]) -> dict[str, Any]:
        endpoint = await self._get_endpoint("token_endpoint")
        try:
            async with self._create_client(flow["path"]) as client:
                return dict(await client.fetch_token(endpoint, code=code, code_verifier=flow["verifier"]))
        except AuthlibBaseError as error:
            raise Unauthenticated(f"The identity provider refused the sign-in: {error.error}.") from None
        except (httpx2.HTTPError, ValueError) as error:
            raise Unavailable(f"The identity provider's token endpoint failed: {type(error).__name__}.") from None


def get_browser_sign_in(request: Request) -> BrowserSignIn:
    """Return the hub's BrowserSignIn. Raise NotFound if it has no OAuth client."""
    browser_sign_in: BrowserSignIn | None = request.app.state.hub.browser_sign_in
    if browser_sign_in is None:
        raise NotFound("This hub has no single sign-on; it needs the settings oidc.issuer and oidc.client_id.")
    return browser_sign_in
