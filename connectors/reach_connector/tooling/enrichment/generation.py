"""Request examples for the tools that lack them, and save them to the overlay as they arrive."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import count
from pathlib import Path
from typing import Any

from reach.protocol.errors import InvalidInput
from reach.protocol.tool import ToolSpec
from reach.runtime.chat_completions import (
    ChatEndpoint,
    ModelConnectionError,
    ModelError,
    ModelReplyError,
    ModelStatusError,
)
from reach.runtime.retry import compute_backoff_s
from reach_connector.tooling.enrichment.overlay_editor import add_examples
from reach_connector.tooling.enrichment.prompts import PromptBuilder, build_instructions, select_examples
from reach_connector.tooling.importers.models import ImportOptions
from reach_connector.tooling.importers.overlays import ExamplesByTool, read_examples
from reach_connector.tooling.importers.reimport import read_existing_manifest, restore_options
from reach_connector.transport.http_observation import parse_retry_after

SAVE_INTERVAL_S = 1.0
MAX_ATTEMPTS = 3  # For one tool, not counting 429 replies.
MAX_THROTTLED_S = 300.0
MAX_SERVER_ERROR_DELAY_S = 30.0
MAX_CONSECUTIVE_FAILURES = 10
TOOL_SPECIFIC_STATUSES = (400, 413, 422)  # A prompt can be too long, or be filtered.
STATUS_HINTS = {401: "Check --key-env.", 403: "Check --key-env.", 404: "Check --url and --model."}


@dataclass(frozen=True)
class PendingTool:
    tool: ToolSpec
    languages: list[str]  # Those for which no overlay lists the tool.


@dataclass
class GenerationReport:
    written: ExamplesByTool = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # tool id -> cause
    stop_reason: str | None = None  # Set if the remaining tools were not requested.


def read_overlay_examples(manifest_file: Path) -> ExamplesByTool:
    """Return the examples in the overlays that the next import to `manifest_file` would apply."""
    options = restore_options(ImportOptions("", manifest_file), read_existing_manifest(manifest_file))
    return read_examples(file for file in options.overlays if file.exists())


def select_pending_tools(
    tools: Sequence[ToolSpec], examples: ExamplesByTool, languages: Sequence[str], patterns: Sequence[str]
) -> list[PendingTool]:
    """Return the `tools` that match one of `patterns`, if there are any, and lack one of `languages` in `examples`."""
    for pattern in patterns:
        if not any(fnmatchcase(tool.tool_id, pattern) for tool in tools):
            raise InvalidInput(f"--tool {pattern} matches no tool. A tool's id looks like {tools[0].tool_id}.")
    return [
        PendingTool(tool, missing_languages)
        for tool in tools
        if any(fnmatchcase(tool.tool_id, pattern) for pattern in patterns or ["*"])
        and (missing_languages := [tag for tag in languages if tag not in examples.get(tool.tool_id, {})])
    ]


class _EndpointUnusableError(Exception):
    """Requests for the remaining tools would fail too."""


class ExampleGenerator:
    """One run over a list of tools."""

    def __init__(self, endpoint: ChatEndpoint, prompts: PromptBuilder, overlay_file: Path, example_count: int) -> None:
        self._endpoint, self._prompts = endpoint, prompts
        self._overlay_file, self._example_count = overlay_file, example_count
        self._report = GenerationReport()
        self._unsaved: ExamplesByTool = {}
        self._consecutive_failure_count = 0
        self._paused_until = 0.0

    async def generate_examples(
        self, pending_tools: Sequence[PendingTool], concurrency: int, on_progress: Callable[[int], None]
    ) -> GenerationReport:
        """Add examples for `pending_tools` to the overlay, with at most `concurrency` requests in flight.

        What has arrived is saved also after an error or a cancellation. `on_progress` gets 1 for each finished tool.
        """
        remaining_tools = iter(pending_tools)
        workers = {asyncio.create_task(self._process_tools(remaining_tools, on_progress)) for _ in range(concurrency)}
        try:
            while not all(worker.done() for worker in workers):
                done, _ = await asyncio.wait(workers, timeout=SAVE_INTERVAL_S, return_when=asyncio.FIRST_EXCEPTION)
                for worker in done:
                    worker.result()
                self._save_examples(pending_tools)
        except _EndpointUnusableError as error:
            self._report.stop_reason = str(error)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)
            self._save_examples(pending_tools)
        return self._report

    def _save_examples(self, pending_tools: Sequence[PendingTool]) -> None:
        if self._unsaved:
            tool_ids = (pending.tool.tool_id for pending in pending_tools)
            examples = {tool_id: self._unsaved[tool_id] for tool_id in tool_ids if tool_id in self._unsaved}
            add_examples(self._overlay_file, examples)
            for tool_id, texts_by_language in examples.items():
                self._report.written.setdefault(tool_id, {}).update(texts_by_language)
            self._unsaved.clear()

    async def _process_tools(self, pending_tools: Iterator[PendingTool], on_progress: Callable[[int], None]) -> None:
        for pending in pending_tools:
            try:
                await self._generate_with_retries(pending.tool, list(pending.languages))
                self._consecutive_failure_count = 0
            except ModelError as error:
                self._report.failures[pending.tool.tool_id] = _describe_error(error)
                self._consecutive_failure_count += 1
                if self._consecutive_failure_count >= MAX_CONSECUTIVE_FAILURES:
                    raise _EndpointUnusableError(f"{MAX_CONSECUTIVE_FAILURES} tools in a row failed.") from error
            on_progress(1)

    async def _generate_with_retries(self, tool: ToolSpec, languages: list[str]) -> None:
        for attempt_number in count(1):
            try:
                await self._generate_once(tool, languages)
                return
            except ModelReplyError:
                if attempt_number == MAX_ATTEMPTS:
                    raise
            except ModelConnectionError as error:
                if attempt_number == MAX_ATTEMPTS:
                    raise _EndpointUnusableError(f"{error.message} Check --url.") from error
                await asyncio.sleep(compute_backoff_s(attempt_number + 3))
            except ModelStatusError as error:
                if error.status < 500 and error.status not in TOOL_SPECIFIC_STATUSES:
                    reason = f"{_describe_error(error)} {STATUS_HINTS.get(error.status, '')}"
                    raise _EndpointUnusableError(reason.strip()) from error
                if error.status < 500 or attempt_number == MAX_ATTEMPTS:
                    raise
                await asyncio.sleep(min(parse_retry_after(error.retry_after_header), MAX_SERVER_ERROR_DELAY_S))

    async def _generate_once(self, tool: ToolSpec, languages: list[str]) -> None:
        """Keep the usable examples of one answer, and remove their languages from `languages`."""
        instructions = build_instructions(languages, self._example_count)
        answer = await self._request_with_throttling(instructions, self._prompts.build_prompt(tool))
        for language in list(languages):
            if examples := select_examples(answer.get(language), language, tool.tool_id, self._example_count):
                self._unsaved.setdefault(tool.tool_id, {})[language] = examples
                languages.remove(language)
        if languages:
            raise ModelReplyError(
                f"The model {self._endpoint.model} wrote no usable example in {', '.join(languages)}."
            )

    async def _request_with_throttling(self, instructions: str, prompt: str) -> dict[str, Any]:
        """Return the model's answer. A 429 reply pauses every worker, because they share the endpoint's limit."""
        deadline, throttled_count = time.monotonic() + MAX_THROTTLED_S, 0
        while True:
            while (pause_s := self._paused_until - time.monotonic()) > 0:
                await asyncio.sleep(pause_s)
            try:
                return await self._endpoint.request_object(instructions, prompt)
            except ModelStatusError as error:
                throttled_count += 1
                delay_s = max(parse_retry_after(error.retry_after_header), compute_backoff_s(throttled_count))
                # OpenAI also answers 429 when the account has no credit, which waiting does not resolve.
                if error.status != 429 or "insufficient_quota" in error.detail or time.monotonic() + delay_s > deadline:
                    raise
                self._paused_until = max(self._paused_until, time.monotonic() + delay_s)


def _describe_error(error: ModelError) -> str:
    return f"{error.message} Its reply: {error.detail}" if error.detail else error.message
