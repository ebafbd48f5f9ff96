"""`reach grant`."""

from collections.abc import Callable
from datetime import datetime
from typing import Any
from urllib.parse import quote

import click

from reach.cli.output import format_cell, json_option, print_json, print_rows
from reach.operations.hub_requests import request_hub

PAGE_SIZE = 1000
COLUMNS = ["id", "service", "agent", "user", "type", "scope", "expires"]


def add_common_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        json_option,
        click.option("--user-token", envvar="REACH_USER_TOKEN", show_envvar=True, help="Act as this token's user."),
        click.option("--user", help="Only this subject or e-mail address."),
        click.option("--agent", help="Only this agent."),
        click.option("--service", help="Only this service."),
    ):
        command = option(command)
    return command


def _fetch_grants(user_token: str | None, filters: dict[str, str | None]) -> list[dict[str, Any]]:
    grants: list[dict[str, Any]] = []
    while True:
        query = {**filters, "limit": PAGE_SIZE, "after": grants[-1]["id"] if grants else None}
        page = request_hub("GET", "/v1/grants", query=query, prefer=("connector",), key=user_token)
        grants += page
        if len(page) < PAGE_SIZE:
            return grants


@click.group()
def grant() -> None:
    """Manage the backend tokens that connectors hold for users."""


@grant.command("list")
@add_common_options
def list_grants(user_token: str | None, as_json: bool, **filters: str | None) -> None:
    """List the grants: a user's own, or those of an administrator's services."""
    grants = _fetch_grants(user_token, filters)
    if not as_json:
        for row in grants:
            row["user"] = row["email"] or row["subject"]
            row["expires"] = datetime.fromtimestamp(row["expires_at"]).astimezone().isoformat(" ", "seconds")
    print_rows(grants, COLUMNS, as_json=as_json)


@grant.command("revoke")
@click.argument("grant_ids", metavar="[ID]...", nargs=-1)
@add_common_options
def revoke_grants(grant_ids: tuple[str, ...], user_token: str | None, as_json: bool, **filters: str | None) -> None:
    """Revoke the grants with these ids, or all that match --service, --agent and --user."""
    if bool(grant_ids) == any(filters.values()):
        raise click.UsageError("Give either ids, or at least one of --service, --agent and --user.")
    revoked = []
    for grant_id in grant_ids or [row["id"] for row in _fetch_grants(user_token, filters)]:
        row = request_hub("DELETE", f"/v1/grants/{quote(grant_id, safe='')}", prefer=("connector",), key=user_token)
        revoked.append(row)
        if not as_json:
            click.echo(f"Revoked {row['id']}  {row['service']}  {format_cell(row['email'] or row['subject'])}")
    if as_json:
        print_json(revoked)
    elif not revoked:
        click.echo("No grant matches.")
