"""Give each call of a tool with `on_behalf_of` its user's token, and follow the hub's changes to the grants."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from reach.protocol.errors import ReachError
from reach.protocol.grants import GrantKey, GrantSyncReply, GrantSyncRequest, TokenRevocation
from reach.protocol.identity import Identity
from reach.protocol.structs import encode
from reach.runtime.hub_client import HubClient
from reach.runtime.tasks import BackgroundTasks, run_periodically
from reach_connector.auth.user_oauth2 import build_identity_error
from reach_connector.context import CallContext
from reach_connector.errors import NotSent, UserNotAuthorized
from reach_connector.python.class_connector import AuthExpired
from reach_connector.runtime.hub_api import request_model
from reach_connector.service.secrets import CallSecrets
from reach_connector.service.service import Service

if TYPE_CHECKING:
    from reach_connector.runtime.grant_manager import CachedToken, GrantManager

SYNC_INTERVAL_S = 1.0
SYNC_TIMEOUT_S = 3.0
JOB_WAIT_S = 90.0
CLOSE_TIMEOUT_S = 3.0


class TokenLoader:
    """Runs one load for all the calls that need the same token. A load outlives the calls that stop waiting for it."""

    def __init__(self, tasks: BackgroundTasks) -> None:
        self._tasks = tasks
        self._loads: dict[tuple[GrantKey, str | None], asyncio.Task[CachedToken | NotSent | UserNotAuthorized]] = {}

    async def load_token(
        self, manager: GrantManager, key: GrantKey, rejected_token: str | None, timeout_s: float
    ) -> CachedToken:
        async def load_or_return_error() -> CachedToken | NotSent | UserNotAuthorized:
            try:
                return await manager.load_token(key, rejected_token)
            except (NotSent, UserNotAuthorized) as error:
                return error
            finally:
                del self._loads[key, rejected_token]

        if (key, rejected_token) not in self._loads:
            self._loads[key, rejected_token] = self._tasks.spawn(load_or_return_error())
        task = self._loads[key, rejected_token]
        await asyncio.wait([task], timeout=timeout_s)
        if not task.done() or task.cancelled() or task.exception():
            raise NotSent("The user's token was not available in time.", code="backend_auth")
        if isinstance(result := task.result(), Exception):
            raise result
        return result


class CallToken:
    """The UserToken of one attempt. It waits for a token only until the monotonic `deadline`, if there is one."""

    def __init__(
        self,
        manager: GrantManager,
        loader: TokenLoader,
        key: GrantKey,
        grant_id: str,
        secrets: CallSecrets,
        deadline: float | None,
    ) -> None:
        self.grant_id = grant_id
        self._manager = manager
        self._loader = loader
        self._key = key
        self._secrets = secrets
        self._deadline = deadline
        self._rejected_token: str | None = None

    async def get_token(self) -> str:
        cached = self._manager.get_cached_token(self.grant_id)
        if cached is None or cached.access_token == self._rejected_token:
            timeout_s = max(self._deadline - time.monotonic(), 0) if self._deadline else JOB_WAIT_S
            cached = await self._loader.load_token(self._manager, self._key, self._rejected_token, timeout_s)
        self._rejected_token = None
        self._secrets.texts |= cached.encodings
        return cached.access_token

    def reject_token(self, token: str) -> None:
        self._rejected_token = token


class UserTokenService:
    """The tokens of all the tools of the open `service`. It does nothing if none has `on_behalf_of`."""

    def __init__(self, service: Service, hub: HubClient) -> None:
        self._service = service
        self._hub = hub
        self._managers_by_client: dict[str, GrantManager] = {}
        self._managers_by_tool: dict[str, GrantManager] = {}
        self._sync_tasks, self._provider_tasks = BackgroundTasks(), BackgroundTasks()
        self._loader = TokenLoader(self._provider_tasks)
        self._finished_revocations: list[str] = []
        for tool_id, plugin in service.backend.user_auth.items():
            # Imported here, because it needs the `oauth` extra.
            from reach_connector.runtime.grant_manager import GrantManager

            manager = GrantManager(service.spec.service_name, plugin, hub)
            self._managers_by_tool[tool_id] = self._managers_by_client.setdefault(manager.client.id, manager)

    async def start(self) -> None:
        """Publish the public keys, so that the hub can pass on tokens before the first call, and start syncing."""
        if self._managers_by_client:
            with suppress(ReachError):
                await self._sync_grants()
            self._sync_tasks.spawn(run_periodically(SYNC_INTERVAL_S, "sync the users' grants", self._sync_grants))

    async def stop(self) -> None:
        await self._sync_tasks.cancel()
        await self._provider_tasks.wait(CLOSE_TIMEOUT_S)  # A reply may hold the only copy of a refresh token.
        await self._provider_tasks.cancel()

    def is_per_user(self, tool_id: str) -> bool:
        return tool_id in self._managers_by_tool

    def lacks_token(self, tool_id: str, agent: str, identity: Identity | None) -> bool:
        """Return True if `tool_id` needs the user's token, and none is cached."""
        if (manager := self._managers_by_tool.get(tool_id)) is None:
            return False
        return not (identity and manager.get_cached_token(self._build_key(manager, agent, identity)[1]))

    def _build_key(self, manager: GrantManager, agent: str, identity: Identity) -> tuple[GrantKey, str]:
        key = GrantKey(client=manager.client.id, agent=agent, identity_key=identity.key)
        return key, key.compute_id(self._service.spec.service_name)

    async def run_as_user[T](
        self, tool_id: str, ctx: CallContext, deadline: float | None, operation: Callable[[], Awaitable[T]]
    ) -> T:
        """Put the user's token for `tool_id` in `ctx`, and run `operation`; again with a new token after AuthExpired.

        Raises UserNotAuthorized, or NotSent at the monotonic `deadline`, without running it if there is no token.
        """
        if ctx.identity is None:
            raise build_identity_error()
        manager, secrets = self._managers_by_tool[tool_id], self._service.secrets.create_call_secrets()
        key, grant_id = self._build_key(manager, ctx.agent, ctx.identity)
        ctx.user_token = token = CallToken(manager, self._loader, key, grant_id, secrets, deadline)
        ctx.backend_token = await token.get_token()
        if self._service.manifest:  # Its adapters fetch the token for each request.
            return await operation()
        return await self._run_python_tool(ctx, token, operation)

    async def _run_python_tool[T](self, ctx: CallContext, token: CallToken, operation: Callable[[], Awaitable[T]]) -> T:
        loop, sent_token = asyncio.get_running_loop(), ctx.backend_token or ""
        timer: asyncio.TimerHandle

        # A Python tool reads the attribute, possibly in a thread, and can run for longer than a token lasts.
        def schedule_update() -> None:
            nonlocal timer
            self._provider_tasks.spawn(_update_backend_token(ctx, token))
            timer = loop.call_later(SYNC_INTERVAL_S, schedule_update)

        timer = loop.call_later(SYNC_INTERVAL_S, schedule_update)
        try:
            try:
                return await operation()
            except AuthExpired:
                if ctx.canceled:
                    raise
            token.reject_token(sent_token)
            ctx.backend_token = await token.get_token()
            return await operation()
        finally:
            timer.cancel()

    async def _sync_grants(self) -> None:
        managers, requested_at = self._managers_by_client, time.monotonic()
        # If the request fails, the hub offers these revocations again, and repeating one is harmless.
        finished, self._finished_revocations = self._finished_revocations, []
        request = GrantSyncRequest(
            clients=[manager.client for manager in managers.values()], finished_revocations=finished
        )
        reply = await request_model(
            self._hub, GrantSyncReply, "POST", "/connector/grants/sync", encode(request), timeout_s=SYNC_TIMEOUT_S
        )
        for manager in managers.values():
            manager.apply_revocations(reply.revoked_versions, requested_at)
        for due in reply.due_grants:
            self._provider_tasks.spawn(managers[due.key.client].renew_grant(due))
        for revocation in reply.revocations:
            self._provider_tasks.spawn(self._revoke_at_provider(revocation))

    async def _revoke_at_provider(self, revocation: TokenRevocation) -> None:
        if await self._managers_by_client[revocation.client].revoke_at_provider(revocation):
            self._finished_revocations.append(revocation.id)


async def _update_backend_token(ctx: CallContext, token: CallToken) -> None:
    try:
        with suppress(NotSent):
            ctx.backend_token = await token.get_token()
    except UserNotAuthorized:
        ctx.backend_token = None
