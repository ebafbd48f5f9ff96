"""The fields that every consequential action takes."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from reach.protocol.intent import StrictModel

MAX_REASON_CHARS = 2000


def _normalize_line_breaks(value: Any) -> Any:
    """Replace CRLF with LF: a browser counts a line break as one character, and submits it as two."""
    return value.replace("\r\n", "\n") if isinstance(value, str) else value


class Action(StrictModel):
    reason: Annotated[str | None, Field(max_length=MAX_REASON_CHARS), BeforeValidator(_normalize_line_breaks)] = None
    expected_state: str | None = Field(
        default=None, description="The `state_token` that you last read. If it is outdated, the response is 409."
    )
