"""`reach recover`."""

from dataclasses import asdict

import click

from reach.cli.output import json_option, print_json


@click.command("recover")
@json_option
def run_recovery(as_json: bool) -> None:
    """Roll a restored PostgreSQL database forward from Kafka, so that no write runs twice.

    Run it after `reach migrate`, with every hub and coordinator stopped. It is safe to repeat.
    """
    from reach.operations.recovery.recover import recover_database
    from reach.runtime.logs import configure_logs
    from reach.runtime.process import run_coroutine
    from reach.settings import Settings

    settings = Settings.load()
    configure_logs("error")
    report = run_coroutine(recover_database(settings, lambda *_: None))
    if as_json:
        print_json(asdict(report))
    else:
        click.echo(
            f"Restored {report.catalog_items} catalog items, {report.outcomes} outcomes and {report.events} events, "
            f"and readmitted {report.admitted} calls. {report.unknown} were in progress: see `reach unknown`."
        )
    if report.backup_age_s > settings.retention.topics:
        raise click.ClickException(
            "The backup is older than retention.topics, so Kafka may have lost some of the calls since. "
            "Follow 'If Kafka has lost the calls too' in the runbook before you start the platform."
        )
