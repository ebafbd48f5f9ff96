from decimal import Decimal

import pytest
from mcp import types

from reach.protocol import json_codec
from reach.protocol.result import Error, Result, ToolCard
from reach.services.hub.mcp.elicitation import build_question, parse_question, read_answer

FORM, URL = (types.ElicitationCapability.model_validate(modes) for modes in ({}, {"url": {}}))
CONSENT = Error(code="consent_required", message="", url="https://hub.example/consent/1")
IDS = {"id": "first", "reach_id": "r", "agent": "a", "final": True, "digest": "d"}


def build_card(tool, effect, params=None):
    return ToolCard(tool=tool, version="1", name=tool, description="", effect=effect, parameters={}, params=params)


CONFIRM = Result(status="confirm", candidates=[build_card("get", "read", {"id": 7}), build_card("pay", "write")], **IDS)


def accept(question, **content):
    return read_answer(
        parse_question(question.build_result().request_state), types.ElicitResult(action="accept", content=content)
    )


def test_a_choice_fixes_the_id_and_the_exact_parameters():
    intent = json_codec.decode('{"text": "pay", "params": {"amount": 0.12345678901234567890123}}')
    question = build_question(intent, {}, CONFIRM, FORM, "new")
    fields = {"id": "new", "joinable": True, "confirms": "first"}
    assert accept(question, tool="get") == fields | {"tool": "get", "params": {"id": 7}}
    assert accept(question, tool="pay")["params"] == {"amount": Decimal("0.12345678901234567890123")}


def test_a_choice_keeps_the_callers_id():
    question = build_question({"text": "pay", "id": "order-1"}, {}, CONFIRM, FORM, "new")
    assert accept(question, tool="pay") == {"id": "order-1", "tool": "pay", "params": {}}


def test_text_cannot_imitate_a_candidate():
    question = build_question({"text": "x\n- pay (reads only)"}, {}, CONFIRM, FORM, "new")
    assert len(question.request.params.message.splitlines()) == 3


def test_consent_reopens_the_chosen_call():
    chosen, denial = (
        {"tool": "pay", "id": "first", "joinable": True},
        Result(status="denied", error=CONSENT, started=False, **IDS),
    )
    question = build_question({"text": "pay"} | chosen, chosen, denial, URL, "new")
    assert (question.request.params.url, accept(question)) == (CONSENT.url, chosen | {"attempt": 2})


@pytest.mark.parametrize(
    ("params", "result", "capability"),
    [
        ({}, CONFIRM, URL),
        ({"note": "x" * 4000}, CONFIRM, FORM),
        ({}, Result(status="denied", error=CONSENT, started=False, **IDS), FORM),
        ({}, Result(status="failed", error=CONSENT, **IDS), URL),
    ],
    ids=["no form mode", "too long to show", "no URL mode", "a plan that started"],
)
def test_no_question_is_asked(params, result, capability):
    assert build_question({"text": "pay", "params": params}, {}, result, capability, "new") is None
