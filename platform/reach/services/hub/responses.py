"""JSON responses, including those for errors."""

from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError

from reach.protocol import json_codec
from reach.protocol.errors import InvalidInput, ReachError, get_http_status
from reach.services.hub.refusal_log import record_refusal


def build_json_response(value: Any, status: int = 200) -> Response:
    """Return `value` as JSON, without the model fields that are None."""
    return Response(json_codec.encode(value, exclude_none=True), status, media_type="application/json")


async def handle_error(request: Request, error: Exception) -> Response:
    """Return the JSON response for a ReachError, a RequestValidationError or a ClientDisconnect."""
    if isinstance(error, RequestValidationError):
        messages = (
            ": ".join(
                filter(None, [".".join(map(str, detail["loc"][1:])), detail["msg"].removeprefix("Value error, ")])
            )
            for detail in error.errors()[:10]
        )
        error = InvalidInput("; ".join(messages).encode(errors="replace").decode())
    elif not isinstance(error, ReachError):
        error = InvalidInput("The connection closed before the request was complete.")
    record_refusal(request, error)
    return build_json_response(error.to_reply(), get_http_status(error))
