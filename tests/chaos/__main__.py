import re
import shutil
import signal
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import click

from chaos.mutations import MUTATIONS
from chaos.run import ChaosOptions, run_chaos

POSITIVE = click.IntRange(1)


def _format_counts(counts):
    return ", ".join(f"{count} {name}" for name, count in Counter(counts).most_common())


def _print_report(report):
    for kind, counts in report.outcomes.items():
        click.echo(f"{kind:>28}  {_format_counts(counts)}")
    for action in sorted({fault.action for fault in report.faults}):
        click.echo(f"{action:>28}  {_format_counts(fault.role for fault in report.faults if fault.action == action)}")
    for name, value in report.metrics.items():
        click.echo(f"{name:>28}  {value}")
    violations_by_message = defaultdict(list)
    for violation in report.violations:
        violations_by_message[
            re.sub(r"^((call|http|mcp|pool|H|PAY)-\d+|(schedule|trigger):\S+|[0-9a-f]{32}\S*): ", "", violation)
        ].append(violation)
    click.echo(f"{len(report.violations)} violations")
    for first, *others in violations_by_message.values():
        click.echo(f"  {first}" + (f" (and {len(others)} more like it)" if others else ""))


@click.command()
@click.option(
    "--seed", default=ChaosOptions.seed, show_default=True, help="Fixes the intents and the faults, not their timing."
)
@click.option("--intents", type=POSITIVE, default=ChaosOptions.intents, show_default=True)
@click.option("--faults", type=POSITIVE, default=ChaosOptions.faults, show_default=True)
@click.option("--break", "mutation", type=click.Choice(list(MUTATIONS)), help="Break a guarantee; the run must fail.")
def chaos(**options):
    """Send a mixed workload through a dedicated cluster while injecting faults, and check the invariants."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stop the cluster on SIGTERM too.
    directory = Path(tempfile.mkdtemp(prefix="reach-chaos-"))
    click.echo(f"Logs and data are in {directory}, which is kept if the run fails.")
    report = run_chaos(directory, ChaosOptions(**options), click.echo)
    _print_report(report)
    if report.violations:
        (directory / "violations.txt").write_text("".join(f"{violation}\n" for violation in report.violations))
        sys.exit(1)
    shutil.rmtree(directory)


chaos()
