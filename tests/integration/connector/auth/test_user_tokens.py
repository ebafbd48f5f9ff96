"""Each user's own backend token, with a real Keycloak that accepts a refresh token only once, and two replicas."""

import asyncio
import base64
import html
import json
import re
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import psycopg
import pytest
from mcp import types

from reach.dev import sso_realm
from reach.dev.process import wait_all_ready
from reach.protocol.errors import Forbidden, InvalidInput, NotFound
from reach.protocol.token_encryption import decrypt_tokens, derive_private_key, export_public_key
from reach.runtime.hub_client import HubClient
from reach.storage.database import Database
from reach.storage.grants.administration import delete_expired_grants
from reach_agent import ReachClient
from reach_connector.tooling.conformance.target import find_target_service
from support.mcp_client import connect_client
from support.platform import create_unique_name
from support.sso import fetch_user_token
from support.teams import create_connector_team
from support.token_scan import assert_no_tokens
from support.waiting import wait_until

CLIENT_SECRET, ENCRYPTION_KEY, SHARED_TOKEN = (secrets.token_hex(16) for _ in range(3))
REFRESH_TOKEN_TYPE = "urn:ietf:params:oauth:token-type:refresh_token"
SHORT_LIFESPAN_S = 4


def read_claims(token):
    return json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))


class Browser(httpx2.Client):
    """Like a real browser, it sends Secure cookies to loopback."""

    def __init__(self, username, password):
        super().__init__(timeout=60, follow_redirects=True, event_hooks={"response": [self._unsecure_cookies]})
        self._login = {"username": username, "password": password}

    def _unsecure_cookies(self, _):
        for cookie in self.cookies.jar:
            cookie.secure = False

    def open_page(self, url):
        page = self.get(url)
        if form := re.search(r'<form id="kc-form-login"[^>]* action="([^"]+)"', page.text):
            return self.post(html.unescape(form[1]), data=self._login)
        return page


def find_provider_url(page):
    return html.unescape(re.search(r'id="continue" href="([^"]+)"', page.text)[1])


