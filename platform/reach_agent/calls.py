"""The options of a call, and the result and job objects that it returns."""

from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, Protocol, Self, TypedDict, Unpack

from pydantic import BaseModel

from reach.protocol.result import Result
from reach_agent.model_endpoint import ModelEndpoint
from reach_agent.repair import RepairFunction

DEFAULT_WAIT_S = 30.0
Params = dict[str, Any] | BaseModel | None


class CallOptions(TypedDict, total=False):
    id: str  # A business key: the same id never writes twice.
    op: int | str  # Makes the id SESSION:N, for an agent that replays its steps after a crash.
    wait: float  # Seconds until the result is returned, final or not. Also the default ttl_s.
    ttl_s: float
    text: str
    purpose: str
    user: str | dict[str, Any]
    version: str
    confirms: str
    attempt: int
    joinable: bool
    not_before: datetime
    max_bytes: int
    cursor: str
    repair: RepairFunction  # Returns corrected parameters, or None. For a read, the client's model by default.


class Invoker(Protocol):
    """The part of AsyncSession that results and toolboxes use."""

    async def invoke(self, tool: str, params: Params = None, **options: Unpack[CallOptions]) -> AsyncResult: ...


class Client(Protocol):
    """The part of AsyncReachClient that sessions, results and jobs use."""

    model: ModelEndpoint | None

    def begin(self, session_id: str | None = None) -> Invoker: ...

    def build_intent(self, fields: dict[str, Any]) -> dict[str, Any]: ...

    async def send(self, intent: dict[str, Any], wait: float) -> AsyncResult: ...

    async def result(self, id: str, wait: float = 0) -> AsyncResult: ...

    async def cancel(self, id: str) -> AsyncResult: ...

    async def feedback(self, id: str, *, useful: bool = True, tool: str | None = None) -> AsyncResult: ...

    async def upload(
        self, content: bytes, *, filename: str | None = None, content_type: str | None = None
    ) -> dict[str, str]: ...

    async def download(self, file: Mapping[str, Any]) -> bytes: ...


class AsyncResult(Result):
    # Slots, since pydantic's private attributes would triple the cost of construction.
    __slots__ = ("_client", "_origin")

    @classmethod
    def from_result(cls, result: Result, client: Client) -> Self:
        converted = result if type(result) is cls else cls.model_validate(result.__dict__)
        converted.bind(client, None)
        return converted

    def bind(self, client: Client, origin: tuple[Invoker, dict[str, Any]] | None) -> None:
        object.__setattr__(self, "_client", client)
        object.__setattr__(self, "_origin", origin)

    if TYPE_CHECKING:
        _client: Client
        _origin: tuple[Invoker, dict[str, Any]] | None

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    async def confirm(self, tool: str, params: Params = None, **options: Unpack[CallOptions]) -> AsyncResult:
        """Answer a `confirm` by calling the chosen tool. Without `params`, a read gets those found in the text."""
        session, intent = self._origin or (self._client.begin(self.session), {})
        if params is None:
            extracted_params = next((card.params for card in self.candidates or () if card.tool == tool), None)
            params = intent.get("params") if extracted_params is None else extracted_params
        inherited: Any = {name: intent[name] for name in ("text", "user", "purpose", "version") if name in intent}
        return await session.invoke(tool, params, **{**inherited, "confirms": self.id, **options})

    async def feedback(self, *, useful: bool = True, tool: str | None = None) -> AsyncResult:
        """Report whether this call's tool was the right one for its text, and, with `tool`, which one was."""
        return await self._client.feedback(self.id, useful=useful, tool=tool)


class AsyncJob:
    """A submitted call. `status` is the last one received; `client.result(job.id)` works from any process."""

    def __init__(self, client: Client, first_result: AsyncResult) -> None:
        self.id = first_result.id
        self.last = first_result
        self._client = client

    @property
    def status(self) -> str:
        return self.last.status

    async def result(self, wait: float = DEFAULT_WAIT_S) -> AsyncResult:
        """Return the final result, or the current one after `wait` seconds."""
        self.last = await self._client.result(self.id, wait)
        return self.last

    async def cancel(self) -> AsyncResult:
        self.last = await self._client.cancel(self.id)
        return self.last
