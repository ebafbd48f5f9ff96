"""The errors that a tool raises. For a write, the class determines whether the call may be retried."""

from reach.protocol.errors import ReachError


class ToolError(ReachError):
    """The backend rejected the request and changed nothing. The call ends `failed` with this message, without retry."""

    code = "tool_error"

    def __init__(self, message: str, *, code: str | None = None, fields: dict[str, str] | None = None) -> None:
        """`fields` maps each faulty parameter to its fault, and becomes the result's `error.fields`."""
        super().__init__(message, code=code)
        self.fields = fields


class NotSent(ToolError):
    """The request provably never reached the backend, as when the connection is refused. A retry is safe."""

    code = "backend_unreachable"
    retryable = True


class Throttled(NotSent):
    """The backend rate-limited the request. The worker sends no request until `retry_after_s` has passed."""

    code = "backend_throttled"

    def __init__(self, message: str, retry_after_s: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class UserNotAuthorized(ToolError):
    """There is no backend token for the call's user, so nothing was sent. The call ends `denied`."""

    def __init__(self, message: str, *, code: str, url: str | None = None) -> None:
        super().__init__(message, code=code)
        self.url = url


class OutcomeUnknown(ReachError):
    """The request was sent, but no conclusive reply arrived. A read is retried; a write ends as `unknown`.

    If `retryable` is False, the backend did reply, for example with an error of its own, and a retry cannot help.
    """

    code = "backend_error"
    retryable = True


class BackendTimeout(OutcomeUnknown):
    """The request was sent, and no reply arrived within the timeout."""

    code = "backend_timeout"
