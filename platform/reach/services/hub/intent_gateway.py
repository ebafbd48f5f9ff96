"""Sending intents for HTTP, MCP and console callers. The hub uses Kafka for this like any other client."""

import secrets
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from reach.domain.access.authority import qualify_call_id, require_intent_access
from reach.domain.catalog.items import AdminRole
from reach.domain.catalog.principal_keys import PrincipalKeys
from reach.domain.catalog.state import Catalog
from reach.kafka.intent_client import IntentClient
from reach.kafka.publisher import Publisher
from reach.kafka.shard_reader import ShardReader
from reach.protocol.errors import Forbidden, InvalidInput, Malformed, NotFound
from reach.protocol.intent import validate_call_id
from reach.protocol.keys import ROOT, Keyring
from reach.protocol.messages import SENT_BY, derive_sender_key
from reach.protocol.result import Result
from reach.protocol.structs import Struct
from reach.protocol.topics import HUB_SHARD_OWNER
from reach.runtime.intents import format_current_time
from reach.services.hub.user_auth import Caller, UserCaller
from reach.settings import Settings

IDLE_TIMEOUT_S = 120.0
# Past this, a client is closed: an agent that switched to Kafka must not make the hub consume all its results.
MAX_UNMATCHED_RESULTS = 2000


class _ResultOwner(Struct):
    agent: str


class IntentGateway:
    def __init__(
        self,
        settings: Settings,
        keyring: Keyring,
        principal_keys: PrincipalKeys,
        publisher: Publisher,
        catalog: Catalog,
    ) -> None:
        self._settings = settings
        self._catalog = catalog
        self._keyring = keyring
        self._principal_keys = principal_keys
        self._publisher = publisher
        self._clients: dict[str, IntentClient] = {}
        self._used_at: dict[str, float] = {}
        # One shard for all agents, so that their results share batches and many agents need no more topics than one.
        self._shards = ShardReader(settings, HUB_SHARD_OWNER, self._handle_shard_record)

    async def send_intent(
        self,
        identity: Caller,
        fields: dict[str, Any],
        wait_s: float,
        *,
        as_agent: str | None = None,
        required_role: AdminRole = "admin",
        is_redrive: bool = False,
        trace_context: Mapping[str, str] | None = None,
        on_result: Callable[[Result], None] | None = None,
    ) -> Result:
        """Send `fields` as an intent, and return its final result or its state after `wait_s` seconds.

        Sets `agent`, and a missing `time` or `id`. Raises Forbidden if `identity` may not act as the agent: only an
        administrator with `required_role` for the intent's services may name another one in `as_agent`.
        `fields` may state an identity only to be explained, or if `is_redrive` says that they come from the history.
        """
        if fields.get("identity") is not None and not (
            identity.kind == "admin" and (is_redrive or fields.get("explain") is True)
        ):
            raise Forbidden("Only an administrator can state an identity, with explain. A call takes the user's token.")
        if identity.kind == "admin":
            require_intent_access(identity, required_role, fields, self._catalog)
            if not (is_redrive or identity.is_platform_admin or fields.get("id") is None):
                fields = fields | {"id": qualify_call_id(identity, validate_call_id(fields["id"]))}
        client, key, headers = self._resolve_credentials(identity, as_agent or fields.get("agent"))
        intent = {**fields, "agent": client.agent, "time": fields.get("time") or format_current_time()}
        if isinstance(identity, UserCaller):
            # Rules and mappings trust `user` as they trust the agent, and the holder of a token is not the agent.
            if fields.get("user") is not None and not identity.has_key:
                raise Forbidden("Setting user requires the agent's key. The token's own user is in identity.")
            intent["assertion"] = identity.assertion
        if intent.get("id") is None:
            intent["id"] = secrets.token_hex(12)
            intent.setdefault("joinable", True)
        if trace_context:
            headers |= trace_context
        return await client.send_intent(intent, key, wait_s, headers, on_result)

    async def fetch_result(
        self, identity: Caller, call_id: str, wait_s: float, *, as_agent: str | None = None
    ) -> Result:
        """Return the result of the earlier intent `call_id`, waiting up to `wait_s` seconds for a final one."""
        client, key, headers = self._resolve_credentials(identity, as_agent)
        assertion = identity.assertion if isinstance(identity, UserCaller) else None
        result = await client.fetch_result(call_id, key, wait_s, headers, assertion)
        if identity.kind == "admin":
            require_intent_access(identity, "admin", {"tool": result.tool}, self._catalog)
        return result

    def _resolve_credentials(self, identity: Caller, agent: Any) -> tuple[IntentClient, str, dict[str, str]]:
        """Return the client, signing key and record headers with which `identity` acts as `agent`."""
        keyring = self._keyring
        if isinstance(identity, UserCaller):
            identity = identity.agent
        if identity.kind == "agent":
            if agent not in (None, identity.name):
                raise Forbidden(f"This key is {identity.name}'s, and cannot speak for another agent.")
            return self._get_client(identity.name), keyring.get_key("agent", identity.name, identity.key_id), {}
        if identity.kind != "admin":
            raise Forbidden(f"Intents take an agent's key; this is a key for the {identity.kind} {identity.name}.")
        if not isinstance(agent, str):
            raise InvalidInput("With the admin key, name the agent to act as (--agent).")
        principal = self._catalog.principals.get(("agent", agent))
        if not (
            principal and (principal.is_keyless or self._principal_keys.get_valid_keys("agent", agent, time.time()))
        ):
            raise NotFound(f"There is no agent {agent!r} with a valid key; see `reach agent add`.")
        return self._get_client(agent), derive_sender_key(keyring.platform_key, identity.name), {SENT_BY: identity.name}

    def _get_client(self, agent: str) -> IntentClient:
        self._used_at[agent] = time.monotonic()
        if agent not in self._clients:
            get_reply_key = partial(self._get_reply_key, agent)
            self._clients[agent] = IntentClient(
                self._settings, self._publisher, agent, get_reply_key, shards=self._shards
            )
        return self._clients[agent]

    def _handle_shard_record(self, record: Any) -> bool:
        try:
            client = self._clients.get(_ResultOwner.from_json(record.value or b"").agent)
        except Malformed:
            return False
        return client is not None and client.handle_record(record)

    def _get_reply_key(self, agent: str, key_id: str) -> str | None:
        if ROOT in key_id or not self._keyring.has_secret_for(key_id):
            return None
        return self._keyring.get_key("agent", agent, key_id)

    async def close(self) -> None:
        await self.close_idle_clients(0)
        await self._shards.close()

    async def close_idle_clients(self, idle_timeout_s: float = IDLE_TIMEOUT_S) -> None:
        """Close the clients unused for `idle_timeout_s`. A timeout of 0 also closes those with calls in flight."""
        for agent, client in list(self._clients.items()):
            is_unused = (
                time.monotonic() - self._used_at[agent] >= idle_timeout_s
                or client.unmatched_result_count > MAX_UNMATCHED_RESULTS
            )
            if is_unused and (client.is_idle or not idle_timeout_s):
                del self._clients[agent]
                await client.close()
