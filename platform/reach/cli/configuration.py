"""`reach apply` and `reach export`."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import click

from reach.cli.output import format_cell, json_option, print_json
from reach.cli.policy import allow_unmatched_option, print_diff
from reach.operations.configuration_files import format_configuration, read_configuration_files
from reach.operations.hub_requests import request_hub
from reach.protocol.errors import InvalidInput

API_PATH = "/v1/configuration"


@click.command("export")
@json_option
def export_configuration(as_json: bool) -> None:
    """Print the principals, group mappings, services and policy as a file for `reach apply`. It has no secret."""
    document = request_hub("GET", API_PATH)
    if as_json:
        print_json(document)
    else:
        click.echo(format_configuration(document).encode(), nl=False)  # As bytes, to be UTF-8 in any locale.


@click.command("apply")
@click.argument("path", type=click.Path(exists=True))
@click.option("--dry-run", is_flag=True, help="Show the diff, and change nothing. A viewer's key is enough.")
@click.option("--prune", is_flag=True, help="Remove the entries that the files lack, in the sections that they have.")
@click.option("--expect", metavar="DIGEST", help="Fail unless the diff is that of the dry run that printed DIGEST.")
@click.option(
    "--keys-file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Issue a key to each new principal, and write the keys to this new file.",
)
@click.option("--allow-mass-removal", is_flag=True, help="Let --prune remove more than half of a section.")
@allow_unmatched_option
@click.option("--restore", is_flag=True, help="Reuse the names of removed agents and services, with their calls.")
@json_option
def apply_configuration(path: str, dry_run: bool, keys_file: Path | None, as_json: bool, **options: Any) -> None:
    """Make the catalog match PATH, a file or a directory of files, in one change, and show the diff."""
    body = {"files": read_configuration_files(Path(path)), "source": path[-1000:], **options}
    send_request = partial(request_hub, "POST", API_PATH, timeout_s=600)
    with _create_keys_file(keys_file) if keys_file and not dry_run else nullcontext() as keys_output:
        reply = send_request(body | {"dry_run": dry_run, "issue_keys": bool(keys_output)})
        if keys_output and reply.get("added"):
            json.dump(reply["added"], keys_output, indent=2)
            reply["added"] = [{"kind": row["kind"], "name": row["name"]} for row in reply["added"]]
    if as_json:
        print_json(reply)
    else:
        print_diff(reply["diff"])
        _print_summary(reply, keys_file)


@contextmanager
def _create_keys_file(path: Path) -> Iterator[TextIO]:
    """Create `path` for its owner alone, before any key is issued. It is removed if it stays empty."""
    try:
        output = open(path, "x", opener=partial(os.open, mode=0o600))  # noqa: SIM115
    except OSError as error:
        raise InvalidInput(f"Cannot create the keys file {path}: {error.strerror}.") from None
    try:
        with output:
            yield output
    finally:
        if not path.stat().st_size:
            path.unlink()


def _print_summary(reply: dict[str, Any], keys_file: Path | None) -> None:
    for entry in reply["undeclared"]:
        click.echo(f"? {entry['section']}: {format_cell(entry['name'])}")
    if reply["undeclared"]:
        click.echo("The entries marked ? are not in the files, and stay in effect. --prune removes them.")
    counts = Counter(
        "added" if not row["before"] else "changed" if row["after"] else "removed" for row in reply["diff"]
    )
    summary = ", ".join(f"{counts[action]} {action}" for action in ("added", "changed", "removed"))
    if not reply["diff"]:
        click.echo("No changes.")
    elif reply["applied"]:
        click.echo(f"Applied: {summary}.")
    else:
        click.echo(f"Dry run: {summary}. To apply only this diff, pass --expect {reply['digest']}.")
    if reply.get("added"):
        no_keys = "New principals have no key. Issue one with `reach key rotate NAME`."
        click.echo(f"The new keys are in {keys_file}." if keys_file else no_keys)
    for row in reply.get("removed", ()):
        commands = [command for user in row.get("kafka_remove", ()) for command in user["commands"]]
        for line in (*row.get("notes", ()), *commands):
            click.echo(line)
