"""State tokens, which bind an action to the state that its caller last read."""

import hashlib
from typing import Any

from reach.protocol import json_codec
from reach.protocol.errors import Conflict


def compute_token(*values: Any) -> str:
    return hashlib.sha256(json_codec.encode(values)).hexdigest()[:16]


def check_state_token(expected_state: str | None, state_token: str, subject: str) -> None:
    """Raise Conflict if `expected_state` is set and is not the current `state_token` of `subject`."""
    if expected_state not in (None, state_token):
        raise Conflict(f"{subject} has changed since you read it, so nothing was done.", code="state_changed")
