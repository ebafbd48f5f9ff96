"""Two teams on one platform: what each sees and operates, the removal of principals, and the audit log."""

import json
import re
from contextlib import ExitStack
from functools import partial

import httpx2
import psycopg
import pytest

from integration.services.hub.console.markup_connector import MarkupConnector
from reach.dev.process import wait_all_ready
from reach.protocol.errors import Conflict, Forbidden, NotFound, Unauthenticated
from reach.protocol.structs import encode
from reach.services.hub.console.routes import PAGE_ROUTERS
from support.platform import create_unique_name, send_http_request
from support.waiting import wait_until


def add_admin(platform, role, *services, **attributes):
    """Return the name of a new administrator, and a function that calls the API with their key."""
    name = create_unique_name(role)
    body = {"kind": "admin", "name": name, "admin_role": role, "services": services or None, **attributes}
    return name, partial(platform.call_api, key=platform.call_api("POST", "/v1/principals", body)["key"])


@pytest.fixture(scope="module")
def teams(platform, tmp_path_factory):
    teams = [MarkupConnector(platform, tmp_path_factory.mktemp("team")) for _ in range(2)]
    workers = [platform.create_process("connector", "run", team.path, key=team.key) for team in teams]
    with ExitStack() as cleanup:
        for worker in workers:
            cleanup.callback(worker.stop)
            worker.start(wait=False)
        wait_all_ready(workers)
        yield teams


@pytest.fixture(scope="module")
def calls(platform, teams):
    """Each team's unknown writes, interleaved, and a plan with a step of each, all in one session of one agent."""
    ours, theirs = teams
    _, key = platform.create_agent(*(f"resource:{team.service};approval:none" for team in teams))
    session = create_unique_name("session")

    def send_intent(**intent):
        return platform.call_api("POST", "/v1/intents", {"session": session, **intent}, key)["reach_id"]

    def build_step(team, note):
        return {"id": team.service, "tool": f"{team.service}.stamp", "params": {"note": note}}

    calls = {"session": session, "ours": [], "theirs": []}
    for index in range(3):
        for label, team in (("ours", ours), ("theirs", theirs)):
            calls[label].append(send_intent(tool=f"{team.service}.lose", params={"note": f"{label} {index}"}))
    calls["shared_plan"] = send_intent(steps=[build_step(ours, "our step"), build_step(theirs, "theirs step")])
    calls["own_plan"] = send_intent(steps=[build_step(ours, "our plan")])
    platform.wait_for_recorder()
    return calls


def test_a_team_pages_through_its_own_calls_and_sees_nothing_of_another(platform, teams, calls):
    ours, theirs = teams
    _, call_api = add_admin(platform, "viewer", ours.service)
    for path, cursor in (("/v1/calls", "before"), ("/v1/ledger", "after")):
        first_page = call_api("GET", path, status="unknown", limit=2)
        second_page = call_api("GET", path, status="unknown", limit=2, **{cursor: first_page[-1]["reach_id"]})
        assert [row["reach_id"] for row in first_page + second_page] == calls["ours"][::-1]

    statistics = call_api("GET", "/v1/statistics")
    assert {row["tool"]: row["calls"] for row in statistics["tools"]} == {
        f"{ours.service}.lose": 3,
        f"{ours.service}.stamp": 2,
    }
    assert statistics["total"]["calls"] == statistics["agents"][0]["calls"] == 5
    assert call_api("GET", "/v1/statistics", tool=f"{theirs.service}.lose")["total"]["calls"] == 0

    for path in ("calls", "ledger", "statistics", "audit", "tools", "releases", "workers", "principals"):
        text = json.dumps(call_api("GET", f"/v1/{path}"))
        assert (ours.service in text, theirs.service in text) == (True, False), path
    for path, key in (("traces", calls["theirs"][0]), ("ledger/entry", calls["theirs"][0])):
        with pytest.raises(NotFound):
            call_api("GET", f"/v1/{path}", id=key)


def test_a_plan_across_services_shows_each_team_only_its_steps(platform, teams, calls):
    ours, theirs = teams
    _, call_api = add_admin(platform, "viewer", ours.service)
    traces = call_api("GET", "/v1/traces", id=calls["session"])
    assert [trace["reach_id"] for trace in traces] == [*calls["ours"], calls["shared_plan"], calls["own_plan"]]
    assert [step["params"] for step in traces[-2]["steps"]] == [{"note": "our step"}]
    assert (traces[-2]["result"], traces[-1]["result"]["status"]) == (None, "ok")
    assert "theirs" not in json.dumps(traces)
    assert theirs.service not in json.dumps(traces)
    assert [row["reach_id"] for row in call_api("GET", "/v1/ledger", kind="plan")] == [calls["own_plan"]]

    _, call_for_both = add_admin(platform, "viewer", ours.service, theirs.service)
    assert len(call_for_both("GET", "/v1/traces", id=calls["shared_plan"])[0]["steps"]) == 2


