"""End users of one shared agent, signed in through a real Keycloak."""

import asyncio
import html
import json
import re
import shutil
import ssl
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import httpx2
import mcp
import pytest
from joserfc import jwt
from joserfc.jwk import OctKey, RSAKey
from joserfc.jws import extract_compact
from mcp.client.oauth import BrowserAuth, RegisteredClient, ServerSettings
from mcp.client.streamable_http import streamable_http_client
from redis.asyncio import Redis

from reach.dev import sso_realm
from reach.protocol.errors import Forbidden, NotFound, Unauthenticated
from reach.protocol.keys import Keyring
from reach.protocol.tool_export import export_name
from reach.services.hub.oidc import OidcProvider
from reach.settings import OidcSettings
from support import identity_connector
from support.mcp_client import connect_client
from support.platform import create_unique_name, send_http_request
from support.raw_kafka import RawAgent
from support.service_fixtures import PublishedService
from support.sso import fetch_user_token
from support.token_scan import assert_no_tokens, find_tokens
from support.waiting import wait_until

FIRST, SECOND = "support-1@example.com", "support-2@example.com"
ID_TOKEN_AUDIENCE_MAPPER = {
    "name": "audience",
    "protocol": "openid-connect",
    "protocolMapper": "oidc-audience-mapper",
    "config": {"included.custom.audience": sso_realm.AUDIENCE, "id.token.claim": "true", "access.token.claim": "false"},
}


def open_keycloak_admin(platform):
    env = platform.stack.platform_environment
    return sso_realm.open_admin_client(env["REACH_OIDC__ISSUER"].partition("/realms/")[0], env["SSO_ADMIN_PASSWORD"])


def create_oauth_client(platform, audiences=(sso_realm.AUDIENCE,), **fields):
    client_id = create_unique_name("client")
    client = sso_realm.build_client(client_id, audiences, publicClient=True, directAccessGrantsEnabled=True, **fields)
    with open_keycloak_admin(platform) as admin:
        admin.post(f"/{sso_realm.REALM}/clients", json=client).raise_for_status()
    return client_id


def read_claims(token):
    return json.loads(extract_compact(token.encode()).payload)


@pytest.fixture(scope="module")
def service(sso_platform):
    """A service, and an agent whose rules allow the group `support`, and whose refunds need an approval."""
    path = shutil.copy(identity_connector.__file__, sso_platform.stack.directory / f"{create_unique_name('users')}.py")
    with ExitStack() as cleanup:
        service = PublishedService(sso_platform, Path(path), cleanup)
        service.agent, service.agent_key = sso_platform.create_agent(
            f"group:support;resource:{service.name};approval:none",
            f"group:support;tool:{service('refund')};approval:required",
            f"tool:{service('whoami')}",
        )
        service.client_id = create_oauth_client(sso_platform)
        sso_platform.run_cli("agent", "set", service.agent, "--oauth-client", service.client_id)
        service.start_worker()
        yield service


@pytest.fixture(scope="module")
def tokens(sso_platform, service):
    first, second = (fetch_user_token(sso_platform, name, service.client_id) for name in ("support-1", "support-2"))
    return SimpleNamespace(first=first, second=second)


@pytest.fixture
def send(sso_platform):
    return lambda bearer, **fields: sso_platform.call_api("POST", "/v1/intents", fields, bearer)


def get_code(result):
    return result["status"], result.get("error", {}).get("code")


def test_a_token_acts_as_its_agent_for_its_subject_and_shares_no_cached_reply(service, tokens, send):
    bearers = [tokens.first, tokens.second, service.agent_key, tokens.first]
    results = [send(bearer, tool=service("whoami")) for bearer in bearers]
    assert [result["payload"]["email"] for result in results] == [FIRST, SECOND, None, FIRST]
    assert (results[0]["agent"], results[0]["payload"]["groups"]) == (service.agent, ["support"])
    assert results[3]["cached"]


def test_no_caller_can_state_an_identity_and_a_token_cannot_set_the_label(sso_platform, service, tokens, send):
    admin_key, stated = sso_platform.env["REACH_ADMIN_KEY"], {"subject": "boss", "groups": ["support"]}
    for bearer in (tokens.first, service.agent_key, admin_key):
        with pytest.raises(Forbidden, match="state an identity"):
            send(bearer, agent=service.agent, tool=service("pay"), identity=stated)
    with pytest.raises(Forbidden, match="requires the agent's key"):
        send(tokens.first, tool=service("whoami"), user="boss")
    assertion = sso_platform.call_api("POST", "/v1/assertions", {"token": tokens.second}, service.agent_key)
    assert send(tokens.first, tool=service("whoami"), assertion=assertion["assertion"])["payload"]["email"] == FIRST
    arguments = ("policy", "check", service("pay"), "--agent", service.agent, "--json")
    assert json.loads(sso_platform.run_cli(*arguments, "--identity", json.dumps(stated)).stdout)["verdict"] == "allowed"


