"""Static credentials: a bearer token, an API key, a password or a client certificate."""

import base64
import os
import ssl
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from reach.manifest.values import EnvName, HeaderName, Lower, Text
from reach.protocol.errors import InvalidInput
from reach_connector.auth.plugin import Auth
from reach_connector.service.resources import Resources
from reach_connector.service.secrets import read_env
from reach_connector.transport.request import Request


class Bearer(Auth):
    token_env: EnvName
    header: HeaderName = "Authorization"
    prefix: str = "Bearer"
    _header_value: str = ""

    async def open(self, resources: Resources) -> None:
        self._header_value = f"{self.prefix} {resources.secrets.from_env(self.token_env)}".lstrip()

    async def sign(self, request: Request) -> None:
        request.set_header(self.header, self._header_value)


class ApiKey(Auth):
    key_env: EnvName
    name: Text = "X-API-Key"
    location: Annotated[Literal["header", "query", "cookie"], Lower] = Field(default="header", alias="in")
    _key: str = ""

    async def open(self, resources: Resources) -> None:
        self._key = resources.secrets.from_env(self.key_env)

    async def sign(self, request: Request) -> None:
        if self.location == "query":
            request.set_query(self.name, self._key)
        elif self.location == "cookie":
            other_cookies = request.headers.get("Cookie")
            request.set_header("Cookie", "; ".join(filter(None, [f"{self.name}={self._key}", other_cookies])))
        else:
            request.set_header(self.name, self._key)


def build_basic_header(resources: Resources, username: str, password: str) -> str:
    return "Basic " + resources.secrets.add(base64.b64encode(f"{username}:{password}".encode()).decode())


class Basic(Auth):
    """HTTP Basic authentication, and the login of a PostgreSQL or Kafka backend."""

    username: Text | None = None
    username_env: EnvName | None = None
    password_env: EnvName | None = None
    _login: tuple[str, str] = ("", "")
    _header_value: str = ""

    @model_validator(mode="after")
    def _check_username(self) -> Self:
        if (self.username is None) == (self.username_env is None):
            raise ValueError("give either username or username_env")
        return self

    async def open(self, resources: Resources) -> None:
        username = read_env(self.username_env) if self.username_env else self.username or ""
        password = ""
        if self.password_env and os.environ.get(self.password_env) != "":  # An unset variable is still an error.
            password = resources.secrets.from_env(self.password_env)
        if self.username_env and not password:  # APIs such as Stripe's take their key as the username.
            resources.secrets.add(username)
        self._login = username, password
        self._header_value = build_basic_header(resources, *self._login)

    @property
    def login(self) -> tuple[str, str]:
        return self._login

    async def sign(self, request: Request) -> None:
        request.set_header("Authorization", self._header_value)


class MutualTls(Auth):
    cert_file: str
    key_file: str | None = None
    password_env: EnvName | None = None
    _files: tuple[Path, Path] = (Path(), Path())
    _password: str = ""

    async def open(self, resources: Resources) -> None:
        self._files = resources.resolve_path(self.cert_file), resources.resolve_path(self.key_file or self.cert_file)
        self._password = resources.secrets.from_env(self.password_env) if self.password_env else ""
        # Invalid files must fail at start-up, not in the first call.
        self.secure(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))

    @property
    def files(self) -> tuple[Path, Path]:
        return self._files

    def secure(self, context: ssl.SSLContext) -> None:
        try:
            context.load_cert_chain(*self._files, password=self._password)
        except OSError as error:
            raise InvalidInput(
                f"Cannot load the client certificate {self.cert_file} and its key ({error.strerror}). "
                "Both must be PEM, and an encrypted key needs password_env."
            ) from None
