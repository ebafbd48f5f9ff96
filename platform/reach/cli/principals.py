"""`reach agent`, `approver`, `admin`, `service` and `key`."""

from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import click

from reach.cli.output import json_option, print_json, print_rows
from reach.operations.hub_requests import request_hub
from reach.protocol.errors import Conflict, Unauthenticated

kind_option = click.option(
    "--kind",
    type=click.Choice(["agent", "approver", "connector", "admin"]),
    help="Required if principals of several kinds share NAME.",
)


def _split_commas(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> list[str] | None:
    return [part.strip() for value in values for part in value.split(",") if part.strip()] if values else None


def _build_list_option(flag: str, attribute: str, summary: str) -> Callable[..., Any]:
    help_text = f"{summary} Repeat the option, or separate values with commas."
    return click.option(flag, attribute, multiple=True, callback=_split_commas, help=help_text)


# By the attribute of a principal or a group that each sets.
OPTIONS = {
    "roles": _build_list_option("--role", "roles", "A role."),
    "oauth_clients": _build_list_option("--oauth-client", "oauth_clients", "A client whose users act as this agent."),
    "admin_role": click.option("--role", "admin_role", type=click.Choice(["viewer", "operator", "admin"])),
    "services": _build_list_option("--service", "services", "Limit the role to this service."),
    "approver_roles": _build_list_option("--approver-role", "roles", "A role with which to decide approvals."),
    "email": click.option("--email", help="The person's address. They cannot approve calls made for it."),
    "subject": click.option("--subject", help="The person's subject at the identity provider, likewise."),
    "prefixes": _build_list_option("--prefix", "prefixes", "A tool-id prefix that it may use."),
    "groups": _build_list_option("--group", "groups", "A group in which it may register tools."),
}


def _add_options(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def add_options(command: Callable[..., Any]) -> Callable[..., Any]:
        for name in reversed(names):
            command = OPTIONS[name](command)
        return command

    return add_options


def _select_given(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes whose option was given. An empty --email or --subject clears it."""
    return {name: None if value == "" else value for name, value in attributes.items() if value is not None}


def _build_principal_group(
    name: str, kind: str, summary: str, *option_names: str, defaults: dict[str, Any] | None = None
) -> click.Group:
    group = click.Group(name, help=summary)

    def add_principal(name: str, as_json: bool, **attributes: Any) -> None:
        body = {"kind": kind, "name": name, **(defaults or {}), **_select_given(attributes)}
        print_json(request_hub("POST", "/v1/principals", body))

    def set_attributes(name: str, as_json: bool, all_services: bool = False, **attributes: Any) -> None:
        given = _select_given(attributes)
        if all_services and "services" in given:
            raise click.UsageError("Give --service or --all-services, not both.")
        given |= {"services": None} if all_services else {}
        if not given and "roles" not in option_names:
            raise click.UsageError("Give an option to change.")
        print_json(request_hub("PATCH", f"/v1/principals/{quote(name)}", {"kind": kind, **(given or {"roles": []})}))

    def remove_principal(name: str, as_json: bool) -> None:
        print_json(request_hub("DELETE", f"/v1/principals/{quote(name)}", query={"kind": kind}))

    default_help = "".join(f" The default role is {role}." for role in (defaults or {}).values())
    for command_name, function, help_text in (
        ("add", add_principal, f"Add NAME. Its key is printed only once.{default_help}"),
        ("set", set_attributes, "Replace the attributes of NAME that are given. An empty value clears one."),
        ("remove", remove_principal, "Remove NAME and its keys, with immediate effect."),
    ):
        options = _add_options(*(option_names if command_name != "remove" else ()))
        group.command(command_name, help=help_text)(click.argument("name")(options(json_option(function))))
    if kind == "admin":
        click.option("--all-services", is_flag=True, help="Apply the role to every service.")(group.commands["set"])
    elif kind != "approver":
        restore_help = "Reuse the name of a removed one, with access to its calls."
        click.option("--restore", is_flag=True, help=restore_help)(group.commands["add"])

    @group.command("list", help=f"List every {name}, with the ids of its valid keys.")
    @json_option
    def list_principals(as_json: bool) -> None:
        columns = [option_name.removeprefix("approver_") for option_name in option_names if option_name != "subject"]
        rows = request_hub("GET", "/v1/principals", query={"kind": kind})
        print_rows(rows if as_json else _name_all_services(rows), ["name", *columns, "keys"], as_json=as_json)

    return group


def _name_all_services(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [row | {"services": "all"} if row["admin_role"] and not row["services"] else row for row in rows]


agent = _build_principal_group("agent", "agent", "Manage agents, which send intents.", "roles", "oauth_clients")
approver = _build_principal_group(
    "approver", "approver", "Manage approvers, the people who approve calls.", "roles", "email", "subject"
)
service = _build_principal_group(
    "service", "connector", "Manage services, and what their connectors may register.", "prefixes", "groups"
)
admin = _build_principal_group(
    "admin",
    "admin",
    "Manage administrators, and the roles of the identity provider's groups.",
    *("admin_role", "services", "approver_roles", "email", "subject"),
    defaults={"admin_role": "viewer"},
)


@admin.group("group")
def provider_group() -> None:
    """Give roles to the members of the identity provider's groups."""


@provider_group.command("set")
@click.argument("group")
@_add_options("admin_role", "services", "approver_roles")
@json_option
def set_group(group: str, as_json: bool, **attributes: Any) -> None:
    """Replace all roles of GROUP. Without --service, --role applies to every service."""
    print_json(request_hub("PUT", "/v1/groups", {"group": group, **_select_given(attributes)}))


@provider_group.command("list")
@json_option
def list_groups(as_json: bool) -> None:
    """List the groups that have roles."""
    rows = request_hub("GET", "/v1/groups")
    print_rows(
        rows if as_json else _name_all_services(rows), ["group", "admin_role", "services", "roles"], as_json=as_json
    )


@provider_group.command("remove")
@click.argument("group")
@json_option
def remove_group(group: str, as_json: bool) -> None:
    """Remove the roles of GROUP, with immediate effect."""
    print_json(request_hub("DELETE", "/v1/groups", query={"group": group}))


@click.group()
def key() -> None:
    """Rotate or revoke the key of an agent, approver, connector or administrator."""


@key.command("rotate")
@click.argument("name")
@kind_option
@click.option("--grace", default=3600.0, show_default=True, help="Seconds for which the old keys still work.")
@json_option
def rotate_key(name: str, kind: str | None, grace: float, as_json: bool) -> None:
    """Issue and print a new key for NAME."""
    print_json(request_hub("POST", f"/v1/principals/{quote(name)}/rotate", {"kind": kind, "grace_s": grace}))


@key.command("revoke")
@click.argument("name")
@kind_option
@click.option("--key-id", help="Revoke only this key, by the id that `reach agent list` shows.")
@json_option
def revoke_key(name: str, kind: str | None, key_id: str | None, as_json: bool) -> None:
    """Revoke the keys of NAME, with immediate effect."""
    print_json(request_hub("POST", f"/v1/principals/{quote(name)}/revoke", {"kind": kind, "key_id": key_id}))


@key.command("check-secret")
@json_option
def check_secret(as_json: bool) -> None:
    """Sign the catalog with the current secret, and fail if a principal has no key from it.

    Run this before you remove an old secret.
    """
    outdated = request_hub("POST", "/v1/secret/check")
    if outdated or as_json:
        print_rows(outdated, ["kind", "name"], as_json=as_json)
    if outdated:
        raise Conflict("These have no key from the current secret; give each one with `reach key rotate`.")
    if not as_json:
        click.echo("Everyone has a key from the current secret, and the catalog is signed with it.")


@key.command("kafka-login")
@json_option
def print_kafka_login(as_json: bool) -> None:
    """Print the Kafka user and password of REACH_KEY, for your own Kafka client. Needs no hub."""
    from reach.protocol import kafka_users
    from reach.runtime.settings import ConnectionSettings

    settings = ConnectionSettings.load()
    if settings.key is None:
        raise Unauthenticated("Set REACH_KEY to an agent's or a connector's key.")
    own_key = settings.key.get_secret_value().strip()
    user, password = kafka_users.derive_user_name(settings.topics, own_key), kafka_users.derive_password(own_key)
    print_json({"user": user, "password": password, "mechanism": kafka_users.MECHANISM})


@key.command("kafka-users")
@click.argument("name", required=False)
@kind_option
@click.option("--platform", is_flag=True, help="Use the platform's users, from REACH_SECRET. Needs no hub.")
@click.option("--remove", is_flag=True, help="With --platform: remove the users of REACH_OTHER_SECRETS.")
@json_option
def list_kafka_users(name: str | None, kind: str | None, platform: bool, remove: bool, as_json: bool) -> None:
    """Print the commands that create the Kafka user, ACLs and quota of each valid key, or of NAME's keys."""
    if (platform and (name or kind)) or (remove and not platform):
        raise click.UsageError("--platform takes no NAME or --kind, and --remove needs --platform.")
    if platform:
        from reach.settings import Settings

        platform_users = Settings.load().build_platform_kafka_users()
        users = (
            [user.describe_removal() for user in platform_users[1:]]
            if remove
            else [user.describe_creation() for user in platform_users]
        )
    else:
        users = request_hub("GET", "/v1/kafka-users", query={"name": name, "kind": kind})
    if as_json:
        print_json(users)
        return
    for user in users:
        click.echo("\n".join([f"# {user['user']}", *user["commands"]]))
