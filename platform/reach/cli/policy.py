"""`reach policy`."""

from pathlib import Path
from typing import Any

import click

from reach.cli.intents import check_policy
from reach.cli.output import format_cell, json_option, print_json, print_json_or_text, print_rows
from reach.operations.hub_requests import request_hub

allow_unmatched_option = click.option(
    "--allow-unmatched", is_flag=True, help="Accept a restriction that matches no agent or tool yet."
)


@click.group()
def policy() -> None:
    """Manage rules, such as 'role:assistant;resource:stock;action:read'. A call needs a rule that allows it."""


@policy.command("add")
@click.argument("rule")
@allow_unmatched_option
@json_option
def add_rule(rule: str, allow_unmatched: bool, as_json: bool) -> None:
    """Add a rule. It applies from the next call."""
    added = request_hub("POST", "/v1/policy", {"rule": rule}, {"allow_unmatched": allow_unmatched})
    print_json_or_text(added, as_json, f"Added {added['id']}  {format_cell(added['rule'])}")


@policy.command("list")
@json_option
def list_rules(as_json: bool) -> None:
    """List the rules."""
    print_rows(request_hub("GET", "/v1/policy"), ["id", "rule"], as_json=as_json)


@policy.command("remove")
@click.argument("rule")
@json_option
def remove_rule(rule: str, as_json: bool) -> None:
    """Remove a rule, given its id or its text."""
    removed = request_hub("POST", "/v1/policy/remove", {"rule": rule})
    print_json_or_text(removed, as_json, f"Removed {removed['id']}  {format_cell(removed['rule'])}")


@policy.command("apply")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--dry-run", is_flag=True, help="Show the difference, and change nothing.")
@allow_unmatched_option
@json_option
def apply_policy(file: Path, dry_run: bool, allow_unmatched: bool, as_json: bool) -> None:
    """Replace the rules, budgets, schedules and triggers with those of FILE, in one change, and show the difference.

    A section that FILE lacks stays as it is.
    """
    query = {"dry_run": dry_run, "source": str(file), "allow_unmatched": allow_unmatched}
    difference = request_hub("PUT", "/v1/policy", file.read_bytes(), query)
    if as_json:
        print_json(difference)
        return
    for sign, color, rules in (("-", "red", difference["removed"]), ("+", "green", difference["added"])):
        for rule in rules:
            click.secho(f"{sign} {format_cell(rule)}", fg=color)
    counts = f"{len(difference['added'])} added, {len(difference['removed'])} removed, {difference['kept']} kept"
    print_diff(difference["diff"])
    if difference["diff"]:
        counts = f"{len(difference['diff'])} changed in other sections, and of the rules {counts}"
    click.echo(f"Would be {counts}." if dry_run else f"{counts}.")


def print_diff(diff: list[dict[str, Any]]) -> None:
    for change in diff:
        before, after = change["before"], change["after"]
        sign, color = ("+", "green") if before is None else ("-", "red") if after is None else ("~", "yellow")
        click.secho(f"{sign} {change['section']}: {format_cell(change['name'])}", fg=color)
        if change["section"] == "rules" or after is None:  # A rule's name is all of it.
            continue
        for key in list((before or {}) | after)[1:]:
            old, new = (format_cell(entry.get(key)) or "(unset)" for entry in (before or {}, after))
            if old != new:
                click.echo(f"    {key}: {f'{old} -> ' if before else ''}{new}")


policy.add_command(check_policy)
