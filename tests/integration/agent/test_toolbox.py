import json

import pytest

from reach.protocol.tool_export import export_name
from reach_agent import InvalidInput

TASK = "find where the vessel is moored and who its sailors are"


def build_openai_call(tool, arguments):
    return {"id": "call_1", "type": "function", "function": {"name": export_name(tool), "arguments": arguments}}


def test_a_task_gets_the_permitted_tools_that_fit_its_budget(create_routing_client, routing_service):
    ctx = create_routing_client().begin()
    tools = ctx.tools(TASK)
    names = [definition["function"]["name"] for definition in tools.openai]
    assert set(names[:2]) == {f"{routing_service.name}__berth", f"{routing_service.name}__crew"}
    assert [definition["name"] for definition in tools.anthropic] == names
    assert tools.anthropic[0]["input_schema"]["required"] == tools.openai[0]["function"]["parameters"]["required"]
    fewer = ctx.tools(TASK, max_tokens=tools.tokens - 1)
    assert fewer.tokens < tools.tokens and fewer.cards[0].tool == tools.cards[0].tool
    assert len(json.dumps(fewer.openai, separators=",:")) / 3 <= fewer.tokens + 1
    assert [card.tool for card in ctx.tools(TASK, max_tokens=10).cards] == [tools.cards[0].tool]
    assert [
        card.tool for card in create_routing_client(f"tool:{routing_service('crew')}").begin().tools(TASK).cards
    ] == [routing_service("crew")]


def test_an_openai_call_is_run_and_answered_in_its_form(routing_client, routing_service):
    reply = routing_client.begin().tools(TASK).run(build_openai_call(routing_service("berth"), '{"ship": "MV-7"}'))
    content = '{"status":"ok","payload":{"ship":"MV-7"}}'
    assert reply.message == {"role": "tool", "tool_call_id": "call_1", "content": content}
    assert reply.result.feedback().ok


async def test_an_anthropic_call_is_run_and_answered_in_its_form(platform, routing_client, routing_service):
    async with platform.create_async_client(routing_client.key) as agent:
        tools = await agent.begin().tools(TASK)
        use = {"type": "tool_use", "id": "toolu_1", "name": export_name(routing_service("crew"))}
        good, bad = [(await tools.run({**use, "input": {"ship": ship}})).message for ship in ("MV-7", "seven")]
    content = '{"status":"ok","payload":["captain"]}'
    assert good == {"type": "tool_result", "tool_use_id": "toolu_1", "content": content, "is_error": False}
    assert bad["is_error"]
    assert list(json.loads(bad["content"])["error"]["fields"]) == ["ship"]


def test_a_models_mistake_comes_back_as_a_message_and_calls_nothing(routing_client, routing_service):
    tools = routing_client.begin().tools(TASK, limit=2)
    for tool, arguments, code in [
        ("tug", '{"ship": "MV-7"}', "unknown_tool"),
        ("berth", '{"ship": ', "bad_arguments"),
        ("berth", "[1]", "bad_arguments"),
    ]:
        reply = tools.run(build_openai_call(routing_service(tool), arguments))
        assert (reply.result, json.loads(reply.message["content"])["error"]["code"]) == (None, code)
    with pytest.raises(InvalidInput, match="one item"):
        tools.run([build_openai_call(routing_service("berth"), "{}")])


def test_a_model_is_told_not_to_repeat_a_write_that_awaits_approval(create_routing_client, routing_service):
    client = create_routing_client(f"tool:{routing_service('tug')}")
    reply = client.begin().tools("send a tugboat").run(build_openai_call(routing_service("tug"), '{"ship": "MV-8"}'))
    client.cancel(reply.result.id)
    content = json.loads(reply.message["content"])
    assert content["status"] == "awaiting_approval"
    assert "Do not repeat it" in content["note"]
