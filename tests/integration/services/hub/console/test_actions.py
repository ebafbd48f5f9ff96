"""An action applies only to the object and the state that the person saw, and reports what it did."""

import json
import re

import pytest
from playwright.async_api import expect

from integration.services.hub.console.browser_actions import (
    confirm_action,
    locate_row,
    open_path,
    press_button,
    refresh_live_page,
    submit_playground,
)
from integration.services.hub.console.markup_connector import CARD, MARKUP, SCHEDULED_AT
from support.platform import create_unique_name, find_free_port
from support.waiting import wait_until

pytestmark = pytest.mark.asyncio(loop_scope="module")


def list_audit_actions(platform, **filters):
    return [row["action"] for row in platform.call_api("GET", "/v1/audit", **filters)]


async def get_center(locator):
    await locator.scroll_into_view_if_needed()
    box = await locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


async def post_confirmation(page, base_url="", **fields):
    """Post the confirmation form once without following the reply, as the first click of a double click does."""
    form = await page.locator("form.confirm").evaluate("(form) => Object.fromEntries(new FormData(form))")
    action = await page.locator("form.confirm").get_attribute("action")
    response = await page.request.post(base_url + action, form=form | fields, max_redirects=0)
    assert response.status == 303


async def test_a_slow_double_click_approves_only_the_call_that_was_read(connector, open_page):
    calls = [connector.request_approval(f"big {index}") for index in range(3)]
    page = await open_page(connector.add_approver(connector.role)[1])
    await page.goto("/console/approvals")
    await expect(page.locator("main button")).to_have_count(0)
    await locate_row(page, calls[2]).get_by_role("link", name="Review").click()
    approve = page.get_by_role("button", name="Approve")
    # Restarting and pausing the animation holds the page in its first moments, however slow the machine is.
    await approve.evaluate(
        """(button) => {
            button.style.animation = "none"; button.offsetHeight; button.style.animation = "";
            button.getAnimations()[0].pause();
        }"""
    )
    center = await get_center(approve)
    await page.mouse.click(*center)
    await approve.evaluate("(button) => button.getAnimations()[0].finish()")
    assert connector.get_entry(calls[2])["status"] == "awaiting_approval"
    await page.mouse.click(*center)
    await expect(page.get_by_role("status")).to_contain_text(f"Approved {connector.service}.pay ({calls[2]['id']})")
    await page.mouse.click(*center)
    connector.wait_for_status(calls[2], "ok")
    assert [connector.get_entry(call)["status"] for call in calls[:2]] == ["awaiting_approval"] * 2


async def test_a_refresh_moves_no_row_and_keeps_focus_and_scrolling(connector, page):
    jobs = [connector.schedule_job() for _ in range(6)]
    await page.set_viewport_size({"width": 1280, "height": 320})
    await page.clock.install()
    await page.goto("/console/jobs?status=queued")
    cancel = locate_row(page, jobs[1]).get_by_role("link", name="Cancel")
    await cancel.focus()
    center = await get_center(cancel)
    await page.mouse.move(*center)
    scroll_y = await page.evaluate("scrollY")
    newest = connector.schedule_job()
    connector.platform.call_api("POST", "/v1/ledger/cancel", {"id": jobs[5]["reach_id"]})
    await refresh_live_page(page)
    await expect(page.locator("#refresh-status")).to_contain_text("This list has changed")
    await expect(locate_row(page, jobs[5])).to_have_class("stale")
    await expect(cancel).to_be_focused()
    assert await page.evaluate("scrollY") == scroll_y > 0

    await page.mouse.click(*center)
    await expect(page.locator("#effect")).to_contain_text(jobs[1]["id"])
    await press_button(page, "Cancel the job")
    await expect(page.get_by_role("status")).to_contain_text("Canceled")
    await expect(page).to_have_url("/console/jobs?status=queued")
    assert [connector.get_entry(job)["status"] for job in (jobs[1], newest)] == ["canceled", "queued"]


