"""Questions to the user, and the state that carries a call from one request to the next."""

import mcp
import pytest
from mcp import types

from support.mcp_client import TASKS, connect_bridge, connect_client, start_task, wait_for_task
from support.platform import create_unique_name, find_free_port


def build_call(text="moor the vessel at the quay"):
    return {"text": text, "params": {"vessel": create_unique_name("vessel")}}


def build_answer(tool_id):
    return types.ElicitResult(action="accept", content={"tool": tool_id})


def build_callback(answer, questions=None):
    async def answer_question(_, params):
        if questions is not None:
            questions.append(params)
        return answer

    return answer_question


async def send_round(client, call, request_state=None, answer=None):
    responses = answer and {"tool": answer}
    return await client.session.call_tool(
        "call_tool", call, request_state=request_state, input_responses=responses, allow_input_required=True
    )


@pytest.mark.parametrize(
    ("connect", "mode"), [(connect_client, "auto"), (connect_bridge, "auto"), (connect_bridge, "legacy")]
)
async def test_the_user_confirms_a_write_that_was_matched_from_text(platform, service, connect, mode):
    call, questions = build_call(), []
    callback = build_callback(build_answer(f"{service.name}.moor"), questions)
    async with connect(platform, service.agent_key, mode=mode, elicitation_callback=callback) as client:
        results = [(await client.call_tool("call_tool", call)).structured_content for _ in range(2)]
    assert [result["status"] for result in results] == ["ok", "ok"]
    assert results[1]["joined"] == results[0]["id"]
    assert f'{service.name}.moor (changes data) with {{"vessel":"{call["params"]["vessel"]}"}}' in questions[0].message
    assert service.count_writes(call["params"]["vessel"]) == 1


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        (types.ElicitResult(action="decline"), "declined"),
        (build_answer("stock.reserve"), "invalid"),
        (None, "confirm_write"),
    ],
)
async def test_nothing_runs_without_a_confirmation(platform, service, answer, code):
    call = build_call()
    async with connect_client(
        platform, service.agent_key, elicitation_callback=answer and build_callback(answer)
    ) as client:
        result = await client.call_tool("call_tool", call)
    assert (result.is_error, result.structured_content["error"]["code"]) == (True, code)
    assert answer or result.structured_content["candidates"][0]["tool"] == f"{service.name}.moor"
    assert service.count_writes(call["params"]["vessel"]) == 0


async def test_a_confirmed_write_still_awaits_its_approver(platform, service):
    call, callback = build_call("scuttle the wreck offshore"), build_callback(build_answer(f"{service.name}.scuttle"))
    async with connect_client(platform, service.agent_key, elicitation_callback=callback) as client:
        result = (await client.call_tool("call_tool", call)).structured_content
        await client.call_tool("cancel_call", {"id": result["id"]})
    assert result["status"] == "awaiting_approval"


async def test_a_state_is_bound_to_its_caller_and_arguments(platform, service):
    call, answer = build_call(), build_answer(f"{service.name}.moor")
    other_key, options = (
        platform.create_agent(f"resource:{service.name}")[1],
        {"elicitation_callback": build_callback(answer)},
    )
    async with (
        connect_client(platform, service.agent_key, user="ann", **options) as ann,
        connect_client(platform, service.agent_key, user="bob", **options) as bob,
        connect_client(platform, other_key, user="ann", **options) as other_agent,
    ):
        state = (await send_round(ann, call)).request_state
        for misuse in (
            (bob, call, state),
            (other_agent, call, state),
            (ann, build_call(), state),
            (ann, call, state[:-4]),
        ):
            with pytest.raises(mcp.MCPError, match="Invalid or expired requestState"):
                await send_round(*misuse, answer)
        assert list((await send_round(ann, call, state)).input_requests) == ["tool"]
    assert service.count_writes(call["params"]["vessel"]) == 0


async def test_a_hub_that_starts_later_continues_a_question_and_a_task(platform, service):
    call, answer = build_call(), build_answer(f"{service.name}.moor")
    options, address = (
        {"elicitation_callback": build_callback(answer), "extensions": [TASKS]},
        f"127.0.0.1:{find_free_port()}",
    )
    async with connect_client(platform, service.agent_key, **options) as first:
        state = (await send_round(first, call)).request_state
        job = {"tool": f"{service.name}.export", "params": {"name": call["params"]["vessel"]}}
        task_id = await start_task(first, "call_tool", job)
        with platform.create_process("hub", REACH_HUB__LISTEN=address):
            async with connect_client(platform, service.agent_key, url=f"http://{address}", **options) as second:
                results = [await send_round(client, call, state, answer) for client in (second, first, second)]
                (service.directory / job["params"]["name"]).touch()
                assert (await wait_for_task(second, task_id))["status"] == "completed"
    assert results[0].structured_content["status"] == "ok"
    assert [result.structured_content for result in results] == [results[0].structured_content] * 3
    assert service.count_writes(call["params"]["vessel"]) == 1