def test_a_group_rule_decides_calls_and_the_list_of_tools(sso_platform, service, tokens, send):
    guest = fetch_user_token(sso_platform, "guest", service.client_id)
    for bearer, tool_count, status in [(tokens.first, 5, "ok"), (guest, 1, "denied"), (service.agent_key, 1, "denied")]:
        assert len(send(bearer, find={"limit": 50})["payload"]["tools"]) == tool_count
        assert send(bearer, tool=service("pay"))["status"] == status


def test_a_bad_token_gets_401_with_the_reason_and_nothing_runs(sso_platform, service, tokens):
    claims, key_id = read_claims(tokens.first), extract_compact(tokens.first.encode()).protected["kid"]
    other_key, secret = RSAKey.generate_key(2048), OctKey.generate_key(256)
    with open_keycloak_admin(sso_platform) as admin:
        master_token = admin.headers["Authorization"].removeprefix("Bearer ")
    short_lived_client = create_oauth_client(sso_platform, attributes={"access.token.lifespan": "1"})
    expired_token = fetch_user_token(sso_platform, "support-1", short_lived_client)
    # Its ID tokens have the hub's audience, as when one OAuth client is registered for everything.
    id_token_client = create_oauth_client(sso_platform, [], protocolMappers=[ID_TOKEN_AUDIENCE_MAPPER])
    bad_tokens = {
        "wrong_issuer": master_token,
        "wrong_audience": fetch_user_token(sso_platform, "support-1", id_token_client),
        "wrong_token_type": fetch_user_token(sso_platform, "support-1", id_token_client, "id_token"),
        "bad_signature": jwt.encode({"alg": "RS256", "kid": key_id}, claims, other_key),
        "wrong_algorithm": jwt.encode({"alg": "HS256", "kid": key_id}, claims, secret),
        "token_too_large": tokens.first + "A" * 20_000,
        "malformed_token": "opaque",
        "token_expired": expired_token,
    }
    wait_until(lambda: read_claims(expired_token)["exp"] < time.time())
    call_id = create_unique_name("bad")
    with httpx2.Client(base_url=sso_platform.url, trust_env=False) as hub:
        for code, token in bad_tokens.items():
            for path in ("/v1/intents", "/mcp"):
                body = {"id": call_id, "tool": service("pay")}
                response = hub.post(path, json=body, headers={"Authorization": f"Bearer {token}"})
                error = response.json()["error"]
                assert (response.status_code, error["code"]) == (401, code)
                challenge = f'error="invalid_token", error_description="{error["message"]}"'
                assert challenge in response.headers["WWW-Authenticate"]
    assert send_http_request("GET", f"{sso_platform.url}/v1/intents/{call_id}", service.agent_key)[0] == 202


def test_a_token_reaches_only_the_endpoints_that_keep_users_apart(sso_platform, tokens):
    accepted = set()
    with httpx2.Client(base_url=sso_platform.url, trust_env=False) as hub:
        for path, operations in hub.get("/openapi.json").json()["paths"].items():
            for method in map(str.upper, operations):
                url = re.sub(r"{\w+}", "x", path.replace("/v1/intents/{id}", "/v1/intents/{id}?wait=-1"))
                response = hub.request(method, url, json=[], headers={"Authorization": f"Bearer {tokens.first}"})
                if response.status_code != 401 and hub.request(method, url, json=[]).status_code == 401:
                    accepted.add(f"{method} {path}")
    assert accepted == {
        *("POST /v1/intents", "GET /v1/intents", "GET /v1/intents/{id}", "GET /v1/payloads/{blob_id}"),
        *("POST /v1/files", "GET /v1/files/{file_id}", "DELETE /v1/files/{file_id}"),
        *("GET /v1/grants", "DELETE /v1/grants/{grant_id}"),
    }


