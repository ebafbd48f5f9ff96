"""Masks dead letters. Any Kafka client can produce one, so their content is untrusted."""

import base64
from typing import Any

from reach.domain.catalog.state import Catalog
from reach.domain.history.events import HistoryEvent
from reach.domain.history.masking import mask_documents
from reach.protocol import json_codec
from reach.protocol.call import DeadLetter
from reach.protocol.structs import encode
from reach.protocol.tool import MASK

STEP_FIELDS = ("kind", "call", "id", "reach_id", "agent", "tool", "version", "status")


def decode_letter_value(letter: DeadLetter) -> bytes | None:
    """Return the value of the original record, or None if it is absent or is not base64."""
    try:
        return base64.b64decode(letter.value) if letter.value else None
    except ValueError:
        return None


def _is_step_record(document: dict[str, Any]) -> bool:
    call = document.get("call", document)
    return isinstance(call, dict) and "." in str(call.get("reach_id", ""))


def mask_dead_letter(event: HistoryEvent, catalog: Catalog) -> HistoryEvent:
    """Return `event` with the sensitive fields of every tool masked, because its own tool is unknown.

    A value that is not a JSON object is removed.
    """
    letter = event.content
    assert isinstance(letter, DeadLetter)
    try:
        document = json_codec.decode(decode_letter_value(letter) or b"")
    except ValueError:
        document = None
    view: dict[str, Any] = {"call": {}, "payload": None, "error": {"message": letter.message}}
    if isinstance(document, dict):
        for container in (document, document.get("call")):
            for name in ("digest", "traceparent", "sealed_keys") if isinstance(container, dict) else ():
                container.pop(name, None)  # type: ignore[union-attr]
        if _is_step_record(document):  # Which values are sensitive depends on its plan.
            document = {name: value if name in STEP_FIELDS else MASK for name, value in document.items()}
        if isinstance(document.get("text"), str):
            view["call"]["asked"] = {"text": document.pop("text")}
        view["payload"] = document
    mask_documents([view], catalog)
    masked_value = None
    if view["payload"] is not None:
        masked_value = base64.b64encode(json_codec.encode(view["payload"] | view["call"].get("asked", {}))).decode()
    # The signature would let a reader produce the record again.
    letter = letter.model_copy(update={"value": masked_value, "signature": None, "message": view["error"]["message"]})
    return event._replace(masked=True, body=encode(letter), content=letter)
