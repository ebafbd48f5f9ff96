import json
import os
import re
from datetime import UTC, datetime, timedelta
from operator import itemgetter
from urllib.parse import quote, urlencode

import pytest
from playwright.async_api import expect

from integration.services.hub.console.axe import find_serious_violations
from integration.services.hub.console.browser_actions import confirm_action, open_path, press_button, submit_playground
from integration.services.hub.console.markup_connector import CARD, LONG_TOOL, MARKUP, SCHEDULED_AT
from support.automations import apply_sections, preserve_automations
from support.platform import create_unique_name, find_free_port
from support.raw_kafka import RawAgent
from support.waiting import wait_until

pytestmark = pytest.mark.asyncio(loop_scope="module")
LISTS = ["calls", "jobs", "plans", "approvals", "unknown", "connectors", "tools", "audit", "dead-letters", "budgets"]
LIST_PATHS = ["/", *(f"/console/{name}" for name in LISTS)]
FIND_CLIPPED_ELEMENTS = """() => Array.from(
        document.querySelectorAll("main :is(a, button, input, textarea, td, h1, h2, dd)"))
    .filter((element) => {
        const limit = element.closest(".card")?.getBoundingClientRect().right ?? innerWidth;
        return element.getBoundingClientRect().right > Math.min(limit, innerWidth) + 1;
    }).slice(0, 3).map((element) => element.outerHTML.slice(0, 150))"""


async def assert_markup_is_escaped(page, path=None, **query):
    """Assert that the page shows the markup as text, hides the card number, and has a restrictive CSP."""
    if path:
        response = await page.goto(f"{path}?{urlencode(query)}")
        assert response.headers["content-security-policy"].startswith(
            "default-src 'none'; style-src 'self'; img-src 'self'"
        )
    await expect(page.locator("main")).to_contain_text("<img data-planted")
    assert await page.locator("[data-planted], script:not([src])").count() == 0
    assert CARD not in await page.content()


async def test_the_overview_counts_calls_and_shows_lag(platform, connector, page, open_page):
    name, key = platform.create_agent(f"tool:{connector.service}.echo")
    for tool in ("echo", "echo", "echo", "stamp"):
        platform.call_api(
            "POST", "/v1/intents", {"tool": f"{connector.service}.{tool}", "params": {"note": "x"}}, key, wait=30
        )
    wait_until(lambda: platform.call_api("GET", "/v1/statistics", agent=name)["total"]["ended"] == 4)

    idle = create_unique_name("idle")
    connector.register_copy(idle, publish=True)
    _, idle_agent_key = platform.create_agent(f"resource:{idle}")
    for _ in range(3):
        intent = {"tool": f"{idle}.echo", "params": {"note": "x"}, "ttl_s": 5}
        platform.call_api("POST", "/v1/intents", intent, idle_agent_key, wait=0)

    await page.goto(f"/?agent={name}")
    await expect(page.locator(".figure b").first).to_have_text("4")
    await expect(page.locator(".figure b").nth(1)).to_have_text("75%")
    await expect(page.locator(".chart .successes rect").first).to_be_visible()
    await page.get_by_role("link", name=f"{connector.service}.echo").click()
    await expect(page.locator(".figure b").first).to_have_text("3")
    await expect(page.locator("#lag li").first).to_be_visible()

    # The list has only the largest lags, which other tests' stopped workers can fill. A team sees its own alone.
    page = await open_page(connector.add_administrator("viewer", idle))
    await page.goto("/")
    for _ in range(150):
        if f"3{idle}@1.0.0" in await page.locator("#lag li").all_text_contents():
            break
        await page.wait_for_timeout(200)
        await page.reload()
    else:
        pytest.fail("The unread invocations never showed as lag.")


async def test_a_trace_has_a_waterfall_and_hides_sensitive_values(connector, page):
    session = create_unique_name(MARKUP)
    call = connector.call_tool("echo", params={"note": MARKUP, "card": CARD}, session=session, user=MARKUP, text=MARKUP)
    connector.wait_for_status(call, "ok")
    await assert_markup_is_escaped(page, "/console/trace", id=session)
    await page.goto("/console/calls?" + urlencode({"session": session}))
    assert await page.get_by_label("Session", exact=True).input_value() == session
    assert await page.locator("[data-planted]").count() == 0
    await page.get_by_role("link", name=f"{connector.service}.echo").click()
    await assert_markup_is_escaped(page)
    await expect(page.locator("blockquote")).to_have_text(MARKUP)
    await expect(page.locator(".waterfall")).to_contain_text(
        re.compile("To the router.*In the platform.*In the tool", re.S)
    )
    await expect(page.locator(".waterfall rect.tool_ms")).to_be_visible()