class Scenario:
    """A service with tools for token exchange and for consent, and an agent with two OAuth clients."""

    def __init__(self, team):
        self.team, self.platform, self.env = team, team.platform, team.platform.stack.platform_environment
        self.oidc_url = f"{self.env['REACH_OIDC__ISSUER']}/protocol/openid-connect"
        self.connector_client, self.agent_client, self.short_client = map(create_unique_name, ("erp", "agent", "short"))
        self.seen_tokens, self.rejected_tokens = set(), set()
        self.private_key = derive_private_key(ENCRYPTION_KEY, self.connector_client)
        team.backend.respond = self._respond

    def _respond(self, request):
        token = request.headers["Authorization"].removeprefix("Bearer ")
        if token == SHARED_TOKEN:
            return 200, {"by": "shared", "code": ""}
        self.seen_tokens.add(token)
        claims = read_claims(token)
        if token in self.rejected_tokens or claims["azp"] != self.connector_client:
            return 401, {"error": "invalid_token"}
        if request.action == "lost":
            return 500, {}
        return 200, {"by": claims["preferred_username"], "code": f"echo {token}"}

    def open_admin_client(self):
        return sso_realm.open_admin_client(self.oidc_url.partition("/realms")[0], self.env["SSO_ADMIN_PASSWORD"])

    def create_clients(self):
        clients = {client["clientId"]: client for client in sso_realm.build_realm("", "", CLIENT_SECRET)["clients"]}
        text = json.dumps([clients[sso_realm.CONNECTOR_CLIENT], clients[sso_realm.AGENT_CLIENT]])
        connector, agent = json.loads(text.replace(sso_realm.CONNECTOR_CLIENT, self.connector_client))
        connector["attributes"]["pkce.code.challenge.method"] = "S256"
        short = agent | {"clientId": self.short_client, "attributes": {"access.token.lifespan": str(SHORT_LIFESPAN_S)}}
        with self.open_admin_client() as admin:
            for client in (connector, agent | {"clientId": self.agent_client}, short):
                admin.post(f"/{sso_realm.REALM}/clients", json=client).raise_for_status()
        oauth_clients = {"kind": "agent", "oauth_clients": [self.agent_client, self.short_client]}
        self.platform.call_api("PATCH", f"/v1/principals/{self.team.agent}", oauth_clients)

    @contextmanager
    def rotate_refresh_tokens(self):
        def set_rotation(is_enabled):
            with self.open_admin_client() as admin:
                admin.put(f"/{sso_realm.REALM}", json={"revokeRefreshToken": is_enabled}).raise_for_status()

        set_rotation(True)
        try:
            yield
        finally:
            set_rotation(False)

    def start_replicas(self):
        team = self.team
        client = {
            "type": "oauth2",
            "on_behalf_of": "user",
            "token_url": f"{self.oidc_url}/token",
            "revocation_url": f"{self.oidc_url}/revoke",
            "client_id": self.connector_client,
            "client_secret_env": "ERP_SECRET",
            "encryption_key_env": "ERP_TOKEN_KEY",
        }
        exchange = client | {"params": {"requested_token_type": REFRESH_TOKEN_TYPE}}
        consent = client | {"authorization_url": f"{self.oidc_url}/auth", "scope": "profile"}
        path = team.register(
            "1.0.0",
            team.build_tool("shared"),
            team.build_tool("get", auth=exchange),
            team.build_tool("refund", auth=exchange, method="POST", effect="write"),
            team.build_tool("lost", auth=exchange, method="POST", effect="write", reconcile={"endpoint": "/lookup"}),
            team.build_tool("mail", auth=consent),
            team.build_tool("cached", auth=consent, cache_ttl_s=600),
            team.build_tool("send", auth=consent, method="POST", effect="write"),
            auth={"type": "bearer", "token_env": "ERP_TOKEN"},
            timeout_s=30,
        )
        env = {"ERP_SECRET": CLIENT_SECRET, "ERP_TOKEN_KEY": ENCRYPTION_KEY, "ERP_TOKEN": SHARED_TOKEN}
        wait_all_ready([team.start_worker(path, name, **env) for name in "ab"], 60)
        with team.generate_load(2, action="shared"):
            team.wait_until_served_by("a", "b")

    def sign_in(self, username, client=None):
        token = fetch_user_token(self.platform, username, client or self.agent_client)
        self.seen_tokens.add(token)
        return token

    def call(self, token, action, wait=60, **fields):
        intent = {"tool": f"{self.team.name}.{action}", **fields}
        return self.platform.call_api("POST", "/v1/intents", intent, key=token, wait=wait)

    def call_concurrently(self, token, action, count=16):
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(lambda _: self.call(token, action), range(count)))

    def open_browser(self, username):
        return Browser(username, self.env["SSO_USER_PASSWORD"])

    def give_consent(self, username):
        """Return the user's access token, and the id of their new grant."""
        token = self.sign_in(username)
        with self.open_browser(username) as browser:
            page = browser.open_page(self.call(token, "mail")["error"]["url"])
            assert "Access granted" in browser.open_page(find_provider_url(page)).text
        [grant] = [grant for grant in self.list_grants(token) if grant["type"] == "consent"]
        return token, grant["id"]

    def list_grants(self, key, **filters):
        return self.platform.call_api("GET", "/v1/grants", key=key, service=self.team.name, **filters)

    def run_sql(self, query, *arguments):
        with psycopg.connect(self.platform.env["REACH_POSTGRES"], autocommit=True) as connection:
            cursor = connection.execute(query, arguments)
            return cursor.fetchall() if cursor.description else None

    def decrypt_stored_tokens(self, grant_id):
        [(ciphertext,)] = self.run_sql("select tokens from grants where id = %s", grant_id)
        tokens = decrypt_tokens([self.private_key], grant_id, ciphertext)
        self.seen_tokens |= {tokens["access_token"], tokens["refresh_token"]}
        return tokens

    def is_active_at_provider(self, token):
        reply = httpx2.post(
            f"{self.oidc_url}/token/introspect",
            data={"token": token, "token_type_hint": "refresh_token"},
            auth=(self.connector_client, CLIENT_SECRET),
            timeout=60,
        )
        return reply.raise_for_status().json()["active"]


