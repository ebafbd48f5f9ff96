"""`reach login`, `logout` and `whoami`."""

import hashlib
import os
import secrets
import time
from contextlib import suppress

import click

from reach.cli.output import json_option, print_json
from reach.operations.hub_requests import request_hub
from reach.protocol.errors import Unauthenticated


@click.command("login")
@click.option("--no-browser", is_flag=True, help="Only print the address to open.")
def log_in(no_browser: bool) -> None:
    """Sign in to the hub at REACH_URL through the identity provider. The browser may be on another machine."""
    from reach.operations.login_store import save_login
    from reach.runtime.settings import CliSettings

    hub_url, verifier = CliSettings.load().url, secrets.token_urlsafe(32)
    challenge = hashlib.sha256(verifier.encode()).hexdigest()
    url = request_hub("GET", "/v1/login", query={"challenge": challenge}, key="")["url"]
    click.echo(f"Open this address in a browser, and sign in:\n  {url}")
    if not (no_browser or os.environ.get("SSH_CONNECTION")) and url.startswith(("http://", "https://")):
        click.launch(url)
    code = click.prompt("Paste the code that it shows")
    login = request_hub("POST", "/v1/login", {"code": code, "verifier": verifier}, key="")
    save_login(hub_url, login["credential"], login["expires_at"])
    roles = [f"{grant['role']} for {', '.join(grant['services'] or ['all services'])}" for grant in login["grants"]]
    roles += [f"approver for {role}" for role in login["approver_roles"]]
    minutes = round((login["expires_at"] - time.time()) / 60)
    click.echo(f"Signed in to {hub_url} as {login['name']} ({'; '.join(roles)}), for {minutes} minutes.")
    if os.environ.get("REACH_ADMIN_KEY"):
        click.echo("Commands use REACH_ADMIN_KEY while it is set; unset it to use this sign-in.", err=True)


@click.command("logout")
def log_out() -> None:
    """End the sign-in to the hub at REACH_URL, and delete its stored credential."""
    from reach.operations.login_store import get_login_path, load_login
    from reach.runtime.settings import CliSettings

    hub_url = CliSettings.load().url
    try:
        with suppress(Unauthenticated):  # It has already ended.
            if credential := load_login(hub_url):
                request_hub("DELETE", "/v1/login", key=credential)
    finally:
        get_login_path(hub_url).unlink(missing_ok=True)
    click.echo(f"Signed out of {hub_url}.")


@click.command("whoami")
@json_option
def show_identity(as_json: bool) -> None:
    """Show whom administrative commands act as, and with which roles."""
    print_json(request_hub("GET", "/v1/whoami"))