async def test_a_job_shows_its_schedule_and_keeps_its_progress_when_canceled(connector, page):
    scheduled, job = connector.schedule_job(), connector.call_tool("crawl", params={}, wait=0)
    wait_until(lambda: connector.get_entry(connector.wait_for_status(job, "running"))["progress"])
    await page.clock.install()
    await page.goto("/console/jobs")
    await expect(locate_row(page, scheduled)).to_contain_text(f"Scheduled for {SCHEDULED_AT:%Y-%m-%d %H:%M:%S} UTC")
    row = locate_row(page, job)
    await expect(row).to_contain_text(f"2,469,000 of 3,292,000 {MARKUP}")
    await expect(row.locator(".bar rect").last).to_have_attribute("width", "75.0%")
    await expect(await confirm_action(page, row, "Cancel", "Cancel the job", "Wrong site")).to_contain_text("to stop")
    connector.wait_for_status(job, "canceled")
    await refresh_live_page(page)
    await expect(row.locator(".badge")).to_have_text("canceled")
    await expect(row).to_contain_text("2,469,000 of 3,292,000")
    assert await page.locator("[data-planted]").count() == 0


async def test_canceling_ended_work_is_refused_and_not_audited(platform, connector, page):
    pending = connector.request_approval("big, and ended")
    await open_path(page, "/console/cancel", id=pending["reach_id"])
    platform.call_api("POST", "/v1/approvals", {"id": pending["reach_id"], "approved": True})
    connector.wait_for_status(pending, "ok")
    await press_button(page, "Cancel the call")
    await expect(page.get_by_role("alert")).to_contain_text("has changed since you read it")
    await expect(page.locator("#refusal")).to_contain_text("already ended, with the status ok")
    await expect(page.get_by_role("status")).to_have_count(0)
    command = platform.run_cli("jobs", "cancel", pending["reach_id"], check=False)
    assert (command.returncode, "Nothing was canceled" in command.stderr) == (1, True)
    assert list_audit_actions(platform, reach_id=pending["reach_id"]) == ["approve"]


async def test_a_repeated_approval_succeeds_once_also_across_hubs(platform, connector, page):
    pending, other_hub = connector.request_approval("big, twice"), f"127.0.0.1:{find_free_port()}"
    await open_path(page, "/console/approvals/review", id=pending["reach_id"])
    with platform.create_process("hub", REACH_HUB__LISTEN=other_hub):
        await post_confirmation(page, f"http://{other_hub}", approved="true")
        await press_button(page, "Approve")
        await expect(page.get_by_role("status")).to_contain_text(re.compile("Approved .* was a repeat"))

        await submit_playground(page, connector.agent, "Explain", tool=f"{connector.service}.stamp")
        await expect(page.locator("#verdict")).to_be_visible()
        await page.goto(page.url.replace(platform.url, f"http://{other_hub}"))
        await expect(page.locator("#verdict .badge")).to_have_text("invalid")
    connector.wait_for_status(pending, "ok")
    assert list_audit_actions(platform, reach_id=pending["reach_id"]) == ["approve"]


