import json

import pytest

from reach.protocol.errors import InvalidInput
from reach.protocol.result import Result, ToolCard, build_rejected_outcome
from reach_agent import AsyncSession
from reach_agent.frameworks.core import CALL_TOOL, FrameworkTools, ToolCall, derive_call_id, run_blocking
from reach_agent.toolbox import format_outcome

SESSION = AsyncSession(None, "chat", None)  # It has no client, so it can send nothing.
CARD = ToolCard(tool="pay", version="1", name="Pay", description="Pays.", effect="write", parameters={})
CALL = (["thread", "message"], "call_0", "pay", {"amount": 1.5, "to": "ann"})


def test_the_id_of_a_paused_call_is_the_same_in_every_release():
    assert (
        derive_call_id(*CALL)
        == derive_call_id(*CALL[:3], '{"to": "ann", "amount": 1.50}')
        == "tool-call:9ea45411cd5306905075057ffad4ee29"
    )


@pytest.mark.parametrize(("index", "value"), list(enumerate([["thread", "next"], "call_1", "refund", {"amount": 2}])))
def test_each_part_of_a_call_changes_its_id(index, value):
    assert derive_call_id(*CALL[:index], value, *CALL[index + 1 :]) != derive_call_id(*CALL)


@pytest.mark.parametrize(
    ("name", "arguments", "code"),
    [
        ("pay", '{"amount": ', "bad_arguments"),
        ("pay", "[1]", "bad_arguments"),
        ("pay", {"note": "\ud83d"}, "bad_arguments"),
        (CALL_TOOL, {"tool": "pay", "params": "amount=1"}, "bad_arguments"),
        (CALL_TOOL, {"tool": ""}, "bad_arguments"),
        ("pay", {"lines": [{"amount": 1234567.8901234567}]}, "inexact_number"),
        ("pay", {"amount": 1e15}, "inexact_number"),
        ("pay", {"amount": float("nan")}, "inexact_number"),
    ],
)
async def test_a_models_mistake_is_an_error_reply_and_sends_nothing(name, arguments, code):
    call = ToolCall(name, arguments, derive_call_id([], "call_0", name, arguments))
    reply = await FrameworkTools(SESSION, [CARD], search=True).run_call(call, SESSION)
    assert (reply.is_error, reply.open_call, json.loads(reply.text)["error"]["code"]) == (True, None, code)


@pytest.mark.parametrize(
    ("effect", "job", "pauses"), [("read", False, False), ("read", True, True), ("write", False, True)]
)
async def test_an_unanswered_call_pauses_the_run_unless_it_is_a_plain_read(effect, job, pauses):
    class SilentSession:
        async def invoke(self, tool, params, **options):
            return Result(status="pending", final=False, id=options["id"], reach_id="r", agent="a", digest="")

    tools = FrameworkTools(SESSION, [CARD.model_copy(update={"effect": effect, "job": job})])
    reply = await tools.run_call(ToolCall("pay", {"amount": 19.99}, "id"), SilentSession())
    assert (bool(reply.open_call), reply.is_error) == (pauses, not pauses)


def test_the_model_gets_the_page_at_which_the_user_gives_consent():
    text, is_error = format_outcome(build_rejected_outcome("denied", "consent_required", "Open it.", url="https://h/c"))
    assert (json.loads(text)["error"]["url"], is_error) == ("https://h/c", True)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: FrameworkTools(AsyncSession(None, None, None)), "the conversation's id"),
        (lambda: FrameworkTools(lambda _: None).get_session(None), "the conversation's id"),
        (lambda: FrameworkTools(SESSION, ["pay"]), "fetch_cards"),
        (lambda: FrameworkTools(SESSION, job_wait=0), "at least 1 second"),
        (lambda: run_blocking(SESSION, None), "not of AsyncReachClient"),
    ],
)
def test_a_programmers_mistake_raises_with_its_remedy(misuse, message):
    with pytest.raises(InvalidInput, match=message):
        misuse()
