import asyncio
import base64
import hashlib
import hmac
import ssl
import time
import traceback
from urllib.parse import parse_qsl

import grpc
import pytest
import trustme
from aiohttp import web

from reach.protocol.errors import InvalidInput, ReachError
from reach_connector import NotSent, OutcomeUnknown, ToolError
from support.backends.servers import serve_grpc, serve_handler
from support.connector_manifests import BEARER, TOKEN, build_context, build_manifest_service, call_once

BASIC = base64.b64encode(f"ann:{TOKEN}".encode()).decode()
STATIC_AUTH_CASES = [
    (BEARER, lambda r: r.headers["Authorization"] == f"Bearer {TOKEN}"),
    ({"type": "api_key", "key_env": "ERP_TOKEN"}, lambda r: r.headers["X-API-Key"] == TOKEN),
    ({"type": "api_key", "key_env": "ERP_TOKEN", "in": "query", "name": "k"}, lambda r: r.query.getall("k") == [TOKEN]),
    ({"type": "api_key", "key_env": "ERP_TOKEN", "in": "cookie", "name": "k"}, lambda r: r.cookies["k"] == TOKEN),
    ({"type": "basic", "username": "ann", "password_env": "ERP_TOKEN"}, lambda r: BASIC in r.headers["Authorization"]),
]


@pytest.mark.parametrize(("auth", "is_signed"), STATIC_AUTH_CASES)
async def test_a_secret_reaches_the_backend_and_nothing_else(http_server, tmp_path, auth, is_signed):
    service = build_manifest_service(tmp_path, http_server.address, {"endpoint": "/x"}, auth=auth)
    outputs = [service.spec.model_dump_json()]
    async with service:
        for status in (200, 401, 500):
            http_server.respond = lambda r, status=status: web.json_response(
                {"saw": [r.raw_path, dict(r.headers)]}, status=status
            )
            try:
                outputs.append((await service.call("t", {"k": "the agent's"}, build_context())).model_dump_json())
            except ReachError as error:
                outputs.append("".join(traceback.format_exception(error)))
    assert [is_signed(request) for request in http_server.requests] == [True] * 3
    assert all("***" in text for text in outputs[1:])
    assert not any("0123456789" in text or BASIC in text for text in outputs)


async def test_missing_secret_fails_open_but_not_load(tmp_path, monkeypatch):
    monkeypatch.delenv("ERP_TOKEN")
    service = build_manifest_service(tmp_path, "http://127.0.0.1:1", {"endpoint": "/x"}, auth=BEARER)
    with pytest.raises(InvalidInput, match="ERP_TOKEN"):
        await service.open()


async def test_short_secret_is_masked_only_as_a_whole_value(http_server, tmp_path, monkeypatch):
    monkeypatch.setenv("ERP_TOKEN", "test")
    http_server.respond = lambda _: {"tag": "latest test run", "token": "test", "header": "Bearer test"}
    outcome = await call_once(build_manifest_service(tmp_path, http_server.address, {"endpoint": "/x"}, auth=BEARER))
    assert outcome.payload == {"tag": "latest test run", "token": "***", "header": "***"}


class TokenIssuer:
    """A token endpoint, and an API that takes only its latest token."""

    def __init__(self, http_server, **grant):
        self.grants, self.valid, self.grant = [], None, grant
        http_server.respond = self.respond
        self.auth = {"type": "oauth2", "token_url": f"{http_server.address}/token", "client_id": "app"}

    async def respond(self, request):
        if request.path != "/token":
            is_valid = request.headers["Authorization"] == f"Bearer {self.valid}"
            return web.json_response({"token": request.headers["Authorization"]}, status=200 if is_valid else 401)
        self.grants.append({**dict(parse_qsl(await request.text())), "login": request.headers.get("Authorization")})
        await asyncio.sleep(0.02)
        self.valid = f"access-token-{len(self.grants)}"
        return {"access_token": self.valid, "refresh_token": f"refresh-token-{len(self.grants)}", **self.grant}


