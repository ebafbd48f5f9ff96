import pytest
from aiohttp import web

from support.backends.servers import serve_dubbo, serve_handler
from support.connector_manifests import TOKEN


@pytest.fixture(autouse=True)
def secret_variable(monkeypatch):
    monkeypatch.setenv("ERP_TOKEN", TOKEN)


@pytest.fixture(scope="package")
def dubbo_provider(tmp_path_factory):
    with serve_dubbo(tmp_path_factory.mktemp("dubbo")) as backend:
        yield backend


class StubHttpServer:
    """An HTTP server that records its requests, and returns `respond(request)` as a response or as JSON."""

    def __init__(self):
        self.requests, self.bodies, self.respond = [], [], lambda request: {}

    async def handle_request(self, request):
        self.requests.append(request)
        self.bodies.append(await request.read())
        response = self.respond(request)
        response = await response if hasattr(response, "__await__") else response
        return response if isinstance(response, web.StreamResponse) else web.json_response(response)


@pytest.fixture
async def http_server():
    http_server = StubHttpServer()
    async with serve_handler(http_server.handle_request) as http_server.address:
        yield http_server
