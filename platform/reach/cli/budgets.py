"""`reach budgets`."""

from typing import Any
from urllib.parse import quote

import click

from reach.cli.output import json_option, print_json, print_rows
from reach.operations.hub_requests import request_hub
from reach.protocol.errors import InvalidInput


def fetch_budget(name: str, per: str | None = None, limit: int | None = None) -> dict[str, Any]:
    budget: dict[str, Any] = request_hub(
        "GET", f"/v1/budgets/{quote(name, safe='')}", query={"per": per, "limit": limit}
    )
    return budget


@click.command("budgets")
@click.argument("name", required=False)
@click.option("--per", metavar="VALUE", help="With NAME: show only the counter of this value, such as a customer's id.")
@click.option("--limit", type=click.IntRange(1, 10_000), help="Counters for each budget: 5, or 100 with NAME.")
@json_option
def list_budgets(name: str | None, per: str | None, limit: int | None, as_json: bool) -> None:
    """Show the use of every budget, or of NAME, in its current period. The most used counters come first."""
    if per is not None and not name:
        raise InvalidInput("--per needs the NAME of a budget.")
    budgets = [fetch_budget(name, per, limit)] if name else request_hub("GET", "/v1/budgets", query={"limit": limit})
    if as_json:
        print_json(budgets[0] if name else budgets)
        return
    rows = [
        budget | counter
        for budget in budgets
        for counter in budget["counters"] or [{"per": per, "used": "0", "remaining": budget["limit"]}]
    ]
    print_rows(rows, ["name", "per", "used", "remaining", "limit", "period", "resets_at", "on_exceed"])
    for budget in budgets:
        if (shown_count := len(budget["counters"])) < budget["counter_count"]:
            message = f"{budget['name']}: showing {shown_count} of {budget['counter_count']} counters"
            click.echo(f"{message}; raise --limit for more.", err=True)
