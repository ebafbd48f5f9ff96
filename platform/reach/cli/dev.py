"""`reach dev`."""

import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from reach.dev.stack import Stack

CONSOLE_LINK_TIMEOUT_S = 20
SIGNAL_POLL_INTERVAL_S = 0.5


@click.command("dev")
@click.option(
    "--dir",
    "directory",
    type=click.Path(file_okay=False, path_type=Path),
    default=".reach",
    show_default=True,
    help="Where data, logs and the env file are kept.",
)
@click.option("--no-examples", is_flag=True, help="Do not run the shop example.")
@click.option("--services-only", is_flag=True, help="Run only Kafka, PostgreSQL and Redis.")
@click.option("--secure", is_flag=True, help="TLS to every server, and a Kafka user with its own ACLs for each key.")
@click.option("--sso", is_flag=True, help="Also run Keycloak as the identity provider, with example users.")
def run_dev_stack(directory: Path, no_examples: bool, services_only: bool, secure: bool, sso: bool) -> None:
    """Run Kafka, PostgreSQL, Redis, the platform and the shop example on loopback, until stopped.

    A server whose address is set in REACH_KAFKA, REACH_POSTGRES or REACH_REDIS is used instead of starting one.
    """
    from reach.dev.pointer import publish_pointer
    from reach.dev.signals import interrupt_on_signals
    from reach.dev.stack import Stack

    stack = Stack(directory, examples=not no_examples, services_only=services_only, secure=secure, sso=sso)
    click.echo(f"Starting in {stack.directory}", err=True)
    with suppress(KeyboardInterrupt), interrupt_on_signals(), stack, publish_pointer(stack.env_file):
        _print_summary(stack)
        if "hub" in stack.workers:
            _print_console_link(stack)
        with suppress(KeyboardInterrupt):
            while True:
                # A signal that arrives just before the sleep, or on another thread, is handled only after it.
                time.sleep(SIGNAL_POLL_INTERVAL_S)
        with suppress(OSError):  # The terminal may have been closed.
            click.echo("Stopping.", err=True)


def _print_summary(stack: Stack) -> None:
    from urllib.parse import urlsplit

    env = stack.env
    rows = {
        "Hub": env["REACH_URL"] if "hub" in stack.workers else None,
        "Shop ERP": env.get("SHOP_URL"),
        "Kafka": env["REACH_KAFKA"],
        "PostgreSQL": urlsplit(env["REACH_POSTGRES"]).netloc.rpartition("@")[2],  # Without the password.
        "Redis": urlsplit(env["REACH_REDIS"]).netloc.rpartition("@")[2],
        "Sign-in": env.get("REACH_OIDC__ISSUER"),
        "CA": env.get("REACH_CA_FILE"),
        "Settings": stack.env_file,
        "Logs": stack.directory / "logs",
    }
    click.echo("Reach is ready. Ctrl-C stops it.")
    for label, value in rows.items():
        if value:
            click.echo(f"  {label:<11} {value}")
    if "keycloak" in stack.workers:
        from reach.dev.sso_realm import GROUPS_BY_USERNAME

        click.echo(f"Sign in as {', '.join(GROUPS_BY_USERNAME)}, with the password {env['SSO_USER_PASSWORD']}.")


def _print_console_link(stack: Stack) -> None:
    import subprocess

    from reach.dev.stack import REACH_COMMAND

    with suppress(subprocess.SubprocessError):
        link = subprocess.run(
            [*REACH_COMMAND, "console"],
            env=stack.platform_environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=CONSOLE_LINK_TIMEOUT_S,
            check=True,
        )
        click.echo(link.stdout, nl=False)