async def test_markup_stays_text_in_lists_errors_and_dead_letters(platform, connector, page):
    connector.wait_for_status(connector.send_intent(tool=MARKUP), "no_match")
    with RawAgent(platform, connector.agent, connector.agent_key) as raw:
        offset = raw.produce_intent(raw.encode_intent(MARKUP, tool=MARKUP, params={"card": CARD}), headers=[])
    wait_until(lambda: any(letter["offset"] == offset for letter in platform.call_api("GET", "/v1/dead-letters")))
    await assert_markup_is_escaped(page, "/console/dead-letters")
    await assert_markup_is_escaped(page, "/console/calls", agent=connector.agent)
    await assert_markup_is_escaped(page, "/console/tools", q=connector.service)
    await assert_markup_is_escaped(page, f"/console/tools/{connector.service}.echo")
    await assert_markup_is_escaped(page, "/console/tools", release=MARKUP)
    await assert_markup_is_escaped(page, "/console/trace", id=MARKUP + "?")
    await assert_markup_is_escaped(page, "/", tool=MARKUP)
    await page.goto("/console/sign-in?" + urlencode({"link": MARKUP, "next": MARKUP}))
    assert await page.locator("[name=link]").input_value() == MARKUP


async def test_every_kind_of_call_and_tool_renders(platform, connector, page):
    """Templates fail on an undefined name, and each outcome or contract omits different fields."""
    calls = [
        (connector.send_intent(tool="no.such.tool"), "no_match"),
        (connector.send_intent(tool="order.get"), "denied"),
        (connector.call_tool("echo", params={}), "invalid"),
        (connector.call_tool("refuse"), "failed"),
        (connector.request_approval("big, and never decided"), "awaiting_approval"),
        (plan := connector.run_plan("echo", "lose"), "unknown"),
    ]
    for call, status in calls:
        response = await page.goto(f"/console/trace?id={connector.wait_for_status(call, status)['reach_id']}")
        assert response.status == 200, status
    await page.goto(f"/console/plan?id={plan['reach_id']}")
    await page.get_by_role("link", name="Settle").click()
    await expect(page.locator("h2")).to_contain_text(f"{connector.service}.lose")

    tool_ids = {row["tool"] for row in platform.call_api("GET", "/v1/tools") if row["service"].startswith("shop")}
    assert len(tool_ids) > 10
    for path in [*LISTS, *(f"tools/{tool_id}" for tool_id in tool_ids)]:
        assert (await page.request.get(f"/console/{path}")).status == 200, path

    for tool, verdict in (
        ("no.such.tool", "no match"),
        ("order.get", "denied"),
        (f"{connector.service}.echo", "invalid"),
    ):
        await page.goto(f"/console/playground?tool={tool}")
        await page.locator("[name=agent]").select_option(connector.agent)
        await press_button(page, "Run")
        await expect(page.locator("#verdict .badge, #result .badge")).to_have_text([verdict, verdict])


async def test_bad_input_gets_a_page_that_names_it(page):
    for path, status, message in (
        ("/console/calls?since=soon", 400, "is not a time"),
        ("/console/calls?agent=%00", 400, "agent"),
        ("/console/tools?page=0", 400, "page"),
        ("/console/trace?id=%00", 400, "one line of text"),
        ("/console/plan?id=%00", 404, "no write, job or plan"),
        ("/console/tools/no.such", 404, "no tool no.such"),
    ):
        assert (await page.goto(path)).status == status
        await expect(page.get_by_role("alert")).to_contain_text(message)


async def test_a_plan_is_drawn_with_its_compensation_and_can_be_resolved(connector, page):
    plan = connector.run_plan("stamp", "refuse", "pay")
    await assert_markup_is_escaped(page, "/console/plans", status="needs_attention")
    await page.get_by_role("link", name=plan["id"]).click()
    await assert_markup_is_escaped(page)
    await expect(page.locator(".node .name")).to_have_text(["stamp", "refuse", "pay", "undo pay"])
    await expect(page.locator(".node .state").nth(1)).to_have_text("failed")
    await expect(page.locator(".compensation .code")).to_have_text(f"{connector.service}.refuse")
    await expect(page.locator(".edge:not(.back)")).to_have_count(2)
    await confirm_action(page, page, "Mark as resolved")
    await expect(page.locator("h2 .badge")).to_have_text("compensated")
    await assert_markup_is_escaped(page, "/console/trace", id=connector.wait_for_status(plan, "failed")["reach_id"])
    await expect(page.locator(".waterfall")).to_contain_text(f"{connector.service}.stamp")


