from reach.protocol.structs import encode
from support.waiting import wait_until

BERTH_QUERY = "where is MV-2041 moored"


def test_explain_reports_why_each_nearby_tool_is_excluded(
    create_routing_client, routing_service, platform, run_admin_command
):
    berth, unrestricted_agent = routing_service("berth"), create_routing_client().agent_id
    tools = [tool.model_copy(update={"version": "1.1.0"}) for tool in routing_service.spec.tools]
    platform.call_api(
        "PUT", "/v1/services", encode(routing_service.spec.model_copy(update={"version": "1.1.0", "tools": tools}))
    )

    def get_exclusion_reasons(text, agent, *options):
        return run_admin_command("explain", text, "--agent", agent, *options, "--json")["left_out"]

    assert get_exclusion_reasons(BERTH_QUERY, unrestricted_agent)[f"{berth}@1.1.0"] == "draft"
    assert (
        get_exclusion_reasons(BERTH_QUERY, unrestricted_agent, "--version", "^3")[f"{berth}@1.0.0"] == "wrong version"
    )
    assert (
        get_exclusion_reasons("where is the ferry moored", unrestricted_agent)[f"{berth}@1.0.0"]
        == "excluded by keyword ferry"
    )
    assert "below the threshold" in get_exclusion_reasons("write a poem about my cat", unrestricted_agent).values()
    restricted_client = create_routing_client(f"tool:{routing_service('crew')}")
    assert get_exclusion_reasons(BERTH_QUERY, restricted_client.agent_id)[f"{berth}@1.0.0"].startswith(
        "outside the agent's groups"
    )
    assert "draft" in run_admin_command("explain", BERTH_QUERY, "--agent", unrestricted_agent)
    assert berth not in str(
        platform.call_api("POST", "/v1/intents", {"text": BERTH_QUERY, "explain": True}, key=restricted_client.key)
    )


def test_a_past_call_is_explained_as_it_was_decided(routing_client, routing_service, platform, run_admin_command):
    earlier_result = routing_client.begin().ask(BERTH_QUERY)
    assert earlier_result.feedback(useful=False, tool=routing_service("crew")).ok
    wait_until(lambda: platform.call_api("GET", "/v1/calls", agent=routing_client.agent_id, status="ok"))
    recorded = run_admin_command("explain", earlier_result.id, "--json")
    current = run_admin_command("explain", BERTH_QUERY, "--agent", routing_client.agent_id, "--json")["decision"]
    assert (recorded["verdict"], recorded["tool"], recorded["text"]) == ("ok", routing_service("berth"), BERTH_QUERY)
    assert [decision["candidates"][0]["tool_id"] for decision in (recorded["decision"], current)] == [
        routing_service("berth"),
        routing_service("crew"),
    ]
    assert recorded["decision"]["model"] == current["model"] != "keywords"
    assert recorded["decision"]["feedback"] < current["feedback"]
    assert recorded["decision"]["catalog"] < current["catalog"]
    assert current["model"] in run_admin_command("explain", "--call", earlier_result.reach_id)


def test_a_code_alone_offers_the_reads_that_take_it(platform):
    with platform.create_client(platform.create_agent("resource:orders,shipping,stock,returns,refunds")[1]) as client:
        result = client.begin().ask("any news on SO-1003?")
        assert result.status == "confirm"
        expected = dict.fromkeys(["order.get", "shipping.track"], {"order_id": "SO-1003"})  # noqa: RUF024
        assert {card.tool: card.params for card in result.candidates} == expected
        assert client.begin().ask("any news on ZZ-1003?").status == "no_match"
