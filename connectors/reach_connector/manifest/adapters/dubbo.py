"""The adapter for Apache Dubbo 3. It uses Triple's JSON form, so it needs none of the provider's Java classes."""

from decimal import Decimal
from typing import Any

import msgspec

from reach.manifest.tool_types import DubboEntry
from reach_connector.context import CallContext
from reach_connector.manifest.adapters.base import convert_fractions
from reach_connector.manifest.adapters.evidence import get_dubbo_evidence
from reach_connector.manifest.adapters.http.base import HttpBasedAdapter
from reach_connector.service.reply import Reply
from reach_connector.transport.http_observation import observe_response


class DubboAdapter(HttpBasedAdapter[DubboEntry]):
    def prepare(self) -> None:
        if self.address.startswith("tri:"):
            self.address = "http:" + self.address.removeprefix("tri:")

    async def call(self, values: dict[str, Any], params: dict[str, Any], ctx: CallContext) -> Reply:
        tool = self.tool
        body, attachments = self.split_values(values)
        request = self.build_base_request("POST", self.build_url(f"/{tool.interface}/{tool.method}"), attachments, ctx)
        headers = {
            "Content-Type": "application/json",
            "Accept": "application/json",
            "tri-service-version": tool.dubbo_version,
            "tri-service-group": tool.dubbo_group,
        }
        # Dubbo keeps a header's spelling as the attachment's name, and on HTTP/2 providers see lower case.
        request.headers = {name.lower(): value for name, value in (request.headers | headers).items() if value}
        if tool.arguments is None:
            arguments: list[Any] = [body] if body or tool.parameter_names else []
        else:
            arguments = [values.get(name) for name in tool.arguments]
        request.body = msgspec.json.encode(convert_fractions(arguments, _expand_exponent))
        response = await self.send_request(request, ctx, is_write=self.is_write, can_resend=not self.is_write)
        observation = observe_response(response, "json", tool.reply_encoding)
        if response.status >= 300:
            observation.evidence = get_dubbo_evidence(response.status)
        return self.classify_observation(observation)


def _expand_exponent(number: Decimal) -> msgspec.Raw:
    """Format `number` without an exponent. Dubbo parses exponent notation as a double, even into a BigDecimal."""
    text = format(number, "f")
    return msgspec.Raw(text if "." in text else f"{text}.0")
