"""Make an outcome serializable and bounded, so that it cannot fail a batch that holds other calls' outcomes."""

from typing import Any

from reach.protocol import json_codec, limits
from reach.protocol.result import Outcome, build_failed_outcome

TOO_LARGE = f"The reply is over the limit of {limits.PAYLOAD_BYTES} bytes."


def escape_surrogates(value: Any) -> Any:
    """Escape lone surrogates in `value`. JSON cannot hold them, and `os.fsdecode` can return them."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def prepare_outcome(outcome: Outcome, effect: str) -> tuple[Outcome, bytes]:
    """Return an outcome that can be encoded and is within the payload limit, and its payload's JSON."""
    if outcome.error and outcome.error.fields:
        fields = outcome.error.fields.items()
        outcome.error.fields = {escape_surrogates(name): escape_surrogates(fault) for name, fault in fields}
    if outcome.warnings:
        outcome.warnings = [escape_surrogates(warning) for warning in outcome.warnings]
    if outcome.payload is None:
        return outcome, b""
    try:
        content = json_codec.encode(outcome.payload)
    except ValueError as error:
        code, message = "schema_drift", escape_surrogates(f"The reply cannot be written as JSON: {error}")
    else:
        if len(content) > limits.PAYLOAD_BYTES:
            code, message = "too_large", TOO_LARGE
        # The hub checks the depth of a write's payload if it is inline.
        elif (effect == "read" or len(content) > limits.INLINE_PAYLOAD_BYTES) and limits.is_nested_too_deep(
            outcome.payload, content
        ):
            code, message = "too_large", f"The reply nests deeper than the limit of {limits.PAYLOAD_NESTING} levels."
        else:
            return outcome, content
    return omit_payload(outcome, effect, code, message), b""


def omit_payload(outcome: Outcome, effect: str, code: str, message: str) -> Outcome:
    """Return `outcome` without its unusable payload. A write keeps its status, and a read fails."""
    if effect == "write":
        return outcome.model_copy(update={"payload": None, "warnings": [*(outcome.warnings or ()), message]})
    return build_failed_outcome("failed", code, message)
