"""The command table. A command's module is imported only when it runs, which keeps `reach --help` fast."""

import atexit
import importlib
import sys

import click

from reach.protocol.errors import ReachError
from reach.runtime.garbage_collector import tune_garbage_collector

# section -> command -> (module:attribute under reach.cli, one-line help)
SECTIONS: dict[str, dict[str, tuple[str, str]]] = {
    "Try it": {
        "demo": ("demo:run_demo", "Run the shop example on a temporary platform."),
        "dev": ("dev:run_dev_stack", "Run Kafka, PostgreSQL, Redis and the platform on loopback."),
    },
    "Call": {
        "invoke": ("intents:invoke_tool", "Call a tool by its id."),
        "ask": ("intents:ask_by_text", "Call the tool that matches a text."),
        "explain": ("intents:explain_routing", "Show how a text would be routed."),
        "result": ("intents:fetch_result", "Fetch the result of an earlier call."),
        "mcp": ("mcp:serve_mcp", "Serve an MCP host on standard input and output."),
    },
    "Connect a system": {
        "connector": ("connectors:connector", "Write, check and run connectors."),
        "import": ("importing:import_api", "Generate a manifest from OpenAPI, WSDL, proto or MCP."),
        "register": ("registry:register_connector", "Register a connector as a draft."),
        "publish": ("registry:publish_release", "Publish a version to all sessions, or as a canary."),
        "rollback": ("registry:roll_back_release", "Roll back to the previous version."),
        "retire": ("registry:retire_release", "Retire a version after its open calls finish."),
        "tools": ("registry:tools", "List, show and disable tools."),
    },
    "Control access": {
        "agent": ("principals:agent", "Add, change and remove agents."),
        "approver": ("principals:approver", "Add, change and remove approvers."),
        "admin": ("principals:admin", "Manage administrators, and the roles of provider groups."),
        "service": ("principals:service", "Assign tool-id prefixes and groups to services."),
        "login": ("login:log_in", "Sign in through the identity provider."),
        "logout": ("login:log_out", "End that sign-in."),
        "whoami": ("login:show_identity", "Show whom commands act as."),
        "key": ("principals:key", "Rotate and revoke keys."),
        "grant": ("grants:grant", "List and revoke users' backend tokens."),
        "policy": ("policy:policy", "Add, apply and check rules."),
        "apply": ("configuration:apply_configuration", "Make principals, services and rules match files."),
        "export": ("configuration:export_configuration", "Print principals, services and rules as a file."),
    },
    "Operate": {
        "console": ("console:print_console_link", "Print a one-time link to the console."),
        "approvals": ("ledger:approvals", "Approve or reject pending calls."),
        "budgets": ("budgets:list_budgets", "Show how much of each budget is used."),
        "jobs": ("ledger:jobs", "List, watch and cancel jobs."),
        "plans": ("ledger:plans", "List plans, and repair those that need attention."),
        "unknown": ("ledger:list_unknown_writes", "List the writes whose outcome is unknown."),
        "settle": ("ledger:settle_write", "Record the outcome of an unknown write."),
        "undo": ("undo:undo_session", "Preview and reverse the writes of a session."),
        "schedules": ("automations:schedules", "List schedules and their runs; pause and resume them."),
        "triggers": ("automations:triggers", "List triggers and their events; release those that are held."),
        "calls": ("history:list_calls", "List recorded calls."),
        "trace": ("history:show_trace", "Show the trace of a call or a session."),
        "audit": ("history:list_audit_records", "List or export the audit log."),
        "dead-letters": ("history:list_dead_letters", "List the records that could not be processed."),
        "replay": ("replay:replay", "Decide past calls again, export, rebuild or redrive them."),
    },
    "Improve routing": {
        "eval": ("evaluate:evaluate_routing", "Score routing on a dataset of tools and queries."),
        "feedback": ("learning:feedback", "List, correct and compare what routing has learned."),
        "train": ("learning:train_model", "Fine-tune the routing model on feedback, or roll it back."),
    },
    "Deploy": {
        "doctor": ("doctor:run_doctor", "Diagnose configuration problems."),
        "migrate": ("processes:migrate_storage", "Create or update the tables and topics."),
        "recover": ("recover:run_recovery", "Roll a restored database forward from Kafka."),
        "admin-key": ("processes:show_admin_key", "Print the administrator's key for REACH_SECRET."),
        "hub": ("processes:start_hub", "Run the hub."),
        "router": ("processes:start_router", "Run a router."),
        "coordinator": ("processes:start_coordinator", "Run a coordinator."),
        "recorder": ("processes:start_recorder", "Run a recorder."),
    },
}
COMMANDS = {name: entry for section in SECTIONS.values() for name, entry in section.items()}


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module, attribute = COMMANDS[cmd_name][0].split(":")
        command: click.Command = getattr(importlib.import_module(f"reach.cli.{module}"), attribute)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name, summary) for name, (_, summary) in commands.items()])


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="reach-bus")
def reach() -> None:
    """Reach: how AI agents reach business systems."""


def main() -> None:
    # By default, a quarter of a short command's time goes to collections during its imports and at its exit.
    tune_garbage_collector()
    atexit.register(tune_garbage_collector)
    try:
        reach(prog_name="reach")
    except ReachError as error:
        sys.exit(f"Error: {error.message}")
    except ModuleNotFoundError as error:
        sys.exit(
            f"Error: this needs the module {error.name!r}, which is not installed. "
            "The platform's own commands need the server extra: pip install 'reach-bus[server]'"
        )