@pytest.fixture(scope="module")
def scenario(sso_platform, tmp_path_factory):
    with create_connector_team(sso_platform, tmp_path_factory.mktemp("team")) as team:
        scenario = Scenario(team)
        scenario.create_clients()
        scenario.start_replicas()
        with scenario.rotate_refresh_tokens():
            yield scenario


def get_denial(result):
    return result["status"], result.get("error", {}).get("code"), result.get("started")


def test_backend_sees_each_users_own_token_over_http_and_kafka(scenario):
    team, tokens = scenario.team, {name: scenario.sign_in(name) for name in ("support-1", "support-2")}
    for username, token in tokens.items():
        results = scenario.call_concurrently(token, "get", 4)
        assert [result.get("payload") for result in results] == [{"by": username, "code": "echo ***"}] * 4, results
    address, prefix = f"kafka://{team.settings.kafka}", team.settings.environment
    with ReachClient(address, key=team.agent_key, environment=prefix, url=scenario.platform.url) as client:
        result = client.begin(user_token=scenario.sign_in("finance")).invoke(f"{team.name}.get")
    assert result.payload["by"] == "finance"
    sent_headers = {request.headers["Authorization"] for request in team.backend.get_requests("get")}
    assert len(sent_headers) == 3 and not sent_headers & {f"Bearer {token}" for token in tokens.values()}


def test_shop_example_calls_the_erp_as_the_user(scenario):
    for username in ("support-1", "support-2"):
        token = scenario.sign_in(username, sso_realm.AGENT_CLIENT)
        result = scenario.platform.call_api("POST", "/v1/intents", {"tool": "account.query"}, key=token)
        assert result.get("payload") == {"username": username, "client": "shop-connector"}, result
        # The shop's agent may not call the scenario's service, so that service does not receive these tokens.
        assert not scenario.list_grants(token, agent="shop_agent")


@pytest.mark.parametrize("action", ["get", "refund", "mail"])
def test_call_without_a_verified_user_is_denied(scenario, action):
    request_count = len(scenario.team.backend.requests)
    result = scenario.call(scenario.team.agent_key, action, user="support-1")
    assert get_denial(result) == ("denied", "identity_required", False)
    assert len(scenario.team.backend.requests) == request_count


def test_job_plan_step_and_reconcile_lookup_use_the_users_token(scenario):
    token, name = scenario.sign_in("shop-operator"), scenario.team.name
    scenario.call(token, "get", background=True, id="job")
    assert scenario.platform.call_api("GET", "/v1/intents/job", key=token, wait=60)["payload"]["by"] == "shop-operator"

    steps = [{"id": "first", "tool": f"{name}.get"}, {"id": "second", "tool": f"{name}.send", "after": ["first"]}]
    result = scenario.platform.call_api("POST", "/v1/intents", {"steps": steps}, key=token)
    assert (result["saga"]["steps"]["first"], result["error"]["code"]) == ("done", "consent_required")
    assert result["error"]["url"].startswith(f"{scenario.platform.url}/consent/")

    assert scenario.call(token, "lost", id="lost")["status"] == "unknown"
    settled = wait_until(lambda: scenario.platform.call_api("GET", "/v1/intents/lost", key=token).get("payload"))
    assert settled["by"] == "shop-operator"