async def test_an_approver_sees_the_schedule_the_plan_and_earlier_decisions_without_scripts(connector, open_page):
    name, key = connector.add_approver(connector.role)
    page = await open_page(key, java_script_enabled=False, viewport={"width": 360, "height": 740})
    note, reason = f"big \u202e12 {MARKUP}", "\n".join(["重复退款"] * 400)  # 1,999 characters, and 2,398 with CRLF.
    rejected = connector.request_approval(note, user=MARKUP, session="first")
    await page.goto("/console/approvals")
    await expect(await confirm_action(page, locate_row(page, rejected), "Review", "Reject", reason)).to_contain_text(
        "Rejected"
    )
    assert connector.get_entry(rejected)["approval"]["reason"] == reason

    repeated = connector.request_approval(note, user=MARKUP, session="second", not_before=SCHEDULED_AT.isoformat())
    await open_path(page, "/console/approvals/review", id=repeated["reach_id"])
    await expect(page.locator("pre")).to_contain_text(r"big \u202e12")
    await expect(page.locator(".decisions")).to_contain_text(re.compile(f"rejected by {name} .*重复退款"))
    await expect(page.locator("#effect")).to_contain_text(f"not before {SCHEDULED_AT:%Y-%m-%d}")

    steps = [
        {"id": "look", "tool": f"{connector.service}.echo", "params": {"note": "a", "card": CARD}},
        {"id": "pay", "tool": f"{connector.service}.pay", "params": {"note": "big step"}},
        {"id": "recheck", "tool": f"{connector.service}.echo", "params": {"note": "later", "card": CARD[::-1]}},
    ]
    plan = connector.wait_for_status(connector.send_intent(0.1, steps=steps, mode="sequential"), "awaiting_approval")
    await open_path(page, "/console/approvals/review", id=f"{plan['reach_id']}.pay")
    await expect(page.locator("#steps .badge")).to_have_text(["done", "awaiting approval", "pending"])
    await expect(page.locator(".decisions")).to_have_count(0)
    assert not re.search(f"{CARD}|{CARD[::-1]}", await page.content())


async def test_an_administrator_is_not_offered_approval_of_their_own_call(connector, page):
    own = connector.request_approval("big, and mine", user="admin")
    await page.goto("/console/approvals")
    await expect(locate_row(page, own)).to_contain_text("someone else must decide it")
    await locate_row(page, own).get_by_role("link", name="View").click()
    await expect(page.locator("#refusal")).to_contain_text("someone else must decide it")
    await expect(page.locator("main button")).to_have_count(0)


async def test_a_settlement_is_checked_against_returns_and_the_compensation(platform, connector, page):
    plan = connector.run_plan("book")
    await open_path(page, "/console/plan", id=plan["reach_id"])
    await page.get_by_role("link", name="Settle").click()
    await page.get_by_label("It happened").check()
    await page.get_by_label("Reason").fill("Found in the ERP")
    for payload, message in (("", "takes note from result.booking"), ('{"booking": 7}', "payload.booking does not")):
        await page.get_by_label("Payload").fill(payload)
        await press_button(page, "Settle")
        await expect(page.get_by_role("alert")).to_contain_text(message)
    await expect(page.get_by_label("Reason")).to_have_value("Found in the ERP")
    command = platform.run_cli("settle", f"{plan['reach_id']}.book", "--happened", check=False)
    assert (command.returncode, "result.booking" in command.stderr) == (1, True)
    await page.get_by_label("Payload").fill(json.dumps({"booking": "B-7", "card": CARD}))
    await press_button(page, "Settle")
    await expect(page.get_by_role("status")).to_contain_text("it happened")
    wait_until(lambda: connector.get_entry(plan)["saga"]["state"] == "compensated")

    await page.goto("/console/audit")
    await page.get_by_label("Reach id").fill(f"{plan['reach_id']}.book")
    await press_button(page, "Filter")
    row = page.locator("tbody tr")
    await expect(row).to_have_count(1)
    await expect(row).to_contain_text(re.compile(f'{connector.agent}.*"booking": "B-7".*Found in the ERP', re.S))
    assert CARD not in await page.content()
    await row.get_by_role("link", name=f"{connector.service}.book").click()
    await expect(page.locator("h1")).to_have_text("Trace")


async def test_an_action_returns_to_its_tab_and_page(connector, page):
    oldest = connector.schedule_job()
    for _ in range(49):
        connector.call_tool("crawl", params={}, not_before=SCHEDULED_AT.isoformat(), wait=0)
    connector.schedule_job()

    def is_on_second_page():
        jobs = connector.platform.call_api("GET", "/v1/ledger", kind="job", status="queued", limit=100)
        return oldest["reach_id"] in [job["reach_id"] for job in jobs[50:]]

    wait_until(is_on_second_page)
    await page.goto("/console/jobs?status=queued&page=2")
    await confirm_action(page, locate_row(page, oldest), "Cancel", "Cancel the job")
    await expect(page).to_have_url("/console/jobs?status=queued&page=2")


