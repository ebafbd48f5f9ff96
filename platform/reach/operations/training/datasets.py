"""Reads a directory of tools, queries and feedback in JSON Lines format."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from reach.domain.routing.types import RoutingEntry, RoutingFeedback
from reach.manifest.http import sanitize_path
from reach.manifest.values import Lower
from reach.protocol.errors import InvalidInput, describe_validation_error
from reach.protocol.tool import Effect


class LabelledQuery(BaseModel, frozen=True):
    text: str
    expect: tuple[str, ...]  # The acceptable tool ids. Empty for an out-of-scope query.
    agent: str | None = None


class ToolRow(BaseModel):
    tool_id: str = Field(min_length=1)
    description: str
    name: str | None = None
    examples: tuple[str, ...] | None = None
    parameters: dict[str, Any] | None = None
    exclude_keywords: tuple[str, ...] | None = None
    method: str | None = None
    endpoint: str | None = None
    group: str | None = None
    effect: Annotated[Effect, Lower] | None = None
    dangers: tuple[str, ...] | None = None

    def build_entry(self) -> RoutingEntry:
        method = (self.method or "").strip().upper() or ("GET" if self.endpoint else "")
        return RoutingEntry(
            f"{self.tool_id}@1.0.0",
            self.tool_id,
            self.name or self.tool_id,
            self.description,
            self.examples or (),
            self.parameters or {},
            self.exclude_keywords or (),
            writes=self.effect == "write" if self.effect else method not in ("", "GET", "HEAD"),
            deletes="deletes" in (self.dangers or ()),
            method=method,
            path=sanitize_path(self.endpoint) if self.endpoint else "",
            group=self.group or "",
        )


@dataclass(frozen=True)
class Dataset:
    entries: list[RoutingEntry]
    queries: list[LabelledQuery]
    feedback: list[RoutingFeedback]


def read_dataset(directory: Path, with_feedback: bool = False) -> Dataset:
    """Read the dataset in `directory`. Raise InvalidInput, naming the file and line, if it is malformed."""
    entries: dict[str, RoutingEntry] = {}
    for location, tool in _read_rows(directory / "tools.jsonl", ToolRow):
        if tool.tool_id in entries:
            raise InvalidInput(f"{location}: the tool {tool.tool_id!r} is listed twice.")
        entries[tool.tool_id] = tool.build_entry()

    def read_queries(name: str) -> Iterator[LabelledQuery]:
        for location, query in _read_rows(directory / name, LabelledQuery):
            if unknown := [tool_id for tool_id in query.expect if tool_id not in entries]:
                raise InvalidInput(f"{location}: {unknown[0]!r} is not in tools.jsonl. For out of scope, expect [].")
            yield query

    feedback = [
        RoutingFeedback(str(number), "", row.text, tool_id, trusted=True)
        for number, row in enumerate(read_queries("feedback.jsonl") if with_feedback else ())
        for tool_id in row.expect or [None]
    ]
    return Dataset(list(entries.values()), list(read_queries("queries.jsonl")), feedback)


def _read_rows[Row: BaseModel](path: Path, model: type[Row]) -> Iterator[tuple[str, Row]]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InvalidInput(f"{path} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from error
    if not any(line.strip() for line in lines):
        raise InvalidInput(f"{path} is empty.")
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield f"{path}, line {number}", model.model_validate_json(line)
            except ValidationError as error:
                raise InvalidInput(f"{path}, line {number}: {describe_validation_error(error)}") from error