def test_approval_outlasts_the_users_access_token(scenario):
    platform, team = scenario.platform, scenario.team
    platform.call_api("POST", "/v1/policy", {"rule": f"agent:{team.agent};tool:{team.name}.refund;approval:required"})
    token = scenario.sign_in("guest", scenario.short_client)
    result = scenario.call(token, "refund", wait=0.3, id="late")
    [grant] = wait_until(lambda: scenario.list_grants(None, user="guest@example.com"))
    wait_until(lambda: scenario.run_sql("select id from grants where id = %s and tokens is not null", grant["id"]))
    wait_until(lambda: time.time() > read_claims(token)["exp"])
    # While the call waits, the refresh token is renewed before it can expire.
    first_tokens = scenario.decrypt_stored_tokens(grant["id"])
    scenario.run_sql("update grants set renew_at = now() where id = %s", grant["id"])
    wait_until(lambda: scenario.decrypt_stored_tokens(grant["id"]) != first_tokens)
    scenario.rejected_tokens.add(scenario.decrypt_stored_tokens(grant["id"])["access_token"])

    platform.call_api("POST", "/v1/approvals", {"id": result["reach_id"], "approved": True})

    # Fetched by the administrator: a request with a new token would give the connector another token to exchange.
    result = platform.call_api("GET", "/v1/intents/late", agent=team.agent, wait=60)
    assert result.get("payload") == {"by": "guest", "code": "echo ***"}, result


def test_only_the_user_who_asked_can_give_consent_and_the_same_id_then_runs(scenario):
    token = scenario.sign_in("support-1")
    denial = scenario.call(token, "send", id="letter")
    url = denial["error"]["url"]
    assert get_denial(denial) == ("denied", "consent_required", False) and url in denial["error"]["message"]
    # Enough to open the circuit breaker of a replica, and to roll back a canary, if they counted as failures.
    assert {result["error"]["url"] for result in scenario.call_concurrently(token, "mail")} == {url}
    query = "select sum(errors) from workers where service = %s having min(seen_at) > to_timestamp(%s)"
    denied_at = time.time() + 0.1
    [(error_count,)] = wait_until(lambda: scenario.run_sql(query, scenario.team.name, denied_at))
    assert error_count < 8

    with scenario.open_browser("support-1") as browser, scenario.open_browser("support-2") as other_browser:
        page = other_browser.open_page(url)
        assert page.status_code == 403 and "for another user" in page.text
        page = browser.open_page(url)
        assert f"The agent {scenario.team.agent} asks to use {scenario.team.name} as you" in page.text
        assert other_browser.open_page(find_provider_url(page)).status_code == 403
        assert "Access granted" in browser.open_page(find_provider_url(page)).text
        assert browser.open_page(url).status_code == 404

    assert scenario.call(token, "send", id="letter", attempt=2)["payload"]["by"] == "support-1"
    assert scenario.call(scenario.sign_in("support-2"), "mail")["error"]["url"] != url


def test_refusal_at_the_provider_and_an_expired_link_grant_nothing(scenario):
    token = scenario.sign_in("support-2")
    with scenario.open_browser("support-2") as browser:
        query = httpx2.URL(find_provider_url(browser.open_page(scenario.call(token, "mail")["error"]["url"]))).params
        page = browser.get(query["redirect_uri"], params={"state": query["state"], "error": "<b>access_denied"})
        assert page.status_code == 400 and "&lt;b&gt;access_denied" in page.text

        url = scenario.call(token, "mail")["error"]["url"]
        scenario.run_sql("update consent_links set expires_at = now() where id = %s", url.rpartition("/")[2])
        assert browser.open_page(url).status_code == 404
    assert scenario.call(token, "mail")["error"]["url"] != url


