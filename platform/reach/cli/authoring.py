"""`reach connector new`, `lint` and `test`. None of them needs a server."""

import sys
from dataclasses import asdict
from pathlib import Path

import click

from reach.cli.output import format_cell, json_option, print_json, print_rows
from reach.protocol.errors import InvalidInput

file_argument = click.argument("file", type=click.Path(path_type=Path), default=".")


def resolve_connector_file(path: Path) -> Path:
    """Return `path`, or if it is a directory, its connector.yaml or connector.py."""
    if not path.is_dir():
        return path
    matches = [file for name in ("connector.yaml", "connector.py") if (file := path / name).exists()]
    if len(matches) != 1:
        raise InvalidInput(f"Name the connector's file: {path} should hold either connector.yaml or connector.py.")
    return matches[0]


@click.command("new")
@click.argument("name")
@click.option("--python", is_flag=True, help="Write typed functions instead of a manifest.")
@click.option("--dir", "directory", type=click.Path(path_type=Path), help="The output directory. Default: NAME.")
@json_option
def create_connector(name: str, python: bool, directory: Path | None, as_json: bool) -> None:
    """Create the files of a new connector for the service NAME."""
    import shlex

    from reach_connector.tooling.authoring.scaffold import scaffold_connector

    written = scaffold_connector(name, directory or Path(name), python=python)
    if as_json:
        print_json({"connector": written[0], "cases": written[1]})
        return
    click.echo(f"Wrote {written[0]} and {written[1]}. Edit them, then:")
    for command in ("connector lint", "connector test", "register", "connector run"):
        click.echo(f"  reach {command} {shlex.quote(str(written[0]))}")
    click.echo(f"  reach publish {name}")


@click.command("lint")
@file_argument
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@click.option(
    "--all", "include_upstream", is_flag=True, help="In an import, also report gaps in the API's description."
)
@json_option
def lint_connector(file: Path, strict: bool, include_upstream: bool, as_json: bool) -> None:
    """Check a connector for errors, and warn about tools that are hard to find or use."""
    from reach_connector import load_service
    from reach_connector.tooling.authoring.lint import is_imported, lint_service

    file = resolve_connector_file(file)
    service = load_service(file)
    findings = lint_service(service, include_upstream=include_upstream)
    error_count = sum(finding.level == "error" for finding in findings)
    if as_json:
        print_json({"tools": len(service.spec.tools), "findings": [asdict(finding) for finding in findings]})
    else:
        for finding in findings:
            location = f"{file}, line {finding.line}" if finding.line else file
            click.echo(format_cell(f"{location}: {finding.level}: {finding.tool}: {finding.message}"))
        click.echo(
            f"{file}: tools: {len(service.spec.tools)}, errors: {error_count}, warnings: {len(findings) - error_count}"
        )
        if is_imported(service) and not include_upstream:
            click.echo("It is imported; --all also lists the gaps in the API's own description.")
    if error_count or (strict and findings):
        sys.exit(1)


@click.command("test")
@file_argument
@click.option(
    "--cases",
    "cases_file",
    type=click.Path(path_type=Path),
    help="The test cases. Default: NAME.test.yaml next to FILE.",
)
@click.option("--live", is_flag=True, help="Send a manifest's reads and probes to the real backend.")
@click.option("--endpoint", help="The backend's address, instead of base_url. It implies --live.")
@json_option
def run_connector_tests(file: Path, cases_file: Path | None, live: bool, endpoint: str | None, as_json: bool) -> None:
    """Run a connector's test cases."""
    import asyncio
    from contextlib import redirect_stdout

    from reach_connector import load_service
    from reach_connector.tooling.authoring.cases import read_cases, run_cases

    file = resolve_connector_file(file)
    default_cases_file = file.with_name(f"{file.stem}.test.yaml")
    with redirect_stdout(sys.stderr):  # Keep the output of tools out of the report.
        service = load_service(file, endpoint=endpoint)
        cases = (
            read_cases(cases_file or default_cases_file, service) if cases_file or default_cases_file.exists() else []
        )
        verdicts = asyncio.run(run_cases(service, cases, live=live or bool(endpoint)))
    print_rows(map(asdict, verdicts), ["result", "tool", "case", "detail"], as_json=as_json)
    results = {verdict.result for verdict in verdicts}
    if "failed" in results:
        sys.exit(1)
    if "passed" not in results:
        raise InvalidInput(f"Nothing was tested; write a case in {default_cases_file}.")
