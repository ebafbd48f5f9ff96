"""`reach connector`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from reach.cli import authoring, enrich
from reach.cli.output import json_option, print_json, print_rows
from reach.operations.hub_requests import request_hub
from reach.protocol import json_codec
from reach.protocol.errors import InvalidInput, Unauthenticated

if TYPE_CHECKING:
    from reach.runtime.settings import ConnectionSettings


name_option = click.option("--name", help="The tool id of a BaseConnector class that has none.")


@click.group()
def connector() -> None:
    """Write, check and run connectors."""


for command in (
    authoring.create_connector,
    authoring.lint_connector,
    authoring.run_connector_tests,
    enrich.enrich_connector,
):
    connector.add_command(command)


@connector.command("add")
@click.argument("name")
@click.option("--group", "groups", multiple=True, help="A group in which it may register tools, in addition to NAME.")
@json_option
def add_connector(name: str, groups: tuple[str, ...], as_json: bool) -> None:
    """Create the key for the service NAME. It is printed only once."""
    print_json(request_hub("POST", "/v1/principals", {"kind": "connector", "name": name, "groups": groups}))


@connector.command("list")
@json_option
def list_releases(as_json: bool) -> None:
    """List each service's versions, with their replicas and failing probes."""
    releases = request_hub("GET", "/v1/releases")
    if not as_json:
        releases = [
            {**release, "replicas": len(release["replicas"]), "faults": release["faults"] or None}
            for release in releases
        ]
    columns = ["connector_id", "state", "percent", "default", "tools", "replicas", "faults", "note"]
    print_rows(releases, columns, as_json=as_json)


@connector.command("run")
@authoring.file_argument
@name_option
@click.option("--endpoint", help="The backend's address, for this replica.")
def run_connector(file: Path, name: str | None, endpoint: str | None) -> None:
    """Serve a connector's calls until SIGTERM, with its key in REACH_KEY."""
    from reach.runtime import logs, process
    from reach.runtime.settings import ConnectionSettings
    from reach_connector.runtime.startup import prepare_service
    from reach_connector.runtime.worker import run_connector_process

    settings = ConnectionSettings.load()
    key = _get_connector_key(settings)
    logs.configure_logs(settings.log_level)
    service = process.run_coroutine(
        prepare_service(settings, key, authoring.resolve_connector_file(file), endpoint, name)
    )
    label = f"{service.spec.service_name}@{service.spec.version}"
    process.run_until_signal(label, settings, run_connector_process(settings, service, key))


@connector.command("verify")
@click.argument("version", required=False)
@click.option("--tool", help="The read to call; by default, each one that has a probe.")
@click.option("--params", help="The tool's parameters, as a JSON object. Default: those of its probe.")
@click.option("--reply-topic", help="An existing topic for the replies, where this Kafka user may not create one.")
@json_option
def verify_connector(
    version: str | None, tool: str | None, params: str | None, reply_topic: str | None, as_json: bool
) -> None:
    """Check that a running connector, in any language, conforms to the protocol. Only reads are called.

    REACH_KEY identifies the service. VERSION defaults to the newest.
    """
    from reach.runtime import logs, process
    from reach.runtime.settings import ConnectionSettings
    from reach_connector.tooling import conformance

    settings = ConnectionSettings.load()
    logs.configure_logs("error")
    try:
        parsed_params = None if params is None else json_codec.decode(params)
    except ValueError as error:
        raise InvalidInput(f"--params is not JSON: {error}") from None
    checks = process.run_coroutine(
        conformance.verify_connector(settings, _get_connector_key(settings), version, tool, parsed_params, reply_topic)
    )
    print_rows(map(asdict, checks), ["result", "check", "detail"], as_json=as_json)
    if any(check.result == "failed" for check in checks):
        sys.exit(1)


def _get_connector_key(settings: ConnectionSettings) -> str:
    if settings.key is None:
        raise Unauthenticated("Set REACH_KEY to the key that `reach register` or `reach connector add` printed.")
    return settings.key.get_secret_value().strip()
