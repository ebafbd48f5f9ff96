"""`reach demo`."""

import click

from reach.cli.output import json_option, print_json


@click.command("demo")
@json_option
def run_demo(as_json: bool) -> None:
    """Start the platform in a temporary directory, run the shop example, show the results, and stop."""
    import tempfile
    from pathlib import Path

    from rich.console import Console

    from reach.dev.signals import interrupt_on_signals
    from reach.dev.stack import Stack
    from reach_shop.demo import run_demo

    console = Console(stderr=as_json, highlight=False)
    console.print("Starting Kafka, PostgreSQL, Redis, the platform and the shop…")
    with (
        interrupt_on_signals(),
        tempfile.TemporaryDirectory(prefix="reach-demo-") as directory,
        # Ignore configured servers, so that the demo leaves no data in an existing installation.
        Stack(
            Path(directory), usual_ports=False, env=dict.fromkeys(["REACH_KAFKA", "REACH_POSTGRES", "REACH_REDIS"], "")
        ) as stack,
    ):
        results = run_demo(stack.env, console)
        console.print("\nDone. `reach dev` keeps all this running for you to call.")
        if as_json:
            print_json(results)