async def test_the_playground_scores_a_sentence_and_runs_it(platform, page):
    wait_until(
        lambda: (
            platform.call_api(
                "POST", "/v1/intents", {"text": "price of P-1003"}, platform.env["SHOP_AGENT_KEY"], wait=30
            )["status"]
            == "ok"
        ),
        150,
    )
    await page.goto("/console/playground")
    await page.locator("[name=agent]").select_option("shop_agent")
    await page.get_by_label("Sentence", exact=True).fill("how much does P-1003 cost?")
    await press_button(page, "Explain")
    await expect(page.locator("#verdict .badge")).to_have_text("allowed")
    await expect(page.locator("#scores tbody tr").first).to_contain_text("price.query")
    await expect(page.locator("#result")).to_contain_text("Nothing was called")
    await press_button(page, "Run")
    await expect(page.locator("#result pre")).to_contain_text('"currency"')


async def test_the_playground_reaches_drafts_and_masks_results(platform, connector, page):
    async def submit_form(button, tool, params):
        await submit_playground(page, connector.agent, button, tool=tool, params=params)

    await submit_form("Run", f"{connector.service}.echo", f'{{"note": "hi", "card": "{CARD}"}}')
    await expect(page.locator("#result pre")).to_contain_text('"card": "***"')
    assert CARD not in await page.locator(".halves").inner_text()
    assert await page.locator("[data-planted]").count() == 0

    await submit_form("Run", f"{connector.service}.pay", MARKUP)
    await expect(page.get_by_role("alert")).to_contain_text("not JSON")
    assert await page.locator("[name=params]").input_value() == MARKUP

    draft = create_unique_name("draft")
    tools = [connector.spec.tools[0].model_copy(update={"tool_id": f"{draft}.t{index:02}"}) for index in range(51)]
    platform.call_api(
        "PUT",
        "/v1/services",
        connector.spec.model_copy(update={"service_name": draft, "tools": tools}).model_dump(mode="json"),
    )
    await submit_form("Explain", f"{draft}.t00", '{"note": "hi"}')
    await expect(page.locator("#verdict .badge")).to_have_text("no match")
    await page.get_by_label("Include drafts").check()
    await press_button(page, "Explain")
    await expect(page.locator("#verdict .badge")).to_have_text("allowed")

    await page.goto(f"/console/tools?q={draft}")
    await expect(page.locator("tbody tr")).to_have_count(50)
    await page.get_by_role("link", name="Next").click()
    await expect(page.locator("tbody tr td:first-child a")).to_have_text([f"{draft}.t50"])
    platform.call_api("POST", f"/v1/releases/{draft}/retire")


async def test_the_playground_names_a_deny_rule_and_lists_no_revoked_agent(platform, connector, page):
    revoked, _ = platform.create_agent()
    platform.call_api("POST", f"/v1/principals/{revoked}/revoke", {})
    agent, _ = platform.create_agent(f"resource:{connector.service}", f"tool:{connector.service}.stamp;effect:deny")
    sentence = {"text": "Stamp a form, which cannot be undone", "explain": True, "agent": agent}
    wait_until(lambda: ".stamp@" in str(platform.call_api("POST", "/v1/intents", sentence, wait=30)), 150)
    await submit_playground(page, agent, "Explain", text=sentence["text"])
    await expect(page.get_by_role("row", name=f"{connector.service}.stamp@1.0.0")).to_contain_text("denied by the rule")
    assert revoked not in await page.locator("[name=agent] option").all_text_contents()


async def test_tool_search_finds_names_and_examples(connector, page):
    for words in ("Stock level", "库存"):
        await open_path(page, "/console/tools", q=f"{connector.service} {words}")
        await expect(page.locator("tbody td:first-child a")).to_have_text([f"{connector.service}.{LONG_TOOL}"])


