"""OAuth 2 on behalf of a user: the settings, and the requests to the provider."""

import asyncio
import time
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator
from yarl import URL

from reach.manifest.values import Address, EnvName, Lower, Text, wrap_in_list
from reach.protocol.errors import InvalidInput
from reach.protocol.grants import GrantClient, compute_digest
from reach_connector.auth.oauth2 import OAuthClient, find_token_error
from reach_connector.auth.plugin import Auth
from reach_connector.auth.static import ApiKey, Basic, Bearer
from reach_connector.auth.token_replies import UserTokens, is_grant_rejected, parse_token_reply
from reach_connector.errors import NotSent, OutcomeUnknown, ToolError, UserNotAuthorized
from reach_connector.service.resources import Resources
from reach_connector.transport.request import Request

TOKEN_EXCHANGE = "urn:ietf:params:oauth:grant-type:token-exchange"
ACCESS_TOKEN_TYPE = "urn:ietf:params:oauth:token-type:access_token"
REFRESH_TOKEN_TYPE = "urn:ietf:params:oauth:token-type:refresh_token"
MIN_ENCRYPTION_KEY_CHARS = 32
READ_TIMEOUT_S = 12.0


class GrantRejectedError(Exception):
    """The user's grant is missing or permanently invalid. The argument is the provider's reason, if it gave one."""


