"""Recognizes credentials by name and by format, whether or not a tool marks them `sensitive`."""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Any

from reach.protocol.errors import InvalidInput

# The last word of a name says what the value is: `client_secret` is a credential, and `secret_name` is not.
_CREDENTIAL_NAME = re.compile(
    r"(?:password|passwd|passphrase|(?:^|_)(?:pwd|secrets?|credentials?|authorization|cookies?|jwt|bearer)"
    r"|token|(?:api|access|private|secret|signing|subscription)_?key|clientsecret|(?:^|_)auth(?=_header))"
    r"(?:_(?:header|value|string|hash|base64|confirm|confirmation|\d+))*$"
)
# These tokens continue a list or identify a request, and grant no access.
_OTHER_TOKEN_NAME = re.compile(r"(?:page|paging|pagination|next|continuation|sync|cursor|idempotency)_?token$")
_WORD_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|[-. ]+")
# A JSON Web Token, the value of an Authorization header, or a Reach key.
CREDENTIAL_VALUE = re.compile(
    r"(?<![\w-])eyJ[\w-]{8,}\.[\w-]*\.[\w.-]*"
    r"|\bBearer +(?=[\w.~+/-]{0,64}\d)[\w.~+/-]{12,}=*"
    r"|\breach\.(?:agent|connector|approver|admin|platform)\.[\w-]{1,64}\.\w{1,32}\.[0-9a-f]{40}",
    re.ASCII,
)
MAX_NAME_CHARS = 200
_USER_ID_NAME = re.compile(r"(?:user[_-]?)?(?:id|name)|uid|sub|subject|login|email", re.IGNORECASE)


@lru_cache(maxsize=8192)
def _match_credential_name(name: str) -> bool:
    words = _WORD_BOUNDARY.sub("_", name).lower()
    return bool(_CREDENTIAL_NAME.search(words)) and not _OTHER_TOKEN_NAME.search(words)


def is_credential_field(name: str, value: Any) -> bool:
    """Return True for a field such as `access_token`. A number or a boolean is never a credential."""
    return isinstance(value, str | dict | list) and _match_credential_name(name[-MAX_NAME_CHARS:])


def iter_sensitive_values(data: Any, names: Collection[str], is_sensitive: bool = False) -> Iterator[str]:
    """Yield, as text, each credential in `data` and each scalar under a field in `names`."""
    if isinstance(data, dict):
        for name, item in data.items():
            yield from iter_sensitive_values(
                item, names, is_sensitive or name in names or is_credential_field(name, item)
            )
    elif isinstance(data, list):
        for item in data:
            yield from iter_sensitive_values(item, names, is_sensitive)
    else:
        if is_sensitive and not isinstance(data, bool | None):
            yield str(data)
        if isinstance(data, str):
            yield from (match.removeprefix("Bearer").strip() for match in CREDENTIAL_VALUE.findall(data))


def remove_credentials(user: Any) -> Any:
    """Return an intent's `user` without credentials, or None if it is one.

    They are removed, not masked, so that a rule or a mapping that reads one fails instead of seeing a placeholder.
    """
    if isinstance(user, dict):
        return {
            name: remove_credentials(item)
            for name, item in user.items()
            if not (is_credential_field(str(name), item) or _contains_credential(item))
        }
    if isinstance(user, list):
        return [remove_credentials(item) for item in user if not _contains_credential(item)]
    return None if _contains_credential(user) else user


def sanitize_user(user: Any) -> Any:
    """Return `remove_credentials(user)`. Raises InvalidInput if a credential was removed and no id is left.

    Two users who differ only in that credential would otherwise share joins, cached replies and backend sessions.
    """
    sanitized = remove_credentials(user)
    if sanitized != user and not _has_user_id(sanitized):
        raise InvalidInput(
            "The user holds a credential, which Reach does not carry, and no id. Give the user's id in `user.id`.",
            code="bad_user",
        )
    return sanitized


def _has_user_id(user: Any) -> bool:
    return isinstance(user, dict) and any(
        _USER_ID_NAME.fullmatch(str(name)) and value not in (None, "") for name, value in user.items()
    )


def _contains_credential(value: Any) -> bool:
    return isinstance(value, str) and CREDENTIAL_VALUE.search(value) is not None
