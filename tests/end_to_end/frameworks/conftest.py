"""Real web frameworks, imported from the descriptions that they serve, and run as connectors with no edits."""

import json
import socket
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from reach.dev.process import Process
from support.platform import create_unique_name, find_free_port

DJANGO_TOOLS = {
    "create": "products_create",
    "list": "products_list",
    "patch": "products_partial_update",
    "delete": "products_destroy",
    "upload": "products_partial_update",
    "download": "products_download_retrieve",
}
FASTAPI_TOOLS = {
    "create": "create_product_products_post",
    "list": "list_products_products_get",
    "patch": "patch_product_products__id__patch",
    "delete": "delete_product_products__id__delete",
    "upload": "upload_manual_products__id__manual_put",
    "download": "download_manual_products__id__manual_get",
}


@dataclass
class ImportedShop:
    service: str
    base_url: str
    manifest: Path
    tools: dict
    connector_key: str
    agent_key: str
    client: object

    def invoke_action(self, action, params=None, **options):
        return self.client.begin().invoke(self.tools[action], params, **options)

    def create_product(self):
        result = self.invoke_action("create", {"name": create_unique_name("product")})
        assert result.ok, result.error
        return result.payload


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_shop(platform, directory, script, description_path, operations):
    port, service, manifest = find_free_port(), create_unique_name("shop"), directory / "connector.yaml"
    command = [sys.executable, str(Path(__file__).with_name(script)), str(port), str(directory)]
    with ExitStack() as stack:
        environment = platform.build_environment()
        stack.enter_context(Process(script, command, directory, env=environment, ready=lambda: is_listening(port)))
        platform.run_cli("import", f"http://127.0.0.1:{port}{description_path}", "-o", manifest, "--service", service)
        registered = json.loads(platform.run_cli("register", manifest, "--publish", "--json").stdout)
        stack.enter_context(platform.create_process("connector", "run", manifest, key=registered["key"]))
        agent_key = platform.create_agent(f"resource:{service};approval:none")[1]
        tools = {action: f"{service}.{operation}" for action, operation in operations.items()}
        client = stack.enter_context(platform.create_client(agent_key))
        shop = ImportedShop(service, f"http://127.0.0.1:{port}", manifest, tools, registered["key"], agent_key, client)
        for _ in range(5):
            shop.create_product()
        yield shop


@pytest.fixture(scope="package")
def django_shop(platform, tmp_path_factory):
    with run_shop(platform, tmp_path_factory.mktemp("django"), "django_app.py", "/schema/", DJANGO_TOOLS) as shop:
        yield shop


@pytest.fixture(scope="package")
def fastapi_shop(platform, tmp_path_factory):
    with run_shop(
        platform, tmp_path_factory.mktemp("fastapi"), "fastapi_app.py", "/openapi.json", FASTAPI_TOOLS
    ) as shop:
        yield shop


@pytest.fixture(params=["django_shop", "fastapi_shop"])
def shop(request):
    return request.getfixturevalue(request.param)