async def test_a_bad_filter_keeps_the_form_and_the_console_path_opens_the_overview(page):
    await page.goto("/console/calls?since=soon&agent=a")
    await expect(page.get_by_label("Since")).to_have_value("soon")
    await page.goto("/console")
    await expect(page.locator("h1")).to_have_text("Overview")


async def test_filters_are_utc_and_the_overview_links_to_the_period_that_it_counts(platform, connector, page):
    call = connector.wait_for_status(connector.call_tool("echo", session=create_unique_name("zone")), "ok")
    until, address = f"{datetime.now(UTC) + timedelta(minutes=1):%Y-%m-%dT%H:%M:%S}", f"127.0.0.1:{find_free_port()}"
    with platform.create_process("hub", REACH_HUB__LISTEN=address, TZ="CST-8"):
        await open_path(page, f"http://{address}/console/calls", session=call["session"], until=until)
    await expect(page.locator("tbody tr")).to_have_count(1)

    await page.goto("/?since=24h")
    period_start = (await page.locator(".figure p").first.inner_text()).partition("since ")[2]
    await page.get_by_role("link", name="See these calls").click()
    assert f"{datetime.fromisoformat(await page.get_by_label('Since').input_value()):%b %d, %H:%M}" == period_start


async def test_the_waterfall_marks_the_stage_that_failed(connector, page):
    for call, stage in ((connector.call_tool("refuse"), "tool_ms"), (connector.call_tool("echo", params={}), None)):
        await open_path(page, "/console/trace", id=connector.wait_for_status(call, call["status"])["reach_id"])
        await expect(page.locator(".waterfall .badge")).to_have_text(call["status"])
        await expect(page.locator(".waterfall .failure")).to_have_class(re.compile(stage or "platform_ms|whole"))


async def test_an_empty_object_is_shown_as_a_dead_letter(platform, connector, page):
    with RawAgent(platform, connector.agent, connector.agent_key) as raw:
        offset = raw.produce_intent(b"{}", headers=[])
    wait_until(lambda: (offset, {}) in map(itemgetter("offset", "value"), platform.call_api("GET", "/v1/dead-letters")))
    await page.goto("/console/dead-letters")
    await expect(page.locator("tr", has_text=f"offset {offset},").locator("pre").first).to_have_text("{}")


async def test_a_team_sees_its_offline_connector_and_nothing_of_another_team(platform, connector, open_page):
    service = create_unique_name("team")
    key = connector.register_copy(service, publish=True)["key"]
    heartbeat = {"worker": MARKUP, "version": "1.0.0", "holding": 0, "faults": {f"{service}.echo": MARKUP}}
    page = await open_page(connector.add_administrator("operator", service))
    platform.call_api("POST", "/connector/heartbeat", heartbeat, key)
    await assert_markup_is_escaped(page, "/console/connectors")
    platform.call_api("POST", "/connector/heartbeat", heartbeat | {"faults": {}}, key)
    tile = page.get_by_role("link", name="offline connectors").locator("b")
    await page.goto("/")
    await expect(tile).to_have_text("0")
    platform.call_api("POST", "/connector/heartbeat", heartbeat | {"faults": {}, "leaving": True}, key)
    await page.goto("/")
    await expect(page.locator(".tiles b, #total-calls")).to_have_text(["0", "0", "0", "1", "0"])
    await page.goto("/console/tools")
    await expect(page.locator("tbody .badge.bad")).to_have_text(["no worker"])

    pending, unknown = connector.request_approval("big, of another team"), connector.call_tool("lose", "another team")
    for path in LIST_PATHS:
        assert connector.service not in await (await page.request.get(path)).text(), path
    for path in (
        f"approvals/review?id={pending['reach_id']}",
        f"settle?id={unknown['reach_id']}",
        f"cancel?id={pending['reach_id']}",
        f"tools/{connector.service}.pay/disable",
        f"connectors/{connector.service}@1.0.0/rollback?canary=0",
    ):
        assert (await page.request.get(f"/console/{path}")).status in (403, 404), path


@pytest.fixture
def automation(connector):
    """The name of a schedule whose calls are refused, and of a trigger that lacks its secret."""
    entry = {
        "name": create_unique_name("automation"),
        "agent": connector.agent,
        "tool": f"{connector.service}.{LONG_TOOL}",
    }
    schedule = entry | {"cron": "*/5 * * * * *", "time_zone": "America/Argentina/Buenos_Aires"}
    trigger = entry | {"source": {"webhook": {"secret_env": "UNSET_HOOK_SECRET"}}}
    with preserve_automations(connector.platform):
        apply_sections(connector.platform, {"schedules": [schedule], "triggers": [trigger]})
        yield entry["name"]


