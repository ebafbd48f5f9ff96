"""The adapter for SOAP 1.1 and 1.2. zeep only loads the WSDL; envelopes are sent through HttpTransport."""

import asyncio
import os
from typing import Any

from yarl import URL
from zeep.wsdl.bindings.soap import SoapBinding

from reach.manifest.entry import EntryError
from reach.manifest.tool_types import SoapEntry
from reach_connector.context import CallContext
from reach_connector.errors import NotSent, ToolError
from reach_connector.manifest.adapters.evidence import get_soap_fault_evidence
from reach_connector.manifest.adapters.http.base import HttpBasedAdapter
from reach_connector.manifest.adapters.soap.envelope import build_envelope, decode_body, find_fault, parse_body
from reach_connector.manifest.adapters.soap.zeep_compat import load_wsdl
from reach_connector.service.classification import Evidence, Observation
from reach_connector.service.reply import Reply, UnreadableReplyError
from reach_connector.transport.http_client import HttpResponse
from reach_connector.transport.http_observation import observe_status

# These HTTP statuses take precedence over a fault's code.
TRANSPORT_STATUSES = (401, 403, 429, 502, 503, 504)


class SoapAdapter(HttpBasedAdapter[SoapEntry]):
    _client: Any = None

    def prepare(self) -> None:
        if "://" in self.tool.wsdl:
            return
        path = self.resources.resolve_path(self.tool.wsdl)
        try:
            client = self.resources.get_or_create(("wsdl", path), lambda: load_wsdl(str(path)))
        except Exception as error:
            raise EntryError(f"cannot load {self.tool.wsdl}: {error}", "wsdl") from None
        self._bind_operation(client)

    def _bind_operation(self, client: Any) -> None:
        tool = self.tool
        ports = [
            port
            for service in client.wsdl.services.values()
            for port in service.ports.values()
            if tool.service in (None, service.name) and tool.port in (None, port.name)
            if isinstance(port.binding, SoapBinding)
        ]
        if not ports:
            known_names = [f"{name}/{port}" for name, service in client.wsdl.services.items() for port in service.ports]
            raise EntryError(f"the WSDL has no such SOAP service and port; it has {', '.join(known_names)}", "port")
        self._port = next((port for port in ports if tool.operation in port.binding.all()), None)
        if self._port is None:
            known_names = sorted({name for port in ports for name in port.binding.all()})
            raise EntryError(f"the WSDL has no {tool.operation}; it has {', '.join(known_names)}", "operation")
        self._operation = self._port.binding.get(tool.operation)
        wsdl_address = URL(self._port.binding_options["address"])
        if not self.address or (URL(self.address).path_qs == "/" and not self.address.endswith("/")):
            # An address without a path moves the service to another host, and keeps the WSDL's path.
            self.address = self.address + wsdl_address.raw_path_qs if self.address else str(wsdl_address)
        self._client = client

    async def open(self) -> None:
        configured_headers: dict[str, Any] = {
            name: setting
            for name, setting in self.tool.soap_headers.items()
            if isinstance(setting, str) or not setting.optional or os.environ.get(setting.env, "").strip()
        }
        self._soap_headers = self.resources.secrets.resolve_settings(configured_headers)
        await super().open()

    async def _fetch_wsdl(self) -> None:
        tool = self.tool
        lock, clients = self.resources.get_or_create(("wsdl", tool.wsdl), lambda: (asyncio.Lock(), list[Any]()))
        async with lock:
            try:
                if not clients:
                    ca_file = tool.ca_file and str(self.resources.resolve_path(tool.ca_file))
                    clients.append(await asyncio.to_thread(load_wsdl, tool.wsdl, ca_file))
            except Exception as error:
                raise NotSent(f"Cannot load the WSDL: {error}") from error
        try:
            self._bind_operation(clients[0])
        except EntryError as binding_error:
            raise ToolError(f"The manifest does not fit the service: {binding_error}", code="bad_manifest") from None
        await super().open()

    async def call(self, values: dict[str, Any], params: dict[str, Any], ctx: CallContext) -> Reply:
        if self._client is None:
            await self._fetch_wsdl()
        body, soap_headers = self.split_values(values)
        request = self.build_base_request("POST", self.base_url, {}, ctx)
        request.body, headers = build_envelope(
            self._operation, body, self._merge_configured_headers(soap_headers), self.base_url
        )
        request.headers = headers | request.headers
        return self.classify_observation(
            self._observe_response(await self.send_request(request, ctx, is_write=self.is_write))
        )

    def _merge_configured_headers(self, headers: dict[str, Any]) -> dict[str, Any]:
        """Add the tool's `soap_headers` to the agent's `headers`, overriding them, and return `headers`."""
        declared = dict(self._operation.input.header.type.elements)
        for name, value in self._soap_headers.items():
            header, _, field = name.rpartition(".")
            if name in declared or not header:
                headers[name] = value
            else:
                headers[header] = {**(headers.get(header) or {}), field: value}
        return headers

    def _observe_response(self, response: HttpResponse) -> Observation:
        observation, output = observe_status(response), self._operation.output
        is_error = response.status >= 300
        if not (is_error or output or response.body.strip()):  # A one-way operation has no envelope in return.
            observation.reply.is_accepted_only = response.status == 202
            return observation
        try:
            body = parse_body(response, self.tool.reply_encoding)
        except UnreadableReplyError as error:
            return observation if is_error else _mark_unexpected(observation, str(error))
        if fault := find_fault(body):
            observation.reply = Reply(fault)
            if response.status not in TRANSPORT_STATUSES:
                observation.evidence = get_soap_fault_evidence(fault["code"])
                observation.summary = f"The backend answered with a {fault['code']} fault"
        elif not is_error and output and output.body:
            if len(body) == 0:
                return _mark_unexpected(observation, "the reply's SOAP body is empty")
            try:
                observation.reply = Reply(decode_body(body, output, self._client.wsdl.types))
            except UnreadableReplyError as error:
                observation.decode_error = f"the reply does not fit the WSDL: {error}"
        return observation


def _mark_unexpected(observation: Observation, reason: str) -> Observation:
    """Mark `observation` as an unexpected reply. In SOAP, only a valid envelope proves success."""
    observation.evidence, observation.decode_error = Evidence.UNEXPECTED_REPLY, reason
    observation.summary = f"The backend answered {observation.status}, but {reason}"
    return observation
