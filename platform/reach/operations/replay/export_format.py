"""The export format: one JSON line for each call, with a summary for analysis and the events for replay."""

import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from reach.domain.history.aggregate import aggregate_events, get_intent_fields
from reach.domain.history.events import HistoryEvent, parse_stored_event
from reach.domain.history.filters import YEAR_3000, format_time
from reach.protocol import json_codec
from reach.protocol.errors import InvalidInput, Malformed, describe_validation_error
from reach.protocol.intent import get_root_id


class _ExportedEvent(BaseModel):
    reach_id: Annotated[str, Field(pattern=r"^[^\x00]{1,300}$")]
    at: float = Field(ge=0, le=YEAR_3000)
    kind: Literal["invocation", "command", "result", "progress", "dead_letter"]
    partition: int = Field(ge=0, lt=2**31)
    offset: int = Field(ge=0, lt=2**63)
    masked: bool = False
    body: dict[str, Any]


class _ExportedLine(BaseModel):
    events: list[_ExportedEvent] = Field(min_length=1)


def encode_line(events: list[HistoryEvent]) -> bytes:
    """Return the export line of `events`, which must already be masked."""
    if events[0].kind == "dead_letter":
        summary: dict[str, Any] = {
            "at": format_time(events[0].at),
            "reach_id": events[0].reach_id,
            "kind": "dead_letter",
        }
    else:
        aggregates = aggregate_events(events)
        aggregate = aggregates.get(get_root_id(events[0].reach_id)) or aggregates[events[0].reach_id]
        summary = aggregate.build_summary().to_row()
        summary["intent"] = get_intent_fields(aggregate.request) if aggregate.request else None
        summary["timings"] = aggregate.result.timings if aggregate.result else None
    return json_codec.encode(summary | {"events": [_serialize_event(event) for event in events]}) + b"\n"


def _serialize_event(event: HistoryEvent) -> dict[str, Any]:
    body = json_codec.decode(event.body)
    body.pop("sealed_keys", None)
    return dict(zip(HistoryEvent._fields[:6], event, strict=False), body=body)


def read_lines(path: Path, report_progress: Callable[[str, int, int], None]) -> Iterator[list[HistoryEvent]]:
    """Yield the events of each line of `path`. Raise InvalidInput, with the line number, for a malformed line."""
    try:
        size = path.stat().st_size
        with path.open("rb") as raw, io.TextIOWrapper(raw, encoding="utf-8-sig") as lines:
            for line_number, line in enumerate(lines, 1):
                if line.strip():
                    yield _parse_line(line, f"{path}, line {line_number}")
                if size:  # The size of a pipe is 0.
                    report_progress("Replaying", raw.tell(), size)
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InvalidInput(f"{path} is not UTF-8 text. Give the file as `reach replay export` wrote it.") from None


def _parse_line(line: str, location: str) -> list[HistoryEvent]:
    try:
        events = [
            parse_stored_event(
                event.reach_id,
                event.at,
                event.kind,
                event.partition,
                event.offset,
                event.masked,
                json_codec.encode(event.body),
            )
            for event in json_codec.decode_model(_ExportedLine, line).events
        ]
    except (ValidationError, Malformed) as error:
        raise InvalidInput(
            f"{location} is not a line of `reach replay export`: {describe_validation_error(error)}"
        ) from None
    if len({(get_root_id(event.reach_id), event.kind == "dead_letter") for event in events}) > 1:
        raise InvalidInput(f"{location} holds the events of more than one call.")
    return events
