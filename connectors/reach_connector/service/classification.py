"""Classify what one attempt proves. Every adapter and every Python tool's exception passes through this module.

A write is `ok` only on proof of success, and `failed` only on proof that nothing changed; otherwise it is `unknown`.
transport/http_observation.py and manifest/adapters/evidence.py define what each protocol's signals prove; a
manifest's `refusal` and `success` extend that.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from reach.manifest.backend import RefusalCondition, ReplyCondition
from reach.protocol.errors import ReachError
from reach.protocol.expressions import ExpressionError, evaluate, evaluate_condition, format_text
from reach_connector.errors import BackendTimeout, OutcomeUnknown, Throttled, ToolError
from reach_connector.service.error_details import describe_error
from reach_connector.service.reply import Reply, UnreadableReplyError

USES_STATUS = re.compile(r"(?<![\w.'\"])status\b")
USES_REPLY_FIELD = re.compile(r"\breply\s*(\[|\.\s*\w+\b(?!\s*\())")
NO_ERROR_TEXTS = ("", "0", "false", "none", "null", "ok", "success")


class Evidence(Enum):
    """What a response proves by its protocol alone."""

    SUCCESS = auto()
    REJECTION = auto()
    """The backend did not apply the request."""
    UNEXPECTED_REPLY = auto()
    """No error, but it may not be the operation's own reply. A read returns it."""
    PERMANENT_ERROR = auto()
    """An error that can follow a commit. A read is not retried."""
    TRANSIENT_ERROR = auto()
    """An error that can follow a commit. A read is retried."""
    GATEWAY_ERROR = auto()
    """A transient error that an intermediary can report while the backend is still working."""
    TIMEOUT = auto()
    """A gateway error that says that a deadline passed."""


@dataclass(slots=True)
class Observation:
    """One response, in protocol-independent form."""

    evidence: Evidence
    reply: Reply
    summary: str = ""
    """The prefix of an error message about this response."""
    status: int | str | None = None
    error_code: str | None = None
    retry_after_s: float | None = None
    decode_error: str | None = None
    is_opaque: bool = False
    """The body was decoded as text or bytes, so it has no fields for a condition to test."""


def classify_observation(
    observation: Observation,
    *,
    is_write: bool,
    refusal: RefusalCondition | None = None,
    success: ReplyCondition | None = None,
) -> Reply:
    """Return the reply of `observation` if the attempt succeeded.

    Raises ToolError or Throttled if nothing changed, UnreadableReplyError for a success whose content cannot be
    decoded, and OutcomeUnknown otherwise.
    """
    evidence, reply = observation.evidence, observation.reply
    is_error = evidence not in (Evidence.SUCCESS, Evidence.UNEXPECTED_REPLY)
    if refusal and _is_applicable(
        refusal, observation, needs_status=evidence in (Evidence.GATEWAY_ERROR, Evidence.TIMEOUT)
    ):
        try:
            if evaluate_condition(refusal.when, _get_variables(observation)):
                raise _build_rejection(observation, _evaluate_reason(refusal, observation))
        except ExpressionError as error:
            # A reply that lacks a field of `when` is not a refusal. Any other error leaves that undetermined.
            if not is_error and error.missing_key is None and isinstance(reply.data, dict):
                raise OutcomeUnknown(f"Cannot tell whether the backend refused: {error.message}") from None
    if (
        success
        and _is_applicable(success, observation, needs_status=is_error)
        and _matches_condition(success, observation)
    ):
        if USES_STATUS.search(success.when):  # An envelope's `reply.code == 0` says nothing of a 202 or a 207.
            reply.is_accepted_only = False
            if reply.is_partly_failed and USES_REPLY_FIELD.search(success.when):
                reply.is_partly_failed, reply.warning = False, None
        return _get_decoded_reply(observation)
    if evidence is Evidence.REJECTION:
        raise _build_rejection(observation)
    if is_error:
        raise _build_unproven_error(observation, is_write)
    if is_write and evidence is Evidence.UNEXPECTED_REPLY:
        raise OutcomeUnknown(f"{observation.summary}, which does not prove that the write succeeded.")
    if is_write and (refusal or success) and not _is_applicable(refusal or success, observation, needs_status=False):
        reason = observation.decode_error or "its media type is not JSON or XML; if it is mislabelled, set `reply`"
        raise OutcomeUnknown(f"The reply cannot be tested with the tool's `refusal` or `success`: {reason}.")
    if success and not observation.decode_error:
        observation.summary = "The reply does not match the tool's `success`"
        observation.evidence = Evidence.PERMANENT_ERROR
        raise _build_unproven_error(observation, is_write)
    is_conclusive = observation.status == 201 or reply.is_partly_failed  # An `error` is then part of the record.
    if is_write and not is_conclusive and (error_field := find_error_field(reply.data)):
        observation.summary = f"The reply's `{error_field}` reports an error that the tool's `refusal` does not name"
        observation.evidence = Evidence.PERMANENT_ERROR
        raise _build_unproven_error(observation, is_write)
    return _get_decoded_reply(observation)


