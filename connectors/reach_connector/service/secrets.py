"""Read secrets, and mask them in everything that leaves the connector."""

import os
import re
from collections import deque
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote, quote_plus
from weakref import WeakSet

from pydantic_core import to_json

from reach.manifest.values import FromEnv
from reach.protocol.errors import InvalidInput
from reach.protocol.tool import MASK

SECRET_NAME_PATTERN = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|(^|_)(API)?KEY$", re.IGNORECASE)
MIN_SECRET_CHARS = 8
MAX_EXPIRING_SECRETS = 64


def read_env(variable: str) -> str:
    """Return the stripped value of the environment `variable`. Raises InvalidInput if it is unset or empty."""
    value = os.environ.get(variable, "").strip()
    if not value:
        raise InvalidInput(f"Set the environment variable {variable}, which must hold a credential.")
    return value


def _is_distinctive(secret: str) -> bool:
    """Return False for a secret like `test` or `postgres`, which also occurs in ordinary text.

    Such a secret is masked only as a whole word or value.
    """
    return len(secret) >= (16 if secret.isalpha() else MIN_SECRET_CHARS)


def _get_encodings(secret: str) -> set[str]:
    return {secret, quote(secret, safe=""), quote_plus(secret), to_json(secret).decode()[1:-1], repr(secret)[1:-1]}


def _compile_pattern(texts: Iterable[str]) -> re.Pattern[str]:
    parts = [
        re.escape(text) if _is_distinctive(text) else rf"(?<![\w-]){re.escape(text)}(?![\w-])"
        for text in sorted(texts, key=len, reverse=True)
    ]
    return re.compile("|".join(parts) or "(?!)")


def list_token_encodings(token: str) -> set[str]:
    """Return the texts to mask for `token`, for `CallSecrets.texts`."""
    return _get_encodings(token) if _is_distinctive(token) else {f"Bearer {token}"}


class CallSecrets:
    """The tokens of one call. They are masked without a pattern, since compiling one for each user would be slow."""

    def __init__(self) -> None:
        self.texts: set[str] = set()


class SecretRegistry:
    """The secrets of one service, and the patterns that mask them."""

    def __init__(self) -> None:
        self._permanent: set[str] = set()
        self._expiring: deque[str] = deque(maxlen=MAX_EXPIRING_SECRETS)
        self._environment_values: set[str] = set()
        self._call_secrets: WeakSet[CallSecrets] = WeakSet()
        self._rebuild_patterns()

    def create_call_secrets(self) -> CallSecrets:
        """Return an empty set of secrets, which are masked for as long as the caller keeps a reference to it."""
        call_secrets = CallSecrets()
        self._call_secrets.add(call_secrets)
        return call_secrets

    def list_call_secrets(self) -> list[CallSecrets]:
        """Return the current sets of call secrets, which stay masked for as long as the caller keeps the list."""
        return list(self._call_secrets)

    def _find_call_secrets(self, encoded: bytes) -> list[str]:
        texts = {text for call_secrets in self._call_secrets for text in call_secrets.texts}
        return [text for text in texts if to_json(text)[1:-1] in encoded]

    def add(self, secret: str, *, expires: bool = False) -> str:
        """Mask `secret` from now on, and return it. With `expires`, only the latest MAX_EXPIRING_SECRETS are kept."""
        if secret and secret not in self._permanent and secret not in self._expiring:
            (self._expiring.append if expires else self._permanent.add)(secret)
            self._rebuild_patterns()
        return secret

    def from_env(self, variable: str) -> str:
        """Return the value of the environment `variable`, and mask it from now on."""
        return self.add(read_env(variable))

    def resolve_settings(self, settings: dict[str, str | FromEnv]) -> dict[str, str]:
        return {
            name: setting if isinstance(setting, str) else self.from_env(setting.env)
            for name, setting in settings.items()
        }

    def add_environment_secrets(self) -> None:
        """Also mask the environment variables whose names suggest a secret, since a tool's own code may read them."""
        secret_values = [
            value for name, value in os.environ.items() if SECRET_NAME_PATTERN.search(name) and value.isprintable()
        ]
        self._environment_values = {value for value in secret_values if len(value) >= MIN_SECRET_CHARS}
        self._rebuild_patterns()

    def _rebuild_patterns(self) -> None:
        known = {*self._permanent, *self._expiring}
        # A false positive such as PGPASSWORD=postgres would corrupt payloads, so there a value must look generated.
        payload_secrets = known | {
            value for value in self._environment_values if len(value) >= 12 and _is_distinctive(value)
        }
        payload_encodings = {
            text for secret in payload_secrets if _is_distinctive(secret) for text in _get_encodings(secret)
        }
        self._short_secrets = {secret for secret in known if not _is_distinctive(secret)}
        payload_encodings |= {f"Bearer {secret}" for secret in self._short_secrets}
        self._needles = [to_json(text)[1:-1] for text in payload_encodings] + [
            to_json(text) for text in self._short_secrets
        ]
        self._payload_pattern = _compile_pattern(payload_encodings)
        self._text_pattern = _compile_pattern(
            {text for secret in known | self._environment_values for text in _get_encodings(secret)}
        )

    def mask_text(self, text: str, extra_secrets: Iterable[str] = ()) -> str:
        """Return `text` with all known secrets and `extra_secrets` masked."""
        call_texts = {secret for call_secrets in self._call_secrets for secret in call_secrets.texts if secret in text}
        return _compile_pattern(filter(None, [*extra_secrets, *call_texts])).sub(
            MASK, self._text_pattern.sub(MASK, text)
        )

    def mask_data(self, data: Any) -> Any:
        """Return the JSON `data` with secrets masked. Data that contains none costs one encoding and is not copied."""
        if not (self._needles or self._call_secrets):
            return data
        encoded = to_json(data)
        if self._call_secrets and (call_texts := self._find_call_secrets(encoded)):
            data = self._mask_recursively(data, _compile_pattern(call_texts))
        for needle in self._needles:
            if needle in encoded:
                return self._mask_recursively(data, self._payload_pattern)
        return data

    def _mask_recursively(self, data: Any, pattern: re.Pattern[str]) -> Any:
        if isinstance(data, dict):
            return {pattern.sub(MASK, key): self._mask_recursively(item, pattern) for key, item in data.items()}
        if isinstance(data, list):
            return [self._mask_recursively(item, pattern) for item in data]
        if isinstance(data, str):
            return MASK if data in self._short_secrets else pattern.sub(MASK, data)
        return data
