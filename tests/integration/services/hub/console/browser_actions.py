"""What the console's tests do in a page."""

from urllib.parse import urlencode

from playwright.async_api import expect


async def open_path(page, path, **query):
    return await page.goto(f"{path}?{urlencode(query)}" if query else path)


async def press_button(scope, name):
    """Press a button with the keyboard, which a confirmation page accepts without its delay for clicks."""
    await scope.get_by_role("button", name=name, exact=True).press("Enter")


async def confirm_action(page, scope, link, button=None, reason=""):
    """Follow the action link `link` in `scope`, confirm it with `button`, and return the notice."""
    await scope.get_by_role("link", name=link).first.click()
    await page.get_by_label("Reason").fill(reason)
    await press_button(page, button or link)
    await expect(page.get_by_role("status")).to_be_visible()
    return page.get_by_role("status")


async def refresh_live_page(page):
    """Make the page's next refresh happen now. Needs `page.clock.install()`."""
    async with page.expect_response(lambda response: "reach-refresh" in response.request.headers):
        await page.clock.fast_forward(5000)


async def submit_playground(page, agent, button, **fields):
    await open_path(page, "/console/playground", tool=fields.pop("tool", ""))
    await page.locator("[name=agent]").select_option(agent)
    for name, value in fields.items():
        await page.locator(f"[name={name}]").fill(value)
    await press_button(page, button)


def locate_row(page, call):
    return page.locator(f"[id='{call['reach_id']}']")
