import os

import click
from aiohttp import web

from reach_shop.erp.api import create_app


@click.command()
@click.option("--port", type=click.IntRange(1, 65535), default=8100, show_default=True)
def serve_erp(port: int) -> None:
    """Serve the shop's ERP on loopback. Callers send the bearer token that is in SHOP_TOKEN."""
    if not (token := os.environ.get("SHOP_TOKEN")):
        raise click.ClickException("Set SHOP_TOKEN to the bearer token that callers must send.")
    try:
        app = create_app(token, os.environ.get("REACH_OIDC__ISSUER"))
        web.run_app(app, host="127.0.0.1", port=port, access_log=None)
    except OSError as error:
        raise click.ClickException(f"Cannot listen on port {port}: {error.strerror}") from error


if __name__ == "__main__":
    serve_erp()
