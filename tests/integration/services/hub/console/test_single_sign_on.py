"""Chromium and `reach login` sign in through a real Keycloak."""

import asyncio
import json
import re
import stat
import sys
from urllib.parse import parse_qs, urlsplit

import pytest
import pytest_asyncio
from playwright.async_api import expect

from integration.services.hub.test_end_users import create_oauth_client
from reach.dev.sso_realm import GROUP_MAPPINGS, install_group_mappings
from reach.protocol.errors import Unauthenticated
from support.platform import find_free_port
from support.sso import fetch_user_token
from support.token_scan import assert_no_tokens
from support.waiting import wait_until

pytestmark = pytest.mark.asyncio(loop_scope="module")
OTHER_SERVICE = "shop_reports"


@pytest.fixture(scope="module", autouse=True)
def group_mappings(sso_platform):
    if "keycloak" not in sso_platform.stack.workers:  # The stack installs them only for its own provider.
        install_group_mappings(sso_platform.url, sso_platform.env["REACH_ADMIN_KEY"])


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser, sso_platform):
    async with await browser.new_context(base_url=sso_platform.url) as context:
        yield await context.new_page()


async def submit_password(page, platform, username):
    await page.locator("#username").fill(username)
    await page.locator("#password").fill(platform.stack.platform_environment["SSO_USER_PASSWORD"])
    await page.locator("#kc-login").click()


async def sign_in(page, platform, username, path="/console/tools"):
    await page.goto(path)
    await page.get_by_role("link", name="single sign-on").click()
    await submit_password(page, platform, username)


async def disable_tool(platform, page, tool_id):
    """Submit the form that disables `tool_id`, whether or not a page offers it, and return the status."""
    form = {"form_token": await page.locator("[name=form_token]").first.input_value(), "reason": "A test."}
    form["expected_state"] = platform.call_api("GET", f"/v1/tools/{tool_id}")[0]["state_token"]
    return (await page.request.post(f"/console/tools/{tool_id}/disable", form=form, max_redirects=0)).status


def find_other_tool(platform):
    return next(row["tool"] for row in platform.call_api("GET", "/v1/tools") if not row["service"].startswith("shop@"))


async def test_a_viewer_sees_every_service_and_changes_nothing(sso_platform, page):
    await sign_in(page, sso_platform, "viewer")
    await expect(page).to_have_url("/console/tools")
    await expect(page.locator("body")).to_contain_text("viewer@example.com")
    await expect(page.locator("main")).to_contain_text(find_other_tool(sso_platform))
    assert await disable_tool(sso_platform, page, "shipping.track") == 403
    refusals = wait_until(
        lambda: sso_platform.call_api("GET", "/v1/audit", actor="admin:viewer@example.com", outcome="refused")
    )
    assert refusals[0]["actor_subject"]


async def test_a_team_operator_sees_and_operates_one_service_until_the_group_loses_its_role(sso_platform, page):
    other_tool = find_other_tool(sso_platform)
    await sign_in(page, sso_platform, "shop-operator")
    await expect(page.locator("main")).to_contain_text("shipping.track")
    paths = await page.locator("aside nav a").evaluate_all("links => links.map(link => link.pathname)")
    assert "/console/audit" in paths
    for path in paths:
        response = await page.request.get(path)
        assert response.status == 200 or path == "/console/playground", path
        assert not re.search(f"{other_tool}|{OTHER_SERVICE}", await response.text()), path

    assert await disable_tool(sso_platform, page, other_tool) == 403
    assert await disable_tool(sso_platform, page, "shipping.track") == 303
    sso_platform.call_api("POST", "/v1/tools/shipping.track/disable", undo="true")
    assert (
        sso_platform.call_api("GET", "/v1/audit", action="tool.disable")[0]["actor"]
        == "admin:shop-operator@example.com"
    )

    sso_platform.call_api("DELETE", "/v1/groups", group="shop-operators")
    await page.reload()
    sso_platform.call_api(
        "PUT", "/v1/groups", next(item for item in GROUP_MAPPINGS if item["group"] == "shop-operators")
    )
    await expect(page.locator("h1")).to_have_text("Sign in")