class UserOAuth2(OAuthClient):
    """Sends the token of the call's user, obtained by consent if `authorization_url` is set, else by token exchange."""

    on_behalf_of: Annotated[Literal["user"], Lower]
    authorization_url: Address | None = None
    authorization_params: dict[str, Text] = {}
    revocation_url: Address | None = None
    encryption_key_env: Annotated[list[EnvName], BeforeValidator(wrap_in_list)] = []

    _private_keys: list[Any]
    _grant_client: GrantClient

    @model_validator(mode="after")
    def _check_required_settings(self) -> Self:
        for url in (self.token_url, self.authorization_url, self.revocation_url):
            if url and not url.startswith(("http://", "https://")):
                raise ValueError(f"{url} must start with https:// or http://")
        if self.authorization_params and not self.authorization_url:
            raise ValueError("authorization_params needs authorization_url")
        if not (self.authorization_url or self.client_secret_env or self.client_certificate):
            raise ValueError("token exchange needs client_secret_env or client_certificate")
        # A key that derives from the client secret would lose every consent when that secret is rotated.
        if not self.encryption_key_env and (self.authorization_url or not self.client_secret_env):
            raise ValueError("give encryption_key_env, a variable with the key that encrypts the users' stored tokens")
        return self

    def conflicts_with(self, other: Auth) -> bool:
        """Return True if one tool cannot have both this method and `other`."""
        match other:
            case UserOAuth2():
                return True
            case OAuthClient(header=header) | Bearer(header=header) | ApiKey(location="header", name=header):
                return header.lower() == self.header.lower()
        return isinstance(other, Basic) and self.header.lower() == "authorization"

    async def open(self, resources: Resources) -> None:
        try:
            from reach.protocol.token_encryption import derive_private_key, export_public_key
        except ModuleNotFoundError as error:
            raise InvalidInput(f"on_behalf_of needs {error.name}: pip install 'reach-bus[oauth]'") from None
        await super().open(resources)
        client_id, client_secret = self._client_credentials
        secrets = [resources.secrets.from_env(variable) for variable in self.encryption_key_env]
        if secrets and len(secrets[0]) < MIN_ENCRYPTION_KEY_CHARS:
            raise InvalidInput(
                f"{self.encryption_key_env[0]} needs at least {MIN_ENCRYPTION_KEY_CHARS} characters; "
                "make one with `openssl rand -hex 32`."
            )
        self._private_keys = [
            await resources.get_or_create(
                ("private key", secret, client_id),
                lambda secret=secret: asyncio.create_task(asyncio.to_thread(derive_private_key, secret, client_id)),  # type: ignore[misc]
            )
            for secret in filter(None, [*secrets, client_secret])
        ]
        scope, authorization_url = " ".join(self.scope), None
        if self.authorization_url:
            query = {**self.authorization_params, "client_id": client_id, **({"scope": scope} if scope else {})}
            authorization_url = str(URL(self.authorization_url).update_query(query))
        # Only the settings that determine what a token permits, so that a change to another keeps the grants.
        settings = self.token_url, client_id, sorted(self.scope), sorted(self.params.items()), bool(authorization_url)
        self._grant_client = GrantClient(
            id=compute_digest(*settings, sorted(self.authorization_params.items())),
            public_key=export_public_key(self._private_keys[0]),
            scope=scope,
            authorization_url=authorization_url,
        )

    @property
    def grant_client(self) -> GrantClient:
        return self._grant_client

    @property
    def private_keys(self) -> list[Any]:
        return self._private_keys

    async def sign(self, request: Request) -> None:
        if request.user_token is None:
            raise build_identity_error()
        request.set_header(self.header, f"{self.prefix} {await request.user_token.get_token()}".lstrip())

    async def renew(self, refused: Request) -> bool:
        assert refused.user_token
        refused.user_token.reject_token(refused.headers[self.header].removeprefix(self.prefix).lstrip())
        return True

    async def fetch_tokens(self, input_token: dict[str, str] | None, refresh_token: str | None) -> UserTokens:
        """Return new tokens for `input_token` or, if that is absent or rejected, for `refresh_token`.

        `input_token` has the user's `access_token`, or the `code`, `code_verifier` and `redirect_uri` of a consent.
        Raises GrantRejectedError if neither is valid, and NotSent for any failure that is not specific to this user.
        """
        if input_token:
            try:
                return await self._redeem_input_token(input_token)
            except GrantRejectedError:
                if not refresh_token:
                    raise
        assert refresh_token
        return await self._refresh_tokens(refresh_token)

    async def _redeem_input_token(self, input_token: dict[str, str]) -> UserTokens:
        if self.authorization_url:
            form = {name: input_token[name] for name in ("code", "code_verifier", "redirect_uri")}
            return (await self._request_tokens(self.params | form | {"grant_type": "authorization_code"}))[0]
        form = {"scope": " ".join(self.scope), "subject_token_type": ACCESS_TOKEN_TYPE, **self.params}
        form |= {"grant_type": TOKEN_EXCHANGE, "subject_token": input_token["access_token"]}
        try:
            tokens, issued_type = await self._request_tokens(form)
        except GrantRejectedError:
            if form.get("requested_token_type") != REFRESH_TOKEN_TYPE:
                raise
            # Keycloak exchanges a token of an offline session, which MCP clients request, only for an access token.
            tokens, issued_type = await self._request_tokens(form | {"requested_token_type": ACCESS_TOKEN_TYPE})
        # RFC 8693 returns a token of any type in `access_token`. Keycloak returns both tokens under their own names.
        if issued_type == REFRESH_TOKEN_TYPE and not tokens.refresh_token:
            return await self._refresh_tokens(tokens.access_token)
        return tokens

    async def _refresh_tokens(self, refresh_token: str) -> UserTokens:
        form = {
            **self.params,
            "requested_token_type": "",
            "grant_type": "refresh_token",
            "refresh_token": refresh_token,
        }
        return (await self._request_tokens(form))[0]

    async def _request_tokens(self, form: dict[str, str]) -> tuple[UserTokens, Any]:
        """Return the tokens that the provider issues for `form`, and their `issued_token_type`."""
        requested_at = time.time()
        status, data = await self._send_form(self.token_url, form)
        if message := find_token_error(status, data):
            sent_tokens = (form.get(name, "") for name in ("subject_token", "refresh_token", "code", "code_verifier"))
            message = self._resources.secrets.mask_text(message, sent_tokens)
            raise (
                GrantRejectedError(message)
                if is_grant_rejected(status, data)
                else NotSent(message, code="backend_auth")
            )
        return parse_token_reply(data, requested_at, form.get("refresh_token")), data.get("issued_token_type")

    async def _send_form(self, url: str, form: dict[str, str]) -> tuple[int, Any]:
        # Every failure is NotSent: a lost reply from the provider leaves no doubt about the backend.
        try:
            return await self._post_form(url, form, READ_TIMEOUT_S)
        except NotSent:
            raise
        except (ToolError, OutcomeUnknown, TimeoutError) as error:
            raise NotSent(f"The request to {url} failed: {error or 'timeout'}", code="backend_auth") from None

    async def revoke_tokens(self, tokens: UserTokens) -> None:
        """Revoke `tokens` at `revocation_url`, if that is set. Raises NotSent unless the provider confirms it."""
        if self.revocation_url:
            hint = "refresh_token" if tokens.refresh_token else "access_token"
            form = {"token": tokens.refresh_token or tokens.access_token, "token_type_hint": hint}
            status, _ = await self._send_form(self.revocation_url, form)
            if status >= 300:
                raise NotSent(f"The revocation endpoint answered {status}.", code="backend_auth")


def build_identity_error() -> UserNotAuthorized:
    return UserNotAuthorized(
        "This tool calls its backend as the user, and the call has no verified user. Send the user's access token.",
        code="identity_required",
    )