async def test_an_mcp_host_gets_consent_by_url_elicitation_and_the_write_then_runs_once(scenario):
    def follow_link(url):
        with scenario.open_browser("support-2") as browser:
            return browser.open_page(find_provider_url(browser.open_page(url))).text

    async def open_link(_, params):
        pages.append(asyncio.create_task(asyncio.to_thread(follow_link, params.url)))
        return types.ElicitResult(action="accept")

    token, pages = scenario.sign_in("support-2"), []
    write_count = len(scenario.team.backend.get_requests("send"))
    async with connect_client(scenario.platform, token, elicitation_callback=open_link) as client:
        result = await client.call_tool("call_tool", {"tool": f"{scenario.team.name}.send"})
    assert ["Access granted" in page for page in await asyncio.gather(*pages)] == [True]
    assert result.structured_content["payload"]["by"] == "support-2"
    assert len(scenario.team.backend.get_requests("send")) == write_count + 1
    for grant in scenario.list_grants(token):
        if grant["type"] == "consent":
            scenario.platform.call_api("DELETE", f"/v1/grants/{grant['id']}", key=token)


def test_replicas_refresh_once_and_a_lost_refresh_asks_for_consent_again(scenario):
    (token, grant_id), backend = scenario.give_consent("finance"), scenario.team.backend
    for _ in range(3):
        [(old_ciphertext,)] = scenario.run_sql("select tokens from grants where id = %s", grant_id)
        scenario.rejected_tokens.add(scenario.decrypt_stored_tokens(grant_id)["access_token"])
        start = len(backend.requests)
        assert {result["status"] for result in scenario.call_concurrently(token, "mail")} == {"ok"}
        sent_tokens = {request.headers["Authorization"].removeprefix("Bearer ") for request in backend.requests[start:]}
        assert sent_tokens - scenario.rejected_tokens == {scenario.decrypt_stored_tokens(grant_id)["access_token"]}
    assert {request.worker_name for request in backend.get_requests("mail")} == {"a", "b"}

    # The row as a replica leaves it if it dies after the provider's answer: a spent refresh token, and a lease.
    scenario.rejected_tokens.add(scenario.decrypt_stored_tokens(grant_id)["access_token"])
    crash = "update grants set tokens = %s, lease_nonce = 'dead', lease_expires_at = now() + '0.3 s' where id = %s"
    scenario.run_sql(crash, old_ciphertext, grant_id)
    wait_until(lambda: scenario.call(token, "mail")["status"] == "denied")
    assert get_denial(scenario.call(token, "send")) == ("denied", "consent_required", False)


def test_user_revokes_a_grant_in_every_replica_and_at_the_provider(scenario):
    platform, (token, grant_id) = scenario.platform, scenario.give_consent("viewer")
    assert {result["status"] for result in scenario.call_concurrently(token, "cached")} == {"ok"}
    refresh_token = scenario.decrypt_stored_tokens(grant_id)["refresh_token"]
    assert scenario.is_active_at_provider(refresh_token)
    assert {grant["email"] for grant in scenario.list_grants(token)} == {"viewer@example.com"}
    with pytest.raises(NotFound):
        platform.call_api("DELETE", f"/v1/grants/{grant_id}", key=scenario.sign_in("support-1"))

    assert grant_id in platform.run_cli("grant", "revoke", grant_id, "--user-token", token).stdout

    wait_until(lambda: {result["status"] for result in scenario.call_concurrently(token, "cached")} == {"denied"}, 10)
    wait_until(lambda: not scenario.is_active_at_provider(refresh_token))
    [record] = platform.call_api("GET", "/v1/audit", action="grant.revoke", subject=grant_id)
    assert record["actor"] == "user:viewer@example.com"


def test_team_revokes_an_exchanged_token_until_the_user_has_a_new_one(scenario):
    platform, team, token = scenario.platform, scenario.team, scenario.sign_in("admin")
    assert scenario.call(token, "get")["status"] == "ok"
    [grant] = scenario.list_grants(team.key, user="admin@example.com")
    other_team = {"kind": "admin", "name": create_unique_name("team"), "admin_role": "operator", "services": ["shop"]}
    other_key = platform.call_api("POST", "/v1/principals", other_team)["key"]
    assert scenario.list_grants(other_key) == []
    with pytest.raises(NotFound):
        platform.call_api("DELETE", f"/v1/grants/{grant['id']}", key=other_key)
    with pytest.raises(Forbidden):
        scenario.list_grants(team.agent_key)

    assert grant["id"] in platform.run_cli("grant", "revoke", "--user", "admin@example.com", key=team.key).stdout

    def get_denials():
        return set(map(get_denial, scenario.call_concurrently(token, "get", 8)))

    wait_until(lambda: get_denials() == {("denied", "sign_in_required", False)}, 10)
    assert scenario.call(scenario.sign_in("admin"), "get")["status"] == "ok"


