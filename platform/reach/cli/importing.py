"""`reach import`."""

import sys
from pathlib import Path
from typing import Any

import click

from reach.cli.output import format_cell, print_json
from reach.protocol.errors import InvalidInput


@click.command("import")
@click.argument("spec")
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="The manifest to write.")
@click.option("--endpoint", help="The backend's address, instead of the one that SPEC names.")
@click.option("--service", help="The service's name; by default it comes from SPEC's title.")
@click.option(
    "--format", type=click.Choice(["openapi", "wsdl", "proto", "mcp"]), help="The format of SPEC, if not detected."
)
@click.option(
    "-I",
    "--import-path",
    "import_paths",
    multiple=True,
    type=click.Path(path_type=Path, exists=True, file_okay=False),
    help="A directory that holds a proto's imports.",
)
@click.option("--token-env", metavar="VARIABLE", help="Authenticate with the bearer token in this variable.")
@click.option("--env", multiple=True, metavar="VARIABLE", help="Pass this variable to an MCP server's process.")
@click.option("--tag", "tags", multiple=True, help="Import only operations with one of these tags.")
@click.option("--path", "paths", multiple=True, help="Import only these paths and those below them; * is a wildcard.")
@click.option("--method", "methods", multiple=True, help="Import only operations with one of these methods.")
@click.option("--exclude-tag", "exclude_tags", multiple=True, help="Exclude operations with this tag.")
@click.option("--exclude-path", "exclude_paths", multiple=True, help="Exclude this path and those below it.")
@click.option("--exclude-method", "exclude_methods", multiple=True, help="Exclude operations with this method.")
@click.option(
    "--overlay",
    "overlays",
    multiple=True,
    type=click.Path(path_type=Path),
    help="An OpenAPI Overlay to apply. NAME.overlay.yaml next to the manifest always applies.",
)
@click.option("--dry-run", is_flag=True, help="Report what would change, and write nothing.")
@click.option("--force", is_flag=True, help="Replace a manifest that was edited, and allow unmatched overlay actions.")
@click.option("--json", is_flag=True, expose_value=False, help="No effect: the output is always JSON.")
def import_api(**options: Any) -> None:
    """Write a manifest for an API.

    SPEC is an OpenAPI, WSDL or proto file, the address of an OpenAPI or WSDL document, grpc://HOST:PORT for
    reflection, or an MCP server: its address, or 'stdio:COMMAND'.
    """
    from contextlib import redirect_stdout

    from reach_connector.tooling.importers import ImportOptions, import_spec

    job = ImportOptions(**options)
    with redirect_stdout(sys.stderr):  # Keep the output of an MCP server out of the report.
        report = import_spec(job)
    optional = {"excluded": report.excluded_count, "changes": report.changes}
    print_json(
        {
            "imported": report.imported_count,
            "skipped": report.skipped,
            **{key: value for key, value in optional.items() if value},
        }
    )
    for note in report.notes:
        click.echo(format_cell(note), err=True)
    if not report.imported_count:
        raise InvalidInput(f"No operation could be imported, so {job.output} was not written.")