def test_a_token_needs_a_client_that_is_bound_to_the_agent(sso_platform, service, tokens, send):
    client_id, (agent, key) = create_oauth_client(sso_platform), sso_platform.create_agent(f"resource:{service.name}")
    token = fetch_user_token(sso_platform, "support-1", client_id)
    with pytest.raises(Forbidden, match=f"{client_id} is not bound to an agent"):
        send(token, tool=service("whoami"))
    sso_platform.call_api("PATCH", f"/v1/principals/{agent}", {"oauth_clients": [client_id]})
    assert send(token, tool=service("whoami"))["agent"] == agent
    with pytest.raises(Forbidden, match=f"not bound to {agent}"):
        sso_platform.call_api("POST", "/v1/assertions", {"token": tokens.first}, key)
    sso_platform.call_api("PATCH", f"/v1/principals/{agent}", {"oauth_clients": []})
    with pytest.raises(Forbidden, match="not bound"):
        send(token, tool=service("whoami"))


def test_a_user_cannot_fetch_repeat_or_cancel_another_users_call(sso_platform, service, tokens, send):
    paid_id, held_id = create_unique_name("paid"), create_unique_name("held")
    paid = send(tokens.first, id=paid_id, tool=service("pay"))
    assert send(tokens.first, id=held_id, tool=service("refund"))["status"] == "awaiting_approval"
    # The hub has the first result in its cache at this point.
    assert sso_platform.call_api("GET", f"/v1/intents/{paid_id}", key=tokens.second)["status"] == "pending"
    assert send(tokens.second, get=paid["reach_id"])["status"] == "pending"
    assert get_code(send(tokens.second, cancel=held_id)) == ("invalid", "not_found")
    reused = send(tokens.second, id=paid_id, tool=service("pay"))
    assert get_code(reused) == ("invalid", "id_reused")
    assert FIRST not in json.dumps(reused)
    renewed_token = fetch_user_token(sso_platform, "support-1", service.client_id)
    assert send(renewed_token, id=paid_id, tool=service("pay"))["timings"] == paid["timings"]
    for bearer in (renewed_token, service.agent_key):
        assert sso_platform.call_api("GET", f"/v1/intents/{paid_id}", key=bearer)["payload"]["email"] == FIRST
    assert send(tokens.first, cancel=held_id)["status"] == "canceled"


def test_two_users_reads_with_one_id_stay_apart_in_the_history(sso_platform, service, tokens, send):
    call_id = create_unique_name("read")
    for token in (tokens.first, tokens.second):
        send(token, id=call_id, tool=service("whoami"))
    sso_platform.wait_for_recorder()
    assert [send(token, get=call_id)["payload"]["email"] for token in (tokens.first, tokens.second)] == [FIRST, SECOND]


def test_a_cancellation_in_advance_stops_only_its_own_users_call(service, tokens, send):
    call_id = create_unique_name("late")
    assert send(tokens.second, cancel=call_id)["status"] == "canceled"
    assert send(tokens.first, id=call_id, tool=service("pay"))["payload"]["email"] == FIRST
    assert get_code(send(tokens.second, id=call_id, tool=service("pay"))) == ("invalid", "id_reused")


def test_a_user_can_give_feedback_only_on_their_own_call(sso_platform, service, tokens, send):
    call = send(tokens.first, tool=service("whoami"), text="which groups am I in")
    assert send(tokens.first, feedback={"id": call["id"]})["status"] == "ok"
    send(tokens.second, id=call["id"], tool=service("whoami"))  # So that the lookup need not wait for a call.
    assert send(tokens.second, feedback={"id": call["id"]})["status"] == "invalid"


def test_payloads_and_files_belong_to_their_user(sso_platform, service, tokens, send):
    uploaded = sso_platform.call_api("POST", "/v1/files", b"private", tokens.first)
    assert get_code(send(tokens.second, tool=service("copy"), params={"file": uploaded}))[1] == "invalid_params"
    copied = send(tokens.first, tool=service("copy"), params={"file": uploaded})["payload"]
    urls = [f"{sso_platform.url}/v1/files/{file['file_id']}" for file in (uploaded, copied)]
    urls += [send(tokens.first, tool=service("dump"))["payload_url"]]
    urls += [send(tokens.first, steps=[{"id": "a", "tool": service("dump")}])["payload"]["a"]["payload_url"]]
    for url in urls:
        bearers = (tokens.first, tokens.second, service.agent_key)
        assert [send_http_request("GET", url, bearer)[0] for bearer in bearers] == [200, 404, 200]
    assert [send_http_request("DELETE", urls[0], bearer)[0] for bearer in (tokens.second, tokens.first)] == [404, 200]