def find_error_field(data: Any) -> str | None:
    """Return the name of the top-level field by which `data` conventionally reports an error, or None."""
    if not isinstance(data, dict):
        return None
    for name in ("ok", "success"):
        if data.get(name) in (True, "true"):
            return None
        if data.get(name) in (False, "false"):
            return name
    return next((name for name in ("error", "errors") if _describes_error(data.get(name))), None)


def _describes_error(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_describes_error, value.values()))
    return value.strip().lower() not in NO_ERROR_TEXTS if isinstance(value, str) else bool(value)


def classify_exception(
    error: BaseException, *, is_write: bool, refusals: tuple[type[Exception], ...] = ()
) -> ReachError:
    """Return the ReachError for a tool's `error`. `refusals` are the classes that mean that nothing changed."""
    summary = f"{type(error).__name__}: {error}".removesuffix(": ")
    if isinstance(error, refusals):
        return ToolError(summary, code="backend_refused")
    evidence = Evidence.TIMEOUT if is_write and isinstance(error, TimeoutError) else Evidence.PERMANENT_ERROR
    code = None if evidence is Evidence.TIMEOUT else "tool_exception"
    return _build_unproven_error(Observation(evidence, Reply(None), summary, error_code=code), is_write)


def _get_variables(observation: Observation) -> dict[str, Any]:
    return {"reply": observation.reply.data, "status": observation.status}


def _is_applicable(condition: ReplyCondition | None, observation: Observation, *, needs_status: bool) -> bool:
    """Return False where `condition` could match by accident, as `reply.code != 0` would match a gateway's 504."""
    if condition is None or (needs_status and not USES_STATUS.search(condition.when)):
        return False
    if observation.decode_error:
        return "reply" not in condition.when
    return not (observation.is_opaque and USES_REPLY_FIELD.search(condition.when))


def _matches_condition(condition: ReplyCondition, observation: Observation) -> bool:
    try:
        return evaluate_condition(condition.when, _get_variables(observation))
    except ExpressionError:
        return False


def _evaluate_reason(refusal: RefusalCondition, observation: Observation) -> str | None:
    try:
        return format_text(evaluate(refusal.message, _get_variables(observation))) if refusal.message else None
    except ExpressionError:
        return None


def _get_decoded_reply(observation: Observation) -> Reply:
    if observation.decode_error:
        raise UnreadableReplyError(observation.decode_error, observation.reply)
    return observation.reply


def _describe_observation(observation: Observation, reason: str | None = None) -> tuple[str, dict[str, str] | None]:
    """Return the error message, and the faulty fields that it names."""
    details, fields = describe_error(observation.reply.data, reason)
    summary = observation.summary or "The backend refused"
    details = details or observation.decode_error or ""
    return f"{summary}: {details}" if details else summary, fields or None


def _build_rejection(observation: Observation, reason: str | None = None) -> ToolError:
    message, fields = _describe_observation(observation, reason)
    if observation.retry_after_s is not None:
        return Throttled(message, observation.retry_after_s)
    return ToolError(message, code=observation.error_code or "backend_refused", fields=fields)


def _build_unproven_error(observation: Observation, is_write: bool) -> ReachError:
    """Return the error for a response that proves nothing. For a read, it only tells whether a retry can help."""
    evidence = observation.evidence
    if not is_write and (evidence is Evidence.PERMANENT_ERROR or observation.retry_after_s is not None):
        return _build_rejection(observation)
    error_class = BackendTimeout if evidence is Evidence.TIMEOUT else OutcomeUnknown
    # The other codes, such as not_found, would suggest that nothing changed.
    code = observation.error_code if observation.error_code == "tool_exception" else None
    error = error_class(_describe_observation(observation)[0], code=code)
    error.retryable = evidence is not Evidence.PERMANENT_ERROR
    return error
