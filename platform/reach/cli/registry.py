"""`reach register`, `publish`, `rollback`, `retire` and `tools`."""

import time
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click

from reach.cli import authoring
from reach.cli.connectors import name_option
from reach.cli.output import add_action_options, format_cell, json_option, print_json, print_json_or_text, print_rows
from reach.cli.policy import allow_unmatched_option
from reach.operations.hub_requests import request_hub


@click.command("register")
@click.argument("file", type=click.Path(path_type=Path), required=False)
@click.option("--connector", "connector_path", type=click.Path(path_type=Path), help="FILE, as an option.")
@name_option
@click.option("--contract", is_flag=True, help="FILE is a contract in JSON, for a connector in another language.")
@click.option("--endpoint", help="The backend's address, instead of the file's. Workers use it too.")
@click.option("--policy", "rules", multiple=True, help="A rule to add with the release. Administrators only.")
@allow_unmatched_option
@click.option("--publish", "publish", is_flag=True, help="Publish the release immediately.")
@json_option
def register_connector(
    file: Path | None,
    connector_path: Path | None,
    name: str | None,
    contract: bool,
    endpoint: str | None,
    rules: tuple[str, ...],
    allow_unmatched: bool,
    publish: bool,
    as_json: bool,
) -> None:
    """Register a manifest or a Python connector as a draft. A new service's key is printed only once."""
    from reach.operations.contract_file import read_contract
    from reach.protocol.structs import encode
    from reach_connector.loader import load_service

    path = authoring.resolve_connector_file(file or connector_path or Path())
    service = None if contract else load_service(path, endpoint=endpoint, name=name)
    spec = service.spec if service else read_contract(path, endpoint)
    query = {"policy": rules, "publish": publish, "allow_unmatched": allow_unmatched}
    prefer = () if rules else (f"connector.{spec.service_name}",)
    response = request_hub("PUT", "/v1/services", encode(spec), query, prefer=prefer)
    for note in [*(service.notes if service else ()), *response.pop("notes", ())]:
        click.echo(f"Note: {format_cell(note)}", err=True)
    print_json(response)


def _change_release(name: str, action: str, body: Any = None) -> Any:
    key_prefixes = (f"connector.{name.partition('@')[0]}",)
    return request_hub("POST", f"/v1/releases/{quote(name, safe='@')}/{action}", body, prefer=key_prefixes)


release_argument = click.argument("name", metavar="SERVICE[@VERSION]")


@click.command("publish")
@release_argument
@click.option("--canary", type=click.IntRange(1, 100), default=100, metavar="PERCENT", help="The share of sessions.")
@click.option("--default", is_flag=True, help="Move callers that pin no version to this major version.")
@add_action_options
@json_option
def publish_release(name: str, as_json: bool, **publication: Any) -> None:
    """Make a version available to agents. VERSION defaults to the newest."""
    release = _change_release(name, "publish", publication)
    verb = "is" if release["changed"] else "was already"
    summary = f"{release['connector_id']} {verb} published, and serves {release['share']}% of sessions."
    print_json_or_text(release, as_json, summary)
    for warning in release["warnings"]:
        click.echo(f"Warning: {warning}", err=True)


@click.command("rollback")
@release_argument
@add_action_options
@json_option
def roll_back_release(name: str, as_json: bool, **action: Any) -> None:
    """Make the newest published version a draft again. Its callers return to the previous version."""
    release = _change_release(name, "rollback", action)
    state = "is a draft again" if release["changed"] else "was already rolled back, so nothing changed"
    print_json_or_text(release, as_json, f"{release['connector_id']} {state}.")


@click.command("retire")
@release_argument
@click.option("--no-wait", is_flag=True, help="Return immediately; the hub completes the retirement.")
@add_action_options
@json_option
def retire_release(name: str, no_wait: bool, as_json: bool, **action: Any) -> None:
    """Stop new calls to a version, and wait for its open jobs, approvals and compensations."""
    release, reported_count = _change_release(name, "retire", action), 0
    while release["open"] and not no_wait:
        if release["open"] != reported_count:
            click.echo(
                f"Waiting for {(reported_count := release['open'])} open calls or plans. Keep its workers running.",
                err=True,
            )
        time.sleep(0.5)
        release = _change_release(release["connector_id"], "retire")
    print_json_or_text(release, as_json, f"{release['connector_id']} is {release['state']}.")


@click.group()
def tools() -> None:
    """List, show, disable and enable registered tools."""


@tools.command("list")
@json_option
def list_tools(as_json: bool) -> None:
    """List every version of every tool."""
    columns = ["tool", "version", "service", "group", "effect", "dangers", "state"]
    print_rows(request_hub("GET", "/v1/tools"), columns, as_json=as_json)


@tools.command("show")
@click.argument("tool")
@json_option
def show_tool(tool: str, as_json: bool) -> None:
    """Print a tool's contract, newest version first."""
    print_json(request_hub("GET", f"/v1/tools/{quote(tool, safe='')}"))


@tools.command("disable")
@click.argument("tool")
@add_action_options
@json_option
def disable_tool(tool: str, as_json: bool, **action: Any) -> None:
    """Reject every call to a tool, and hide it from agents, until it is enabled."""
    print_json(request_hub("POST", f"/v1/tools/{quote(tool, safe='')}/disable", action))


@tools.command("enable")
@click.argument("tool")
@add_action_options
@json_option
def enable_tool(tool: str, as_json: bool, **action: Any) -> None:
    """Enable a disabled tool."""
    print_json(request_hub("POST", f"/v1/tools/{quote(tool, safe='')}/disable", action, query={"undo": True}))
