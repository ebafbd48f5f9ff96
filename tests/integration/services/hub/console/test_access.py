import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.async_api import expect

from reach.services.hub.console.dependencies import CROSS_SITE_MESSAGE
from reach.services.hub.console.routes import PAGE_ROUTERS
from support.platform import find_free_port

pytestmark = pytest.mark.asyncio(loop_scope="module")
SIGN_IN = "/console/sign-in"


def list_page_paths(method):
    """Return the path of every console route with `method`, so that new routes are covered automatically."""
    routes = [route for router in PAGE_ROUTERS for route in router.routes if method in route.methods]
    return [
        re.sub(r"{\w+}", "x", route.path) for route in routes if not route.path.startswith((SIGN_IN, "/console/sso"))
    ]


async def get_form_token(page):
    await page.goto("/console/approvals")
    return await page.locator("[name=form_token]").first.input_value()


async def test_a_link_survives_prefetching_and_works_once_across_hubs(platform, open_page):
    (line,) = platform.run_cli("console").stdout.splitlines()
    link = line.split()[-1]
    previewer, page = await open_page(), await open_page()
    await previewer.goto(link)
    assert await previewer.context.cookies() == []

    other = f"127.0.0.1:{find_free_port()}"
    with platform.create_process("hub", REACH_HUB__LISTEN=other):
        await page.goto(link.replace(platform.url, f"http://{other}"))
        await page.get_by_role("button", name="Open the console").click()
        await expect(page.locator("h1")).to_have_text("Overview")
    (cookie,) = await page.context.cookies()
    assert (cookie["httpOnly"], cookie["sameSite"]) == (True, "Lax")
    assert platform.env["REACH_ADMIN_KEY"].split(".")[-1] not in cookie["value"] + link

    await previewer.get_by_role("button", name="Open the console").click()
    await expect(previewer.get_by_role("alert")).to_contain_text("has been used")
    assert await previewer.context.cookies() == []


async def test_every_page_requires_sign_in_and_then_redirects_back(platform, open_page):
    page = await open_page()
    for method in ("GET", "POST"):
        for path in list_page_paths(method):
            response = await page.request.fetch(path, method=method, max_redirects=0)
            assert (response.status, response.headers["location"].partition("?")[0]) == (303, SIGN_IN), path
    await page.goto("/console/tools?q=stock")
    admin_key = platform.env["REACH_ADMIN_KEY"]
    for key, message in ((admin_key + "0", "wrong"), (platform.env["SHOP_AGENT_KEY"], "requires the role viewer")):
        await page.get_by_label("Key").fill(key)
        await page.get_by_role("button").click()
        await expect(page.get_by_role("alert")).to_contain_text(message)
    await page.get_by_label("Key").fill(f" {admin_key} ")
    await page.get_by_role("button").click()
    await expect(page).to_have_url("/console/tools?q=stock")

    form = {"key": admin_key, "next": "//localhost/"}
    response = await page.request.post(SIGN_IN, form=form, max_redirects=0)
    assert response.headers["location"] == "/"


async def test_a_session_cannot_be_altered_and_ends_with_its_key_or_on_signing_out(platform, connector, open_page):
    name, key = connector.add_approver()
    page, other, copy = await open_page(key), await open_page(key), await open_page()
    (cookie,) = await page.context.cookies()

    async def is_accepted(value):
        await copy.context.add_cookies([cookie | {"value": value}])
        return (await copy.request.get("/console/approvals", max_redirects=0)).status == 200

    assert await is_accepted(cookie["value"])
    as_admin = platform.env["REACH_ADMIN_KEY"].split(".")[1:4] + cookie["value"].split(".")[3:]
    assert not await is_accepted(".".join(as_admin))
    assert not await is_accepted(platform.call_api("POST", "/v1/console/links")["path"].partition("=")[2])

    await page.goto("/")
    await page.get_by_role("button", name="Sign out").click()
    await expect(page.locator("h1")).to_have_text("Sign in")
    assert not await is_accepted(cookie["value"])

    await other.goto("/")
    await expect(other.locator("h1")).to_have_text("Approvals")
    platform.call_api("POST", f"/v1/principals/{name}/revoke", {})
    await other.reload()
    await expect(other.locator("h1")).to_have_text("Sign in")


async def test_an_approver_sees_only_the_approvals_page_and_their_own_calls(connector, open_page):
    pending = connector.request_approval()
    page = await open_page(connector.add_approver()[1])
    form = {"form_token": await get_form_token(page), "id": pending["reach_id"]}
    await expect(page.locator("aside nav a")).to_have_text(["Approvals"])
    assert pending["reach_id"] not in await page.content()
    for method, data in (("GET", None), ("POST", form)):
        for path in list_page_paths(method):
            if not re.match("/$|/console/?$|/console/(approvals|sign-out)", path):
                response = await page.request.fetch(path, method=method, form=data)
                assert (response.status, "for administrators" in await response.text()) == (403, True), path
    review_path = f"/console/approvals/review?id={pending['reach_id']}"
    decision = {"form_token": form["form_token"], "approved": "true"}
    assert (await page.request.get(review_path)).status == 404
    decision["expected_state"] = connector.get_entry(pending)["state_token"]
    assert (await page.request.post(review_path, form=decision)).status == 403
    assert connector.get_entry(pending)["status"] == "awaiting_approval"


async def test_every_form_needs_its_own_sessions_token_and_origin(platform, page, open_page):
    token, other_token = (
        await get_form_token(page),
        await get_form_token(await open_page(platform.env["REACH_ADMIN_KEY"])),
    )
    foreign = [{"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}]
    attempts = [("", {}), (other_token, {}), *((token, headers) for headers in foreign)]
    for path in list_page_paths("POST"):
        for sent_token, headers in attempts:
            response = await page.request.post(path, form={"form_token": sent_token}, headers=headers)
            assert (response.status, CROSS_SITE_MESSAGE in await response.text()) == (403, True), (path, headers)
    for headers in foreign:
        response = await page.request.post(SIGN_IN, form={"key": platform.env["REACH_ADMIN_KEY"]}, headers=headers)
        assert (response.status, "set-cookie" in response.headers) == (403, False)


async def test_a_page_on_another_port_cannot_approve_even_with_the_token(platform, connector, page):
    pending = connector.request_approval()
    html = f"""<form method=post action="{platform.url}/console/approvals/review?id={pending["reach_id"]}">
        <input name=approved value=true><input name=expected_state value={connector.get_entry(pending)["state_token"]}>
        <input name=form_token value={await get_form_token(page)}>
        <button>Go</button>"""

    class OtherOriginHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(html.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), OtherOriginHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            await page.goto(f"http://127.0.0.1:{server.server_port}/")
            await page.get_by_role("button").click()
            await expect(page.get_by_role("alert")).to_have_text(CROSS_SITE_MESSAGE)
        finally:
            server.shutdown()
    assert connector.get_entry(pending)["status"] == "awaiting_approval"
