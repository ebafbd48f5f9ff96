"""An agent's connection to Reach."""

import copy
import re
import secrets
from collections.abc import AsyncGenerator, Mapping
from functools import partial
from typing import Any, Self
from urllib.parse import urlsplit

from reach.protocol import json_codec, keys, limits
from reach.protocol.errors import Forbidden, InvalidInput, TooLarge, Unauthenticated
from reach.protocol.files import FILE_ID
from reach.protocol.identity import ASSERTION_HEADER
from reach.protocol.result import Result
from reach.runtime.intents import format_current_time, restore_target_id
from reach_agent.calls import AsyncResult
from reach_agent.events import AsyncEvent, Subscriptions
from reach_agent.files import decode_base64
from reach_agent.model_endpoint import ModelEndpoint
from reach_agent.session import AsyncSession
from reach_agent.user_token import AssertionSource, UserToken


class AsyncReachClient:
    """`address` is the hub's (`http://…`) or Kafka's (`kafka://host:9092`). The key comes from REACH_KEY.

    With a `model`, reads whose parameters are missing or wrong are repaired by it.
    Other keywords stand for `REACH_*` variables, as `environment="staging"` does for REACH_ENVIRONMENT.

    A refusal or a failure is a result, never an exception. Methods raise only when Reach cannot be reached
    (Unavailable), the key is refused, or the intent cannot be sent as it is (InvalidInput).
    """

    def __init__(
        self,
        address: str | None = None,
        agent_id: str | None = None,
        *,
        key: str | None = None,
        model: ModelEndpoint | None = None,
        **settings: Any,
    ) -> None:
        # The network libraries load with the first client, which keeps `import reach_agent` fast.
        from reach.runtime.settings import ConnectionSettings
        from reach_agent.transports import HttpTransport, KafkaTransport, Transport

        self.model = model
        scheme, _, rest = (address or "http://").partition("://")
        if scheme not in ("http", "https", "kafka"):
            raise InvalidInput(f"{address!r} must begin with http://, https:// or kafka://.")
        self._is_kafka = scheme == "kafka"
        address_settings = {"kafka": rest.rstrip("/") or None} if self._is_kafka else {"url": address}
        self._settings = ConnectionSettings.load(key=key, **{**settings, **address_settings})
        if self._settings.key is None:
            raise Unauthenticated("Give the agent's key as key= or in REACH_KEY; `reach agent add` prints one.")
        self._key = self._settings.key.get_secret_value().strip()
        identity = keys.parse_identity(self._key)
        if identity.kind != "agent" or agent_id not in (None, identity.name):
            raise Unauthenticated(
                f"That is the key of the {identity.kind} {identity.name}, not of the agent {agent_id or ''}."
            )
        self.agent_id = identity.name
        transport = KafkaTransport if self._is_kafka else HttpTransport
        self._transport: Transport = transport(self._settings, self._key, AsyncResult)
        self._subscriptions = Subscriptions(self._settings, self._key)
        self._assertions: AssertionSource | None = None  # Set on the copy that a session with a user_token has.

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._subscriptions.close()
        await self._transport.close()

    def begin(
        self,
        session_id: str | None = None,
        *,
        user: str | dict[str, Any] | None = None,
        user_token: UserToken | None = None,
    ) -> AsyncSession:
        """Return a session. `user` is the agent's own label for its user, which nothing verifies.

        `user_token` is the user's access token, or a function that returns a current one. The session's calls then
        have that user as their `identity`, and it reaches no other user's calls or files.
        """
        client = self
        if user_token is not None:
            self._require_hub_url("A user_token is verified by the hub")
            client = copy.copy(self)
            exchange = partial(self._request_hub, self._settings.url, "POST", "/v1/assertions", timeout_s=15)
            client._assertions = AssertionSource(user_token, exchange)  # noqa: SLF001
        return AsyncSession(client, session_id, user)

    async def result(self, id: str, wait: float = 0) -> AsyncResult:
        """Return the result of the call `id`, made by any process, waiting up to `wait` seconds for it to be final."""
        # With the key alone, so that a job's result can be awaited after the user's token has expired.
        identity_key = await self._assertions.get_identity_key() if self._assertions else None
        result = await self._transport.fetch_result(id, wait)
        if result.status != "pending" and identity_key not in (None, result.identity_key):
            return await self._send_control_intent({"get": id})  # Two users can each have a read with this id.
        return await self._load_result(result)

    async def cancel(self, id: str) -> AsyncResult:
        """Cancel a call that has not started, a running job, or a plan. Returns its status just afterwards."""
        return await self._send_control_intent({"cancel": id})

    async def feedback(self, id: str, *, useful: bool = True, tool: str | None = None) -> AsyncResult:
        """Report whether the tool of the call `id` was the right one, and, with `tool`, which one was."""
        return await self._send_control_intent(
            {"feedback": {"id": id, "useful": useful, **({"tool": tool} if tool else {})}}
        )

    def events(self, wait: float | None = None) -> AsyncGenerator[AsyncEvent]:
        """Yield the events of this agent's triggers, oldest first, until none has arrived for `wait` seconds.

        An event is acknowledged when the loop asks for the next one. Any other is delivered again, to this process or
        to another of the agent's, so give a write `id=event.id`. While the hub is unavailable, it keeps trying.
        """
        self._require_hub_url("Events are delivered by the hub")
        return self._subscriptions.iter_events(wait)

    async def upload(
        self, content: bytes, *, filename: str | None = None, content_type: str | None = None
    ) -> dict[str, str]:
        """Store `content` on the hub for 7 days. Returns the value to pass as a tool's file parameter."""
        if len(content) > limits.PAYLOAD_BYTES:
            raise TooLarge(f"The file is over the limit of {limits.PAYLOAD_BYTES} bytes.")
        stored = json_codec.decode(await self._request_file("POST", "/v1/files", memoryview(content).tobytes()))
        attributes = {"file_id": stored["file_id"], "filename": filename, "content_type": content_type}
        return {name: value for name, value in attributes.items() if value}

    async def download(self, file: Mapping[str, Any]) -> bytes:
        """Return the bytes of `file`, a payload or an upload that has `base64` or `file_id`."""
        if "base64" in file:
            return decode_base64(file["base64"])
        if not re.fullmatch(FILE_ID, str(file.get("file_id"))):
            raise InvalidInput("The value is not a file: it has neither base64 nor a valid file_id.")
        return await self._request_file("GET", f"/v1/files/{file['file_id']}")

    async def _request_file(self, method: str, path: str, content: bytes | None = None) -> bytes:
        self._require_hub_url("Files are stored on the hub")
        headers = {ASSERTION_HEADER: await self._assertions.get_assertion()} if self._assertions else None
        return await self._request_hub(self._settings.url, method, path, content, headers=headers)

    def _require_hub_url(self, reason: str) -> None:
        if self._is_kafka and "url" not in self._settings.model_fields_set:
            raise InvalidInput(f"{reason}; set REACH_URL, or pass url= to the client.")

    async def _send_control_intent(self, fields: dict[str, Any]) -> AsyncResult:
        return await self._load_result(restore_target_id(await self._send_intent(self.build_intent(fields), 10)))

    def build_intent(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Return an intent with `fields`, a new id and the current time."""
        return {"id": secrets.token_hex(12), "agent": self.agent_id, "time": format_current_time(), **fields}

    async def send(self, intent: dict[str, Any], wait: float) -> AsyncResult:
        """Send an `intent` from `build_intent()`, and wait up to `wait` seconds for its result."""
        return await self._load_result(await self._send_intent(intent, wait))

    async def _send_intent(self, intent: dict[str, Any], wait_s: float) -> Result:
        if self._assertions:
            intent = {**intent, "assertion": await self._assertions.get_assertion()}
        return await self._transport.send_intent(intent, wait_s)

    async def _load_result(self, result: Result) -> AsyncResult:
        loaded = AsyncResult.from_result(result, self)
        if result.payload_url:
            loaded.payload = json_codec.decode(await self._download_payload(result.payload_url))
        return loaded

    async def _download_payload(self, url: str) -> bytes:
        address = url.partition("?")[0]
        hub_url, _, blob_id = address.rpartition("/v1/payloads/")
        # The URL came from a connector. Send the key only to the configured hub, or to a URL that the hub has signed.
        if not self._is_kafka or url != keys.sign_url(self._key, address):
            if self._is_kafka and "url" not in self._settings.model_fields_set:
                raise Forbidden(
                    f"Set REACH_URL to fetch this payload: nothing proves that {urlsplit(url).netloc} is the hub."
                )
            hub_url = self._settings.url
        if not blob_id.isalnum():
            raise InvalidInput("The result's payload_url is not one of the hub's.")
        return await self._request_hub(hub_url, "GET", f"/v1/payloads/{blob_id}")

    async def _request_hub(
        self,
        hub_url: str,
        method: str,
        path: str,
        content: bytes | None = None,
        *,
        headers: dict[str, str] | None = None,
        timeout_s: float = 120,
    ) -> bytes:
        from reach.runtime.hub_client import HubClient

        hub = HubClient(self._settings, self._key, hub_url)
        try:
            return await hub.request(method, path, content, headers=headers, timeout_s=timeout_s)
        finally:
            await hub.close()
