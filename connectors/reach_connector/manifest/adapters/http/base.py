"""The base class of the adapters that use HTTP as their transport: HTTP, SOAP and Dubbo."""

from typing import Any

from yarl import URL

from reach.manifest.backend import BackendEntry
from reach_connector.auth import Request
from reach_connector.context import CallContext
from reach_connector.manifest.adapters.base import Adapter
from reach_connector.manifest.adapters.http.request_encoding import expand_endpoint
from reach_connector.service.classification import classify_observation
from reach_connector.service.reply import Reply
from reach_connector.transport.http_client import HttpResponse, HttpTransport
from reach_connector.transport.http_observation import observe_response

UNKNOWN_MEDIA_TYPE = "application/octet-stream"


class HttpBasedAdapter[Entry: BackendEntry](Adapter[Entry]):
    base_url = ""
    may_split_replies = False

    async def open(self) -> None:
        await super().open()
        self.base_url = str(URL(self.address))
        is_secure = self.base_url.startswith("https") or self.tool.ca_file
        tls = self.credentials.get_tls_context(self.resources, self.tool.ca_file) if is_secure else True
        self._transport = HttpTransport(self.resources, self.credentials, tls)

    def build_url(self, path: str) -> str:
        return self.base_url.rstrip("/") + path if path else self.base_url

    async def send_request(
        self, request: Request, ctx: CallContext, *, is_write: bool, can_resend: bool = True
    ) -> HttpResponse:
        connect_timeout_s, read_timeout_s = self.get_connect_timeout_s(ctx), self.get_read_timeout_s(ctx)
        return await self._transport.send_request(
            request,
            is_write=is_write,
            connect_timeout_s=connect_timeout_s,
            read_timeout_s=read_timeout_s,
            can_resend=can_resend,
        )

    def parse_response(self, response: HttpResponse, reply_format: str = "auto") -> Reply:
        """Return the classified reply in `response`, or raise the error that it proves."""
        observation = observe_response(
            response, reply_format, self.tool.reply_encoding, may_split=self.may_split_replies
        )
        is_unlabelled = response.content_type == UNKNOWN_MEDIA_TYPE and "Content-Disposition" not in response.headers
        if is_unlabelled and observation.is_opaque and response.status < 300 and self.tool.returns:
            # It may be a record, whose undeclared fields would bypass `returns` if it were returned as a file.
            observation.decode_error = "the reply declares no specific media type; set `reply` to json, xml or binary"
        return self.classify_observation(observation)

    def parse_reconcile_response(self, response: HttpResponse) -> Reply:
        """Classify `response` as a read. The write's `success` condition does not apply to a reconcile query."""
        reply_format = getattr(self.tool, "reply", "auto")
        observation = observe_response(
            response, reply_format if reply_format in ("json", "xml") else "auto", self.tool.reply_encoding
        )
        if observation.is_opaque and response.status < 300:
            observation.decode_error = f"the reply is {response.content_type}, and not a JSON or XML record"
        return classify_observation(observation, is_write=False, refusal=self.tool.refusal)

    def get_placeholder_values(self, template: str, values: dict[str, Any], ctx: CallContext) -> dict[str, Any]:
        return {**values, "idempotency_key": ctx.reach_id}

    async def query_reconcile_endpoint(self, values: dict[str, Any], ctx: CallContext) -> Reply:
        assert self.tool.reconcile and self.tool.reconcile.endpoint
        template = self.tool.reconcile.endpoint
        path, query = expand_endpoint(template, self.get_placeholder_values(template, values, ctx))
        request = self.build_base_request("GET", self.build_url(path), self.split_values(values)[1], ctx)
        request.query = query
        del request.headers[self.tool.idempotency_header]
        return self.parse_reconcile_response(await self.send_request(request, ctx, is_write=False))
