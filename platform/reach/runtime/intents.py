"""What every sender of intents needs, over HTTP or Kafka."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from reach.protocol import json_codec
from reach.protocol.errors import InvalidInput
from reach.protocol.intent import compute_digest, compute_reach_id
from reach.protocol.result import Result

# The minimum wait for a lookup or an acknowledgement, even when the caller does not wait for the call itself.
LOOKUP_TIMEOUT_S = 3.0


def format_current_time() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def restore_target_id(reply: Result) -> Result:
    """Return the reply to a get or a cancel as a result of the call that it refers to."""
    if reply.about is None:
        return reply
    return reply.model_copy(
        update={"id": reply.about, "reach_id": compute_reach_id(reply.agent, reply.about), "about": None}
    )


def compute_intent_digest(intent: Mapping[str, Any]) -> str:
    """Return the digest of `intent`. Raises InvalidInput if it is not JSON data."""
    try:
        return compute_digest(intent)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"The intent cannot be written as JSON: {error}") from None


def encode_intent(intent: Mapping[str, Any]) -> bytes:
    try:
        return json_codec.encode(intent)
    except ValueError as error:  # A string with an unpaired surrogate, for example.
        raise InvalidInput(f"The intent cannot be written as JSON: {error}") from None
