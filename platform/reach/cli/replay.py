"""`reach replay diff`, `rebuild`, `export` and `redrive`."""

import json
import sys
from collections.abc import Callable, Coroutine
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from reach.cli.history import add_filter_options, build_filter_query
from reach.cli.output import format_cell, json_option, print_json_or_text, print_rows
from reach.operations.hub_requests import request_hub
from reach.protocol import json_codec
from reach.protocol.errors import InvalidInput

if TYPE_CHECKING:
    from reach.operations.replay.actions import EventBatches
    from reach.operations.replay.record_sorter import NeedsResults
    from reach.settings import Settings

existing_file = click.Path(exists=True, dir_okay=False, path_type=Path)
file_option = click.option("--file", type=existing_file, help="Read an export instead of Kafka.")
CHANGED_EXIT_CODE = 3


@click.group()
def replay() -> None:
    """Compare, export, rebuild or redrive past calls. Only `redrive` can call a tool."""


def _run_replay[T](
    file: Path | None,
    filter_values: dict[str, str | None],
    consume: Callable[[Settings, EventBatches], Coroutine[Any, Any, T]],
    needs_results: NeedsResults | None = None,
) -> T:
    """Run `consume` on the calls that match `filter_values`, with a progress bar on a terminal."""
    from contextlib import aclosing

    from rich.console import Console
    from rich.progress import Progress

    from reach.domain.history.filters import Filters
    from reach.operations.replay.sources import iter_past_calls
    from reach.runtime.garbage_collector import tune_garbage_collector
    from reach.runtime.logs import configure_logs
    from reach.runtime.process import run_coroutine
    from reach.settings import Settings

    filters, settings, console = Filters.parse("local", **filter_values), Settings.load(), Console(stderr=True)
    configure_logs("error")
    tune_garbage_collector()
    # Redirect stdout above the bar only if it is a terminal; piped output must stay in the pipe.
    progress = Progress(
        console=console, transient=True, disable=not console.is_terminal, redirect_stdout=sys.stdout.isatty()
    )
    task, last_position = progress.add_task("Connecting", total=None), ("", 0)

    def report_progress(stage: str, done: int, total: int) -> None:
        nonlocal last_position
        if last_position != (last_position := (stage, done * 500 // total)):
            progress.update(task, description=stage, completed=done, total=total)

    async def consume_calls() -> T:
        async with aclosing(iter_past_calls(settings, file, filters, report_progress, needs_results)) as calls:
            return await consume(settings, calls)

    with progress:
        return run_coroutine(consume_calls())


@replay.command("diff")
@file_option
@add_filter_options()
@click.option("--manifest", "manifests", type=existing_file, multiple=True, help="A connector, as if published.")
@click.option("--policy", type=existing_file, help="A policy file, instead of the current rules or budgets.")
@click.option("--model", help="A routing model, instead of the current one.")
@click.option("--fail-on-change", is_flag=True, help=f"Exit with {CHANGED_EXIT_CODE} if anything would change.")
@json_option
def diff_decisions(
    file: Path | None,
    manifests: tuple[Path, ...],
    policy: Path | None,
    model: str | None,
    fail_on_change: bool,
    as_json: bool,
    **filters: str | None,
) -> None:
    """Decide past intents again, and list those whose decision would change."""
    from reach.domain.configuration.policy_file import parse_policy
    from reach.operations.replay.actions import compare_decisions
    from reach.operations.replay.diff import needs_results
    from reach_connector import load_service

    services = [load_service(path).spec for path in manifests]
    proposed = parse_policy(policy.read_bytes(), str(policy)) if policy else None

    def print_change(change: dict[str, Any], change_count: int) -> None:
        # The JSON is streamed too, since there may be millions of changes.
        if as_json:
            prefix = '{"changes": [\n' if change_count == 1 else ","
            print(prefix + json_codec.build_formatter(ensure_ascii=False)(change))
        else:
            print(_format_change(change))

    compare_calls = partial(compare_decisions, services=services, policy=proposed, model=model, on_change=print_change)
    # A budget counts a write according to its outcome.
    has_budgets = proposed and proposed.has_budgets
    counts = _run_replay(file, filters, compare_calls, (lambda _: True) if has_budgets else needs_results)
    if as_json:
        click.echo(("" if counts["changed"] else '{"changes": [') + "], " + json.dumps(counts)[1:])
    else:
        masked_note = (
            f" {counts['masked']} with masked values had only their tools checked." if counts["masked"] else ""
        )
        click.echo(
            f"{counts['changed']} of {counts['compared'] + counts['masked']} calls would change.{masked_note}", err=True
        )
    if fail_on_change and counts["changed"]:
        sys.exit(CHANGED_EXIT_CODE)
    if fail_on_change and not counts["compared"] + counts["masked"]:
        raise InvalidInput("No call fits the filters, so nothing was checked.")


def _format_change(change: dict[str, Any]) -> str:
    def format_decision(decision: dict[str, Any]) -> str:
        reason = ", ".join(decision.get("fields", ())) or decision.get("code")
        reason = f"budget {decision['budget']}" if "budget" in decision else reason
        return " ".join(filter(None, (decision.get("tool"), decision["verdict"], reason and f"({reason})")))

    summary = (
        f"{' and '.join(change['changed'])}: {format_decision(change['before'])} -> {format_decision(change['after'])}"
    )
    return format_cell(f"{change['reach_id']}  {change['agent']}  {summary}  {change['text'] or ''}".strip())


@replay.command("rebuild")
@file_option
@add_filter_options()
@json_option
def rebuild_history(file: Path | None, as_json: bool, **filters: str | None) -> None:
    """Restore traces and statistics to PostgreSQL. Existing rows are not changed."""
    from reach.operations.replay.actions import restore_history

    counts = _run_replay(file, filters, restore_history)
    print_json_or_text(counts, as_json, f"Read {counts['events']} events, and restored {counts['restored']}.")


@replay.command("export")
@file_option
@add_filter_options()
@click.option("-o", "--output", type=click.Path(path_type=Path), help="A file; by default, standard output.")
@click.option("--for-eval", type=click.Path(path_type=Path), metavar="DIR", help="Write a dataset for `reach eval`.")
@json_option
def export_calls(
    file: Path | None, output: Path | None, for_eval: Path | None, as_json: bool, **filters: str | None
) -> None:
    """Write calls as JSON Lines, with sensitive values masked."""
    from reach.operations.replay.actions import write_eval_dataset, write_export

    if output and for_eval:
        raise InvalidInput("Give either --output or --for-eval.")
    if for_eval:
        counts = _run_replay(file, filters, partial(write_eval_dataset, output_directory=for_eval))
    else:
        counts = _run_replay(file, filters, partial(write_export, output=output or sys.stdout.buffer))
    if destination := output or for_eval:
        written = " and ".join(f"{count} {name}" for name, count in counts.items())
        print_json_or_text(counts, as_json, f"Wrote {written} to {destination}.")


@replay.command("redrive")
@click.argument("ids", nargs=-1)
@click.option("--file", type=existing_file, help="Select the calls and dead letters of an export.")
@add_filter_options()
@click.option("--dead-letters", is_flag=True, help="Select dead letters instead of failed calls.")
@click.option(
    "--limit", type=click.IntRange(1, 1000), default=100, show_default=True, help="Maximum calls, newest first."
)
@click.option("--yes", is_flag=True, help="Send the calls instead of only listing them.")
@json_option
def redrive_calls(
    ids: tuple[str, ...], file: Path | None, dead_letters: bool, limit: int, yes: bool, as_json: bool, **filters: Any
) -> None:
    """Send failed calls or dead letters again, under the current policy. Writes that may have happened are skipped."""
    if file:
        from reach.domain.history.filters import Filters
        from reach.operations.replay.sources import list_failures

        ids += tuple(list_failures(file, Filters.parse("local", **filters), dead_letters=dead_letters, limit=limit))
    body = {
        "ids": ids,
        "filters": build_filter_query(filters),
        "dead_letters": dead_letters,
        "limit": limit,
        "send": yes,
    }
    rows = request_hub("POST", "/v1/redrive", body) if ids or not file else []
    columns = ["at", "dead_letter" if dead_letters else "reach_id", "agent", "tool", "status", "outcome", "skipped"]
    print_rows(rows, [column for column in columns if yes or column != "outcome"], as_json=as_json)
    sendable_count = sum(not row["skipped"] for row in rows)
    advice = "" if yes or not sendable_count else " Add --yes to send."
    limit_note = f" These are the latest {limit}; --limit and --until choose others." if len(rows) >= limit else ""
    click.echo(
        f"{sendable_count} {'sent' if yes else 'to send'}, {len(rows) - sendable_count} skipped.{limit_note}{advice}",
        err=True,
    )