async def call_fifty_times(service):
    calls = [service.call(tool, {}, build_context()) for tool in "tw" * 25]
    return await asyncio.gather(*calls, return_exceptions=True)


def build_oauth_service(directory, http_server, auth):
    write = {"tool_id": "w", "method": "POST", "endpoint": "/x"}
    return build_manifest_service(directory, http_server.address, {"endpoint": "/x"}, write, auth=auth)


async def test_fifty_calls_with_one_expired_token_cause_one_refresh(http_server, tmp_path):
    issuer = TokenIssuer(http_server, expires_in="3600")
    auth = {**issuer.auth, "client_secret_env": "ERP_TOKEN", "scope": ["a", "b"]}
    async with build_oauth_service(tmp_path, http_server, auth) as service:
        for refreshes in (1, 2):
            assert [outcome.payload for outcome in await call_fifty_times(service)] == [{"token": "Bearer ***"}] * 50
            assert len(issuer.grants) == refreshes
            issuer.valid = "revoked"
    login = "Basic " + base64.b64encode(b"app:planted%2Fsecret%2B0123456789").decode()
    assert issuer.grants[1] == {"grant_type": "client_credentials", "scope": "a b", "login": login}


async def test_a_token_is_renewed_by_its_age_and_a_rotated_refresh_token_survives_a_restart(http_server, tmp_path):
    issuer = TokenIssuer(http_server, expires_in=0.001)
    auth = {**issuer.auth, "refresh_token_env": "ERP_TOKEN", "refresh_token_file": "refresh"}
    for _ in range(2):
        async with build_oauth_service(tmp_path, http_server, auth) as service:
            await service.call("t", {}, build_context())
            await service.call("t", {}, build_context())
    assert [grant["refresh_token"] for grant in issuer.grants] == [TOKEN, *(f"refresh-token-{n}" for n in (1, 2, 3))]
    assert (tmp_path / "refresh").stat().st_mode & 0o077 == 0


async def test_failing_token_endpoint_is_requested_once_and_raises_not_sent(http_server, tmp_path):
    async def fail(request):
        await asyncio.sleep(0.02)
        return web.json_response({"error": await request.text()}, status=500)

    auth = {**TokenIssuer(http_server).auth, "client_secret_env": "ERP_TOKEN", "client_auth": "body"}
    http_server.respond = fail
    async with build_oauth_service(tmp_path, http_server, auth) as service:
        errors = await call_fifty_times(service)
    assert {type(error) for error in errors} == {NotSent}
    assert (len(http_server.requests), "client_secret=***" in errors[0].message) == (1, True)


async def test_backend_that_rejects_every_token_gets_two_attempts(http_server, tmp_path):
    auth = {**TokenIssuer(http_server).auth, "client_secret_env": "ERP_TOKEN", "prefix": "Wrong"}
    with pytest.raises(ToolError, match="401"):
        await call_once(build_oauth_service(tmp_path, http_server, auth))
    assert [request.path for request in http_server.requests] == ["/token", "/x", "/token", "/x"]


async def test_hmac_signs_the_time_the_sorted_parameters_and_the_body(http_server, tmp_path):
    tool = {"method": "POST", "endpoint": "/x?z=1", "parameters": [{"name": "a", "in": "query"}, "n"]}
    auth = {"type": "hmac", "secret_env": "ERP_TOKEN", "key_id": 17}
    await call_once(build_manifest_service(tmp_path, http_server.address, tool, auth=auth), {"a": "货 b", "n": 1})
    headers = http_server.requests[0].headers
    text = (
        f"POST\n/x\na=%E8%B4%A7%20b&z=1\n{headers['X-Timestamp']}\n{hashlib.sha256(http_server.bodies[0]).hexdigest()}"
    )
    assert headers["X-Signature"] == hmac.new(TOKEN.encode(), text.encode(), "sha256").hexdigest()
    assert (headers["X-Key-Id"], abs(int(headers["X-Timestamp"]) - time.time()) < 60) == ("17", True)


