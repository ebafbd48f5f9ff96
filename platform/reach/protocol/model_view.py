"""A result as a language model receives it, over MCP and through function calling."""

from typing import Any, NamedTuple

from reach.protocol import json_codec
from reach.protocol.result import FINAL_STATUSES, Outcome

COMMON_FIELDS = ("status", "payload", "progress", "warnings", "partial", "started", "joined", "saga")
OPEN_NOTE = "This call has not ended and may still take effect. Do not repeat it; tell the user its status."
UNKNOWN_NOTE = "This write may have taken effect. Do not repeat it; tell the user that its outcome is being checked."
FLAGGED_NOTE = (
    "This plan stopped, and the steps in saga.attention took effect or may have. Do not repeat the plan or those "
    "steps; tell the user that an operator must resolve it."
)


class ModelView(NamedTuple):
    content: dict[str, Any]
    is_error: bool


def _choose_note(outcome: Outcome) -> str | None:
    if outcome.status not in FINAL_STATUSES:
        return OPEN_NOTE
    if outcome.saga and outcome.saga.attention:
        return FLAGGED_NOTE
    return UNKNOWN_NOTE if outcome.status == "unknown" else None


def build_model_view(outcome: Outcome, extra_fields: dict[str, Any]) -> ModelView:
    """Select COMMON_FIELDS and `extra_fields`, a pydantic `include` mapping.

    Models retry a tool error, so an outcome that must not be repeated has a `note` and is never an error.
    """
    fields = dict.fromkeys(COMMON_FIELDS, True) | extra_fields
    content = json_codec.to_json_value(outcome, include=fields, exclude_none=True)
    if note := _choose_note(outcome):
        if "error" in content:
            content["error"]["retryable"] = False  # A plan carries the error of its failed step.
        return ModelView(content | {"note": note}, is_error=False)
    return ModelView(content, is_error=outcome.status != "ok")
