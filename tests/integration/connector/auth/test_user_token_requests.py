"""Replies that Keycloak cannot be made to give, and a Python tool's use of its token, with a scripted hub."""

import asyncio
import json
import time
from contextlib import asynccontextmanager
from functools import partial
from urllib.parse import parse_qs

import pytest
from aiohttp import web

from reach.protocol.grants import MAX_SYNC_AGE_S, GrantKey
from reach.protocol.identity import Identity
from reach.protocol.token_encryption import encrypt_tokens
from reach_connector import AuthExpired, CallContext, Connector, NotSent
from reach_connector.auth.user_oauth2 import REFRESH_TOKEN_TYPE
from reach_connector.runtime import user_tokens
from reach_connector.runtime.user_tokens import UserTokenService
from support.connector_manifests import build_context

USER, SUBJECT_TOKEN = Identity("https://login.test", "user-1"), "subject-token-0123"


class ScriptedHub:
    """Offers SUBJECT_TOKEN for exchange until `revoke` is called, and grants every lease."""

    def __init__(self):
        self.requests, self.revoked_versions = [], {}

    def revoke(self):
        self.revoked_versions[self.grant_id] = 9

    async def request(self, method, path, body, **options):
        action, body = path.rpartition("/")[2], json.loads(body)
        self.requests.append((action, body))
        if action == "sync":
            self.public_key = body["clients"][0]["public_key"]
            return json.dumps({"revoked_versions": self.revoked_versions, "due_grants": [], "revocations": []}).encode()
        if action != "read" or self.revoked_versions:
            return b'{"version": 1}'
        self.grant_id = GrantKey(**body).compute_id("erp")
        input_token = encrypt_tokens(self.public_key, self.grant_id, {"access_token": SUBJECT_TOKEN})
        return json.dumps({"input_token": input_token}).encode()


@asynccontextmanager
async def serve_tool(provider, function):
    """Yield the hub, the token service, and a function that calls `function` as USER."""
    auth = {"type": "oauth2", "on_behalf_of": "user", "client_id": "erp", "client_secret_env": "ERP_TOKEN"}
    connector, hub = Connector("erp"), ScriptedHub()
    connector.tool("t", effect="write", auth=auth | {"token_url": provider.address})(function)
    async with connector.service() as service:
        tokens = UserTokenService(service, hub)
        await tokens.start()

        async def call_tool():
            ctx = build_context(agent="bot", identity=USER)
            return await tokens.run_as_user("t", ctx, None, partial(service.call, "t", {}, ctx))

        try:
            yield hub, tokens, call_tool
        finally:
            await tokens.stop()


def issue_tokens(provider):
    provider.respond = lambda _: {"access_token": f"token-{len(provider.requests)}", "expires_in": 300}


async def get_token_suffix(ctx: CallContext) -> str:
    return ctx.backend_token[-1]


async def test_provider_failure_is_not_sent_and_keeps_the_grant(http_server):
    def disconnect(request):
        request.transport.abort()
        return {}

    def reject_client(_):
        return web.json_response({"error": "invalid_client", "error_description": SUBJECT_TOKEN}, status=401)

    async with serve_tool(http_server, get_token_suffix) as (hub, _, call_tool):
        for http_server.respond in (disconnect, reject_client, lambda _: web.Response(status=502)):
            with pytest.raises(NotSent) as raised:
                await call_tool()
            assert SUBJECT_TOKEN not in raised.value.message
    assert [body["duration_s"] > 0 for action, body in hub.requests if action == "lease"] == [True, False] * 3
    assert "store" not in dict(hub.requests)


async def test_exchanged_refresh_token_is_not_sent_to_the_backend(http_server):
    replies = iter(
        [{"access_token": "refresh-1", "issued_token_type": REFRESH_TOKEN_TYPE}, {"access_token": "token-2"}]
    )
    http_server.respond = lambda _: next(replies)
    async with serve_tool(http_server, get_token_suffix) as (_, _, call_tool):
        assert (await call_tool()).payload == "2"
    assert parse_qs(http_server.bodies[1].decode()) == {"grant_type": ["refresh_token"], "refresh_token": ["refresh-1"]}


async def test_cached_token_needs_no_request_until_revocations_may_have_been_missed(http_server, monkeypatch):
    issue_tokens(http_server)
    async with serve_tool(http_server, get_token_suffix) as (hub, tokens, call_tool):
        assert {outcome.payload for outcome in await asyncio.gather(*(call_tool() for _ in range(5)))} == {"1"}
        assert (await call_tool()).payload == "1"
        assert [action for action, _ in hub.requests if action != "sync"] == ["read", "lease", "store"]
        with monkeypatch.context() as patch:
            later = time.monotonic() + MAX_SYNC_AGE_S + 1
            patch.setattr(time, "monotonic", lambda: later)
            assert tokens.lacks_token("t", "bot", USER)


async def test_python_tool_gets_a_new_token_after_a_rejection_and_loses_a_revoked_one(http_server, monkeypatch):
    monkeypatch.setattr(user_tokens, "SYNC_INTERVAL_S", 0.05)
    issue_tokens(http_server)
    seen_tokens = []

    async def run_job(ctx: CallContext) -> None:
        seen_tokens.append(ctx.backend_token)
        if len(seen_tokens) == 1:
            raise AuthExpired("The token was rejected.")
        hub.revoke()
        async with asyncio.timeout(30):
            while ctx.backend_token:
                await asyncio.sleep(0.02)

    async with serve_tool(http_server, run_job) as (hub, _, call_tool):
        assert (await call_tool()).status == "ok"
    assert seen_tokens == ["token-1", "token-2"]
