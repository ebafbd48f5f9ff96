"""`reach hub`, `router`, `coordinator`, `recorder`, `migrate` and `admin-key`."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from reach.runtime.process import HealthChecks
    from reach.settings import Settings

SHUTDOWN_HELP = "The process runs until SIGTERM, and then drains."


def _run_process(name: str, run: Callable[[Settings], AbstractAsyncContextManager[HealthChecks]]) -> None:
    from reach.runtime.process import run_until_signal
    from reach.settings import Settings

    settings = Settings.load()
    run_until_signal(name, settings, run(settings))


@click.command("hub", epilog=SHUTDOWN_HELP)
def start_hub() -> None:
    """Serve the HTTP API, the MCP server and the console."""
    from reach.services.hub.hub import run_hub

    _run_process("hub", run_hub)


@click.command("router", epilog=SHUTDOWN_HELP)
def start_router() -> None:
    """Verify and decide intents."""
    from reach.services.router.router import run_router

    _run_process("router", run_router)


@click.command("coordinator", epilog=SHUTDOWN_HELP)
def start_coordinator() -> None:
    """Run approvals, jobs, plans and deadlines."""
    from reach.runtime.process import run_until_signal
    from reach.services.coordinator.coordinator import run_coordinator
    from reach.services.coordinator.metrics import export_backlog_metrics
    from reach.settings import Settings

    settings = Settings.load()
    metrics_exporter = export_backlog_metrics(settings) if settings.health_listen else None
    run_until_signal("coordinator", settings, run_coordinator(settings), companion=metrics_exporter)


@click.command("recorder", epilog=SHUTDOWN_HELP)
def start_recorder() -> None:
    """Copy the Kafka log into PostgreSQL."""
    from reach.services.recorder.recorder import run_recorder

    _run_process("recorder", run_recorder)


@click.command("migrate")
def migrate_storage() -> None:
    """Create or update the tables and topics. It is safe to repeat."""
    from reach.runtime.process import run_coroutine
    from reach.settings import Settings
    from reach.storage.migrations.migrate import ensure_topics, list_expected_topics, migrate_tables

    settings = Settings.load()
    migrate_tables(settings.get_required("postgres"))
    run_coroutine(ensure_topics(settings, list_expected_topics(settings)))
    click.echo("The tables and topics are up to date.")


@click.command("admin-key")
def show_admin_key() -> None:
    """Print the administrator's key, which derives from REACH_SECRET."""
    from reach.protocol.keys import derive_admin_key
    from reach.settings import Settings

    click.echo(derive_admin_key(Settings.load().get_required("secret")))
