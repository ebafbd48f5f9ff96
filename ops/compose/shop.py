"""Entry points of the shop example's containers. Each takes the directory under which its secrets are mounted."""

import json
import os
from pathlib import Path

import click
from aiohttp import web

import reach_shop
from reach.dev.files import write_private_file
from reach.runtime.settings import split_address

secrets_argument = click.argument("secrets", type=click.Path(exists=True, path_type=Path))


@click.group()
def shop() -> None:
    pass


@shop.command()
@secrets_argument
@click.argument("address")
def erp(secrets: Path, address: str) -> None:
    """Serve the ERP to other containers."""
    from reach_shop.erp.api import create_app

    host, port = split_address(address)
    web.run_app(create_app((secrets / "erp/token").read_text()), host=host, port=port, access_log=None)


@shop.command()
@secrets_argument
@click.argument("erp_url")
def install(secrets: Path, erp_url: str) -> None:
    """Register the shop, and write each connector's key to its settings file."""
    from reach.settings import Settings
    from reach_shop.install import install_shop

    settings = Settings.load()
    env = {f"REACH_{name.upper()}": settings.get_required(name) for name in ("secret", "admin_key")}
    installation = install_shop({**env, "REACH_URL": settings.url, "SHOP_URL": erp_url})
    for service, (_, variables) in installation.connectors.items():
        write_private_file(secrets / service / "settings.yaml", json.dumps({"key": variables["REACH_KEY"]}))


@shop.command()
@secrets_argument
@click.argument("file")
def connector(secrets: Path, file: str) -> None:
    """Replace this process with the connector for one of the example's files."""
    os.environ["SHOP_TOKEN"] = (secrets / "erp/token").read_text()
    os.execvp("reach", ["reach", "connector", "run", str(Path(reach_shop.__file__).with_name(file))])


if __name__ == "__main__":
    shop()
