"""Command output as JSON or as tables."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import click

from reach.protocol import json_codec


def add_action_options[Command: Callable[..., Any]](command: Command) -> Command:
    """Add `--reason` and `--expected-state`, whose names are those of the request's fields."""
    state_help = "Do nothing unless this is still the `state_token` that --json showed."
    command = click.option("--expected-state", metavar="TOKEN", help=state_help)(command)
    return click.option("--reason", help="Recorded in the audit log, with your name and the time.")(command)


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def print_json(value: object) -> None:
    click.echo(json_codec.build_formatter(str, ensure_ascii=False, indent=2)(value))


def print_json_or_text(value: object, as_json: bool, text: str) -> None:
    if as_json:
        print_json(value)
    else:
        click.echo(text)


def format_cell(value: object) -> str:
    """Return `value` as one line, with control characters replaced so that they never reach the terminal."""
    if value is None:
        return ""
    text = json_codec.build_formatter(str, ensure_ascii=False)(value) if isinstance(value, dict | list) else str(value)
    return "".join(char if char.isprintable() else " " for char in text)


def print_rows(rows: Iterable[Mapping[str, Any]], columns: Sequence[str], *, as_json: bool = False) -> None:
    """Print whole rows as JSON, or the named columns as a table."""
    if as_json:
        print_json(list(rows))
        return
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, header_style="bold", pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*(Text(format_cell(row.get(column))) for column in columns))
    console = Console()
    if not console.is_terminal:
        console.width = 10_000  # Do not wrap lines in a pipe, so that grep and cut work.
    console.print(table)
