"""`reach console`."""

import click

from reach.cli.output import json_option, print_json
from reach.operations.hub_requests import request_hub


@click.command("console")
@json_option
def print_console_link(as_json: bool) -> None:
    """Print a one-time sign-in link for the console, as the administrator or as the approver in REACH_KEY."""
    from reach.runtime.settings import CliSettings

    link = request_hub("POST", "/v1/console/links", prefer=("approver", "admin"))
    url = CliSettings.load().url.rstrip("/") + link["path"]
    if as_json:
        print_json({"url": url, "lasts_s": link["lasts_s"]})
    else:
        click.echo(f"Console (works once, within {link['lasts_s'] // 60} minutes): {url}")
