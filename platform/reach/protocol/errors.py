"""The errors that Reach raises, divided by what the caller does next."""

import json
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class ReachError(Exception):
    """The base class. `code` is stable, and `message` names the cause and the remedy."""

    code = "error"
    retryable = False

    def __init__(self, message: str, *, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        if code is not None:
            self.code = code

    def to_reply(self) -> dict[str, object]:
        return {"error": {"code": self.code, "message": self.message, "retryable": self.retryable}}


class InvalidInput(ReachError):
    """The input is invalid; sending it again unchanged fails again."""

    code = "invalid"


class NotFound(InvalidInput):
    code = "not_found"


class Conflict(InvalidInput):
    """The request is well formed, but contradicts what is already stored."""

    code = "conflict"


class Unauthenticated(ReachError):
    """The key is missing, wrong or revoked."""

    code = "unauthenticated"


class Forbidden(ReachError):
    """The key is valid, but lacks permission for the operation."""

    code = "forbidden"


class Unavailable(ReachError):
    """A dependency is unreachable. The operation can be retried."""

    code = "unavailable"
    retryable = True


class Malformed(InvalidInput):
    """A document is not JSON, or does not match the expected record type."""


class TooLarge(InvalidInput):
    code = "too_large"


HTTP_STATUS: dict[type[ReachError], int] = {
    NotFound: 404,
    Conflict: 409,
    TooLarge: 413,
    InvalidInput: 400,
    Unauthenticated: 401,
    Forbidden: 403,
    Unavailable: 503,
}


def get_http_status(error: ReachError) -> int:
    return next((status for error_type, status in HTTP_STATUS.items() if isinstance(error, error_type)), 500)


def parse_error_reply(status: int, body: bytes, url: str) -> ReachError:
    """Return the error that an HTTP reply from `url` describes, with its type chosen by `status`."""
    error_type = {code: error_type for error_type, code in HTTP_STATUS.items()}.get(
        status, Unavailable if status >= 500 else InvalidInput
    )
    try:
        details = json.loads(body)["error"]
        return error_type(details["message"], code=details["code"])
    except ValueError, KeyError, TypeError:
        return error_type(f"{url} answered {status}.")


def describe_validation_error(error: ValidationError | Malformed) -> str:
    """Return one line that names each invalid field, without its value."""
    if isinstance(error, Malformed):
        return error.message
    return "; ".join(
        ": ".join(filter(None, [".".join(map(str, details["loc"])), details["msg"].removeprefix("Value error, ")]))
        for details in error.errors(include_url=False, include_input=False)[:10]
    )
