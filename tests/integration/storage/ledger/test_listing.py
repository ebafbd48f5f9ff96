"""Lists are filtered before their limit applies, and report when they are truncated."""

import json

import httpx2
import psycopg
import pytest

from support.platform import create_unique_name

COPY_ENTRY = """
    insert into ledger select copy.*
    from ledger, generate_series(1, %(count)s) as number, md5(ledger.reach_id || number) as new_id,
        json_populate_record(ledger, json_build_object(
            'reach_id', new_id, 'join_key', null, 'body', replace(ledger.body, ledger.reach_id, new_id))) as copy
    where ledger.reach_id = %(reach_id)s
"""


@pytest.fixture
def approver_key(platform, job_service):
    """The key of an approver with 250 open approvals, all older than 10,100 for another role."""
    roles, agents = [create_unique_name("role"), create_unique_name("role")], []
    with psycopg.connect(platform.env["REACH_POSTGRES"], autocommit=True) as database:
        for role, count in zip(roles, (250, 10_100), strict=True):
            agent, key = platform.create_agent(f"resource:{job_service.name};approver:{role}")
            agents.append(agent)
            held = platform.call_api(
                "POST", "/v1/intents", {"tool": job_service("note"), "params": {"name": role}}, key
            )
            database.execute(COPY_ENTRY, {"reach_id": held["reach_id"], "count": count - 1})
        yield platform.call_api(
            "POST", "/v1/principals", {"kind": "approver", "name": create_unique_name("a"), "roles": roles[:1]}
        )["key"]
        database.execute("delete from ledger where agent = any(%s)", [agents])


def test_approvals_are_filtered_and_then_paged(platform, approver_key):
    with httpx2.Client(headers={"Authorization": f"Bearer {approver_key}"}, timeout=60, trust_env=False) as client:
        first = client.get(f"{platform.url}/v1/approvals")
        assert len(first.json()) == 200
        second = client.get(first.url.join(first.links["next"]["url"]))
    entries = first.json() + second.json()
    reach_ids = [entry["reach_id"] for entry in entries]
    assert (len(set(reach_ids)), second.links) == (len(entries), {})
    # Other tests can leave approvals that name no role, which any approver may decide.
    assert sum(bool(entry["approvers"]) for entry in entries) == 250
    listed = json.loads(platform.run_cli("approvals", "list", "--json", key=approver_key).stdout)
    assert [entry["reach_id"] for entry in listed] == reach_ids


def test_plans_are_listed_by_the_status_that_they_show(platform, job_service):
    agent, key = platform.create_agent(f"resource:{job_service.name}")
    for name in "ab":
        steps = [{"id": "note", "tool": job_service("note"), "params": {"name": name}}]
        assert platform.call_api("POST", "/v1/intents", {"steps": steps}, key)["status"] == "awaiting_approval"
    for status, count in (("awaiting_approval", 2), ("running", 0)):
        assert len(platform.call_api("GET", "/v1/ledger", kind="plan", agent=agent, status=status)) == count
    assert [entry["kind"] for entry in platform.call_api("GET", "/v1/approvals") if entry["agent"] == agent] == [
        "call"
    ] * 2
    shortened = platform.run_cli("plans", "list", "--agent", agent, "--limit", 1, "--json")
    assert len(json.loads(shortened.stdout)) == 1 and "raise --limit" in shortened.stderr


def test_a_history_list_says_when_it_reaches_its_limit(platform, job_service):
    notices = [platform.run_cli("audit", "--limit", 1, *filters).stderr for filters in ([], ["--actor", "nobody"])]
    assert ["there may be more" in notice for notice in notices] == [True, False]
    headers = {"Authorization": f"Bearer {platform.env['REACH_ADMIN_KEY']}"}
    reply = httpx2.get(f"{platform.url}/v1/audit?limit=1", headers=headers, timeout=60, trust_env=False)
    assert reply.headers["Reach-Limit-Reached"] == "true"