def test_tokens_that_arrive_after_a_revocation_are_revoked_and_not_stored(scenario):
    (token, grant_id), team = scenario.give_consent("guest"), scenario.team
    refresh_token = scenario.decrypt_stored_tokens(grant_id)["refresh_token"]
    query = "select client, identity_key, version, tokens from grants where id = %s"
    [(client, identity_key, version, ciphertext)] = scenario.run_sql(query, grant_id)
    request = {"key": {"client": client, "agent": team.agent, "identity_key": identity_key}, "nonce": "a" * 32}
    lease = request | {"version": version, "duration_s": 30}
    assert team.call_api("POST", "/connector/grants/lease", lease) == {"version": version}
    assert team.call_api("POST", "/connector/grants/lease", lease | {"nonce": "b" * 32}) == {"version": None}
    # The state during the first redemption of a code, when the revocation finds no tokens to send to the provider.
    scenario.run_sql("update grants set tokens = null, input_token = 'none' where id = %s", grant_id)
    scenario.platform.call_api("DELETE", f"/v1/grants/{grant_id}", key=token)

    update = request | {"tokens": ciphertext, "expires_in_s": 60}
    assert team.call_api("POST", "/connector/grants/store", update) == {"version": None}
    wait_until(lambda: not scenario.is_active_at_provider(refresh_token))


@pytest.mark.parametrize("fields", [{"public_key": "A" * 43}, {"authorization_url": "https://[a"}])
def test_client_that_would_fail_for_each_user_is_refused(scenario, fields):
    client = {"id": "0" * 32, "public_key": export_public_key(scenario.private_key), **fields}
    with pytest.raises(InvalidInput, match="invalid public_key or authorization_url"):
        scenario.team.call_api("POST", "/connector/grants/sync", {"clients": [client]})


async def test_connector_verify_selects_no_per_user_read(scenario):
    hub = HubClient(scenario.team.settings, scenario.team.key)
    try:
        target = await find_target_service(hub, None, None, None)
    finally:
        await hub.close()
    assert [read.spec.tool_id for read in target.reads] == [f"{scenario.team.name}.shared"]


def test_no_token_is_readable_anywhere(scenario):
    assert scenario.call(scenario.sign_in("support-1"), "get")["status"] == "ok"
    for (grant_id,) in scenario.run_sql(
        "select id from grants where service = %s and tokens is not null", scenario.team.name
    ):
        scenario.decrypt_stored_tokens(grant_id)
    assert_no_tokens(scenario.platform, [*scenario.seen_tokens, CLIENT_SECRET, ENCRYPTION_KEY])


def test_expired_tokens_are_deleted(scenario):
    async def delete_expired_rows():
        async with Database(scenario.platform.env["REACH_POSTGRES"]) as database:
            await delete_expired_grants(database)

    for username in ("support-1", "support-2"):
        assert scenario.call(scenario.sign_in(username), "get")["status"] == "ok"
    # A recently revoked grant is kept until every replica has seen the revocation.
    expire = """update grants set tokens_expire_at = now(), input_expires_at = now(), revoked_at = null
        where service = %s and email = %s"""
    scenario.run_sql(expire, scenario.team.name, "support-2@example.com")
    asyncio.run(delete_expired_rows())
    emails = {row[0] for row in scenario.run_sql("select email from grants where service = %s", scenario.team.name)}
    assert "support-1@example.com" in emails and "support-2@example.com" not in emails
