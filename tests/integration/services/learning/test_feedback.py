import json

import pytest

from reach.protocol.errors import Forbidden, NotFound
from support.waiting import wait_until

AMBIGUOUS_QUERY = "what is the story with MV-2041?"
BERTH_QUERY = "where is MV-2041 moored"
TIDE_QUERY = "when is high tide"


def get_candidate_ids(result):
    return [card.tool for card in result.candidates or ()]


def test_a_confirmed_candidate_is_learned_for_that_agent_alone(create_routing_client, routing_service):
    ann, bob = create_routing_client(via="kafka"), create_routing_client()
    ambiguous = ann.begin().ask(AMBIGUOUS_QUERY)
    assert ambiguous.status == "confirm"
    assert ambiguous.confirm(routing_service("crew")).ok
    [lesson] = wait_until(lambda: routing_service.list_lessons(agent=ann.agent_id, source="confirmed"))
    assert lesson["text"] == "what is the story with ?"
    again = ann.begin().ask("what is the story with MV-7730?")
    assert (again.status, again.tool) == ("ok", routing_service("crew"))
    assert bob.begin().ask(AMBIGUOUS_QUERY).status == "confirm"


def test_feedback_corrects_the_very_next_text_until_it_is_removed(routing_client, routing_service, run_admin_command):
    ctx = routing_client.begin()
    first = ctx.ask(BERTH_QUERY)
    assert first.tool == routing_service("berth")
    answer = first.feedback(useful=False, tool=routing_service("crew"))
    assert answer.ok
    assert ctx.find(BERTH_QUERY)[0].tool == routing_service("crew")
    lessons = run_admin_command(
        "feedback", "list", "--agent", routing_client.agent_id, "--source", "feedback", "--json"
    )
    assert {(lesson["tool_id"], lesson["useful"]) for lesson in lessons} == {
        (routing_service("crew"), True),
        (routing_service("berth"), False),
    }
    run_admin_command("feedback", "remove", *(item["id"] for item in answer.payload["lessons"]))
    assert ctx.ask(BERTH_QUERY).tool == routing_service("berth")


def test_an_administrators_correction_holds_for_every_agent(
    create_routing_client, routing_service, run_admin_command, platform
):
    ann, bob = create_routing_client(), create_routing_client()
    ambiguous = ann.begin().ask(AMBIGUOUS_QUERY)
    wait_until(lambda: platform.call_api("GET", "/v1/calls", agent=ann.agent_id))
    assert routing_service("berth") in run_admin_command(
        "feedback", "add", ambiguous.id, "--tool", routing_service("berth")
    )
    routed = bob.begin().ask(AMBIGUOUS_QUERY)
    assert (routed.status, routed.tool) == ("ok", routing_service("berth"))
    assert platform.call_api("GET", "/v1/audit", action="feedback.add")[0]["subject"] == ambiguous.id


def test_an_agent_sees_and_removes_only_its_own_lessons(create_routing_client, routing_service, platform):
    ann, bob = create_routing_client(), create_routing_client()
    [lesson] = ann.begin().ask(BERTH_QUERY).feedback().payload["lessons"]
    assert lesson["id"] in [item["id"] for item in platform.call_api("GET", "/v1/feedback", key=ann.key)]
    assert platform.call_api("GET", "/v1/feedback", key=bob.key) == []
    assert platform.call_api("POST", "/v1/feedback/remove", {"agent": ann.agent_id}, key=bob.key) == []
    with pytest.raises(NotFound):
        platform.call_api("POST", "/v1/feedback/remove", {"ids": [lesson["id"]]}, key=bob.key)
    with pytest.raises(Forbidden):
        platform.call_api(
            "POST", "/v1/feedback", {"text": AMBIGUOUS_QUERY, "tool": routing_service("crew")}, key=bob.key
        )