def test_no_console_page_shows_a_team_operator_another_service(platform, teams, calls):
    ours, theirs = teams
    _, call_api = add_admin(platform, "operator", ours.service)
    routes = [route.path for router in PAGE_ROUTERS for route in router.routes if "GET" in route.methods]
    parameters = {"tool_id": f"{theirs.service}.pay", "name": f"{theirs.service}@1.0.0"}
    paths = {
        re.sub(r"{(\w+)}", lambda match, action=action: parameters.get(match[1], action), path)
        for path in routes
        for action in ("disable", "publish", "retry")
    }
    shown_paths = set()
    with httpx2.Client(base_url=platform.url, timeout=60, trust_env=False) as browser:
        browser.post("/console/sign-in", data={"key": call_api.keywords["key"]})
        # The audit page shows the operator's own refused paths, so those that name the other service come last.
        for path in sorted(paths, key=lambda path: (theirs.service in path, path)):
            for call_id in (calls["theirs"][0], calls["shared_plan"], calls["session"]):
                response = browser.get(path, params={"id": call_id})
                if theirs.service in path:
                    assert response.status_code in (400, 403, 404), path
                else:
                    assert not re.search(f"{theirs.service}|theirs (0|step)", response.text), path
                if ours.service in response.text:
                    shown_paths.add(path)
    assert {"/", "/console/calls", "/console/trace", "/console/unknown", "/console/audit"} <= shown_paths


def test_a_team_sees_only_the_dead_letters_of_its_services(platform, teams):
    with psycopg.connect(platform.env["REACH_POSTGRES"]) as connection:
        connection.execute("select prepare_event_partitions(array[extract(epoch from now())::int4 / 86400])")
        for team, other in (teams, teams[::-1]):
            topic, other_topic = (platform.topics.get_invocations_topic(item.service) for item in (team, other))
            letter = {"reason": "test", "message": f'\0"topic":"{other_topic}"', "source": "x", "topic": topic}
            connection.execute(
                "insert into events values (%s, extract(epoch from now()), 'dead_letter', 0, 0, false, %s)",
                [team.service, json.dumps(letter | {"partition": 0, "offset": 0}, separators=(",", ":")).encode()],
            )
    _, call_api = add_admin(platform, "viewer", teams[0].service)
    assert [letter["id"] for letter in call_api("GET", "/v1/dead-letters")] == [teams[0].service]


def test_an_operator_acts_only_on_their_services_and_the_audit_log_names_them(platform, teams, calls):
    ours, theirs = teams
    name, call_api = add_admin(platform, "operator", ours.service)
    for path, body in (
        ("/v1/ledger/settle", {"id": calls["theirs"][0], "happened": False, "reason": "x"}),
        ("/v1/ledger/cancel", {"id": calls["shared_plan"]}),
        (f"/v1/tools/{theirs.service}.pay/disable", None),
        (f"/v1/releases/{theirs.service}/rollback", None),
        ("/v1/approvals", {"id": calls["ours"][0], "approved": True}),
    ):
        with pytest.raises(Forbidden):
            call_api("POST", path, body)
    with pytest.raises(NotFound):
        call_api("POST", "/v1/redrive", {"ids": calls["theirs"][:1]})
    settlement = {"id": calls["ours"][0], "happened": False, "reason": "Not in the books."}
    assert call_api("POST", "/v1/ledger/settle", settlement)["status"] == "failed"

    [record] = call_api("GET", "/v1/audit", reach_id=calls["ours"][0])
    assert (record["actor"], record["reason"]) == (f"admin:{name}", "Not in the books.")
    list_refusals = partial(call_api, "GET", "/v1/audit", actor=f"admin:{name}", outcome="refused")
    wait_until(lambda: len(list_refusals()) == 5, describe=list_refusals)
    assert "POST /v1/ledger/settle" in [record["subject"] for record in list_refusals()]