async def test_a_write_is_settled_as_not_happened(connector, page):
    lost = connector.call_tool("lose")
    await page.goto("/console/unknown")
    await locate_row(page, lost).get_by_role("link", name="Settle").click()
    await page.get_by_label("It did not happen").check()
    await press_button(page, "Settle")
    await expect(page.get_by_role("status")).to_contain_text("it did not happen")
    assert connector.get_entry(lost)["status"] == "failed"


async def test_resolving_asks_first_and_closes_the_unknown_compensation(platform, connector, page):
    plan = connector.run_plan("lend", "refuse", "stamp")
    await open_path(page, "/console/plan", id=plan["reach_id"])
    await expect(page.locator(".node .state")).to_have_text(["done", "undo unknown", "failed", "not run"])
    await page.get_by_role("link", name="Mark as resolved").click()
    await expect(page.locator("#effect")).to_contain_text("cannot be undone")
    assert connector.get_entry(plan)["saga"]["state"] == "needs_attention"
    await press_button(page, "Mark as resolved")
    await expect(page.locator(".node .state")).to_have_text(["done", "resolved", "failed", "not run"])
    await page.goto("/console/unknown")
    assert plan["reach_id"] not in await page.content()


async def test_a_plan_page_follows_a_retry_that_fails_again(connector, page):
    plan = connector.run_plan("pay", "refuse")
    await page.clock.install()
    await open_path(page, "/console/plan", id=plan["reach_id"])
    notice = await confirm_action(page, page, "Retry")
    await expect(notice).to_contain_text("Started a retry")
    wait_until(lambda: connector.get_entry(plan)["saga"]["steps"]["pay"] == "undo_failed")
    await page.clock.fast_forward(7000)
    await expect(page.locator(".compensation .state")).to_have_text("undo failed")
    await expect(notice).to_have_count(0)
    await confirm_action(page, page, "Mark as resolved")
    await expect(page.locator(".node .state")).to_have_text(["done", "resolved", "failed"])


async def test_a_notice_appears_once(connector, page):
    await page.goto(f"/console/tools/{connector.service}.stamp")
    await expect(await confirm_action(page, page, "Disable")).to_contain_text("Disabled")
    assert connector.call_tool("stamp")["status"] != "ok"
    await expect(await confirm_action(page, page, "Enable")).to_contain_text("Enabled")
    assert connector.call_tool("stamp")["status"] == "ok"
    await page.go_back()
    await expect(page.locator("#refusal")).to_contain_text("already enabled")
    await page.go_back()
    await expect(page.get_by_role("link", name="Disable")).to_be_visible()
    await expect(page.get_by_role("status")).to_have_count(0)


async def test_publication_shows_real_shares_and_a_rollback_needs_an_earlier_version(platform, connector, page):
    service = create_unique_name("rollout")
    for version in ("1.1.0", "1.0.0", "1.2.0", "2.0.0"):
        connector.register_copy(service, version, publish=version == "1.1.0")
    stable, canary = (page.locator(f"[id='{service}@{version}']") for version in ("1.1.0", "1.2.0"))
    await open_path(page, "/console/connectors", q=service)
    for version, warning in (
        ("1.0.0", "no traffic: the newer 1.1.0"),
        ("2.0.0", "no traffic: callers use major version 1"),
        ("1.2.0", "No worker runs"),
    ):
        await press_button(page.locator(f"[id='{service}@{version}']"), "Canary…")
        await expect(page.locator(".banner.warn").first).to_contain_text(warning)
        await press_button(page, "Publish")
        await expect(page.get_by_role("status")).to_contain_text(warning)
    shares = ["no traffic, canary set to 10%", "10% of sessions, canary set to 10%", "90% of sessions"]
    await expect(page.locator(".share")).to_have_text([*shares, shares[0]])

    await expect(stable.get_by_role("link", name="Roll back")).to_have_count(0)
    command = platform.run_cli("rollback", f"{service}@1.1.0", check=False)
    assert (command.returncode, "needs an earlier version" in command.stderr) == (1, True)

    await canary.get_by_role("link", name="Roll back").click()
    platform.call_api("POST", f"/v1/releases/{service}@1.2.0/publish", {"canary": 50})
    await press_button(page, "Roll back")
    await expect(page.get_by_role("alert")).to_contain_text("has changed since you read it")
    await expect(page.locator("#shares tbody tr").nth(1)).to_have_text(re.compile(r"1.2.0\s*50%\s*0%"))
    await post_confirmation(page)
    await press_button(page, "Roll back")
    await expect(page.get_by_role("status")).to_contain_text(re.compile("Rolled back .* was a repeat"))
    await expect(stable).to_contain_text("100% of sessions")
    assert list_audit_actions(platform, service=service).count("rollback") == 1