async def test_approvals_traces_and_filters_show_the_verified_user(sso_platform, page):
    agent, _ = sso_platform.create_agent("tool:stock.reserve;approval:required")
    client_id = create_oauth_client(sso_platform)
    sso_platform.run_cli("agent", "set", agent, "--oauth-client", client_id)
    intent = {"tool": "stock.reserve", "params": {"sku": "P-1001", "quantity": 1}, "background": True}
    token = fetch_user_token(sso_platform, "support-1", client_id)
    reach_id = sso_platform.call_api("POST", "/v1/intents", intent, token, wait=30)["reach_id"]
    wait_until(lambda: sso_platform.call_api("GET", "/v1/calls", agent=agent))
    await page.request.post("/console/sign-in", form={"key": sso_platform.env["REACH_ADMIN_KEY"]})
    for path in ("approvals/review", "trace"):
        await page.goto(f"/console/{path}?id={reach_id}")
        await expect(page.locator("dt:text-is('Verified user') + dd")).to_have_text("support-1@example.com")
    for email, row_count in (("support-1@example.com", 1), ("support-2@example.com", 0)):
        await page.goto(f"/console/calls?agent={agent}&email={email}")
        await expect(page.get_by_role("row", name="support-1@example.com")).to_have_count(row_count)
    sso_platform.call_api("POST", "/v1/ledger/cancel", {"id": reach_id})


async def test_a_person_with_no_role_is_refused(sso_platform, page):
    await sign_in(page, sso_platform, "guest")
    await expect(page.get_by_role("alert")).to_contain_text("No group of guest@example.com has a role")
    assert (await page.request.get("/console/approvals", max_redirects=0)).status == 303


async def test_another_hub_starts_the_flow_and_a_callback_with_another_state_is_refused(sso_platform, page):
    address = f"127.0.0.1:{find_free_port()}"
    with sso_platform.create_process("hub", REACH_HUB__LISTEN=address):
        response = await page.request.get(f"http://{address}/console/sso", max_redirects=0)
    provider_url = response.headers["location"]
    query = parse_qs(urlsplit(provider_url).query)
    assert (query["code_challenge_method"], bool(query["nonce"])) == (["S256"], True)
    response = await page.request.get("/console/sso/callback?code=x&state=other")
    assert (response.status, "did not start in this browser" in await response.text()) == (401, True)
    response = await page.request.get(f"/console/sso/callback?code=x&state={query['state'][0]}")
    assert (response.status, "invalid_grant" in await response.text()) == (401, True)

    await page.goto(provider_url)
    await submit_password(page, sso_platform, "finance")
    await expect(page.locator("h1")).to_have_text("Approvals")


async def test_login_stores_a_private_credential_that_logout_ends(sso_platform, page, tmp_path):
    environment = sso_platform.build_environment("reach.agent.unused", XDG_STATE_HOME=str(tmp_path))
    environment = {name: value for name, value in environment.items() if not name.startswith("REACH_OIDC")}

    async def start_command(*arguments):
        pipes = dict.fromkeys(("stdin", "stdout"), asyncio.subprocess.PIPE)
        return await asyncio.create_subprocess_exec(sys.executable, "-m", "reach", *arguments, env=environment, **pipes)

    async def run_command(*arguments):
        return (await (await start_command(*arguments)).communicate())[0].decode()

    login = await start_command("login", "--no-browser")
    async with asyncio.timeout(120):
        await login.stdout.readline()
        await page.goto((await login.stdout.readline()).decode().strip())
        await submit_password(page, sso_platform, "shop-operator")
        code = await page.get_by_label("Code").input_value()
        with pytest.raises(Unauthenticated, match="another `reach login`"):
            sso_platform.call_api("POST", "/v1/login", {"code": code, "verifier": "another"})
        output, _ = await login.communicate(f"{code}\n".encode())
    assert "as shop-operator@example.com (operator for shop), for 60 minutes" in output.decode()
    assert (await page.request.get("/console/tools", max_redirects=0)).status == 303

    [path] = (tmp_path / "reach/logins").iterdir()
    credential = json.loads(path.read_text())["credential"]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert {row["service"] for row in json.loads(await run_command("tools", "list", "--json"))} == {"shop@1.0.0"}
    await run_command("logout")
    assert not path.exists()
    with pytest.raises(Unauthenticated, match="has ended"):
        sso_platform.call_api("GET", "/v1/whoami", key=credential)

    intent = {"tool": "inventory.stock.query", "params": {"sku": "P-1000"}}
    sso_platform.call_api("POST", "/v1/intents", intent, sso_platform.env["SHOP_AGENT_KEY"])
    assert_no_tokens(sso_platform, [credential, code])
