"""Refresh token rotation, against oauthlib's authorization server."""

import asyncio
import base64
import errno
import os
from pathlib import Path

import pytest
from aiohttp import web
from oauthlib.oauth2 import RequestValidator, WebApplicationServer

from support.connector_manifests import TOKEN, build_context, build_manifest_service, call_once


class TokenStore(RequestValidator):
    """A refresh token is valid once, and a second use revokes the grant, as RFC 9700 recommends."""

    def __init__(self):
        self.refresh_token, self.access_tokens = TOKEN, set()

    def client_authentication_required(self, request):
        return False

    def authenticate_client_id(self, client_id, request):
        request.client = type("Client", (), {"client_id": client_id})
        return client_id == "app"

    def validate_grant_type(self, client_id, grant_type, client, request):
        return grant_type == "refresh_token"

    def validate_refresh_token(self, refresh_token, client, request):
        if refresh_token != self.refresh_token:
            self.refresh_token = None
        return self.refresh_token is not None

    def get_original_scopes(self, refresh_token, request):
        return ["orders", "refunds"]

    def save_bearer_token(self, token, request):
        self.refresh_token = token["refresh_token"]
        self.access_tokens.add(token["access_token"])

    def validate_bearer_token(self, token, scopes, request):
        return token in self.access_tokens


class Provider:
    def __init__(self, http_server):
        self.store, self.delay_s = TokenStore(), 0.02
        self._server = WebApplicationServer(self.store)
        self.auth = {"type": "oauth2", "token_url": f"{http_server.address}/token", "client_id": "app"}
        http_server.respond = self._handle_request

    async def _handle_request(self, request):
        url, headers = f"https://provider.invalid{request.path}", dict(request.headers)
        if request.path != "/token":
            is_valid, _ = self._server.verify_request(url, headers=headers)
            return web.json_response({}, status=200 if is_valid else 401)
        headers, body, status = self._server.create_token_response(url, "POST", await request.text(), headers)
        await asyncio.sleep(self.delay_s)
        return web.Response(body=body, status=status, headers=headers)


@pytest.fixture
def provider(http_server, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return Provider(http_server)


def protect_file(monkeypatch, path):
    """File modes do not stop root, so the error of a read-only mount is injected."""
    replace = os.replace

    def replace_unless_protected(source, destination):
        if Path(destination) == path:
            raise OSError(errno.EROFS, "Read-only file system")
        replace(source, destination)

    monkeypatch.setattr(os, "replace", replace_unless_protected)


async def call_with_new_tokens(service, provider, tool_ids="t"):
    for _ in range(3):
        provider.store.access_tokens.clear()
        outcomes = await asyncio.gather(
            *(service.call(tool_id, {}, build_context()) for tool_id in tool_ids), return_exceptions=True
        )
        assert [getattr(outcome, "status", outcome) for outcome in outcomes] == ["ok"] * len(tool_ids)


@pytest.mark.parametrize("source", ["read_only_file", "variable"])
async def test_a_rotated_token_survives_a_restart_without_a_writable_file(
    http_server, provider, tmp_path, monkeypatch, source
):
    auth = {**provider.auth, "refresh_token_env": "ERP_TOKEN"}
    if source == "read_only_file":
        (tmp_path / "refresh").write_text(TOKEN)
        protect_file(monkeypatch, tmp_path / "refresh")
        auth = {**provider.auth, "refresh_token_file": "refresh"}
    for _ in range(2):
        async with build_manifest_service(tmp_path, http_server.address, {"endpoint": "/x"}, auth=auth) as service:
            await call_with_new_tokens(service, provider)
    [stored] = (tmp_path / "state/reach/refresh-tokens").iterdir()
    assert (stored.read_text(), stored.stat().st_mode & 0o077) == (provider.store.refresh_token, 0)


async def test_a_new_token_in_the_file_replaces_the_rotated_one(http_server, provider, tmp_path):
    (tmp_path / "refresh").write_text(TOKEN)
    auth = {**provider.auth, "refresh_token_file": "refresh"}
    async with build_manifest_service(tmp_path, http_server.address, {"endpoint": "/x"}, auth=auth) as service:
        await call_with_new_tokens(service, provider)
        provider.store.refresh_token = "issued-again-1"
        (tmp_path / "refresh").write_text("issued-again-1\n")
        await call_with_new_tokens(service, provider)


async def test_two_tools_share_one_refresh_token(http_server, provider, tmp_path):
    auth = {**provider.auth, "refresh_token_env": "ERP_TOKEN"}
    tools = [
        {"tool_id": "a", "endpoint": "/x", "auth": {**auth, "scope": "orders"}},
        {"tool_id": "b", "endpoint": "/x", "auth": {**auth, "scope": "refunds", "refresh_token_file": "refresh"}},
    ]
    async with build_manifest_service(tmp_path, http_server.address, *tools) as service:
        await call_with_new_tokens(service, provider, "abab")


async def test_a_slow_token_endpoint_loses_no_token(http_server, provider, tmp_path):
    auth = {**provider.auth, "refresh_token_env": "ERP_TOKEN"}
    provider.delay_s = 3.5
    async with build_manifest_service(tmp_path, http_server.address, {"endpoint": "/x"}, auth=auth) as service:
        [outcome] = await asyncio.gather(service.call("t", {}, build_context()), return_exceptions=True)
        provider.delay_s = 0
        await call_with_new_tokens(service, provider)
    assert outcome.status == "ok"


async def test_a_token_url_may_have_a_query(http_server, provider, tmp_path):
    auth = {**provider.auth, "token_url": f"{http_server.address}/token?p=b2c%201", "refresh_token_env": "ERP_TOKEN"}
    assert (
        await call_once(build_manifest_service(tmp_path, http_server.address, {"endpoint": "/x"}, auth=auth))
    ).status == "ok"
    assert http_server.requests[0].raw_path == "/token?p=b2c%201"


@pytest.mark.parametrize("password", [{}, {"password_env": "ERP_PASSWORD"}])
async def test_basic_auth_may_have_an_empty_password(http_server, tmp_path, monkeypatch, password):
    auth = {"type": "basic", "username_env": "ERP_LOGIN", **password}
    monkeypatch.setenv("ERP_LOGIN", "sk_live_0123456789")
    monkeypatch.setenv("ERP_PASSWORD", "")
    http_server.respond = lambda _: {"login": "sk_live_0123456789"}
    outcome = await call_once(build_manifest_service(tmp_path, http_server.address, {"endpoint": "/x"}, auth=auth))
    assert base64.b64decode(http_server.requests[0].headers["Authorization"].split()[1]) == b"sk_live_0123456789:"
    assert outcome.payload == {"login": "***"}
