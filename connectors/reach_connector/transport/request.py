"""An outgoing request, and the interface by which a transport has it signed."""

from dataclasses import dataclass, field
from typing import Protocol

from reach_connector.context import UserToken


@dataclass(slots=True)
class Request:
    """A request about to be sent. On gRPC and Kafka, `headers` become metadata and record headers."""

    method: str
    url: str
    """Encoded as it is sent, without its query."""
    query: list[tuple[str, str]] = field(default_factory=list)
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes | None = None
    user_token: UserToken | None = field(default=None, repr=False)

    def set_header(self, name: str, value: str) -> None:
        """Set the header `name`, replacing any header whose name differs only in case."""
        for existing_name in [header_name for header_name in self.headers if header_name.lower() == name.lower()]:
            del self.headers[existing_name]
        self.headers[name] = value

    def set_query(self, name: str, value: str) -> None:
        self.query = [*(pair for pair in self.query if pair[0] != name), (name, value)]

    def copy(self) -> Request:
        return Request(self.method, self.url, list(self.query), dict(self.headers), self.body, self.user_token)


class RequestSigner(Protocol):
    async def sign_request(self, request: Request) -> Request:
        """Return a signed copy of `request`."""

    async def renew(self, refused: Request) -> bool:
        """Return True if `refused`, whose credentials the backend rejected, should be signed and sent again."""