def test_no_one_approves_a_call_that_was_made_for_them(sso_platform, service, tokens, send):
    held, other_held = (send(token, tool=service("refund")) for token in (tokens.first, tokens.second))
    assert "joined" not in other_held

    def create_approver(**fields):
        body = {"kind": "approver", "name": create_unique_name("approver"), **fields}
        return sso_platform.call_api("POST", "/v1/principals", body)["key"]

    decision = {"id": held["reach_id"], "approved": True}
    for fields in ({"email": FIRST.upper()}, {"subject": read_claims(tokens.first)["sub"]}):
        with pytest.raises(Forbidden, match="made for them"):
            sso_platform.call_api("POST", "/v1/approvals", decision, create_approver(**fields))
    entry = sso_platform.call_api("POST", "/v1/approvals", decision, create_approver(email=SECOND))
    assert entry["identity"]["email"] == FIRST
    assert sso_platform.call_api("GET", f"/v1/intents/{held['id']}", key=tokens.first, wait=30)["status"] == "ok"


@pytest.mark.parametrize("transport", ["http", "kafka"])
def test_the_sdk_exchanges_a_user_token(sso_platform, service, tokens, transport, monkeypatch):
    monkeypatch.setenv("REACH_URL", sso_platform.url)
    with sso_platform.create_client(service.agent_key, transport) as client:
        first, second = (
            client.begin(user="label", user_token=tokens.first),
            client.begin(user_token=lambda: tokens.second),
        )
        assert first.invoke(service("whoami")).payload == {"email": FIRST, "groups": ["support"], "user": "label"}
        plan = second.run([{"id": "a", "tool": service("pay"), "params": {"note": "${identity.groups[0]}"}}])
        assert plan.payload == {"a": {"email": SECOND, "note": "support"}}
        assert [owner.result(plan.id).status for owner in (second, first, client)] == ["ok", "pending", "ok"]
        file = first.upload(b"private")
        assert first.download(file) == b"private"
        with pytest.raises(NotFound):
            second.download(file)
        assert client.begin().invoke(service("whoami")).payload["email"] is None
        with pytest.raises(Unauthenticated, match="neither a Reach key nor a signed JWT"):
            client.begin(user_token="opaque").invoke(service("whoami"))


def test_history_filters_replay_and_redrive_keep_the_identity(sso_platform, service, tokens, send):
    session, subject = create_unique_name("session"), read_claims(tokens.first)["sub"]
    sso_platform.call_api("POST", f"/v1/tools/{service('pay')}/disable")
    refused = send(tokens.first, id=create_unique_name("refused"), session=session, tool=service("pay"))
    sso_platform.call_api("POST", f"/v1/tools/{service('pay')}/disable", undo=True)
    send(tokens.second, session=session, tool=service("pay"), params={"note": "other"})
    sso_platform.wait_for_recorder()
    for query in ({"subject": subject}, {"email": FIRST.upper()}):
        assert [row["id"] for row in sso_platform.call_api("GET", "/v1/calls", session=session, **query)] == [
            refused["id"]
        ]
    diff = json.loads(sso_platform.run_cli("replay", "diff", "--session", session, "--json").stdout)
    assert [(change["id"], change["after"]["verdict"]) for change in diff["changes"]] == [(refused["id"], "allowed")]
    [row] = sso_platform.call_api(
        "POST", "/v1/redrive", {"filters": {"session": session, "email": FIRST}, "send": True}
    )
    assert row["outcome"] == "ok"
    assert sso_platform.call_api("GET", f"/v1/intents/{refused['id']}", key=tokens.first)["payload"]["email"] == FIRST
    [trace] = sso_platform.call_api("GET", "/v1/traces", id=refused["reach_id"])
    assert (trace["identity"]["subject"], trace["identity"]["groups"]) == (subject, ["support"])


async def submit_login_form(url, username, password):
    """Do what a browser does with `url`: follow it to Keycloak's form, and return to the client's callback."""
    async with httpx2.AsyncClient(follow_redirects=True, timeout=60, trust_env=False) as browser:
        page = await browser.get(url)
        action = html.unescape(re.search(r'<form [^>]*action="([^"]+)"', page.text)[1])
        # Keycloak's cookies are Secure. A browser sends them to loopback all the same, and httpx2 does not.
        cookies = "; ".join(f"{cookie.name}={cookie.value}" for cookie in browser.cookies.jar)
        await browser.post(action, data={"username": username, "password": password}, headers={"Cookie": cookies})