async def test_hmac_can_sign_a_form_into_the_query(http_server, tmp_path):
    auth = {"type": "hmac", "secret_env": "ERP_TOKEN", "in": "query", "template": "{raw_params}", "encoding": "HEX"}
    tool = {"method": "POST", "endpoint": "/x", "body": "form", "auth": {**auth, "signature_name": "sign"}}
    await call_once(build_manifest_service(tmp_path, http_server.address, tool), {"z": "货", "a": 1})
    query = http_server.requests[0].query
    text = f"a=1&timestamp={query['timestamp']}&z=货"
    assert query["sign"] == hmac.new(TOKEN.encode(), text.encode(), "sha256").hexdigest().upper()


async def test_a_teams_own_signer_is_called_and_its_failure_sends_nothing(http_server, tmp_path):
    (tmp_path / "signer.py").write_text(
        "def sign(request, secrets):\n"
        "    if b'fail' in request.body: raise ValueError(secrets['key'])\n"
        "    request.headers['X-Sig'] = secrets['key'][:3] + request.method\n"
    )
    auth = {"type": "custom", "function": "signer.py:sign", "secrets_env": {"key": "ERP_TOKEN"}}
    async with build_manifest_service(
        tmp_path, http_server.address, {"method": "POST", "endpoint": "/x"}, auth=auth
    ) as service:
        await service.call("t", {"a": 1}, build_context())
        with pytest.raises(NotSent, match=r"ValueError: \*\*\*$"):
            await service.call("t", {"fail": 1}, build_context())
    assert [request.headers["X-Sig"] for request in http_server.requests] == ["plaPOST"]


async def test_a_plugin_is_found_in_another_package(http_server, tmp_path, monkeypatch):
    (tmp_path / "acme-1.dist-info").mkdir()
    (tmp_path / "acme-1.dist-info/METADATA").write_text("Name: acme\nVersion: 1\n")
    (tmp_path / "acme-1.dist-info/entry_points.txt").write_text("[reach.auth]\nacme = acme_auth:Acme\n")
    (tmp_path / "acme_auth.py").write_text(
        "from reach_connector.auth import Auth\n"
        "class Acme(Auth):\n    realm: str\n"
        "    async def sign(self, request): request.set_header('X-Realm', self.realm)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    await call_once(
        build_manifest_service(
            tmp_path, http_server.address, {"endpoint": "/x"}, auth=[BEARER, {"type": "acme", "realm": "r"}]
        )
    )
    assert (http_server.requests[0].headers["X-Realm"], "Authorization" in http_server.requests[0].headers) == (
        "r",
        True,
    )


async def test_mutual_tls_on_http_and_grpc(tmp_path):
    authority = trustme.CA()
    server, client = authority.issue_cert("127.0.0.1"), authority.issue_cert("connector.invalid")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    client.cert_chain_pems[0].write_to_path(tmp_path / "client.pem")
    client.private_key_pem.write_to_path(tmp_path / "client.key")
    auth = {"type": "mtls", "cert_file": "client.pem", "key_file": "client.key"}
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tmp_path / "ca.pem")
    server.configure_cert(tls)
    tls.verify_mode = ssl.CERT_REQUIRED
    pair = (server.private_key_pem.bytes(), server.cert_chain_pems[0].bytes())
    grpc_tls = grpc.ssl_server_credentials([pair], authority.cert_pem.bytes(), require_client_auth=True)

    async def echo(request):
        return web.json_response(dict(request.query))

    async with serve_handler(echo, ssl=tls) as https, serve_grpc(grpc_tls) as backend:
        for address, tool in ((https, {"endpoint": "/x"}), (backend.address, backend.keys)):
            outcome = await call_once(
                build_manifest_service(tmp_path, address, tool, auth=auth, ca_file="ca.pem"), {"sku": "P"}
            )
            assert outcome.payload["sku"] == "P"
            with pytest.raises(NotSent):  # The server's certificate is checked too.
                await call_once(build_manifest_service(tmp_path, address, tool, auth=auth))
            with pytest.raises((NotSent, OutcomeUnknown)):  # In TLS 1.3, the rejection can follow the request.
                await call_once(build_manifest_service(tmp_path, address, tool, ca_file="ca.pem"))
