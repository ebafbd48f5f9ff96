"""`reach connector enrich`."""

import os
import re
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from reach.cli.authoring import file_argument, resolve_connector_file
from reach.cli.output import json_option, print_json, print_rows
from reach.protocol.errors import InvalidInput, ReachError, Unavailable

if TYPE_CHECKING:
    from reach.operations.training.confusion import ConfusionReport
    from reach.protocol.tool import ServiceSpec
    from reach.runtime.chat_completions import ChatEndpoint
    from reach_connector.tooling.enrichment.generation import GenerationReport

MAX_LANGUAGES = 10
MAX_SHOWN_CONFUSIONS = 20


def _parse_languages(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[str]:
    languages = list(dict.fromkeys(tag.strip().lower() for value in values for tag in value.split(",")))
    if len(languages) > MAX_LANGUAGES or not all(re.fullmatch(r"[a-z]{2,3}(-\w{2,8}){0,2}", tag) for tag in languages):
        raise click.BadParameter(f"give at most {MAX_LANGUAGES} language tags, such as en, de or zh-hant.")
    return languages


@click.command("enrich")
@file_argument
@click.option("--url", help="An OpenAI-compatible endpoint, such as http://127.0.0.1:8000/v1.")
@click.option("--model", help="The name of the language model at --url.")
@click.option("--key-env", metavar="VARIABLE", help="Send the endpoint the API key in this variable.")
@click.option(
    "--language",
    "languages",
    multiple=True,
    default=("en", "zh"),
    show_default=True,
    callback=_parse_languages,
    help="A language tag. Repeat it for several.",
)
@click.option("--count", type=click.IntRange(1, 20), default=5, show_default=True, help="Examples for each language.")
@click.option("--tool", "patterns", multiple=True, help="Write only for the tools with this id; * is a wildcard.")
@click.option("--concurrency", type=click.IntRange(1, 64), default=4, show_default=True, help="Requests in flight.")
@click.option(
    "--timeout", "timeout_s", type=click.IntRange(1), default=120, show_default=True, help="Seconds for one request."
)
@click.option("--dry-run", is_flag=True, help="Print what the model would be sent, as JSON, and send nothing.")
@click.option("--report-only", is_flag=True, help="Report the confused tools, and write no examples.")
@click.option("--no-report", is_flag=True, help="Write examples, and do not load the routing model.")
@json_option
def enrich_connector(
    file: Path,
    url: str | None,
    model: str | None,
    key_env: str | None,
    languages: list[str],
    count: int,
    patterns: tuple[str, ...],
    concurrency: int,
    timeout_s: int,
    dry_run: bool,
    report_only: bool,
    no_report: bool,
    as_json: bool,
) -> None:
    """Have your model write routing examples into an import's overlay, and report the tools that are still confused.

    A tool and language that the overlay already lists is skipped, so the same command resumes an interrupted run.
    """
    import asyncio
    from contextlib import redirect_stdout

    from reach_connector import load_service
    from reach_connector.tooling.authoring.lint import is_imported
    from reach_connector.tooling.enrichment import generation, prompts
    from reach_connector.tooling.importers.reimport import get_default_overlay

    if report_only and (dry_run or no_report or patterns):
        raise click.UsageError("--report-only cannot be combined with --dry-run, --no-report or --tool.")
    file = resolve_connector_file(file)
    with redirect_stdout(sys.stderr):  # Keep the output of a Python connector out of the report.
        service = load_service(file)
    if report_only:
        _print_confusions(_compute_confusions(service.spec, file, is_imported(service)), as_json)
        return
    if not (service.manifest and is_imported(service)):
        raise InvalidInput(
            f"{file} was not written by `reach import`, so it has no overlay. "
            "Give its tools `examples` in the file itself, and check them with --report-only."
        )
    examples = generation.read_overlay_examples(file)
    pending_tools = generation.select_pending_tools(service.spec.tools, examples, languages, patterns)
    prompt_builder = prompts.PromptBuilder(service.manifest)
    if dry_run:
        print_json(
            [
                {
                    "system": prompts.build_instructions(pending.languages, count),
                    "user": prompt_builder.build_prompt(pending.tool),
                }
                for pending in pending_tools
            ]
        )
        return
    overlay_file = get_default_overlay(file)
    endpoint = _build_endpoint(url, model, key_env, timeout_s)
    generator = generation.ExampleGenerator(endpoint, prompt_builder, overlay_file, count)
    with click.progressbar(
        length=len(pending_tools), label="Writing examples", show_pos=True, file=sys.stderr, hidden=not pending_tools
    ) as progress:
        outcome = asyncio.run(generator.generate_examples(pending_tools, concurrency, progress.update))
    if not as_json:
        _print_outcome(outcome, overlay_file, len(pending_tools))
    report = None
    if not (no_report or outcome.stop_reason):
        try:
            report = _compute_confusions(service.spec, file, True)
        except ReachError as error:
            click.echo(f"There is no report. {error.message}", err=True)
    if as_json:
        print_json({"overlay": overlay_file, **asdict(outcome), "report": report and asdict(report)})
    elif report:
        _print_confusions(report, as_json)
    if outcome.stop_reason or outcome.failures:
        cause = outcome.stop_reason or f"Tools that lack examples: {len(outcome.failures)}."
        raise Unavailable(f"{cause}\nRun the command again to continue; it requests only the missing examples.")


def _build_endpoint(url: str | None, model: str | None, key_env: str | None, timeout_s: int) -> ChatEndpoint:
    from reach.runtime.chat_completions import ChatEndpoint

    if not (url and model):
        raise click.UsageError("Give your model's --url and --model, or use --report-only.")
    key = os.environ.get(key_env, "").strip() if key_env else None
    if key == "":  # The message omits `key_env`, which may be the key itself.
        raise InvalidInput("--key-env takes the name of an environment variable that is set, not the key.")
    return ChatEndpoint(url.rstrip("/").removesuffix("/chat/completions"), model, key, timeout_s)


def _compute_confusions(spec: ServiceSpec, file: Path, has_overlay: bool) -> ConfusionReport:
    """Route the examples of `spec`, and those in the overlay of `file`. Raises ReachError without a routing model."""
    from reach_connector.tooling.enrichment.generation import read_overlay_examples
    from reach_connector.tooling.importers.overlays import merge_examples

    try:
        from reach.domain.routing.index import ToolIndex
        from reach.embedding.encoder import load_encoder
        from reach.operations.training.confusion import build_service_entries, find_confusions
    except ModuleNotFoundError as error:
        raise Unavailable(
            f"The report of confused tools needs the routing model, and {error.name} is not installed. "
            "Run `pip install 'reach-bus[server]'`, then `reach connector enrich --report-only`."
        ) from None

    examples = read_overlay_examples(file) if has_overlay else {}
    tools = [
        tool.model_copy(update={"examples": merge_examples(tool.examples, examples.get(tool.tool_id, {}))})
        for tool in spec.tools
    ]
    if not any(tool.examples for tool in tools):
        raise InvalidInput(f"No tool of {file} has examples, so there is nothing to route.")
    click.echo("Routing each example. A first run downloads and exports the routing model.", err=True)
    return find_confusions(ToolIndex(load_encoder()), build_service_entries(spec.model_copy(update={"tools": tools})))


def _print_outcome(outcome: GenerationReport, overlay_file: Path, pending_count: int) -> None:
    for tool_id, cause in outcome.failures.items():
        click.echo(f"{tool_id}: {cause}", err=True)
    if outcome.written:
        example_count = sum(len(texts) for by_language in outcome.written.values() for texts in by_language.values())
        click.echo(f"{overlay_file}: added examples: {example_count}, tools: {len(outcome.written)} of {pending_count}")
        click.echo("Review them, then run `reach import` again to put them in the manifest.")
    elif not pending_count:
        click.echo("The overlay already lists every selected tool and language.")


def _print_confusions(report: ConfusionReport, as_json: bool) -> None:
    if as_json:
        print_json({"report": asdict(report)})
        return
    click.echo(
        f"Held-out examples: {report.examples}, own tool first: {report.top1:.0%}, in the first five: "
        f"{report.recall5:.0%}, tools without examples: {report.tools_without_examples}"
    )
    rows = [
        {
            "tool": confusion.tool,
            "ranked first": confusion.ranked_first or "(no match)",
            "count": len(confusion.examples),
            "automatic": confusion.automatic,
            "example": confusion.examples[0],
        }
        for confusion in report.confusions[:MAX_SHOWN_CONFUSIONS]
    ]
    if rows:
        print_rows(rows, list(rows[0]))
    if omitted_count := len(report.confusions) - len(rows):
        click.echo(f"Further pairs: {omitted_count}. --report-only --json lists them all.")
