"""Exports past calls with sensitive values masked: whole, or as queries for `reach eval`."""

from collections.abc import AsyncIterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO

from pydantic_core import to_json

from reach.domain.catalog.state import Catalog
from reach.domain.history.aggregate import aggregate_events
from reach.domain.history.dead_letters import mask_dead_letter
from reach.domain.history.events import HistoryEvent
from reach.domain.history.masking import mask_events
from reach.operations.replay.export_format import encode_line
from reach.protocol.errors import InvalidInput

EVAL_FIELDS = {
    "tool_id",
    "name",
    "description",
    "examples",
    "parameters",
    "exclude_keywords",
    "method",
    "group",
    "effect",
    "dangers",
}


@contextmanager
def open_atomic_writer(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file with mode 0600, which replaces `path` if the block succeeds.

    Raise InvalidInput if it cannot be written.
    """
    try:
        if path.exists() and not path.is_file():
            raise InvalidInput(f"{path} is not a regular file. Leave --output out to write to standard output.")
        with NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", delete=False) as temporary_file:
            try:
                yield temporary_file
                temporary_file.flush()
                Path(temporary_file.name).replace(path)
            finally:
                Path(temporary_file.name).unlink(missing_ok=True)
    except OSError as error:
        raise InvalidInput(f"Cannot write {path}: {error.strerror}.") from None


async def export_calls(calls: AsyncIterable[list[HistoryEvent]], catalog: Catalog, output: IO[bytes]) -> dict[str, int]:
    line_count = 0
    async for events in calls:
        if events[0].kind == "dead_letter":
            output.write(encode_line([mask_dead_letter(event, catalog) for event in events]))
        else:
            output.write(encode_line(mask_events(events, catalog)))
        line_count += 1
    return {"lines": line_count}


async def export_for_eval(
    calls: AsyncIterable[list[HistoryEvent]], catalog: Catalog, output_directory: Path
) -> dict[str, int]:
    """Write the published tools, and each intent text with the tool that served it, to `output_directory`."""
    tools = {
        tool_id: tool_version.spec
        for tool_id in catalog.tool_versions
        if (tool_version := catalog.select_tool_version(tool_id))
    }
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidInput(f"Cannot create the directory {output_directory}: {error.strerror}.") from None
    query_count = 0
    with (
        open_atomic_writer(output_directory / "tools.jsonl") as tools_file,
        open_atomic_writer(output_directory / "queries.jsonl") as queries_file,
    ):
        tools_file.writelines(
            to_json(spec.model_dump(include=EVAL_FIELDS) | {"endpoint": spec.path}) + b"\n" for spec in tools.values()
        )
        async for text, tool_id, agent, label in _iter_labeled_texts(calls, catalog):
            if tool_id in tools:
                queries_file.write(to_json({"text": text, "expect": [tool_id], "agent": agent, "label": label}) + b"\n")
                query_count += 1
    return {"tools": len(tools), "queries": query_count}


async def _iter_labeled_texts(
    calls: AsyncIterable[list[HistoryEvent]], catalog: Catalog
) -> AsyncIterable[tuple[str, str, str, str]]:
    # A `confirm` is answered soon or never, so only the latest are kept.
    unconfirmed: dict[tuple[str, str | None, str], str] = {}
    async for events in calls:
        if events[0].kind == "dead_letter":
            continue
        for aggregate in aggregate_events(mask_events(events, catalog)).values():
            call, summary = aggregate.call, aggregate.build_summary()
            if call is None or not call.other_fields or summary.kind not in ("id", "text"):
                continue
            text = unconfirmed.pop(
                (call.agent, call.identity_key, call.other_fields.get("confirms", "")), None
            ) or call.other_fields.get("text")
            if text and summary.status == "confirm":
                unconfirmed[call.agent, call.identity_key, call.id] = text
                if len(unconfirmed) > 10_000:
                    del unconfirmed[next(iter(unconfirmed))]
            elif text and call.tool and summary.status == "ok":
                yield (
                    text,
                    call.other_fields.get("tool", call.tool),
                    call.agent,
                    "agent" if summary.kind == "id" else "router",
                )