@pytest.mark.slow
async def test_every_page_is_accessible_fits_a_phone_and_offers_a_viewer_no_action(
    connector, automation, page, open_page
):
    """Set REACH_SCREENSHOTS to a directory in order to keep a screenshot of each page at each width."""
    service, note = connector.service, "big 客户要求退回两件商品的全部货款并且已经寄回了包裹 " + "X" * 70
    intent = {"user": "王小明", "session": "会话-" + "0123456789" * 6}
    rejected = connector.request_approval(note, **intent)
    decision = {"id": rejected["reach_id"], "approved": False, "reason": "金额与订单不符\n请先核对发票"}
    connector.platform.call_api("POST", "/v1/approvals", decision)
    pending = connector.request_approval(note, not_before=SCHEDULED_AT.isoformat(), **intent)
    job, plan = connector.schedule_job(), connector.run_plan("stamp", "lend", "book")
    read = connector.wait_for_status(connector.call_tool(LONG_TOOL, note, text="还有库存吗", **intent), "ok")
    connector.wait_for_status(plan, "unknown")
    connector.register_version("1.3.0")
    await submit_playground(
        page,
        connector.agent,
        "Run",
        tool=f"{service}.{LONG_TOOL}",
        params=json.dumps({"note": note}, ensure_ascii=False),
    )
    await expect(page.locator("#result pre")).to_be_visible()
    result_url = page.url
    await submit_playground(page, connector.agent, "Run", tool=f"{service}.stamp", params=json.dumps({"note": note}))
    await expect(page.locator("#effect")).to_be_visible()
    viewer_paths = {path.rpartition("/")[2] or "overview": path for path in LIST_PATHS} | {
        "overview": f"/?agent={connector.agent}",
        "tools": f"/console/tools?q={service}@1.0.0",
        "connectors": f"/console/connectors?q={service}",
        "calls": f"/console/calls?session={quote(intent['session'])}",
        "audit": f"/console/audit?reach_id={rejected['reach_id']}",
        "tool": f"/console/tools/{service}.{LONG_TOOL}",
        "trace": f"/console/trace?id={read['reach_id']}",
        "plan-trace": f"/console/trace?id={plan['reach_id']}",
        "plan": f"/console/plan?id={plan['reach_id']}",
        "review": f"/console/approvals/review?id={pending['reach_id']}",
    }
    connector.call_tool("pay", note, session="undo")
    paths = viewer_paths | {
        "cancel": f"/console/cancel?id={job['reach_id']}",
        "settle": f"/console/settle?id={plan['reach_id']}.book",
        "resolve": f"/console/repair?id={plan['reach_id']}&step=stamp&action=resolve",
        "undo": f"/console/undo?agent={connector.agent}&session=undo",
        "publish": f"/console/connectors/{service}@1.3.0/publish?canary=10",
        "disable": f"/console/tools/{service}.{LONG_TOOL}/disable",
        "schedules": "/console/schedules",
        "runs": f"/console/schedules/{automation}",
        "triggers": "/console/triggers",
        "pause": f"/console/triggers/{automation}/pause",
        "playground": result_url,
        "playground-write": page.url,
        "sign-in": "/console/sign-in",
        "error": "/console/tools/no.such",
    }
    faults = {}
    for name, path in paths.items():
        assert (await page.goto(path)).status == (404 if name == "error" else 200), name
        for width in (1280, 360):
            await page.set_viewport_size({"width": width, "height": 800})
            if directory := os.environ.get("REACH_SCREENSHOTS"):
                await page.screenshot(path=f"{directory}/{name}-{width}.png", full_page=True)
            faults[name, width] = await page.evaluate(FIND_CLIPPED_ELEMENTS)
        faults[name, "axe"] = await find_serious_violations(page)
    assert {key: found for key, found in faults.items() if found} == {}

    viewer_page = await open_page(connector.add_administrator("viewer", service))
    for path in viewer_paths.values():
        response = await viewer_page.request.get(path)
        main = (await response.text()).partition("<main")[2]
        assert (response.status, re.findall(r'(?<!View)…</(?:a|button)>|method="post"', main)) == (200, []), path
    connector.platform.call_api("POST", f"/v1/releases/{service}@1.3.0/retire")
