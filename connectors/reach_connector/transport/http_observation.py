"""Turn an HTTP response into an Observation, for every protocol that travels over HTTP."""

import contextlib
import re
import time
from collections.abc import Iterator
from email.utils import parsedate_to_datetime
from typing import Any

from reach_connector.service.classification import Evidence, Observation
from reach_connector.service.reply import Reply, UnreadableReplyError
from reach_connector.transport.decoding import HTML_TYPES, decode_response, get_body_format
from reach_connector.transport.http_client import HttpResponse

# RFC 9110 defines these as requests that were not applied. 406 is absent because frameworks negotiate the content
# after the handler has run, and 424 because gateways use it for a failure upstream.
HTTP_REJECTIONS = frozenset(
    (400, 401, 402, 403, 404, 405, 407, 409, 410, *range(411, 418), 421, 422, 423, 425, 426, 428, 429, 431, 451)
)
# Envoy's stream timeout, and the codes of load balancers for a connection that closed before the response.
HTTP_GATEWAY_CLIENT_ERRORS = frozenset((408, 460, 499))
HTTP_ERROR_CODES = {401: "backend_auth", 403: "backend_auth", 404: "not_found"}
MAX_RETRY_AFTER_S = 3600.0
ITEM_STATUS_KEYS = ("status", "status_code", "statusCode")
ITEM_STATUS = re.compile(r"\s*(?:HTTP/\S+ )?([1-5]\d\d)\b")


def get_http_evidence(status: int) -> Evidence:
    if 200 <= status < 300:
        return Evidence.SUCCESS
    if status in HTTP_REJECTIONS:
        return Evidence.REJECTION
    if status == 504:
        return Evidence.TIMEOUT
    if status > 500 or status in HTTP_GATEWAY_CLIENT_ERRORS:
        return Evidence.GATEWAY_ERROR
    return Evidence.TRANSIENT_ERROR if status == 500 else Evidence.PERMANENT_ERROR


def observe_status(response: HttpResponse) -> Observation:
    """Return what the status and headers of `response` prove, without its body."""
    status = response.status
    observation = Observation(get_http_evidence(status), Reply(None), "", status, HTTP_ERROR_CODES.get(status))
    if status >= 300:
        observation.summary = f"The backend answered {status}"
    if status == 429 or (status == 503 and "Retry-After" in response.headers):
        observation.retry_after_s = parse_retry_after(response.headers.get("Retry-After", "1"))
    return observation


def observe_response(
    response: HttpResponse, reply_format: str = "auto", encoding: str | None = None, *, may_split: bool = False
) -> Observation:
    """Return what `response` proves. `reply_format` and `encoding` are the tool's `reply` and `reply_encoding`."""
    observation = observe_status(response)
    is_html = response.content_type in HTML_TYPES
    if response.status >= 300:
        observation.is_opaque = not _add_error_body(observation, response, reply_format, encoding)
        return observation
    try:
        # Each item of a 207 has a status to inspect.
        observation.reply = decode_response(
            response, reply_format, encoding, may_split=may_split and response.status != 207
        )
    except UnreadableReplyError as error:
        observation.decode_error = str(error)
    is_structured = get_body_format(response.content_type, reply_format) not in ("text", "binary")
    observation.is_opaque = reply_format == "auto" and not is_structured and bool(response.body)
    is_document = is_structured and bool(response.body) and not observation.decode_error
    if is_html and response.body and not (reply_format == "json" and is_document):
        observation.evidence = Evidence.UNEXPECTED_REPLY
        observation.summary = f"The backend answered {response.status} with an HTML page"
    elif response.status == 200 and observation.decode_error and not response.is_truncated:
        # A server that fails after sending its headers, as PHP does on a fatal error, can no longer change the 200.
        observation.evidence = Evidence.UNEXPECTED_REPLY
        observation.summary = f"The backend answered 200, but {observation.decode_error}"
    _describe_completion(observation.reply, response)
    return observation


def _add_error_body(observation: Observation, response: HttpResponse, reply_format: str, encoding: str | None) -> bool:
    """Decode the error body of `response` into `observation.reply`. Return True if it is structured data."""
    declared_format = get_body_format(response.content_type)
    # `reply_format` corrects a wrong Content-Type, but an error can have another format, such as JSON for a download.
    format_overrides = [reply_format] if reply_format in ("json", "xml") else []
    is_readable = declared_format != "binary" and response.content_type not in HTML_TYPES
    for body_format in (*format_overrides, *[declared_format] * is_readable):
        with contextlib.suppress(UnreadableReplyError):
            observation.reply = decode_response(response, body_format, encoding)
            return body_format != "text"
    return False


def _describe_completion(reply: Reply, response: HttpResponse) -> None:
    """Mark `reply` as accepted only (202), incomplete (206) or partly failed (207)."""
    if response.status == 202:
        reply.is_accepted_only = True
    elif response.status == 206:
        reply.incomplete_reason = "The backend answered 206: this is only part of the content."
    elif response.status == 207:
        statuses = list(_find_item_statuses(reply.data))
        failure_count = sum(status >= 300 for status in statuses)
        reply.is_partly_failed = bool(failure_count or not statuses)
        if failure_count:
            reply.warning = f"The request partly failed (207): {failure_count} of {len(statuses)} items failed."
        elif not statuses:
            reply.warning = "The request may have partly failed (207): check each item of the reply."


def _find_item_statuses(data: Any, depth: int = 0) -> Iterator[int]:
    """Yield the HTTP status of each item of a Multi-Status reply (RFC 4918), or of its JSON equivalent."""
    if isinstance(data, dict | list):
        for key, value in data.items() if isinstance(data, dict) else enumerate(data):
            if depth and key in ITEM_STATUS_KEYS and (match := ITEM_STATUS.match(str(value))):
                yield int(match[1])
            else:
                yield from _find_item_statuses(value, depth + 1)


def parse_retry_after(header: str) -> float:
    seconds = 1.0
    try:
        seconds = float(header)
    except ValueError:
        with contextlib.suppress(ValueError):
            seconds = parsedate_to_datetime(header).timestamp() - time.time()
    return min(seconds, MAX_RETRY_AFTER_S) if seconds >= 0 else 0.0