@pytest.mark.parametrize(("username", "path"), [("support-1", "/mcp"), ("support-2", "/mcp/direct")])
async def test_the_official_mcp_client_signs_in_and_the_backend_sees_its_user(sso_platform, username, path):
    env, url = sso_platform.stack.platform_environment, sso_platform.url + path
    client = RegisteredClient(issuer=env["REACH_OIDC__ISSUER"], client_id=sso_realm.AGENT_CLIENT)
    async with asyncio.TaskGroup() as browsers:

        async def open_url(login_url):
            browsers.create_task(submit_login_form(login_url, username, env["SSO_USER_PASSWORD"]))

        auth = BrowserAuth("test", server_settings={url: ServerSettings(client=client)}, open_url=open_url)
        async with (
            httpx2.AsyncClient(auth=auth, timeout=60, trust_env=False) as http_client,
            mcp.Client(streamable_http_client(url, http_client=http_client)) as host,
        ):
            call = ("call_tool", {"tool": "account.query"}) if path == "/mcp" else (export_name("account.query"), {})
            result = await host.call_tool(*call)
    assert not result.is_error, result.content
    assert result.structured_content["payload"]["username"] == username


async def test_mcp_keeps_users_apart(sso_platform, service, tokens):
    async with (
        connect_client(sso_platform, tokens.first) as first,
        connect_client(sso_platform, tokens.second) as second,
    ):
        arguments = {"tool": service("pay"), "params": {"note": "over MCP"}}
        results = [(await host.call_tool("call_tool", arguments)).structured_content for host in (first, second)]
        assert [result["payload"]["email"] for result in results] == [FIRST, SECOND]
        fetched = await second.call_tool("get_call", {"id": results[0]["id"], "wait_s": 0})
        assert fetched.structured_content["status"] == "pending"


def test_a_token_from_a_new_signing_key_is_accepted(sso_platform, service, tokens, send):
    component = {"providerId": "rsa-generated", "providerType": "org.keycloak.keys.KeyProvider"}
    with open_keycloak_admin(sso_platform) as admin:
        component |= {"name": create_unique_name("key"), "config": {"priority": [str(int(time.time()))]}}
        admin.post(f"/{sso_realm.REALM}/components", json=component).raise_for_status()
    new_token = fetch_user_token(sso_platform, "support-1", service.client_id)
    assert len({extract_compact(token.encode()).protected["kid"] for token in (new_token, tokens.first)}) == 2
    assert [send(token, tool=service("whoami"))["status"] for token in (new_token, tokens.first)] == ["ok", "ok"]


async def test_a_hub_that_starts_during_an_outage_uses_the_saved_keys(sso_platform, tokens):
    env = sso_platform.stack.platform_environment
    settings = OidcSettings(issuer=env["REACH_OIDC__ISSUER"], audience=sso_realm.AUDIENCE)
    # The running hub has saved its keys by the time that it accepts a token.
    sso_platform.call_api("POST", "/v1/intents", {"find": {}}, tokens.first)
    async with Redis.from_url(env["REACH_REDIS"]) as redis:
        keyring, prefix = Keyring(env["REACH_SECRET"]), sso_platform.topics.prefix
        provider = OidcProvider(settings, ssl.create_default_context(), keyring, redis, prefix)
        await provider.http.aclose()  # Any request to the provider now raises.
        assert (await provider.verify_token(tokens.first, settings.audience))["email"] == FIRST


def test_no_token_is_stored_and_an_assertion_is_only_on_the_intents_topic(sso_platform, service, tokens):
    assertion = sso_platform.call_api("POST", "/v1/assertions", {"token": tokens.first}, service.agent_key)["assertion"]
    with RawAgent(sso_platform, service.agent, service.agent_key) as agent:
        for fields in ({"tool": service("pay")}, {"tool": service("refund")}, {"misspelt": True}):
            body = {**fields, "assertion": assertion}
            sso_platform.call_api("POST", "/v1/intents", body, service.agent_key)
        unsigned = agent.encode_intent("unsigned", tool=service("pay"), assertion=assertion)
        agent.wait_for_dead_letter(agent.produce_intent(unsigned, headers=[]))
    assert find_tokens(sso_platform, [assertion], any_jwt=False) == {"topic intents"}
    assert_no_tokens(sso_platform, [tokens.first, tokens.second])
