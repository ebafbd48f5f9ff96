"""The backend stub of `reach connector test`. It records each request and returns the case's response."""

from typing import Any
from urllib.parse import unquote

from reach.protocol.expressions import format_text
from reach_connector.context import CallContext
from reach_connector.errors import ToolError
from reach_connector.manifest.adapters import Adapter
from reach_connector.manifest.adapters.http.adapter import HttpAdapter
from reach_connector.manifest.backend import ManifestBackend
from reach_connector.service.classification import Evidence, Observation
from reach_connector.service.reply import Reply
from reach_connector.transport.decoding import parse_json
from reach_connector.transport.http_client import HttpResponse


class NoStubResponseError(ToolError):
    """The request was built, but the case defines no response."""


class StubBackend:
    def __init__(self, backend: ManifestBackend) -> None:
        self.set_response(None)
        backend.prepare()
        for runner in backend.runners.values():
            runner.adapter = StubAdapter(runner.adapter, self)

    def set_response(self, response: tuple[int, Any] | None) -> None:
        self.response = response
        self.sent_request: dict[str, Any] = {}


class StubAdapter(Adapter[Any]):
    """Wraps a real adapter without sending anything.

    For HTTP it builds the request and parses the stub response. For other protocols it records the unencoded values.
    """

    def __init__(self, adapter: Adapter[Any], stub_backend: StubBackend) -> None:
        super().__init__(adapter.tool, adapter.address, adapter.credentials, adapter.resources)
        adapter.fixed_headers = {
            name: setting if isinstance(setting, str) else "***" for name, setting in self.tool.headers.items()
        }
        self._adapter = adapter
        self._stub_backend = stub_backend

    async def call(self, values: dict[str, Any], params: dict[str, Any], ctx: CallContext) -> Reply:
        adapter, stub_backend = self._adapter, self._stub_backend
        if isinstance(adapter, HttpAdapter):
            request = adapter.build_request(values, params, ctx)
            query: dict[str, list[str]] = {}
            for name, value in request.query:
                query.setdefault(name, []).append(value)
            is_json = adapter.tool.body == "json" and "multipart/" not in request.headers.get("Content-Type", "")
            sent: dict[str, Any] = {
                "method": request.method,
                "path": unquote(request.url),
                "query": {
                    name: query_values[0] if len(query_values) == 1 else query_values
                    for name, query_values in query.items()
                },
                "body": request.body
                and (parse_json(request.body) if is_json else request.body.decode(errors="replace")),
            }
            headers: dict[str, Any] = request.headers
        else:
            body, headers = adapter.split_values(values)
            sent = {"body": body}
        stub_backend.sent_request = sent | {"headers": {name.lower(): value for name, value in headers.items()}}
        if stub_backend.response is None:
            raise NoStubResponseError("would send " + " ".join(format_text(part) for part in sent.values() if part))
        status, data = stub_backend.response
        if not isinstance(adapter, HttpAdapter):
            return adapter.classify_observation(Observation(Evidence.SUCCESS, Reply(data), status=status))
        content_type = (
            "application/json" if not isinstance(data, str) else "text/xml" if data[:1] == "<" else "text/plain"
        )
        content = b"" if data is None else format_text(data).encode()
        return adapter.parse_response(HttpResponse(status, {}, content, content_type, None), adapter.reply_format)
