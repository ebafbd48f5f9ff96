"""`reach feedback` and `reach train`."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from reach.cli.output import format_cell, json_option, print_json, print_json_or_text, print_rows
from reach.operations.hub_requests import request_hub

LESSON_COLUMNS = ["id", "agent", "source", "tool_id", "useful", "weight", "text"]
REPORT_COLUMNS = ["tool", "offered", "first", "confirmed", "calls", "share", "success_rate", "useful", "complaints"]


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def feedback(context: click.Context, as_json: bool) -> None:
    """List, correct and compare what routing has learned from feedback."""
    if context.invoked_subcommand is None:
        context.invoke(list_lessons, as_json=as_json)


@feedback.command("list")
@click.option("--agent")
@click.option("--tool")
@click.option("--source", type=click.Choice(["correction", "feedback", "confirmed", "outcomes"]))
@json_option
def list_lessons(as_json: bool, **query: Any) -> None:
    """List the lessons, newest first."""
    print_rows(request_hub("GET", "/v1/feedback", query=query), LESSON_COLUMNS, as_json=as_json)


@feedback.command("add")
@click.argument("id", required=False)
@click.option("--tool", help="The correct tool.")
@click.option("--wrong", is_flag=True, help="The chosen tool was wrong; or, if none was chosen, no tool fits.")
@click.option("--text", help="Learn this text instead of the call's own. With it, ID is optional.")
@click.option("--agent", help="The agent of the call, if several agents used that id.")
@json_option
def add_correction(wrong: bool, as_json: bool, **correction: Any) -> None:
    """Correct the routing of call ID, for every agent. ID is a reach_id or an intent's id."""
    if not (correction["tool"] or wrong):
        raise click.UsageError("Give --tool RIGHT, or --wrong.")
    print_rows(
        request_hub("POST", "/v1/feedback", {**correction, "useful": not wrong}), LESSON_COLUMNS, as_json=as_json
    )


@feedback.command("remove")
@click.argument("ids", nargs=-1, metavar="[LESSON]...")
@click.option("--agent", help="Remove every lesson from this agent.")
@json_option
def remove_lessons(ids: tuple[str, ...], agent: str | None, as_json: bool) -> None:
    """Remove lessons, and list the removed ones."""
    if bool(ids) == bool(agent):
        raise click.UsageError("Give either the lessons' ids or --agent.")
    print_rows(
        request_hub("POST", "/v1/feedback/remove", {"ids": ids, "agent": agent}), LESSON_COLUMNS, as_json=as_json
    )


@feedback.command("report")
@click.option("--since", default="7d", show_default=True, help="A duration before now, or a time.")
@json_option
def compare_tools(since: str, as_json: bool) -> None:
    """Compare equivalent tools by how often each is chosen, succeeds and is rated useful."""
    groups = request_hub("GET", "/v1/feedback/report", query={"since": since})
    if as_json:
        print_json(groups)
        return
    if not groups:
        click.echo("No text in that time could have gone to two equivalent tools.")
    for group in groups:
        print_rows(group["tools"], REPORT_COLUMNS)
        better = group["better"] and f"{group['better']} succeeds more often (p = {group['p_value']:g})."
        click.echo(f"{better or 'No clear difference in success yet.'}\n")


@click.command("train")
@click.option(
    "--output", type=click.Path(path_type=Path), help="A new directory that every router can read at this path."
)
@click.option("--steps", type=click.IntRange(1), help="Training steps. Default: 20 to 400, by amount of feedback.")
@click.option("--dry-run", is_flag=True, help="Train and compare, but promote nothing.")
@click.option("--rollback", is_flag=True, help="Restore the previous model instead of training.")
@json_option
def train_model(output: Path | None, steps: int | None, dry_run: bool, rollback: bool, as_json: bool) -> None:
    """Fine-tune the routing model on feedback, and promote it if it routes held-out texts better."""
    if rollback:
        if output or steps or dry_run:
            raise click.UsageError("--rollback takes no --output, --steps or --dry-run.")
        setting = request_hub("POST", "/v1/model/rollback")
        print_json_or_text(
            setting, as_json, format_cell(f"Routers go back to {setting['model'] or 'the default model'}.")
        )
        return
    from reach.operations.training.promotion import train_and_promote

    outcome = train_and_promote(output, steps, partial(click.echo, err=True), dry_run=dry_run)
    if as_json:
        print_json(outcome)
        return
    click.echo(f"Trained on {outcome['trained_on']} texts, and compared on {outcome['held_back']} others.")
    rows = [{"model": name, **outcome[name]} for name in ("old", "new")]
    print_rows(rows, ["model", "top1", "recall5", "auto_rate", "auto_precision"])
    verdict = "Promoted" if outcome["promoted"] else "Better, but not promoted" if outcome["better"] else "Not promoted"
    click.echo(
        format_cell(f"{verdict}: {outcome['reason']}." + (f" It is in {outcome['model']}" if outcome["model"] else ""))
    )