def test_a_team_administrator_cannot_widen_their_authority(platform, teams, calls):
    ours, theirs = teams
    name, call_api = add_admin(platform, "admin", ours.service)

    def build_contract(tool_id):
        tool = ours.spec.tools[0].model_copy(update={"tool_id": tool_id})
        return encode(ours.spec.model_copy(update={"version": "2.0.0", "tools": [tool]}))

    intent = {"agent": ours.agent, "tool": f"{ours.service}.echo", "params": {"note": "x"}}
    foreign_intent = intent | {"agent": theirs.agent, "tool": f"{theirs.service}.echo"}
    foreign_id = platform.call_api("POST", "/v1/intents", foreign_intent | {"tool": f"{theirs.service}.stamp"})["id"]
    for method, path, body, query in (
        ("PATCH", f"/v1/principals/{name}", {"services": None}, {}),
        ("POST", f"/v1/principals/{name}/rotate", {}, {}),
        ("POST", f"/v1/principals/{theirs.service}/rotate", {}, {}),
        ("POST", f"/v1/principals/{ours.service}/rotate", {"kind": "agent"}, {}),
        ("GET", "/v1/kafka-users", None, {"name": theirs.service}),
        ("PUT", "/v1/services", encode(theirs.spec), {}),
        ("PUT", "/v1/services", build_contract(f"{theirs.service}.listMine"), {}),
        ("PUT", "/v1/services", build_contract(f"{ours.service}.new"), {"policy": "role:*;resource:*"}),
        ("POST", "/v1/intents", foreign_intent, {}),
        ("GET", "/v1/intents", None, {"agent": theirs.agent, "id": foreign_id}),
    ):
        with pytest.raises(Forbidden):
            call_api(method, path, body, **query)
    assert call_api("PUT", "/v1/services", build_contract(f"{ours.service}.new"))["state"] == "draft"
    result = call_api("POST", "/v1/intents", intent | {"id": "refund-1"})
    assert (result["status"], result["id"]) == ("ok", f"admin:{name}:refund-1")
    assert call_api("POST", f"/v1/principals/{ours.service}/rotate", {})["key"].startswith("reach.connector.")


def test_removing_an_agent_cancels_its_waiting_calls_and_reserves_its_name(platform, teams):
    service = teams[0].service
    name, key = platform.create_agent(f"resource:{service};approval:required")
    intent = {"tool": f"{service}.stamp", "params": {"note": "x"}}
    reach_id = platform.call_api("POST", "/v1/intents", intent, key, wait=0.1)["reach_id"]
    wait_until(lambda: platform.call_api("GET", "/v1/ledger", agent=name))

    removal = json.loads(platform.run_cli("agent", "remove", name).stdout)
    assert (removal["canceled"], len(removal["rules"])) == (1, 1)
    assert platform.call_api("GET", "/v1/ledger/entry", id=reach_id)["status"] == "canceled"
    assert name not in json.dumps(platform.call_api("GET", "/v1/policy"))
    with pytest.raises(Conflict, match="was removed"):
        platform.call_api("POST", "/v1/principals", {"kind": "agent", "name": name})
    platform.call_api("POST", "/v1/principals", {"kind": "agent", "name": name, "restore": True})
    with pytest.raises(Unauthenticated):
        platform.call_api("GET", "/v1/whoami", key=key)


def test_the_commands_add_change_and_remove_an_administrator(platform):
    name = create_unique_name("person")
    key = json.loads(platform.run_cli("admin", "add", name, "--service", "shop,erp").stdout)["key"]
    assert json.loads(platform.run_cli("whoami", key=key).stdout)["grants"] == [
        {"role": "viewer", "services": ["erp", "shop"]}
    ]
    platform.run_cli("admin", "set", name, "--role", "operator")
    assert [name, "operator"] in [line.split()[:2] for line in platform.run_cli("admin", "list").stdout.splitlines()]
    assert platform.call_api("GET", "/v1/whoami", key=key)["grants"][0]["services"] == ["erp", "shop"]
    platform.run_cli("admin", "remove", name)
    with pytest.raises(Unauthenticated):
        platform.call_api("GET", "/v1/whoami", key=key)
    wait_until(lambda: platform.call_api("GET", "/v1/audit", actor=f"admin:{name}", outcome="refused"))


def test_the_export_has_every_record_in_order(platform):
    actor = create_unique_name("exported")
    with psycopg.connect(platform.env["REACH_POSTGRES"]) as connection:
        query = "insert into audit (actor, action, subject) select %s, 'test', generate_series(1, 1200)::text"
        connection.execute(query, [actor])
    lines = platform.run_cli("audit", "--export", "--actor", actor).stdout.splitlines()
    assert [int(json.loads(line)["subject"]) for line in lines] == list(range(1, 1201))
    _, call_api = add_admin(platform, "viewer", "shop")
    assert send_http_request("GET", f"{platform.url}/v1/audit/export", call_api.keywords["key"], actor=actor) == (
        200,
        b"",
    )