async def test_the_playground_confirms_a_write_and_never_repeats_it(platform, connector, page):
    tool = f"{connector.service}.pay"
    await submit_playground(page, connector.agent, "Run", tool=f"{tool}@1.0.0", params='{"note": "once"}')
    await expect(page.locator("#effect")).to_contain_text(f"runs the write {tool}")
    await page.get_by_label("Reason").fill("Smoke test")
    await post_confirmation(page, action="confirm")
    await press_button(page, "Run the write")
    await expect(page.locator("#result pre")).to_have_text("1")

    trace_url = await page.get_by_role("link", name="Trace", exact=True).get_attribute("href")
    await page.get_by_role("link", name="Trace", exact=True).click()
    await page.go_back()
    await expect(page.locator("#result pre")).to_have_text("1")
    await page.get_by_label("Sentence", exact=True).fill("is P-1000 in stock?")
    await press_button(page, "Run")
    await expect(page.get_by_role("alert")).to_contain_text("both a sentence and a tool")
    assert connector.call_tool("pay", "once")["payload"] == 2
    records = platform.call_api("GET", "/v1/audit", reach_id=trace_url.partition("=")[2])
    assert [(row["action"], row["reason"]) for row in records] == [("playground.run", "Smoke test")]


async def test_the_playground_uses_a_draft_only_on_request_and_says_so(platform, connector, page):
    connector.register_version("1.2.0")
    await submit_playground(page, connector.agent, "Run", tool=f"{connector.service}.echo", params='{"note": "hi"}')
    await expect(page.locator("#result .badge")).to_have_text("ok")
    await page.get_by_label("Include drafts").check()
    await press_button(page, "Run")
    await expect(page.locator("#no-worker")).to_contain_text("No worker runs the draft")
    await expect(page.locator("#verdict .chip")).to_have_text("draft")
    platform.call_api("POST", f"/v1/releases/{connector.service}@1.2.0/retire")


async def test_an_undo_from_the_trace_runs_only_the_writes_that_were_previewed(connector, page):
    session = create_unique_name(MARKUP)
    connector.call_tool("stamp", session=session)
    connector.wait_for_status(connector.call_tool("lend", session=session), "ok")
    await open_path(page, "/console/trace", id=session)
    await page.get_by_role("link", name="Undo the session").click()
    await expect(page.locator("#writes")).to_contain_text("declares no compensation")
    connector.call_tool("lend", "later", session=session)
    await press_button(page, "Undo 1 write(s)")
    await expect(page.locator("main")).to_contain_text("has changed since you read it")
    await press_button(page, "Undo 2 write(s)")
    await expect(page.get_by_role("status")).to_contain_text("Started the undo")
    await expect(page.locator("#writes").get_by_text("undo unknown")).to_have_count(2)
    await page.get_by_role("link", name="Its undo").first.click()
    await expect(page.get_by_role("link", name="Settle")).to_have_count(2)
    await expect(page.locator("[data-planted]")).to_have_count(0)
