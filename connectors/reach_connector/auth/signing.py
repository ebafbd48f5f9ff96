"""Request signing: HMAC over a timestamp and the sorted parameters, or a custom signing function."""

import base64
import hashlib
import hmac
import importlib
import secrets
import string
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from pydantic import Field, field_validator

from reach.manifest.values import EnvName, Lower, Text
from reach.protocol.errors import InvalidInput
from reach_connector.auth.plugin import Auth
from reach_connector.service import threads
from reach_connector.service.module_loader import import_file
from reach_connector.service.resources import Resources
from reach_connector.transport.request import Request

TEMPLATE_FIELDS = (
    "method",
    "host",
    "path",
    "params",
    "raw_params",
    "timestamp",
    "nonce",
    "key_id",
    "body",
    "body_sha256",
)


class Hmac(Auth):
    secret_env: EnvName
    key_id: Text | None = None
    algorithm: Annotated[Literal["sha256", "sha512", "sha1", "md5"], Lower] = "sha256"
    encoding: Literal["hex", "HEX", "base64"] = "hex"
    timestamp: Literal["seconds", "milliseconds", "iso"] = "seconds"
    template: str = "{method}\n{path}\n{params}\n{timestamp}\n{body_sha256}"
    location: Annotated[Literal["header", "query"], Lower] = Field(default="header", alias="in")
    signature_name: str | None = None
    timestamp_name: str | None = None
    key_id_name: str | None = None
    nonce_name: str | None = None
    _secret: bytes = b""

    @field_validator("template")
    @classmethod
    def _check_template_fields(cls, template: str) -> str:
        for _, name, _, _ in string.Formatter().parse(template):
            if name is not None and name not in TEMPLATE_FIELDS:
                raise ValueError(f"{{{name}}} is not one of {', '.join(TEMPLATE_FIELDS)}")
        return template

    async def open(self, resources: Resources) -> None:
        self._secret = resources.secrets.from_env(self.secret_env).encode()

    def _set_field(self, request: Request, name: str | None, default_name: str, value: str) -> None:
        if self.location == "query":
            request.set_query(name or default_name, value)
        else:
            request.set_header(name or "X-" + default_name.title().replace("_", "-"), value)

    async def sign(self, request: Request) -> None:
        now, nonce, body, url = time.time(), secrets.token_hex(16), request.body or b"", urlsplit(request.url)
        timestamp_text = {
            "seconds": str(int(now)),
            "milliseconds": str(int(now * 1000)),
            "iso": datetime.fromtimestamp(now, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        }[self.timestamp]
        self._set_field(request, self.timestamp_name, "timestamp", timestamp_text)
        if self.key_id:
            self._set_field(request, self.key_id_name, "key_id", self.key_id)
        if self.nonce_name or "{nonce}" in self.template:
            self._set_field(request, self.nonce_name, "nonce", nonce)
        is_form = "x-www-form-urlencoded" in request.headers.get("Content-Type", "")
        pairs = sorted([*request.query, *(parse_qsl(body.decode(), keep_blank_values=True) if is_form else ())])
        text = self.template.format(
            method=request.method,
            host=url.netloc,
            path=url.path or "/",
            params=urlencode(pairs, quote_via=quote),
            raw_params="&".join(f"{name}={value}" for name, value in pairs),
            timestamp=timestamp_text,
            nonce=nonce,
            key_id=self.key_id or "",
            body=body.decode(errors="surrogateescape"),
            body_sha256=hashlib.sha256(body).hexdigest(),
        )
        digest = hmac.digest(self._secret, text.encode(errors="surrogateescape"), self.algorithm)
        encodings = {"hex": digest.hex(), "HEX": digest.hex().upper(), "base64": base64.b64encode(digest).decode()}
        self._set_field(request, self.signature_name, "signature", encodings[self.encoding])


class Custom(Auth):
    """Calls `function(request, secrets)`, sync or async, which changes the request in place."""

    function: str
    secrets_env: dict[str, EnvName] = {}
    _sign_function: Callable[..., Any]
    _secrets: dict[str, str]

    @field_validator("function")
    @classmethod
    def _check_function_reference(cls, reference: str) -> str:
        if not reference.rpartition(":")[0]:
            raise ValueError("write it like signer.py:sign or our_sdk.signing:sign")
        return reference

    async def open(self, resources: Resources) -> None:
        module_reference, _, name = self.function.rpartition(":")
        module = (
            import_file(resources.resolve_path(module_reference))
            if module_reference.endswith(".py")
            else importlib.import_module(module_reference)
        )
        if not callable(getattr(module, name, None)):
            raise InvalidInput(f"{module_reference} has no function {name}.")
        self._sign_function = getattr(module, name)
        self._secrets = {key: resources.secrets.from_env(variable) for key, variable in self.secrets_env.items()}

    async def sign(self, request: Request) -> None:
        await threads.run_function(self._sign_function, None, request, self._secrets)
