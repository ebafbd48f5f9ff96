"""`reach mcp`."""

from importlib.metadata import version
from importlib.util import find_spec

import click

from reach.protocol.errors import InvalidInput

MIN_MCP_VERSION = "2.4"


def _require_mcp() -> None:
    from semantic_version import Version

    if find_spec("mcp") is None:
        raise InvalidInput("reach mcp needs the mcp extra: pip install 'reach-bus[mcp]'")
    if Version.coerce(installed := version("mcp")) < Version.coerce(MIN_MCP_VERSION):
        raise InvalidInput(
            f"reach mcp needs mcp {MIN_MCP_VERSION} or later, and {installed} is installed: "
            f"pip install 'mcp>={MIN_MCP_VERSION}', or give reach mcp an environment of its own."
        )


@click.command("mcp")
@click.option("--direct", is_flag=True, help="List the agent's permitted tools instead of the meta-tools.")
@click.option("--user", help="The user for whom every call is made: a name, or a JSON object.")
@click.option("--session", help="The session of every call.")
def serve_mcp(direct: bool, user: str | None, session: str | None) -> None:
    """Serve the hub's MCP tools on standard input and output, as the agent whose key is in REACH_KEY."""
    import asyncio

    _require_mcp()
    for option, value in (("--user", user), ("--session", session)):
        if value is not None and not (value.strip() and value.isprintable()):
            raise InvalidInput(f"{option} must be one line of text, and not empty.")
    from reach.operations.mcp_bridge.bridge import run_bridge

    asyncio.run(run_bridge(user, session, direct=direct))
