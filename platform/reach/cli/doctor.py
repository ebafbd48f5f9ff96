"""`reach doctor`."""

import sys

import click

from reach.cli.output import format_cell, json_option, print_json

STATUS_COLORS = {"ok": "green", "skipped": None, "warning": "yellow", "fault": "red"}


@click.command("doctor")
@click.option("--endpoint", help="A connector's backend, if it runs with --endpoint.")
@json_option
def run_doctor(endpoint: str | None, as_json: bool) -> None:
    """Check the configuration, and print the cause and the fix of each problem. Exits with 1 if there is a fault.

    Run it on the host of the process, with the same settings: an agent's or a connector's key, or the platform's
    secret.
    """
    from reach.operations.doctor.runner import run_checks
    from reach.runtime.logs import configure_logs
    from reach.runtime.process import run_coroutine

    configure_logs("critical")
    findings = run_coroutine(run_checks(endpoint))
    if as_json:
        print_json([finding._asdict() for finding in findings])
    else:
        for status, check, detail, fix in findings:
            click.echo(f"{click.style(f'{status:8}', fg=STATUS_COLORS[status])}{check:12}{format_cell(detail)}")
            if fix:
                click.echo(f"{'':20}Fix: {format_cell(fix)}")
    if any(finding.status == "fault" for finding in findings):
        sys.exit(1)
