"""The cursor of a partial read: `BUDGET_PART`, or `BUDGET_PART.POSITION.SIGNATURE`.

The budget part is an index into one backend reply (see pagination.py), and may be empty. The position identifies the
reply: a page number, a backend's cursor or a link. It becomes part of a request, so it is signed for the caller, the
tool and the parameters. Otherwise an agent could reach addresses and values that policy has not checked.
"""

import base64
import hmac

from reach.protocol import json_codec, limits
from reach.protocol.call import Call, Target
from reach.protocol.result import Outcome
from reach_connector.errors import ToolError
from reach_connector.runtime import pagination

# 500 characters are reserved for the budget part.
MAX_POSITION_CHARS = limits.CURSOR_CHARS - 500
_format_canonical = json_codec.build_formatter(sort_keys=True)


def _compute_signature(key: str, call: Call, target: Target, encoded_position: str) -> str:
    parts = ["cursor", call.agent, call.user, target.tool, target.params, encoded_position]
    signed = _format_canonical([*parts, call.identity.key] if call.identity else parts)
    return hmac.digest(key.encode(), signed.encode(), "sha256")[:12].hex()


def read_position(key: str, call: Call, target: Target) -> str | None:
    """Return the position in `target.cursor`, if any. Raises ToolError unless `key` signed it for this call."""
    _, _, signed_position = (target.cursor or "").partition(".")
    if not signed_position:
        return None
    encoded, _, signature = signed_position.partition(".")
    if not hmac.compare_digest(signature.encode(), _compute_signature(key, call, target, encoded).encode()):
        raise ToolError(
            "The cursor was not issued for this tool and these parameters. Send it unchanged, with the parameters "
            "of the call that returned it, or start again without it.",
            code="bad_cursor",
        )
    return base64.urlsafe_b64decode(encoded + "==").decode()


def select_page(outcome: Outcome, key: str, call: Call, target: Target) -> Outcome:
    """Apply `target`'s size budget to `outcome`, whose `cursor` is the adapter's next position, and issue a cursor."""
    budget_part, separator, signed_position = (target.cursor or "").partition(".")
    page = pagination.paginate_outcome(outcome.model_copy(update={"cursor": None}), target.max_bytes, budget_part)
    if page.cursor:
        page.cursor += separator + signed_position
    elif outcome.cursor:
        encoded = base64.urlsafe_b64encode(outcome.cursor.encode()).decode().rstrip("=")
        if len(encoded) <= MAX_POSITION_CHARS:
            page.cursor = f".{encoded}.{_compute_signature(key, call, target, encoded)}"
        else:
            page.warnings = [f"There is more, but the backend's cursor is over {MAX_POSITION_CHARS} characters."]
    return page