def test_unusable_feedback_is_rejected_with_a_reason(routing_client, routing_service, run_admin_command):
    ctx = routing_client.begin()
    assert ctx.invoke(routing_service("tides_west")).feedback().error.code == "no_text"
    ambiguous = ctx.ask(AMBIGUOUS_QUERY)
    assert ambiguous.feedback().error.code == "no_tool"
    assert ambiguous.feedback(tool="refund.create").error.code == "unknown_tool"
    with pytest.raises(NotFound, match="no tool 'nothing'"):
        run_admin_command("feedback", "add", ambiguous.id, "--tool", "nothing")
    with pytest.raises(NotFound, match="No call 'never-sent'"):
        run_admin_command("feedback", "add", "never-sent", "--wrong")


def test_no_lesson_holds_a_sensitive_value(routing_client, routing_service, platform):
    ctx, gate = routing_client.begin(), routing_service("gate")
    ambiguous = ctx.ask("will swordfish summon a tugboat, asks ann@example.com on 4111 1111 1111 1111")
    assert ambiguous.status == "confirm"
    assert ambiguous.feedback(tool=gate).error.code == "may_be_sensitive"
    assert ambiguous.confirm(gate, {"phrase": "Swordfish"}).ok
    [lesson] = wait_until(lambda: routing_service.list_lessons(agent=routing_client.agent_id, source="confirmed"))
    assert lesson["text"] == "will summon a tugboat, asks on"
    assert "swordfish" not in json.dumps(platform.call_api("GET", "/v1/model/training-data")).lower()


def test_an_automatic_route_gains_nothing_from_its_own_success(routing_client, routing_service, run_admin_command):
    def get_decision():
        decision = run_admin_command("explain", BERTH_QUERY, "--agent", routing_client.agent_id, "--json")["decision"]
        return decision["confidence"], decision["candidates"]

    before = get_decision()
    assert all(routing_client.begin().ask(BERTH_QUERY).ok for _ in range(4))
    wait_until(
        lambda: [item for item in routing_service.list_lessons(agent=routing_client.agent_id) if item["weight"] == 1]
    )
    assert get_decision() == before


def test_a_failing_equivalent_tool_loses_traffic_and_the_report_shows_it(
    routing_client, routing_service, run_admin_command, platform
):
    ctx, east, west = routing_client.begin(), routing_service("tides_east"), routing_service("tides_west")

    def ask_and_confirm():
        result = ctx.ask(TIDE_QUERY)
        return result.confirm(result.candidates[0].tool) if result.status == "confirm" else result

    def get_outcome_score(tool):
        records = routing_service.list_lessons(agent=routing_client.agent_id, source="outcomes", tool=tool)
        return sum(item["weight"] * (1 if item["useful"] else -1) for item in records)

    # A second coordinator scans the same history, and no call may be counted twice.
    with platform.create_process("coordinator"):
        ambiguous = ctx.ask(TIDE_QUERY)
        assert set(get_candidate_ids(ambiguous)[:2]) == {east, west}
        assert ambiguous.confirm(east).ok
        wait_until(lambda: get_outcome_score(east))
        assert ctx.ask(TIDE_QUERY).tool == east
        wait_until(lambda: get_outcome_score(east) > 0.25)
        assert get_outcome_score(east) == 0.5
    routing_service.fault_flag.touch()
    try:
        assert [ambiguous.confirm(east).status for _ in range(4)] == ["failed"] * 4
        wait_until(lambda: ask_and_confirm().tool == west)
        assert [ask_and_confirm().payload for _ in range(8)] == ["west"] * 8
    finally:
        routing_service.fault_flag.unlink()
    wait_until(lambda: ctx.ask(TIDE_QUERY).tool == west)

    def find_report_groups():
        return [group for group in run_admin_command("feedback", "report", "--json") if group["better"] == west]

    [group] = wait_until(find_report_groups)
    rows = {row["tool"]: row for row in group["tools"]}
    assert (rows[west]["success_rate"], rows[east]["succeeded"]) == (1, 2)
    assert f"{west} succeeds more often" in run_admin_command("feedback", "report")
