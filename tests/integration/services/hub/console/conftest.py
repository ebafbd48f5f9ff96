import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from integration.services.hub.console.chromium import OFFLINE_FLAGS, find_chromium
from integration.services.hub.console.markup_connector import MarkupConnector

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def connector(platform, tmp_path_factory):
    connector = MarkupConnector(platform, tmp_path_factory.mktemp("connector"))
    with platform.create_process("connector", "run", connector.path, key=connector.key):
        yield connector


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=find_chromium(playwright), args=OFFLINE_FLAGS)
        yield browser
        await browser.close()


@pytest_asyncio.fixture(loop_scope="module")
async def open_page(browser, platform):
    """Opens a page in a new browser profile, signed in if given a key. A CSP violation fails the test."""
    contexts, violations = [], []

    async def new_page(key=None, **options):
        contexts.append(await browser.new_context(base_url=platform.url, **options))
        if key:
            await contexts[-1].request.post("/console/sign-in", form={"key": key}, max_redirects=0)
        page = await contexts[-1].new_page()
        page.on("console", lambda line: "Content Security Policy" in line.text and violations.append(line.text))
        return page

    yield new_page
    for context in contexts:
        await context.close()
    assert violations == []


@pytest_asyncio.fixture(loop_scope="module")
async def page(open_page, platform):
    return await open_page(platform.env["REACH_ADMIN_KEY"])
